//! Starts, pauses and kills the init process of one boot of a container. The process is forked from
//! the supervisor into new namespaces, and then executes the agent.
//!
//! The *supervisor* is the process on the host that owns one container's mounts and starts each of
//! its boots. The *agent* is our program inside each machine, which carries out the host's
//! requests. Those requests come from the `store` process that runs the test.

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
use store_agent::container::{ContainerSpec, ID_COUNT, IdMapping};

use super::cgroup::Cgroup;
use super::{rootfs, unshare, veth};
use crate::{OperationContext, Result, system};

/// Capabilities that have no effect in a user namespace. They are dropped because systemd units
/// check for them to decide whether to skip themselves.
const DROPPED_CAPABILITIES: [CapabilitySet; 8] = [
    CapabilitySet::AUDIT_CONTROL,
    CapabilitySet::AUDIT_READ,
    CapabilitySet::MAC_ADMIN,
    CapabilitySet::MAC_OVERRIDE,
    CapabilitySet::SYSLOG,
    CapabilitySet::SYS_MODULE,
    CapabilitySet::SYS_RAWIO,
    CapabilitySet::SYS_TIME,
];
/// The limit on a container's processes and threads, so that a fork bomb does not exhaust the
/// host's process IDs.
const MAX_PROCESSES: u64 = 8192;

/// The running init process of a container.
pub(super) struct InitProcess {
    pid: Pid,
    pidfd: OwnedFd,
    /// The container's end of the console. Reading the host's end fails while no process has this
    /// end open.
    _terminal: File,
    cgroup: Option<Cgroup>,
}

impl InitProcess {
    /// Starts the init process. Also returns the descriptors for `store`: a pidfd, the socket to
    /// the agent, the console, and a packet socket for each network interface.
    pub(super) fn start(
        spec: &ContainerSpec,
        program: &File,
        boot: u32,
        interfaces: usize,
    ) -> Result<(Self, Vec<OwnedFd>)> {
        let (console, terminal, name) = console().context("create a console")?;
        rootfs::chown_to_root(&name, spec.ids)?;
        let (ours, theirs) = UnixStream::pair().context("create a socket")?;
        // The child waits on this pipe twice: for its ID maps, and for its control group and
        // interfaces.
        let (gate_reader, mut gate_writer) = io::pipe().context("create a pipe")?;
        // If this fails, the only consequence is that the container sees the host's uptime.
        let _ = restart_uptime();
        let Some((pid, pidfd)) = fork().context("create namespaces")? else {
            drop(gate_writer);
            let Err(error) = exec_init(gate_reader, program, theirs, &terminal, &name);
            let _ = writeln!(&terminal, "agent: {error}");
            std::process::exit(1);
        };
        drop(theirs);
        let mut init = Self { pid, pidfd, _terminal: terminal, cgroup: None };
        let mut finish_setup = || -> Result<_> {
            init.map_ids(spec.ids).context("map the container's users")?;
            gate_writer
                .write_all(&[0])
                .and_then(|()| (&ours).read_exact(&mut [0]))
                .context("create a network namespace")?;
            if let Some(parent) = &spec.cgroup {
                let cgroup = Cgroup::create(&rootfs::host_path(parent), spec.ids)?;
                init.cgroup.insert(cgroup).add_process(pid)?;
            }
            let pidfd = init.pidfd.try_clone().context("copy a descriptor")?;
            let sockets = (0..interfaces).map(|number| veth::create(boot, number, pid));
            let sockets = sockets.collect::<Result<Vec<_>>>()?;
            gate_writer.write_all(&[0]).context("start the container")?;
            Ok((pidfd, sockets))
        };
        match finish_setup() {
            Ok((pidfd, sockets)) => {
                Ok((init, [pidfd, ours.into(), console].into_iter().chain(sockets).collect()))
            }
            Err(error) => {
                init.kill();
                Err(error)
            }
        }
    }

    /// Kills the init process, and returns its wait status. The kernel kills all other processes of
    /// a PID namespace when its init process ends.
    pub(super) fn kill(self) -> i32 {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        let status = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove();
        }
        status.ok().flatten().map_or(libc::SIGKILL, |(_, status)| status.as_raw())
    }

    /// Stops or continues all processes of the container.
    pub(super) fn set_paused(&self, paused: bool) -> Result<()> {
        let signal = if paused { Signal::STOP } else { Signal::CONT };
        rustix::process::pidfd_send_signal(&self.pidfd, signal).context("signal the container")?;
        // `kill(-1)` reaches all other processes at once, but only from inside their PID namespace.
        // `setns` moves only the caller's later children into that namespace, so this forks twice.
        let signal_others = || {
            let kind = Some(LinkNameSpaceType::ProcessID);
            if rustix::thread::move_into_link_name_space(self.pidfd.as_fd(), kind).is_err() {
                return false;
            }
            run_in_child(|| {
                // SAFETY: the call takes no pointer. It fails harmlessly if there is no other
                // process.
                unsafe { libc::kill(-1, signal.as_raw()) };
                true
            })
        };
        if !run_in_child(signal_others) {
            return Err("cannot signal the container's processes".into());
        }
        Ok(())
    }

    /// Writes the user and group ID maps of the init process's user namespace.
    fn map_ids(&self, ids: IdMapping) -> io::Result<()> {
        // The kernel refuses a range that spans two ranges of the supervisor's own ID map, so
        // `Same`, which maps each ID to itself, needs one line for ID 0 and one for the others.
        let map = match ids {
            IdMapping::One => "0 0 1\n".to_owned(),
            IdMapping::Same => format!("0 0 1\n1 1 {}\n", ID_COUNT - 1),
            IdMapping::Shifted => format!("0 1 {ID_COUNT}\n"),
        };
        let directory = rootfs::host_path(format!("/proc/{}", self.pid));
        // If the host runs out of memory, its OOM killer should prefer the container.
        let _ = fs::write(directory.join("oom_score_adj"), "500");
        fs::write(directory.join("uid_map"), &map)?;
        fs::write(directory.join("gid_map"), &map)
    }
}

