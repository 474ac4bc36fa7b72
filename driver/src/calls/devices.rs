//! The script's calls that use a machine's keyboard, screen and serial console, and QEMU's events.

use std::time::Duration;

use serde_json::Value;
use store_agent::AgentCommand;

use super::CallResult;
use super::machine_call::MachineCall;
use crate::deadline::Deadline;

/// How long to wait after a key for the guest to show that it has caught up.
const KEY_TIMEOUT: Duration = Duration::from_secs(2);

/// Answers `send_key` and `send_chars`. Each key is a character, or a name such as `ctrl-alt-f2`.
pub(super) fn press_keys(
    call: &MachineCall<'_>,
    keys: impl IntoIterator<Item = String>,
    delay_seconds: Option<f64>,
) -> CallResult {
    require_screen(call)?;
    let delay = Duration::try_from_secs_f64(delay_seconds.unwrap_or(0.0)).unwrap_or_default();
    // The agent is our program inside the machine. A system that the test has installed on a disk
    // might not be running the agent.
    let has_agent = call.node.state().boot_disk.is_none();
    for key in keys {
        call.use_device(|machine| machine.press(&key))?;
        // The keyboard drops keys if the guest is too slow. The agent's answer to a ping shows that
        // the guest keeps up.
        if has_agent {
            call.network.agent(call.node).send(AgentCommand::Ping, Deadline::after(KEY_TIMEOUT))?;
        }
        call.network.watchdog.sleep(Deadline::after(delay))?;
    }
    Ok(Value::Null)
}

/// Answers `screenshot`, whose output is a PNG file.
pub(super) fn screenshot(call: &MachineCall<'_>) -> CallResult {
    require_screen(call)?;
    let png = call.use_device(|machine| machine.screenshot())?;
    call.context.send_output(&png);
    Ok(Value::Null)
}

/// Answers `read_console`. The machine's console output and its systemd journal are kept as one
/// text. This waits until that text extends past the byte offset `position`, sends the new text as
/// the call's output, and returns the offset of its end.
pub(super) fn read_console(call: &MachineCall<'_>, position: usize) -> CallResult {
    let new_text = call.network.watchdog.wait_for_change(call.deadline, || {
        let (text, end) = call.node.log.read_transcript(position);
        Ok(if text.is_empty() { None } else { Some((text, end)) })
    })?;
    let (text, end) = new_text.unwrap_or((Vec::new(), position));
    call.context.send_output(&text);
    Ok(end.into())
}

/// Answers `next_event` with QEMU's next QMP event, or with `null` at the deadline.
pub(super) fn next_qmp_event(call: &MachineCall<'_>) -> CallResult {
    let machine = call.node.machine().ok_or_else(|| call.machine_error("it is off"))?;
    Ok(call.network.watchdog.wait_for_change(call.deadline, || Ok(machine.next_event()))?.into())
}

fn require_screen(call: &MachineCall<'_>) -> CallResult<()> {
    if call.node.has_screen() {
        return Ok(());
    }
    Err(call.machine_error(if call.node.manifest.is_container() {
        "a container has no screen and no keyboard; set `virtualisation.backend = \"qemu\"`"
    } else {
        "it has no screen and no keyboard; set `virtualisation.graphics = true`"
    }))
}
