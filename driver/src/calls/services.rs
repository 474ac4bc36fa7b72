//! The calls that wait for a service, or steer one, under either init.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Value, json};
use store_agent::{Command, Condition, Input, JobAction, Stream};

use super::commands::{Way, word};
use super::{Answer, MachineCall};
use crate::logs::keep_end;
use crate::network::{Outcome, Patience, Progress};

/// How long a wait that has timed out goes on, to find out why.
const STATE_LIMIT: Duration = Duration::from_secs(5);
/// Linux's signals from 1 on.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
                       CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

impl MachineCall<'_> {
    pub(super) fn wait_for_port(&self, open: bool) -> Answer {
        let host = self.call.param::<Option<String>>("address")?.unwrap_or("localhost".into());
        let port = match &self.call.params["port"] {
            Value::String(text) => {
                text.parse().map_err(|_| self.cannot(&format!("'{text}' is no port")))?
            }
            _ => self.call.param("port")?,
        };
        let problem =
            format!("port {port} of {host} did not {}", if open { "open" } else { "close" });
        self.wait(Condition::Port { host, port, open }, &problem)
    }

    pub(super) fn wait_for_socket(&self) -> Answer {
        let (path, datagram) = (self.call.param::<String>("path")?, self.call.flag("datagram"));
        let problem = format!("nothing listened on {path}");
        self.wait(Condition::UnixSocket { path, datagram }, &problem)
    }

    pub(super) fn wait_for_file(&self) -> Answer {
        let path: String = self.call.param("path")?;
        if path.contains(['*', '?', '[']) {
            let test = format!("test -e {0} || compgen -G {0}", word(&path));
            return self.repeat(&test, true).map(|_| Value::Null);
        }
        let problem = format!("{path} did not appear");
        self.wait(Condition::File(path), &problem)
    }

    pub(super) fn wait_for_service(&self) -> Answer {
        let (name, user) = (self.name()?, self.call.param("user")?);
        let problem = format!("{name} did not start");
        let may_have_ended =
            self.call.method == "wait_for_job" && self.declared_job(&name).is_some();
        match self.own_job(&name)? {
            Some(name) => self.wait(Condition::Job { name, may_have_ended }, &problem),
            None => {
                let is_untouched = !self.network.is_touched.load(Ordering::Relaxed);
                self.wait(Condition::Unit { name, user, is_untouched, may_have_ended }, &problem)
            }
        }
    }

    pub(super) fn steer_job(&self) -> Answer {
        let name = self.name()?;
        let (action, verb) = match self.call.method {
            "start_job" => (JobAction::Start, "start".to_owned()),
            "stop_job" => (JobAction::Stop, "stop".to_owned()),
            _ => self.signal().map(|it| (JobAction::Signal(it), format!("kill --signal={it}")))?,
        };
        if let Some(job) = self.own_job(&name)? {
            self.order(Command::Job(job.clone(), action))?;
            if action == JobAction::Stop {
                self.node.log.forget_death(&job);
            }
            return Ok(json!({ "status": 0, "output": "" }));
        }
        let user = self.call.param::<Option<String>>("user")?;
        let manager =
            user.map_or(String::new(), |it| format!(" --user --machine={}@.host", word(&it)));
        // NixOS scripts pass further words in the name.
        let names = name.split_whitespace().map(word).collect::<Vec<_>>().join(" ");
        let command = format!("systemctl{manager} {verb} {names}");
        match action {
            JobAction::Signal(_) => {
                let runs = format!("systemctl{manager} is-active {names} && {command}");
                self.check(&runs, true, Way::default()).map(|_| Value::Null)
            }
            _ => self.execute_line(&command),
        }
    }

    pub(super) fn check_systemd(&self) -> Answer<()> {
        let why = "this needs systemd, and the machine has `systemd.enable = false`";
        if self.node.has_systemd() { Ok(()) } else { Err(self.cannot(why)) }
    }

    fn name(&self) -> Answer<String> {
        self.call.param(if self.call.method == "wait_for_unit" { "unit" } else { "job" })
    }

    /// The entry of the machine's `jobs` that has this name, or whose unit has.
    fn declared_job(&self, name: &str) -> Option<&String> {
        let mut jobs = self.node.manifest.jobs.iter();
        jobs.find(|job| *job == name || Some(job.as_str()) == name.strip_suffix(".service"))
    }

    /// The job of this name, if the agent is the init.
    fn own_job(&self, name: &str) -> Answer<Option<String>> {
        let jobs = &self.node.manifest.jobs;
        match self.declared_job(name) {
            _ if self.node.has_systemd() => Ok(None),
            Some(job) => Ok(Some(job.clone())),
            None if self.call.method == "wait_for_unit" => self.check_systemd().map(|()| None),
            None if jobs.is_empty() => {
                Err(self.cannot(&format!("there is no job '{name}', nor any")))
            }
            None => {
                Err(self.cannot(&format!("there is no job '{name}', only {}", jobs.join(", "))))
            }
        }
    }

    fn signal(&self) -> Answer<i32> {
        let given = &self.call.params["signal"];
        let name = given.as_str().map_or_else(|| given.to_string(), str::to_uppercase);
        let mut named = (1..).zip(SIGNALS.split_whitespace());
        let named = named.find(|(_, it)| *it == name.trim_start_matches("SIG")).map(|it| it.0);
        let number = named.or(name.parse().ok().filter(|number| (1..=64).contains(number)));
        number.ok_or_else(|| self.cannot(&format!("there is no signal {given}")))
    }

    /// The end of a sentence that says what systemd makes of a unit that has not started.
    fn state_of(&self, condition: &Condition) -> Answer<String> {
        let Condition::Unit { name, user: None, .. } = condition else { return Ok(String::new()) };
        if self.node.state().is_paused {
            return Ok(String::new());
        }
        let line = format!("systemctl show -p LoadState,ActiveState,SubState -- {}", word(name));
        let (command, mut shown) = (Command::Execute { line, input: Input::Nothing }, Vec::new());
        let patience = Patience { cancelled: self.patience.cancelled, ..Patience::of(STATE_LIMIT) };
        self.network.request(self.node, command, patience, |progress| {
            if let Progress::Output(Stream::Stdout, bytes) = progress {
                keep_end(&mut shown, bytes);
            }
            Ok(())
        })?;
        let shown = String::from_utf8_lossy(&shown);
        let states = ["LoadState=", "ActiveState=", "SubState="]
            .map(|key| shown.lines().find_map(|line| line.strip_prefix(key)));
        Ok(match states {
            [Some("not-found"), ..] => ": systemd has no such unit".into(),
            [_, Some(active), Some(sub)] => format!(": it is {active} ({sub})"),
            _ => String::new(),
        })
    }

    fn wait(&self, condition: Condition, problem: &str) -> Answer {
        let is_service = matches!(condition, Condition::Job { .. } | Condition::Unit { .. });
        loop {
            match self.attempt(Command::Wait(condition.clone()), |_| Ok(()))? {
                Outcome::Done(_) => return Ok(Value::Null),
                Outcome::TimedOut => return Err(self.late(problem, &self.state_of(&condition)?)),
                Outcome::Refused(why) if is_service => return Err(self.untrue(&why)),
                Outcome::Refused(why) => return Err(self.cannot(&why)),
                Outcome::Stopped => {
                    self.node.check_expected()?;
                    self.network.start(self.node, self.call.open.line)?;
                }
            }
        }
    }
}
