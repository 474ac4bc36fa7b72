//! Carries out the calls that a test script makes on its machines and its network.
//!
//! This module passes each call to the submodule for its topic, and records the call in the log and
//! the report. `docs/guides/scripts.md` describes the calls for users.

mod binaries;
mod commands;
mod devices;
mod event_waits;
mod faults;
mod lcov;
mod machine_call;
mod not_run;
mod power;
mod probes;
mod services;
mod streams;
mod watches;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde_json::Value;
use store_agent::JobAction;
use store_core::{CancellationToken, Error};

use self::commands::ExpectedStatus;
use self::machine_call::MachineCall;
use self::services::PortState;
pub(crate) use self::streams::{CallInput, send_input};
use crate::deadline::Deadline;
use crate::network::{self, TestNetwork};
use crate::node::NetworkNode;
use crate::protocol::AnswerWriter;
use crate::protocol::call::{MachineAction, MachineTarget, NetworkCall};

/// Carries out a call on the network as a whole.
pub(crate) fn answer_network_call(context: &CallContext<'_>, call: NetworkCall) -> CallResult {
    match call {
        NetworkCall::Start { machines, boot_from, allow_reboot } => {
            power::start(context, &machines, boot_from.as_deref(), allow_reboot)
        }
        NetworkCall::Partition { groups } => faults::partition(context, &groups),
        NetworkCall::Cut { groups } => faults::cut(context, &groups),
        NetworkCall::Delay { ms, jitter_ms, groups } => {
            faults::delay(context, &groups, ms, jitter_ms)
        }
        NetworkCall::Loss { share, groups } => faults::loss(context, &groups, share),
        NetworkCall::Heal => context.record("", "", || {
            context.network.switch.heal();
            Ok(Value::Null)
        }),
        NetworkCall::Capture => context.record("", "", || {
            context.network.start_capture();
            Ok(Value::Null)
        }),
        NetworkCall::WaitForPacket(query) => faults::wait_for_packet(context, &query),
        NetworkCall::WaitForEvents { watches, mode, timeout } => {
            event_waits::wait_for_events(context, &watches, mode, timeout)
        }
    }
}

/// Carries out a call on one machine, which is booted first if the call needs it. `subject` is what
/// the log and the report show of the call's parameters.
pub(crate) fn answer_machine_call(
    context: &CallContext<'_>,
    target: &MachineTarget,
    action: MachineAction,
    subject: &str,
) -> CallResult {
    let node = context.node(&target.machine)?;
    if action.starts_machine() {
        context.network.watchdog.check()?;
        node.check_expected_stop()?;
        network::power::start(context.network, node, context.open_call.line)?;
    }
    // The call's timeout does not include the boot.
    let call = MachineCall::new(context, node, target.timeout);
    context.record(node.name(), subject, || run_action(&call, action))
}

fn run_action(call: &MachineCall<'_>, action: MachineAction) -> CallResult {
    use MachineAction as Action;
    match action {
        Action::Execute(command) => commands::execute(call, &command),
        Action::Spawn(command) => commands::spawn(call, &command),
        Action::Succeed(command) => commands::expect(call, &command, ExpectedStatus::Success),
        Action::Fail(command) => commands::expect(call, &command, ExpectedStatus::Failure),
        Action::WaitUntilSucceeds(command) => {
            commands::wait_until(call, &command, ExpectedStatus::Success)
        }
        Action::WaitUntilFails(command) => {
            commands::wait_until(call, &command, ExpectedStatus::Failure)
        }
        Action::Terminal { command, rows, columns } => {
            streams::terminal(call, command, rows, columns)
        }
        Action::ImportLcov { path, source } => lcov::import(call, &path, source.as_deref()),
        Action::ImportJunit { path } => commands::import_junit(call, &path),

        Action::WaitForOpenPort { address, port } => {
            services::wait_for_port(call, address, port, PortState::Open)
        }
        Action::WaitForClosedPort { address, port } => {
            services::wait_for_port(call, address, port, PortState::Closed)
        }
        Action::WaitForOpenUnixSocket { path, datagram } => {
            services::wait_for_unix_socket(call, path, datagram)
        }
        Action::WaitForFile { path } => services::wait_for_file(call, path),
        Action::WaitForUnit { unit, user } => services::wait_for_unit(call, unit, user),
        Action::WaitForJob { job, user } => services::wait_for_job(call, job, user),
        Action::StartJob { job, user } => services::control_job(call, &job, user, JobAction::Start),
        Action::StopJob { job, user } => services::control_job(call, &job, user, JobAction::Stop),
        Action::KillJob { job, signal, user } => services::kill_job(call, &job, user, signal),

        // The machine has been started already.
        Action::PowerOn => Ok(Value::Null),
        Action::IsUp => Ok(call.node.is_on().into()),
        Action::Shutdown => power::shut_down(call),
        Action::Reboot => power::reboot(call),
        Action::Crash => power::crash(call),
        Action::WaitForShutdown => power::wait_for_shutdown(call),
        Action::Pause => power::pause(call),
        Action::Resume => power::resume(call),
        Action::SetClock { time } => power::set_clock(call, time),

        Action::Block => call.use_device(|machine| machine.set_link(false)).map(Value::from),
        Action::Unblock => call.use_device(|machine| machine.set_link(true)).map(Value::from),
        Action::SendKey { key, delay } => devices::press_keys(call, [key], delay),
        Action::SendChars { text, delay } => {
            devices::press_keys(call, text.chars().map(String::from), delay)
        }
        Action::Screenshot => devices::screenshot(call),
        Action::SendConsole { text } => {
            call.use_device(|machine| machine.type_on_console(text.as_bytes())).map(Value::from)
        }
        Action::ReadConsole { from } => devices::read_console(call, from),
        Action::SendMonitorCommand { command } => {
            call.use_device(|machine| machine.monitor(&command)).map(Value::from)
        }
        Action::NextEvent => devices::next_qmp_event(call),

        Action::ForwardPort { host_port, port, address } => {
            streams::forward_port(call, host_port, port, address)
        }
        Action::HostPort { port } => streams::host_port(call, port),
        Action::Connect { port, address } => streams::connect(call, port, address.as_deref()),

        Action::Functions(listing) => binaries::list_functions(call, &listing),
        Action::Variables(listing) => binaries::list_variables(call, &listing),
        Action::Types(listing) => binaries::list_types(call, &listing),
        Action::Lines(listing) => binaries::list_lines(call, &listing),
        Action::Watch(watch) => watches::add(call, watch),
        Action::WatchCount { watch } => watches::count_hits(call, watch),
        Action::WatchEvents { watch } => watches::list_events(call, watch),
        Action::Unwatch { watch } => watches::remove(call, watch),
        Action::Probe(probe) | Action::Backtrace(probe) | Action::ForceReturn(probe) => {
            probes::run(call, &probe)
        }
        Action::ResumeProcess { watch, event } => watches::resume_process(call, watch, event),
    }
}

