//! The files in `machines/NAME/`, and what is kept of them for the script and for messages.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use store_agent::Entry;
use store_agent::monitoring::Bulletin;
use store_builder::tail;
use store_core::Result;
use store_machine::Observer;
use store_vmimage::Manifest;

use super::harvests::Harvests;
use super::memory::{Heard, Recording};
use super::{Log, LogFile, brief, quote};
use crate::held;
use crate::network::Clock;
use crate::watches::Watches;

/// A job that is restarted again and again is shown this often; its log has the rest.
const DEATHS_SHOWN: u32 = 3;
const ENTRIES_KEPT: usize = 4096;
const ENTRIES_SHOWN: usize = 12;
/// Of what has died on one machine, a failure tells of so many.
const DEAD_SHOWN: usize = 3;
const TRANSCRIPT_LIMIT: usize = 16 << 20;
const PANIC: &str = "Kernel panic - not syncing: ";
/// The kernel's message if the whole machine is out of memory. That of a control group differs in case.
const OOM_KILL: &str = "Out of memory: Killed process ";

pub(crate) struct MachineLog {
    pub(super) log: Log,
    pub(super) name: String,
    /// The names of its jobs. The guest's word on others is not taken.
    pub(super) jobs: HashMap<String, Mutex<JobLog>>,
    pub(super) console: Mutex<LogFile>,
    commands: Mutex<LogFile>,
    pub(super) journal: Mutex<Journal>,
    pub(super) transcript: Mutex<Transcript>,
    pub(super) recording: Mutex<Recording>,
    pub(super) harvests: Mutex<Harvests>,
    pub watches: Watches,
}

pub(super) struct JobLog {
    pub(super) file: LogFile,
    pub(super) deaths: u32,
    /// If it has last ended badly, the end of a sentence that says how.
    pub(super) last_death: Option<String>,
}

#[derive(Default)]
pub(super) struct Journal {
    /// From its first entry on.
    file: Option<LogFile>,
    /// Each line with its unit.
    pub(super) recent: VecDeque<(String, String)>,
    /// The units whose main process has last ended badly, with its status.
    pub(super) dead: BTreeMap<String, i32>,
}

/// The console and the journal as one text, which is what a NixOS machine shows on its console.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Transcript {
    text: Vec<u8>,
    /// How much has been dropped from its start.
    start: usize,
    /// Up to where it has been shown, counted like `start`.
    shown: usize,
}

impl MachineLog {
    pub(crate) fn new(log: &Log, manifest: &Manifest, clock: Arc<Clock>) -> Result<Self> {
        let name = manifest.name.clone();
        let file = |file: &str| log.file(format!("machines/{name}/{file}.log"));
        let jobs = manifest.jobs.iter().map(|job| {
            let file = file(&format!("jobs/{}", job.replace('/', "_")))?;
            Ok((job.clone(), Mutex::new(JobLog { file, deaths: 0, last_death: None })))
        });
        let jobs = jobs.collect::<Result<_>>()?;
        let (console, commands) = (file("console")?.into(), file("commands")?.into());
        let ((journal, transcript, recording, harvests), log) = (Default::default(), log.clone());
        let watches = Watches::new(clock);
        Ok(Self {
            log,
            name,
            jobs,
            console,
            commands,
            journal,
            transcript,
            recording,
            harvests,
            watches,
        })
    }

    /// What an earlier boot has said no longer explains anything.
    pub(crate) fn begin_boot(&self) {
        held(&self.recording).start();
        held(&self.console).end.clear();
        held(&self.journal).dead.clear();
        self.jobs.keys().for_each(|job| self.forget_death(job));
        let transcript = &mut *held(&self.transcript);
        transcript.start += std::mem::take(&mut transcript.text).len();
    }

    /// It was asked for, and so explains no failure.
    pub(crate) fn forget_death(&self, job: &str) {
        self.jobs.get(job).inspect(|job| held(job).last_death = None);
    }

