//! The script's calls that switch machines on and off, pause them, and set their clocks.

use std::time::Duration;

use serde_json::Value;
use store_agent::AgentCommand;

use super::machine_call::MachineCall;
use super::{CallContext, CallError, CallResult};
use crate::network::{measurements, power, run_in_parallel};
use crate::node::NetworkNode;

/// Answers `start`, which boots the named machines in parallel.
pub(super) fn start(
    context: &CallContext<'_>,
    names: &[String],
    boot_from: Option<&str>,
    allow_reboot: bool,
) -> CallResult {
    let network = context.network;
    let nodes = names.iter().map(|name| context.node(name)).collect::<CallResult<Vec<_>>>()?;
    network.watchdog.check()?;
    for node in &nodes {
        if let Some(boot_from) = boot_from {
            let boot_disk = find_boot_disk(node, boot_from)?;
            let mut state = node.state();
            if state.machine.is_some() && boot_disk != state.boot_disk {
                return Err(CallError::Machine(format!(
                    "{}: it is on; shutdown() it first",
                    node.name()
                )));
            }
            state.boot_disk = boot_disk;
        }
        node.state().may_reboot |= allow_reboot;
    }
    let line = context.open_call.line;
    run_in_parallel(nodes, |node| power::start(network, node, line))?;
    Ok(Value::Null)
}

/// Returns the index of the extra disk that has this name in the machine, such as "/dev/vdb".
/// Returns `None` for the name "store", which stands for the normal boot.
fn find_boot_disk(node: &NetworkNode, name: &str) -> CallResult<Option<usize>> {
    if name == "store" {
        return Ok(None);
    }
    let count = node.manifest.hardware.empty_disks.len();
    let disk_names: Vec<_> =
        ('b'..='z').take(count).map(|letter| format!("/dev/vd{letter}")).collect();
    match disk_names.iter().position(|disk_name| disk_name == name) {
        Some(index) => Ok(Some(index)),
        None => Err(CallError::Machine(format!(
            "{}: it cannot boot from '{name}', only from 'store' and from its \
             virtualisation.emptyDiskImages: {disk_names:?}",
            node.name()
        ))),
    }
}

pub(super) fn shut_down(call: &MachineCall<'_>) -> CallResult {
    // Python and Node.js lose their coverage counts when a signal kills them.
    measurements::fetch_counters(call.network, call.node)?;
    if !power::shut_down(call.network, call.node, call.deadline)? {
        return Err(still_on_error(call));
    }
    Ok(Value::Null)
}

pub(super) fn reboot(call: &MachineCall<'_>) -> CallResult {
    shut_down(call)?;
    power::start(call.network, call.node, call.context.open_call.line)?;
    Ok(Value::Null)
}

pub(super) fn wait_for_shutdown(call: &MachineCall<'_>) -> CallResult {
    if !power::wait_until_off(call.network, call.node, call.deadline)? {
        return Err(still_on_error(call));
    }
    Ok(Value::Null)
}

/// Cuts the machine's power, after fetching the measurements that are still in its RAM: coverage
/// counters, and the hits of watches, which are the script's breakpoints.
pub(super) fn crash(call: &MachineCall<'_>) -> CallResult {
    measurements::flush_watches(call.network, call.node)?;
    measurements::fetch_counters(call.network, call.node)?;
    // A kernel panic that has come before the power cut still fails the test.
    call.network.watchdog.check()?;
    call.node.kill();
    call.node.log.jobs.record_power_cut();
    Ok(Value::Null)
}

pub(super) fn pause(call: &MachineCall<'_>) -> CallResult {
    // Coverage counters and the hits of watches are normally fetched at the end of each step, which
    // is one of the pieces in which a test's Python is written. A paused machine could not send them
    // then.
    measurements::flush_watches(call.network, call.node)?;
    measurements::fetch_counters(call.network, call.node)?;
    call.node.log.watches.table().reset_clock_offset();
    // Ethernet frames for a paused machine wait in the virtual switch, where a snapshot can save
    // them.
    call.network.switch.hold(&[call.node.machine_id]);
    call.use_device(|machine| machine.set_paused(true))?;
    call.node.state().is_paused = true;
    Ok(Value::Null)
}

pub(super) fn resume(call: &MachineCall<'_>) -> CallResult {
    call.node.log.watches.table().reset_clock_offset();
    call.use_device(|machine| machine.set_paused(false))?;
    call.node.state().is_paused = false;
    call.network.switch.release(&[call.node.machine_id]);
    Ok(Value::Null)
}

pub(super) fn set_clock(call: &MachineCall<'_>, seconds_since_1970: f64) -> CallResult {
    if call.node.manifest.is_container() {
        return Err(call.machine_error(
            "a container has the host's clock; set `virtualisation.backend = \"qemu\"`",
        ));
    }
    let Ok(time) = Duration::try_from_secs_f64(seconds_since_1970) else {
        return Err(call.machine_error("its clock cannot be set to a time before 1970"));
    };
    call.perform(AgentCommand::SetClock(time))?;
    Ok(Value::Null)
}

fn still_on_error(call: &MachineCall<'_>) -> CallError {
    call.assertion_error(&format!("it did not go off in time{}", call.node.log.quote_console()))
}
