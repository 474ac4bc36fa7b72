//! Supervises the machine's jobs where systemd does not: starts and stops them, passes on their
//! output, and restarts them as they ask.

use std::collections::HashMap;
use std::io::{self, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustix::process::Pid;
use store_agent::{Event, Job, JobAction, Restart};

use crate::children::Child;
use crate::execute::relay;
use crate::{Agent, Context, Result, accounts};

const RESTART_DELAY: Duration = Duration::from_millis(100);
/// How long a job has to end when it is asked to, before it is killed.
const PATIENCE: Duration = Duration::from_secs(10);
/// What a shell gives for a program that it cannot start.
const NOT_STARTED: i32 = 127;

#[derive(Default)]
pub(crate) struct Jobs {
    all: Mutex<HashMap<String, Supervised>>,
    changed: Condvar,
}

struct Supervised {
    job: Job,
    state: State,
    is_wanted: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running(Pid),
    Restarting,
    Ended(i32),
    Stopped,
}

type All<'a> = MutexGuard<'a, HashMap<String, Supervised>>;

impl Jobs {
    /// Returns once the job's program has been executed, so that jobs start in order.
    pub(crate) fn add(&'static self, agent: &'static Agent, job: Job) -> Result<()> {
        let name = job.name.clone();
        let supervised = Supervised { job, state: State::Stopped, is_wanted: false };
        self.all.lock().unwrap().insert(name.clone(), supervised);
        self.act(agent, &name, JobAction::Start)
    }

    pub(crate) fn act(
        &'static self,
        agent: &'static Agent,
        name: &str,
        action: JobAction,
    ) -> Result<()> {
        let mut all = self.all.lock().unwrap();
        let it = all.get_mut(name).ok_or(format!("there is no job '{name}'"))?;
        match (action, it.state) {
            (JobAction::Start, State::Ended(_) | State::Stopped) => {
                it.is_wanted = true;
                let (running, name) = (it.spawn(agent), name.to_owned());
                let supervise = move || self.supervise(agent, &name, running);
                thread::Builder::new().spawn(supervise).to("start a thread")?;
            }
            (JobAction::Start, _) => it.is_wanted = true,
            (JobAction::Stop, _) => {
                it.is_wanted = false;
                for signal in [libc::SIGTERM, libc::SIGKILL] {
                    all = self.signal(all, name, signal, PATIENCE);
                }
                let is_pending =
                    |all: &mut HashMap<_, Supervised>| all[name].state == State::Restarting;
                drop(self.changed.wait_timeout_while(all, PATIENCE, is_pending));
            }
            (JobAction::Signal(signal), State::Running(_)) => {
                // So that a wait which follows does not find the job that was to die.
                let patience = match signal {
                    libc::SIGKILL => PATIENCE,
                    libc::SIGTERM | libc::SIGINT | libc::SIGABRT | libc::SIGSEGV => PATIENCE / 10,
                    _ => Duration::ZERO,
                };
                drop(self.signal(all, name, signal, patience));
            }
            (JobAction::Signal(_), _) => return Err(format!("the job {name} is not running")),
        }
        Ok(())
    }

    /// Whether the job runs or, with `may_have_ended`, has ended successfully. Fails if it never will.
    pub(crate) fn is_up(&self, name: &str, may_have_ended: bool) -> Result<bool> {
        match self.all.lock().unwrap().get(name).map(|it| it.state) {
            Some(State::Running(_)) => Ok(true),
            Some(State::Ended(0)) if may_have_ended => Ok(true),
            Some(State::Ended(0)) => {
                Err(format!("the job {name} has exited; if it is meant to, use wait_for_job"))
            }
            Some(State::Restarting) => Ok(false),
            Some(State::Ended(status)) => Err(format!("the job {name} ended with status {status}")),
            Some(State::Stopped) => Err(format!("the job {name} was stopped")),
            None => Err(format!("there is no job '{name}'")),
        }
    }

    /// No job is started again.
    pub(crate) fn retire(&self) {
        self.all.lock().unwrap().values_mut().for_each(|it| it.is_wanted = false);
    }

    /// Signals the job's process group, and waits a while for its end.
    fn signal<'a>(&self, all: All<'a>, name: &str, signal: i32, patience: Duration) -> All<'a> {
        let State::Running(pid) = all[name].state else { return all };
        // SAFETY: it takes no pointer.
        unsafe { libc::killpg(pid.as_raw_nonzero().get(), signal) };
        let runs = |all: &mut HashMap<_, Supervised>| all[name].state == State::Running(pid);
        self.changed.wait_timeout_while(all, patience, runs).unwrap().0
    }

    fn supervise(&self, agent: &'static Agent, name: &str, first: Running) {
        let mut running = Some(first);
        while let Some(now) = running {
            let status = follow(agent, name, now);
            agent.link.send(&Event::JobEnded { job: name.to_owned(), status });
            let restarts = self.change(name, |it| {
                it.state = match (it.job.restart, status) {
                    _ if !it.is_wanted => State::Stopped,
                    (Restart::Always, _) | (Restart::OnFailure, 1..) => State::Restarting,
                    _ => State::Ended(status),
                };
                it.state == State::Restarting
            });
            if !restarts {
                return;
            }
            thread::sleep(RESTART_DELAY);
            running = self.change(name, |it| {
                it.state = State::Stopped;
                it.is_wanted.then(|| it.spawn(agent))
            });
        }
    }

    fn change<T>(&self, name: &str, change: impl FnOnce(&mut Supervised) -> T) -> T {
        let result = change(self.all.lock().unwrap().get_mut(name).expect("no job is removed"));
        self.changed.notify_all();
        result
    }
}

