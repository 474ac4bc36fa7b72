//! The caller's handle on a running sandbox.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, WaitId, WaitIdOptions};

use crate::plan::Plan;
use crate::{Error, Limits, held, init, terminal};

static RUNNING: Mutex<Vec<Weak<OwnedFd>>> = Mutex::new(Vec::new());

/// Dropping it kills everything in the sandbox, and waits until that is gone.
pub struct Process {
    /// That of its first process, on the host.
    pub(crate) id: u32,
    pub(crate) limits: Limits,
    pidfd: Arc<OwnedFd>,
    socket: UnixStream,
    status: OnceLock<ExitStatus>,
}

impl Process {
    pub(crate) fn start(plan: &Plan) -> Result<Self, Error> {
        let (socket, theirs) =
            UnixStream::pair().map_err(|e| Error::setup("create a socket", e))?;
        let (id, pidfd) = init::fork(plan, theirs.as_fd()).map_err(|cause| {
            let step = "create a user namespace".to_owned();
            match cause.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE) => Error::Setup { step, cause },
                _ => Error::Forbidden { step, cause },
            }
        })?;
        let pidfd = Arc::new(pidfd);
        drop(theirs);
        let mut running = held(&RUNNING);
        running.retain(|pidfd| pidfd.strong_count() > 0);
        running.push(Arc::downgrade(&pidfd));
        drop(running);

        let process = Self { id, limits: plan.limits, pidfd, socket, status: OnceLock::new() };
        if !plan.maps.is_empty() {
            let write =
                |(file, map): &(&str, String)| std::fs::write(format!("/proc/{id}/{file}"), map);
            let mapped = plan
                .maps
                .iter()
                .try_for_each(write)
                .and_then(|()| (&process.socket).write_all(&[0]));
            mapped.map_err(|e| Error::setup("map the users", e))?;
        }
        let (what, number) = process.report().map_err(|e| Error::setup("start a process", e))?;
        let cause = io::Error::from_raw_os_error(number);
        match (what, plan.steps.get(what as usize)) {
            (init::STARTED, _) => Ok(process),
            (init::NOT_EXECUTED, _) => {
                let program = OsStr::from_bytes(plan.command[0].as_bytes()).into();
                Err(Error::Execute { program, cause })
            }
            (_, Some(step)) => Err(step.failure(cause)),
            (_, None) => Err(Error::setup("start a process", cause)),
        }
    }

    /// Waits for the command. When this returns, no process is left in the sandbox.
    pub fn wait(&self) -> ExitStatus {
        *self.status.get_or_init(|| {
            let report = self.report();
            let child = || WaitId::PidFd(self.pidfd.as_fd());
            // It fails only if SIGCHLD is ignored, and then after the child is gone.
            let _ = retry_on_intr(|| rustix::process::waitid(child(), WaitIdOptions::EXITED));
            match report {
                Ok((init::EXITED, status)) => ExitStatus::from_raw(status),
                _ => ExitStatus::from_raw(libc::SIGKILL),
            }
        })
    }

    /// `None` if the command still runs after this long.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<ExitStatus> {
        has_exited(&self.pidfd, timeout).then(|| self.wait())
    }

    pub fn kill(&self) {
        kill(&self.pidfd);
    }

    fn report(&self) -> io::Result<(i32, i32)> {
        let mut report = [[0; 4]; 2];
        (&self.socket).read_exact(report.as_flattened_mut())?;
        Ok(report.map(i32::from_ne_bytes).into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        self.wait();
    }
}

/// For a program about to exit: kills all its sandboxes, and lets no `spawn` return afterwards.
pub fn kill_all() {
    let running = held(&RUNNING);
    let pidfds: Vec<_> = running.iter().filter_map(Weak::upgrade).collect();
    pidfds.iter().for_each(|pidfd| kill(pidfd));
    for pidfd in pidfds {
        has_exited(&pidfd, Duration::from_secs(5));
    }
    terminal::restore();
    std::mem::forget(running);
}

fn kill(pidfd: &OwnedFd) {
    // It fails only if the process is gone already.
    let _ = rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
}

fn has_exited(pidfd: &OwnedFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], timeout.as_ref())) == Ok(1)
}
