//! What the host and a guest's monitor say about watches. The host has read the binary, so a watch
//! names only offsets in a file, registers and loads.

mod formula;
mod reading;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::formula::{Formula, Operator};
pub use self::reading::{BLOCK, Base, Number, Operand, Read, Sight, Value, Word};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Is done once no process can pass the place unseen.
    Add(Box<Watch>),
    /// Lets go of what this watch holds, too.
    Remove(u32),
    RemoveAll,
    /// Is done once all hits so far are told.
    Flush,
    /// For the hold of this number.
    Held(u32, Touch),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Touch {
    Resume,
    /// Begins a probe, which the other touches are a part of. Gives proc_pid_maps(5).
    Begin,
    /// Ends it, and a call that still runs. With `undo`, the registers are as they were at its start.
    End {
        undo: bool,
    },
    /// Gives a `user_regs_struct`, and then a `user_fpregs_struct`.
    Registers,
    SetRegisters(Vec<u8>),
    /// Gives as many of those bytes as are mapped.
    Peek {
        address: u64,
        length: u32,
    },
    Poke {
        address: u64,
        bytes: Vec<u8>,
    },
    /// Runs the one thread until it faults. The status is that signal.
    Run,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub id: u32,
    /// Without links.
    pub path: String,
    pub plan: Plan,
    pub suspend: Option<Suspend>,
    /// It ends with its first hit.
    pub once: bool,
    /// `monitoring.deny`
    pub deny: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Suspend {
    Process,
    Thread,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// One for each copy of the code.
    pub sites: Vec<Site>,
    /// A hit has so many values, of which the first `captured` are told.
    pub slots: usize,
    pub captured: usize,
    pub condition: Option<Formula>,
    /// It takes ptrace, and not uprobes.
    pub is_traced: bool,
}

/// A hit is a thread's passing all its stages in turn, within one call.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub stages: Vec<Stage>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub point: Point,
    /// The stack pointer before the call, which tells calls apart.
    pub frame: Operand,
    /// Each with its slot.
    pub reads: Vec<(usize, Read)>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Point {
    /// The instructions at these offsets in the file. A traced plan has one.
    At(Vec<u64>),
    /// Where the call of the first stage comes back to. Only a traced plan has it.
    Return,
}

/// From the guest.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Bulletin {
    /// The guest's monotonic clock as it is sent, in nanoseconds.
    pub now: u64,
    /// Each with its watch.
    pub news: Vec<(u32, News)>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    Hit(Hit),
    /// So many further hits have come too fast to be read.
    Lost(u64),
    /// The first hit in this program follows.
    Program(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hit {
    /// In nanoseconds.
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub values: Vec<Value>,
    /// The number under which it is held there.
    pub hold: Option<u32>,
}

/// A line of proc_pid_maps(5).
pub struct Mapping<'a> {
    pub addresses: Range<u64>,
    pub is_code: bool,
    pub offset: u64,
    pub path: &'a str,
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let (addresses, offset) = (number(start)?..number(end)?, number(fields.next()?)?);
        Some(Self {
            addresses,
            is_code: access.contains('x'),
            offset,
            path: fields.nth(2)?.trim_start(),
        })
    }
}

impl Site {
    /// The offset of its first instruction, from which [`Base::File`] counts.
    pub fn origin(&self) -> u64 {
        match self.stages.first().map(|stage| &stage.point) {
            Some(Point::At(offsets)) => offsets.first().copied().unwrap_or_default(),
            _ => 0,
        }
    }
}

impl Stage {
    pub fn return_address(&self) -> Operand {
        self.frame.clone().plus(-8).load()
    }
}

impl Hit {
    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        let sizes = self.values.iter().map(|value| match value {
            Value::Text(bytes) | Value::Bytes(bytes) => size_of::<Value>() + bytes.len(),
            _ => size_of::<Value>(),
        });
        size_of::<Self>() + sizes.sum::<usize>()
    }
}
