//! Implements [`Machine`] for one boot of a container.
//!
//! A container's *init process* is its process 1. The *supervisor* is the process on the host that
//! owns one container's mounts and starts each of its boots. The *agent* is our program inside each
//! machine, which carries out the host's requests.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::Value;
use store_agent::container::SupervisorRequest;
use store_core::{Context, Error, Result};
use store_vmimage::{ChangedVolume, Volume};

use super::bridge::FrameBridge;
use super::host::USE_GUEST_HINT;
use super::supervisor::{ContainerHandles, SupervisorClient};
use crate::agent::SavedConnection;
use crate::console::Console;
use crate::{AgentClient, Machine, Observer, StopReason};

/// A container that has been booted. Dropping it kills the container.
pub(super) struct Container {
    supervisor: SupervisorClient,
    /// Becomes readable when the container's init process has ended.
    pidfd: OwnedFd,
    agent: AgentClient,
    console_input: File,
    console: Console,
    /// When the connection to the agent was first found closed.
    agent_lost_at: OnceLock<Instant>,
    /// The exit status of the init process, once the container has been stopped.
    status: OnceLock<ExitStatus>,
    /// The connection of each network interface to the virtual switch between a test's machines.
    pub bridges: Vec<FrameBridge>,
}

impl Container {
    pub(super) fn start(
        supervisor: SupervisorClient,
        handles: ContainerHandles,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let ContainerHandles { pidfd, agent, console } = handles;
        // The console is non-blocking, so that typing fails instead of hanging if nothing reads it.
        rustix::io::ioctl_fionbio(&console, true).context("open a console")?;
        let console_input = console.try_clone().context("open a console")?.into();
        let agent =
            AgentClient::connect(agent.into(), SavedConnection::default(), observer.clone())?;
        let console = Console::listen(console, observer);
        Ok(Self {
            supervisor,
            pidfd,
            agent,
            console_input,
            console,
            agent_lost_at: OnceLock::new(),
            status: OnceLock::new(),
            bridges: Vec::new(),
        })
    }

    /// Kills the container unless it has already been stopped, and returns the exit status of its
    /// init process.
    fn stop(&self) -> ExitStatus {
        *self.status.get_or_init(|| {
            let status = self.supervisor.request(&SupervisorRequest::Kill).unwrap_or(libc::SIGKILL);
            self.console.finish();
            for bridge in &self.bridges {
                bridge.disconnect();
            }
            ExitStatus::from_raw(status)
        })
    }

    /// Sends a request to the supervisor, provided that this boot is still the current one.
    fn request(&self, request: &SupervisorRequest) -> Result<()> {
        // After this boot has been stopped, the supervisor may have started the next one.
        if self.status.get().is_some() {
            return Err(Error::failure("it is off"));
        }
        self.supervisor.request(request).map(drop)
    }
}

impl Machine for Container {
    fn agent(&self) -> &AgentClient {
        &self.agent
    }

    fn ended(&self) -> Option<StopReason> {
        if let Some(fault) = self.agent.fault() {
            return Some(StopReason::Fault(fault.to_owned()));
        }
        let mut pidfd = [PollFd::new(&self.pidfd, PollFlags::IN)];
        let has_exited = poll(&mut pidfd, Some(&Timespec::default())) == Ok(1);
        if !has_exited {
            if !self.agent.has_hung_up() {
                return None;
            }
            return StopReason::without_agent(*self.agent_lost_at.get_or_init(Instant::now));
        }
        // reboot(2) in a PID namespace kills init with SIGHUP for a restart, and SIGINT otherwise.
        let status = self.stop();
        Some(match status.signal() {
            Some(libc::SIGHUP) => StopReason::Reset,
            Some(libc::SIGINT) => StopReason::PoweredOff,
            _ if status.success() => StopReason::PoweredOff,
            _ => StopReason::Fault(format!("its init process ended with {status}")),
        })
    }

    fn kill(&self) {
        self.stop();
    }

    fn set_paused(&self, paused: bool) -> Result<()> {
        self.request(&SupervisorRequest::SetPaused(paused))
    }

    fn set_frozen(&self, _frozen: bool) -> Result<()> {
        unsupported("snapshots")
    }

    fn capture(&self) -> Result<Vec<u8>> {
        unsupported("snapshots")
    }

    fn changed_ram(&self) -> Result<ChangedVolume<'_>> {
        unsupported("snapshots")
    }

    fn rebase_ram(&self, _saved: Volume) -> Result<()> {
        unsupported("snapshots")
    }

    fn private_memory(&self) -> u64 {
        0
    }

    fn set_link(&self, up: bool) -> Result<()> {
        if self.bridges.is_empty() {
            return Err(Error::failure("it has no network interface"));
        }
        self.request(&SupervisorRequest::SetLink(up))
    }

    fn type_on_console(&self, bytes: &[u8]) -> Result<()> {
        (&self.console_input)
            .write_all(bytes)
            .map_err(|_| Error::failure("its console takes no input"))
    }

    fn press(&self, _keys: &str) -> Result<()> {
        unsupported("keyboard")
    }

    fn screenshot(&self) -> Result<Vec<u8>> {
        unsupported("screen")
    }

    fn monitor(&self, _command: &str) -> Result<String> {
        unsupported("monitor")
    }

    fn next_event(&self) -> Option<Value> {
        None
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Returns the error for a feature that only virtual machines have.
fn unsupported<T>(feature: &str) -> Result<T> {
    Err(Error::failure(format!("a container has no {feature}; {USE_GUEST_HINT}")))
}
