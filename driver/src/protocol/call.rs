//! The calls that a test script can make, as Rust types.
//!
//! A variant's name in snake case is the method's name in the protocol, and its fields are the
//! method's parameters. So renaming either changes the protocol, which `docs/reference/protocol.md`
//! specifies and the Python package in `driver/python` speaks.
//!
//! The *client* is the Python process that runs the script, or another tool. A *step* is one piece
//! of a test's Python: its setup script `testScript`, or a part of one of the scenarios (*cases*)
//! that follow it. A *fork* is a copy of the machines that is restored from a snapshot. Its Python
//! process first *replays* the earlier steps with recorded answers.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program in
//! a machine. Each time that a thread gets there is a *hit*. An *event* is the record of one hit. A
//! watch can *hold* the process, which keeps it stopped. A *probe* examines a held process with
//! gdb.

#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use store_agent::monitoring::Suspend;

use super::parameters::{self, ParameterError};

/// The parameters that the log and the report show of a call on a machine, in this order. The
/// client sends some of them only to be shown, such as the `text` of `set_clock`.
const SUBJECT_PARAMETERS: [&str; 12] = [
    "command",
    "unit",
    "job",
    "signal",
    "path",
    "port",
    "address",
    "key",
    "text",
    "binary",
    "place",
    "expression",
];

/// Linux's signals in the order of their numbers, from 1.
const SIGNAL_NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// Any call of a script. The calls are grouped by what answers them.
#[derive(Debug, PartialEq)]
pub(crate) enum ScriptCall {
    Flow(FlowCall),
    Session(SessionCall),
    Network(NetworkCall),
    Machine {
        target: MachineTarget,
        action: MachineAction,
        /// The call's main parameters as one text, for the log and the report.
        subject: String,
    },
}

/// Why a request is not a valid call.
#[derive(Debug, PartialEq)]
pub(crate) enum InvalidCall {
    /// The client gets this message as the call's error, and may go on.
    Rejected(String),
    /// A [`FlowCall`] is malformed for this reason. The test fails, because without that call the
    /// test can neither go on nor end.
    MalformedFlow(String),
}

impl ScriptCall {
    /// Interprets the method and the parameters of a request.
    pub(crate) fn parse(method: &str, params: &Value) -> Result<Self, InvalidCall> {
        match parameters::parse(method, params) {
            Ok(call) => return Ok(Self::Flow(call)),
            Err(ParameterError::UnknownMethod) => {}
            Err(error) => return Err(InvalidCall::MalformedFlow(error.to_string())),
        }
        if let Some(call) = parse_group(method, params)? {
            return Ok(Self::Session(call));
        }
        let names_machine = params.get("machine").is_some();
        if let Some(call) = parse_group::<NetworkCall>(method, params)? {
            // A call such as `heal` would affect all machines, and not just the one that was named.
            let lists_its_machines =
                matches!(call, NetworkCall::Start { .. } | NetworkCall::WaitForEvents { .. });
            if lists_its_machines || !names_machine {
                return Ok(Self::Network(call));
            }
        }
        if names_machine
            && let Some(target) = parse_group(method, params)?
            && let Some(action) = parse_group(method, params)?
        {
            return Ok(Self::Machine { target, action, subject: describe_subject(params) });
        }
        Err(InvalidCall::Rejected(unknown_call_message(method)))
    }
}

/// Returns the error message for a method that does not exist, or that cannot be used here.
pub(crate) fn unknown_call_message(method: &str) -> String {
    format!("there is no call '{method}' with these parameters")
}

/// Returns `None` if `T` is an enum that has no variant for `method`.
fn parse_group<T: DeserializeOwned>(
    method: &str,
    params: &Value,
) -> Result<Option<T>, InvalidCall> {
    match parameters::parse(method, params) {
        Ok(call) => Ok(Some(call)),
        Err(ParameterError::UnknownMethod) => Ok(None),
        Err(ParameterError::WrongParameter { name, cause }) => {
            Err(InvalidCall::Rejected(format!("{method} has a wrong {name}: {cause}")))
        }
        Err(ParameterError::UnsupportedType(message)) => Err(InvalidCall::Rejected(message)),
    }
}

