//! Lets gdb on the host debug one thread in a machine. The thread is *held*: it has stopped at a
//! watch, which is a breakpoint that the test script has set.
//!
//! This is a server for gdb's remote serial protocol, built on the crate `gdbstub`. It turns gdb's
//! reads and writes of registers and memory into requests to the *agent*, which is our program
//! inside the machine. gdb resumes the thread only to call a function for an expression, and the
//! process's other threads may be running meanwhile.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::mem::offset_of;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use gdbstub::arch::{Arch, Registers};
use gdbstub::common::Signal;
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine;
use gdbstub::stub::{GdbStub, GdbStubError, SingleThreadStopReason};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::singlethread::{
    SingleThreadBase, SingleThreadResume, SingleThreadResumeOps,
};
use gdbstub::target::ext::breakpoints::{
    Breakpoints, BreakpointsOps, SwBreakpoint, SwBreakpointOps,
};
use gdbstub::target::{Target, TargetError, TargetResult};
use libc::{user_fpregs_struct, user_regs_struct};
use store_agent::monitoring::HoldRequest;
use store_core::Context;

use super::HeldThread;
use crate::calls::{CallError, CallResult};
use crate::deadline::HEALTH_CHECK_INTERVAL;

const PAGE_SIZE: u64 = 4096;
/// The size of the registers as the agent sends them: ptrace's general registers, then its FPU
/// registers.
const AGENT_REGISTERS_SIZE: usize = size_of::<user_regs_struct>() + size_of::<user_fpregs_struct>();
/// The instruction `hlt`. It is privileged, so a program faults on it, and that serves as a
/// breakpoint.
const BREAKPOINT_INSTRUCTION: u8 = 0xf4;
/// An address this close to the stack pointer is taken to be on the stack.
const MAX_STACK_DISTANCE: u64 = 16 * PAGE_SIZE;

/// Answers gdb on `socket` until gdb disconnects, or until the call's deadline passes.
pub(super) fn serve(thread: HeldThread<'_>, socket: UnixStream) -> CallResult<()> {
    let call = thread.call;
    let mut reader = BufReader::new(socket.try_clone().context("copy a socket")?);
    socket.set_read_timeout(Some(HEALTH_CHECK_INTERVAL)).context("set up gdb's socket")?;
    let socket_to_shut_down = Arc::new(socket.try_clone().context("copy a socket")?);
    let _wake_on_cancel = call.network.watchdog.wake_on_cancel(call.deadline, move || {
        // The read that waits for gdb then returns the end of the stream.
        let _ = socket_to_shut_down.shutdown(Shutdown::Read);
    });
    let target = &mut ThreadTarget {
        thread,
        registers: Vec::new(),
        cached_pages: HashMap::new(),
        breakpoints: HashSet::new(),
    };
    target.fetch_registers()?;
    let to_call_error = |error: GdbStubError<CallError, io::Error>| {
        error
            .into_target_error()
            .unwrap_or_else(|| call.machine_error("gdb has broken its protocol"))
    };
    let connection = BufferedConnection { socket, pending: Vec::new() };
    let mut state = GdbStub::new(connection).run_state_machine(target).map_err(to_call_error)?;
    loop {
        let next_state = match state {
            GdbStubStateMachine::Idle(idle) => {
                let mut byte = [0];
                let length = call.network.watchdog.wait(call.deadline, |_| {
                    match reader.read(&mut byte) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                        read => Ok(Some(read.unwrap_or(0))),
                    }
                })?;
                if length != Some(1) {
                    // The stream also ends if the test has failed.
                    call.network.watchdog.check()?;
                    return Ok(());
                }
                idle.incoming_data(target, byte[0])
            }
            GdbStubStateMachine::Running(running) => {
                let reason = target.run_until_fault()?;
                running.report_stop(target, reason)
            }
            GdbStubStateMachine::CtrlCInterrupt(_) | GdbStubStateMachine::Disconnected(_) => {
                return Ok(());
            }
        };
        state = next_state.map_err(to_call_error)?;
    }
}

/// The held thread, as `gdbstub` sees it.
struct ThreadTarget<'a> {
    thread: HeldThread<'a>,
    /// The thread's registers, in the agent's layout.
    registers: Vec<u8>,
    /// The pages that have been read since memory last changed, by their addresses.
    cached_pages: HashMap<u64, Vec<u8>>,
    /// The addresses at which gdb believes that it has breakpoints.
    breakpoints: HashSet<u64>,
}

