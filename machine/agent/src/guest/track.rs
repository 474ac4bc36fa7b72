//! Tracks what changes in a machine, and rolls changes to files back. `store converge` uses this to
//! check each run of a configuration script.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.
//!
//! A *scan* captures the machine's state: a tree of its files, and a set of *facts* about
//! everything else, such as units, processes and routes. Comparing two scans gives the changes. A
//! *checkpoint* is a scan that is kept for a later rollback.

mod difference;
mod dump;
mod fact;
mod facts;
mod firewall;
mod kernel;
mod network;
mod restore;
mod scan;
mod tree;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use store_agent::MAX_CHUNK_SIZE;
use store_agent::tracking::{
    Change, ChangeSet, IgnoreRule, SCRATCH_DIR, Subject, TrackingRequest, glob_matches,
};

use self::facts::Facts;
use self::scan::Scanner;
use self::tree::FileNode;
use crate::dbus::with_systemd;
use crate::{Agent, OperationContext, Result, system};

const MAX_REPORTED_CHANGES: usize = 200;
/// How long a scan waits for the machine to become idle if a fact has changed, for example because
/// a process has started.
const IDLE_TIMEOUT_AFTER_CHANGE: Duration = Duration::from_secs(3);
/// How long a scan waits for the machine to become idle if no fact has changed.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// The kernel offers no event for an idle machine, so that state is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(3);

/// The agent's change tracker. It is inactive until the host begins tracking.
#[derive(Default)]
pub(crate) struct Tracker(Mutex<Option<TrackerState>>);

struct TrackerState {
    ignored: IgnoreRules,
    scanner: Scanner,
    /// The most recent scan.
    last: Scan,
    checkpoints: Vec<Scan>,
}

/// The state of the machine at one moment.
#[derive(Clone)]
struct Scan {
    files: Arc<FileNode>,
    facts: Facts,
}

/// The rules for changes that are not reported.
struct IgnoreRules(Vec<IgnoreRule>);

impl Tracker {
    /// Serves the request `id`, and returns its status.
    pub(crate) fn serve(&self, agent: &Agent, id: u32, request: TrackingRequest) -> Result<i32> {
        let state = &mut *self.0.lock().unwrap();
        match (request, state.as_mut()) {
            (TrackingRequest::WriteScratchFile(name, bytes), _) => {
                let write = |()| fs::write(Path::new(SCRATCH_DIR).join(&name), bytes);
                fs::create_dir_all(SCRATCH_DIR)
                    .and_then(write)
                    .context(format_args!("write {name}"))?;
            }
            (TrackingRequest::Begin(ignored), _) => {
                let ignored = IgnoreRules(ignored);
                let mut scanner = Scanner::new()?;
                let facts = read_facts_when_idle(&ignored, None)?;
                let last = Scan { files: scanner.scan(None, &facts)?, facts };
                *state =
                    Some(TrackerState { ignored, scanner, checkpoints: vec![last.clone()], last });
            }
            (_, None) => return Err("nothing is being tracked".into()),
            (TrackingRequest::Scan, Some(state)) => {
                let bytes = postcard::to_stdvec(&state.scan_for_changes()?)
                    .context("encode the changes")?;
                for chunk in bytes.chunks(MAX_CHUNK_SIZE) {
                    agent.host.output(id, chunk.into());
                }
            }
            (TrackingRequest::Checkpoint(number), Some(state)) => {
                state.checkpoints.truncate(number);
                state.checkpoints.push(state.last.clone());
            }
            (TrackingRequest::RollBack(number), Some(state)) => {
                return Ok(if state.roll_back(number).is_some() { 0 } else { 1 });
            }
        }
        Ok(0)
    }
}

impl TrackerState {
    /// Scans the machine, and returns what has changed since the previous scan.
    fn scan_for_changes(&mut self) -> Result<ChangeSet> {
        let facts = read_facts_when_idle(&self.ignored, Some(&self.last.facts))?;
        let now = Scan { files: self.scanner.scan(Some(&self.last.files), &facts)?, facts };
        let mut change_set = ChangeSet {
            is_same: true,
            has_programs: now.facts.has_programs(),
            has_new_program: now.facts.has_new_program(&self.last.facts),
            ..ChangeSet::default()
        };
        let mut report = |change: Change, is_directory: bool| {
            change_set.is_same = false;
            if self.ignored.0.iter().any(|rule| rule.covers(&change, is_directory)) {
                return;
            }
            if change_set.changes.len() < MAX_REPORTED_CHANGES {
                change_set.changes.push(change);
            } else {
                change_set.omitted += 1;
            }
        };
        for change in self.last.facts.changes(&now.facts) {
            report(change, false);
        }
        difference::compare(Path::new("/"), &self.last.files, &now.files, &mut report);
        self.last = now;
        Ok(change_set)
    }

    /// Restores the files of a checkpoint, or returns `None` if that cannot reproduce its state.
    /// Only files can be restored, so all facts must be unchanged. No process may be running other
    /// than ignored ones, because a process could have read the changed files.
    fn roll_back(&mut self, number: usize) -> Option<()> {
        let checkpoint = self.checkpoints.get(number)?.clone();
        if checkpoint.facts.has_programs()
            || !checkpoint
                .facts
                .has_same_identities(&Facts::read(&self.ignored, Some(&self.last.facts)).ok()?)
        {
            return None;
        }
        let now = self.scanner.scan(Some(&self.last.files), &checkpoint.facts).ok()?;
        let has_changed_units = restore::restore_tree(&now, &checkpoint.files).ok()?;
        if system::has_systemd() {
            with_systemd(|bus| bus.call("ResetFailed", &[])).ok()?;
            if has_changed_units {
                with_systemd(|bus| bus.call("Reload", &[])).ok()?;
            }
        }
        self.last =
            Scan { files: self.scanner.scan(Some(&now), &checkpoint.facts).ok()?, ..checkpoint };
        self.checkpoints.truncate(number);
        self.checkpoints.push(self.last.clone());
        Some(())
    }
}

impl IgnoreRules {
    /// Returns whether any rule has this subject and a pattern that matches `name`.
    fn matches_name(&self, subject: Subject, name: &str) -> bool {
        self.0.iter().any(|rule| rule.subject == subject && glob_matches(&rule.pattern, name))
    }
}

/// Reads the facts once the machine is idle. A command may exit before the service that it has
/// started is up.
fn read_facts_when_idle(ignored: &IgnoreRules, before: Option<&Facts>) -> Result<Facts> {
    let has_jobs = || {
        system::has_systemd() && with_systemd(|bus| bus.count("NJobs")).is_ok_and(|count| count > 0)
    };
    let is_busy = has_jobs();
    let facts = Facts::read(ignored, before)?;
    let is_unchanged = before.is_some_and(|before| before.has_same_identities(&facts));
    if is_unchanged && !facts.has_programs() && !is_busy {
        return Ok(facts);
    }
    let timeout = if is_unchanged { IDLE_TIMEOUT } else { IDLE_TIMEOUT_AFTER_CHANGE };
    let start_time = Instant::now();
    let mut idle_samples = 0;
    while idle_samples < 2 && start_time.elapsed() < timeout {
        thread::sleep(POLL_INTERVAL);
        idle_samples =
            if system::is_idle() && !(is_busy && has_jobs()) { idle_samples + 1 } else { 0 };
    }
    Facts::read(ignored, Some(&facts))
}
