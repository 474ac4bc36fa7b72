//! What instrumented programs leave in a guest, as the host gets it.

use serde::{Deserialize, Serialize};

/// It is in memory, and every user and every service's sandbox can reach it. `lib/variants` and
/// `lib/machine/coverage.nix` have programs write to the folders in it.
pub const DROP: &str = "/dev/shm/.store";
/// The files in which programs count while they run.
pub const COUNTERS: &str = "counters";
/// What programs that were instrumented elsewhere write when they end.
pub const EXITS: &str = "exits";
/// What sanitizers report.
pub const FINDINGS: &str = "findings";

/// What has been counted since the last one.
#[derive(Default, Serialize, Deserialize)]
pub struct Harvest {
    pub files: Vec<Counted>,
    /// Sentences on what could not be had.
    pub losses: Vec<String>,
    /// The machine is about to go off.
    pub is_final: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Counted {
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// What the last harvest has read of the same process.
    #[serde(with = "serde_bytes")]
    pub earlier: Vec<u8>,
}

/// A program whose counters are read from the memory of its processes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub name: String,
    /// The size of its file, and the first bytes of that.
    pub size: u64,
    pub start: Vec<u8>,
    /// What is put before the bytes that are read.
    pub header: Vec<u8>,
    /// Each is a distance from the entry point, and a length.
    pub ranges: Vec<(i64, u64)>,
}

/// Whether a sanitizer's log tells of a fault. It may hold mere remarks too.
pub fn is_finding(log: &str) -> bool {
    ["ERROR: ", "runtime error: ", "CHECK failed"].iter().any(|mark| log.contains(mark))
}
