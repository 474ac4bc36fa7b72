//! One boot of a container.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::Value;
use store_agent::container::Order;
use store_core::{Context, Error, Result};

use super::host::AS_GUEST;
use super::keeper::{Keeper, Lines};
use super::wire::Wire;
use crate::agent::Line;
use crate::console::Console;
use crate::{Agent, End, Machine, Observer};

pub(super) struct Container {
    keeper: Keeper,
    pidfd: OwnedFd,
    agent: Agent,
    keyboard: File,
    console: Console,
    /// When its agent was found to be gone.
    hung_up: OnceLock<Instant>,
    status: OnceLock<ExitStatus>,
    pub wires: Vec<Wire>,
}

impl Container {
    pub(super) fn start(keeper: Keeper, lines: Lines, observer: Arc<dyn Observer>) -> Result<Self> {
        let Lines { pidfd, agent, console } = lines;
        rustix::io::ioctl_fionbio(&console, true).context("open a console")?;
        let keyboard = console.try_clone().context("open a console")?.into();
        let agent = Agent::connect(agent.into(), Line::default(), observer.clone())?;
        let console = Console::listen(console, observer);
        let (hung_up, status, wires) = Default::default();
        Ok(Self { keeper, pidfd, agent, keyboard, console, hung_up, status, wires })
    }

    fn end(&self) -> ExitStatus {
        *self.status.get_or_init(|| {
            let status = self.keeper.ask(&Order::End).unwrap_or(libc::SIGKILL);
            self.console.finish();
            self.wires.iter().for_each(Wire::cut);
            ExitStatus::from_raw(status)
        })
    }

    fn order(&self, order: &Order) -> Result<()> {
        // The keeper may have started the next boot.
        self.status.get().is_none().then_some(()).ok_or_else(|| Error::failure("it is off"))?;
        self.keeper.ask(order).map(drop)
    }
}

impl Machine for Container {
    fn agent(&self) -> &Agent {
        &self.agent
    }

    fn ended(&self) -> Option<End> {
        if let Some(fault) = self.agent.fault() {
            return Some(End::Fault(fault.to_owned()));
        }
        if poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Timespec::default())) != Ok(1)
        {
            let since = self.agent.has_hung_up().then(|| self.hung_up.get_or_init(Instant::now))?;
            return End::without_agent(*since);
        }
        // reboot(2) in a PID namespace ends its first process with one of these signals.
        let status = self.end();
        Some(match status.signal() {
            Some(libc::SIGHUP) => End::Reset,
            Some(libc::SIGINT) => End::PoweredOff,
            _ if status.success() => End::PoweredOff,
            _ => End::Fault(format!("its first process ended with {status}")),
        })
    }

    fn kill(&self) {
        self.end();
    }

    fn set_paused(&self, paused: bool) -> Result<()> {
        self.order(&Order::Pause(paused))
    }

    fn set_frozen(&self, _frozen: bool) -> Result<()> {
        lacks("snapshots")
    }

    fn capture(&self) -> Result<Vec<u8>> {
        lacks("snapshots")
    }

    fn ram(&self) -> Option<&File> {
        None
    }

    fn set_link(&self, up: bool) -> Result<()> {
        if self.wires.is_empty() {
            return Err(Error::failure("it has no network card"));
        }
        self.order(&Order::Link(up))
    }

    fn type_on_console(&self, bytes: &[u8]) -> Result<()> {
        (&self.keyboard).write_all(bytes).map_err(|_| Error::failure("its console takes no input"))
    }

    fn press(&self, _keys: &str) -> Result<()> {
        lacks("keyboard")
    }

    fn screenshot(&self) -> Result<Vec<u8>> {
        lacks("screen")
    }

    fn monitor(&self, _command: &str) -> Result<String> {
        lacks("monitor")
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

fn lacks<T>(what: &str) -> Result<T> {
    Err(Error::failure(format!("a container has no {what}; {AS_GUEST}")))
}
