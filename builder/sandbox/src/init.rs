//! The sandbox's init process (PID 1): it performs the steps of a [`SandboxSetup`], starts the command,
//! and reaps orphans.
//!
//! When init exits, the kernel kills every other process in its PID namespace. Init exits when the
//! command does, or when its socket to the parent closes, which happens however the parent dies.
//!
//! Init is forked from a multi-threaded program, so no code that runs after the fork may allocate, take
//! a lock or unwind.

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

use crate::seccomp::hide_keyrings;
use crate::setup::{HOST_ROOTFS, NEW_ROOTFS, SandboxSetup, SetupStep};

// Init reports to its parent with messages of two `i32`s: a code and a value. The code is one of the
// constants below, or else the index of a setup step that failed, with an errno as the value.

/// The command has been executed.
pub(crate) const STARTED: i32 = -1;
/// `execve` failed. The value is the errno.
pub(crate) const EXEC_FAILED: i32 = -2;
/// The command has ended. The value is its wait status.
pub(crate) const EXITED: i32 = -3;
/// Init failed outside the setup steps. The value is the errno.
const INIT_FAILED: i32 = -4;

/// Memory that is allocated before the fork, for init to use.
struct InitBuffers {
    /// The null-terminated arguments of `execve`.
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    /// Room for a temporary copy of each descriptor that the command gets.
    descriptor_copies: Vec<RawFd>,
    /// The errno of `execve`, or 0. The command's process writes it while it still shares init's memory.
    exec_errno: c_int,
}

/// Starts init, which reports on `socket`. Returns its PID in the caller's namespace, and a pidfd.
pub(crate) fn fork(setup: &SandboxSetup, socket: BorrowedFd<'_>) -> io::Result<(u32, OwnedFd)> {
    let null_terminated = |strings: &[CString]| {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    let mut buffers = InitBuffers {
        argv: null_terminated(&setup.command),
        envp: null_terminated(&setup.environment),
        descriptor_copies: vec![-1; setup.descriptors.len()],
        exec_errno: 0,
    };
    // The command's process runs on this 64 KiB stack until `execve`. The element type gives 16-byte alignment.
    let mut stack = vec![0_u128; 4096];
    let mut pidfd: RawFd = -1;
    let flags = setup.namespaces | libc::CLONE_PIDFD | libc::SIGCHLD;
    // SAFETY: with no stack and no CLONE_VM this is a fork. The child makes only system calls, on
    // memory that was prepared above, and never returns from `run`.
    match unsafe {
        libc::syscall(libc::SYS_clone, flags, 0_usize, &raw mut pidfd, 0_usize, 0_usize)
    } {
        -1 => Err(io::Error::last_os_error()),
        0 => run(setup, &mut buffers, &mut stack, socket),
        // SAFETY: the kernel has just made this descriptor for us.
        pid => Ok((pid as u32, unsafe { OwnedFd::from_raw_fd(pidfd) })),
    }
}

/// The main function of init.
fn run(
    setup: &SandboxSetup,
    buffers: &mut InitBuffers,
    stack: &mut [u128],
    socket: BorrowedFd<'_>,
) -> ! {
    reset_signals();
    // In a new session, the sandbox gets no signals from the caller's terminal, and cannot control it.
    let _ = rustix::process::setsid();
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let socket = match arrange_descriptors(setup, &mut buffers.descriptor_copies, socket) {
        Ok(socket) => socket,
        Err(error) => exit(socket, INIT_FAILED, error.raw_os_error()),
    };
    for (index, step) in (0..).zip(&setup.steps) {
        if let Err(error) = perform(step, socket) {
            exit(socket, index, error.raw_os_error());
        }
    }
    let command = match start_command(buffers, stack) {
        Ok(command) => command,
        Err(error) => exit(socket, INIT_FAILED, error.raw_os_error()),
    };
    if buffers.exec_errno != 0 {
        exit(socket, EXEC_FAILED, buffers.exec_errno);
    }
    match supervise(command, socket) {
        Ok(status) => exit(socket, EXITED, status),
        Err(error) => exit(socket, INIT_FAILED, error.raw_os_error()),
    }
}

/// Moves the command's descriptors to their numbers, puts the socket just above them, and closes all
/// other descriptors. Returns the moved socket.
fn arrange_descriptors(
    setup: &SandboxSetup,
    copies: &mut [RawFd],
    socket: BorrowedFd<'_>,
) -> Result<BorrowedFd<'static>> {
    let socket_number = setup.descriptors.iter().map(|(number, _)| number + 1).max().unwrap_or(0);
    // One descriptor may occupy the number that another needs, so all are first copied to higher numbers.
    let socket = rustix::io::fcntl_dupfd_cloexec(socket, socket_number + 1)?.into_raw_fd();
    for (copy, (_, descriptor)) in copies.iter_mut().zip(&setup.descriptors) {
        *copy = rustix::io::fcntl_dupfd_cloexec(descriptor, socket_number + 1)?.into_raw_fd();
    }
    close_range(0, socket_number)?;
    // SAFETY: nothing in this process uses the descriptors that are replaced or closed again.
    unsafe {
        for (copy, (number, _)) in copies.iter().zip(&setup.descriptors) {
            check_errno(libc::dup2(*copy, *number))?;
        }
        check_errno(libc::dup3(socket, socket_number, libc::O_CLOEXEC))?;
        close_range(socket_number + 1, RawFd::MAX)?;
        Ok(BorrowedFd::borrow_raw(socket_number))
    }
}

