//! One boot of a container: its first process, in namespaces of its own.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Gid, Pid, Resource, Rlimit, Signal, Uid, WaitOptions};
use rustix::pty::OpenptFlags;
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags};
use rustix::time::ClockId;
use store_agent::container::{IDS, Ids, Plan};

use super::cgroup::Cgroup;
use super::{cards, stage, unshare};
use crate::{Context, Result, container};

/// They would be of no use in a namespace. By their lack, units know that they are to be skipped.
const WITHHELD: [CapabilitySet; 8] = [
    CapabilitySet::AUDIT_CONTROL,
    CapabilitySet::AUDIT_READ,
    CapabilitySet::MAC_ADMIN,
    CapabilitySet::MAC_OVERRIDE,
    CapabilitySet::SYSLOG,
    CapabilitySet::SYS_MODULE,
    CapabilitySet::SYS_RAWIO,
    CapabilitySet::SYS_TIME,
];
/// Processes and threads of one container, so that one which forks without end leaves the host some.
const MOST_PROCESSES: u64 = 8192;

pub(super) struct First {
    pid: Pid,
    pidfd: OwnedFd,
    /// The console's other end could not be read while nobody has this one open.
    _terminal: File,
    cgroup: Option<Cgroup>,
}

impl First {
    /// Also gives the descriptors for the host.
    pub(super) fn start(
        plan: &Plan,
        program: &File,
        boot: u32,
        cards: usize,
    ) -> Result<(Self, Vec<OwnedFd>)> {
        let (console, terminal, name) = console().to("create a console")?;
        stage::give(&name, plan.ids)?;
        let (ours, theirs) = UnixStream::pair().to("create a socket")?;
        let (gate, mut opener) = io::pipe().to("create a pipe")?;
        // Without it, only the uptime is the host's.
        let _ = restart_uptime();
        let Some((pid, pidfd)) = fork().to("create namespaces")? else {
            drop(opener);
            let Err(why) = become_first(gate, program, theirs, &terminal, &name);
            let _ = writeln!(&terminal, "agent: {why}");
            std::process::exit(1);
        };
        drop(theirs);
        let mut first = Self { pid, pidfd, _terminal: terminal, cgroup: None };
        let mut equip = || {
            first.map_ids(plan.ids).to("map the container's users")?;
            opener
                .write_all(&[0])
                .and_then(|()| (&ours).read_exact(&mut [0]))
                .to("create a network namespace")?;
            if let Some(parent) = &plan.cgroup {
                let cgroup = Cgroup::create(&stage::on_host(parent), plan.ids)?;
                first.cgroup.insert(cgroup).admit(pid)?;
            }
            let pidfd = first.pidfd.try_clone().to("copy a descriptor")?;
            let cards = (0..cards).map(|number| cards::create(boot, number, pid));
            let cards = cards.collect::<Result<Vec<_>>>()?;
            opener.write_all(&[0]).to("start the container").map(|()| (pidfd, cards))
        };
        match equip() {
            Ok((pidfd, cards)) => {
                Ok((first, [pidfd, ours.into(), console].into_iter().chain(cards).collect()))
            }
            Err(why) => {
                first.end();
                Err(why)
            }
        }
    }

    /// Gives its wait status. The kernel has then ended all other processes of the container.
    pub(super) fn end(self) -> i32 {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        let status = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        self.cgroup.iter().for_each(Cgroup::remove);
        status.ok().flatten().map_or(libc::SIGKILL, |(_, status)| status.as_raw())
    }

    pub(super) fn set_paused(&self, paused: bool) -> Result<()> {
        let signal = if paused { Signal::STOP } else { Signal::CONT };
        let signal_first = || rustix::process::pidfd_send_signal(&self.pidfd, signal);
        // Only from within does one call reach all the others, and only a child can be within.
        let within = || {
            let kind = Some(LinkNameSpaceType::ProcessID);
            rustix::thread::move_into_link_name_space(self.pidfd.as_fd(), kind).is_ok()
                // SAFETY: it takes no pointer. It fails if there are no others.
                && in_child(|| unsafe { libc::kill(-1, signal.as_raw()) } <= 0)
        };
        signal_first().to("signal the container")?;
        in_child(within).then_some(()).ok_or_else(|| "cannot signal its processes".into())
    }

