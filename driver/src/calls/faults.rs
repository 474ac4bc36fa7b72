//! The calls of the script's object `net`, which wait for packets, and inject faults (lost or
//! delayed frames) in the virtual switch between the machines.
//!
//! A fault applies to the frames between machines of different *groups*. Each group is a list of
//! machines' names.

use std::time::Duration;

use serde_json::{Value, json};
use store_machine::{Fault, MachineId, PacketFilter};

use super::{CallContext, CallError, CallResult};
use crate::protocol::call::PacketQuery;

/// The IP protocols that a script can name, each with its numbers. "icmp" includes ICMPv6.
const PROTOCOLS: [(&str, &[u8]); 4] =
    [("tcp", &[6]), ("udp", &[17]), ("icmp", &[1, 58]), ("sctp", &[132])];
const MAX_DELAY_MS: f64 = 3_600_000.0;

/// Says in which directions a fault applies.
#[derive(Clone, Copy, PartialEq)]
enum FaultDirection {
    /// From each group to the groups that are listed after it.
    Forward,
    Both,
}

/// Drops all frames between the groups.
pub(super) fn partition(context: &CallContext<'_>, groups: &[Vec<String>]) -> CallResult {
    add_fault(context, groups, Fault::Cut, FaultDirection::Both, "")
}

/// Drops all frames from each group to the groups after it.
pub(super) fn cut(context: &CallContext<'_>, groups: &[Vec<String>]) -> CallResult {
    add_fault(context, groups, Fault::Cut, FaultDirection::Forward, "")
}

/// Delays each frame between the groups by `ms`, plus or minus up to `jitter_ms`.
pub(super) fn delay(
    context: &CallContext<'_>,
    groups: &[Vec<String>],
    ms: f64,
    jitter_ms: f64,
) -> CallResult {
    check_range(context, "ms", ms, MAX_DELAY_MS)?;
    check_range(context, "jitter_ms", jitter_ms, MAX_DELAY_MS)?;
    let fault = Fault::Delay {
        time: Duration::from_secs_f64(ms / 1000.0),
        jitter: Duration::from_secs_f64(jitter_ms / 1000.0),
    };
    add_fault(context, groups, fault, FaultDirection::Both, &format!(": {ms} ± {jitter_ms} ms"))
}

/// Drops the fraction `share`, from 0 to 1, of the frames between the groups.
pub(super) fn loss(context: &CallContext<'_>, groups: &[Vec<String>], share: f64) -> CallResult {
    check_range(context, "share", share, 1.0)?;
    add_fault(context, groups, Fault::Loss(share), FaultDirection::Both, &format!(": {share}"))
}

/// Waits until the switch has delivered a packet that matches `query`, and describes that packet.
pub(super) fn wait_for_packet(context: &CallContext<'_>, query: &PacketQuery) -> CallResult {
    let network = context.network;
    let machine_id_of = |name: &Option<String>| -> CallResult<Option<MachineId>> {
        let Some(name) = name else { return Ok(None) };
        Ok(Some(context.node(name)?.machine_id))
    };
    let filter = PacketFilter {
        from: machine_id_of(&query.source)?,
        to: machine_id_of(&query.to)?,
        port: query.port,
        protocols: query.protocol.as_deref().map(protocol_numbers).transpose()?,
    };
    let subject = describe_query(query);
    let deadline = context.deadline(query.timeout);
    context.record("", &subject, || {
        let found = network
            .watchdog
            .wait_for_change(deadline, || Ok(network.switch.take_packet(&filter)))?;
        let Some((from, to, packet)) = found else {
            let timeout = query.timeout.unwrap_or_default();
            return Err(CallError::Assertion(format!(
                "no packet came within {timeout:?} ({subject})"
            )));
        };
        Ok(json!({
            "source": network.nodes[from].name(),
            "to": network.nodes[to].name(),
            "protocol": protocol_name(packet.protocol),
            "source_address": packet.source,
            "address": packet.destination,
            "source_port": packet.ports.map(|(source_port, _)| source_port),
            "port": packet.ports.map(|(_, destination_port)| destination_port),
        }))
    })
}

/// Adds a fault between the groups. `detail` is appended to the groups' names in the log and the
/// report.
fn add_fault(
    context: &CallContext<'_>,
    groups: &[Vec<String>],
    fault: Fault,
    direction: FaultDirection,
    detail: &str,
) -> CallResult {
    // Each machine once, with the index of its group.
    let mut members: Vec<(MachineId, usize)> = Vec::new();
    for (group, names) in groups.iter().enumerate() {
        for name in names {
            let machine_id = context.node(name)?.machine_id;
            match members.iter().find(|(member, _)| *member == machine_id) {
                None => members.push((machine_id, group)),
                Some(&(_, earlier_group)) if earlier_group == group => {}
                Some(_) => {
                    let method = context.method;
                    return Err(CallError::Machine(format!(
                        "{name} is on both sides of a {method}"
                    )));
                }
            }
        }
    }
    let separator = if direction == FaultDirection::Both { " | " } else { " → " };
    let sides: Vec<_> = groups.iter().map(|names| names.join(", ")).collect();
    context.record("", &(sides.join(separator) + detail), || {
        for &(from, from_group) in &members {
            for &(to, to_group) in &members {
                if from_group < to_group
                    || (direction == FaultDirection::Both && from_group > to_group)
                {
                    context.network.switch.add_fault(from, to, fault);
                }
            }
        }
        Ok(Value::Null)
    })
}

/// Fails unless the parameter `name` is from 0 to `max`.
fn check_range(context: &CallContext<'_>, name: &str, value: f64, max: f64) -> CallResult<()> {
    if (0.0..=max).contains(&value) {
        return Ok(());
    }
    let method = context.method;
    Err(CallError::Machine(format!("the {name} of a {method} is from 0 to {max}, not {value}")))
}

/// Lists the conditions of a query, such as `protocol="tcp", port=80`.
fn describe_query(query: &PacketQuery) -> String {
    let conditions = [
        ("protocol", json!(query.protocol)),
        ("source", json!(query.source)),
        ("to", json!(query.to)),
        ("port", json!(query.port)),
    ];
    let given = conditions.iter().filter(|(_, value)| !value.is_null());
    given.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", ")
}

fn protocol_numbers(name: &str) -> CallResult<&'static [u8]> {
    match PROTOCOLS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
        Some((_, numbers)) => Ok(numbers),
        None => Err(CallError::Machine(format!("'{name}' is not tcp, udp, icmp or sctp"))),
    }
}

fn protocol_name(number: u8) -> String {
    match PROTOCOLS.iter().find(|(_, numbers)| numbers.contains(&number)) {
        Some((name, _)) => (*name).to_owned(),
        None => number.to_string(),
    }
}
