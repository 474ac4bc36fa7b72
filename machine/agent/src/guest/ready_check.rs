//! Runs the command that tells whether a job is ready: the job's option `ready`, or the health check of a
//! container image.
//!
//! A *job* is a background program that a machine's configuration declares. This module is part of the
//! *agent*, our program that runs inside each machine of a test.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use store_agent::{Job, ReadyCheck};

use crate::execute::forward_output;
use crate::request::ActiveRequest;
use crate::{Agent, OperationContext, Result, job_process, waits};

/// The bounds of the pause between two runs.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// The exit status with which a shell reports a missing program.
const NOT_FOUND_STATUS: i32 = 127;
/// How long the check's program may be missing before the job counts as failed.
const MISSING_PROGRAM_TIMEOUT: Duration = Duration::from_secs(30);
/// How much of the end of a failed run's output is reported.
const MAX_QUOTED_BYTES: usize = 1000;
/// How often a running command is checked for its timeout and for cancellation.
const WATCH_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// Runs one job's check again and again, during one wait.
pub(crate) struct ReadyChecker<'a> {
    agent: &'a Agent,
    job: &'a Job,
    check: &'a ReadyCheck,
    last_duration: Duration,
    /// The start of the current series of successful runs.
    succeeds_since: Option<Instant>,
    /// The start of the current series of runs in which the check's program was not found.
    missing_since: Option<Instant>,
}

impl<'a> ReadyChecker<'a> {
    pub(crate) fn new(agent: &'a Agent, job: &'a Job, check: &'a ReadyCheck) -> Self {
        Self {
            agent,
            job,
            check,
            last_duration: Duration::ZERO,
            succeeds_since: None,
            missing_since: None,
        }
    }

    /// Runs the check once. The error says why the job is not ready yet.
    pub(crate) fn run(&mut self, request: &ActiveRequest) -> Result<()> {
        // The ports are tried first. Otherwise the command could reach a temporary server, and the
        // real server could open its port just afterwards.
        let is_open = |port: &u16| matches!(waits::try_connect("localhost", *port), Ok(Some(_)));
        let is_listening = self.check.ports.is_empty() || self.check.ports.iter().any(is_open);
        let start_time = Instant::now();
        let (status, result) = match self.run_command(request) {
            Ok((0, _)) => (0, Ok(())),
            Ok((status, output)) => {
                (status, Err(format!("its ready check last ended with status {status}{output}")))
            }
            Err(cause) => (NOT_FOUND_STATUS, Err(format!("its ready check cannot run: {cause}"))),
        };
        let is_missing = status == NOT_FOUND_STATUS;
        self.missing_since = self.missing_since.or(Some(start_time)).filter(|_| is_missing);
        self.last_duration = start_time.elapsed();
        if result.is_err() {
            self.succeeds_since = None;
            return result;
        }
        let since = *self.succeeds_since.get_or_insert(start_time);
        if is_listening || since.elapsed().as_secs_f64() >= self.check.interval {
            return Ok(());
        }
        Err("its health check succeeds, but none of the image's ports is open yet".into())
    }

    /// Whether the check's program has been missing for so long that the job will not install it any more.
    pub(crate) fn is_hopeless(&self) -> bool {
        self.missing_since.is_some_and(|since| since.elapsed() > MISSING_PROGRAM_TIMEOUT)
    }

    /// Returns how long to wait before the next run. A slow check gets a longer pause, so that the job
    /// has most of the processor.
    pub(crate) fn pause(&self) -> Duration {
        (self.last_duration * 4).clamp(MIN_PAUSE, MAX_PAUSE)
    }

    /// Returns the command's exit status, and the end of its output as quoted lines.
    fn run_command(&self, request: &ActiveRequest) -> Result<(i32, String)> {
        let (output, writer) = io::pipe().context("make a pipe")?;
        let child = job_process::spawn(self.agent, self.job, &self.check.command, writer)?;
        let group = child.pid;
        let exit_pipe = child.exit_pipe.try_clone().context("make a pipe")?;
        let mut printed = Vec::new();
        let status = std::thread::scope(|scope| {
            scope.spawn(|| {
                let start_time = Instant::now();
                while poll(&mut [PollFd::new(&exit_pipe, PollFlags::IN)], Some(&WATCH_INTERVAL))
                    == Ok(0)
                {
                    if request.is_cancelled()
                        || start_time.elapsed().as_secs_f64() > self.check.timeout
                    {
                        let _ = rustix::process::kill_process_group(group, Signal::KILL);
                    }
                }
            });
            let keep_end = |(), bytes: Vec<u8>| {
                printed.extend(bytes);
                printed.drain(..printed.len().saturating_sub(MAX_QUOTED_BYTES));
            };
            forward_output(child, vec![(output, ())], keep_end).0
        });
        let printed = String::from_utf8_lossy(&printed);
        Ok((status, printed.lines().map(|line| format!("\n  | {line}")).collect()))
    }
}
