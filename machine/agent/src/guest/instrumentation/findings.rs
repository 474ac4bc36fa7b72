//! Sends sanitizer reports from inside a test machine to the host. A sanitizer writes its report to
//! a log file whose extension is the ID of the process. A *finding* is a log that reports a bug.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use store_agent::{Event, FINDINGS_DIR, MAX_CHUNK_SIZE, is_finding};

use super::{data_directory, list_files};
use crate::Agent;

/// Keeps track of the log files that have already been sent.
#[derive(Default)]
pub(super) struct Findings {
    sent: HashSet<PathBuf>,
}

impl Findings {
    /// Sends each new report that is complete, and returns whether another report is still being
    /// written. With `send_unfinished`, incomplete reports are sent too.
    pub(super) fn send_new(&mut self, agent: &Agent, send_unfinished: bool) -> bool {
        let mut is_pending = false;
        for path in list_files(&data_directory(FINDINGS_DIR)) {
            let mut bytes = Vec::new();
            let _ = File::open(&path)
                .and_then(|file| file.take(MAX_CHUNK_SIZE as u64).read_to_end(&mut bytes));
            let text = String::from_utf8_lossy(&bytes);
            if self.sent.contains(&path) || !is_finding(&text) {
                continue;
            }
            let is_running = path
                .extension()
                .is_some_and(|pid| Path::new("/proc").join(pid).join("exe").exists());
            // A report ends with its summary line.
            if is_running
                && !text.contains("SUMMARY: ")
                && bytes.len() < MAX_CHUNK_SIZE
                && !send_unfinished
            {
                is_pending = true;
                continue;
            }
            let name = path.file_name().unwrap_or_default().display();
            agent.host.send(&Event::Finding(format!("{name}\n{text}")));
            self.sent.insert(path);
        }
        is_pending
    }
}