    pub(crate) fn command(&self, bytes: &[u8]) {
        held(&self.commands).append(bytes);
    }

    /// What this boot's console and journal have said from a position on, and the position after it.
    pub(crate) fn transcript(&self, from: usize) -> (Vec<u8>, usize) {
        let Transcript { text, start, .. } = &*held(&self.transcript);
        (text.get(from.saturating_sub(*start)..).unwrap_or_default().into(), start + text.len())
    }

    /// The kernel's reason for a panic, if it gave one.
    pub(crate) fn panic(&self) -> Option<String> {
        let console = self.console_end();
        let reason = console.rsplit_once(PANIC)?.1.lines().next()?;
        Some(reason.trim_end().trim_end_matches(" ]---").to_owned())
    }

    /// Whether the kernel has panicked, and was told not to restart.
    pub(crate) fn has_hung_in_panic(&self) -> bool {
        let end = &held(&self.console).end;
        end.ends_with(b" ]---\r\n")
            && String::from_utf8_lossy(end).contains(&format!("] ---[ end {PANIC}"))
    }

    /// The end of a sentence that quotes the console, up to any panic.
    pub(crate) fn console_tail(&self) -> String {
        let console = self.console_end();
        let lines = console.lines().take_while(|line| !line.contains(PANIC));
        // Every guest says this, since its PCI bus is found a little later.
        let lines = lines.filter(|line| !line.contains("PCI: Fatal: No config space access"));
        quote("its console", lines.collect::<Vec<_>>().join("\n").as_bytes())
    }

    /// A paragraph with the last that the units named in `subject` have said, or else that any has.
    pub(crate) fn journal_tail(&self, subject: &str) -> String {
        let is_part = |c: char| c.is_alphanumeric() || "-_@".contains(c);
        let words: Vec<_> = subject.split(|c| !is_part(c)).filter(|it| !it.is_empty()).collect();
        let is_named = |unit: &str| unit.rsplit_once('.').is_some_and(|it| words.contains(&it.0));
        let journal = held(&self.journal);
        let lines = Some(journal.tail(is_named)).filter(|lines| !lines.is_empty());
        match lines.unwrap_or_else(|| journal.tail(|_| true)) {
            lines if lines.is_empty() => lines,
            lines => format!("\nthe journal of {} ends:{lines}", self.name),
        }
    }

    /// A paragraph for each job and unit that has died.
    pub(crate) fn deaths(&self) -> Vec<String> {
        let jobs = self.jobs.iter().filter_map(|(job, log)| {
            Some(format!("\non {}, the job {job} {}", self.name, held(log).last_death.as_ref()?))
        });
        let mut all: Vec<_> = jobs.collect();
        all.sort();
        let journal = held(&self.journal);
        all.extend(journal.dead.iter().map(|(unit, status)| {
            let lines = journal.tail(|it| it == unit);
            format!("\non {}, {unit} ended with status {status}:{lines}", self.name)
        }));
        all.truncate(DEAD_SHOWN);
        all
    }

    /// The last few processes that the OOM killer has ended during this boot, such as "120 (perl)".
    pub(crate) fn oom_victims(&self) -> Vec<String> {
        let transcript = held(&self.transcript);
        let mut victims = Vec::new();
        for line in String::from_utf8_lossy(&transcript.text).lines().rev() {
            let victim =
                line.split_once(OOM_KILL).and_then(|(_, rest)| rest.split_once(" total-vm:"));
            let Some((victim, _)) = victim else { continue };
            // The console and the journal both have the message.
            let victim = brief(victim);
            if victims.len() < DEAD_SHOWN && !victims.contains(&victim) {
                victims.insert(0, victim);
            }
        }
        victims
    }

    fn console_end(&self) -> String {
        String::from_utf8_lossy(&held(&self.console).end).into_owned()
    }