/// The result of a call, which by default is the JSON that the script gets.
pub(crate) type CallResult<T = Value> = Result<T, CallError>;

/// Why a call has no result.
pub(crate) enum CallError {
    /// What the script asked to have checked is not true. Python raises `RequestedAssertionFailed`.
    Assertion(String),
    /// Like `Assertion`, for a command that had to succeed. The script also gets the end of the
    /// command's standard error, so that it can word an error of its own.
    CommandFailed { message: String, stderr: String },
    /// The call could not be carried out. Python raises `MachineError`.
    Machine(String),
    /// The test is over, and the script cannot catch this error.
    Fatal(Error),
}

impl CallError {
    fn message(&self) -> &str {
        match self {
            Self::Assertion(message)
            | Self::CommandFailed { message, .. }
            | Self::Machine(message) => message,
            Self::Fatal(error) => &error.message,
        }
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// A call that has not been answered yet. Other calls use this to cancel it or to give it input.
pub(crate) struct OpenCall {
    /// The ID that the script's Python process has given to the call's request.
    pub id: Value,
    /// The line of the script that makes the call.
    pub line: Option<usize>,
    pub cancellation: CancellationToken,
    /// Where the call's input goes. It is unset until that is known, and holds `None` if the call
    /// has ended without taking input.
    input_target: OnceLock<Option<InputTarget>>,
}

/// The request that takes a call's input. The request was sent to the *agent*, which is our program
/// inside the machine `node`.
struct InputTarget {
    node: Arc<NetworkNode>,
    request_id: u32,
}

impl OpenCall {
    pub(crate) fn new(id: Value, line: Option<usize>) -> Self {
        Self { id, line, cancellation: CancellationToken::new(), input_target: OnceLock::new() }
    }
}

/// What every call has to work with, whatever its parameters are.
pub(crate) struct CallContext<'a> {
    pub network: &'a TestNetwork<'a>,
    /// The method's name in the protocol, for messages and for the report.
    pub method: &'a str,
    /// Whether the call is left out of the log and the report, because it is only one part of what
    /// the script has called.
    pub is_quiet: bool,
    pub open_call: &'a OpenCall,
    pub answers: &'a AnswerWriter<'a>,
}

impl<'a> CallContext<'a> {
    /// Marks this call as taking no input, which wakes any `input` call that is waiting to write to
    /// it.
    pub(crate) fn close_input(&self) {
        self.set_input_target(None);
    }

    /// Sets where this call's input goes. Only the first target that is set counts.
    fn set_input_target(&self, target: Option<InputTarget>) {
        if self.open_call.input_target.set(target).is_ok() {
            self.network.watchdog.changes.notify();
        }
    }

    /// Sends bytes to the script, ahead of the call's result.
    fn send_output(&self, bytes: &[u8]) {
        self.answers.send_output(&self.open_call.id, bytes);
    }

    fn node(&self, name: &str) -> CallResult<&'a Arc<NetworkNode>> {
        self.network
            .node(name)
            .ok_or_else(|| CallError::Machine(format!("there is no machine '{name}'")))
    }

    /// Returns the deadline that is `timeout` from now. Cancelling the call makes the deadline pass
    /// at once.
    fn deadline(&self, timeout: Option<Duration>) -> Deadline<'a> {
        timeout.map_or(Deadline::NEVER, Deadline::after).cancelled_by(&self.open_call.cancellation)
    }

    /// Does `work`, and records it in the log and the report unless the call is quiet. `machine` is
    /// empty if the call belongs to no single machine.
    fn record(
        &self,
        machine: &str,
        subject: &str,
        work: impl FnOnce() -> CallResult,
    ) -> CallResult {
        if self.is_quiet {
            return work();
        }
        let entry = self.network.timeline.begin(machine, self.method, subject, self.open_call.line);
        let result = work();
        self.network.timeline.end(entry, result.as_ref().err().map(CallError::message));
        result
    }
}
