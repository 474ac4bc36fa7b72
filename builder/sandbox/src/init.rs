//! The sandbox's first process: it follows the [`Plan`], starts the command, and reaps orphans.
//!
//! When it exits, the kernel kills everything else in its PID namespace. It exits when the command
//! does, or when its socket to the caller closes, which no way of dying lets the caller avoid.
//! Nothing after the fork may allocate, lock or unwind.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, WaitOptions, chdir, pivot_root};
use rustix::thread::{CapabilitiesSecureBits, Gid, Uid};

use crate::plan::{HOST, NEW, Plan, Step};

/// A report to the caller is two numbers: one of these or the index of a step that failed, and an
/// error number or a wait status.
pub(crate) const STARTED: i32 = -1;
pub(crate) const NOT_EXECUTED: i32 = -2;
pub(crate) const EXITED: i32 = -3;
const BROKEN: i32 = -4;

/// The memory that the first process needs beyond the plan.
struct Launch {
    command: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    moved: Vec<RawFd>,
    error: c_int,
}

/// Starts the first process, which reports on `socket`. Returns its ID, and a pidfd for it.
pub(crate) fn fork(plan: &Plan, socket: BorrowedFd<'_>) -> io::Result<(u32, OwnedFd)> {
    let pointers = |strings: &[CString]| {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    let mut launch = Launch {
        command: pointers(&plan.command),
        environment: pointers(&plan.environment),
        moved: vec![-1; plan.descriptors.len()],
        error: 0,
    };
    let mut stack = vec![0_u128; 4096];
    let mut pidfd: RawFd = -1;
    let flags = plan.namespaces | libc::CLONE_PIDFD | libc::SIGCHLD;
    // SAFETY: with no stack and no CLONE_VM this is a fork. The child makes only system calls, on
    // memory that was prepared above, and never returns from `run`.
    match unsafe {
        libc::syscall(libc::SYS_clone, flags, 0_usize, &raw mut pidfd, 0_usize, 0_usize)
    } {
        -1 => Err(io::Error::last_os_error()),
        0 => run(plan, &mut launch, &mut stack, socket),
        // SAFETY: the kernel has just made this descriptor for us.
        id => Ok((id as u32, unsafe { OwnedFd::from_raw_fd(pidfd) })),
    }
}

fn run(plan: &Plan, launch: &mut Launch, stack: &mut [u128], socket: BorrowedFd<'_>) -> ! {
    reset_signals();
    // Out of the terminal's reach, and the terminal out of ours.
    let _ = rustix::process::setsid();
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let socket = arrange_descriptors(plan, &mut launch.moved, socket)
        .unwrap_or_else(|error| exit(socket, BROKEN, error.raw_os_error()));
    for (index, step) in (0..).zip(&plan.steps) {
        if let Err(error) = perform(step, socket) {
            exit(socket, index, error.raw_os_error());
        }
    }
    match start(launch, stack).and_then(|command| supervise(command, launch.error, socket)) {
        Ok(status) => exit(socket, EXITED, status),
        Err(error) => exit(socket, BROKEN, error.raw_os_error()),
    }
}

/// Puts the command's descriptors at their numbers, then the socket, and closes all others.
fn arrange_descriptors(
    plan: &Plan,
    moved: &mut [RawFd],
    socket: BorrowedFd<'_>,
) -> Result<BorrowedFd<'static>> {
    let end = plan.descriptors.iter().map(|(number, _)| number + 1).max().unwrap_or(0);
    // Everything is first copied out of the way, since a number may be in use by another.
    let socket = rustix::io::fcntl_dupfd_cloexec(socket, end + 1)?.into_raw_fd();
    for (copy, (_, descriptor)) in moved.iter_mut().zip(&plan.descriptors) {
        *copy = rustix::io::fcntl_dupfd_cloexec(descriptor, end + 1)?.into_raw_fd();
    }
    close_range(0, end)?;
    // SAFETY: nothing in this process uses the descriptors that are replaced or closed again.
    unsafe {
        for (copy, (number, _)) in moved.iter().zip(&plan.descriptors) {
            checked(libc::dup2(*copy, *number))?;
        }
        checked(libc::dup3(socket, end, libc::O_CLOEXEC))?;
        close_range(end + 1, RawFd::MAX)?;
        Ok(BorrowedFd::borrow_raw(end))
    }
}