/// Creates a pseudo-terminal. Returns the host's end, the container's end, and the path of the
/// container's end.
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

/// Creates a time namespace for the next child, in which the clocks that count from the boot start
/// near zero. The kernel accepts the offsets only until a process has entered the namespace.
fn restart_uptime() -> Result<()> {
    unshare(UnshareFlags::NEWTIME)?;
    let [monotonic, boottime] = [ClockId::Monotonic, ClockId::Boottime]
        .map(|clock| rustix::time::clock_gettime(clock).tv_sec);
    let offsets = format!("monotonic -{monotonic} 0\nboottime -{boottime} 0\n");
    fs::write(rootfs::host_path("/proc/self/timens_offsets"), offsets).context("set the clocks")
}

/// Forks into new namespaces. Returns the child's process ID and a pidfd in the parent, and `None`
/// in the child.
fn fork() -> io::Result<Option<(Pid, OwnedFd)>> {
    let namespaces = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS;
    let flags = namespaces | libc::CLONE_PIDFD | libc::SIGCHLD;
    let mut pidfd: RawFd = -1;
    // SAFETY: with no stack and no CLONE_VM this is a fork, of a process that has one thread.
    match unsafe {
        libc::syscall(libc::SYS_clone, flags, 0_usize, &raw mut pidfd, 0_usize, 0_usize)
    } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just made this descriptor for us.
        id => Ok(Pid::from_raw(id as i32).map(|pid| (pid, unsafe { OwnedFd::from_raw_fd(pidfd) }))),
    }
}

/// Runs `work` in a forked child, and returns whether it returned true.
fn run_in_child(work: impl FnOnce() -> bool) -> bool {
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        -1 => false,
        0 => std::process::exit((!work()).into()),
        id => rustix::process::waitpid(Pid::from_raw(id), WaitOptions::empty())
            .is_ok_and(|ended| ended.is_some_and(|(_, status)| status.exit_status() == Some(0))),
    }
}

/// Runs in the forked child. Becomes the container's root user, drops privileges, and executes the
/// agent with `port` as its connection to the host.
fn exec_init(
    mut gate_reader: PipeReader,
    program: &File,
    port: UnixStream,
    terminal: &File,
    console: &Path,
) -> Result<Infallible> {
    gate_reader.read_exact(&mut [0]).context("wait for the supervisor")?;
    // The kernel gives the files in `/proc/net` to the container's root user only if that user is
    // mapped when the network namespace is created. Otherwise, no user could list the tables of
    // iptables.
    unshare(UnshareFlags::NEWNET)?;
    (&port)
        .write_all(&[0])
        .and_then(|()| gate_reader.read_exact(&mut [0]))
        .context("wait for the supervisor")?;
    // This fails in a container with a single ID, where the kernel denies `setgroups`.
    let _ = rustix::thread::set_thread_groups(&[]);
    // The kernel clears the parent-death signal when the IDs change, so the signal is set
    // afterwards.
    rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)
        .and_then(|()| rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))
        .and_then(|()| rustix::process::set_parent_process_death_signal(Some(Signal::KILL)))
        .and_then(|()| rustix::process::setsid())
        .context("become the container's root")?;
    // A cgroup namespace is rooted at the current group, so it is created after the supervisor has
    // moved this process.
    unshare(UnshareFlags::NEWCGROUP)?;
    for capability in DROPPED_CAPABILITIES {
        rustix::thread::remove_capability_from_bounding_set(capability)
            .context("give up capabilities")?;
    }
    for (resource, soft, hard) in
        [(Resource::Nproc, MAX_PROCESSES, MAX_PROCESSES), (Resource::Nofile, 1024, 1 << 19)]
    {
        let maximum =
            rustix::process::getrlimit(resource).maximum.map_or(hard, |limit| limit.min(hard));
        let limit = Rlimit { current: Some(soft.min(maximum)), maximum: Some(maximum) };
        rustix::process::setrlimit(resource, limit).context("set limits")?;
    }
    let copy = || terminal.try_clone().context("open the console");
    let mut agent =
        Command::new(rootfs::host_path(format!("/proc/self/fd/{}", program.as_raw_fd())));
    agent.arg0("/init").arg(console).env_clear().env(system::CONTAINER_VARIABLE, "store");
    Err(agent.stdin(OwnedFd::from(port)).stdout(copy()?).stderr(copy()?).exec())
        .context("start the agent")
}
