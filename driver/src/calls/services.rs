//! A test script's calls that wait for ports, files and services on a machine, and that control
//! services.
//!
//! A *job* is a program from the machine's option `jobs`. If the machine has systemd, each job is a
//! systemd service. Otherwise the *agent*, our program inside the machine, is the machine's init
//! and runs the jobs itself. In both cases, the agent holds a job back until its dependencies are ready.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Value, json};
use store_agent::{
    AgentCommand, CommandInput, Condition, Job, JobAction, JobProgress, JobStarter, Stream,
};

use super::CallResult;
use super::commands::{self, CommandRunner, ExpectedStatus, shell_quote};
use super::machine_call::MachineCall;
use crate::logs::append_to_tail;
use crate::network::agent::{RequestEnd, RequestEvent};
use crate::network::{jobs, measurements, power, run_in_parallel};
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
    // Python and Node.js lose their coverage counts when a signal kills them.
    if action != JobAction::Start {
        measurements::fetch_counters(call.network, call.node)?;
    }
    match (find_agent_job(call, name, user.as_deref())?, action) {
        (Some(job), JobAction::Start) if job.started_by != JobStarter::Systemd => {
            return start_agent_job(call, job);
        }
        (Some(job), _) if !call.node.has_systemd() => {
            call.perform(AgentCommand::Job(job.name.clone(), action))?;
            if action == JobAction::Stop {
                call.node.log.jobs.clear_failure(&job.name);
            }
            call.node.log.jobs.expect_failure(&job.name);
            return Ok(json!({ "status": 0, "output": "" }));
        }
        // The job may still be waiting for its dependencies, which only the agent knows about.
        (Some(job), JobAction::Stop) => {
            call.perform(AgentCommand::Job(job.name.clone(), action))?;
        }
        _ => {}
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

/// Has the agent start a job, after booting the machines that the job waits for. For a oneshot job, this
/// waits for the job's end, and the result has its exit status.
fn start_agent_job(call: &MachineCall<'_>, job: &Job) -> CallResult {
    let network = call.network;
    let line = call.context.open_call.line;
    run_in_parallel(jobs::awaited_nodes(network, job), |node| power::start(network, node, line))?;
    let log = &call.node.log;
    let name = &job.name;
    log.jobs.clear_failure(name);
    let status =
        call.request_status(AgentCommand::Job(name.clone(), JobAction::Start), |_| Ok(()))?;
    if status.ok_or_else(|| call.unfinished_error())? == 0 {
        return Ok(json!({ "status": 0, "output": "" }));
    }
    let (status, output) = match log.jobs.progress(name) {
        JobProgress::Failed { reason, has_started: true, .. } => {
            // With systemd, the exit status comes through the journal, and may arrive later.
            let deadline = call.context.deadline(Some(UNIT_STATE_TIMEOUT));
            let failure = network.watchdog.poll(deadline, || Ok(log.jobs.last_failure(name)))?;
            failure.map_or((1, reason), |(status, text)| (status, format!("the job {name} {text}")))
        }
        JobProgress::Failed { reason, .. } => (1, reason),
        _ => (1, format!("the job {name} was stopped")),
    };
    Ok(json!({ "status": status, "output": output, "oneshot": true }))
}

fn wait_for_service(
    call: &MachineCall<'_>,
    name: String,
    user: Option<String>,
    may_have_ended: bool,
) -> CallResult {
    let mut problem = format!("{name} did not start");
    let condition = match find_agent_job(call, &name, user.as_deref())? {
        Some(job) => {
            if job.oneshot || job.ready.is_some() {
                problem = format!("{name} did not become ready");
            }
            Condition::Job { name: job.name.clone(), may_have_ended }
        }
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

/// Returns the job with this name if the agent knows it. Returns `None` if the name is only systemd's
/// business. Fails if the machine has neither systemd nor such a job.
fn find_agent_job<'a>(
    call: &MachineCall<'a>,
    name: &str,
    user: Option<&str>,
) -> CallResult<Option<&'a Job>> {
    let declared = find_declared_job(call, name);
    let job = call.node.manifest.setup.jobs.iter().find(|job| Some(job.name.as_str()) == declared);
    if call.node.has_systemd() {
        // A user's service manager has no jobs, and neither has a system that boots from its own disk.
        return Ok(job.filter(|_| user.is_none() && call.node.state().boot_disk.is_none()));
    }
    if job.is_some() {
        return Ok(job);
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
    // The agent's latest reason why a job's ready check fails.
    let mut detail = String::new();
    loop {
        let on_event = |event: RequestEvent<'_>| {
            if let RequestEvent::Output(_, reason) = event {
                detail = format!(": {}", String::from_utf8_lossy(reason));
            }
            Ok(())
        };
        match call.request(AgentCommand::Wait(condition.clone()), on_event)? {
            RequestEnd::Done(_) => return Ok(Value::Null),
            RequestEnd::TimedOut => {
                match condition {
                    Condition::Job { name, .. } if detail.is_empty() => {
                        detail = jobs::describe_progress(&call.node.log.jobs.progress(name));
                    }
                    _ => detail += &describe_unit_state(call, condition)?,
                }
                return Err(call.timeout_error(problem, &detail));
            }
            // The agent gives up on a service that has failed.
            RequestEnd::Refused(reason) if is_service => {
                if let Condition::Job { name, .. } = condition {
                    call.node.log.jobs.expect_failure(name);
                }
                return Err(call.assertion_error(&reason));
            }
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
