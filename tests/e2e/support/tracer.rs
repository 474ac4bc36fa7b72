//! Simulates a crash: traces a command with `ptrace`, and kills it just before its Nth system call
//! that changes a file.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// The system calls that the tracer counts.
const FILE_CHANGING_SYSCALLS: [libc::c_long; 22] = [
    libc::SYS_write,
    libc::SYS_pwrite64,
    libc::SYS_copy_file_range,
    libc::SYS_ftruncate,
    libc::SYS_mkdir,
    libc::SYS_rmdir,
    libc::SYS_unlink,
    libc::SYS_unlinkat,
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    libc::SYS_link,
    libc::SYS_linkat,
    libc::SYS_symlink,
    libc::SYS_chmod,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_utimensat,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_syncfs,
    libc::SYS_flock,
];

/// Runs `command`, and kills it on entry to file-changing system call number `kill_at`, counted
/// from 1 across all its threads.
///
/// Returns how many of those calls were entered. The count is below `kill_at` if the command
/// finished first, in which case it must have succeeded.
pub(crate) fn kill_at_syscall(command: &mut Command, kill_at: usize) -> usize {
    // SAFETY: These calls take only integers, or pointers to local variables that they fill in.
    unsafe {
        command.pre_exec(|| match libc::ptrace(libc::PTRACE_TRACEME, 0, 0_usize, 0_usize) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        });
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let child = child.expect("this host does not let a test trace its own child").id() as i32;
        let mut count = 0;
        let mut status = 0;
        libc::waitpid(child, &mut status, 0);
        let options =
            libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
        libc::ptrace(libc::PTRACE_SETOPTIONS, child, 0_usize, options as usize);
        libc::ptrace(libc::PTRACE_SYSCALL, child, 0_usize, 0_usize);
        loop {
            // `__WNOTHREAD` leaves out the children of other tests, which run on other threads.
            let thread = libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD);
            assert_ne!(thread, -1);
            if !libc::WIFSTOPPED(status) {
                if thread == child {
                    assert!(
                        count >= kill_at || status == 0,
                        "the command failed without being killed: {command:?}"
                    );
                    return count;
                }
                continue;
            }
            let mut registers: libc::user_regs_struct = std::mem::zeroed();
            libc::ptrace(libc::PTRACE_GETREGS, thread, 0_usize, &raw mut registers);
            // On entry to a system call, the result register still holds `-ENOSYS`.
            let is_syscall_entry = libc::WSTOPSIG(status) == libc::SIGTRAP | 0x80
                && registers.rax as i64 == -i64::from(libc::ENOSYS);
            count += usize::from(
                is_syscall_entry && FILE_CHANGING_SYSCALLS.contains(&(registers.orig_rax as i64)),
            );
            if count >= kill_at {
                libc::kill(child, libc::SIGKILL);
            }
            libc::ptrace(libc::PTRACE_SYSCALL, thread, 0_usize, 0_usize);
        }
    }
}
