//! What a test says while it runs: to the person who watches, and to the files of its result.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use store_builder::{Progress, tail};
use store_core::{Context, Result, files};
use store_machine::Observer;

/// How much of the end of a log is at hand for a message.
const KEPT: usize = 16 << 10;
/// The most that one log file takes of the host's disk.
const FILE_LIMIT: usize = 64 << 20;
/// A job that is restarted again and again is shown this often; its log has the rest.
const DEATHS_SHOWN: u32 = 3;

#[derive(Clone)]
pub(crate) struct Log {
    progress: Arc<dyn Progress>,
    test: String,
    folder: PathBuf,
}

/// The files in `machines/NAME/`.
pub(crate) struct MachineLog {
    log: Log,
    name: String,
    /// The names of its jobs. The guest's word on others is not taken.
    jobs: HashMap<String, Mutex<JobLog>>,
    console: Mutex<LogFile>,
    commands: Mutex<LogFile>,
}

struct JobLog {
    file: LogFile,
    deaths: u32,
}

pub(crate) struct LogFile {
    file: File,
    size: usize,
    end: Vec<u8>,
}

impl Log {
    pub(crate) fn new(progress: Arc<dyn Progress>, test: &str, folder: &Path) -> Self {
        Self { progress, test: test.to_owned(), folder: folder.to_owned() }
    }

    pub(crate) fn show(&self, line: &str) {
        self.progress.note(&format!("{}> {line}", self.test));
    }

    pub(crate) fn file(&self, name: impl AsRef<Path>) -> Result<LogFile> {
        let path = self.folder.join(name);
        files::create_folder(path.parent().unwrap_or(&self.folder))?;
        Ok(LogFile { file: File::create(&path).at("create", &path)?, size: 0, end: Vec::new() })
    }

    pub(crate) fn machine(&self, name: &str, jobs: &[store_agent::Job]) -> Result<MachineLog> {
        let file = |file: &str| self.file(format!("machines/{name}/{file}.log"));
        let jobs = jobs.iter().map(|job| {
            let file = file(&format!("jobs/{}", job.name.replace('/', "_")))?;
            Ok((job.name.clone(), Mutex::new(JobLog { file, deaths: 0 })))
        });
        Ok(MachineLog {
            log: self.clone(),
            name: name.to_owned(),
            jobs: jobs.collect::<Result<_>>()?,
            console: file("console")?.into(),
            commands: file("commands")?.into(),
        })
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

impl MachineLog {
    pub(crate) fn command(&self, bytes: &[u8]) {
        held(&self.commands).append(bytes);
    }

    /// The kernel's reason for a panic, if it gave one.
    pub(crate) fn panic(&self) -> Option<String> {
        let console = String::from_utf8_lossy(&held(&self.console).end).into_owned();
        let (_, reason) = console.rsplit_once("Kernel panic - not syncing: ")?;
        Some(reason.lines().next()?.trim().to_owned())
    }

    /// The end of a sentence that quotes the console, up to any panic.
    pub(crate) fn console_tail(&self) -> String {
        let console = String::from_utf8_lossy(&held(&self.console).end).into_owned();
        let lines = console.lines().take_while(|line| !line.contains("Kernel panic - "));
        // Every guest says this, since its PCI bus is found a little later.
        let lines = lines.filter(|line| !line.contains("PCI: Fatal: No config space access"));
        quote("its console", lines.collect::<Vec<_>>().join("\n").as_bytes())
    }
}

impl Observer for MachineLog {
    fn console(&self, bytes: &[u8]) {
        held(&self.console).append(bytes);
    }

    fn job_output(&self, job: &str, bytes: &[u8]) {
        self.jobs.get(job).inspect(|job| held(job).file.append(bytes));
    }

    fn job_ended(&self, name: &str, status: i32) {
        let Some(mut job) = self.jobs.get(name).map(held) else { return };
        job.deaths += 1;
        if job.deaths <= DEATHS_SHOWN {
            let output =
                if status == 0 { String::new() } else { quote("its output", &job.file.end) };
            self.log
                .show(&format!("{}: the job {name} ended with status {status}{output}", self.name));
        }
        job.file.append(format!("[ended with status {status}]\n").as_bytes());
        job.file.end.clear();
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
    end.extend_from_slice(bytes);
    end.drain(..end.len().saturating_sub(KEPT));
}

pub(crate) fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
