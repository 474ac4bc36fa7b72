//! Answers those calls of a test's Python script that stay open and exchange bytes with a machine:
//! terminals and TCP connections. The script writes to such a call with the separate call `input`.
//!
//! The bytes pass through the *agent*, which is our program inside the machine.

use std::time::Duration;

use serde_json::Value;
use store_agent::{AgentCommand, CommandInput, TerminalSize};
use store_vmimage::PortForward;

use super::machine_call::MachineCall;
use super::{CallContext, CallResult, OpenCall};
use crate::network::agent::{RequestEnd, RequestEvent};
use crate::port_forwarding::{Tunnel, connect_command};

/// What a script can give to a call that is open.
pub(crate) enum CallInput {
    /// No bytes mean the end of the input.
    Bytes(Vec<u8>),
    /// The new size of the call's terminal.
    Resize(TerminalSize),
}

/// Answers `input` and `resize`. The result says whether `receiver` has taken the input. The result
/// is `false` if the receiving call has ended. `receiver` is `None` if that call is no longer open.
pub(crate) fn send_input(
    context: &CallContext<'_>,
    receiver: Option<&OpenCall>,
    input: CallInput,
    timeout: Option<Duration>,
) -> CallResult {
    let Some(receiver) = receiver else { return Ok(false.into()) };
    let deadline = context.deadline(timeout);
    // The receiving call may not have sent its request to the agent yet, for example while its
    // machine boots.
    let target =
        context.network.watchdog.wait_for_change(deadline, || Ok(receiver.input_target.get()))?;
    let Some(Some(target)) = target else { return Ok(false.into()) };
    let command = match input {
        CallInput::Bytes(bytes) => AgentCommand::Write { to: target.request_id, bytes },
        CallInput::Resize(window) => AgentCommand::Resize(target.request_id, window),
    };
    let end = context.network.agent(&target.node).send(command, deadline)?;
    Ok(matches!(end, RequestEnd::Done(_)).into())
}

/// Answers `terminal`, which runs a command on a pseudo-terminal and returns its status.
pub(super) fn terminal(
    call: &MachineCall<'_>,
    command: String,
    rows: u16,
    columns: u16,
) -> CallResult {
    let input = CommandInput::Terminal(TerminalSize { rows, columns });
    let status = call.request_status(AgentCommand::Execute { line: command, input }, |event| {
        match event {
            RequestEvent::Sent(request_id) => call.direct_input_to(request_id),
            RequestEvent::Output(_, bytes) => call.context.send_output(bytes),
            RequestEvent::Idle => {}
        }
        Ok(())
    })?;
    Ok(status.into())
}

/// Answers `forward_port`, and returns the port on the host that leads to the machine's `port`.
pub(super) fn forward_port(
    call: &MachineCall<'_>,
    host_port: u16,
    port: u16,
    address: Option<String>,
) -> CallResult {
    let forward = PortForward { host: host_port, guest: port, address };
    Ok(call.network.port_forwards.add(call.node, &forward, call.network.log)?.into())
}

/// Answers `host_port`, and returns the port on the host that leads to the machine's `port`.
pub(super) fn host_port(call: &MachineCall<'_>, port: u16) -> CallResult {
    match call.network.port_forwards.find(call.node.machine_id, port) {
        Some(host_port) => Ok(host_port.into()),
        None => forward_port(call, 0, port, None),
    }
}

/// Answers `connect`, which opens a TCP connection inside the machine. The call lasts until the
/// other end closes the connection, or until the call is cancelled.
pub(super) fn connect(call: &MachineCall<'_>, port: u16, address: Option<&str>) -> CallResult {
    let machine = call.node.machine().ok_or_else(|| call.machine_error("it is off"))?;
    let tunnel = Tunnel::open(machine.as_ref(), connect_command(call.node, address, port))
        .ok_or_else(|| call.machine_error("nothing listens on that port"))?;
    call.direct_input_to(tunnel.id());
    loop {
        let mut has_read = false;
        call.request(AgentCommand::Read(tunnel.id()), |event| {
            if let RequestEvent::Output(_, bytes) = event
                && !bytes.is_empty()
            {
                has_read = true;
                call.context.send_output(bytes);
            }
            Ok(())
        })?;
        if !has_read {
            return Ok(Value::Null);
        }
    }
}