impl ThreadTarget<'_> {
    fn fetch_registers(&mut self) -> CallResult<()> {
        (_, self.registers) = self.thread.request(HoldRequest::Registers)?;
        if self.registers.len() != AGENT_REGISTERS_SIZE {
            return Err(self.thread.call.machine_error("the process has ended"));
        }
        Ok(())
    }

    /// Returns the general register at this offset in `user_regs_struct`.
    fn register(&self, offset: usize) -> u64 {
        self.registers[offset..].first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    /// Runs the function call that gdb has set up. gdb makes the function return to an address on
    /// the stack, and sets a breakpoint there. So a fault at a breakpoint means that the call has
    /// returned.
    fn run_until_fault(&mut self) -> CallResult<SingleThreadStopReason<u64>> {
        self.cached_pages.clear();
        let (signal, _) = self.thread.request(HoldRequest::Run)?;
        self.fetch_registers()?;
        if self.breakpoints.contains(&self.register(offset_of!(user_regs_struct, rip))) {
            return Ok(SingleThreadStopReason::SwBreak(()));
        }
        // Of the signals that a fault can raise, only SIGBUS has different numbers in gdb and in
        // Linux.
        let signal = if signal == libc::SIGBUS { Signal::SIGBUS } else { Signal(signal as u8) };
        Ok(SingleThreadStopReason::Signal(signal))
    }
}

impl Target for ThreadTarget<'_> {
    type Arch = LinuxAmd64;
    type Error = CallError;

    fn base_ops(&mut self) -> BaseOps<'_, LinuxAmd64, CallError> {
        BaseOps::SingleThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }
}

impl SingleThreadBase for ThreadTarget<'_> {
    fn read_registers(&mut self, gdb_registers: &mut GdbRegisters) -> TargetResult<(), Self> {
        gdb_registers.0.clear();
        for RegisterSlot { gdb_size, agent_offset, agent_size } in register_slots() {
            gdb_registers.0.extend(&self.registers[agent_offset..][..agent_size]);
            gdb_registers.0.extend(std::iter::repeat_n(0, gdb_size - agent_size));
        }
        Ok(())
    }

    fn write_registers(&mut self, gdb_registers: &GdbRegisters) -> TargetResult<(), Self> {
        let mut remaining = &gdb_registers.0[..];
        for RegisterSlot { gdb_size, agent_offset, agent_size } in register_slots() {
            let bytes = remaining.split_off(..gdb_size).ok_or(TargetError::NonFatal)?;
            self.registers[agent_offset..][..agent_size].copy_from_slice(&bytes[..agent_size]);
        }
        self.thread
            .request(HoldRequest::SetRegisters(self.registers.clone()))
            .map_err(TargetError::Fatal)?;
        Ok(())
    }

    /// Reads no further than the end of the page. gdb asks again for the rest.
    fn read_addrs(&mut self, address: u64, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        let page_address = address - address % PAGE_SIZE;
        if !self.cached_pages.contains_key(&page_address) {
            let peek = HoldRequest::Peek { address: page_address, length: PAGE_SIZE as u32 };
            let (_, page) = self.thread.request(peek).map_err(TargetError::Fatal)?;
            self.cached_pages.insert(page_address, page);
        }
        // A page that is not mapped comes back empty.
        let page = &self.cached_pages[&page_address];
        let mut bytes = page.get((address - page_address) as usize..).unwrap_or_default();
        if bytes.is_empty() {
            return Err(TargetError::NonFatal);
        }
        Ok(bytes.read(buffer)?)
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8]) -> TargetResult<(), Self> {
        self.cached_pages.clear();
        match self.thread.request(HoldRequest::Poke { address, bytes: bytes.into() }) {
            Ok(_) => Ok(()),
            // The agent cannot write to that address, and gdb reports that itself.
            Err(CallError::Machine(_)) => Err(TargetError::NonFatal),
            Err(error) => Err(TargetError::Fatal(error)),
        }
    }

    fn support_resume(&mut self) -> Option<SingleThreadResumeOps<'_, Self>> {
        Some(self)
    }
}

impl SingleThreadResume for ThreadTarget<'_> {
    /// Does nothing, because [`serve`] runs the thread once the state machine is in its running
    /// state.
    fn resume(&mut self, _signal: Option<Signal>) -> CallResult<()> {
        Ok(())
    }
}

impl Breakpoints for ThreadTarget<'_> {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }
}

