//! How one call of [`crate::Builder::realise`] goes about it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// How many builds may run at once. Downloads do not count.
    pub jobs: usize,
    /// And how many on other hosts.
    pub remote_jobs: usize,
    /// After a failure, go on with what does not depend on it.
    pub keep_going: bool,
    /// Do only what it takes to pin every Debian package that the targets need.
    pub lock_only: bool,
    /// Say what would be done, and do only what is too small to mention.
    pub dry_run: bool,
    /// Run the targets again, and fail if they give other outputs than before.
    pub check: bool,
    /// Say why each piece of work is needed.
    pub explain: bool,
    /// Hand back what a failed build has left.
    pub keep_remains: bool,
    pub limits: Limits,
}

/// For each build that runs a program of the user's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub time: Option<Duration>,
    /// For printing nothing.
    pub silence: Option<Duration>,
    /// In bytes.
    pub memory: Option<u64>,
    /// Threads count.
    pub processes: Option<u64>,
    /// In bytes.
    pub log: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { time: None, silence: None, memory: None, processes: Some(8192), log: Some(1 << 30) }
    }
}
