//! Runs a job's sandbox within its limits, keeps what it prints, and quotes the end of that if it
//! fails.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use store_core::{Context, Error, Result, files};
use store_sandbox::{Excess, Process, Sandbox};

use crate::{Job, Limits, sandbox_error};

pub(crate) const WHOLE_LOG: &str = "the whole log is in";
const TAIL_LINES: usize = 20;
const TAIL_BYTES: usize = 8 << 10;
/// How soon a cancelled job stops, or one that passes its limit on time or memory.
const TICK: Duration = Duration::from_millis(50);
/// How often processes are counted, if memory is not watched.
const COUNT_EVERY: Duration = Duration::from_millis(500);

struct Log<'a> {
    job: &'a Job<'a>,
    path: PathBuf,
    file: File,
    size: u64,
    end: Vec<u8>,
    /// How many bytes at the end of `end` are an unfinished line.
    unshown: usize,
    began: Instant,
    heard: Instant,
    measured: Instant,
}

/// Runs `sandbox` to its end. Its failure is an error.
pub(crate) fn run_logged(job: &Job<'_>, mut sandbox: Sandbox) -> Result<()> {
    let path = job.store.log_path(job.path);
    // Another command may be reading the last log.
    files::remove(&path)?;
    let file = File::create(&path).path_context("create", &path)?;
    let (output, writer) = io::pipe().context("create a pipe")?;
    let Limits { memory, processes, .. } = job.limits;
    sandbox.limit(store_sandbox::Limits { memory, processes, files: None });
    sandbox.output(writer).map_err(sandbox_error)?;
    let process = sandbox.spawn().map_err(sandbox_error)?;

    let now = Instant::now();
    let (began, heard, measured, end) = (now, now, now, Vec::new());
    let mut log = Log { job, path, file, size: 0, end, unshown: 0, began, heard, measured };
    let ending = log.follow(&process, output)?;
    drop(process);
    log.show(log.unshown);
    let what = match ending.map(|status| (status.code(), status.signal())) {
        Ok((Some(0), _)) => return Ok(()),
        Ok((Some(code), _)) => format!("exit status {code}"),
        Ok((None, signal)) => format!("killed by signal {}", signal.unwrap_or_default()),
        Err(excess) => excess,
    };
    Err(match tail(&log.end) {
        tail if tail.is_empty() => Error::failure(format!("{what}, and nothing was printed")),
        tail => Error::failure(format!("{what}; its log ends:{tail}"))
            .hint(format!("{WHOLE_LOG} {}", log.path.display())),
    })
}

/// The last lines of a log, each after a newline and a bar, for the end of a message.
pub fn tail(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(&log[log.len().saturating_sub(TAIL_BYTES)..]);
    let lines: Vec<_> = text.trim_end().lines().collect();
    let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
    last.iter().map(|line| format!("\n  | {}", line.trim_end())).collect()
}

impl Log<'_> {
    /// The command's status, or the limit that it passed.
    fn follow(
        &mut self,
        process: &Process,
        output: PipeReader,
    ) -> Result<Result<ExitStatus, String>> {
        let (mut output, mut buffer) = (Some(output), vec![0; 64 << 10]);
        let timeout = Timespec::try_from(TICK).ok();
        loop {
            self.job.check_wanted()?;
            if let Some(pipe) = &mut output {
                if poll(&mut [PollFd::new(pipe, PollFlags::IN)], timeout.as_ref()) == Ok(1) {
                    match pipe.read(&mut buffer).context("read a build's output")? {
                        0 => output = None,
                        length => self.add(&buffer[..length])?,
                    }
                }
            } else if let Some(status) = process.wait_timeout(TICK) {
                return Ok(Ok(status));
            }
            if let Some(excess) = self.excess(process) {
                return Ok(Err(excess));
            }
        }
    }

    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        let room = self.job.limits.log.map_or(u64::MAX, |limit| limit.saturating_sub(self.size));
        self.size += bytes.len() as u64;
        let bytes = &bytes[..room.min(bytes.len() as u64) as usize];
        self.file.write_all(bytes).path_context("write", &self.path)?;
        self.heard = Instant::now();
        self.end.extend_from_slice(bytes);
        self.unshown += bytes.len();
        let unfinished = self.end.iter().rev().position(|byte| *byte == b'\n');
        let unfinished = unfinished.unwrap_or(self.unshown).min(self.unshown);
        self.show(self.unshown - if unfinished < TAIL_BYTES { unfinished } else { 0 });
        self.end.drain(..self.end.len().saturating_sub(TAIL_BYTES));
        Ok(())
    }

    /// Passes on so many of the bytes that have not been shown.
    fn show(&mut self, count: usize) {
        if count > 0 {
            let lines = &self.end[self.end.len() - self.unshown..][..count];
            self.job.progress.printed(self.job.task, &String::from_utf8_lossy(lines));
            self.unshown -= count;
        }
    }

    fn excess(&mut self, process: &Process) -> Option<String> {
        let Limits { time, silence, memory, log, .. } = self.job.limits;
        if let Some(limit) = log.filter(|limit| self.size > *limit) {
            return Some(format!("it printed more than {} (--max-log-size)", crate::size(limit)));
        }
        if let Some(limit) = time.filter(|limit| self.began.elapsed() > *limit) {
            return Some(format!("it ran for more than {limit:?} (--timeout)"));
        }
        if let Some(limit) = silence.filter(|limit| self.heard.elapsed() > *limit) {
            return Some(format!("it was silent for {limit:?} (--max-silent-time)"));
        }
        if self.measured.elapsed() < if memory.is_some() { TICK } else { COUNT_EVERY } {
            return None;
        }
        let excess = process.excess();
        self.measured = Instant::now();
        excess.map(|excess| match excess {
            Excess::Memory(limit) => {
                format!("it used more than {} of memory (--max-memory)", crate::size(limit))
            }
            Excess::Processes(limit) => {
                format!("it ran more than {limit} processes and threads (--max-processes)")
            }
        })
    }
}
