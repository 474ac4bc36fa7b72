//! ptrace(2) on one thread. All but [`Tracee::seize`] and [`Tracee::interrupt`] need it stopped,
//! and fail only if it has been killed meanwhile.

use std::fs::{self, File};
use std::io;
use std::mem::{offset_of, zeroed};
use std::os::unix::fs::FileExt;

use libc::{c_uint, siginfo_t, user_regs_struct};
use store_agent::monitoring::{BLOCK, Base, Operand, Sight};

/// How many breakpoints the processor has.
pub(super) const BREAKPOINTS: usize = 4;
/// The notes that PTRACE_GETREGSET takes, with their sizes. The last is an upper bound.
pub(super) const GENERAL: (usize, usize) = (1, size_of::<user_regs_struct>());
pub(super) const FLOATING: (usize, usize) = (2, size_of::<libc::user_fpregs_struct>());
pub(super) const EXTENDED: (usize, usize) = (0x202, 16 << 10);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tracee(pub u32);

/// A thread at a breakpoint of the site that starts at `origin`.
pub(super) struct View<'a> {
    pub tracee: Tracee,
    pub registers: &'a user_regs_struct,
    pub origin: u64,
}

impl Tracee {
    /// Its new threads and processes are traced too.
    pub(super) fn seize(self) -> io::Result<()> {
        let options = libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | libc::PTRACE_O_TRACEEXEC
            | libc::PTRACE_O_TRACESYSGOOD;
        self.order(libc::PTRACE_SEIZE, 0, options as usize)
    }

    /// It runs no further instruction of its program before it stops.
    pub(super) fn interrupt(self) {
        let _ = self.order(libc::PTRACE_INTERRUPT, 0, 0);
    }

    /// `request` is one of those that restart it.
    pub(super) fn go(self, request: c_uint, signal: i32) {
        let _ = self.order(request, 0, signal as usize);
    }

    /// One of the numbers in proc_pid_status(5).
    pub(super) fn status(self, name: &str) -> Option<u32> {
        let status = fs::read(format!("/proc/{}/status", self.0)).ok()?;
        let status = String::from_utf8_lossy(&status);
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok())
    }

    pub(super) fn maps(self) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{}/maps", self.0)).unwrap_or_default())
            .into()
    }

    pub(super) fn registers(self) -> io::Result<user_regs_struct> {
        // SAFETY: any bytes are a `user_regs_struct`, which is what the request writes.
        unsafe {
            let mut registers: user_regs_struct = zeroed();
            self.request(libc::PTRACE_GETREGS, 0, (&raw mut registers) as usize).map(|_| registers)
        }
    }

    pub(super) fn set_register(self, offset: usize, value: u64) {
        let _ = self.order(libc::PTRACE_POKEUSER, offset, value as usize);
    }

    pub(super) fn register_set(self, (note, size): (usize, usize)) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: size };
        // SAFETY: it writes no more than `vector` has room for.
        unsafe { self.request(libc::PTRACE_GETREGSET, note, (&raw mut vector) as usize) }?;
        bytes.truncate(vector.iov_len);
        Ok(bytes)
    }

    pub(super) fn set_register_set(
        self,
        (note, _): (usize, usize),
        bytes: &[u8],
    ) -> io::Result<()> {
        let mut vector =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: it only reads `bytes`.
        unsafe { self.request(libc::PTRACE_SETREGSET, note, (&raw mut vector) as usize) }.map(drop)
    }

    /// These are in the processor, so the program's code stays as it is.
    pub(super) fn set_breakpoints(self, addresses: &[u64]) {
        let register = |number: usize| offset_of!(libc::user, u_debugreg) + 8 * number;
        (0..)
            .zip(addresses)
            .for_each(|(number, address)| self.set_register(register(number), *address));
        // DR7 has a bit to enable each, at every second place.
        self.set_register(register(7), (0..addresses.len()).map(|number| 1 << (2 * number)).sum());
    }

    /// Whether the signal for which it has stopped is that of a breakpoint.
    pub(super) fn is_at_breakpoint(self) -> bool {
        // SAFETY: any bytes are a `siginfo_t`, which is what the request writes.
        unsafe {
            let mut signal: siginfo_t = zeroed();
            let _ = self.request(libc::PTRACE_GETSIGINFO, 0, (&raw mut signal) as usize);
            is_breakpoint(&signal)
        }
    }

    /// Whether such a signal is still to come. It would kill a thread that is no longer traced.
    pub(super) fn has_breakpoint_pending(self) -> bool {
        let mut range = libc::ptrace_peeksiginfo_args { off: 0, flags: 0, nr: 32 };
        // SAFETY: likewise, and it writes no more than `range` says.
        unsafe {
            let mut signals: [siginfo_t; 32] = zeroed();
            let (range, place) = ((&raw mut range) as usize, (&raw mut signals) as usize);
            self.request(libc::PTRACE_PEEKSIGINFO, range, place).is_ok()
                && signals.iter().any(is_breakpoint)
        }
    }

    /// As many of those bytes as are mapped.
    pub(super) fn peek(self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let length = self.memory().and_then(|memory| memory.read_at(&mut bytes, address)).ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    pub(super) fn poke(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory()?.write_all_at(bytes, address)
    }

    pub(super) fn word_at(self, address: u64) -> Option<u64> {
        let mut bytes = self.peek(address, 8)?;
        bytes.resize(8, 0);
        bytes.first_chunk().copied().map(u64::from_le_bytes)
    }

    fn memory(self) -> io::Result<File> {
        File::options().read(true).write(true).open(format!("/proc/{}/mem", self.0))
    }

    /// A request that takes no pointer.
    fn order(self, request: c_uint, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: so the kernel touches none of our memory.
        unsafe { self.request(request, address, data) }.map(drop)
    }

    /// # Safety
    /// Where the request takes a pointer, that has to be valid for it.
    unsafe fn request(self, request: c_uint, address: usize, data: usize) -> io::Result<i64> {
        // SAFETY: the caller sees to it.
        match unsafe { libc::ptrace(request, self.0, address, data) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result),
        }
    }
}

fn is_breakpoint(signal: &siginfo_t) -> bool {
    signal.si_signo == libc::SIGTRAP && signal.si_code == libc::TRAP_HWBKPT
}

impl View<'_> {
    fn register(&self, number: usize) -> Option<u64> {
        let user_regs_struct { rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, .. } = *self.registers;
        let user_regs_struct { r8, r9, r10, r11, r12, r13, r14, r15, rip, .. } = *self.registers;
        let general =
            [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip];
        let Some(vector) = number.checked_sub(general.len()) else { return Some(general[number]) };
        let at = offset_of!(libc::user_fpregs_struct, xmm_space) + 16 * vector;
        self.tracee
            .register_set(FLOATING)
            .ok()?
            .get(at..)?
            .first_chunk()
            .copied()
            .map(u64::from_le_bytes)
    }
}

impl Sight for View<'_> {
    fn word(&self, base: Base, loads: &[i64]) -> Option<u64> {
        let start = match base {
            Base::Register(number) => self.register(number.into())?,
            Base::File => self.origin,
            Base::Zero => 0,
        };
        loads
            .iter()
            .try_fold(start, |at, offset| self.tracee.word_at(at.wrapping_add_signed(*offset)))
    }

    fn block(&self, address: &Operand) -> Option<Vec<u8>> {
        self.tracee.peek(address.take(self)?, BLOCK)
    }
}
