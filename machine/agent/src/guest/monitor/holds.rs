//! Threads that a watch holds, and what a probe may do to them.

use std::io;
use std::mem::offset_of;

use libc::user_regs_struct;
use store_agent::CHUNK;
use store_agent::monitoring::{Suspend, Touch, Watch};

use super::tally::Tally;
use super::tracee::{EXTENDED, FLOATING, GENERAL, Tracee};
use super::tracer::{Stop, Tracer, interrupt};
use crate::{Context, Result};

const ENDED: &str = "the process has ended";
const FAULTS: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGABRT];
/// In the flags, it has the processor ignore a breakpoint on the next instruction.
const RESUME_FLAG: u64 = 1 << 16;

pub(super) struct Hold {
    pub watch: u32,
    pub tracee: Tracee,
    pub pid: u32,
    /// It is one of all threads of the process.
    is_whole: bool,
    /// Where the thread has stopped.
    address: u64,
    probe: Option<Probe>,
    /// It is over once the call that a probe has made is stopped.
    is_released: bool,
}

struct Probe {
    general: Vec<u8>,
    extended: io::Result<Vec<u8>>,
    floating: Vec<u8>,
    /// The requests that wait while the thread runs a call.
    waiting: Vec<u32>,
    is_abandoned: bool,
}

pub(super) enum Answer {
    Done,
    Bytes(Vec<u8>),
    /// It comes from [`Tracer::take_answers`].
    Later,
}

impl Tracer {
    pub(super) fn hold(&mut self, number: u32, watch: &Watch, tracee: Tracee, pid: u32) {
        let is_whole = watch.suspend == Some(Suspend::Process);
        let address = tracee.registers().map_or(0, |registers| registers.rip);
        let (probe, is_released) = Default::default();
        let hold = Hold { watch: watch.id, tracee, pid, is_whole, address, probe, is_released };
        self.holds.insert(number, hold);
        is_whole.then(|| interrupt(&self.threads, pid));
    }

    pub(super) fn is_held(&self, tracee: Tracee) -> bool {
        let pid = self.threads[&tracee].pid;
        self.holds.values().any(|hold| hold.tracee == tracee || hold.is_whole && hold.pid == pid)
    }

    pub(super) fn touch(
        &mut self,
        id: u32,
        number: u32,
        touch: Touch,
        tally: &mut Tally,
    ) -> Result<Answer> {
        if touch == Touch::Resume {
            self.holds.entry(number).and_modify(|hold| hold.is_released = true);
            self.release(|hold| hold.is_released, tally);
            return Ok(Answer::Done);
        }
        let hold = self.holds.get_mut(&number).ok_or(ENDED)?;
        let (tracee, thread) = (hold.tracee, self.threads.get_mut(&hold.tracee).ok_or(ENDED)?);
        let done = |result: io::Result<()>| result.map(|()| Answer::Done).map_err(|_| ENDED.into());
        match (touch, &mut hold.probe) {
            (Touch::Begin, None) if thread.stop.is_some() => {
                hold.probe = Some(Probe::begin(tracee).map_err(|_| ENDED)?);
                Ok(Answer::Bytes(tracee.maps().into()))
            }
            (Touch::End { .. }, Some(probe)) if !probe.waiting.is_empty() => {
                probe.waiting.push(id);
                hold.abandon();
                Ok(Answer::Later)
            }
            (Touch::End { undo }, _) => done(hold.end_probe(undo)),
            (_, None) | (Touch::Begin | Touch::Resume, _) => {
                Err("another probe of it is under way".into())
            }
            (Touch::Registers, _) => {
                let sets =
                    [GENERAL, FLOATING].map(|set| tracee.register_set(set).unwrap_or_default());
                Ok(Answer::Bytes(sets.concat()))
            }
            (Touch::SetRegisters(bytes), _) => {
                let (general, floating) = bytes.split_at(GENERAL.1.min(bytes.len()));
                done(set_registers(tracee, general, floating))
            }
            (Touch::Peek { address, length }, _) => Ok(Answer::Bytes(
                tracee.peek(address, CHUNK.min(length as usize)).unwrap_or_default(),
            )),
            (Touch::Poke { address, bytes }, _) => {
                tracee.poke(address, &bytes).to("write there").map(|()| Answer::Done)
            }
            (Touch::Run, Some(probe)) => {
                probe.waiting.push(id);
                (thread.stop, thread.breakpoints) = (None, Vec::new());
                tracee.set_breakpoints(&[]);
                tracee.go(libc::PTRACE_CONT, 0);
                Ok(Answer::Later)
            }
        }
    }

