//! Sends requests to the agent of a machine, and waits for their replies.
//!
//! The agent is our program inside each machine. It runs commands and reports on the machine's
//! state. A *node* is a machine's place in the network, and lasts through all of that machine's
//! boots.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use store_agent::{AgentCommand, Stream};
use store_core::Result;
use store_machine::{AgentReply, Machine, PendingRequest};

use super::TestNetwork;
use crate::context::TestContext;
use crate::deadline::{Deadline, HEALTH_CHECK_INTERVAL};
use crate::node::NetworkNode;

/// How long a machine has to show that it is alive.
const PING_TIMEOUT: Duration = Duration::from_millis(500);

/// Makes requests to the agent of one machine. The requests fail as soon as the test cannot go on.
#[derive(Clone, Copy)]
pub(crate) struct NodeAgent<'a> {
    network: &'a TestNetwork<'a>,
    node: &'a NetworkNode,
}

/// What happens while a request is in progress.
pub enum RequestEvent<'a> {
    /// The request was sent. Other requests can name it by this ID, such as to give it input.
    Sent(u32),
    Output(Stream, &'a [u8]),
    /// No reply has come for a short while.
    Idle,
}

/// How a request has ended.
pub(crate) enum RequestEnd {
    /// The agent has carried out the request, which ended with this status.
    Done(i32),
    /// The agent could not carry out the request, for this reason.
    Refused(String),
    TimedOut,
    /// The machine was off, or went off during the request.
    MachineOff,
}

impl<'a> NodeAgent<'a> {
    pub(super) fn new(network: &'a TestNetwork<'a>, node: &'a NetworkNode) -> Self {
        Self { network, node }
    }

    /// Sends a request and waits for its end. An error of `on_event` cancels the request.
    pub(crate) fn request(
        self,
        command: AgentCommand,
        deadline: Deadline<'_>,
        mut on_event: impl FnMut(RequestEvent<'_>) -> Result<()>,
    ) -> Result<RequestEnd> {
        let Some(machine) = self.node.machine() else { return Ok(RequestEnd::MachineOff) };
        if matches!(command, AgentCommand::Execute { .. } | AgentCommand::Job(..)) {
            self.network.has_run_commands.store(true, Ordering::Relaxed);
        }
        let request = machine.agent().call(command);
        on_event(RequestEvent::Sent(request.id()))?;
        // The node may have been started again since, and then has another `Machine`.
        let has_gone_off =
            || self.node.machine().is_none_or(|current| !Arc::ptr_eq(&current, &machine));
        let watchdog = &self.network.watchdog;
        let _wake_on_cancel = watchdog.wake_on_cancel(deadline, request.waker());
        let end = watchdog.wait(deadline, |timeout| {
            match request.next(timeout) {
                Some(AgentReply::Done(Ok(status))) => return Ok(Some(RequestEnd::Done(status))),
                Some(AgentReply::Done(Err(reason))) => {
                    return Ok(Some(RequestEnd::Refused(reason)));
                }
                Some(AgentReply::Output(stream, bytes)) => {
                    on_event(RequestEvent::Output(stream, &bytes))?;
                }
                None if has_gone_off() => {
                    // If the machine has crashed, that is the error to report.
                    watchdog.check()?;
                    return Ok(Some(RequestEnd::MachineOff));
                }
                None => on_event(RequestEvent::Idle)?,
            }
            Ok(None)
        })?;
        Ok(end.unwrap_or(RequestEnd::TimedOut))
    }

    /// Like [`Self::request`], for a request whose output does not matter.
    pub(crate) fn send(self, command: AgentCommand, deadline: Deadline<'_>) -> Result<RequestEnd> {
        self.request(command, deadline, |_| Ok(()))
    }

    /// Whether the agent still answers.
    pub(crate) fn is_responsive(self) -> Result<bool> {
        let end = self.send(AgentCommand::Ping, Deadline::after(PING_TIMEOUT))?;
        Ok(matches!(end, RequestEnd::Done(_)))
    }
}

/// Waits up to `timeout` for a request to `machine`, and returns whether the agent has carried it
/// out.
///
/// Unlike [`NodeAgent::request`], this returns an error only if the user interrupts or the host is
/// at fault. So it can be used after the test has failed, and for a machine that is still being
/// restored.
pub(super) fn wait_for_success(
    context: &TestContext<'_>,
    machine: &dyn Machine,
    request: &PendingRequest<'_>,
    timeout: Duration,
) -> Result<bool> {
    Ok(matches!(wait_for_result(context, machine, request, timeout)?, Some(Ok(_))))
}

/// Like [`wait_for_success`], but returns the request's status or the agent's error message.
/// Returns `None` if the time runs out or the machine stops.
pub(super) fn wait_for_result(
    context: &TestContext<'_>,
    machine: &dyn Machine,
    request: &PendingRequest<'_>,
    timeout: Duration,
) -> Result<Option<Result<i32, String>>> {
    let deadline = Deadline::after(timeout);
    let _wake_on_interrupt = context.job.cancellation().on_cancel(request.waker());
    // A reply or an interrupt ends the wait at once. Only `Machine::ended` has to be polled.
    while !deadline.remaining().is_zero() && machine.ended().is_none() {
        context.job.check_cancelled()?;
        if let Some(AgentReply::Done(result)) = request.next(HEALTH_CHECK_INTERVAL) {
            return Ok(Some(result));
        }
    }
    Ok(None)
}
