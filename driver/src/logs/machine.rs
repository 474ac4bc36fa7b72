//! Receives all that one machine sends without being asked: its console, its journal, the output of
//! its jobs, its services' log files, the reports of sanitizers, coverage counters and the hits of
//! *watches*, which are breakpoints that the test script has set.
//!
//! The texts are written to files in `machines/NAME/`. The last part of each is also kept in memory,
//! for the script's calls and for error messages. A *job* is a program from the machine's option
//! `jobs`, which is run either by systemd or by the *agent*, our program inside the machine. The
//! *transcript* is the console's output and the journal, merged into one text.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use store_agent::monitoring::WatchUpdate;
use store_agent::{AfterExit, JobProgress, JournalEntry};
use store_core::{Error, ErrorKind, Result};
use store_machine::Observer;

use super::boot_recording::{BootMessage, BootRecording};
use super::counters::CounterBuffer;
use super::job::JobLogState;
use super::jobs::MachineJobs;
use super::journal::RecentJournal;
use super::services::ServiceLogs;
use super::transcript::Transcript;
use super::{BranchLog, LogFile, MergedLog, abbreviate, quote_tail};
use crate::change_signal::ChangeSignal;
use crate::watches::{MachineWatches, WatchTable};

/// An error message names at most this many failed services, or killed processes, of one machine.
const MAX_FAILURES_NAMED: usize = 3;
/// An error message quotes at most this many lines of a sanitizer's report.
const MAX_SANITIZER_LINES: usize = 100;
const PANIC_PREFIX: &str = "Kernel panic - not syncing: ";
/// The kernel's message if the whole machine is out of memory. The message for a control group has
/// "out of memory" in lower case, and so does not match.
const OOM_KILL_PREFIX: &str = "Out of memory: Killed process ";

/// The logs of one machine, through all its boots.
pub(crate) struct MachineLog {
    /// The log of the *branch*, which is one copy of the test's machines with one Python process.
    branch_log: BranchLog,
    name: String,
    pub jobs: MachineJobs,
    console: Mutex<LogFile>,
    commands: Mutex<LogFile>,
    merged_log: Arc<MergedLog>,
    /// Is created with the first entry, so that a machine without systemd has no such file.
    journal_file: Mutex<Option<LogFile>>,
    service_logs: Mutex<ServiceLogs>,
    recent_journal: Mutex<RecentJournal>,
    transcript: Mutex<Transcript>,
    boot_recording: Mutex<BootRecording>,
    /// The first sanitizer report since the last call of `check_sanitizers`.
    sanitizer_finding: Mutex<Option<String>>,
    /// Is notified of each new line of the transcript, of each QMP event, and of the progress of jobs.
    changes: ChangeSignal,
    pub counters: Mutex<CounterBuffer>,
    pub watches: MachineWatches,
}

/// A job or a systemd unit that last ended with an error.
#[derive(Debug, PartialEq)]
pub(crate) struct FailedService {
    pub machine: String,
    /// The unit whose journal entries `paragraph` quotes. It is `None` for a job.
    pub quoted_unit: Option<String>,
    /// The text to append to an error message. It starts with a newline.
    pub paragraph: String,
}

/// The part of a [`MachineLog`] that is not in its files. A snapshot of the whole network holds it.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedMachineLog {
    console_tail: Vec<u8>,
    jobs: BTreeMap<String, JobLogState>,
    recent_journal: RecentJournal,
    transcript: Transcript,
    /// Whether the machine still has to send its final coverage counters.
    expects_dump: bool,
    watches: WatchTable,
}