    /// Ends some holds.
    pub(super) fn release(&mut self, is_meant: impl Fn(&Hold) -> bool, tally: &mut Tally) {
        for hold in self.holds.values_mut().filter(|hold| is_meant(hold)) {
            hold.is_released = true;
            hold.abandon();
        }
        let is_over = |_: &u32, hold: &mut Hold| hold.is_released && !hold.is_calling();
        for (_, mut hold) in self.holds.extract_if(.., is_over).collect::<Vec<_>>() {
            let _ = hold.end_probe(true);
            if let Some(now) = hold.tracee.registers().ok().filter(|it| it.rip != hold.address) {
                hold.tracee
                    .set_register(offset_of!(user_regs_struct, eflags), now.eflags & !RESUME_FLAG);
            }
            self.settle_all(hold.pid, tally);
        }
    }

    /// Those that wait at a breakpoint come last, since each may hold the others again.
    pub(super) fn settle_all(&mut self, pid: u32, tally: &mut Tally) {
        let stopped = self.threads.iter().filter(|(_, it)| it.pid == pid && it.stop.is_some());
        let mut stopped: Vec<_> =
            stopped.map(|(tracee, it)| (it.stop == Some(Stop::Breakpoint), tracee.0)).collect();
        stopped.sort();
        stopped.into_iter().for_each(|(_, tid)| self.settle(Tracee(tid), tally));
    }

    /// For threads that are gone. Says whether there were any.
    pub(super) fn drop_holds(&mut self, is_meant: impl Fn(&Hold) -> bool) -> bool {
        let dropped: Vec<_> = self.holds.extract_if(.., |_, hold| is_meant(hold)).collect();
        let waiting = dropped.iter().flat_map(|(_, hold)| &hold.probe).flat_map(|it| &it.waiting);
        self.answers.extend(waiting.map(|id| (*id, Err(ENDED.into()))));
        !dropped.is_empty()
    }

    /// Sees to a stop of a thread that runs a probe's call, and says whether it is such a one.
    pub(super) fn follow_call(&mut self, tracee: Tracee, stop: Stop, tally: &mut Tally) -> bool {
        let Some(hold) = self.holds.values_mut().find(|it| it.tracee == tracee && it.is_calling())
        else {
            return false;
        };
        let (probe, thread) =
            (hold.probe.as_mut().expect("it is calling"), self.threads.entry(tracee));
        let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
        if !FAULTS.contains(&signal) && (signal != 0 || !probe.is_abandoned) {
            thread.and_modify(|thread| thread.stop = None);
            tracee.go(libc::PTRACE_CONT, signal);
            // Any stop takes the place of the one that was asked for.
            probe.is_abandoned.then(|| tracee.interrupt());
            return true;
        }
        thread.and_modify(|thread| thread.stop = Some(Stop::Signal(0)));
        self.answers.extend(probe.waiting.drain(..).map(|id| (id, Ok(signal))));
        if probe.is_abandoned {
            let _ = hold.end_probe(true);
            self.release(|hold| hold.is_released, tally);
        }
        true
    }
}

impl Hold {
    fn is_calling(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| !probe.waiting.is_empty())
    }

    fn abandon(&mut self) {
        if let Some(probe) = self.probe.as_mut().filter(|probe| !probe.waiting.is_empty()) {
            probe.is_abandoned = true;
            self.tracee.interrupt();
        }
    }

    fn end_probe(&mut self, undo: bool) -> io::Result<()> {
        let Some(Probe { mut general, extended, mut floating, .. }) = self.probe.take() else {
            return Ok(());
        };
        if !undo {
            (general, floating) =
                (self.tracee.register_set(GENERAL)?, self.tracee.register_set(FLOATING)?);
        }
        // gdb knows nothing of the upper halves of the vectors, which a call may have changed.
        extended.iter().try_for_each(|bytes| self.tracee.set_register_set(EXTENDED, bytes))?;
        set_registers(self.tracee, &general, &floating)
    }
}

impl Probe {
    fn begin(tracee: Tracee) -> io::Result<Self> {
        let [general, floating, extended] =
            [GENERAL, FLOATING, EXTENDED].map(|it| tracee.register_set(it));
        Ok(Self {
            general: general?,
            floating: floating?,
            extended,
            waiting: Vec::new(),
            is_abandoned: false,
        })
    }
}

fn set_registers(tracee: Tracee, general: &[u8], floating: &[u8]) -> io::Result<()> {
    tracee.set_register_set(GENERAL, general)?;
    // Else the kernel would restart a system call that a probe's call was in.
    tracee.set_register(offset_of!(user_regs_struct, orig_rax), u64::MAX);
    tracee.set_register_set(FLOATING, floating)
}