type Running = Result<(Child, PipeReader)>;

impl Supervised {
    fn spawn(&mut self, agent: &Agent) -> Running {
        let running = spawn(agent, &self.job);
        self.state = running.as_ref().map_or(State::Restarting, |it| State::Running(it.0.pid));
        running
    }
}

fn spawn(agent: &Agent, job: &Job) -> Running {
    let (program, args) = job.command.split_first().ok_or("the command is empty")?;
    let user = accounts::user(&job.user)?;
    let (output, writer) = io::pipe().to("make a pipe")?;
    // The job may open /dev/stdout again, which takes the right to the pipe.
    std::os::unix::fs::fchown(&writer, Some(user.uid), Some(user.gid)).to("hand over a pipe")?;
    let mut command = agent.command(program);
    command.process_group(0);
    command.args(args).env("HOME", &user.home).env("USER", &job.user).env("LOGNAME", &job.user);
    command.envs(&job.environment).stdout(writer.try_clone().to("make a pipe")?).stderr(writer);
    if user.uid != 0 {
        // SAFETY: between fork and exec this makes only system calls, on memory that it owns.
        unsafe {
            command.pre_exec(move || {
                let failed = libc::setgroups(user.groups.len(), user.groups.as_ptr()) != 0
                    || libc::setgid(user.gid) != 0
                    || libc::setuid(user.uid) != 0;
                if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
            })
        };
    }
    Ok((agent.children.spawn(command).to(format_args!("start {program}"))?, output))
}

/// Passes on a job's output until it ends, and returns its status.
fn follow(agent: &'static Agent, name: &str, running: Running) -> i32 {
    let job = name.to_owned();
    let pass = move |bytes| agent.link.send(&Event::JobOutput { job: job.clone(), bytes });
    let (child, output) = match running {
        Ok(running) => running,
        Err(problem) => {
            pass(format!("{problem}\n").into_bytes());
            return NOT_STARTED;
        }
    };
    let (status, mut still_open) = relay(child, vec![(output, ())], |(), bytes| pass(bytes));
    // A daemon that has forked goes on writing.
    if let Some((mut output, ())) = still_open.pop() {
        let _ = thread::Builder::new().spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                pass(buffer[..length].to_vec());
            }
        });
    }
    status
}