impl MachineLog {
    /// Creates the log files of the machine `name`. `changes` is notified of each new line on its
    /// console or in its journal, of each QMP event, and of each change to its watches.
    pub(crate) fn new(
        branch_log: &BranchLog,
        name: &str,
        job_names: &[String],
        merged_log: &Arc<MergedLog>,
        changes: &ChangeSignal,
    ) -> Result<Self> {
        let open = |stem: &str| branch_log.open_file(format!("machines/{name}/{stem}.log"));
        Ok(Self {
            branch_log: branch_log.clone(),
            name: name.to_owned(),
            jobs: MachineJobs::new(branch_log, name, job_names, merged_log)?,
            console: Mutex::new(open("console")?),
            commands: Mutex::new(open("commands")?),
            merged_log: merged_log.clone(),
            journal_file: Mutex::default(),
            service_logs: Mutex::default(),
            recent_journal: Mutex::default(),
            transcript: Mutex::default(),
            boot_recording: Mutex::default(),
            sanitizer_finding: Mutex::default(),
            changes: changes.clone(),
            counters: Mutex::default(),
            watches: MachineWatches::new(merged_log.clock.clone(), changes.clone()),
        })
    }

    /// Starts recording a boot. The output of earlier boots is no longer quoted in error messages.
    pub(crate) fn begin_boot(&self) {
        self.boot_recording.lock().start();
        self.console.lock().tail.clear();
        self.recent_journal.lock().failed_units.clear();
        self.jobs.begin_boot();
        self.transcript.lock().clear();
    }

    pub(crate) fn end_boot(&self) {
        self.boot_recording.lock().stop();
    }

    /// Returns the output of the current boot so far, or `None` if there was too much of it.
    pub(crate) fn boot_messages(&self) -> Option<Vec<BootMessage>> {
        self.boot_recording.lock().messages()
    }

    /// Logs the output that was recorded with a snapshot of a booting machine, as if the machine
    /// had just printed it.
    pub(crate) fn replay_boot(&self, messages: &[BootMessage]) {
        for message in messages {
            match message {
                BootMessage::Console(bytes) => self.console(bytes),
                BootMessage::Journal(entry) => self.journal(entry),
                BootMessage::ServiceLog(file, bytes) => self.service_log(file, bytes),
            }
        }
    }

    /// Appends to `commands.log`, which has the script's commands and their output.
    pub(crate) fn log_command(&self, bytes: &[u8]) {
        self.commands.lock().append(bytes);
    }

    /// Returns what the console and the journal of this boot have printed from `position` on, and
    /// the position after that text.
    pub(crate) fn read_transcript(&self, position: usize) -> (Vec<u8>, usize) {
        let transcript = self.transcript.lock();
        (transcript.text_from(position).to_vec(), transcript.end())
    }

    /// Fails if a sanitizer has reported a bug since the last call.
    pub(crate) fn check_sanitizers(&self) -> Result<()> {
        match self.sanitizer_finding.lock().take() {
            Some(finding) => Err(Error::failure(finding).with_kind(ErrorKind::SanitizerFinding)),
            None => Ok(()),
        }
    }

    /// Returns the reason that the kernel gave for a panic, if the console ends with one.
    pub(crate) fn panic_reason(&self) -> Option<String> {
        let console = self.console_tail();
        let reason = console.rsplit_once(PANIC_PREFIX)?.1.lines().next()?;
        Some(reason.trim_end().trim_end_matches(" ]---").to_owned())
    }

    /// Whether the kernel has panicked and now hangs, because it was told not to restart.
    pub(crate) fn has_hung_in_panic(&self) -> bool {
        let tail = &self.console.lock().tail;
        tail.ends_with(b" ]---\r\n")
            && String::from_utf8_lossy(tail).contains(&format!("] ---[ end {PANIC_PREFIX}"))
    }

    /// Quotes the end of the console, up to any panic, in a form that is appended to an error
    /// message.
    pub(crate) fn quote_console(&self) -> String {
        let console = self.console_tail();
        let lines = console.lines().take_while(|line| !line.contains(PANIC_PREFIX));
        // Every virtual machine prints this harmless message, because its PCI bus is found a little
        // later.
        let lines = lines.filter(|line| !line.contains("PCI: Fatal: No config space access"));
        quote_tail("its console", lines.collect::<Vec<_>>().join("\n").as_bytes())
    }

