//! Serves gdb's remote protocol for one thread that is held.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, ErrorKind, Read, Write};
use std::mem::offset_of;
use std::os::unix::net::UnixStream;

use gdbstub::arch::{Arch, Registers};
use gdbstub::common::Signal;
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine as State;
use gdbstub::stub::{GdbStub, GdbStubError, SingleThreadStopReason as Reason};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::singlethread::{
    SingleThreadBase, SingleThreadResume, SingleThreadResumeOps,
};
use gdbstub::target::ext::breakpoints::{
    Breakpoints, BreakpointsOps, SwBreakpoint, SwBreakpointOps,
};
use gdbstub::target::{Target, TargetError, TargetResult};
use libc::{user_fpregs_struct as Floating, user_regs_struct as General};
use store_agent::monitoring::Touch;
use store_core::Context;

use crate::calls::{Answer, MachineCall, Raised};
use crate::network::TICK;

const PAGE: u64 = 4096;
const SIZE: usize = size_of::<General>() + size_of::<Floating>();
/// `hlt`, on which a program faults.
const TRAP: u8 = 0xf4;

struct Stub<'a> {
    call: &'a MachineCall<'a>,
    hold: u32,
    /// As the guest has them.
    registers: Vec<u8>,
    /// Those that have been read since anything changed.
    pages: HashMap<u64, Vec<u8>>,
    breakpoints: HashSet<u64>,
}

struct Line(UnixStream, Vec<u8>);

/// What gdb assumes of Linux on x86-64, if it is given no description.
enum Amd64 {}

#[derive(Clone, Debug, Default, PartialEq)]
struct Packet(Vec<u8>);

pub(super) fn serve(call: &MachineCall<'_>, hold: u32, socket: UnixStream) -> Answer<()> {
    let mut input = BufReader::new(socket.try_clone().context("copy a socket")?);
    socket.set_read_timeout(Some(TICK)).context("hear gdb")?;
    let (registers, pages, breakpoints) = Default::default();
    let stub = &mut Stub { call, hold, registers, pages, breakpoints };
    stub.fetch_registers()?;
    let failed = |error: GdbStubError<Raised, std::io::Error>| {
        error.into_target_error().unwrap_or_else(|| call.cannot("gdb has broken its protocol"))
    };
    let mut state =
        GdbStub::new(Line(socket, Vec::new())).run_state_machine(stub).map_err(failed)?;
    loop {
        state = match state {
            State::Idle(idle) => {
                let mut byte = [0];
                let read = call.network.wait(call.patience, |_| match input.read(&mut byte) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                    read => Ok(Some(read.unwrap_or(0))),
                })?;
                match read {
                    Some(1) => idle.incoming_data(stub, byte[0]),
                    _ => return Ok(()),
                }
            }
            State::Running(running) => {
                stub.run().map(|reason| running.report_stop(stub, reason))?
            }
            State::CtrlCInterrupt(_) | State::Disconnected(_) => return Ok(()),
        }
        .map_err(failed)?;
    }
}

/// For each register in gdb's order: its size there, and its offset and size in the guest's.
fn layout() -> impl Iterator<Item = (usize, usize, usize)> {
    macro_rules! general {
        ($size:literal: $($name:ident)*) => { [$(($size, offset_of!(General, $name), $size)),*] };
    }
    let floating = |size, offset: usize, used| (size, size_of::<General>() + offset, used);
    general!(8: rax rbx rcx rdx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip)
        .into_iter()
        .chain(general!(4: eflags cs ss ds es fs gs))
        .chain((0..8).map(move |it| floating(10, offset_of!(Floating, st_space) + 16 * it, 10)))
        .chain([offset_of!(Floating, cwd), offset_of!(Floating, swd)].map(|it| floating(4, it, 2)))
        // The x87's tags and its last instruction, which are kept in another form.
        .chain([(24, 0, 0)])
        .chain([
            floating(256, offset_of!(Floating, xmm_space), 256),
            floating(4, offset_of!(Floating, mxcsr), 4),
        ])
        .chain(general!(8: orig_rax fs_base gs_base))
}

