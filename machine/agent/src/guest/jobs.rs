//! Supervises the jobs of a machine that has no systemd. It starts and stops them, sends their
//! output to the host, and restarts them according to their restart policy.
//!
//! A *job* is a background program that a machine's configuration declares in the option `jobs`.
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

use std::collections::HashMap;
use std::io::{self, PipeReader, Read};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustix::process::Pid;
use store_agent::{AfterExit, Event, Job, Restart};

use crate::children::Child;
use crate::execute::forward_output;
use crate::{Agent, OperationContext, Result, job_process};

const RESTART_DELAY: Duration = Duration::from_millis(100);
/// How long a job may take to end after SIGTERM, before it gets SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// The exit status of a job that could not be started. Shells use the same number.
const NOT_STARTED: i32 = 127;

/// All jobs of the machine. Each running job has a thread that supervises it.
#[derive(Default)]
pub(crate) struct Jobs {
    jobs: Mutex<HashMap<String, SupervisedJob>>,
    /// Is notified when a supervising thread changes the state of its job.
    changed: Condvar,
}

struct SupervisedJob {
    job: Job,
    state: JobState,
    /// False once the job has been asked to stop, which prevents a restart.
    should_run: bool,
    /// How often the job has been restarted since it was last started on request.
    restart_count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum JobState {
    Running(Pid),
    /// The job has no process, and its supervising thread has yet to decide on or perform a
    /// restart.
    Restarting,
    /// The job ended by itself with this exit status.
    Ended(i32),
    /// The job was stopped on request.
    Stopped,
    NeverStarted,
}

type JobsGuard<'a> = MutexGuard<'a, HashMap<String, SupervisedJob>>;

impl Jobs {
    /// Registers a job, without starting it.
    pub(crate) fn add(&self, job: Job) {
        let name = job.name.clone();
        let state = JobState::NeverStarted;
        let supervised = SupervisedJob { job, state, should_run: false, restart_count: 0 };
        self.jobs.lock().unwrap().insert(name, supervised);
    }

    /// Starts a job unless it is running. Returns once the job's program has been executed.
    pub(crate) fn start(&'static self, agent: &'static Agent, name: &str) -> Result<()> {
        let mut jobs = self.jobs.lock().unwrap();
        let supervised = find(&mut jobs, name)?;
        supervised.should_run = true;
        if !matches!(supervised.state, JobState::Running(_) | JobState::Restarting) {
            supervised.restart_count = 0;
            let running = supervised.spawn(agent);
            let name = name.to_owned();
            let supervise = move || self.supervise(agent, &name, running);
            thread::Builder::new().spawn(supervise).context("start a thread")?;
        }
        Ok(())
    }

    /// Stops a job, and waits until it has ended.
    pub(crate) fn stop(&self, name: &str) -> Result<()> {
        let mut jobs = self.jobs.lock().unwrap();
        let supervised = find(&mut jobs, name)?;
        supervised.should_run = false;
        let (signal, timeout) = match &supervised.job.entrypoint {
            Some(entrypoint) => (
                entrypoint.stop_signal,
                Duration::try_from_secs_f64(entrypoint.stop_timeout).unwrap_or(STOP_TIMEOUT),
            ),
            None => (libc::SIGTERM, STOP_TIMEOUT),
        };
        jobs = self.signal(jobs, name, signal, timeout);
        jobs = self.signal(jobs, name, libc::SIGKILL, STOP_TIMEOUT);
        let is_pending =
            |jobs: &mut HashMap<_, SupervisedJob>| jobs[name].state == JobState::Restarting;
        drop(self.changed.wait_timeout_while(jobs, STOP_TIMEOUT, is_pending));
        Ok(())
    }

