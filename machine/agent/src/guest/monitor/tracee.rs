//! Wrappers for ptrace(2) on one thread.
//!
//! The kernel requires the thread to be stopped for every request except [`Tracee::seize`] and
//! [`Tracee::interrupt`]. A request on a stopped thread fails only if the thread has been killed
//! meanwhile, which is why several methods ignore errors.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program in
//! a machine. Each time that a thread gets there is a *hit*. A *site* is one copy of the watched
//! code, of which an inlined function has several.

use std::fs::{self, File};
use std::io;
use std::mem::{offset_of, zeroed};
use std::os::unix::fs::FileExt;

use libc::{c_uint, siginfo_t, user_regs_struct};
use store_agent::monitoring::{Base, MAX_BLOCK_SIZE, Operand, ThreadState};

/// The number of hardware breakpoints that an x86-64 processor has.
pub(super) const MAX_BREAKPOINTS: usize = 4;
/// The general-purpose registers (`NT_PRSTATUS`).
pub(super) const GENERAL: RegisterSet =
    RegisterSet { note_type: 1, size: size_of::<user_regs_struct>() };
/// The x87 and SSE registers (`NT_PRFPREG`).
pub(super) const FLOATING: RegisterSet =
    RegisterSet { note_type: 2, size: size_of::<libc::user_fpregs_struct>() };
/// The XSAVE area (`NT_X86_XSTATE`), whose real size depends on the processor.
pub(super) const EXTENDED: RegisterSet = RegisterSet { note_type: 0x202, size: 16 << 10 };

/// A group of registers that `PTRACE_GETREGSET` transfers together.
#[derive(Clone, Copy)]
pub(super) struct RegisterSet {
    /// The ELF note type that identifies the group.
    note_type: usize,
    /// The maximum size of the group, in bytes.
    pub size: usize,
}

/// A thread, identified by its ID.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tracee(pub u32);

/// A thread that has stopped at a breakpoint, from which a watch's values can be read.
pub(super) struct StoppedThread<'a> {
    pub tracee: Tracee,
    pub registers: &'a user_regs_struct,
    /// The address of the watched site's first instruction.
    pub origin: u64,
}

impl Tracee {
    /// Attaches to the thread without stopping it. The threads and processes that it creates are
    /// traced too.
    pub(super) fn seize(self) -> io::Result<()> {
        let options = libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | libc::PTRACE_O_TRACEEXEC
            | libc::PTRACE_O_TRACESYSGOOD;
        self.request_without_pointer(libc::PTRACE_SEIZE, 0, options as usize)
    }

    /// Asks the thread to stop. It executes no further instruction of its program before it does.
    pub(super) fn interrupt(self) {
        let _ = self.request_without_pointer(libc::PTRACE_INTERRUPT, 0, 0);
    }

    /// Resumes the thread with a request such as `PTRACE_CONT`, and delivers `signal` unless that
    /// is zero.
    pub(super) fn resume(self, request: c_uint, signal: i32) {
        let _ = self.request_without_pointer(request, 0, signal as usize);
    }