fn describe_subject(params: &Value) -> String {
    let has_address = params.get("address").is_some();
    let mut words = Vec::new();
    for name in SUBJECT_PARAMETERS {
        match &params[name] {
            Value::Null => {}
            // The default address is not worth showing.
            Value::String(text) if has_address && text == "localhost" => {}
            Value::String(text) => words.push(text.clone()),
            value => words.push(value.to_string()),
        }
    }
    words.join(" ")
}

/// A call that moves the test on. No further request is read until it has been answered.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FlowCall {
    /// Ends a step of the test, and asks for the next.
    Next {
        /// If a fork would be unable to replay the step that has ended, the reason.
        #[serde(deserialize_with = "text_or_none")]
        obstacle: Option<String>,
    },
    /// Ends the test. It gets no answer.
    Finish { failure: Option<ScriptException> },
}

/// The client's description of why the script has failed.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct ScriptException {
    pub message: String,
    pub line: Option<usize>,
    /// Whether the script has a mistake that was found without running it.
    #[serde(default, rename = "syntax")]
    pub is_lint_error: bool,
    /// For such a mistake, its position in the list of step sequences that the client was to check.
    #[serde(default, rename = "case")]
    pub lint_position: usize,
    /// If a replay has made other calls than the original run, the index of the step that differed.
    /// `testScript` has the index 0.
    #[serde(rename = "diverged")]
    pub diverged_depth: Option<usize>,
}

/// A call about the connection, the log or the report. A field named `call` is the ID of another
/// open call.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SessionCall {
    /// Asks for the script, the machines' names and the mode, such as "check" or "debug".
    Describe,
    /// Gives the request's payload to another call as its input. An empty payload ends that input.
    Input {
        call: Value,
        #[serde(deserialize_with = "seconds")]
        timeout: Option<Duration>,
    },
    /// Changes the size of the terminal of another call.
    Resize {
        call: Value,
        rows: u16,
        columns: u16,
        #[serde(deserialize_with = "seconds")]
        timeout: Option<Duration>,
    },
    /// Ends another call as its timeout would.
    Cancel {
        call: Value,
    },
    /// Begins an entry of the report that spans several calls, such as a subtest.
    Begin {
        #[serde(rename = "on")]
        machine: String,
        #[serde(rename = "call")]
        name: String,
        subject: String,
    },
    /// Ends the entry whose number `begin` has returned.
    End {
        #[serde(rename = "step")]
        entry: u64,
        failure: Option<String>,
    },
    /// Runs OCR on the PNG file in the payload. Only a client of the command `store forks` may use
    /// this.
    ReadPicture {
        /// Selects one of the ways to prepare the picture, from 0.
        reading: u8,
        /// In seconds.
        timeout: Option<f64>,
    },
    /// Gives a fork of the command `store forks` the name under which coverage reports list it.
    NameFork {
        name: String,
    },
    ShowConsoles {
        shown: bool,
    },
    /// Shows a failure with what may explain it, before the client opens a prompt.
    Explain {
        message: String,
        /// The line of `testScript` that has failed.
        failed_line: Option<usize>,
    },
}

/// A call on the network as a whole. `groups` are lists of machines' names, and a fault applies
/// between machines of different groups.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NetworkCall {
    /// Boots machines in parallel.
    Start {
        machines: Vec<String>,
        /// "store", or a disk such as "/dev/vdb". With `None`, a machine boots as it did last.
        boot_from: Option<String>,
        #[serde(deserialize_with = "flag")]
        allow_reboot: bool,
    },
    /// Drops all frames in both directions.
    Partition {
        groups: Vec<Vec<String>>,
    },
    /// Drops all frames from each group to the later groups.
    Cut {
        groups: Vec<Vec<String>>,
    },
    Delay {
        ms: f64,
        jitter_ms: f64,
        groups: Vec<Vec<String>>,
    },
    /// Drops this fraction of the frames, from 0 to 1.
    Loss {
        share: f64,
        groups: Vec<Vec<String>>,
    },
    /// Removes all faults.
    Heal,
    /// Starts recording the traffic in pcap files.
    Capture,
    WaitForPacket(PacketQuery),
    /// Waits for the events of watches, each of which is given as a machine's name and a watch's
    /// ID.
    WaitForEvents {
        watches: Vec<(String, usize)>,
        mode: EventWaitMode,
        #[serde(deserialize_with = "seconds")]
        timeout: Option<Duration>,
    },
}

