//! Where the output of a running test goes: to the user's terminal, and to the log files of its
//! result.
//!
//! A *branch* is one network of machines and one Python process, which run some of a test's
//! scenarios. Each branch has a [`BranchLog`], and each of its machines has a [`MachineLog`].
//! Machines are not trusted, so everything that is kept of their output is bounded.

mod boot_recording;
mod counters;
mod crashes;
mod echo;
mod job;
mod jobs;
mod journal;
mod machine;
mod merged;
mod services;
mod transcript;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use store_builder::{Progress, log_tail};
use store_core::{Context, Result, files};

pub(crate) use self::boot_recording::BootMessage;
pub(crate) use self::echo::OutputEcho;
pub(crate) use self::machine::{MachineLog, SavedMachineLog};
pub(crate) use self::merged::{MERGED_LOG_FILE, MergedLog};

/// The directory of a result that holds raw coverage counters until the coverage report is made.
pub(crate) const COVERAGE_SAMPLES_DIRECTORY: &str = ".shares";

/// How much of the end of an output is kept in memory, to be quoted in error messages.
const TAIL_BYTES: usize = 16 << 10;
/// The size at which a log file is cut off.
const MAX_FILE_BYTES: usize = 64 << 20;
const CUT_OFF_NOTICE: &[u8] = b"\n[the rest is left out: a log holds 64 MiB]\n";

/// Shows the lines of one branch to the user, and owns the directory with the branch's log files.
#[derive(Clone)]
pub(crate) struct BranchLog {
    progress: Arc<dyn Progress>,
    /// The prefix of each line that is shown.
    label: Arc<Mutex<String>>,
    /// The files in this directory become a part of the test's result.
    pub directory: PathBuf,
    /// Whether all output of commands is shown, without a rate limit.
    pub verbose: bool,
    /// Whether the machines' consoles and journals are shown as they are written.
    pub shows_consoles: Arc<AtomicBool>,
}

impl BranchLog {
    pub(crate) fn new(
        progress: Arc<dyn Progress>,
        label: &str,
        directory: &Path,
        verbose: bool,
    ) -> Self {
        Self {
            progress,
            label: Arc::new(Mutex::new(label.to_owned())),
            directory: directory.to_owned(),
            verbose,
            shows_consoles: Arc::new(AtomicBool::new(verbose)),
        }
    }

    /// Shows the user a line, with the branch's label before it.
    pub(crate) fn show(&self, line: &str) {
        let label = self.label.lock().clone();
        self.progress.note(&format!("{label}> {line}"));
    }

    pub(crate) fn set_label(&self, label: String) {
        *self.label.lock() = label;
    }

    /// Opens a log file for appending. The file exists already if the branch was restored from a
    /// snapshot.
    pub(crate) fn open_file(&self, relative_path: impl AsRef<Path>) -> Result<LogFile> {
        Ok(LogFile { file: self.open_unbounded(relative_path.as_ref())?, tail: Vec::new() })
    }

    /// Like [`Self::open_file`], but returns the plain file, which has no size limit.
    pub(crate) fn open_unbounded(&self, relative_path: &Path) -> Result<File> {
        let path = self.directory.join(relative_path);
        files::create_directory(path.parent().unwrap_or(&self.directory))?;
        File::options().create(true).append(true).open(&path).path_context("create", &path)
    }

    /// Returns the paths of all log files, relative to the log directory.
    pub(crate) fn list_files(&self) -> Result<Vec<PathBuf>> {
        let mut pending_directories = vec![PathBuf::new()];
        let mut files = Vec::new();
        while let Some(relative_directory) = pending_directories.pop() {
            let directory = self.directory.join(&relative_directory);
            for entry in directory.read_dir().path_context("read", &directory)?.flatten() {
                let relative_path = relative_directory.join(entry.file_name());
                if entry.path().is_dir() {
                    pending_directories.push(relative_path);
                } else {
                    files.push(relative_path);
                }
            }
        }
        Ok(files)
    }

    /// Truncates all log files, except the coverage counters. The files that are open can still be appended to.
    pub(crate) fn clear(&self) -> Result<()> {
        for relative_path in self.list_files()? {
            if relative_path.starts_with(COVERAGE_SAMPLES_DIRECTORY) {
                continue;
            }
            let path = self.directory.join(relative_path);
            File::create(&path).path_context("write", &path)?;
        }
        Ok(())
    }
}

/// A log file that is cut off at 64 MiB.
pub(crate) struct LogFile {
    file: File,
    /// The last bytes that were appended.
    tail: Vec<u8>,
}

impl LogFile {
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        let size = self.file.metadata().map_or(0, |metadata| metadata.len() as usize);
        // If the disk is full, storing the test's result fails too, and reports that.
        let _ = match MAX_FILE_BYTES.checked_sub(size) {
            Some(room) if room >= bytes.len() => self.file.write_all(bytes),
            Some(room) => self.file.write_all(&[&bytes[..room], CUT_OFF_NOTICE].concat()),
            None => Ok(()),
        };
        append_to_tail(&mut self.tail, bytes);
    }
}

/// Appends `bytes` to `tail`, and drops all but its last 16 KiB.
pub(crate) fn append_to_tail(tail: &mut Vec<u8>, bytes: &[u8]) {
    tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
}

/// Returns "; SOURCE ends:" and the last lines of `output`, to be appended to an error message.
/// Returns an empty text if there is no output.
pub(crate) fn quote_tail(source: &str, output: &[u8]) -> String {
    let last_lines = log_tail(output);
    if last_lines.is_empty() { last_lines } else { format!("; {source} ends:{last_lines}") }
}

/// Returns the first line of a text, cut to 160 characters, with " …" after it if anything is left
/// out.
pub(crate) fn abbreviate(text: &str) -> String {
    let text = text.trim();
    let start: String = text.lines().next().unwrap_or("").chars().take(160).collect();
    if start.len() < text.len() { start + " …" } else { start }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::CapturedLog;

    #[test]
    fn an_open_file_starts_again_after_it_is_cleared() {
        let captured = CapturedLog::new();
        let mut file = captured.log.open_file("inner/a.log").unwrap();
        file.append(b"before");
        captured.log.clear().unwrap();
        file.append(b"after");
        assert_eq!(captured.read("inner/a.log"), "after");
        assert_eq!(captured.log.list_files().unwrap(), [Path::new("inner/a.log")]);
    }

    #[test]
    fn a_full_file_is_cut_off_once_but_its_tail_goes_on() {
        let captured = CapturedLog::new();
        let mut file = captured.log.open_file("a.log").unwrap();
        file.file.set_len(MAX_FILE_BYTES as u64 - 2).unwrap();
        file.append(b"abcd");
        file.append(b"efgh");
        assert_eq!(
            file.file.metadata().unwrap().len() as usize,
            MAX_FILE_BYTES + CUT_OFF_NOTICE.len()
        );
        assert_eq!(file.tail, b"abcdefgh");
    }

    #[test]
    fn a_tail_keeps_only_the_last_bytes() {
        let mut tail = vec![b'a'; TAIL_BYTES];
        append_to_tail(&mut tail, b"end");
        assert!(tail.len() == TAIL_BYTES && tail.ends_with(b"aend"));
    }

    #[test]
    fn an_abbreviation_marks_what_it_leaves_out() {
        assert_eq!(abbreviate("\n  one line \n"), "one line");
        assert_eq!(abbreviate("one\ntwo"), "one …");
        assert_eq!(abbreviate(&"é".repeat(161)), "é".repeat(160) + " …");
    }
}
