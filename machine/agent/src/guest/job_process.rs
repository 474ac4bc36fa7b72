//! Starts a program with the user, the environment and the working directory of a job.
//!
//! A *job* is a background program that a machine's configuration declares. This module is part of the
//! *agent*, our program that runs inside each machine of a test.

use std::fs;
use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use store_agent::Job;

use crate::children::Child;
use crate::{Agent, OperationContext, Result, accounts, system};

/// The limit on open files that Docker gives to a container.
const ENTRYPOINT_OPEN_FILES: u64 = 1 << 20;
/// How long killed processes may take to exit.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts `words`, which are a program and its arguments, in a process group of its own. For the
/// entrypoint of a container image, it also has a session and a UTS namespace of its own. The standard output and the standard
/// error both go to `output`.
pub(crate) fn spawn(
    agent: &Agent,
    job: &Job,
    words: &[String],
    output: PipeWriter,
) -> Result<Child> {
    let (program, arguments) = words.split_first().ok_or("the command is empty")?;
    let mut user = accounts::user(&job.user)?;
    // The program may open `/dev/stdout`, for which the kernel checks the pipe's permissions. It may do so
    // after it has switched to another user, as the entrypoints of many images do.
    rustix::fs::fchmod(&output, 0o666.into()).context("make a pipe")?;
    let mut command = agent.command(program);
    command.args(arguments).env("HOME", &user.home);
    match &job.entrypoint {
        Some(entrypoint) => {
            for group in &entrypoint.extra_groups {
                user.groups.push(accounts::id("/etc/group", group)?);
            }
            raise_limits();
        }
        None => {
            command.process_group(0).env("USER", &job.user).env("LOGNAME", &job.user);
        }
    }
    command
        .envs(&job.environment)
        .stdout(output.try_clone().context("make a pipe")?)
        .stderr(output);
    if let Some(directory) = &job.directory {
        // Without this check, a missing directory would be reported as a missing program.
        fs::metadata(directory).context(format_args!("enter {directory}"))?;
        command.current_dir(directory);
    }
    let is_entrypoint = job.entrypoint.is_some();
    if user.uid != 0 || user.gid != 0 || is_entrypoint {
        // The user ID changes last, because only root may change the groups.
        //
        // SAFETY: the closure only makes system calls on memory that it owns, which is safe between
        // fork and exec.
        unsafe {
            command.pre_exec(move || {
                if is_entrypoint {
                    rustix::process::setsid()?;
                    if libc::unshare(libc::CLONE_NEWUTS) != 0 {
                        return Err(io::Error::last_os_error());
                    }
                }
                // A container that has only the root user may not set any groups.
                let has_groups = libc::setgroups(user.groups.len(), user.groups.as_ptr()) == 0;
                let failed = (!has_groups && user.uid != 0)
                    || libc::setgid(user.gid) != 0
                    || libc::setuid(user.uid) != 0;
                if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
            })
        };
    }
    agent.children.spawn(command).context(format_args!("start {program}"))
}

/// Kills the processes that an entrypoint has left behind, as Docker does when a container ends, and waits until
/// they have exited. They are recognised by their UTS namespace, which even a daemon keeps.
pub(crate) fn kill_entrypoint_processes() {
    let namespace_of = |id: u32| fs::read_link(format!("/proc/{id}/ns/uts")).ok();
    let own_namespace = namespace_of(std::process::id());
    let start_time = Instant::now();
    while start_time.elapsed() < KILL_TIMEOUT {
        // A process that has exited has no namespace.
        let is_left =
            |id: &u32| namespace_of(*id).is_some_and(|namespace| Some(namespace) != own_namespace);
        let ids = system::processes().map(|(id, _)| id).filter(is_left);
        let processes: Vec<_> = ids.filter_map(|id| Pid::from_raw(id as i32)).collect();
        if processes.is_empty() {
            return;
        }
        for process in processes {
            let _ = rustix::process::kill_process(process, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Raises the limits of the agent, and so of the programs that it starts, to what images expect. In a
/// container, the hard limits cannot be raised.
fn raise_limits() {
    for (resource, wanted) in
        [(Resource::Nofile, Some(ENTRYPOINT_OPEN_FILES)), (Resource::Memlock, None)]
    {
        if setrlimit(resource, Rlimit { current: wanted, maximum: wanted }).is_err() {
            let maximum = getrlimit(resource).maximum;
            let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
        }
    }
}
