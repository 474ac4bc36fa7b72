//! What each call of a script means. docs/scripts.md describes them.

use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};
use store_agent::{Command, Stream};
use store_core::Error;

use crate::logs::{keep_end, quote};
use crate::network::{Network, Node, Outcome};

/// The most standard output that one command may give.
const OUTPUT_LIMIT: usize = 1 << 30;
/// The pause between two tries of a command, which leaves the guest time for what is waited for.
const RETRY: Duration = Duration::from_millis(50);
/// What `timeout(1)` gives, and so NixOS.
const TIMED_OUT: i32 = 124;

/// Why a call has no result.
pub(crate) enum Raised {
    /// What the script asked to have checked is not so.
    Assertion(String),
    /// It could not be done.
    Machine(String),
    /// The test is over, whatever the script would make of it.
    Fatal(Error),
}

#[derive(Deserialize)]
struct Params {
    machine: String,
    /// In seconds.
    timeout: Option<f64>,
    #[serde(default)]
    command: String,
    port: Option<u16>,
    address: Option<String>,
}

/// One call on one machine.
struct Call<'a> {
    network: &'a Network<'a>,
    node: &'a Node,
    command: &'a str,
    timeout: Option<Duration>,
    began: Instant,
}

/// One run of a command.
#[derive(Default)]
struct Run {
    /// `None` if it timed out.
    status: Option<i32>,
    stdout: Vec<u8>,
    end_of_stderr: Vec<u8>,
}

type Answer = Result<Value, Raised>;

pub(crate) fn answer(network: &Network<'_>, method: &str, params: Value) -> Answer {
    let find = |name: &str| {
        network.node(name).ok_or_else(|| Raised::Machine(format!("there is no machine '{name}'")))
    };
    if method == "start" {
        let names: Vec<String> = parse(params["machines"].clone())?;
        network.start(&names.iter().map(|name| find(name)).collect::<Result<Vec<_>, _>>()?)?;
        return Ok(Value::Null);
    }
    let Params { machine, timeout, command, port, address } = parse(params)?;
    let node = find(&machine)?;
    if method == "crash" {
        return network.step(node, method, "", || {
            node.crash();
            Ok(Value::Null)
        });
    }
    network.start(&[node])?;
    // One too long to hold is no limit.
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
    let call = Call { network, node, command: &command, timeout, began: Instant::now() };
    let subject = port.map_or_else(|| command.clone(), |port| port.to_string());
    network.step(node, method, &subject, || match (method, port) {
        ("execute", _) => call.execute(),
        ("spawn", _) => call.spawn(),
        ("succeed", _) => call.expect(true),
        ("fail", _) => call.expect(false),
        ("wait_until_succeeds", _) => call.wait_until(true),
        ("wait_until_fails", _) => call.wait_until(false),
        ("wait_for_open_port", Some(port)) => call.wait_for_port(address.as_deref(), port),
        _ => Err(Raised::Machine(format!("there is no call '{method}' with these parameters"))),
    })
}

pub(crate) fn parse<T: for<'de> Deserialize<'de>>(params: Value) -> Result<T, Raised> {
    serde_json::from_value(params).map_err(|e| Raised::Machine(format!("a wrong argument: {e}")))
}

impl Call<'_> {
    fn execute(&self) -> Answer {
        let run = self.run(self.command)?;
        Ok(json!({ "status": run.status.unwrap_or(TIMED_OUT), "output": run.output() }))
    }

    fn spawn(&self) -> Answer {
        self.run(&format!("(\n{}\n) &", self.command)).map(|_| Value::Null)
    }

    fn expect(&self, success: bool) -> Answer {
        let run = self.run(self.command)?;
        match run.status {
            Some(status) if (status == 0) == success => Ok(run.output()),
            Some(0) => {
                Err(self.untrue(&format!("`{}` succeeded, and should have failed", self.command)))
            }
            Some(status) => {
                let problem = format!("`{}` failed with status {status}", self.command);
                Err(self.untrue(&(problem + &run.last_words())))
            }
            None => Err(self.late(&format!("`{}` did not end", self.command), &run.last_words())),
        }
    }

    fn wait_until(&self, success: bool) -> Answer {
        let mut last = String::new();
        loop {
            let run = self.run(self.command)?;
            match run.status {
                Some(status) if (status == 0) == success => return Ok(run.output()),
                Some(status) => {
                    last = format!("; its last status was {status}{}", run.last_words())
                }
                None => {
                    let verb = if success { "succeed" } else { "fail" };
                    return Err(self.late(&format!("`{}` did not {verb}", self.command), &last));
                }
            }
            thread::sleep(RETRY);
        }
    }

    fn wait_for_port(&self, host: Option<&str>, port: u16) -> Answer {
        let host = host.unwrap_or("localhost");
        match self.request(Command::WaitForPort { host: host.into(), port }, |_, _| Ok(()))? {
            Some(_) => Ok(Value::Null),
            None => Err(self.late(&format!("port {port} of {host} did not open"), "")),
        }
    }

    fn run(&self, command: &str) -> Result<Run, Raised> {
        let (log, mut run) = (&self.node.log, Run::default());
        log.command(format!("$ {command}\n").as_bytes());
        run.status = self.request(Command::Execute(command.into()), |stream, bytes| {
            match stream {
                Stream::Stdout if run.stdout.len() + bytes.len() > OUTPUT_LIMIT => {
                    return Err(Error::work(format!("`{command}` printed more than 1 GiB")));
                }
                Stream::Stdout => run.stdout.extend_from_slice(bytes),
                Stream::Stderr => keep_end(&mut run.end_of_stderr, bytes),
            }
            log.command(bytes);
            Ok(())
        })?;
        let end = run.status.map_or("timed out".into(), |status| format!("status {status}"));
        log.command(format!("[{end}]\n").as_bytes());
        Ok(run)
    }

    /// `None` if it timed out.
    fn request(
        &self,
        command: Command,
        output: impl FnMut(Stream, &[u8]) -> store_core::Result<()>,
    ) -> Result<Option<i32>, Raised> {
        let deadline = self.timeout.and_then(|timeout| self.began.checked_add(timeout));
        match self.network.request(self.node, command, deadline, output)? {
            Outcome::Done(status) => Ok(Some(status)),
            Outcome::TimedOut => Ok(None),
            Outcome::Refused(why) => Err(Raised::Machine(format!("{}: {why}", self.node.name()))),
        }
    }

    fn untrue(&self, problem: &str) -> Raised {
        Raised::Assertion(format!("{}: {problem}", self.node.name()))
    }

    fn late(&self, problem: &str, detail: &str) -> Raised {
        let problem = format!("{problem} within {:?}", self.timeout.unwrap_or_default());
        match self.network.answers(self.node) {
            Ok(true) => self.untrue(&(problem + detail)),
            Ok(false) => {
                let console = self.node.log.console_tail();
                self.untrue(&format!("{problem}, and the machine does not answer{console}"))
            }
            Err(error) => error.into(),
        }
    }
}

impl Run {
    fn output(&self) -> Value {
        String::from_utf8_lossy(&self.stdout).into()
    }

    fn last_words(&self) -> String {
        match self.end_of_stderr.is_empty() {
            true => quote("its output", &self.stdout),
            false => quote("its standard error", &self.end_of_stderr),
        }
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}