    /// Reads a numeric field of proc_pid_status(5).
    pub(super) fn status(self, name: &str) -> Option<u32> {
        let status = fs::read(format!("/proc/{}/status", self.0)).ok()?;
        let status = String::from_utf8_lossy(&status);
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok())
    }

    /// Reads the thread's proc_pid_maps(5). The result is empty if the thread has exited.
    pub(super) fn maps(self) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{}/maps", self.0)).unwrap_or_default())
            .into()
    }

    pub(super) fn registers(self) -> io::Result<user_regs_struct> {
        // SAFETY: any bytes are a valid `user_regs_struct`, and the request writes exactly one.
        unsafe {
            let mut registers: user_regs_struct = zeroed();
            self.request(libc::PTRACE_GETREGS, 0, (&raw mut registers) as usize).map(|_| registers)
        }
    }

    /// Writes the register at this offset in the kernel's `struct user`.
    pub(super) fn set_register(self, offset: usize, value: u64) {
        let _ = self.request_without_pointer(libc::PTRACE_POKEUSER, offset, value as usize);
    }

    pub(super) fn register_set(self, set: RegisterSet) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; set.size];
        let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: set.size };
        // SAFETY: the kernel writes at most `iov_len` bytes to `bytes`.
        unsafe { self.request(libc::PTRACE_GETREGSET, set.note_type, (&raw mut vector) as usize) }?;
        bytes.truncate(vector.iov_len);
        Ok(bytes)
    }

    pub(super) fn set_register_set(self, set: RegisterSet, bytes: &[u8]) -> io::Result<()> {
        let mut vector =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel only reads `bytes`.
        unsafe { self.request(libc::PTRACE_SETREGSET, set.note_type, (&raw mut vector) as usize) }
            .map(drop)
    }

    /// Replaces the thread's breakpoints. They are hardware breakpoints, so the program's code is
    /// not modified.
    pub(super) fn set_breakpoints(self, addresses: &[u64]) {
        let register = |number: usize| offset_of!(libc::user, u_debugreg) + 8 * number;
        for (number, address) in addresses.iter().enumerate() {
            self.set_register(register(number), *address);
        }
        // Bit `2 * n` of the debug register DR7 enables breakpoint `n`.
        self.set_register(register(7), (0..addresses.len()).map(|number| 1 << (2 * number)).sum());
    }

    /// Returns whether the thread has stopped for the SIGTRAP of a hardware breakpoint.
    pub(super) fn is_at_breakpoint(self) -> bool {
        // SAFETY: any bytes are a valid `siginfo_t`, and the request writes exactly one.
        unsafe {
            let mut signal: siginfo_t = zeroed();
            let _ = self.request(libc::PTRACE_GETSIGINFO, 0, (&raw mut signal) as usize);
            is_breakpoint(&signal)
        }
    }

    /// Returns whether a breakpoint's SIGTRAP is queued for the thread. That signal would kill the
    /// thread if it arrived after this process has detached.
    pub(super) fn has_breakpoint_pending(self) -> bool {
        let mut range = libc::ptrace_peeksiginfo_args { off: 0, flags: 0, nr: 32 };
        // SAFETY: any bytes are a valid `siginfo_t`, and the request writes at most `range.nr` of
        // them.
        unsafe {
            let mut signals: [siginfo_t; 32] = zeroed();
            let range = (&raw mut range) as usize;
            let output = (&raw mut signals) as usize;
            self.request(libc::PTRACE_PEEKSIGINFO, range, output).is_ok()
                && signals.iter().any(is_breakpoint)
        }
    }

    /// Reads the thread's memory. The result is shorter than `length` if the rest is not mapped.
    pub(super) fn peek(self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let length = self.memory().and_then(|memory| memory.read_at(&mut bytes, address)).ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    /// Writes to the thread's memory.
    pub(super) fn poke(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory()?.write_all_at(bytes, address)
    }

    /// Reads 8 bytes of memory. If the mapping ends within those bytes, the missing bytes count as
    /// zero.
    pub(super) fn word_at(self, address: u64) -> Option<u64> {
        let mut bytes = self.peek(address, 8)?;
        bytes.resize(8, 0);
        bytes.first_chunk().copied().map(u64::from_le_bytes)
    }

    fn memory(self) -> io::Result<File> {
        File::options().read(true).write(true).open(format!("/proc/{}/mem", self.0))
    }

    /// Makes a request whose arguments are plain numbers.
    fn request_without_pointer(
        self,
        request: c_uint,
        address: usize,
        data: usize,
    ) -> io::Result<()> {
        // SAFETY: the kernel treats neither argument as a pointer into this process.
        unsafe { self.request(request, address, data) }.map(drop)
    }

    /// Calls ptrace(2).
    ///
    /// # Safety
    ///
    /// If the request treats `address` or `data` as a pointer, that pointer must be valid for the
    /// request.
    unsafe fn request(self, request: c_uint, address: usize, data: usize) -> io::Result<i64> {
        // SAFETY: the caller guarantees that any pointer is valid.
        match unsafe { libc::ptrace(request, self.0, address, data) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result),
        }
    }
}

fn is_breakpoint(signal: &siginfo_t) -> bool {
    signal.si_signo == libc::SIGTRAP && signal.si_code == libc::TRAP_HWBKPT
}

impl StoppedThread<'_> {
    /// Reads a register by its DWARF number. For an `xmm` register, this gives the low half.
    fn register(&self, number: usize) -> Option<u64> {
        let user_regs_struct { rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, .. } = *self.registers;
        let user_regs_struct { r8, r9, r10, r11, r12, r13, r14, r15, rip, .. } = *self.registers;
        let general =
            [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip];
        let Some(vector) = number.checked_sub(general.len()) else { return Some(general[number]) };
        let position = offset_of!(libc::user_fpregs_struct, xmm_space) + 16 * vector;
        self.tracee
            .register_set(FLOATING)
            .ok()?
            .get(position..)?
            .first_chunk()
            .copied()
            .map(u64::from_le_bytes)
    }
}

impl ThreadState for StoppedThread<'_> {
    fn word(&self, base: Base, loads: &[i64]) -> Option<u64> {
        let start = match base {
            Base::Register(number) => self.register(number.into())?,
            Base::File => self.origin,
            Base::Zero => 0,
        };
        loads.iter().try_fold(start, |position, offset| {
            self.tracee.word_at(position.wrapping_add_signed(*offset))
        })
    }

    fn block(&self, address: &Operand) -> Option<Vec<u8>> {
        self.tracee.peek(address.evaluate(self)?, MAX_BLOCK_SIZE)
    }
}