/// Selects an IP packet. A field that is `None` matches every packet.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct PacketQuery {
    /// "tcp", "udp", "icmp" or "sctp".
    pub protocol: Option<String>,
    /// The name of the sending machine.
    pub source: Option<String>,
    /// The name of the receiving machine.
    pub to: Option<String>,
    /// The port at either end.
    pub port: Option<u16>,
    #[serde(deserialize_with = "seconds")]
    pub timeout: Option<Duration>,
}

/// Says which events end a wait for several watches.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum EventWaitMode {
    /// The earliest event of any of the watches.
    Any,
    /// One event of each watch.
    All,
    /// One event of each watch, and the events have to come in the order in which the watches are
    /// listed.
    Ordered,
}

/// The parameters that every call on a machine has.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct MachineTarget {
    pub machine: String,
    #[serde(deserialize_with = "seconds")]
    pub timeout: Option<Duration>,
}

/// What a call does on one machine. `docs/guides/scripts.md` describes each for users.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MachineAction {
    // Commands
    Execute(CommandParameters),
    Spawn(CommandParameters),
    Succeed(CommandParameters),
    Fail(CommandParameters),
    WaitUntilSucceeds(CommandParameters),
    WaitUntilFails(CommandParameters),
    Terminal {
        command: String,
        rows: u16,
        columns: u16,
    },
    ImportLcov {
        path: String,
        source: Option<String>,
    },
    ImportJunit {
        path: String,
    },

    // Services. `user` selects the systemd instance of that user. A `job` is a background program
    // from the machine's option `jobs`, or a systemd unit.
    WaitForOpenPort {
        address: Option<String>,
        port: PortParameter,
    },
    WaitForClosedPort {
        address: Option<String>,
        port: PortParameter,
    },
    WaitForOpenUnixSocket {
        path: String,
        #[serde(deserialize_with = "flag")]
        datagram: bool,
    },
    WaitForFile {
        path: String,
    },
    WaitForUnit {
        unit: String,
        user: Option<String>,
    },
    WaitForJob {
        job: String,
        user: Option<String>,
    },
    StartJob {
        job: String,
        user: Option<String>,
    },
    StopJob {
        job: String,
        user: Option<String>,
    },
    KillJob {
        job: String,
        signal: SignalParameter,
        user: Option<String>,
    },

    // Power and time
    PowerOn,
    IsUp,
    Shutdown,
    Reboot,
    Crash,
    WaitForShutdown,
    Pause,
    Resume,
    /// `time` is in seconds since 1970.
    SetClock {
        time: f64,
    },

    // Devices. `delay` is the pause after each key, in seconds.
    /// Unplugs the first network interface.
    Block,
    Unblock,
    SendKey {
        key: String,
        delay: Option<f64>,
    },
    SendChars {
        text: String,
        delay: Option<f64>,
    },
    Screenshot,
    SendConsole {
        text: String,
    },
    /// `from` is a position that an earlier `read_console` has returned, or 0.
    ReadConsole {
        from: usize,
    },
    SendMonitorCommand {
        command: String,
    },
    /// Waits for the next QMP event of QEMU.
    NextEvent,

    // TCP connections into the machine
    ForwardPort {
        host_port: u16,
        port: u16,
        address: Option<String>,
    },
    /// Asks for the port on the host that leads to `port`, and forwards a free port if there is none.
    HostPort {
        port: u16,
    },
    Connect {
        port: u16,
        address: Option<String>,
    },

    // Binaries, watches and probes. `watch` is the ID that the call `watch` has returned.
    Functions(ListingParameters),
    Variables(ListingParameters),
    Types(ListingParameters),
    Lines(ListingParameters),
    Watch(WatchParameters),
    WatchCount {
        watch: u32,
    },
    WatchEvents {
        watch: u32,
    },
    Unwatch {
        watch: u32,
    },
    Probe(ProbeParameters),
    Backtrace(ProbeParameters),
    ForceReturn(ProbeParameters),
    ResumeProcess {
        watch: u32,
        event: usize,
    },
}

