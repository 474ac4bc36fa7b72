//! The log of one *job*, which is a background program from a machine's option `jobs`, and what is known
//! about that job's state.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use store_agent::{AfterExit, JobProgress};

use super::crashes::CrashTracker;
use super::merged::{MergedLog, take_lines};
use super::{LogFile, append_to_tail, quote_tail};

/// Writes a job's output to the job's own file and to the merged log of all machines.
pub(super) struct JobLog {
    file: LogFile,
    merged_log: Arc<MergedLog>,
    /// The job's name in the merged log, which is "MACHINE/JOB".
    source: String,
    /// Whether the last line of `file` has no newline yet.
    is_inside_line: bool,
    /// The start of that line, which goes into the merged log only when it is complete.
    unfinished_line: Vec<u8>,
    pub state: JobLogState,
}

/// The part of a [`JobLog`] that is not in its file. A snapshot of the whole network holds it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct JobLogState {
    /// The end of the output of the job's current process.
    output_tail: Vec<u8>,
    pub exit_count: u32,
    /// If the job last ended with an error, its exit status, and a text such as "ended with status 1" with
    /// its last output.
    pub last_failure: Option<(i32, String)>,
    pub crashes: CrashTracker,
    pub progress: JobProgress,
}

impl JobLog {
    pub(super) fn new(file: LogFile, merged_log: Arc<MergedLog>, source: String) -> Self {
        let state = JobLogState::default();
        Self { file, merged_log, source, is_inside_line: false, unfinished_line: Vec::new(), state }
    }

    pub(super) fn add_output(&mut self, bytes: &[u8]) {
        append_to_tail(&mut self.state.output_tail, bytes);
        self.write(bytes);
    }

    /// Records the end of the job's process, and returns a text such as "ended with status 1".
    pub(super) fn add_exit(&mut self, status: i32, after_exit: AfterExit) -> String {
        let tail = std::mem::take(&mut self.state.output_tail);
        let output = if status == 0 { String::new() } else { quote_tail("its output", &tail) };
        let description = format!("ended with status {status}{output}");
        self.state.exit_count = self.state.exit_count.saturating_add(1);
        self.state.last_failure = (status != 0).then_some((status, description.clone()));
        self.state.crashes.record_exit(status, after_exit, self.merged_log.clock.now());
        if self.is_inside_line {
            self.write(b"\n");
        }
        self.write(format!("[ended with status {status}]\n").as_bytes());
        description
    }

    pub(super) fn set_progress(&mut self, progress: JobProgress) {
        let previous = std::mem::replace(&mut self.state.progress, progress.clone());
        let note = match progress {
            JobProgress::Waiting(dependency) => Some(format!("[waiting for {dependency}]")),
            JobProgress::Started(problem) if !problem.is_empty() => {
                Some(format!("[not ready: {problem}]"))
            }
            JobProgress::Ready if previous.is_pending() => Some("[ready]".into()),
            _ => None,
        };
        if let Some(note) = note {
            self.merged_log.add(&self.source, &note);
        }
        if matches!(previous, JobProgress::Idle | JobProgress::Waiting(_)) {
            self.state.crashes.record_start(self.merged_log.clock.now());
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        let timestamp = self.merged_log.timestamp() + " ";
        let mut stamped = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if !self.is_inside_line {
                stamped.extend_from_slice(timestamp.as_bytes());
            }
            stamped.extend_from_slice(piece);
            self.is_inside_line = !piece.ends_with(b"\n");
        }
        self.file.append(&stamped);
        let lines = take_lines(&mut self.unfinished_line, bytes);
        if !lines.is_empty() {
            self.merged_log.add(&self.source, &(lines.join("\n") + "\n"));
        }
    }
}
