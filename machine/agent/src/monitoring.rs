//! The protocol between the host and the monitor, which is the process in a virtual machine (a
//! *guest*) that implements watches.
//!
//! A test script sets a *watch* on a function or a source line of a program. The watch reads
//! (*captures*) values each time that a thread passes that code. Each such pass is a *hit*. A watch
//! can also suspend the thread, which is called a *hold*. The host has already read the program's
//! debug information, so a watch consists only of file offsets, registers and memory loads.

mod formula;
mod reading;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::formula::{Formula, Operator};
pub use self::reading::{
    Base, MAX_BLOCK_SIZE, NumberKind, Operand, ThreadState, ValueSource, WatchValue, Word,
};

/// A request from the host to the monitor.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum MonitorRequest {
    /// Adds a watch. After the reply, no process can pass the watched code unnoticed.
    Add(Box<Watch>),
    /// Removes the watch with this ID, and resumes the threads that it holds.
    Remove(u32),
    RemoveAll,
    /// Sends all hits that have occurred so far.
    Flush,
    /// Acts on the hold with this ID, which comes from [`Hit::hold`].
    Hold(u32, HoldRequest),
}

/// A request that concerns a thread which a watch holds.
///
/// A probe is a debugger session on that thread. It lasts from `Begin` to `End`, and all requests
/// except `Resume` belong to a probe.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum HoldRequest {
    /// Ends the hold.
    Resume,
    /// Begins a probe. The output is the process's proc_pid_maps(5).
    Begin,
    /// Ends the probe, and aborts a `Run` that is in progress. With `undo`, the registers get back
    /// the values that they had when the probe began.
    End { undo: bool },
    /// Outputs a `user_regs_struct`, followed by a `user_fpregs_struct`.
    Registers,
    /// Sets the registers from bytes in the format that `Registers` outputs.
    SetRegisters(Vec<u8>),
    /// Outputs memory. The output is shorter than `length` if the rest is not mapped.
    Peek { address: u64, length: u32 },
    /// Writes to memory.
    Poke { address: u64, bytes: Vec<u8> },
    /// Runs only this thread until it faults, which is how a debugger calls a function. The status
    /// is the number of the signal.
    Run,
}

/// A watch on code in one program or library.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub id: u32,
    /// The canonical path of the program or library.
    pub path: String,
    pub plan: WatchPlan,
    /// What a hit suspends, if anything.
    pub suspend: Option<Suspend>,
    /// Whether the watch ends after its first hit.
    pub once: bool,
    /// The entries of the option `monitoring.deny`, which name programs that must not be watched.
    pub deny: Vec<String>,
}

/// Whether a hit suspends the whole process, or only the thread that caused it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Suspend {
    Process,
    Thread,
}

/// Where a watch observes a program, and which values it reads there.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchPlan {
    /// One site for each copy of the watched code. An inlined function may have many.
    pub sites: Vec<Site>,
    /// The number of values that are read for each hit. A slot is an index into these values.
    pub slots: usize,
    /// The number of leading slots that are sent to the host. The other slots only serve
    /// `condition`.
    pub captured: usize,
    /// If this is set, only the hits for which it holds are reported.
    pub condition: Option<Formula>,
    /// Whether the watch needs ptrace. Otherwise it uses uprobes, which are faster but cannot stop
    /// a thread.
    pub is_traced: bool,
}

/// One copy of the watched code. A hit occurs when a thread passes all stages in order, within one
/// function call.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub stages: Vec<Stage>,
}

/// A point of a site at which values are read, such as a function's entry, the start of its body,
/// or its return.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub point: StagePoint,
    /// Computes the value that the stack pointer had before the call, which identifies the call.
    pub frame: Operand,
    /// The values to read, each with the slot that it goes into.
    pub reads: Vec<(usize, ValueSource)>,
}

/// The location of a stage in the code.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum StagePoint {
    /// The instructions at these file offsets. A plan that uses ptrace has exactly one offset.
    At(Vec<u64>),
    /// The return address of the call that passed the first stage. Only a plan that uses ptrace has
    /// this.
    Return,
}

/// A batch of events that the monitor sends to the host.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchUpdate {
    /// The guest's monotonic clock when the batch was sent, in nanoseconds.
    pub now: u64,
    /// The events, each with the ID of its watch.
    pub events: Vec<(u32, WatchEvent)>,
}

/// Something that happened to a watch.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum WatchEvent {
    Hit(Hit),
    /// This number of hits was dropped, because they came faster than the monitor could read them.
    Lost(u64),
    /// Announces the path of a program, just before the watch's first hit in that program.
    Program(String),
}

/// One pass of a thread through the watched code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hit {
    /// The guest's monotonic clock, in nanoseconds.
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub values: Vec<WatchValue>,
    /// The ID of the hold, if the thread is now suspended.
    pub hold: Option<u32>,
}

/// A memory mapping of a process, parsed from a line of proc_pid_maps(5).
pub struct Mapping<'a> {
    pub addresses: Range<u64>,
    pub is_code: bool,
    /// The file offset at which the mapping starts.
    pub offset: u64,
    pub path: &'a str,
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let access = fields.next()?;
        let addresses = number(start)?..number(end)?;
        let offset = number(fields.next()?)?;
        Some(Self {
            addresses,
            is_code: access.contains('x'),
            offset,
            path: fields.nth(2)?.trim_start(),
        })
    }
}

impl Site {
    /// Returns the file offset of the site's first instruction, whose address in a process is what
    /// [`Base::File`] stands for.
    pub fn origin(&self) -> u64 {
        match self.stages.first().map(|stage| &stage.point) {
            Some(StagePoint::At(offsets)) => offsets.first().copied().unwrap_or_default(),
            _ => 0,
        }
    }
}

impl Stage {
    /// Returns the operand for the call's return address, which x86-64 pushes just below the frame.
    pub fn return_address(&self) -> Operand {
        self.frame.clone().plus(-8).load()
    }
}

impl Hit {
    /// Estimates the size of the hit in bytes.
    pub fn size(&self) -> usize {
        let sizes = self.values.iter().map(|value| match value {
            WatchValue::Text(bytes) | WatchValue::Bytes(bytes) => {
                size_of::<WatchValue>() + bytes.len()
            }
            _ => size_of::<WatchValue>(),
        });
        size_of::<Self>() + sizes.sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_keeps_the_spaces_in_its_path() {
        let mapping = Mapping::parse("1000-3000 r-xp 00002000 fe:00 12     /opt/my app").unwrap();
        assert_eq!(mapping.addresses, 0x1000..0x3000);
        assert_eq!(mapping.offset, 0x2000);
        assert_eq!(mapping.path, "/opt/my app");
        assert!(mapping.is_code);
        assert!(Mapping::parse("1000 r-xp").is_none());
    }
}
