//! Measures the wall time and the peak memory of whole processes.

use std::fmt;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::Samples;

/// The measurements of one finished process.
pub(crate) struct MeasuredRun {
    /// What the process wrote to stdout.
    pub output: String,
    time: Duration,
    /// The peak resident set size, in KiB.
    peak_kib: i64,
}

/// The wall times and the memory use of several runs of one command.
pub(crate) struct RunSummary {
    pub time: Samples,
    /// The median of the peak resident sizes, in MiB.
    pub memory: f64,
}

impl MeasuredRun {
    /// Runs and measures a command, and panics if it fails. Its stdout and stderr are redirected to
    /// files in `directory`.
    #[expect(clippy::zombie_processes, reason = "`wait4` reaps it")]
    pub(crate) fn of(command: &mut Command, directory: &Path) -> Self {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| directory.join(name));
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        let start = Instant::now();
        let child = command.spawn().unwrap();
        // SAFETY: zeros are a valid `rusage`, and `wait4` writes only to that and to the status.
        let (status, usage) = unsafe {
            let mut status = -1;
            let mut usage = std::mem::zeroed::<libc::rusage>();
            libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
            (status, usage)
        };
        let time = start.elapsed();
        assert_eq!(status, 0, "{command:?}:\n{}", fs::read_to_string(stderr).unwrap());
        Self { output: fs::read_to_string(stdout).unwrap(), time, peak_kib: usage.ru_maxrss }
    }
}

impl RunSummary {
    /// Summarises `runs`, which must not be empty.
    pub(crate) fn of(runs: &[MeasuredRun]) -> Self {
        let mut peaks: Vec<_> = runs.iter().map(|run| run.peak_kib).collect();
        peaks.sort_unstable();
        let memory = peaks[peaks.len() / 2] as f64 / 1024.0;
        Self { time: runs.iter().map(|run| run.time).collect(), memory }
    }
}

impl fmt::Display for RunSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:.1} MiB", self.time, self.memory)
    }
}
