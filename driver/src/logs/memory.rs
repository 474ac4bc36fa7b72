//! What a snapshot keeps of a machine's log, so that a restored machine has said the same.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use store_agent::Entry;
use store_machine::Observer;

use super::MachineLog;
use super::machine::Transcript;
use crate::held;
use crate::watches::Ledger;

/// A boot that says more bytes than this gets no snapshot.
const RECORDING_LIMIT: usize = 16 << 20;

/// One thing that a machine has said while it booted.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Heard {
    Console(Vec<u8>),
    Journal(Entry),
}

#[derive(Default)]
pub(super) struct Recording {
    /// `None` once the boot is over, or has said too much.
    heard: Option<Vec<Heard>>,
    size: usize,
}

/// For a step snapshot: all of a log that is not in its files.
#[derive(Serialize, Deserialize)]
pub(crate) struct Memory {
    console: Vec<u8>,
    /// The end of each one's output, how often it has died, and how last.
    jobs: BTreeMap<String, (Vec<u8>, u32, Option<String>)>,
    recent: VecDeque<(String, String)>,
    dead: BTreeMap<String, i32>,
    transcript: Transcript,
    is_harvest_due: bool,
    watches: Ledger,
}

impl Recording {
    pub(super) fn start(&mut self) {
        *self = Self { heard: Some(Vec::new()), size: 0 };
    }

    pub(super) fn add(&mut self, size: usize, heard: impl FnOnce() -> Heard) {
        self.size = self.size.saturating_add(size);
        self.heard.take_if(|_| self.size > RECORDING_LIMIT);
        let Some(all) = &mut self.heard else { return };
        match (all.last_mut(), heard()) {
            // A serial line gives a byte at a time.
            (Some(Heard::Console(text)), Heard::Console(more)) => text.extend(more),
            (_, new) => all.push(new),
        }
    }
}

impl MachineLog {
    /// All that this boot has said.
    pub(crate) fn heard(&self) -> Option<Vec<Heard>> {
        held(&self.recording).heard.clone()
    }

    pub(crate) fn end_boot(&self) {
        held(&self.recording).heard = None;
    }

    pub(crate) fn hear_again(&self, all: &[Heard]) {
        for heard in all {
            match heard {
                Heard::Console(bytes) => self.console(bytes),
                Heard::Journal(entry) => self.journal(entry),
            }
        }
    }

    pub(crate) fn memory(&self) -> Memory {
        let jobs = self.jobs.iter().map(|(name, job)| {
            let job = held(job);
            (name.clone(), (job.file.end.clone(), job.deaths, job.last_death.clone()))
        });
        let (jobs, console) = (jobs.collect(), held(&self.console).end.clone());
        let transcript = held(&self.transcript).clone();
        let journal = held(&self.journal);
        let (recent, dead) = (journal.recent.clone(), journal.dead.clone());
        let (is_harvest_due, watches) = (self.is_harvest_due(), self.watches.ledger().clone());
        Memory { console, jobs, recent, dead, transcript, is_harvest_due, watches }
    }

    pub(crate) fn recall(&self, memory: Memory) {
        let Memory { console, jobs, recent, dead, transcript, is_harvest_due, watches } = memory;
        *self.watches.ledger() = watches;
        is_harvest_due.then(|| self.expect_harvest());
        for (name, remembered) in jobs {
            if let Some(job) = self.jobs.get(&name).map(held).as_deref_mut() {
                (job.file.end, job.deaths, job.last_death) = remembered;
            }
        }
        held(&self.console).end = console;
        *held(&self.transcript) = transcript;
        let journal = &mut *held(&self.journal);
        (journal.recent, journal.dead) = (recent, dead);
    }
}