/// Performs one setup step. `socket` is the connection to the parent.
fn perform(step: &SetupStep, socket: BorrowedFd<'_>) -> Result<()> {
    let file_mode = Mode::from_raw_mode(0o644);
    let directory_mode = Mode::from_raw_mode(0o755);
    let create = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
    match step {
        SetupStep::WriteFile { path, bytes } => {
            let written = rustix::io::write(rustix::fs::open(path, create, file_mode)?, bytes)?;
            if written == bytes.len() { Ok(()) } else { Err(Errno::NOSPC) }
        }
        SetupStep::TryWriteSetting { path, bytes } => {
            let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
            let _ = file.and_then(|file| rustix::io::write(file, bytes));
            Ok(())
        }
        SetupStep::LimitProcesses(limit) => {
            let hard_limit = rustix::process::getrlimit(Resource::Nproc).maximum;
            let limit = Some(hard_limit.map_or(*limit, |hard_limit| hard_limit.min(*limit)));
            rustix::process::setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })
        }
        SetupStep::WaitForIdMaps => {
            let length = rustix::io::read(socket, &mut [0])?;
            if length == 1 { Ok(()) } else { Err(Errno::PIPE) }
        }
        SetupStep::BecomeUser { uid, gid } => {
            let uid = Uid::from_raw(*uid);
            let gid = Gid::from_raw(*gid);
            // Changing the user normally clears all capabilities, but `start_command` still needs them.
            rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_res_gid(gid, gid, gid)?;
            rustix::thread::set_thread_res_uid(uid, uid, uid)
        }
        SetupStep::SetControllingTerminal => {
            // SAFETY: descriptor 0 has been put in place, and stays open.
            rustix::process::ioctl_tiocsctty(unsafe { BorrowedFd::borrow_raw(0) })
        }
        SetupStep::PivotToStaging => {
            // `pivot_root` refuses shared mounts, and the host's later mounts must not propagate here.
            let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
            rustix::mount::mount_change(c"/", private)?;
            // `pivot_root` moves this mount to `/`, so it does not hide the host's `/tmp` afterwards.
            rustix::mount::mount(c"tmpfs", c"/tmp", c"tmpfs", MountFlags::NODEV, None)?;
            chdir(c"/tmp")?;
            rustix::fs::mkdir(&HOST_ROOTFS[1..], directory_mode)?;
            pivot_root(c".", &HOST_ROOTFS[1..])?;
            // Without this, a symbolic link in the sandbox's root file system could make a later step
            // create a mount point on the host.
            restrict_mount(HOST_ROOTFS, libc::MOUNT_ATTR_RDONLY, libc::AT_RECURSIVE)
        }
        SetupStep::CreateDirectory(path) => ignore_exists(rustix::fs::mkdir(path, directory_mode)),
        SetupStep::CreateEmptyFile(path) => {
            ignore_exists(rustix::fs::open(path, create | OFlags::EXCL, file_mode).map(drop))
        }
        SetupStep::CreateSymlink { path, target } => rustix::fs::symlink(target, path),
        SetupStep::Bind { from, to, attributes } => {
            rustix::mount::mount_bind_recursive(from, to)?;
            restrict_mount(to, *attributes, libc::AT_RECURSIVE)?;
            // The bind mount inherits the read-only flag that `PivotToStaging` put on the whole host. The
            // kernel refuses to clear the flag if the host itself has mounted the source read-only.
            let is_writable = attributes & libc::MOUNT_ATTR_RDONLY == 0;
            if is_writable {
                set_mount_attributes(to, 0, libc::MOUNT_ATTR_RDONLY, 0)?;
            }
            Ok(())
        }
        SetupStep::Mount { file_system, to, options } => {
            let mut flags = MountFlags::NOSUID;
            if *file_system != c"devpts" {
                flags |= MountFlags::NODEV;
            }
            if *file_system != c"tmpfs" {
                flags |= MountFlags::NOEXEC;
            }
            rustix::mount::mount(*file_system, to, *file_system, flags, options.as_c_str())
        }
        SetupStep::MakeReadOnly(path) => restrict_mount(path, libc::MOUNT_ATTR_RDONLY, 0),
        SetupStep::PivotToNewRootfs => {
            // `pivot_root(".", ".")` stacks the old root mount on top of the new one, where it can be
            // unmounted. See pivot_root(2).
            chdir(NEW_ROOTFS)?;
            pivot_root(c".", c".")?;
            rustix::mount::unmount(c".", UnmountFlags::DETACH)
        }
        SetupStep::BringUpLoopback => bring_up_loopback(),
        SetupStep::SetHostName => {
            rustix::system::sethostname(b"localhost")?;
            rustix::system::setdomainname(b"(none)")
        }
        SetupStep::ChangeDirectory(path) => chdir(path),
    }
}

