//! Collects the output of instrumented programs and sends it to the host. A *finding*, which is a
//! sanitizer's report of a bug, is sent as soon as it appears. A *dump* has the coverage counts
//! since the previous dump. It is sent when the host asks for one, and once more before the machine
//! powers off.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

mod counters;
mod findings;
mod interpreters;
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
use store_agent::{
    COUNTERS_DIR, CounterData, CoverageDump, EXIT_COUNTERS_DIR, Event, FINDINGS_DIR,
    INSTRUMENTATION_DIR, INTERPRETERS_DIR, MAX_CHUNK_SIZE, ProgramWithCounters,
};

use self::findings::Findings;
use self::processes::Processes;
use crate::{Agent, OperationContext, Result, system};

/// systemd runs each program in this file's directory at shutdown, after it has killed all other
/// processes.
const SHUTDOWN_HOOK: &str = "/usr/lib/systemd/system-shutdown/store-agent";
/// The FIFO through which the shutdown hook waits for the agent's last dump.
const SHUTDOWN_PIPE: &str = "/run/store/shutdown";
/// How long a dump waits for programs to become idle.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a dump waits for a sanitizer to finish writing its report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(30);
/// The kernel offers no event for an idle machine, so that state is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(4);

/// The agent's collection of coverage and findings. It is inactive until the host starts it.
#[derive(Default)]
pub(crate) struct InstrumentationCollector(Mutex<Option<Collectors>>);

struct Collectors {
    findings: Findings,
    processes: Processes,
    /// A private mount of debugfs, which has the kernel's own coverage counters. No program can
    /// unmount it.
    debugfs: Option<OwnedFd>,
}

/// Creates the directories to which instrumented programs write. This must happen before any
/// program runs.
pub(crate) fn create_directories() -> Result<()> {
    for path in
        [COUNTERS_DIR, EXIT_COUNTERS_DIR, FINDINGS_DIR, INTERPRETERS_DIR].map(data_directory)
    {
        let operation = format_args!("create {}", path.display());
        fs::create_dir_all(&path).context(operation)?;
        fs::set_permissions(&path, Permissions::from_mode(0o777)).context(operation)?;
    }
    // A program built with gcc adds to counter files that another user may have created. A default
    // ACL overrides the umask, and keeps those files writable for all. These bytes are
    // `u::rwx,g::rwx,o::rwx` in the kernel's format. If the file system has no ACLs, coverage still
    // works as long as only one user runs the program.
    let entries = [0x01, 0x04, 0x20].into_iter().flat_map(|tag: u32| [tag | 7 << 16, u32::MAX]);
    let acl: Vec<_> = [2].into_iter().chain(entries).flat_map(u32::to_le_bytes).collect();
    let _ = setxattr(
        data_directory(EXIT_COUNTERS_DIR),
        "system.posix_acl_default",
        &acl,
        XattrFlags::empty(),
    );
    Ok(())
}

