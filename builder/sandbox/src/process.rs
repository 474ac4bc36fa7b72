//! The parent's handle on a running sandbox, with which it waits for the command or kills it.
//!
//! *Init* is the sandbox's first process (PID 1). It sets the sandbox up and starts the command.
//! Killing init kills every process in the sandbox.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, WaitId, WaitIdOptions};

use crate::setup::SandboxSetup;
use crate::{ExceededLimit, SandboxError, SandboxLimits, init, raw_mode};

/// How long [`kill_all`] waits for each killed sandbox to disappear.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The pidfds of the init processes of all sandboxes that this program has started.
static RUNNING: Mutex<Vec<Weak<OwnedFd>>> = Mutex::new(Vec::new());

/// A running sandbox. Dropping it kills all processes in the sandbox, and waits until they are gone.
pub struct SandboxProcess {
    /// The PID of the sandbox's init process, in the caller's PID namespace.
    init_pid: u32,
    limits: SandboxLimits,
    pidfd: Arc<OwnedFd>,
    /// Init reports on this socket, and exits when the socket closes.
    socket: UnixStream,
    status: OnceLock<ExitStatus>,
}

/// Kills a sandbox from another thread, which wakes any thread that waits for that sandbox.
///
/// The handle borrows nothing, so a cancellation callback can own it.
#[derive(Clone)]
pub struct KillHandle(Weak<OwnedFd>);

/// A message from init. [`init`] defines the codes and what their values mean.
struct InitMessage {
    code: i32,
    value: i32,
}

impl SandboxProcess {
    /// Forks init, and waits until it has executed the command or has failed.
    pub(crate) fn start(setup: &SandboxSetup) -> Result<Self, SandboxError> {
        let (socket, init_socket) =
            UnixStream::pair().map_err(|cause| SandboxError::setup("create a socket", cause))?;
        let (init_pid, pidfd) = init::fork(setup, init_socket.as_fd()).map_err(fork_error)?;
        let pidfd = Arc::new(pidfd);
        drop(init_socket);
        {
            let mut running = RUNNING.lock();
            running.retain(|pidfd| pidfd.strong_count() > 0);
            running.push(Arc::downgrade(&pidfd));
        }

        let process =
            Self { init_pid, limits: setup.limits, pidfd, socket, status: OnceLock::new() };
        if !setup.id_maps.is_empty() {
            process
                .write_id_maps(setup)
                .map_err(|cause| SandboxError::setup("map the users", cause))?;
        }
        let message =
            process.receive().map_err(|cause| SandboxError::setup("start a process", cause))?;
        let cause = io::Error::from_raw_os_error(message.value);
        match message.code {
            init::STARTED => Ok(process),
            init::EXEC_FAILED => {
                let program = OsStr::from_bytes(setup.command[0].as_bytes()).into();
                Err(SandboxError::Execute { program, cause })
            }
            index => match setup.steps.get(index as usize) {
                Some(step) => Err(step.error(cause)),
                None => Err(SandboxError::setup("start a process", cause)),
            },
        }
    }

    /// Waits for the command to end. When this returns, no process is left in the sandbox.
    pub fn wait(&self) -> ExitStatus {
        *self.status.get_or_init(|| {
            let message = self.receive();
            // `waitid` fails only if SIGCHLD is ignored, and even then only after init is gone.
            let _ = retry_on_intr(|| {
                rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED)
            });
            match message {
                Ok(InitMessage { code: init::EXITED, value }) => ExitStatus::from_raw(value),
                _ => ExitStatus::from_raw(libc::SIGKILL),
            }
        })
    }

    /// Like [`Self::wait`], but returns `None` if the command still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<ExitStatus> {
        if exits_within(&self.pidfd, timeout) { Some(self.wait()) } else { None }
    }

    /// Kills all processes in the sandbox, without waiting for them.
    pub fn kill(&self) {
        kill(&self.pidfd);
    }

    pub fn kill_handle(&self) -> KillHandle {
        KillHandle(Arc::downgrade(&self.pidfd))
    }

    /// Measures the sandbox's memory and processes, and returns a limit that it exceeds, if any.
    ///
    /// This reads the status of every process of the host, which takes about 1 ms for each hundred
    /// processes.
    pub fn exceeded_limit(&self) -> Option<ExceededLimit> {
        self.limits.find_exceeded(self.init_pid)
    }

    /// Writes init's user and group ID maps, and then tells init to continue.
    fn write_id_maps(&self, setup: &SandboxSetup) -> io::Result<()> {
        for (file, map) in &setup.id_maps {
            std::fs::write(format!("/proc/{}/{file}", self.init_pid), map)?;
        }
        (&self.socket).write_all(&[0])
    }

    fn receive(&self) -> io::Result<InitMessage> {
        let mut bytes = [[0; 4]; 2];
        (&self.socket).read_exact(bytes.as_flattened_mut())?;
        let [code, value] = bytes.map(i32::from_ne_bytes);
        Ok(InitMessage { code, value })
    }
}

impl Drop for SandboxProcess {
    fn drop(&mut self) {
        self.kill();
        self.wait();
    }
}

impl KillHandle {
    /// Kills all processes in the sandbox, if it still exists. This does not block.
    pub fn kill(&self) {
        if let Some(pidfd) = self.0.upgrade() {
            kill(&pidfd);
        }
    }
}

/// Kills all sandboxes of this program, and restores the terminal's settings.
///
/// Call this only just before the program exits: every later `Sandbox::spawn` blocks forever.
pub fn kill_all() {
    let running = RUNNING.lock();
    let pidfds: Vec<_> = running.iter().filter_map(Weak::upgrade).collect();
    for pidfd in &pidfds {
        kill(pidfd);
    }
    for pidfd in pidfds {
        exits_within(&pidfd, KILL_TIMEOUT);
    }
    raw_mode::restore();
    // The mutex stays locked, which is what blocks later calls of `spawn`.
    std::mem::forget(running);
}

fn fork_error(cause: io::Error) -> SandboxError {
    let step = "create a user namespace".to_owned();
    match cause.raw_os_error() {
        Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE) => SandboxError::Setup { step, cause },
        _ => SandboxError::Forbidden { step, cause },
    }
}

fn kill(pidfd: &OwnedFd) {
    // Sending the signal fails only if the process is already gone.
    let _ = rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
}

fn exits_within(pidfd: &OwnedFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], timeout.as_ref())) == Ok(1)
}