impl MachineAction {
    /// Whether a machine that is off is booted for this action.
    pub(crate) fn starts_machine(&self) -> bool {
        !matches!(
            self,
            Self::IsUp
                | Self::Shutdown
                | Self::Reboot
                | Self::Crash
                | Self::WaitForShutdown
                | Self::NextEvent
                | Self::Connect { .. }
                | Self::WatchCount { .. }
                | Self::WatchEvents { .. }
                | Self::Unwatch { .. }
                | Self::Probe(_)
                | Self::Backtrace(_)
                | Self::ForceReturn(_)
                | Self::ResumeProcess { .. }
        )
    }
}

/// The parameters of the calls that run a line of bash.
#[derive(Debug, Default, PartialEq, Deserialize)]
pub(crate) struct CommandParameters {
    pub command: String,
    /// Send the standard output as binary messages, instead of returning it as the result.
    #[serde(deserialize_with = "flag")]
    pub stream: bool,
    /// With `stream`: the standard output is a file's contents, and is neither logged nor limited.
    #[serde(deserialize_with = "flag")]
    pub file: bool,
    /// The command reads its standard input from [`SessionCall::Input`].
    #[serde(deserialize_with = "flag")]
    pub input: bool,
    /// For `execute`: it is not an error if the machine goes off during the command.
    #[serde(deserialize_with = "flag")]
    pub may_stop: bool,
    /// For `execute`: it is an error if the machine has no systemd.
    #[serde(deserialize_with = "flag")]
    pub systemd: bool,
}

/// The parameters of the calls that list what a program or a library contains.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct ListingParameters {
    /// A path in the machine, or the name of a program or a library.
    pub binary: String,
    /// Selects names with the wildcards `*` and `?`. `None` selects all.
    pub pattern: Option<String>,
}

/// The parameters of `watch`, which observes a place in a binary in all of a machine's processes.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct WatchParameters {
    /// A path in the machine, or the name of a program or a library.
    pub binary: String,
    /// A function, or a source line such as "main.c:42".
    pub place: String,
    /// The expressions whose values each event is to have.
    pub capture: Option<Vec<String>>,
    pub condition: Option<String>,
    /// What to hold at each hit, until the script resumes it.
    pub suspend: Option<Suspend>,
    /// Watch the function's return instead of its entry.
    #[serde(deserialize_with = "flag")]
    pub at_return: bool,
    /// End the watch at its first hit.
    #[serde(deserialize_with = "flag")]
    pub once: bool,
}

/// The parameters of the calls that examine or change a process which a watch holds.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct ProbeParameters {
    pub watch: u32,
    /// The number of the watch's event that holds the process.
    pub event: usize,
    pub expression: Option<String>,
    /// The stack frame in which to evaluate the expression, from 0 for the watched function.
    pub frame: Option<u32>,
}

/// A TCP port, which a script may give as a number or as a string.
#[derive(Debug, PartialEq)]
pub(crate) enum PortParameter {
    Number(u16),
    /// It is parsed when the call is carried out, so that the error can name the machine.
    Text(String),
}

impl<'de> Deserialize<'de> for PortParameter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self::Text(text)),
            value => u16::deserialize(value).map(Self::Number).map_err(D::Error::custom),
        }
    }
}

/// A signal, which a script may give as a number, or as a name with or without "SIG".
#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) enum SignalParameter {
    Number(i32),
    /// The JSON of a value that is no signal, for the error message.
    Unknown(String),
}

impl From<Value> for SignalParameter {
    fn from(value: Value) -> Self {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_uppercase);
        if let Some(index) =
            SIGNAL_NAMES.iter().position(|name| *name == text.trim_start_matches("SIG"))
        {
            return Self::Number(index as i32 + 1);
        }
        match text.parse() {
            Ok(number @ 1..=64) => Self::Number(number),
            _ => Self::Unknown(value.to_string()),
        }
    }
}

/// Reads an optional flag. Every value other than `true` counts as `false`.
fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(Value::deserialize(deserializer)? == true)
}

/// Reads an optional text. Every value other than a string counts as `None`.
fn text_or_none<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Value::deserialize(deserializer)?.as_str().map(str::to_owned))
}

/// Reads an optional timeout in seconds. A negative timeout becomes zero, and a timeout that is too
/// long to represent becomes `None`.
fn seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let seconds = Option::<f64>::deserialize(deserializer)?;
    Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok()))
}
