//! What a test says while it runs: to the person who watches, and to the files of its result.

mod harvests;
mod machine;
mod memory;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use store_builder::{Progress, tail};
use store_core::{Context, Result, files};

pub(crate) use self::harvests::FOUND;
pub(crate) use self::machine::MachineLog;
pub(crate) use self::memory::{Heard, Memory};
use crate::held;

/// How much of the end of a log is at hand for a message.
const KEPT: usize = 16 << 10;
/// The most that one log file takes of the host's disk.
const FILE_LIMIT: usize = 64 << 20;
const CUT_OFF: &[u8] = b"\n[the rest is left out: a log holds 64 MiB]\n";

#[derive(Clone)]
pub(crate) struct Log {
    progress: Arc<dyn Progress>,
    /// What each line starts with.
    label: Arc<Mutex<String>>,
    /// It becomes a result.
    pub folder: PathBuf,
    pub verbose: bool,
    /// Whether consoles and journals are shown as they are written.
    pub shows_consoles: Arc<AtomicBool>,
}

pub(crate) struct LogFile {
    file: File,
    end: Vec<u8>,
}

impl Log {
    pub(crate) fn new(
        progress: Arc<dyn Progress>,
        label: &str,
        folder: &Path,
        verbose: bool,
    ) -> Self {
        let shows_consoles = Arc::new(verbose.into());
        let label = Arc::new(Mutex::new(label.to_owned()));
        Self { progress, label, folder: folder.to_owned(), verbose, shows_consoles }
    }

    pub(crate) fn show(&self, line: &str) {
        let label = held(&self.label).clone();
        self.progress.note(&format!("{label}> {line}"));
    }

    pub(crate) fn set_label(&self, label: String) {
        *held(&self.label) = label;
    }

    /// The paths of its files, from its folder.
    pub(crate) fn files(&self) -> Result<Vec<PathBuf>> {
        let (mut folders, mut found) = (vec![PathBuf::new()], Vec::new());
        while let Some(folder) = folders.pop() {
            let real = self.folder.join(&folder);
            for entry in real.read_dir().path_context("read", &real)?.flatten() {
                let list = if entry.path().is_dir() { &mut folders } else { &mut found };
                list.push(folder.join(entry.file_name()));
            }
        }
        Ok(found)
    }

    /// Empties its files, which stay open.
    pub(crate) fn clear(&self) -> Result<()> {
        let mut files = self.files()?.into_iter().map(|file| self.folder.join(file));
        files.try_for_each(|path| File::create(&path).map(drop).path_context("write", &path))
    }

    pub(crate) fn file(&self, name: impl AsRef<Path>) -> Result<LogFile> {
        let path = self.folder.join(name);
        files::create_folder(path.parent().unwrap_or(&self.folder))?;
        // A fork goes on with a copy of its parent's.
        let file =
            File::options().create(true).append(true).open(&path).path_context("create", &path)?;
        Ok(LogFile { file, end: Vec::new() })
    }
}

impl LogFile {
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        let size = self.file.metadata().map_or(0, |it| it.len() as usize);
        // A full disk shows when the result is stored.
        let _ = match FILE_LIMIT.checked_sub(size) {
            Some(room) if room >= bytes.len() => self.file.write_all(bytes),
            Some(room) => self.file.write_all(&[&bytes[..room], CUT_OFF].concat()),
            None => Ok(()),
        };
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
