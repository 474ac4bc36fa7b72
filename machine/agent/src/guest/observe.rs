//! Gathers what instrumented programs have counted, and what their sanitizers have found.

mod counters;
mod findings;
mod processes;

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, FileType, Mode, XattrFlags, inotify, setxattr};
use store_agent::{CHUNK, COUNTERS, Counted, DROP, EXITS, Event, FINDINGS, Harvest, Probe};

use self::findings::Findings;
use self::processes::Processes;
use crate::{Agent, Context, Result, system};

/// systemd runs what is in this folder once it has ended all other processes.
const SHUTDOWN_HOOK: &str = "/usr/lib/systemd/system-shutdown/store-agent";
const SHUTDOWN_PIPE: &str = "/run/store/shutdown";
/// How long a harvest waits for programs to finish what they are doing, and a sanitizer its report.
const REST_LIMIT: Duration = Duration::from_millis(500);
const REPORT_LIMIT: Duration = Duration::from_secs(30);
const GLANCE: Duration = Duration::from_millis(4);

#[derive(Default)]
pub(crate) struct Observer(Mutex<Option<State>>);

struct State {
    findings: Findings,
    processes: Processes,
    /// A mount of debugfs that nobody else can see, or take away.
    debugfs: Option<OwnedFd>,
}

/// Before any program runs.
pub(crate) fn create_folders() -> Result<()> {
    [COUNTERS, EXITS, FINDINGS].map(folder).iter().try_for_each(|path| {
        let open = |()| fs::set_permissions(path, Permissions::from_mode(0o777));
        fs::create_dir_all(path).and_then(open).to(format_args!("create {}", path.display()))
    })?;
    // gcc's programs add to the files that another user has left, so no umask may narrow those. This is
    // `u::rwx,g::rwx,o::rwx` as the kernel takes it. One without ACLs serves a single user still.
    let entries = [0x01, 0x04, 0x20].into_iter().flat_map(|tag: u32| [tag | 7 << 16, u32::MAX]);
    let acl: Vec<_> = [2].into_iter().chain(entries).flat_map(u32::to_le_bytes).collect();
    let _ = setxattr(folder(EXITS), "system.posix_acl_default", &acl, XattrFlags::empty());
    Ok(())
}

impl Observer {
    pub(crate) fn start(&'static self, agent: &'static Agent, probes: Vec<Probe>) -> Result<()> {
        let changes = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK);
        let changes = changes.to("watch for findings")?;
        for (name, what) in
            [(COUNTERS, inotify::WatchFlags::CREATE), (FINDINGS, inotify::WatchFlags::MODIFY)]
        {
            inotify::add_watch(&changes, folder(name), what).to("watch for findings")?;
        }
        let (processes, starts) = Processes::watch(probes);
        let state = State {
            findings: Findings::default(),
            processes,
            debugfs: system::mount_apart("debugfs").ok(),
        };
        *self.0.lock().unwrap() = Some(state);
        thread::spawn(move || self.watch(agent, &changes, starts.as_ref()));
        if system::has_systemd() {
            hook_into_shutdown().to("hook into the shutdown")?;
            thread::spawn(move || {
                // That blocks until the hook reads.
                if let Ok(mut pipe) = File::options().write(true).open(SHUTDOWN_PIPE) {
                    self.harvest(agent, true);
                    let _ = pipe.write(b"\n");
                }
            });
        }
        Ok(())
    }

    /// Does nothing unless it has been started.
    pub(crate) fn harvest(&self, agent: &Agent, is_final: bool) {
        let Some(state) = &mut *self.0.lock().unwrap() else { return };
        wait_for_rest();
        let began = Instant::now();
        while state.findings.tell(agent, began.elapsed() > REPORT_LIMIT) {
            thread::sleep(10 * GLANCE);
        }
        let mut harvest = Harvest { is_final, ..Harvest::default() };
        if let Some(mount) = &state.debugfs {
            let top = PathBuf::from(format!("/proc/self/fd/{}/gcov", mount.as_raw_fd()));
            let files =
                files(&top).into_iter().filter(|it| it.extension().is_some_and(|it| it == "gcda"));
            harvest.files.extend(files.filter_map(|path| {
                let name = Path::new("/sys/kernel/debug/gcov").join(path.strip_prefix(&top).ok()?);
                Some(counted(&name, fs::read(&path).ok()?))
            }));
            let _ = fs::write(top.join("reset"), "1");
        }
        counters::take(&mut harvest);
        state.processes.take(&mut harvest);
        let bytes = postcard::to_stdvec(&harvest).unwrap_or_default();
        for piece in bytes.chunks(CHUNK).chain([&[][..]]) {
            agent.link.send(&Event::Harvest(piece.into()));
        }
    }

    fn watch(&self, agent: &Agent, changes: &OwnedFd, starts: Option<&OwnedFd>) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        loop {
            let mut events = inotify::Reader::new(changes, &mut buffer);
            while events.next().is_ok() {}
            // systemd removes what a user has in /dev/shm when that user's last session ends.
            files(&folder(COUNTERS)).iter().for_each(|file| _ = lchown(file, Some(0), Some(0)));
            let is_pending = self.0.lock().unwrap().as_mut().is_some_and(|state| {
                state.processes.note_starts();
                state.findings.tell(agent, false)
            });
            let sources = [changes].into_iter().chain(starts);
            let mut sources = Vec::from_iter(sources.map(|it| PollFd::new(it, PollFlags::IN)));
            let _ = poll(&mut sources, is_pending.then_some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        }
    }
}

fn hook_into_shutdown() -> std::io::Result<()> {
    rustix::fs::mknodat(CWD, SHUTDOWN_PIPE, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    fs::create_dir_all(Path::new(SHUTDOWN_HOOK).with_file_name(""))?;
    fs::write(SHUTDOWN_HOOK, format!("#!/bin/sh\nread -r _ <{SHUTDOWN_PIPE}\n"))?;
    fs::set_permissions(SHUTDOWN_HOOK, Permissions::from_mode(0o755))
}

/// A server that has answered may still be tidying up, and counters add up only between calls.
fn wait_for_rest() {
    let (began, mut calm) = (Instant::now(), 0);
    while calm < 3 && began.elapsed() < REST_LIMIT {
        thread::sleep(GLANCE);
        calm = if system::is_at_rest() { calm + 1 } else { 0 };
    }
}

fn folder(name: &str) -> PathBuf {
    Path::new(DROP).join(name)
}

fn counted(path: &Path, bytes: Vec<u8>) -> Counted {
    Counted { name: path.to_string_lossy().into(), bytes, earlier: Vec::new() }
}

/// The plain files under a folder.
fn files(top: &Path) -> Vec<PathBuf> {
    let (mut folders, mut found) = (vec![top.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => folders.push(entry.path()),
                Ok(kind) if kind.is_file() => found.push(entry.path()),
                _ => {}
            }
        }
    }
    found
}
