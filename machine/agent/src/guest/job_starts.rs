//! Starts each job once its dependencies are ready, and finds out when the job itself is ready.
//!
//! A *job* is a background program that a machine's configuration declares. This module is part of the
//! *agent*, our program that runs inside each machine of a test. It works the same with and without
//! systemd. The job's process is run by systemd if the machine has it, and otherwise by `jobs.rs`.
//!
//! The host is told of each job's [progress](JobProgress), and passes it on to the other machines whose
//! jobs wait for that job. All waiting happens inside the machine, so a snapshot includes it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use store_agent::{Dependency, Event, Job, JobAction, JobId, JobProgress, JobStarter};

use crate::dbus::with_systemd;
use crate::ready_check::ReadyChecker;
use crate::request::ActiveRequest;
use crate::{Agent, OperationContext, Result, system, waits};

/// How often a waiting job looks at its dependency, and a waiting request at its job.
const POLL_INTERVAL: Duration = Duration::from_millis(30);
/// How often a port of another machine is tried. Each try makes work for both machines.
const PORT_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The jobs of this machine, and what is known of the jobs that they wait for.
#[derive(Default)]
pub(crate) struct JobStarts {
    jobs: Mutex<HashMap<String, Arc<Job>>>,
    progress: Mutex<HashMap<JobId, JobProgress>>,
    /// For each job's latest start, a handle with which that start is cancelled.
    latest_starts: Mutex<HashMap<String, Arc<ActiveRequest>>>,
}

/// One attempt to bring a job from waiting to ready.
struct JobStart {
    agent: &'static Agent,
    job: Arc<Job>,
    cancellation: Arc<ActiveRequest>,
    /// Whether the test script has asked for this start. Otherwise the start is a part of the boot.
    is_requested_by_script: bool,
}

impl JobStarts {
    /// Registers the machine's jobs, and starts those that start with the machine.
    pub(crate) fn add_all(&self, agent: &'static Agent, jobs: Vec<Job>) -> Result<()> {
        for job in jobs {
            if !system::has_systemd() {
                agent.jobs.add(job.clone());
            }
            let job = Arc::new(job);
            self.jobs.lock().unwrap().insert(job.name.clone(), job.clone());
            if job.started_by != JobStarter::Script {
                self.begin(agent, job, false)?;
            }
        }
        Ok(())
    }

    /// Serves [`store_agent::AgentCommand::Job`]. Returns the request's exit status, which is 1 if a
    /// oneshot job has failed, and otherwise 0.
    pub(crate) fn control(
        &self,
        agent: &'static Agent,
        name: &str,
        action: JobAction,
        request: &ActiveRequest,
    ) -> Result<i32> {
        let job = self.find(name)?;
        match action {
            JobAction::Start => {
                if !self.progress_of(&local_id(name)).is_pending() {
                    self.begin(agent, job.clone(), true)?;
                }
                if job.oneshot {
                    return Ok(i32::from(self.wait_for_start(name, request) != JobProgress::Ready));
                }
            }
            JobAction::Stop => {
                self.cancel_start(agent, name);
                // With systemd, the host goes on to stop the service with systemctl.
                if !system::has_systemd() {
                    agent.jobs.stop(name)?;
                }
            }
            JobAction::Signal(signal) => agent.jobs.send_signal(name, signal)?,
        }
        Ok(0)
    }

    /// Waits for [`store_agent::Condition::Job`]: until the job is ready, or the request is cancelled.
    /// `on_problem` is told how a ready check has failed, if this wait has to run the check itself.
    pub(crate) fn wait_until_ready(
        &self,
        agent: &Agent,
        name: &str,
        accepts_successful_exit: bool,
        request: &ActiveRequest,
        on_problem: impl Fn(String),
    ) -> Result<()> {
        let job = self.find(name)?;
        let was_pending = self.progress_of(&local_id(name)).is_pending();
        match self.wait_for_start(name, request) {
            JobProgress::Failed { reason, has_started: false, .. } => Err(reason),
            JobProgress::Ready if was_pending && job.ready.is_some() => Ok(()),
            // A job that was ready some time ago may have been restarted since, so it is checked again.
            _ => check_until_ready(agent, &job, accepts_successful_exit, request, on_problem),
        }
    }

    /// Records the progress of another machine's job.
    pub(crate) fn set_remote_progress(&self, id: JobId, progress: JobProgress) {
        self.progress.lock().unwrap().insert(id, progress);
    }

    /// Cancels all starts, because the machine is shutting down.
    pub(crate) fn cancel_all(&self) {
        for cancellation in self.latest_starts.lock().unwrap().values() {
            cancellation.cancel();
        }
    }