fn perform(step: &Step, socket: BorrowedFd<'_>) -> Result<()> {
    let unless_there =
        |result: Result<()>| result.or_else(|e| (e == Errno::EXIST).then_some(()).ok_or(e));
    let (file_mode, folder_mode) = (Mode::from_raw_mode(0o644), Mode::from_raw_mode(0o755));
    let create = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
    match step {
        Step::Write { path, bytes } => {
            let written = rustix::io::write(rustix::fs::open(path, create, file_mode)?, bytes)?;
            (written == bytes.len()).then_some(()).ok_or(Errno::NOSPC)
        }
        Step::Attempt { path, bytes } => {
            let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
            let _ = file.and_then(|file| rustix::io::write(file, bytes));
            Ok(())
        }
        Step::LimitProcesses(most) => {
            let allowed = rustix::process::getrlimit(Resource::Nproc).maximum;
            let most = Some(allowed.map_or(*most, |allowed| allowed.min(*most)));
            rustix::process::setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })
        }
        Step::AwaitMaps => {
            (rustix::io::read(socket, &mut [0])? == 1).then_some(()).ok_or(Errno::PIPE)
        }
        Step::BecomeUser(uid, gid) => {
            let (uid, gid) = (Uid::from_raw(*uid), Gid::from_raw(*gid));
            // The command's filter and bounding set still need the capabilities.
            rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_res_gid(gid, gid, gid)?;
            rustix::thread::set_thread_res_uid(uid, uid, uid)
        }
        Step::ControlTerminal => {
            // SAFETY: descriptor 0 has been put in place, and stays open.
            rustix::process::ioctl_tiocsctty(unsafe { BorrowedFd::borrow_raw(0) })
        }
        Step::LeaveHost => {
            // `pivot_root` refuses shared mounts, and later mounts of the host are not for us.
            let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
            rustix::mount::mount_change(c"/", private)?;
            // The pivot takes this mount away again, so it hides nothing of the host.
            rustix::mount::mount(c"tmpfs", c"/tmp", c"tmpfs", MountFlags::NODEV, None)?;
            chdir(c"/tmp")?;
            rustix::fs::mkdir(&HOST[1..], folder_mode)?;
            pivot_root(c".", &HOST[1..])?;
            // A link in the sandbox's root could lead a later step there, to create a mount point.
            restrict(HOST, libc::MOUNT_ATTR_RDONLY, libc::AT_RECURSIVE)
        }
        Step::Folder(path) => unless_there(rustix::fs::mkdir(path, folder_mode)),
        Step::MountPoint(path) => {
            unless_there(rustix::fs::open(path, create | OFlags::EXCL, file_mode).map(drop))
        }
        Step::Link { path, target } => rustix::fs::symlink(target, path),
        Step::Bind { from, to, attributes } => {
            rustix::mount::mount_bind_recursive(from, to)?;
            restrict(to, *attributes, libc::AT_RECURSIVE)?;
            // The copy is read-only like all of the host. What the host has made so stays so.
            let writes = attributes & libc::MOUNT_ATTR_RDONLY == 0;
            if writes { set_attributes(to, 0, libc::MOUNT_ATTR_RDONLY, 0) } else { Ok(()) }
        }
        Step::Mount { kind, to, options } => {
            let devices = if *kind == c"devpts" { MountFlags::empty() } else { MountFlags::NODEV };
            let programs = if *kind == c"tmpfs" { MountFlags::empty() } else { MountFlags::NOEXEC };
            rustix::mount::mount(
                *kind,
                to,
                *kind,
                MountFlags::NOSUID | devices | programs,
                options.as_c_str(),
            )
        }
        Step::Seal(path) => restrict(path, libc::MOUNT_ATTR_RDONLY, 0),
        Step::Enter => {
            // This stacks the old root on the new one, from where it is unmounted.
            chdir(NEW)?;
            pivot_root(c".", c".")?;
            rustix::mount::unmount(c".", UnmountFlags::DETACH)
        }
        Step::Loopback => bring_up_loopback(),
        Step::HostName => {
            rustix::system::sethostname(b"localhost")?;
            rustix::system::setdomainname(b"(none)")
        }
        Step::ChangeFolder(path) => chdir(path),
    }
}