    fn map_ids(&self, ids: Ids) -> io::Result<()> {
        // A line may not span two of the keeper's own.
        let map = match ids {
            Ids::One => "0 0 1\n".to_owned(),
            Ids::Same => format!("0 0 1\n1 1 {}\n", IDS - 1),
            Ids::Shifted => format!("0 1 {IDS}\n"),
        };
        let folder = stage::on_host(format!("/proc/{}", self.pid));
        // If the host runs out of memory, this is what it should kill.
        let _ = fs::write(folder.join("oom_score_adj"), "500");
        ["uid_map", "gid_map"].iter().try_for_each(|file| fs::write(folder.join(file), &map))
    }
}

/// The two ends of a new terminal, and the name of the container's.
fn console() -> io::Result<(OwnedFd, File, PathBuf)> {
    let flags = rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NOCTTY | rustix::fs::OFlags::CLOEXEC;
    let ours = rustix::fs::open("/pts/ptmx", flags, 0.into())?;
    rustix::pty::unlockpt(&ours)?;
    let name = rustix::pty::ptsname(&ours, Vec::new())?;
    let name = name.to_string_lossy().trim_start_matches("/dev").into();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let theirs = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
    Ok((ours, theirs.into(), name))
}

/// Has the clocks that count from the boot start anew for the next child.
fn restart_uptime() -> Result<()> {
    unshare(UnshareFlags::NEWTIME)?;
    let [monotonic, boottime] =
        [ClockId::Monotonic, ClockId::Boottime].map(|it| rustix::time::clock_gettime(it).tv_sec);
    let offsets = format!("monotonic -{monotonic} 0\nboottime -{boottime} 0\n");
    fs::write(stage::on_host("/proc/self/timens_offsets"), offsets).to("set the clocks")
}

/// `None` in the child.
fn fork() -> io::Result<Option<(Pid, OwnedFd)>> {
    let namespaces = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS;
    let (flags, mut pidfd) = (namespaces | libc::CLONE_PIDFD | libc::SIGCHLD, -1 as RawFd);
    // SAFETY: with no stack and no CLONE_VM this is a fork, of a process that has one thread.
    match unsafe {
        libc::syscall(libc::SYS_clone, flags, 0_usize, &raw mut pidfd, 0_usize, 0_usize)
    } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just made this descriptor for us.
        id => Ok(Pid::from_raw(id as i32).map(|pid| (pid, unsafe { OwnedFd::from_raw_fd(pidfd) }))),
    }
}

/// Says whether `work` has succeeded there.
fn in_child(work: impl FnOnce() -> bool) -> bool {
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        -1 => false,
        0 => std::process::exit((!work()).into()),
        id => rustix::process::waitpid(Pid::from_raw(id), WaitOptions::empty())
            .is_ok_and(|ended| ended.is_some_and(|(_, status)| status.exit_status() == Some(0))),
    }
}

fn become_first(
    mut gate: PipeReader,
    program: &File,
    port: UnixStream,
    terminal: &File,
    console: &Path,
) -> Result<Infallible> {
    gate.read_exact(&mut [0]).to("hear the keeper")?;
    // The kernel gives the files in `/proc/net` to the container's root only if root is mapped when
    // the namespace is created. Otherwise nobody could list the tables of iptables.
    unshare(UnshareFlags::NEWNET)?;
    (&port).write_all(&[0]).and_then(|()| gate.read_exact(&mut [0])).to("hear the keeper")?;
    // With a single ID, the kernel allows no change of groups.
    let _ = rustix::thread::set_thread_groups(&[]);
    rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)
        .and_then(|()| rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))
        .and_then(|()| rustix::process::set_parent_process_death_signal(Some(Signal::KILL)))
        .and_then(|()| rustix::process::setsid())
        .to("become the container's root")?;
    unshare(UnshareFlags::NEWCGROUP)?;
    let withhold = rustix::thread::remove_capability_from_bounding_set;
    WITHHELD.into_iter().try_for_each(withhold).to("give up capabilities")?;
    for (resource, soft, hard) in
        [(Resource::Nproc, MOST_PROCESSES, MOST_PROCESSES), (Resource::Nofile, 1024, 1 << 19)]
    {
        let most = rustix::process::getrlimit(resource).maximum.map_or(hard, |it| it.min(hard));
        let limit = Rlimit { current: Some(soft.min(most)), maximum: Some(most) };
        rustix::process::setrlimit(resource, limit).to("set limits")?;
    }
    let copy = || terminal.try_clone().to("open the console");
    let mut agent = Command::new(stage::on_host(format!("/proc/self/fd/{}", program.as_raw_fd())));
    agent.arg0("/init").arg(console).env_clear().env(container::MARK, "store");
    Err(agent.stdin(OwnedFd::from(port)).stdout(copy()?).stderr(copy()?).exec())
        .to("start the agent")
}