impl SwBreakpoint for ThreadTarget<'_> {
    /// Writes only the breakpoints on the stack. gdb also sets some breakpoints in code for its own
    /// purposes, but those are not written, because the process's other threads could run into
    /// them.
    fn add_sw_breakpoint(&mut self, address: u64, _kind: usize) -> TargetResult<bool, Self> {
        if address.abs_diff(self.register(offset_of!(user_regs_struct, rsp))) < MAX_STACK_DISTANCE {
            self.write_addrs(address, &[BREAKPOINT_INSTRUCTION])?;
        }
        self.breakpoints.insert(address);
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _kind: usize) -> TargetResult<bool, Self> {
        Ok(self.breakpoints.remove(&address))
    }
}

/// The architecture that gdb assumes for Linux on x86-64 when the target sends no description.
enum LinuxAmd64 {}

impl Arch for LinuxAmd64 {
    type Usize = u64;
    type Registers = GdbRegisters;
    type BreakpointKind = usize;
    type RegId = ();
}

/// All registers in the layout of gdb's protocol, which [`register_slots`] describes.
#[derive(Clone, Debug, Default, PartialEq)]
struct GdbRegisters(Vec<u8>);

impl Registers for GdbRegisters {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        // rip follows the 16 general-purpose registers.
        self.0.get(16 * 8..).and_then(<[u8]>::first_chunk).copied().map_or(0, u64::from_le_bytes)
    }

    fn gdb_serialize(&self, mut write_byte: impl FnMut(Option<u8>)) {
        for &byte in &self.0 {
            write_byte(Some(byte));
        }
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.0 = bytes.into();
        Ok(())
    }
}

/// Maps one register, or a run of registers, between gdb's layout and the agent's.
struct RegisterSlot {
    gdb_size: usize,
    agent_offset: usize,
    /// If this is less than `gdb_size`, gdb gets zeros for the rest.
    agent_size: usize,
}

/// Returns the slots of all registers in gdb's order.
fn register_slots() -> Vec<RegisterSlot> {
    macro_rules! general_slots {
        ($size:literal bytes: $($name:ident),*) => {
            [$(RegisterSlot {
                gdb_size: $size,
                agent_offset: offset_of!(user_regs_struct, $name),
                agent_size: $size,
            }),*]
        };
    }
    let fpu_slot = |gdb_size, offset: usize, agent_size| RegisterSlot {
        gdb_size,
        agent_offset: size_of::<user_regs_struct>() + offset,
        agent_size,
    };
    let mut slots = Vec::new();
    slots.extend(general_slots!(8 bytes: rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp));
    slots.extend(general_slots!(8 bytes: r8, r9, r10, r11, r12, r13, r14, r15, rip));
    slots.extend(general_slots!(4 bytes: eflags, cs, ss, ds, es, fs, gs));
    // The kernel pads each of the x87's 10-byte registers to 16 bytes.
    for index in 0..8 {
        slots.push(fpu_slot(10, offset_of!(user_fpregs_struct, st_space) + 16 * index, 10));
    }
    slots.push(fpu_slot(4, offset_of!(user_fpregs_struct, cwd), 2));
    slots.push(fpu_slot(4, offset_of!(user_fpregs_struct, swd), 2));
    // The kernel keeps the x87's tags and its last instruction in another form, so gdb gets zeros.
    slots.push(RegisterSlot { gdb_size: 24, agent_offset: 0, agent_size: 0 });
    slots.push(fpu_slot(256, offset_of!(user_fpregs_struct, xmm_space), 256));
    slots.push(fpu_slot(4, offset_of!(user_fpregs_struct, mxcsr), 4));
    slots.extend(general_slots!(8 bytes: orig_rax, fs_base, gs_base));
    slots
}

/// The connection to gdb. It buffers each answer, because `gdbstub` writes one byte at a time.
struct BufferedConnection {
    socket: UnixStream,
    pending: Vec<u8>,
}

impl Connection for BufferedConnection {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.pending.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Write::write_all(&mut self.socket, &std::mem::take(&mut self.pending))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slots_fill_the_register_packet_of_gdb() {
        let slots = register_slots();
        assert_eq!(slots.iter().map(|slot| slot.gdb_size).sum::<usize>(), 560);
        assert!(
            slots.iter().all(|slot| slot.agent_offset + slot.agent_size <= AGENT_REGISTERS_SIZE)
        );
    }
}
