//! A seccomp filter that makes the kernel's keyring system calls fail with `ENOSYS`.
//!
//! No namespace isolates keyrings. Without the filter, a sandboxed command would inherit the caller's
//! session keyring, with any Kerberos tickets and passphrases in it.

use std::io;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, sock_filter,
};

/// The offset of the system call's number in `struct seccomp_data`.
const SYSCALL_NUMBER_OFFSET: u32 = 0;
/// The offset of the calling convention's architecture in `struct seccomp_data`.
const ARCHITECTURE_OFFSET: u32 = 4;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;
/// The x32 ABI uses the x86-64 system call numbers with this bit set.
const X32_SYSCALL_BIT: u32 = 0x4000_0000;
/// The number of `add_key`. On both architectures, `request_key` and `keyctl` have the next two.
const ADD_KEY_X86_64: u32 = libc::SYS_add_key as u32;
const ADD_KEY_I386: u32 = 286;

static FILTER: [sock_filter; 11] = [
    instruction(BPF_LD | BPF_ABS, ARCHITECTURE_OFFSET, 0, 0),
    instruction(BPF_JMP | BPF_JEQ, AUDIT_ARCH_I386, 0, 3),
    // These three instructions handle i386 system calls.
    instruction(BPF_LD | BPF_ABS, SYSCALL_NUMBER_OFFSET, 0, 0),
    instruction(BPF_JMP | BPF_JGE, ADD_KEY_I386, 0, 6),
    instruction(BPF_JMP | BPF_JGT, ADD_KEY_I386 + 2, 5, 4),
    // These four instructions handle x86-64 and x32 system calls.
    instruction(BPF_LD | BPF_ABS, SYSCALL_NUMBER_OFFSET, 0, 0),
    instruction(BPF_ALU | BPF_AND, !X32_SYSCALL_BIT, 0, 0),
    instruction(BPF_JMP | BPF_JGE, ADD_KEY_X86_64, 0, 2),
    instruction(BPF_JMP | BPF_JGT, ADD_KEY_X86_64 + 2, 1, 0),
    instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
];

/// Blocks the kernel's keyrings for the calling process and all its descendants.
///
/// The process needs `CAP_SYS_ADMIN` or `no_new_privs`. This function does not allocate.
pub fn hide_keyrings() -> io::Result<()> {
    let program = libc::sock_fprog { len: FILTER.len() as u16, filter: FILTER.as_ptr().cast_mut() };
    // Without this flag, older kernels slow a filtered process down with Spectre mitigations.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the system call only reads the program.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Encodes a classic BPF instruction. The last two arguments say how many instructions a jump skips.
const fn instruction(code: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: skip_if_true, jf: skip_if_false, k: operand }
}
