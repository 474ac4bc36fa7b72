//! The logs and the states of all jobs of one machine. A *job* is a background program from the machine's
//! option `jobs`.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use store_agent::{AfterExit, JobProgress};
use store_core::{Error, Result};

use super::crashes::Crash;
use super::job::{JobLog, JobLogState};
use super::{BranchLog, MergedLog};
use crate::clock::NetworkClock;

/// The user is told of this many exits of a job that is restarted again and again. Its log has the
/// rest.
const MAX_EXITS_SHOWN: u32 = 3;

/// The jobs of one machine, through all its boots. Every method ignores the name of a job that the
/// machine does not declare, because the machine is not trusted.
pub(crate) struct MachineJobs {
    machine: String,
    branch_log: BranchLog,
    clock: Arc<NetworkClock>,
    jobs: BTreeMap<String, Mutex<JobLog>>,
    /// The first oneshot job that has failed since the last call of `check_oneshot_jobs`, and the
    /// reason.
    failed_oneshot_job: Mutex<Option<(String, String)>>,
}

impl MachineJobs {
    /// Creates a log file for each of `job_names`.
    pub(super) fn new(
        branch_log: &BranchLog,
        machine: &str,
        job_names: &[String],
        merged_log: &Arc<MergedLog>,
    ) -> Result<Self> {
        let mut jobs = BTreeMap::new();
        for job in job_names {
            let file = branch_log
                .open_file(format!("machines/{machine}/jobs/{}.log", job.replace('/', "_")))?;
            let log = JobLog::new(file, merged_log.clone(), format!("{machine}/{job}"));
            jobs.insert(job.clone(), Mutex::new(log));
        }
        Ok(Self {
            machine: machine.to_owned(),
            branch_log: branch_log.clone(),
            clock: merged_log.clock.clone(),
            jobs,
            failed_oneshot_job: Mutex::default(),
        })
    }

    /// Returns how far the latest start of a job has come.
    pub(crate) fn progress(&self, name: &str) -> JobProgress {
        self.with_job(name, |job| job.state.progress.clone()).unwrap_or_default()
    }

    /// If a job last ended with an error, returns its exit status, and a text such as "ended with status 1".
    pub(crate) fn last_failure(&self, name: &str) -> Option<(i32, String)> {
        self.with_job(name, |job| job.state.last_failure.clone())?
    }

    /// Returns a job's latest crash, unless the job has recovered or the test script knows of the crash.
    pub(crate) fn unrecovered_crash(&self, name: &str) -> Option<Crash> {
        self.with_job(name, |job| job.state.crashes.unrecovered(self.clock.now()))?
    }

    /// Records that the test script has caused the last exit of a job, or has been told of it.
    pub(crate) fn expect_failure(&self, name: &str) {
        self.with_job(name, |job| job.state.crashes.clear());
    }

    /// Like [`Self::expect_failure`], but also keeps that exit out of later error messages.
    pub(crate) fn clear_failure(&self, name: &str) {
        self.expect_failure(name);
        self.with_job(name, |job| job.state.last_failure = None);
    }

    /// Records that the test script has cut the machine's power.
    pub(crate) fn record_power_cut(&self) {
        for job in self.jobs.values() {
            let state = &mut job.lock().state;
            state.progress = JobProgress::Idle;
            state.crashes.record_stop(self.clock.now());
        }
    }

    /// Fails if, since the last call, a oneshot job has failed that the test script did not start.
    pub(crate) fn check_oneshot_jobs(&self) -> Result<()> {
        let Some((job, reason)) = self.failed_oneshot_job.lock().take() else { return Ok(()) };
        Err(Error::failure(format!("{}: the oneshot job {job} has failed: {reason}", self.machine)))
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.jobs.contains_key(name)
    }

    /// Forgets what became of the jobs in earlier boots.
    pub(super) fn begin_boot(&self) {
        for name in self.jobs.keys() {
            self.clear_failure(name);
            self.with_job(name, |job| job.state.progress = JobProgress::Idle);
        }
    }

    pub(super) fn add_output(&self, name: &str, bytes: &[u8]) {
        self.with_job(name, |job| job.add_output(bytes));
    }

    pub(super) fn add_exit(&self, name: &str, status: i32, after_exit: AfterExit) {
        self.with_job(name, |job| {
            let description = job.add_exit(status, after_exit);
            if job.state.exit_count <= MAX_EXITS_SHOWN {
                self.branch_log.show(&format!("{}: the job {name} {description}", self.machine));
            }
        });
    }

    pub(super) fn set_progress(&self, name: &str, progress: JobProgress) {
        if self.contains(name)
            && let JobProgress::Failed { reason, fails_test: true, .. } = &progress
        {
            self.failed_oneshot_job.lock().get_or_insert_with(|| (name.to_owned(), reason.clone()));
        }
        self.with_job(name, |job| job.set_progress(progress));
    }

    /// Returns a text such as "the job web ended with status 1" for each job that last ended with an error,
    /// or whose ready check fails.
    pub(super) fn describe_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (name, job) in &self.jobs {
            let state = &job.lock().state;
            match (&state.last_failure, &state.progress) {
                (Some((_, failure)), _) => problems.push(format!("the job {name} {failure}")),
                (None, JobProgress::Started(problem)) if !problem.is_empty() => {
                    problems.push(format!("the job {name} is not ready: {problem}"));
                }
                _ => {}
            }
        }
        problems
    }

    pub(super) fn save(&self) -> BTreeMap<String, JobLogState> {
        self.jobs.iter().map(|(name, job)| (name.clone(), job.lock().state.clone())).collect()
    }

    pub(super) fn restore(&self, saved: BTreeMap<String, JobLogState>) {
        for (name, state) in saved {
            self.with_job(&name, |job| job.state = state);
        }
    }

    fn with_job<T>(&self, name: &str, action: impl FnOnce(&mut JobLog) -> T) -> Option<T> {
        Some(action(&mut self.jobs.get(name)?.lock()))
    }
}