    /// Returns a paragraph with the end of the journal, or an empty text if there is no journal. If
    /// `subject` names any units, only their entries are quoted. The text is also empty if it
    /// would end with an entry of one of `quoted_units`, which the caller quotes elsewhere.
    pub(crate) fn quote_journal(&self, subject: &str, quoted_units: &[&str]) -> String {
        let lines = self.recent_journal.lock().quote_related(subject, quoted_units);
        if lines.is_empty() {
            lines
        } else {
            format!("\nthe journal of {} ends:{lines}", self.name)
        }
    }

    /// Describes the first few jobs and units that last ended with an error.
    pub(crate) fn describe_failed_services(&self) -> Vec<FailedService> {
        let machine = &self.name;
        let mut services: Vec<FailedService> = Vec::new();
        for problem in self.jobs.describe_problems() {
            services.push(FailedService {
                machine: machine.clone(),
                quoted_unit: None,
                paragraph: format!("\non {machine}, {problem}"),
            });
        }
        let journal = self.recent_journal.lock();
        for (unit, status) in &journal.failed_units {
            let lines = journal.quote(|other| other == unit);
            services.push(FailedService {
                machine: machine.clone(),
                quoted_unit: Some(unit.clone()),
                paragraph: format!("\non {machine}, {unit} ended with status {status}:{lines}"),
            });
        }
        services.truncate(MAX_FAILURES_NAMED);
        services
    }

    /// Returns the last few processes that the OOM killer has ended in this boot, such as "120
    /// (perl)".
    pub(crate) fn oom_victims(&self) -> Vec<String> {
        let transcript = self.transcript.lock();
        let mut victims = Vec::new();
        for line in String::from_utf8_lossy(transcript.text_from(0)).lines().rev() {
            let Some((_, rest)) = line.split_once(OOM_KILL_PREFIX) else { continue };
            let Some((victim, _)) = rest.split_once(" total-vm:") else { continue };
            let victim = abbreviate(victim);
            // The console and the journal both have the message.
            if victims.len() < MAX_FAILURES_NAMED && !victims.contains(&victim) {
                victims.insert(0, victim);
            }
        }
        victims
    }

    /// Returns the state that a snapshot of the whole network needs besides the log files.
    pub(crate) fn save(&self) -> SavedMachineLog {
        // Each lock is taken in a statement of its own, so that no two are held at once.
        let jobs = self.jobs.save();
        let console_tail = self.console.lock().tail.clone();
        let transcript = self.transcript.lock().clone();
        let recent_journal = self.recent_journal.lock().clone();
        let expects_dump = self.counters.lock().expects_dump;
        let watches = self.watches.table().clone();
        SavedMachineLog { console_tail, jobs, recent_journal, transcript, expects_dump, watches }
    }

    /// Takes over the state from a snapshot of the whole network. The machine must not have been
    /// started.
    pub(crate) fn restore(&self, saved: SavedMachineLog) {
        *self.watches.table() = saved.watches;
        self.counters.lock().expects_dump = saved.expects_dump;
        self.jobs.restore(saved.jobs);
        self.console.lock().tail = saved.console_tail;
        *self.transcript.lock() = saved.transcript;
        *self.recent_journal.lock() = saved.recent_journal;
    }

    fn console_tail(&self) -> String {
        String::from_utf8_lossy(&self.console.lock().tail).into_owned()
    }

    fn append_to_transcript(&self, bytes: &[u8]) {
        self.transcript.lock().append(bytes, |lines| {
            if self.branch_log.shows_consoles.load(Ordering::Relaxed) {
                for line in String::from_utf8_lossy(lines).lines() {
                    self.branch_log.show(&format!("{} # {line}", self.name));
                }
            }
        });
        // A console delivers one byte at a time, so waiters are woken only for whole lines. They
        // see an unfinished line, such as a prompt, when they next wake up to check the machines,
        // within 50 ms.
        if bytes.contains(&b'\n') {
            self.changes.notify();
        }
    }
}

impl Observer for MachineLog {
    fn console(&self, bytes: &[u8]) {
        self.boot_recording.lock().add(bytes.len(), || BootMessage::Console(bytes.into()));
        self.console.lock().append(bytes);
        self.append_to_transcript(bytes);
    }

