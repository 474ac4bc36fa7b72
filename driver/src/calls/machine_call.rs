//! What all of a test script's calls on one machine have in common: a deadline, requests to the
//! machine's agent, and errors that name the machine.
//!
//! The *agent* is our program inside each machine, which carries out the host's requests. A *node*
//! is a machine's place in the network, and lasts through all of that machine's boots.

use std::sync::Arc;
use std::time::Duration;

use store_agent::AgentCommand;
use store_core::{Error, ErrorCategory, Result};
use store_machine::Machine;

use super::{CallContext, CallError, CallResult, InputTarget};
use crate::deadline::Deadline;
use crate::network::agent::{RequestEnd, RequestEvent};
use crate::network::{TestNetwork, power};
use crate::node::NetworkNode;

/// The timeout that the Python client gives a call if the script gives none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

/// A call on one machine that is being carried out.
pub(super) struct MachineCall<'a> {
    pub context: &'a CallContext<'a>,
    pub network: &'a TestNetwork<'a>,
    pub node: &'a Arc<NetworkNode>,
    pub deadline: Deadline<'a>,
    /// The timeout from which `deadline` was computed.
    timeout: Option<Duration>,
}

impl<'a> MachineCall<'a> {
    /// Creates a call whose `timeout` starts now.
    pub(super) fn new(
        context: &'a CallContext<'a>,
        node: &'a Arc<NetworkNode>,
        timeout: Option<Duration>,
    ) -> Self {
        Self {
            context,
            network: context.network,
            node,
            deadline: context.deadline(timeout),
            timeout,
        }
    }

    /// Sends a request to the agent, and waits until it ends or the call's deadline passes.
    pub(super) fn request(
        &self,
        command: AgentCommand,
        on_event: impl FnMut(RequestEvent<'_>) -> Result<()>,
    ) -> CallResult<RequestEnd> {
        // A paused machine never answers, so the call fails at once. The exception is a call with a
        // short timeout, with which the script may be checking that the machine does not answer.
        if self.node.is_paused() && self.timeout.is_none_or(|timeout| timeout >= DEFAULT_TIMEOUT) {
            return Err(
                self.machine_error("it is paused, and so would never answer; resume() it first")
            );
        }
        Ok(self.network.agent(self.node).request(command, self.deadline, on_event)?)
    }

    /// Like [`Self::request`], but fails if the agent refuses or the machine goes off. Returns the
    /// request's status, or `None` if the deadline has passed.
    pub(super) fn request_status(
        &self,
        command: AgentCommand,
        on_event: impl FnMut(RequestEvent<'_>) -> Result<()>,
    ) -> CallResult<Option<i32>> {
        match self.request(command, on_event)? {
            RequestEnd::Done(status) => Ok(Some(status)),
            RequestEnd::TimedOut => Ok(None),
            RequestEnd::Refused(reason) => Err(self.machine_error(&reason)),
            RequestEnd::MachineOff => Err(self.went_off_error()),
        }
    }

    /// Sends a request that has no output, and fails unless the agent carries it out in time.
    pub(super) fn perform(&self, command: AgentCommand) -> CallResult<()> {
        match self.request_status(command, |_| Ok(()))? {
            Some(_) => Ok(()),
            None => Err(self.timeout_error("the request was not completed", "")),
        }
    }

    /// Does something with the machine's virtual hardware, which needs no agent.
    pub(super) fn use_device<T>(
        &self,
        work: impl FnOnce(&dyn Machine) -> Result<T>,
    ) -> CallResult<T> {
        let machine = self.node.machine().ok_or_else(|| self.went_off_error())?;
        work(machine.as_ref()).map_err(|error| self.device_error(error))
    }

    /// Makes the bytes that the script streams into this call, such as a command's standard input,
    /// go to the agent's request with this ID.
    pub(super) fn direct_input_to(&self, request_id: u32) {
        self.context.set_input_target(Some(InputTarget { node: self.node.clone(), request_id }));
    }

    /// Boots the machine again after it has gone off during the call, provided that the script has
    /// asked for that stop or allowed it.
    pub(super) fn restart_machine(&self) -> Result<()> {
        self.node.check_expected_stop()?;
        power::start(self.network, self.node, self.context.open_call.line)
    }

    pub(super) fn require_systemd(&self) -> CallResult<()> {
        if self.node.has_systemd() {
            return Ok(());
        }
        Err(self.machine_error("this needs systemd, and the machine has `systemd.enable = false`"))
    }

    /// Returns the error for a call that cannot be carried out.
    pub(super) fn machine_error(&self, reason: &str) -> CallError {
        CallError::Machine(format!("{}: {reason}", self.node.name()))
    }

    /// Returns the error for a check of the script's that has failed.
    pub(super) fn assertion_error(&self, problem: &str) -> CallError {
        CallError::Assertion(format!("{}: {problem}", self.node.name()))
    }

    /// Returns the error for a machine that has gone off during the call. The error ends the test,
    /// unless the script has asked for that stop.
    pub(super) fn went_off_error(&self) -> CallError {
        match self.node.check_expected_stop() {
            Ok(()) => self.machine_error("it went off during the call"),
            Err(error) => CallError::Fatal(error),
        }
    }

    /// Returns the error "PROBLEM within TIMEOUT". It ends with `detail` if the machine is healthy,
    /// and otherwise says that the machine is paused or hangs.
    pub(super) fn timeout_error(&self, problem: &str, detail: &str) -> CallError {
        let problem = format!("{problem} within {:?}", self.timeout.unwrap_or_default());
        if self.node.is_paused() {
            return self.assertion_error(&format!("{problem}: the machine is paused"));
        }
        match self.network.agent(self.node).is_responsive() {
            Ok(true) => self.assertion_error(&(problem + detail)),
            Ok(false) => {
                let console = self.node.log.quote_console();
                self.assertion_error(&format!(
                    "{problem}, and the machine does not answer{console}"
                ))
            }
            Err(error) => CallError::Fatal(error),
        }
    }

    /// Returns the error "METHOD did not end within TIMEOUT".
    pub(super) fn unfinished_error(&self) -> CallError {
        self.timeout_error(&format!("{} did not end", self.context.method), "")
    }

    /// Classifies the error of a virtual device. The script may catch it, unless the host is at
    /// fault or the test has already failed.
    fn device_error(&self, error: Error) -> CallError {
        if let Err(failure) = self.network.watchdog.check() {
            CallError::Fatal(failure)
        } else if error.category == ErrorCategory::Host {
            CallError::Fatal(error)
        } else {
            self.machine_error(&error.message)
        }
    }
}