fn ignore_exists(result: Result<()>) -> Result<()> {
    match result {
        Err(Errno::EXIST) => Ok(()),
        result => result,
    }
}

/// Adds `attributes` (`MOUNT_ATTR_*`) to the mount at `path`. `flags` is 0 or `AT_RECURSIVE`.
pub(crate) fn restrict_mount(path: &CStr, attributes: u64, flags: c_int) -> Result<()> {
    set_mount_attributes(path, attributes, 0, flags)
}

/// Calls mount_setattr(2). A remount would have to repeat every flag that the kernel has locked on
/// a mount from the host. This call changes only the flags that it is given.
fn set_mount_attributes(path: &CStr, set: u64, clear: u64, flags: c_int) -> Result<()> {
    let change = libc::mount_attr { attr_set: set, attr_clr: clear, propagation: 0, userns_fd: 0 };
    let size = mem::size_of_val(&change);
    // SAFETY: the path and the structure outlive the call, which only reads them.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, path.as_ptr(), flags, &change, size)
    };
    check_errno(result as c_int).map(drop)
}

fn bring_up_loopback() -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros are a valid request, and the call reads no more than its size.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as c_char, b'o' as c_char]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        check_errno(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)).map(drop)
    }
}

/// Gives up all privileges, and starts the command. If `execve` fails, `buffers.exec_errno` says why.
fn start_command(buffers: &mut InitBuffers, stack: &mut [u128]) -> Result<Option<Pid>> {
    extern "C" fn execute(buffers: *mut c_void) -> c_int {
        // SAFETY: init is suspended, so nothing else uses the buffers, and their lists end with null.
        unsafe {
            let buffers = &mut *buffers.cast::<InitBuffers>();
            libc::execve(buffers.argv[0], buffers.argv.as_ptr(), buffers.envp.as_ptr());
            buffers.exec_errno = *libc::__errno_location();
        }
        127
    }

    // Init holds a copy of the caller's memory, which the command must not read through ptrace.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    hide_keyrings().map_err(|error| errno_of(&error))?;
    // With an empty bounding set, not even the root user gains a capability by `execve`.
    for capability in 0..64 as libc::c_ulong {
        // SAFETY: takes only numbers. Those past the kernel's last capability fail, harmlessly.
        unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0_usize, 0_usize, 0_usize) };
    }
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    let stack_top = stack.as_mut_ptr_range().end;
    // SAFETY: the child has a stack of its own, and init is suspended until the child executes or exits.
    let pid =
        unsafe { libc::clone(execute, stack_top.cast(), flags, ptr::from_mut(buffers).cast()) };
    check_errno(pid).map(Pid::from_raw)
}

/// Reaps processes until the command ends, and returns the command's wait status. Fails if the parent
/// closes the socket first.
fn supervise(command: Option<Pid>, socket: BorrowedFd<'_>) -> Result<i32> {
    close_range(0, socket.as_raw_fd() - 1)?;
    report(socket, STARTED, 0);
    // SAFETY: the set is initialised before use, and `signalfd` returns a new descriptor.
    let sigchld_fd = unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        OwnedFd::from_raw_fd(check_errno(libc::signalfd(-1, &set, libc::SFD_NONBLOCK))?)
    };
    loop {
        while let Some((pid, status)) = rustix::process::wait(WaitOptions::NOHANG)? {
            if Some(pid) == command {
                return Ok(status.as_raw());
            }
        }
        let mut watched =
            [PollFd::new(&socket, PollFlags::IN), PollFd::new(&sigchld_fd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            return Err(Errno::PIPE);
        }
        let _ = rustix::io::read(&sigchld_fd, &mut [0; 128]);
    }
}

/// Restores the default signal actions and mask, since `execve` keeps signals ignored or blocked.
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
    check_errno(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } as c_int).map(drop)
}

/// Converts the return value of a libc function, where -1 means that `errno` is set.
fn check_errno(result: c_int) -> Result<c_int> {
    if result == -1 { Err(errno_of(&io::Error::last_os_error())) } else { Ok(result) }
}

fn errno_of(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// Sends a message to the parent.
fn report(socket: BorrowedFd<'_>, code: i32, value: i32) {
    // The write fails only if the parent has closed the socket, which `supervise` notices.
    let _ = rustix::io::write(socket, [code.to_ne_bytes(), value.to_ne_bytes()].as_flattened());
}

/// Sends a last message to the parent, and ends init.
fn exit(socket: BorrowedFd<'_>, code: i32, value: i32) -> ! {
    report(socket, code, value);
    // SAFETY: ends the process without running the caller's destructors or exit handlers.
    unsafe { libc::_exit(0) }
}