    fn journal(&self, entry: &JournalEntry) {
        let JournalEntry { time, source, unit, by_systemd, text, ended } = entry;
        let size = size_of::<JournalEntry>() + source.len() + unit.len() + text.len();
        self.boot_recording.lock().add(size, || BootMessage::Journal(entry.clone()));

        // Under systemd, each job is a service, and its output and its exit arrive through the
        // journal.
        let job = unit.strip_suffix(".service").filter(|job| self.jobs.contains(job));
        if let Some(job) = job {
            if let Some(status) = ended {
                // The journal does not say whether systemd restarts the job.
                self.job_ended(job, *status, AfterExit::StaysDown);
            } else if !by_systemd {
                self.job_output(job, format!("{text}\n").as_bytes());
            }
        }
        if job.is_none() || *by_systemd {
            self.merged_log.add(&self.name, &format!("{source}: {text}"));
        }
        let line = format!("[{:12.6}] {source}: {text}\n", time.as_secs_f64());
        self.append_to_transcript(line.as_bytes());

        let mut file = self.journal_file.lock();
        if file.is_none() {
            *file = self.branch_log.open_file(format!("machines/{}/journal.log", self.name)).ok();
        }
        if let Some(file) = &mut *file {
            file.append(line.as_bytes());
        }
        let mut recent_journal = self.recent_journal.lock();
        if let Some(status) = ended
            && job.is_none()
        {
            recent_journal.record_exit(unit, *status);
        }
        recent_journal.add(unit, &line);
    }

    fn job_output(&self, name: &str, bytes: &[u8]) {
        self.jobs.add_output(name, bytes);
    }

    fn job_ended(&self, name: &str, status: i32, after_exit: AfterExit) {
        self.jobs.add_exit(name, status, after_exit);
    }

    fn job_progress(&self, name: &str, progress: JobProgress) {
        self.jobs.set_progress(name, progress);
        self.changes.notify();
    }

    fn service_log(&self, file: &str, bytes: &[u8]) {
        let message = || BootMessage::ServiceLog(file.into(), bytes.into());
        self.boot_recording.lock().add(file.len() + bytes.len(), message);
        self.service_logs.lock().append(
            &self.branch_log,
            &self.merged_log,
            &self.name,
            file,
            bytes,
        );
    }

    fn coverage_chunk(&self, piece: &[u8]) {
        self.counters.lock().receive(piece);
    }

    /// `text` is the name of a sanitizer's report file on one line, followed by that file's
    /// contents.
    fn finding(&self, text: &str) {
        let (file_name, report) = text.split_once('\n').unwrap_or(("", text));
        if let Ok(mut file) =
            self.branch_log.open_file(format!("machines/{}/sanitizers.log", self.name))
        {
            file.append(format!("{file_name}:\n{report}\n").as_bytes());
        }
        let finding = format!("{}: {}", self.name, summarise_sanitizer_report(file_name, report));
        self.sanitizer_finding.lock().get_or_insert(finding);
    }

    fn watch_update(&self, update: WatchUpdate) {
        self.watches.receive(update);
    }

    fn qmp_event_queued(&self) {
        self.changes.notify();
    }
}