impl InstrumentationCollector {
    /// Starts the threads that watch for findings and for the shutdown.
    pub(crate) fn start(
        &'static self,
        agent: &'static Agent,
        programs: Vec<ProgramWithCounters>,
    ) -> Result<()> {
        let inotify_fd =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK);
        let inotify_fd = inotify_fd.context("watch for findings")?;
        for (name, flags) in [
            (COUNTERS_DIR, inotify::WatchFlags::CREATE),
            (FINDINGS_DIR, inotify::WatchFlags::MODIFY),
        ] {
            inotify::add_watch(&inotify_fd, data_directory(name), flags)
                .context("watch for findings")?;
        }
        let (processes, exec_events) = Processes::watch(programs);
        let state = Collectors {
            findings: Findings::default(),
            processes,
            debugfs: system::mount_detached("debugfs").ok(),
        };
        *self.0.lock().unwrap() = Some(state);
        thread::spawn(move || self.watch(agent, &inotify_fd, exec_events.as_ref()));
        if system::has_systemd() {
            hook_into_shutdown().context("hook into the shutdown")?;
            thread::spawn(move || {
                // Opening a FIFO for writing blocks until a reader opens it, which the hook does at
                // shutdown.
                if let Ok(mut pipe) = File::options().write(true).open(SHUTDOWN_PIPE) {
                    self.dump_coverage(agent, true);
                    let _ = pipe.write(b"\n");
                }
            });
        }
        Ok(())
    }

    /// Sends pending findings and a coverage dump. Does nothing unless [`Self::start`] has been
    /// called.
    pub(crate) fn dump_coverage(&self, agent: &Agent, is_final: bool) {
        let Some(state) = &mut *self.0.lock().unwrap() else { return };
        wait_until_idle();
        let start_time = Instant::now();
        while state.findings.send_new(agent, start_time.elapsed() > REPORT_TIMEOUT) {
            thread::sleep(10 * POLL_INTERVAL);
        }
        let mut dump = CoverageDump { is_final, ..CoverageDump::default() };
        if let Some(debugfs) = &state.debugfs {
            collect_kernel_counters(debugfs, &mut dump);
        }
        counters::collect(&mut dump);
        interpreters::request_counts(&mut dump);
        state.processes.collect_counters(&mut dump);
        let bytes = postcard::to_stdvec(&dump).unwrap_or_default();
        for chunk in bytes.chunks(MAX_CHUNK_SIZE).chain([&[][..]]) {
            agent.host.send(&Event::CoverageChunk(chunk.into()));
        }
    }

    /// Sends findings as they are written, and takes note of new counter files and new processes.
    fn watch(&self, agent: &Agent, inotify_fd: &OwnedFd, exec_events: Option<&OwnedFd>) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        loop {
            let mut events = inotify::Reader::new(inotify_fd, &mut buffer);
            while events.next().is_ok() {}
            // The counter files are in `/dev/shm`, where systemd removes a user's files when that
            // user's last session ends. So root is made their owner.
            for file in list_files(&data_directory(COUNTERS_DIR)) {
                let _ = lchown(file, Some(0), Some(0));
            }
            let is_pending = self.0.lock().unwrap().as_mut().is_some_and(|state| {
                state.processes.note_starts();
                state.findings.send_new(agent, false)
            });
            let sources = [inotify_fd].into_iter().chain(exec_events);
            let mut sources =
                Vec::from_iter(sources.map(|source| PollFd::new(source, PollFlags::IN)));
            // An unfinished report is checked again after a second, because its writer may exit
            // without another write.
            let _ = poll(&mut sources, is_pending.then_some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        }
    }
}

/// Adds the kernel's gcov counters to a dump, and resets them.
fn collect_kernel_counters(debugfs: &OwnedFd, dump: &mut CoverageDump) {
    let gcov_dir = PathBuf::from(format!("/proc/self/fd/{}/gcov", debugfs.as_raw_fd()));
    for path in list_files(&gcov_dir) {
        if path.extension().is_some_and(|extension| extension == "gcda")
            && let Ok(relative) = path.strip_prefix(&gcov_dir)
            && let Ok(bytes) = fs::read(&path)
        {
            dump.files
                .push(counter_data(&Path::new("/sys/kernel/debug/gcov").join(relative), bytes));
        }
    }
    let _ = fs::write(gcov_dir.join("reset"), "1");
}

/// Installs the script that makes systemd wait for the last dump before it powers off.
fn hook_into_shutdown() -> std::io::Result<()> {
    rustix::fs::mknodat(CWD, SHUTDOWN_PIPE, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    fs::create_dir_all(Path::new(SHUTDOWN_HOOK).with_file_name(""))?;
    fs::write(SHUTDOWN_HOOK, format!("#!/bin/sh\nread -r _ <{SHUTDOWN_PIPE}\n"))?;
    fs::set_permissions(SHUTDOWN_HOOK, Permissions::from_mode(0o755))
}

/// Waits briefly for all programs to be idle. A server that has sent its reply may still be
/// cleaning up, and its counters are consistent only between function calls.
fn wait_until_idle() {
    let start_time = Instant::now();
    let mut idle_samples = 0;
    while idle_samples < 3 && start_time.elapsed() < IDLE_TIMEOUT {
        thread::sleep(POLL_INTERVAL);
        idle_samples = if system::is_idle() { idle_samples + 1 } else { 0 };
    }
}

/// Returns the path of one of the directories to which instrumented programs write.
fn data_directory(name: &str) -> PathBuf {
    Path::new(INSTRUMENTATION_DIR).join(name)
}

/// Wraps the contents of a counter file. They include no counts that an earlier dump has sent already.
fn counter_data(path: &Path, bytes: Vec<u8>) -> CounterData {
    CounterData { name: path.to_string_lossy().into(), bytes, earlier: Vec::new() }
}

/// Lists the regular files under a directory, recursively.
fn list_files(directory: &Path) -> Vec<PathBuf> {
    let mut directories = vec![directory.to_owned()];
    let mut found = Vec::new();
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => directories.push(entry.path()),
                Ok(kind) if kind.is_file() => found.push(entry.path()),
                _ => {}
            }
        }
    }
    found
}
