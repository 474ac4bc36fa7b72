//! Runs a build's sandbox while logging its output and enforcing the build's limits.
//!
//! The output goes to a log file in the store, and to the progress display. If the build fails, the
//! error quotes the last lines.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use store_core::{Context, Error, ErrorKind, Result, files};
use store_sandbox::{ExceededLimit, Sandbox, SandboxProcess};

use crate::{BuildJob, BuildLimits, format_size, sandbox_error};

/// How the C library words `ENOSPC` and `EDQUOT`.
const DISK_FULL_MESSAGES: [&str; 2] = ["No space left on device", "Disk quota exceeded"];
/// An error quotes at most this many lines from the end of a log, and at most `TAIL_BYTES` bytes.
const TAIL_LINES: usize = 20;
const TAIL_BYTES: usize = 8 << 10;
/// How often a build with a memory limit is measured. Without cgroups, the kernel offers no event for
/// the limits on memory and processes, so they have to be polled.
const MEMORY_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How often the processes are counted in a build that has no memory limit.
const PROCESS_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Runs `sandbox` to its end, as the build of `job`. Fails if the command fails, if it exceeds one of
/// the job's limits, or if the job is cancelled.
pub fn run_logged(job: &BuildJob<'_>, mut sandbox: Sandbox) -> Result<()> {
    let log_path = job.store.log_path(job.path);
    // The previous log is removed and not truncated, because another command may be reading it.
    files::remove(&log_path)?;
    let log_file = File::create(&log_path).path_context("create", &log_path)?;
    let (output, writer) = io::pipe().context("create a pipe")?;
    let BuildLimits { memory, processes, .. } = job.limits;
    sandbox.limit(store_sandbox::SandboxLimits { memory, processes, tmpfs_size: None });
    sandbox.output(writer).map_err(sandbox_error)?;
    let process = sandbox.spawn().map_err(sandbox_error)?;
    // Killing the sandbox closes the pipe and ends the process, so `watch` wakes up whether it is
    // waiting for output or for the exit status.
    let kill_handle = process.kill_handle();
    let _on_cancel = job.cancellation.on_cancel(move || kill_handle.kill());

    let mut monitor = BuildMonitor::new(job, log_path, log_file);
    let end = monitor.watch(&process, output)?;
    drop(process);
    monitor.display(monitor.undisplayed_bytes);
    let problem = match end {
        BuildEnd::Exited(status) => match status.code() {
            Some(0) => return Ok(()),
            Some(code) => format!("exit status {code}"),
            None => format!("killed by signal {}", status.signal().unwrap_or_default()),
        },
        BuildEnd::LimitExceeded(description) => description,
    };
    let last_lines = log_tail(&monitor.recent_output);
    if last_lines.is_empty() {
        return Err(Error::failure(format!("{problem}, and nothing was printed")));
    }
    let error = Error::failure(format!("{problem}; its log ends:{last_lines}"))
        .with_kind(error_kind_in_log(&monitor.recent_output));
    if job.is_on_worker {
        // The user cannot read the files of a remote execution worker. The host that sent the job has a
        // copy of the log, and gives the path of that copy.
        return Err(error);
    }
    Err(error.hint(log_hint(&monitor.log_path)))
}

/// Classifies the failure of a child process by the last lines of its `log`. A program that runs out
/// of disk space shows that only in what it prints.
pub fn error_kind_in_log(log: &[u8]) -> ErrorKind {
    let last_lines = log_tail(log);
    if DISK_FULL_MESSAGES.iter().any(|text| last_lines.contains(text)) {
        ErrorKind::DiskFull
    } else {
        ErrorKind::Other
    }
}

/// Formats the last lines of `log` for the end of an error message. Each line follows a newline and "  | ".
pub fn log_tail(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(&log[log.len().saturating_sub(TAIL_BYTES)..]);
    let lines: Vec<_> = text.trim_end().lines().collect();
    let last_lines = &lines[lines.len().saturating_sub(TAIL_LINES)..];
    last_lines.iter().map(|line| format!("\n  | {}", line.trim_end())).collect()
}

pub(crate) fn log_hint(log_path: &Path) -> String {
    format!("the whole log is in {}", log_path.display())
}

enum BuildEnd {
    Exited(ExitStatus),
    /// The build has to be killed. The text says which limit it has exceeded.
    LimitExceeded(String),
}

/// Collects the output of a running build, and checks the build against its limits.
struct BuildMonitor<'a> {
    job: &'a BuildJob<'a>,
    log_path: PathBuf,
    log_file: File,
    /// How many bytes the build has printed, including any beyond the limit on the log's size.
    printed_bytes: u64,
    /// The last `TAIL_BYTES` bytes of the log.
    recent_output: Vec<u8>,
    /// How many bytes at the end of `recent_output` are an unfinished line that has not been displayed.
    undisplayed_bytes: usize,
    start_time: Instant,
    last_output_time: Instant,
    last_measurement_time: Instant,
}

impl<'a> BuildMonitor<'a> {
    fn new(job: &'a BuildJob<'a>, log_path: PathBuf, log_file: File) -> Self {
        let now = Instant::now();
        Self {
            job,
            log_path,
            log_file,
            printed_bytes: 0,
            recent_output: Vec::new(),
            undisplayed_bytes: 0,
            start_time: now,
            last_output_time: now,
            last_measurement_time: now,
        }
    }

