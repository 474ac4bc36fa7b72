//! The data that instrumented programs produce in a machine: coverage counters and sanitizer
//! reports. The agent, which is our program inside the machine, collects the data and sends it to
//! the host in these types.

use serde::{Deserialize, Serialize};

/// The directory that holds the four directories below. It is in memory, and every user and every
/// sandboxed service can reach it. `lib/variants` and `lib/machine/coverage.nix` make programs
/// write there.
pub const INSTRUMENTATION_DIR: &str = "/dev/shm/.store";
/// The subdirectory of the files that running programs map and keep their counters in.
pub const COUNTERS_DIR: &str = "counters";
/// The subdirectory of the counter files that programs write when they exit. Programs that
/// were built with coverage outside `store` work that way, and so do Python and Node.js.
pub const EXIT_COUNTERS_DIR: &str = "exits";
/// The subdirectory in which each measured process of Python or Node.js listens on a Unix socket. When something
/// connects, the process writes its counts to [`EXIT_COUNTERS_DIR`], and then closes the connection.
pub const INTERPRETERS_DIR: &str = "interpreters";
/// The subdirectory of the sanitizers' logs. A *finding* is a log that reports a bug.
pub const FINDINGS_DIR: &str = "findings";

/// The coverage counters that a machine has accumulated since it last sent such a dump.
#[derive(Default, Serialize, Deserialize)]
pub struct CoverageDump {
    pub files: Vec<CounterData>,
    /// Warnings for the user about counters that could not be collected.
    pub losses: Vec<String>,
    /// Whether this is the last dump before the machine powers off.
    pub is_final: bool,
}

/// The raw counters from one file or one running process.
#[derive(Serialize, Deserialize)]
pub struct CounterData {
    /// The path of the file, or a description of the process.
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// What the previous dump read from the same process, or nothing. The counters in a process's
    /// memory are not reset, so `bytes` includes these counts.
    #[serde(with = "serde_bytes")]
    pub earlier: Vec<u8>,
}

/// Tells the agent how to recognise an instrumented program, and how to read the coverage counters
/// from the memory of its running processes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramWithCounters {
    pub name: String,
    /// The size of the program's file.
    pub size: u64,
    /// The first bytes of the program's file. Together with `size`, they identify any copy of it.
    pub start: Vec<u8>,
    /// The bytes to put before the memory contents, to form a counter file.
    pub header: Vec<u8>,
    /// The memory to read. Each range is an offset from the program's entry point, and a length.
    pub ranges: Vec<(i64, u64)>,
}

/// Returns whether a sanitizer's log reports a bug, and not just informational messages.
pub fn is_finding(log: &str) -> bool {
    ["ERROR: ", "runtime error: ", "CHECK failed"].iter().any(|mark| log.contains(mark))
}
