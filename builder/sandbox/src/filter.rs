//! Keeps a sandbox from the kernel's keyrings. No namespace hides those: a command inherits the
//! caller's session keyring, with whatever tickets and passphrases are in it.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, sock_filter,
};

/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;
const X32_BIT: u32 = 0x4000_0000;
/// `add_key`, `request_key` and `keyctl` have consecutive numbers.
const NATIVE: u32 = libc::SYS_add_key as u32;
const I386: u32 = 286;

/// A jump says how many instructions to skip if its test holds, and if it does not.
static PROGRAM: [sock_filter; 11] = [
    step(BPF_LD | BPF_ABS, ARCHITECTURE, 0, 0),
    step(BPF_JMP | BPF_JEQ, AUDIT_ARCH_I386, 0, 3),
    step(BPF_LD | BPF_ABS, NUMBER, 0, 0),
    step(BPF_JMP | BPF_JGE, I386, 0, 6),
    step(BPF_JMP | BPF_JGT, I386 + 2, 5, 4),
    step(BPF_LD | BPF_ABS, NUMBER, 0, 0),
    step(BPF_ALU | BPF_AND, !X32_BIT, 0, 0),
    step(BPF_JMP | BPF_JGE, NATIVE, 0, 2),
    step(BPF_JMP | BPF_JGT, NATIVE + 2, 1, 0),
    step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
];

/// For the calling process and all that it starts. It does not allocate.
pub(crate) fn install() -> libc::c_int {
    let program =
        libc::sock_fprog { len: PROGRAM.len() as u16, filter: PROGRAM.as_ptr().cast_mut() };
    // Without the flag, older kernels slow a filtered process down against speculation.
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: the call only reads the program.
    unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) as libc::c_int }
}

const fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}