    /// Logs `output` until the process ends or exceeds a limit. Fails if the job is cancelled.
    fn watch(&mut self, process: &SandboxProcess, mut output: PipeReader) -> Result<BuildEnd> {
        let mut buffer = vec![0; 64 << 10];
        let mut is_output_open = true;
        loop {
            self.job.check_cancelled()?;
            let timeout = self.time_until_next_check();
            if is_output_open {
                let timeout = Timespec::try_from(timeout).ok();
                if poll(&mut [PollFd::new(&output, PollFlags::IN)], timeout.as_ref()) == Ok(1) {
                    match output.read(&mut buffer).context("read a build's output")? {
                        0 => is_output_open = false,
                        length => self.append(&buffer[..length])?,
                    }
                }
            } else if let Some(status) = process.wait_timeout(timeout) {
                // A build that the cancellation has killed is reported as interrupted, not as failed.
                if !status.success() {
                    self.job.check_cancelled()?;
                }
                return Ok(BuildEnd::Exited(status));
            }
            if let Some(description) = self.exceeded_limit(process) {
                return Ok(BuildEnd::LimitExceeded(description));
            }
        }
    }

    /// Writes `bytes` to the log file, and displays the lines that they complete.
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let room =
            self.job.limits.log.map_or(u64::MAX, |limit| limit.saturating_sub(self.printed_bytes));
        self.printed_bytes += bytes.len() as u64;
        let bytes = &bytes[..room.min(bytes.len() as u64) as usize];
        self.log_file.write_all(bytes).path_context("write", &self.log_path)?;
        self.last_output_time = Instant::now();
        self.recent_output.extend_from_slice(bytes);
        self.undisplayed_bytes += bytes.len();

        let after_last_newline = self.recent_output.iter().rev().position(|byte| *byte == b'\n');
        let unfinished =
            after_last_newline.unwrap_or(self.undisplayed_bytes).min(self.undisplayed_bytes);
        // An unfinished line is held back, unless it is too long to stay in `recent_output`.
        let held_back = if unfinished < TAIL_BYTES { unfinished } else { 0 };
        self.display(self.undisplayed_bytes - held_back);
        self.recent_output.drain(..self.recent_output.len().saturating_sub(TAIL_BYTES));
        Ok(())
    }

    /// Sends the first `count` undisplayed bytes to the progress display.
    fn display(&mut self, count: usize) {
        if count > 0 {
            let start = self.recent_output.len() - self.undisplayed_bytes;
            let lines = &self.recent_output[start..start + count];
            self.job.progress.printed(self.job.task, &String::from_utf8_lossy(lines));
            self.undisplayed_bytes -= count;
        }
    }

    /// Returns how long to wait for the build until a timeout passes or a measurement is due.
    fn time_until_next_check(&self) -> Duration {
        let mut wait = self.poll_interval().saturating_sub(self.last_measurement_time.elapsed());
        if let Some(limit) = self.job.limits.time {
            wait = wait.min(limit.saturating_sub(self.start_time.elapsed()));
        }
        if let Some(limit) = self.job.limits.silence {
            wait = wait.min(limit.saturating_sub(self.last_output_time.elapsed()));
        }
        wait
    }

    fn poll_interval(&self) -> Duration {
        if self.job.limits.memory.is_some() { MEMORY_POLL_INTERVAL } else { PROCESS_POLL_INTERVAL }
    }

    /// Describes a limit that the build has exceeded, if there is one.
    fn exceeded_limit(&mut self, process: &SandboxProcess) -> Option<String> {
        let BuildLimits { time, silence, log, .. } = self.job.limits;
        if let Some(limit) = log.filter(|limit| self.printed_bytes > *limit) {
            return Some(format!("it printed more than {} (--max-log-size)", format_size(limit)));
        }
        if let Some(limit) = time.filter(|limit| self.start_time.elapsed() > *limit) {
            return Some(format!("it ran for more than {limit:?} (--timeout)"));
        }
        if let Some(limit) = silence.filter(|limit| self.last_output_time.elapsed() > *limit) {
            return Some(format!("it was silent for {limit:?} (--max-silent-time)"));
        }
        if self.last_measurement_time.elapsed() < self.poll_interval() {
            return None;
        }
        let exceeded = process.exceeded_limit();
        self.last_measurement_time = Instant::now();
        Some(match exceeded? {
            ExceededLimit::Memory(limit) => {
                format!("it used more than {} of memory (--max-memory)", format_size(limit))
            }
            ExceededLimit::Processes(limit) => {
                format!("it ran more than {limit} processes and threads (--max-processes)")
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_quotes_only_the_last_lines() {
        assert_eq!(log_tail(b" \n"), "");
        assert_eq!(log_tail(b"a \r\nb\n\n"), "\n  | a\n  | b");
        assert_eq!(log_tail(&b"line\n".repeat(100)).matches("line").count(), TAIL_LINES);
    }

    #[test]
    fn only_the_last_lines_can_show_a_full_disk() {
        let full = "cp: error writing 'a': No space left on device\n";
        assert_eq!(error_kind_in_log(full.as_bytes()), ErrorKind::DiskFull);
        let recovered = format!("{full}{}", "line\n".repeat(TAIL_LINES));
        assert_eq!(error_kind_in_log(recovered.as_bytes()), ErrorKind::Other);
    }
}
