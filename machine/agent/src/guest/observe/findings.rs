//! Passes on what sanitizers write, each to a file whose name ends in its process's ID.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use store_agent::{CHUNK, Event, FINDINGS, is_finding};

use super::{files, folder};
use crate::Agent;

#[derive(Default)]
pub(super) struct Findings {
    told: HashSet<PathBuf>,
}

impl Findings {
    /// Says whether a report is still being written. With `at_once`, that is told as it is.
    pub(super) fn tell(&mut self, agent: &Agent, at_once: bool) -> bool {
        let mut is_pending = false;
        for path in files(&folder(FINDINGS)) {
            let mut bytes = Vec::new();
            let _ =
                File::open(&path).and_then(|file| file.take(CHUNK as u64).read_to_end(&mut bytes));
            let text = String::from_utf8_lossy(&bytes);
            if self.told.contains(&path) || !is_finding(&text) {
                continue;
            }
            let runs =
                path.extension().is_some_and(|id| Path::new("/proc").join(id).join("exe").exists());
            if runs && !text.contains("SUMMARY: ") && bytes.len() < CHUNK && !at_once {
                is_pending = true;
                continue;
            }
            let name = path.file_name().unwrap_or_default().display();
            agent.link.send(&Event::Finding(format!("{name}\n{text}")));
            self.told.insert(path);
        }
        is_pending
    }
}
