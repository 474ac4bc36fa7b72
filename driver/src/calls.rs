//! What each call of a script means. docs/guides/scripts.md describes them.

mod awaiting;
mod commands;
mod devices;
mod faults;
mod not_run;
mod power;
mod probes;
mod reflection;
mod services;
mod streams;
mod watching;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;
use store_agent::Command;
use store_core::{CancellationToken, Error, ErrorCategory};

pub(crate) use self::streams::feed;
use crate::network::{Network, Outcome, Patience, Progress};
use crate::node::Node;

/// What the script's calls have as their timeout, unless they are given another.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

/// The parameters that a log and a report show of a call.
const SUBJECTS: &str = "command unit job signal path port address key text binary place expression";

/// Why a call has no result.
pub(crate) enum Raised {
    /// What the script asked to have checked is not so.
    Assertion(String),
    /// It could not be done.
    Machine(String),
    /// The test is over, whatever the script would make of it.
    Fatal(Error),
}

pub(crate) type Answer<T = Value> = Result<T, Raised>;

/// A call that is being answered, as other calls see it.
#[derive(Default)]
pub(crate) struct Open {
    /// In the script.
    pub line: Option<usize>,
    pub cancelled: CancellationToken,
    /// The machine and the request of its agent's that takes its input; `None` if there is to be none.
    pub channel: OnceLock<Option<(Arc<Node>, u32)>>,
}

pub(crate) struct Call<'a> {
    pub network: &'a Network<'a>,
    pub method: &'a str,
    pub params: &'a Value,
    pub open: &'a Open,
    /// Sends bytes ahead of the result.
    pub emit: &'a dyn Fn(&[u8]),
}

/// A call on one machine.
struct MachineCall<'a> {
    call: &'a Call<'a>,
    network: &'a Network<'a>,
    node: &'a Arc<Node>,
    timeout: Option<Duration>,
    patience: Patience<'a>,
}

impl<'a> Call<'a> {
    pub(crate) fn answer(&'a self) -> Answer {
        match self.method {
            "start" => return power::start(self),
            "wait_for_events" => return awaiting::answer(self),
            _ if self.params.get("machine").is_none() => return faults::answer(self),
            _ => {}
        }
        let node = self.node(&self.param::<String>("machine")?)?;
        let needs_power = power::WITHOUT_POWER.split(' ').all(|it| it != self.method);
        if needs_power {
            self.network.check().and_then(|()| node.check_expected())?;
            self.network.start(node, self.open.line)?;
        }
        let (timeout, patience) = self.patience()?;
        let call = MachineCall { call: self, network: self.network, node, timeout, patience };
        let subject = SUBJECTS
            .split(' ')
            .filter_map(|name| self.params.get(name).filter(|it| !it.is_null()))
            .filter(|value| **value != "localhost" || self.params.get("address").is_none())
            .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        self.step(node.name(), &subject.collect::<Vec<_>>().join(" "), || call.answer())
    }

    /// One that is left out is `null`.
    pub(crate) fn param<T: DeserializeOwned>(&self, name: &str) -> Answer<T> {
        T::deserialize(&self.params[name]).map_err(|cause| {
            Raised::Machine(format!("{} has a wrong {name}: {cause}", self.method))
        })
    }

    fn flag(&self, name: &str) -> bool {
        self.params[name] == true
    }

    fn node(&self, name: &str) -> Answer<&'a Arc<Node>> {
        self.network
            .node(name)
            .ok_or_else(|| Raised::Machine(format!("there is no machine '{name}'")))
    }

    /// The timeout, and that from now on. One too long to hold is no limit.
    fn patience(&self) -> Answer<(Option<Duration>, Patience<'a>)> {
        let seconds = self.param::<Option<f64>>("timeout")?;
        let timeout =
            seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok((timeout, Patience { deadline, cancelled: Some(&self.open.cancelled) }))
    }

    /// Does `work`, and enters it in the report and the log, unless it is a part of something else.
    fn step(&self, machine: &str, subject: &str, work: impl FnOnce() -> Answer) -> Answer {
        if self.flag("quiet") {
            return work();
        }
        let step = self.network.timeline.begin(machine, self.method, subject, self.open.line);
        let result = work();
        self.network.timeline.end(step, result.as_ref().err().map(Raised::message));
        result
    }

    fn unknown(&self) -> Answer {
        Err(Raised::Machine(format!("there is no call '{}' with these parameters", self.method)))
    }
}