    /// Sends a signal to a running job.
    pub(crate) fn send_signal(&self, name: &str, signal: i32) -> Result<()> {
        let mut jobs = self.jobs.lock().unwrap();
        if !matches!(find(&mut jobs, name)?.state, JobState::Running(_)) {
            return Err(format!("the job {name} is not running"));
        }
        // After a signal that usually kills, wait for the job to end. Otherwise the test script's next wait
        // could find the dying job still running.
        let timeout = match signal {
            libc::SIGKILL => STOP_TIMEOUT,
            libc::SIGTERM | libc::SIGINT | libc::SIGABRT | libc::SIGSEGV => STOP_TIMEOUT / 10,
            _ => Duration::ZERO,
        };
        drop(self.signal(jobs, name, signal, timeout));
        Ok(())
    }

    /// Returns whether the job is running or, with `may_have_ended`, has ended successfully. A oneshot job
    /// is up only once it has ended successfully. Fails if the job has ended in any other way or was
    /// stopped, because waiting would then not help.
    pub(crate) fn is_up(&self, name: &str, may_have_ended: bool) -> Result<bool> {
        let mut jobs = self.jobs.lock().unwrap();
        let SupervisedJob { job, state, .. } = find(&mut jobs, name)?;
        match state {
            JobState::Running(_) => Ok(!job.oneshot),
            JobState::Ended(0) if may_have_ended || job.oneshot => Ok(true),
            JobState::Ended(0) => {
                Err(format!("the job {name} has exited; if it is meant to, use wait_for_job"))
            }
            JobState::Restarting => Ok(false),
            JobState::Ended(status) => Err(format!("the job {name} ended with status {status}")),
            JobState::Stopped => Err(format!("the job {name} was stopped")),
            JobState::NeverStarted => Err(format!("the job {name} has not been started")),
        }
    }

    /// Prevents all further restarts, because the machine is shutting down. The entrypoint of a container
    /// image is also stopped, because it may need a signal of its own.
    pub(crate) fn prepare_for_shutdown(&self) {
        let mut entrypoints = Vec::new();
        for (name, supervised) in self.jobs.lock().unwrap().iter_mut() {
            supervised.should_run = false;
            if supervised.job.entrypoint.is_some() {
                entrypoints.push(name.clone());
            }
        }
        for name in entrypoints {
            let _ = self.stop(&name);
        }
    }

    /// Signals the job's process group, and waits up to `timeout` for the job's process to end. As in
    /// Docker, an entrypoint gets the signal alone, without its children.
    fn signal<'a>(
        &self,
        jobs: JobsGuard<'a>,
        name: &str,
        signal: i32,
        timeout: Duration,
    ) -> JobsGuard<'a> {
        let JobState::Running(pid) = jobs[name].state else { return jobs };
        let id = pid.as_raw_nonzero().get();
        let target = if jobs[name].job.entrypoint.is_some() { id } else { -id };
        // SAFETY: the call takes no pointer.
        unsafe { libc::kill(target, signal) };
        let runs =
            |jobs: &mut HashMap<_, SupervisedJob>| jobs[name].state == JobState::Running(pid);
        self.changed.wait_timeout_while(jobs, timeout, runs).unwrap().0
    }

    /// Follows a job through its restarts, until it ends for good.
    fn supervise(&self, agent: &'static Agent, name: &str, first: SpawnResult) {
        let mut running = Some(first);
        while let Some(current) = running {
            let status = forward_until_exit(agent, name, current);
            let restarts = self.update(name, |supervised| {
                let mut restart = supervised.job.restart;
                if let Some(entrypoint) = &supervised.job.entrypoint {
                    job_process::kill_entrypoint_processes();
                    if entrypoint.max_restarts.is_some_and(|max| supervised.restart_count >= max) {
                        restart = Restart::No;
                    }
                }
                supervised.restart_count = supervised.restart_count.saturating_add(1);
                supervised.state = state_after_exit(restart, supervised.should_run, status);
                let after_exit = match supervised.state {
                    JobState::Restarting => AfterExit::Restarts,
                    JobState::Stopped => AfterExit::WasStopped,
                    _ => AfterExit::StaysDown,
                };
                // This is sent under the lock, so that the host gets it before the reply to any request
                // that has waited for the job's end.
                agent.host.send(&Event::JobEnded { job: name.to_owned(), status, after_exit });
                after_exit == AfterExit::Restarts
            });
            if !restarts {
                return;
            }
            thread::sleep(RESTART_DELAY);
            running = self.update(name, |supervised| {
                supervised.state = JobState::Stopped;
                if supervised.should_run { Some(supervised.spawn(agent)) } else { None }
            });
        }
    }

    /// Modifies a job under the lock, and wakes the threads that wait for its state.
    fn update<T>(&self, name: &str, update: impl FnOnce(&mut SupervisedJob) -> T) -> T {
        let result = update(self.jobs.lock().unwrap().get_mut(name).expect("no job is removed"));
        self.changed.notify_all();
        result
    }
}