/// Shortens a sanitizer's report for an error message. The report's file is named
/// SANITIZER.PROGRAM.PID.
fn summarise_sanitizer_report(file_name: &str, report: &str) -> String {
    let program = file_name
        .split_once('.')
        .and_then(|(_, rest)| rest.rsplit_once('.'))
        .map_or(file_name, |(program, _)| program);
    let lines: String = report
        .lines()
        .take_while(|line| !line.starts_with("Shadow bytes around"))
        .filter(|line| !line.trim_matches('=').is_empty())
        .take(MAX_SANITIZER_LINES)
        .flat_map(|line| ["\n  ", line])
        .collect();
    format!("a sanitizer has found a fault in {program}:{lines}")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::test_support::CapturedLog;

    /// Creates the log of a machine "m" that has one job, "web".
    fn machine_log(captured: &CapturedLog) -> MachineLog {
        let merged_log = captured.merged_log();
        MachineLog::new(&captured.log, "m", &["web".into()], &merged_log, &ChangeSignal::default())
            .unwrap()
    }

    fn entry(unit: &str, text: &str, ended: Option<i32>) -> JournalEntry {
        JournalEntry {
            time: Duration::ZERO,
            source: "source".into(),
            unit: unit.into(),
            by_systemd: ended.is_some(),
            text: text.into(),
            ended,
        }
    }

    #[test]
    fn the_journal_feeds_the_log_of_a_job_and_tells_of_failures_until_a_reboot() {
        let captured = CapturedLog::new();
        let log = machine_log(&captured);
        log.journal(&entry("web.service", "no config", None));
        log.journal(&entry("web.service", "exited", Some(2)));
        log.journal(&entry("other.service", "exited", Some(3)));
        log.journal(&entry("fixed.service", "exited", Some(4)));
        log.journal(&entry("fixed.service", "exited", Some(0)));
        assert_eq!(
            captured.read("machines/m/jobs/web.log"),
            "00:00:00.000 no config\n00:00:00.000 [ended with status 2]\n"
        );
        let merged = captured.read("merged.log");
        assert!(merged.starts_with("00:00:00.000 m/web            | no config\n"), "{merged}");
        assert_eq!(merged.matches("no config").count(), 1);

        let failures = log.describe_failed_services();
        assert_eq!(failures.len(), 2);
        assert_eq!(
            failures[0].paragraph,
            "\non m, the job web ended with status 2; its output ends:\n  | no config"
        );
        assert!(failures[1].paragraph.starts_with("\non m, other.service ended with status 3:"));
        log.begin_boot();
        assert!(log.describe_failed_services().is_empty());
    }

    #[test]
    fn a_panic_is_read_from_the_console() {
        let captured = CapturedLog::new();
        let log = machine_log(&captured);
        log.console(b"last words\r\n[1.0] Kernel panic - not syncing: no init\r\n");
        assert!(!log.has_hung_in_panic());
        assert_eq!(log.quote_console(), "; its console ends:\n  | last words");
        log.console(b"[1.1] ---[ end Kernel panic - not syncing: no init ]---\r\n");
        assert!(log.has_hung_in_panic());
        assert_eq!(log.panic_reason().unwrap(), "no init");
    }

    #[test]
    fn a_victim_of_the_oom_killer_is_named_once() {
        let captured = CapturedLog::new();
        let log = machine_log(&captured);
        let message = "Out of memory: Killed process 120 (perl) total-vm:1kB";
        log.console(format!("{message}\n").as_bytes());
        log.journal(&entry("", message, None));
        assert_eq!(log.oom_victims(), ["120 (perl)"]);
    }

    #[test]
    fn a_sanitizer_report_fails_the_test_once() {
        let captured = CapturedLog::new();
        let log = machine_log(&captured);
        log.finding("asan.my.server.12\n=====\noverflow\nShadow bytes around it\n00 00\n");
        let error = log.check_sanitizers().unwrap_err();
        assert_eq!(error.kind, ErrorKind::SanitizerFinding);
        assert_eq!(error.message, "m: a sanitizer has found a fault in my.server:\n  overflow");
        assert!(log.check_sanitizers().is_ok());
    }

    #[test]
    fn a_restored_log_has_the_same_transcript_and_failures() {
        let captured = CapturedLog::new();
        let original = machine_log(&captured);
        original.begin_boot();
        original.console(b"booting\n");
        original.journal(&entry("web.service", "exited", Some(1)));

        let from_boot_snapshot = machine_log(&captured);
        from_boot_snapshot.replay_boot(&original.boot_messages().unwrap());
        let from_step_snapshot = machine_log(&captured);
        let saved = postcard::to_stdvec(&original.save()).unwrap();
        from_step_snapshot.restore(postcard::from_bytes(&saved).unwrap());
        for restored in [from_boot_snapshot, from_step_snapshot] {
            assert_eq!(restored.read_transcript(0), original.read_transcript(0));
            assert_eq!(restored.describe_failed_services(), original.describe_failed_services());
        }
    }
}