impl MachineCall<'_> {
    fn answer(&self) -> Answer {
        match self.call.method {
            "execute" => self.execute(),
            "spawn" => self.spawn(),
            "succeed" => self.expect(true),
            "fail" => self.expect(false),
            "wait_until_succeeds" => self.wait_until(true),
            "wait_until_fails" => self.wait_until(false),
            "import_junit" => self.import_junit(),

            "wait_for_open_port" => self.wait_for_port(true),
            "wait_for_closed_port" => self.wait_for_port(false),
            "wait_for_open_unix_socket" => self.wait_for_socket(),
            "wait_for_file" => self.wait_for_file(),
            "wait_for_unit" | "wait_for_job" => self.wait_for_service(),
            "start_job" | "stop_job" | "kill_job" => self.steer_job(),

            "crash" | "shutdown" | "reboot" | "wait_for_shutdown" => self.switch_off(),
            "power_on" => Ok(Value::Null),
            "is_up" => Ok(self.node.machine().is_some().into()),
            "pause" => self.set_paused(true),
            "resume" => self.set_paused(false),
            "set_clock" => self.set_clock(),

            "block" => self.device(|machine| machine.set_link(false)),
            "unblock" => self.device(|machine| machine.set_link(true)),
            "send_key" | "send_chars" => self.type_keys(),
            "screenshot" => self.screenshot(),
            "send_console" => self.send_console(),
            "read_console" => self.read_console(),
            "send_monitor_command" => self.monitor(),
            "next_event" => self.next_event(),

            "forward_port" => self.forward_port(),
            "connect" => self.connect(),
            "terminal" => self.terminal(),

            "functions" | "variables" | "types" | "lines" => self.reflect(),
            "watch" => self.watch(),
            "watch_count" | "watch_events" => self.read_watch(),
            "unwatch" => self.unwatch(),
            "probe" | "backtrace" | "force_return" => self.probe(),
            "resume_process" => self.resume_process(),
            _ => self.call.unknown(),
        }
    }

    /// `None` if it timed out.
    fn request(
        &self,
        command: Command,
        tell: impl FnMut(Progress<'_>) -> store_core::Result<()>,
    ) -> Answer<Option<i32>> {
        match self.attempt(command, tell)? {
            Outcome::Done(status) => Ok(Some(status)),
            Outcome::TimedOut => Ok(None),
            Outcome::Refused(why) => Err(self.cannot(&why)),
            Outcome::Stopped => Err(self.went_off()),
        }
    }

    fn attempt(
        &self,
        command: Command,
        tell: impl FnMut(Progress<'_>) -> store_core::Result<()>,
    ) -> Answer<Outcome> {
        if self.node.state().is_paused && self.timeout.is_none_or(|it| it >= DEFAULT_TIMEOUT) {
            return Err(self.cannot("it is paused, and so would never answer; resume() it first"));
        }
        Ok(self.network.request(self.node, command, self.patience, tell)?)
    }

    /// A request that gives nothing.
    fn order(&self, command: Command) -> Answer {
        let status = self.request(command, |_| Ok(()))?;
        status.map(|_| Value::Null).ok_or_else(|| self.late("it was not done", ""))
    }

    fn went_off(&self) -> Raised {
        self.node
            .check_expected()
            .map_or_else(Raised::Fatal, |()| self.cannot("it went off meanwhile"))
    }

    fn cannot(&self, why: &str) -> Raised {
        Raised::Machine(format!("{}: {why}", self.node.name()))
    }

    fn untrue(&self, problem: &str) -> Raised {
        Raised::Assertion(format!("{}: {problem}", self.node.name()))
    }

    fn late(&self, problem: &str, detail: &str) -> Raised {
        let problem = format!("{problem} within {:?}", self.timeout.unwrap_or_default());
        if self.node.state().is_paused {
            return self.untrue(&format!("{problem}: the machine is paused"));
        }
        match self.network.answers(self.node) {
            Ok(true) => self.untrue(&(problem + detail)),
            Ok(false) => {
                let console = self.node.log.console_tail();
                self.untrue(&format!("{problem}, and the machine does not answer{console}"))
            }
            Err(error) => error.into(),
        }
    }

    /// What a machine's device refuses is the script's to handle; what the host does is not.
    fn refusal(&self, error: Error) -> Raised {
        match self.network.check() {
            Err(end) => end.into(),
            Ok(()) if error.category == ErrorCategory::Host => error.into(),
            Ok(()) => self.cannot(&error.message),
        }
    }
}

impl Raised {
    pub(crate) fn message(&self) -> &str {
        match self {
            Self::Assertion(message) | Self::Machine(message) => message,
            Self::Fatal(error) => &error.message,
        }
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}