    fn find(&self, name: &str) -> Result<Arc<Job>> {
        self.jobs.lock().unwrap().get(name).cloned().ok_or(format!("there is no job '{name}'"))
    }

    fn progress_of(&self, id: &JobId) -> JobProgress {
        self.progress.lock().unwrap().get(id).cloned().unwrap_or_default()
    }

    /// Begins a start. If the job has nothing to wait for, its program has been executed when this
    /// returns, so such jobs start in order.
    fn begin(
        &self,
        agent: &'static Agent,
        job: Arc<Job>,
        is_requested_by_script: bool,
    ) -> Result<()> {
        let cancellation = Arc::new(ActiveRequest::default());
        self.latest_starts.lock().unwrap().insert(job.name.clone(), cancellation.clone());
        let start = JobStart { agent, job, cancellation, is_requested_by_script };
        let is_unmet = |dependency: &&Dependency| match dependency {
            Dependency::Job { id, only_started } => {
                is_met(&self.progress_of(id), *only_started) != Ok(true)
            }
            Dependency::Port { .. } => true,
        };
        let unmet = start.job.after.iter().find(is_unmet);
        let has_launched = unmet.is_none() || start.is_left_to_systemd();
        match unmet {
            Some(dependency) if !has_launched => {
                start.report(JobProgress::Waiting(dependency.to_string()));
            }
            _ => start.launch()?,
        }
        if self.progress_of(&local_id(&start.job.name)).is_pending() {
            thread::Builder::new()
                .spawn(move || start.finish(has_launched))
                .context("start a thread")?;
        }
        Ok(())
    }

    fn cancel_start(&self, agent: &Agent, name: &str) {
        if let Some(cancellation) = self.latest_starts.lock().unwrap().remove(name) {
            cancellation.cancel();
        }
        if let Some(progress) = self.progress.lock().unwrap().get_mut(&local_id(name))
            && progress.is_pending()
        {
            *progress = JobProgress::Idle;
            agent.host.send(&Event::JobProgress { job: name.into(), progress: JobProgress::Idle });
        }
    }

    /// Waits until the job's latest start is over, or the request is cancelled. Returns the progress then.
    fn wait_for_start(&self, name: &str, request: &ActiveRequest) -> JobProgress {
        loop {
            let progress = self.progress_of(&local_id(name));
            if !progress.is_pending() || !request.sleep(POLL_INTERVAL) {
                return progress;
            }
        }
    }
}

impl JobStart {
    /// Waits for the dependencies and launches the job, unless that has happened. Then waits until the job
    /// is ready.
    fn finish(&self, has_launched: bool) {
        let launched = if has_launched {
            Ok(())
        } else {
            self.wait_for_dependencies().and_then(|()| self.launch())
        };
        let has_started = launched.is_ok();
        let result = launched.and_then(|()| {
            let report_problem = |problem| self.report(JobProgress::Started(problem));
            let result =
                check_until_ready(self.agent, &self.job, true, &self.cancellation, report_problem);
            if self.is_ready_once_started() { Ok(()) } else { result }
        });
        self.report(match result {
            Ok(()) => JobProgress::Ready,
            Err(reason) => JobProgress::Failed {
                reason,
                has_started,
                fails_test: self.job.oneshot && !self.is_requested_by_script,
            },
        });
    }

    fn wait_for_dependencies(&self) -> Result<()> {
        let name = &self.job.name;
        for dependency in &self.job.after {
            self.report(JobProgress::Waiting(dependency.to_string()));
            loop {
                let (is_met, interval) = match dependency {
                    Dependency::Job { id, only_started } => (
                        is_met(&self.agent.job_starts.progress_of(id), *only_started),
                        POLL_INTERVAL,
                    ),
                    Dependency::Port { node, port } => (
                        waits::try_connect(node, *port).map(|open| open.is_some()),
                        PORT_POLL_INTERVAL,
                    ),
                };
                let explain =
                    |cause| format!("the job {name} did not start after {dependency}: {cause}");
                if is_met.map_err(explain)? {
                    break;
                }
                if !self.cancellation.sleep(interval) {
                    return Err(format!("the job {name} was stopped"));
                }
            }
        }
        Ok(())
    }

    /// Starts the job's process, or asks systemd to do so.
    fn launch(&self) -> Result<()> {
        if self.cancellation.is_cancelled() {
            return Ok(());
        }
        if !system::has_systemd() {
            self.agent.jobs.start(self.agent, &self.job.name)?;
            if self.is_ready_once_started() {
                self.report(JobProgress::Ready);
                return Ok(());
            }
        } else if !self.is_left_to_systemd() {
            self.start_service()?;
        }
        self.report(JobProgress::Started(String::new()));
        Ok(())
    }

