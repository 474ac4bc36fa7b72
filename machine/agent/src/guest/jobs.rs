//! Supervises the jobs of a machine that has no systemd. It starts and stops them, sends their
//! output to the host, and restarts them according to their restart policy.
//!
//! A *job* is a background program that a machine's configuration declares in the option `jobs`.
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

use std::collections::HashMap;
use std::io::{self, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustix::process::Pid;
use store_agent::{Event, Job, JobAction, Restart};

use crate::children::Child;
use crate::execute::forward_output;
use crate::{Agent, OperationContext, Result, accounts};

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
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum JobState {
    Running(Pid),
    /// The job has no process, and its supervising thread has yet to decide on or perform a
    /// restart.
    Restarting,
    /// The job ended by itself with this exit status.
    Ended(i32),
    /// The job was stopped on request, or was never started.
    Stopped,
}

type JobsGuard<'a> = MutexGuard<'a, HashMap<String, SupervisedJob>>;

impl Jobs {
    /// Registers and starts a job. Returns once the job's program has been executed, so that jobs
    /// start in order.
    pub(crate) fn add(&'static self, agent: &'static Agent, job: Job) -> Result<()> {
        let name = job.name.clone();
        let supervised = SupervisedJob { job, state: JobState::Stopped, should_run: false };
        self.jobs.lock().unwrap().insert(name.clone(), supervised);
        self.control_job(agent, &name, JobAction::Start)
    }

    /// Starts, stops or signals a job. A stop waits until the job has ended.
    pub(crate) fn control_job(
        &'static self,
        agent: &'static Agent,
        name: &str,
        action: JobAction,
    ) -> Result<()> {
        let mut jobs = self.jobs.lock().unwrap();
        let supervised = jobs.get_mut(name).ok_or(format!("there is no job '{name}'"))?;
        match (action, supervised.state) {
            (JobAction::Start, JobState::Ended(_) | JobState::Stopped) => {
                supervised.should_run = true;
                let running = supervised.spawn(agent);
                let name = name.to_owned();
                let supervise = move || self.supervise(agent, &name, running);
                thread::Builder::new().spawn(supervise).context("start a thread")?;
            }
            (JobAction::Start, _) => supervised.should_run = true,
            (JobAction::Stop, _) => {
                supervised.should_run = false;
                for signal in [libc::SIGTERM, libc::SIGKILL] {
                    jobs = self.signal(jobs, name, signal, STOP_TIMEOUT);
                }
                let is_pending =
                    |jobs: &mut HashMap<_, SupervisedJob>| jobs[name].state == JobState::Restarting;
                drop(self.changed.wait_timeout_while(jobs, STOP_TIMEOUT, is_pending));
            }
            (JobAction::Signal(signal), JobState::Running(_)) => {
                // After a signal that usually kills, wait for the job to end. Otherwise the test
                // script's next wait could find the dying job still running.
                let timeout = match signal {
                    libc::SIGKILL => STOP_TIMEOUT,
                    libc::SIGTERM | libc::SIGINT | libc::SIGABRT | libc::SIGSEGV => {
                        STOP_TIMEOUT / 10
                    }
                    _ => Duration::ZERO,
                };
                drop(self.signal(jobs, name, signal, timeout));
            }
            (JobAction::Signal(_), _) => return Err(format!("the job {name} is not running")),
        }
        Ok(())
    }

    /// Returns whether the job is running or, with `may_have_ended`, has ended successfully. Fails
    /// if the job has ended in any other way or was stopped, because waiting would then not help.
    pub(crate) fn is_up(&self, name: &str, may_have_ended: bool) -> Result<bool> {
        match self.jobs.lock().unwrap().get(name).map(|supervised| supervised.state) {
            Some(JobState::Running(_)) => Ok(true),
            Some(JobState::Ended(0)) if may_have_ended => Ok(true),
            Some(JobState::Ended(0)) => {
                Err(format!("the job {name} has exited; if it is meant to, use wait_for_job"))
            }
            Some(JobState::Restarting) => Ok(false),
            Some(JobState::Ended(status)) => {
                Err(format!("the job {name} ended with status {status}"))
            }
            Some(JobState::Stopped) => Err(format!("the job {name} was stopped")),
            None => Err(format!("there is no job '{name}'")),
        }
    }

    /// Prevents all further restarts, because the machine is shutting down.
    pub(crate) fn disable_restarts(&self) {
        for supervised in self.jobs.lock().unwrap().values_mut() {
            supervised.should_run = false;
        }
    }

    /// Signals the job's process group, and waits up to `timeout` for the job's process to end.
    fn signal<'a>(
        &self,
        jobs: JobsGuard<'a>,
        name: &str,
        signal: i32,
        timeout: Duration,
    ) -> JobsGuard<'a> {
        let JobState::Running(pid) = jobs[name].state else { return jobs };
        // SAFETY: the call takes no pointer.
        unsafe { libc::killpg(pid.as_raw_nonzero().get(), signal) };
        let runs =
            |jobs: &mut HashMap<_, SupervisedJob>| jobs[name].state == JobState::Running(pid);
        self.changed.wait_timeout_while(jobs, timeout, runs).unwrap().0
    }

    /// Follows a job through its restarts, until it ends for good.
    fn supervise(&self, agent: &'static Agent, name: &str, first: SpawnResult) {
        let mut running = Some(first);
        while let Some(current) = running {
            let status = forward_until_exit(agent, name, current);
            agent.host.send(&Event::JobEnded { job: name.to_owned(), status });
            let restarts = self.update(name, |supervised| {
                supervised.state =
                    state_after_exit(supervised.job.restart, supervised.should_run, status);
                supervised.state == JobState::Restarting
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

/// Starts a job's program as the job's user, in its own process group.
fn spawn(agent: &Agent, job: &Job) -> SpawnResult {
    let (program, args) = job.command.split_first().ok_or("the command is empty")?;
    let user = accounts::user(&job.user)?;
    let (output, writer) = io::pipe().context("make a pipe")?;
    // The job may open `/dev/stdout`, for which the kernel checks the pipe's permissions.
    std::os::unix::fs::fchown(&writer, Some(user.uid), Some(user.gid))
        .context("hand over a pipe")?;
    let mut command = agent.command(program);
    command.process_group(0);
    command.args(args).env("HOME", &user.home).env("USER", &job.user).env("LOGNAME", &job.user);
    command
        .envs(&job.environment)
        .stdout(writer.try_clone().context("make a pipe")?)
        .stderr(writer);
    if user.uid != 0 {
        // The user ID changes last, because only root may change the groups.
        //
        // SAFETY: the closure only makes system calls on memory that it owns, which is safe between
        // fork and exec.
        unsafe {
            command.pre_exec(move || {
                let failed = libc::setgroups(user.groups.len(), user.groups.as_ptr()) != 0
                    || libc::setgid(user.gid) != 0
                    || libc::setuid(user.uid) != 0;
                if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
            })
        };
    }
    Ok((agent.children.spawn(command).context(format_args!("start {program}"))?, output))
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
            let job = Job {
                name: "web".into(),
                command: Vec::new(),
                user: "root".into(),
                environment: [].into(),
                restart: Restart::No,
            };
            let supervisor = Jobs::default();
            supervisor
                .jobs
                .lock()
                .unwrap()
                .insert("web".into(), SupervisedJob { job, state, should_run: true });
            supervisor.is_up("web", may_have_ended).ok()
        };
        assert_eq!(is_up(JobState::Restarting, false), Some(false));
        assert_eq!(is_up(JobState::Ended(0), true), Some(true));
        assert_eq!(is_up(JobState::Ended(0), false), None);
        assert_eq!(is_up(JobState::Ended(1), true), None);
        assert_eq!(is_up(JobState::Stopped, true), None);
    }
}
