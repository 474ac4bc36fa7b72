//! What a test says while it runs: to the person who watches, and to the files of its result.

mod machine;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use store_builder::{Progress, tail};
use store_core::{Context, Result, files};

pub(crate) use self::machine::MachineLog;

/// How much of the end of a log is at hand for a message.
const KEPT: usize = 16 << 10;
/// The most that one log file takes of the host's disk.
const FILE_LIMIT: usize = 64 << 20;

#[derive(Clone)]
pub(crate) struct Log {
    progress: Arc<dyn Progress>,
    test: String,
    /// The test's result.
    pub folder: PathBuf,
    pub verbose: bool,
    /// Whether consoles and journals are shown as they are written.
    pub shows_consoles: Arc<AtomicBool>,
}

pub(crate) struct LogFile {
    file: File,
    size: usize,
    end: Vec<u8>,
}

impl Log {
    pub(crate) fn new(
        progress: Arc<dyn Progress>,
        test: &str,
        folder: &Path,
        verbose: bool,
    ) -> Self {
        let shows_consoles = Arc::new(verbose.into());
        Self { progress, test: test.to_owned(), folder: folder.to_owned(), verbose, shows_consoles }
    }

    pub(crate) fn show(&self, line: &str) {
        self.progress.note(&format!("{}> {line}", self.test));
    }

    pub(crate) fn file(&self, name: impl AsRef<Path>) -> Result<LogFile> {
        let path = self.folder.join(name);
        files::create_folder(path.parent().unwrap_or(&self.folder))?;
        Ok(LogFile { file: File::create(&path).at("create", &path)?, size: 0, end: Vec::new() })
    }
}

impl LogFile {
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        // A full disk shows when the result is stored.
        let _ = match FILE_LIMIT.checked_sub(self.size) {
            Some(room) if room >= bytes.len() => self.file.write_all(bytes),
            Some(_) => self.file.write_all(b"\n[the rest is left out: a log holds 64 MiB]\n"),
            None => Ok(()),
        };
        self.size += bytes.len();
        keep_end(&mut self.end, bytes);
    }
}

/// The end of a sentence that quotes the last lines of `what`, if there are any.
pub(crate) fn quote(what: &str, text: &[u8]) -> String {
    match tail(text) {
        tail if tail.is_empty() => tail,
        tail => format!("; {what} ends:{tail}"),
    }
}

/// Appends `bytes` to `end`, and drops all but the last of it.
pub(crate) fn keep_end(end: &mut Vec<u8>, bytes: &[u8]) {
    end.extend_from_slice(&bytes[bytes.len().saturating_sub(KEPT)..]);
    end.drain(..end.len().saturating_sub(KEPT));
}

/// The first line of a text, shortened for a list.
pub(crate) fn brief(text: &str) -> String {
    let start: String = text.trim().lines().next().unwrap_or("").chars().take(160).collect();
    if start.len() < text.trim().len() { start + " …" } else { start }
}