impl Stub<'_> {
    fn touch(&self, touch: Touch) -> Answer<(i32, Vec<u8>)> {
        self.call.touch(self.hold, touch)
    }

    fn fetch_registers(&mut self) -> Answer<()> {
        self.registers = self.touch(Touch::Registers)?.1;
        if self.registers.len() == SIZE {
            Ok(())
        } else {
            Err(self.call.cannot("the process has ended"))
        }
    }

    fn register(&self, offset: usize) -> u64 {
        self.registers[offset..].first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    /// gdb has a call return to the stack, where it has set a breakpoint.
    fn run(&mut self) -> Answer<Reason<u64>> {
        self.pages.clear();
        let (signal, _) = self.touch(Touch::Run)?;
        self.fetch_registers()?;
        Ok(Reason::Signal(match signal {
            _ if self.breakpoints.contains(&self.register(offset_of!(General, rip))) => {
                return Ok(Reason::SwBreak(()));
            }
            libc::SIGBUS => Signal::SIGBUS,
            // The other faults have the same numbers in both.
            signal => Signal(signal as u8),
        }))
    }
}

impl Target for Stub<'_> {
    type Arch = Amd64;
    type Error = Raised;

    fn base_ops(&mut self) -> BaseOps<'_, Amd64, Raised> {
        BaseOps::SingleThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }
}

impl SingleThreadBase for Stub<'_> {
    fn read_registers(&mut self, packet: &mut Packet) -> TargetResult<(), Self> {
        packet.0.clear();
        for (size, offset, used) in layout() {
            packet.0.extend(&self.registers[offset..][..used]);
            packet.0.extend(std::iter::repeat_n(0, size - used));
        }
        Ok(())
    }

    fn write_registers(&mut self, packet: &Packet) -> TargetResult<(), Self> {
        let mut rest = &packet.0[..];
        for (size, offset, used) in layout() {
            let bytes = rest.split_off(..size).ok_or(TargetError::NonFatal)?;
            self.registers[offset..][..used].copy_from_slice(&bytes[..used]);
        }
        self.touch(Touch::SetRegisters(self.registers.clone()))
            .map(drop)
            .map_err(TargetError::Fatal)
    }

    fn read_addrs(&mut self, address: u64, bytes: &mut [u8]) -> TargetResult<usize, Self> {
        let start = address - address % PAGE;
        if !self.pages.contains_key(&start) {
            let (_, page) = self
                .touch(Touch::Peek { address: start, length: PAGE as u32 })
                .map_err(TargetError::Fatal)?;
            self.pages.insert(start, page);
        }
        let rest = self.pages[&start].get((address - start) as usize..).filter(|it| !it.is_empty());
        Ok(rest.ok_or(TargetError::NonFatal)?.read(bytes)?)
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8]) -> TargetResult<(), Self> {
        self.pages.clear();
        self.touch(Touch::Poke { address, bytes: bytes.into() }).map(drop).map_err(|raised| {
            match raised {
                Raised::Machine(_) => TargetError::NonFatal,
                raised => TargetError::Fatal(raised),
            }
        })
    }

    fn support_resume(&mut self) -> Option<SingleThreadResumeOps<'_, Self>> {
        Some(self)
    }
}

impl SingleThreadResume for Stub<'_> {
    fn resume(&mut self, _signal: Option<Signal>) -> Answer<()> {
        Ok(())
    }
}

impl Breakpoints for Stub<'_> {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }
}

/// Those in code, which gdb sets for its own ends, are left out: other threads may be running.
impl SwBreakpoint for Stub<'_> {
    fn add_sw_breakpoint(&mut self, address: u64, _kind: usize) -> TargetResult<bool, Self> {
        if address.abs_diff(self.register(offset_of!(General, rsp))) < 16 * PAGE {
            self.write_addrs(address, &[TRAP])?;
        }
        self.breakpoints.insert(address);
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _kind: usize) -> TargetResult<bool, Self> {
        Ok(self.breakpoints.remove(&address))
    }
}

impl Arch for Amd64 {
    type Usize = u64;
    type Registers = Packet;
    type BreakpointKind = usize;
    type RegId = ();
}

impl Registers for Packet {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0.get(16 * 8..).and_then(<[u8]>::first_chunk).copied().map_or(0, u64::from_le_bytes)
    }

    fn gdb_serialize(&self, write: impl FnMut(Option<u8>)) {
        self.0.iter().copied().map(Some).for_each(write);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.0 = bytes.into();
        Ok(())
    }
}

/// It collects each answer, which would else be sent a byte at a time.
impl Connection for Line {
    type Error = std::io::Error;

    fn write(&mut self, byte: u8) -> std::io::Result<()> {
        self.1.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Write::write_all(&mut self.0, &std::mem::take(&mut self.1))
    }
}
