//! A test script's calls that wait for ports, files and services on a machine, and that control
//! services.
//!
//! A *job* is a program from the machine's option `jobs`. If the machine has systemd, each job is a
//! systemd service. Otherwise the *agent*, our program inside the machine, is the machine's init
//! and runs the jobs itself.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Value, json};
use store_agent::{AgentCommand, CommandInput, Condition, JobAction, Stream};

use super::CallResult;
use super::commands::{self, CommandRunner, ExpectedStatus, shell_quote};
use super::machine_call::MachineCall;
use crate::logs::append_to_tail;
use crate::network::agent::{RequestEnd, RequestEvent};
use crate::protocol::call::{CommandParameters, PortParameter, SignalParameter};

/// How long systemd may take to report the state of a unit for which a wait has timed out.
const UNIT_STATE_TIMEOUT: Duration = Duration::from_secs(5);

/// Says whether a TCP port accepts connections.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PortState {
    Open,
    Closed,
}

/// Waits until a port, as the machine sees it, has the given state. `address` defaults to
/// `localhost`.
pub(super) fn wait_for_port(
    call: &MachineCall<'_>,
    address: Option<String>,
    port: PortParameter,
    state: PortState,
) -> CallResult {
    let host = address.unwrap_or("localhost".into());
    let port = match port {
        PortParameter::Number(number) => number,
        PortParameter::Text(text) => text
            .parse()
            .map_err(|_| call.machine_error(&format!("'{text}' is not a port number")))?,
    };
    let open = state == PortState::Open;
    let problem = format!("port {port} of {host} did not {}", if open { "open" } else { "close" });
    wait_for(call, &Condition::Port { host, port, open }, &problem)
}

pub(super) fn wait_for_unix_socket(
    call: &MachineCall<'_>,
    path: String,
    datagram: bool,
) -> CallResult {
    let problem = format!("nothing listened on {path}");
    wait_for(call, &Condition::UnixSocket { path, datagram }, &problem)
}

/// Waits until a file exists. `path` may be a glob pattern.
pub(super) fn wait_for_file(call: &MachineCall<'_>, path: String) -> CallResult {
    if path.contains(['*', '?', '[']) {
        // The agent does not expand patterns, so bash has to.
        let command = format!("test -e {0} || compgen -G {0}", shell_quote(&path));
        CommandRunner::new(call).repeat_until(&command, ExpectedStatus::Success)?;
        return Ok(Value::Null);
    }
    let problem = format!("{path} did not appear");
    wait_for(call, &Condition::File(path), &problem)
}

/// Waits until a systemd unit is active. Without systemd, the unit has to be one of the jobs.
pub(super) fn wait_for_unit(
    call: &MachineCall<'_>,
    name: String,
    user: Option<String>,
) -> CallResult {
    if find_declared_job(call, &name).is_none() {
        call.require_systemd()?;
    }
    wait_for_service(call, name, user, false)
}

/// Like [`wait_for_unit`], but a job that has already ended successfully counts too.
pub(super) fn wait_for_job(
    call: &MachineCall<'_>,
    name: String,
    user: Option<String>,
) -> CallResult {
    let may_have_ended = find_declared_job(call, &name).is_some();
    wait_for_service(call, name, user, may_have_ended)
}

pub(super) fn kill_job(
    call: &MachineCall<'_>,
    name: &str,
    user: Option<String>,
    signal: SignalParameter,
) -> CallResult {
    match signal {
        SignalParameter::Number(number) => control_job(call, name, user, JobAction::Signal(number)),
        SignalParameter::Unknown(given) => {
            Err(call.machine_error(&format!("there is no signal {given}")))
        }
    }
}

/// Starts, stops or signals a job or a systemd unit.
pub(super) fn control_job(
    call: &MachineCall<'_>,
    name: &str,
    user: Option<String>,
    action: JobAction,
) -> CallResult {
    if let Some(job) = find_agent_job(call, name)? {
        call.perform(AgentCommand::Job(job.to_owned(), action))?;
        if action == JobAction::Stop {
            call.node.log.clear_job_failure(job);
        }
        return Ok(json!({ "status": 0, "output": "" }));
    }
    let systemctl = match user {
        Some(user) => format!("systemctl --user --machine={}@.host", shell_quote(&user)),
        None => "systemctl".into(),
    };
    // Scripts that were written for NixOS pass further arguments of systemctl in the name.
    let arguments = name.split_whitespace().map(shell_quote).collect::<Vec<_>>().join(" ");
    let verb = match action {
        JobAction::Start => "start",
        JobAction::Stop => "stop",
        JobAction::Signal(signal) => {
            let command = format!(
                "{systemctl} is-active {arguments} && {systemctl} kill --signal={signal} {arguments}"
            );
            CommandRunner::new(call).hidden().run_expecting(&command, ExpectedStatus::Success)?;
            return Ok(Value::Null);
        }
    };
    let command = format!("{systemctl} {verb} {arguments}");
    commands::execute(call, &CommandParameters { command, ..CommandParameters::default() })
}

