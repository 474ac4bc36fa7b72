//! The script's calls that add, read and remove a watch on a machine.
//!
//! A *watch* is a breakpoint on a function or a source line, in all of the machine's processes.
//! Each time that a process gets there is a *hit*, and an *event* is the record of one hit. A watch
//! may *hold* the process, which then stays stopped until the script resumes it.
//!
//! The host reads the binary to work out the addresses and the values to read. The *monitor* then
//! carries the watch out. It is a process in the machine, which our agent there starts.

use serde_json::{Value, json};
use store_agent::AgentCommand;
use store_agent::monitoring::{self, HoldRequest, MonitorRequest};
use store_watch::{PlannedWatch, WatchRequest};

use super::machine_call::MachineCall;
use super::{CallResult, binaries};
use crate::protocol::call::WatchParameters;
use crate::watches::{TrackedWatch, WatchEnd, WatchEventId};

/// Answers `watch`, and returns the new watch's ID.
pub(super) fn add(call: &MachineCall<'_>, parameters: WatchParameters) -> CallResult {
    let node = call.node;
    if node.manifest.is_container() {
        return Err(call.machine_error(
            "a container has the host's kernel, in which a watch would see the host's processes; \
             set `virtualisation.backend = \"qemu\"`",
        ));
    }
    let WatchParameters { binary, place, capture, condition, suspend, at_return, once } =
        parameters;
    let (binary, path) = binaries::load_binary(call, &binary)?;
    let captures = capture.unwrap_or_default();
    let request = WatchRequest {
        place: &place,
        captures: &captures,
        condition: condition.as_deref(),
        at_return,
        suspends: suspend.is_some(),
    };
    let PlannedWatch { plan, stops } =
        binary.plan(&request).map_err(|reason| call.machine_error(&reason))?;

    // The record has to exist before the monitor can report the first hit.
    let record = TrackedWatch {
        binary: path.clone(),
        place,
        captures,
        stops,
        has_condition: condition.is_some(),
        once,
        ..TrackedWatch::default()
    };
    let id = {
        let mut table = node.log.watches.table();
        table.watches.push(record);
        table.watches.len() as u32 - 1
    };
    let watch = monitoring::Watch {
        id,
        path,
        plan,
        suspend,
        once,
        deny: node.manifest.unwatchable_programs.clone(),
    };
    if let Err(error) = call.perform(AgentCommand::Monitor(MonitorRequest::Add(watch.into()))) {
        // If the call has timed out or was cancelled, the monitor may still set the watch.
        if let Some(machine) = node.machine() {
            machine.agent().send_without_reply(AgentCommand::Monitor(MonitorRequest::Remove(id)));
        }
        node.log.watches.end(id, WatchEnd::Refused);
        return Err(error);
    }
    Ok(id.into())
}

/// Answers `watch_count`.
pub(super) fn count_hits(call: &MachineCall<'_>, id: u32) -> CallResult {
    fetch_pending_hits(call, id)?;
    let watch = &call.node.log.watches.table().watches[id as usize];
    Ok(json!({ "count": watch.hit_count, "lost": watch.lost_count }))
}

/// Answers `watch_events`.
pub(super) fn list_events(call: &MachineCall<'_>, id: u32) -> CallResult {
    fetch_pending_hits(call, id)?;
    let watch = &call.node.log.watches.table().watches[id as usize];
    Ok((0..watch.events.len()).map(|number| watch.event_json(number)).collect())
}

/// Answers `unwatch`.
pub(super) fn remove(call: &MachineCall<'_>, id: u32) -> CallResult {
    check_watch_exists(call, id)?;
    send_to_monitor(call, MonitorRequest::Remove(id))?;
    call.node.log.watches.end(id, WatchEnd::Removed);
    Ok(Value::Null)
}

/// Answers `resume_process`. It is not an error if the event's process has been resumed already.
pub(super) fn resume_process(
    call: &MachineCall<'_>,
    watch: u32,
    event_number: usize,
) -> CallResult {
    let event = WatchEventId { watch, number: event_number };
    if let Some(hold) = find_hold(call, event)? {
        send_to_monitor(call, MonitorRequest::Hold(hold, HoldRequest::Resume))?;
    }
    call.node.log.watches.table().holds.remove(&event);
    Ok(Value::Null)
}

/// Returns the number by which the monitor knows the process that an event holds, or `None` if that
/// process has been resumed. Fails if the event has never held a process.
pub(super) fn find_hold(call: &MachineCall<'_>, event: WatchEventId) -> CallResult<Option<u32>> {
    check_watch_exists(call, event.watch)?;
    let table = call.node.log.watches.table();
    let hit = table.watches[event.watch as usize].events.get(event.number);
    if hit.is_none_or(|hit| hit.hold.is_none()) {
        return Err(call.machine_error(
            "that event did not suspend its process; its watch needs suspend=True",
        ));
    }
    Ok(table.holds.get(&event).copied())
}

/// Waits until all hits of a watch so far have reached the host.
fn fetch_pending_hits(call: &MachineCall<'_>, id: u32) -> CallResult<()> {
    check_watch_exists(call, id)?;
    let is_active = call.node.log.watches.table().watches[id as usize].end.is_none();
    if is_active && !call.node.is_paused() {
        send_to_monitor(call, MonitorRequest::Flush)?;
    }
    Ok(())
}

fn check_watch_exists(call: &MachineCall<'_>, id: u32) -> CallResult<()> {
    if id as usize >= call.node.log.watches.table().watches.len() {
        return Err(call.machine_error(&format!("it has no watch {id}")));
    }
    Ok(())
}

/// Sends a request to the monitor. If the machine is off, its watches have ended, so nothing is
/// sent.
fn send_to_monitor(call: &MachineCall<'_>, monitor_request: MonitorRequest) -> CallResult<()> {
    call.network.watchdog.check()?;
    if call.node.is_on() {
        call.perform(AgentCommand::Monitor(monitor_request))?;
    }
    Ok(())
}
