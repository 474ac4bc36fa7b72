//! Starts the machine's jobs, passes on their output, and restarts them as they ask.

use std::io::{self, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use store_agent::{Event, Job, Restart};

use crate::children::Child;
use crate::execute::relay;
use crate::{Agent, Context, Result, accounts};

const RESTART_DELAY: Duration = Duration::from_millis(100);
/// What a shell gives for a program that it cannot start.
const NOT_STARTED: i32 = 127;

/// Returns once the job's program has been executed, so that jobs start in order.
pub(crate) fn start(agent: &'static Agent, job: Job) -> Result<()> {
    let mut running = spawn(agent, &job);
    let supervise = move || {
        loop {
            let status = follow(agent, &job.name, running);
            agent.link.send(&Event::JobEnded { job: job.name.clone(), status });
            if !matches!((job.restart, status), (Restart::Always, _) | (Restart::OnFailure, 1..)) {
                return;
            }
            thread::sleep(RESTART_DELAY);
            running = spawn(agent, &job);
        }
    };
    thread::Builder::new().spawn(supervise).map(drop).to("start a thread")
}

fn spawn(agent: &Agent, job: &Job) -> Result<(Child, PipeReader)> {
    let (program, args) = job.command.split_first().ok_or("the command is empty")?;
    let user = accounts::user(&job.user)?;
    let (output, writer) = io::pipe().to("make a pipe")?;
    // The job may open /dev/stdout again, which takes the right to the pipe.
    std::os::unix::fs::fchown(&writer, Some(user.uid), Some(user.gid)).to("hand over a pipe")?;
    let mut command = agent.command(program);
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
fn follow(agent: &'static Agent, name: &str, running: Result<(Child, PipeReader)>) -> i32 {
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