fn wait_for_service(
    call: &MachineCall<'_>,
    name: String,
    user: Option<String>,
    may_have_ended: bool,
) -> CallResult {
    let problem = format!("{name} did not start");
    let condition = match find_agent_job(call, &name)? {
        Some(job) => Condition::Job { name: job.to_owned(), may_have_ended },
        None => {
            // The journal may lag behind a change that a command of the script has just made. Until
            // the script runs a command, the agent can trust the journal, and need not ask systemd.
            let is_untouched = !call.network.has_run_commands.load(Ordering::Relaxed);
            Condition::Unit { name, user, is_untouched, may_have_ended }
        }
    };
    wait_for(call, &condition, &problem)
}

/// Returns the machine's job that has this name, or whose systemd service has this name.
fn find_declared_job<'a>(call: &MachineCall<'a>, name: &str) -> Option<&'a str> {
    let mut jobs = call.node.manifest.jobs.iter().map(String::as_str);
    jobs.find(|job| *job == name || Some(*job) == name.strip_suffix(".service"))
}

/// Returns `None` if the machine has systemd. Otherwise returns the agent's job with this name, and
/// fails if there is no such job.
fn find_agent_job<'a>(call: &MachineCall<'a>, name: &str) -> CallResult<Option<&'a str>> {
    if call.node.has_systemd() {
        return Ok(None);
    }
    if let Some(job) = find_declared_job(call, name) {
        return Ok(Some(job));
    }
    let jobs = &call.node.manifest.jobs;
    let others = if jobs.is_empty() {
        "and the machine has no jobs".into()
    } else {
        format!("only {}", jobs.join(", "))
    };
    Err(call.machine_error(&format!("there is no job '{name}', {others}")))
}

/// Has the agent wait for a condition. If the machine reboots, the wait starts again. `problem` is
/// the start of the error message for a timeout.
fn wait_for(call: &MachineCall<'_>, condition: &Condition, problem: &str) -> CallResult {
    let is_service = matches!(condition, Condition::Job { .. } | Condition::Unit { .. });
    loop {
        match call.request(AgentCommand::Wait(condition.clone()), |_| Ok(()))? {
            RequestEnd::Done(_) => return Ok(Value::Null),
            RequestEnd::TimedOut => {
                return Err(call.timeout_error(problem, &describe_unit_state(call, condition)?));
            }
            // The agent gives up on a service that has failed.
            RequestEnd::Refused(reason) if is_service => return Err(call.assertion_error(&reason)),
            RequestEnd::Refused(reason) => return Err(call.machine_error(&reason)),
            RequestEnd::MachineOff => call.restart_machine()?,
        }
    }
}

/// If `condition` is about a system unit, returns that unit's state for the end of an error
/// message, such as ": it is activating (start)". Otherwise returns an empty text.
fn describe_unit_state(call: &MachineCall<'_>, condition: &Condition) -> CallResult<String> {
    let Condition::Unit { name, user: None, .. } = condition else { return Ok(String::new()) };
    if call.node.is_paused() {
        return Ok(String::new());
    }
    let line = format!("systemctl show -p LoadState,ActiveState,SubState -- {}", shell_quote(name));
    let command = AgentCommand::Execute { line, input: CommandInput::Nothing };
    let deadline = call.context.deadline(Some(UNIT_STATE_TIMEOUT));
    let mut output = Vec::new();
    call.network.agent(call.node).request(command, deadline, |event| {
        if let RequestEvent::Output(Stream::Stdout, bytes) = event {
            append_to_tail(&mut output, bytes);
        }
        Ok(())
    })?;
    let output = String::from_utf8_lossy(&output);
    let property = |prefix| output.lines().find_map(|line| line.strip_prefix(prefix));
    if property("LoadState=") == Some("not-found") {
        return Ok(": systemd has no such unit".into());
    }
    let state = property("ActiveState=").zip(property("SubState="));
    Ok(state.map_or(String::new(), |(active, sub)| format!(": it is {active} ({sub})")))
}