    fn start_service(&self) -> Result<()> {
        let unit = format!("{}.service", self.job.name);
        // A oneshot job's service stays active after its end, so only a restart runs the job again.
        let is_restart = self.job.oneshot && self.is_requested_by_script;
        let method = if is_restart { "RestartUnit" } else { "StartUnit" };
        with_systemd(|bus| bus.call(method, &[&unit, "replace"]))?;
        if !is_restart {
            return Ok(());
        }
        loop {
            let state = with_systemd(|bus| bus.unit(&unit))?;
            // `has_job` means that systemd has queued an operation on the unit.
            let is_earlier_run = state.has_job && state.active_state == "active";
            if !is_earlier_run || !self.cancellation.sleep(POLL_INTERVAL) {
                return Ok(());
            }
        }
    }

    fn is_left_to_systemd(&self) -> bool {
        self.job.started_by == JobStarter::Systemd && !self.is_requested_by_script
    }

    /// Whether the job counts as ready as soon as it starts. The jobs that wait for it then start even if it
    /// fails at once.
    fn is_ready_once_started(&self) -> bool {
        !self.job.oneshot && self.job.ready.is_none()
    }

    /// Records the job's progress and sends it to the host, unless this start has been cancelled.
    fn report(&self, progress: JobProgress) {
        let mut all = self.agent.job_starts.progress.lock().unwrap();
        let known = all.entry(local_id(&self.job.name)).or_default();
        if !self.cancellation.is_cancelled() && *known != progress {
            known.clone_from(&progress);
            self.agent.host.send(&Event::JobProgress { job: self.job.name.clone(), progress });
        }
    }
}

/// Waits until a job that has been launched is ready, or until `request` is cancelled. Fails if the job was
/// stopped or has ended, unless it has exited with 0 and is oneshot or `accepts_successful_exit` is set.
/// `on_problem` is told how each run of the job's ready check has failed.
fn check_until_ready(
    agent: &Agent,
    job: &Job,
    accepts_successful_exit: bool,
    request: &ActiveRequest,
    on_problem: impl Fn(String),
) -> Result<()> {
    let mut checker = job.ready.as_ref().map(|check| ReadyChecker::new(agent, job, check));
    while !request.is_cancelled() {
        let mut pause = POLL_INTERVAL;
        let is_up = if system::has_systemd() {
            agent.units.wait(
                &format!("{}.service", job.name),
                None,
                false,
                accepts_successful_exit,
                request,
            )?;
            true
        } else {
            agent.jobs.is_up(&job.name, accepts_successful_exit)?
        };
        if is_up {
            let Some(checker) = &mut checker else { break };
            let Err(problem) = checker.run(request) else { break };
            if checker.is_hopeless() {
                return Err(format!("the job {} cannot become ready: {problem}", job.name));
            }
            on_problem(problem);
            pause = checker.pause();
        }
        request.sleep(pause);
    }
    Ok(())
}

/// Returns whether a dependency on a job with this progress is met. Fails if it never will be.
fn is_met(progress: &JobProgress, only_started: bool) -> Result<bool> {
    match progress {
        JobProgress::Ready => Ok(true),
        JobProgress::Started(_) | JobProgress::Failed { has_started: true, .. } if only_started => {
            Ok(true)
        }
        JobProgress::Failed { reason, .. } => Err(reason.clone()),
        JobProgress::Idle | JobProgress::Waiting(_) | JobProgress::Started(_) => Ok(false),
    }
}

fn local_id(name: &str) -> JobId {
    JobId { node: None, job: name.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dependency_is_met_by_readiness_or_on_request_by_a_start() {
        let failed = |has_started| JobProgress::Failed {
            reason: "no".into(),
            has_started,
            fails_test: false,
        };
        for (progress, as_ready, as_started) in [
            (JobProgress::Idle, Some(false), Some(false)),
            (JobProgress::Waiting("db:80".into()), Some(false), Some(false)),
            (JobProgress::Started(String::new()), Some(false), Some(true)),
            (JobProgress::Ready, Some(true), Some(true)),
            (failed(true), None, Some(true)),
            (failed(false), None, None),
        ] {
            assert_eq!(is_met(&progress, false).ok(), as_ready, "{progress:?}");
            assert_eq!(is_met(&progress, true).ok(), as_started, "{progress:?}");
        }
    }
}