pub(crate) fn restrict(path: &CStr, attributes: u64, flags: c_int) -> Result<()> {
    set_attributes(path, attributes, 0, flags)
}

/// Unlike a remount, this leaves alone the flags that the host has locked.
fn set_attributes(path: &CStr, set: u64, clear: u64, flags: c_int) -> Result<()> {
    let change = libc::mount_attr { attr_set: set, attr_clr: clear, propagation: 0, userns_fd: 0 };
    let (call, size) = (libc::SYS_mount_setattr, mem::size_of_val(&change));
    // SAFETY: the path and the structure outlive the call, which only reads them.
    checked(unsafe { libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), flags, &change, size) }
        as c_int)
    .map(drop)
}

fn bring_up_loopback() -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros are a valid request, and the call reads no more than its size.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as c_char, b'o' as c_char]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        checked(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)).map(drop)
    }
}

/// Starts the command. If it could not be executed, `launch.error` says why.
fn start(launch: &mut Launch, stack: &mut [u128]) -> Result<Option<Pid>> {
    extern "C" fn execute(launch: *mut c_void) -> c_int {
        // SAFETY: the parent is suspended, so `launch` is ours, and its lists end with null.
        unsafe {
            let launch = &mut *launch.cast::<Launch>();
            libc::execve(launch.command[0], launch.command.as_ptr(), launch.environment.as_ptr());
            launch.error = *libc::__errno_location();
        }
        127
    }

    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    checked(crate::filter::install())?;
    // With an empty bounding set, not even root gains a capability by `execve`.
    for capability in 0..64 as libc::c_ulong {
        // SAFETY: takes only numbers. Those past the kernel's last capability fail, harmlessly.
        unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0_usize, 0_usize, 0_usize) };
    }
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    let (top, launch) = (stack.as_mut_ptr_range().end, ptr::from_mut(launch));
    // SAFETY: the child has a stack of its own, and we sleep until it executes or exits.
    checked(unsafe { libc::clone(execute, top.cast(), flags, launch.cast()) }).map(Pid::from_raw)
}

/// Waits for the command, and returns its wait status.
fn supervise(command: Option<Pid>, error: c_int, socket: BorrowedFd<'_>) -> Result<i32> {
    if error != 0 {
        exit(socket, NOT_EXECUTED, error);
    }
    close_range(0, socket.as_raw_fd() - 1)?;
    report(socket, STARTED, 0);
    // SAFETY: the set is initialised before use, and `signalfd` returns a new descriptor.
    let deaths = unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &set, libc::SFD_NONBLOCK))?)
    };
    loop {
        while let Some((pid, status)) = rustix::process::wait(WaitOptions::NOHANG)? {
            if Some(pid) == command {
                return Ok(status.as_raw());
            }
        }
        let mut watched =
            [PollFd::new(&socket, PollFlags::IN), PollFd::new(&deaths, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            return Err(Errno::PIPE);
        }
        let _ = rustix::io::read(&deaths, &mut [0; 128]);
    }
}

/// Undoes the caller's handlers and mask; `execve` would keep what is ignored or blocked.
fn reset_signals() {
    // SAFETY: the default action runs no code of ours, and an all-zero set is empty.
    unsafe {
        for signal in 1..=64 {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
    }
}

fn close_range(first: RawFd, last: RawFd) -> Result<()> {
    // SAFETY: the owners of these descriptors are never dropped or used in this process.
    checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } as c_int).map(drop)
}

fn checked(result: c_int) -> Result<c_int> {
    match result {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        result => Ok(result),
    }
}

fn report(socket: BorrowedFd<'_>, what: i32, value: i32) {
    // If nobody listens, `supervise` finds out.
    let _ = rustix::io::write(socket, [what.to_ne_bytes(), value.to_ne_bytes()].as_flattened());
}

fn exit(socket: BorrowedFd<'_>, what: i32, value: i32) -> ! {
    report(socket, what, value);
    // SAFETY: ends the process without running the caller's destructors or exit handlers.
    unsafe { libc::_exit(0) }
}
