//! Fetches what a machine has measured and still holds in its RAM: coverage counters, and the hits
//! of watches. A *watch* is a breakpoint that a test script sets on a function or a source line of
//! a program in a machine. Each time that a thread gets there is a *hit*. The *agent* is our
//! program inside each machine, which carries out the host's requests.
//!
//! This is done at the end of each piece of the test's Python (each *step*), and before a machine
//! is paused or killed. A machine that does not answer is skipped, because the test may have made
//! it hang on purpose.

use std::time::Duration;

use store_agent::AgentCommand;
use store_agent::monitoring::MonitorRequest;
use store_core::Result;

use super::TestNetwork;
use super::agent::wait_for_success;
use crate::node::NetworkNode;
use crate::watches::WatchEnd;

/// How long an agent may take to answer a small request.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an agent may take to send all of its machine's counters.
const COUNTERS_TIMEOUT: Duration = Duration::from_secs(120);

/// Has a machine send its coverage counters to the host, if it runs instrumented programs. They
/// are collected in `node.log.counters`.
pub(crate) fn fetch_counters(network: &TestNetwork<'_>, node: &NetworkNode) -> Result<()> {
    let Some(machine) = node.machine() else { return Ok(()) };
    let expects_dump = node.log.counters.lock().expects_dump;
    if !expects_dump || node.is_paused() {
        return Ok(());
    }
    let succeeds = |command, timeout| {
        wait_for_success(network.context, &*machine, &machine.agent().call(command), timeout)
    };
    // The ping saves waiting for the long timeout if the machine hangs.
    let has_sent = succeeds(AgentCommand::Ping, ANSWER_TIMEOUT)?
        && succeeds(AgentCommand::DumpCoverage, COUNTERS_TIMEOUT)?;
    if !has_sent && machine.ended().is_none() {
        node.log.counters.lock().record_loss("it does not answer");
    }
    Ok(())
}

/// Waits until all hits of a machine's watches so far have reached the host.
pub(crate) fn flush_watches(network: &TestNetwork<'_>, node: &NetworkNode) -> Result<()> {
    let has_active_watch = node.log.watches.table().has_active_watch();
    if has_active_watch {
        send_to_monitor(network, node, MonitorRequest::Flush)?;
    }
    Ok(())
}

/// Removes all watches of a machine, which also resumes the processes that the watches have
/// stopped.
pub(crate) fn remove_watches(
    network: &TestNetwork<'_>,
    node: &NetworkNode,
    end: WatchEnd,
) -> Result<()> {
    let has_watches = !node.log.watches.table().watches.is_empty();
    if has_watches {
        send_to_monitor(network, node, MonitorRequest::RemoveAll)?;
        node.log.watches.end_all(end);
    }
    Ok(())
}

/// Sends a request to the monitor, which is the part of the agent that carries out watches.
fn send_to_monitor(
    network: &TestNetwork<'_>,
    node: &NetworkNode,
    monitor_request: MonitorRequest,
) -> Result<()> {
    if let Some(machine) = node.machine()
        && !node.is_paused()
    {
        let request = machine.agent().call(AgentCommand::Monitor(monitor_request));
        wait_for_success(network.context, &*machine, &request, ANSWER_TIMEOUT)?;
    }
    Ok(())
}
