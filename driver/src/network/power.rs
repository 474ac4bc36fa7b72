//! Starts the machines of a network, and shuts them down in an orderly way.
//!
//! A *node* is a machine's place in the network, and lasts through all of that machine's boots. The
//! *watchdog* provides waits that end early if the test fails.

use std::sync::Arc;
use std::time::Duration;

use store_agent::AgentCommand;
use store_core::Result;

use super::{TestNetwork, boot, jobs, measurements, run_in_parallel};
use crate::capacity;
use crate::deadline::Deadline;
use crate::node::NetworkNode;
use crate::watches::WatchEnd;

/// How long a shutdown may take if the script gives no timeout.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(300);

/// Boots a machine, unless it is on. The machines that its background programs (jobs) wait for are booted
/// at the same time. `line` is the line of the script that needs the machine.
pub(crate) fn start(
    network: &TestNetwork<'_>,
    node: &Arc<NetworkNode>,
    line: Option<usize>,
) -> Result<()> {
    if node.is_on() {
        // This waits for the end of the boot, if another call is still booting the machine.
        return start_alone(network, node, line);
    }
    run_in_parallel(jobs::with_dependencies(network, node), |node| start_alone(network, node, line))
}

fn start_alone(
    network: &TestNetwork<'_>,
    node: &Arc<NetworkNode>,
    line: Option<usize>,
) -> Result<()> {
    let _power_lock = node.power_lock.lock();
    if node.is_on() {
        return Ok(());
    }
    let _boot_permit = network
        .watchdog
        .wait(Deadline::NEVER, |timeout| Ok(capacity::try_acquire_boot(timeout)))?;
    let mut entry = network.timeline.begin(node.name(), "start", "", line);
    match boot::boot(network, node) {
        Ok(description) => {
            entry.subject = description;
            network.timeline.end(entry, None);
            Ok(())
        }
        Err(error) => {
            node.kill();
            network.timeline.end(entry, Some(&error.message));
            Err(error)
        }
    }
}

/// Asks a machine to shut down, and returns whether it has gone off by the deadline.
pub(crate) fn shut_down(
    network: &TestNetwork<'_>,
    node: &NetworkNode,
    deadline: Deadline<'_>,
) -> Result<bool> {
    let _power_lock = node.power_lock.lock();
    if let Some(machine) = node.machine() {
        node.state().is_shutting_down = true;
        let was_paused = std::mem::take(&mut node.state().is_paused);
        if was_paused {
            machine.set_paused(false)?;
            network.switch.release(&[node.machine_id]);
        }
        // A process that is stopped at one of the script's breakpoints (watches) could not exit.
        measurements::remove_watches(network, node, WatchEnd::MachineOff)?;
        machine.agent().send_without_reply(AgentCommand::PowerOff);
    }
    wait_until_off(network, node, deadline.or_after(SHUTDOWN_TIMEOUT))
}

/// Returns whether a machine is off by the deadline. If the machine is off, its stop no longer
/// counts as unexpected, and so does not fail the test.
pub(crate) fn wait_until_off(
    network: &TestNetwork<'_>,
    node: &NetworkNode,
    deadline: Deadline<'_>,
) -> Result<bool> {
    // Nothing announces that a machine has stopped. The watchdog finds that out by polling
    // `Machine::ended` between two calls of this closure, and then marks the node as off.
    let is_off = network.watchdog.poll(deadline, || Ok((!node.is_on()).then_some(())))?.is_some();
    if is_off {
        node.state().unexpected_end = None;
    }
    Ok(is_off)
}