fn find<'a>(jobs: &'a mut JobsGuard<'_>, name: &str) -> Result<&'a mut SupervisedJob> {
    jobs.get_mut(name).ok_or(format!("there is no job '{name}'"))
}

fn state_after_exit(restart: Restart, should_run: bool, status: i32) -> JobState {
    if !should_run {
        return JobState::Stopped;
    }
    match restart {
        Restart::Always => JobState::Restarting,
        Restart::OnFailure if status > 0 => JobState::Restarting,
        _ => JobState::Ended(status),
    }
}

/// A job's process and the pipe that carries its output, or the reason why it could not start.
type SpawnResult = Result<(Child, PipeReader)>;

impl SupervisedJob {
    fn spawn(&mut self, agent: &Agent) -> SpawnResult {
        let running = spawn(agent, &self.job);
        self.state = running
            .as_ref()
            .map_or(JobState::Restarting, |(child, _)| JobState::Running(child.pid));
        running
    }
}

fn spawn(agent: &Agent, job: &Job) -> SpawnResult {
    let (output, writer) = io::pipe().context("make a pipe")?;
    Ok((job_process::spawn(agent, job, &job.command, writer)?, output))
}

/// Sends a job's output to the host until its process ends, and returns the exit status.
fn forward_until_exit(agent: &'static Agent, name: &str, running: SpawnResult) -> i32 {
    let job = name.to_owned();
    let send_output = move |bytes| agent.host.send(&Event::JobOutput { job: job.clone(), bytes });
    let (child, output) = match running {
        Ok(running) => running,
        Err(error) => {
            send_output(format!("{error}\n").into_bytes());
            return NOT_STARTED;
        }
    };
    let (status, mut still_open) =
        forward_output(child, vec![(output, ())], |(), bytes| send_output(bytes));
    // A daemon that has forked into the background continues to write to the pipe.
    if let Some((mut output, ())) = still_open.pop() {
        let _ = thread::Builder::new().spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                send_output(buffer[..length].to_vec());
            }
        });
    }
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_restarts_as_its_policy_says_unless_it_was_stopped() {
        assert_eq!(state_after_exit(Restart::No, true, 3), JobState::Ended(3));
        assert_eq!(state_after_exit(Restart::OnFailure, true, 0), JobState::Ended(0));
        assert_eq!(state_after_exit(Restart::OnFailure, true, 137), JobState::Restarting);
        assert_eq!(state_after_exit(Restart::Always, true, 0), JobState::Restarting);
        assert_eq!(state_after_exit(Restart::Always, false, 143), JobState::Stopped);
    }

    #[test]
    fn a_wait_fails_once_the_job_can_no_longer_come_up() {
        let is_up = |state, may_have_ended| {
            let supervisor = Jobs::default();
            supervisor.add(Job { name: "web".into(), ..Job::default() });
            supervisor.update("web", |supervised| supervised.state = state);
            supervisor.is_up("web", may_have_ended).ok()
        };
        assert_eq!(is_up(JobState::Restarting, false), Some(false));
        assert_eq!(is_up(JobState::Ended(0), true), Some(true));
        assert_eq!(is_up(JobState::Ended(0), false), None);
        assert_eq!(is_up(JobState::Ended(1), true), None);
        assert_eq!(is_up(JobState::Stopped, true), None);
    }
}
