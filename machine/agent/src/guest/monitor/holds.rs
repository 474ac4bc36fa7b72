//! The state of holds and probes.
//!
//! The *monitor* is the process in a virtual machine that carries out *watches*: breakpoints that a
//! test script sets on a function or a source line. Each time that a thread gets there is a *hit*.
//!
//! A *hold* is a thread that a watch has suspended at a hit. A *probe* is the host's gdb session on
//! such a thread, in which gdb may call a function of the program. `tracer.rs` decides when holds
//! begin and end.

use std::io;
use std::mem::offset_of;

use libc::user_regs_struct;
use store_agent::monitoring::{Suspend, Watch};

use super::tracee::{EXTENDED, FLOATING, GENERAL, Tracee};

/// The bit in EFLAGS that makes the processor ignore a breakpoint on the next instruction.
const RESUME_FLAG: u64 = 1 << 16;

/// A thread that is suspended at a hit.
pub(super) struct Hold {
    /// The ID of the watch that caused the hold.
    pub watch: u32,
    pub tracee: Tracee,
    pub pid: u32,
    /// Whether all other threads of the process are suspended too.
    pub holds_process: bool,
    /// The address of the instruction at which the thread stopped.
    address: u64,
    pub probe: Option<DebugSession>,
    /// Whether the hold should end. If its probe is running a function call, the hold lasts until
    /// that call has been stopped.
    pub is_released: bool,
}

/// A probe in progress, with the registers that the thread had when the probe began.
pub(super) struct DebugSession {
    general: Vec<u8>,
    /// The XSAVE area, which not every processor has.
    extended: io::Result<Vec<u8>>,
    floating: Vec<u8>,
    /// The requests to answer when the thread stops. If there are any, the thread is running a
    /// function call.
    pub waiting_requests: Vec<u32>,
    /// Whether the function call is being aborted, after which the probe ends.
    pub is_aborted: bool,
}

/// The monitor's response to a request.
pub(super) enum MonitorResponse {
    Done,
    /// The request is done, with this output.
    Bytes(Vec<u8>),
    /// The tracer delivers the result when the thread stops.
    Later,
}

impl Hold {
    pub(super) fn new(watch: &Watch, tracee: Tracee, pid: u32) -> Self {
        Self {
            watch: watch.id,
            tracee,
            pid,
            holds_process: watch.suspend == Some(Suspend::Process),
            address: tracee.registers().map_or(0, |registers| registers.rip),
            probe: None,
            is_released: false,
        }
    }

    /// Returns whether the thread is running a function call for a probe.
    pub(super) fn is_calling(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| !probe.waiting_requests.is_empty())
    }

    /// Interrupts the probe's function call, if one is running.
    pub(super) fn abort_call(&mut self) {
        if let Some(probe) = &mut self.probe
            && !probe.waiting_requests.is_empty()
        {
            probe.is_aborted = true;
            self.tracee.interrupt();
        }
    }

    /// Prepares the thread to continue after the hold.
    pub(super) fn finish(&mut self) {
        let _ = self.end_probe(true);
        // The kernel set the resume flag for the breakpoint at which the thread stopped. If a probe
        // has moved the thread, the flag would hide a breakpoint at the new address.
        if let Ok(registers) = self.tracee.registers()
            && registers.rip != self.address
        {
            self.tracee.set_register(
                offset_of!(user_regs_struct, eflags),
                registers.eflags & !RESUME_FLAG,
            );
        }
    }

    /// Ends the probe, if there is one. The upper halves of the vector registers are always
    /// restored, and the other registers only if `restore_registers` is set.
    pub(super) fn end_probe(&mut self, restore_registers: bool) -> io::Result<()> {
        let Some(DebugSession { mut general, extended, mut floating, .. }) = self.probe.take()
        else {
            return Ok(());
        };
        if !restore_registers {
            general = self.tracee.register_set(GENERAL)?;
            floating = self.tracee.register_set(FLOATING)?;
        }
        // gdb does not see the upper halves of the vector registers, so it cannot restore them
        // after a call.
        if let Ok(bytes) = &extended {
            self.tracee.set_register_set(EXTENDED, bytes)?;
        }
        set_registers(self.tracee, &general, &floating)
    }
}

impl DebugSession {
    pub(super) fn begin(tracee: Tracee) -> io::Result<Self> {
        let [general, floating, extended] =
            [GENERAL, FLOATING, EXTENDED].map(|set| tracee.register_set(set));
        Ok(Self {
            general: general?,
            floating: floating?,
            extended,
            waiting_requests: Vec::new(),
            is_aborted: false,
        })
    }
}

/// Writes the general-purpose and the floating-point registers of a stopped thread.
pub(super) fn set_registers(tracee: Tracee, general: &[u8], floating: &[u8]) -> io::Result<()> {
    tracee.set_register_set(GENERAL, general)?;
    // Setting `orig_rax` to -1 stops the kernel from restarting a system call that the probe's
    // function call was in.
    tracee.set_register(offset_of!(user_regs_struct, orig_rax), u64::MAX);
    tracee.set_register_set(FLOATING, floating)
}