    fn transcribe(&self, bytes: &[u8]) {
        let Transcript { text, start, shown } = &mut *held(&self.transcript);
        text.extend(bytes.iter().filter(|byte| **byte != b'\r'));
        if bytes.contains(&b'\n') {
            let new = &text[shown.saturating_sub(*start)..];
            let lines = &new[..new.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1)];
            if self.log.shows_consoles.load(Ordering::Relaxed) {
                let show = |line| self.log.show(&format!("{} # {line}", self.name));
                String::from_utf8_lossy(lines).lines().for_each(show);
            }
            *shown = (*shown).max(*start) + lines.len();
        }
        if text.len() > TRANSCRIPT_LIMIT {
            *start += text.drain(..TRANSCRIPT_LIMIT / 2).len();
        }
    }
}

impl Journal {
    fn tail(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        let lines = self.recent.iter().rev().filter(|(unit, _)| is_wanted(unit));
        let lines: Vec<_> = lines.take(ENTRIES_SHOWN).map(|(_, line)| line.as_str()).collect();
        tail(lines.into_iter().rev().collect::<String>().as_bytes())
    }
}

impl Observer for MachineLog {
    fn harvest(&self, piece: &[u8]) {
        self.add_harvest(piece);
    }

    fn finding(&self, text: &str) {
        self.add_finding(text);
    }

    fn bulletin(&self, bulletin: Bulletin) {
        self.watches.hear(bulletin);
    }

    fn console(&self, bytes: &[u8]) {
        held(&self.recording).add(bytes.len(), || Heard::Console(bytes.into()));
        held(&self.console).append(bytes);
        self.transcribe(bytes);
    }

    fn journal(&self, entry: &Entry) {
        let Entry { time, source, unit, by_systemd, text, ended } = entry;
        held(&self.recording)
            .add(size_of::<Entry>() + source.len() + unit.len() + text.len(), || {
                Heard::Journal(entry.clone())
            });
        let line = format!("[{:12.6}] {source}: {text}\n", time.as_secs_f64());
        let job = unit.strip_suffix(".service").filter(|job| self.jobs.contains_key(*job));
        match (job, ended) {
            (Some(job), Some(status)) => self.job_ended(job, *status),
            (Some(job), None) if !by_systemd => {
                self.job_output(job, format!("{text}\n").as_bytes())
            }
            _ => {}
        }
        self.transcribe(line.as_bytes());

        let journal = &mut *held(&self.journal);
        if journal.file.is_none() {
            journal.file = self.log.file(format!("machines/{}/journal.log", self.name)).ok();
        }
        journal.file.iter_mut().for_each(|file| file.append(line.as_bytes()));
        let [unit, line] = [unit, &line].map(|it| it.chars().take(1000).collect::<String>());
        match ended {
            Some(0) => drop(journal.dead.remove(&unit)),
            Some(status) if job.is_none() && journal.dead.len() < ENTRIES_KEPT => {
                journal.dead.insert(unit.clone(), *status);
            }
            _ => {}
        }
        if journal.recent.len() == ENTRIES_KEPT {
            journal.recent.pop_front();
        }
        journal.recent.push_back((unit, line.trim_end().to_owned() + "\n"));
    }

    fn job_output(&self, job: &str, bytes: &[u8]) {
        self.jobs.get(job).inspect(|job| held(job).file.append(bytes));
    }

    fn job_ended(&self, name: &str, status: i32) {
        let Some(mut job) = self.jobs.get(name).map(held) else { return };
        let output = if status == 0 { String::new() } else { quote("its output", &job.file.end) };
        let death = format!("ended with status {status}{output}");
        job.deaths = job.deaths.saturating_add(1);
        if job.deaths <= DEATHS_SHOWN {
            self.log.show(&format!("{}: the job {name} {death}", self.name));
        }
        job.last_death = (status != 0).then_some(death);
        job.file.append(format!("[ended with status {status}]\n").as_bytes());
        job.file.end.clear();
    }
}
