//! Answers a script's requests, each on a thread of its own. docs/reference/protocol.md has the format.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Scope};

use serde::Deserialize;
use serde_json::{Value, json};
use store_core::{Error, ErrorCategory, Result};

use crate::calls::{self, Answer, Call, Open, Raised};
use crate::network::Network;
use crate::report::Step;
use crate::script::Mode;
use crate::watches::End;
use crate::{client, held};

/// For a request's line, and for its bytes.
const REQUEST_LIMIT: usize = 32 << 20;

pub(crate) struct Server<'a> {
    network: &'a Network<'a>,
    mode: Mode,
    /// The answer to `describe`.
    description: Value,
    socket: &'a UnixStream,
    writing: Mutex<()>,
    /// By a count, each with the ID that the client gave it.
    open: Mutex<BTreeMap<u64, (Value, Arc<Open>)>>,
    /// The steps that the client has begun, and not ended.
    spans: Mutex<BTreeMap<u64, Step>>,
    /// The first thing that has failed the test, and the script's line to blame.
    failure: OnceLock<(Error, Option<usize>)>,
}

/// Answers `next`, which ends a step. It is told why no fork could start from there, if that is so.
pub(crate) type Next<'a> = &'a mut dyn FnMut(Option<String>) -> Result<Value>;

/// How serving has ended.
pub(crate) enum Ending {
    Passed,
    Failed(Error, Option<usize>),
    /// The text of this number in `check` has a mistake.
    Refused(Error, Option<usize>, usize),
    /// The step at this depth has not gone as it did before, for this reason.
    Diverged(usize, String),
    /// The client has closed the connection.
    Left,
}

#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    id: Value,
    method: String,
    #[serde(default)]
    params: Value,
    /// The line of the script that makes the call.
    line: Option<usize>,
    /// So many follow the request.
    #[serde(default)]
    bytes: usize,
}

/// How the client says that the script failed.
#[derive(Deserialize)]
struct Exception {
    message: String,
    line: Option<usize>,
    #[serde(default)]
    syntax: bool,
    #[serde(default)]
    case: usize,
    diverged: Option<usize>,
}

impl<'a> Server<'a> {
    /// `socket` has a timeout for reading.
    pub(crate) fn serve(
        network: &'a Network<'a>,
        socket: &'a UnixStream,
        mode: Mode,
        description: Value,
        next: Next<'_>,
    ) -> Ending {
        let (writing, open, spans, failure) = Default::default();
        let server = Self { network, mode, description, socket, writing, open, spans, failure };
        let ending = thread::scope(|scope| {
            let ending = server.listen(scope, next).unwrap_or_else(|error| {
                let line = held(&server.open).values().next_back().and_then(|(_, open)| open.line);
                server.fail(error, line);
                Ending::Passed
            });
            network.abort();
            // The client of a fork is still to hear how that has ended.
            let _ =
                socket.shutdown(if mode == Mode::Fork { Shutdown::Read } else { Shutdown::Both });
            ending
        });
        let failure = server.failure.into_inner();
        let message =
            failure.as_ref().map_or("it was left unfinished", |(error, _)| &error.message);
        for step in std::mem::take(&mut *held(&server.spans)).into_values().rev() {
            network.timeline.end(step, Some(message));
        }
        failure.map_or(ending, |(error, line)| Ending::Failed(error, line))
    }

    /// What it returns counts unless something has failed.
    fn listen<'s>(&'s self, scope: &'s Scope<'s, '_>, next: Next<'_>) -> Result<Ending> {
        let mut reader = BufReader::new(self.socket);
        for count in 0.. {
            let Some((request, bytes)) = self.receive(&mut reader, scope)? else { break };
            if request.method == "finish" {
                return self.finish(&request.params);
            }
            if request.method == "next" {
                // At a prompt, a failure has not ended the script.
                self.failure.get().map_or(Ok(()), |(error, _)| Err(error.clone()))?;
                let step = next(request.params["obstacle"].as_str().map(str::to_owned))?;
                self.send(&request.id, json!({ "result": step }), &[]);
                continue;
            }
            let open = Arc::new(Open { line: request.line, ..Open::default() });
            held(&self.open).insert(count, (request.id.clone(), open.clone()));
            scope.spawn(move || {
                self.answer(count, &request, &open, bytes);
                let _ = open.channel.set(None);
                held(&self.open).remove(&count);
            });
        }
        Ok(Ending::Left)
    }

    fn receive<'s>(
        &'s self,
        reader: &mut impl BufRead,
        scope: &'s Scope<'s, '_>,
    ) -> Result<Option<(Request, Vec<u8>)>> {
        let nonsense = |cause: &dyn std::fmt::Display| {
            Error::failure(format!("the script sent nonsense: {cause}"))
        };
        let (mut line, mut bytes, mut request) = (Vec::new(), Vec::new(), None::<Request>);
        loop {
            self.watch(scope)?;
            let read = match &request {
                Some(it) if it.bytes > REQUEST_LIMIT => return Err(nonsense(&"more than 32 MiB")),
                Some(it) if it.bytes == bytes.len() => return Ok(request.map(|it| (it, bytes))),
                Some(it) => reader.take((it.bytes - bytes.len()) as u64).read_to_end(&mut bytes),
                None if line.len() >= REQUEST_LIMIT => return Err(nonsense(&"more than 32 MiB")),
                None => {
                    reader.take((REQUEST_LIMIT - line.len()) as u64).read_until(b'\n', &mut line)
                }
            };
            match read {
                Ok(1..) if request.is_none() && line.ends_with(b"\n") => {
                    request = serde_json::from_slice(&line).map_err(|cause| nonsense(&cause))?;
                }
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => return Ok(None),
            }
        }
    }

    /// Fails once the test is over. Starts the machines that have restarted themselves.
    fn watch<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<()> {
        let checked = self.network.check();
        for node in
            self.network.nodes.iter().filter(|node| std::mem::take(&mut node.state().wants_start))
        {
            scope.spawn(|| self.network.start(node, None).map_err(|error| self.fail(error, None)));
        }
        match self.failure.get() {
            Some((error, _)) if self.mode == Mode::Run || error.category == ErrorCategory::Host => {
                Err(error.clone())
            }
            // A person hears of it from their next call.
            _ => checked.or_else(|error| if self.mode == Mode::Run { Err(error) } else { Ok(()) }),
        }
    }

    fn answer(&self, count: u64, request: &Request, open: &Open, bytes: Vec<u8>) {
        let Request { id, method, params, line, .. } = request;
        let emit = &|bytes: &[u8]| self.send(id, json!({ "bytes": bytes.len() }), bytes);
        let call = Call { network: self.network, method, params, open, emit };
        let (kind, message) = match self.dispatch(count, &call, bytes) {
            Ok(result) => return self.send(id, json!({ "result": result }), &[]),
            Err(Raised::Assertion(message)) => ("assertion", message),
            Err(Raised::Machine(message)) => ("machine", message),
            Err(Raised::Fatal(error))
                if self.mode == Mode::Run || error.category == ErrorCategory::Host =>
            {
                return self.fail(error, *line);
            }
            Err(Raised::Fatal(error)) => {
                self.network.forgive();
                if self.mode != Mode::Prompt {
                    self.fail(error.clone(), *line);
                }
                ("fatal", error.to_string())
            }
        };
        self.send(id, json!({ "error": { "kind": kind, "message": message } }), &[]);
    }

    /// The calls about the connection and the report are answered here.
    fn dispatch(&self, count: u64, call: &Call<'_>, bytes: Vec<u8>) -> Answer {
        let (network, timeline) = (self.network, &self.network.timeline);
        let other = || {
            let open = held(&self.open);
            open.values().find(|(id, _)| *id == call.params["call"]).map(|(_, open)| open.clone())
        };
        match call.method {
            "describe" => return Ok(self.description.clone()),
            "input" | "resize" => {
                return other().map_or(Ok(false.into()), |open| calls::feed(call, &open, bytes));
            }
            "cancel" => other().iter().for_each(|open| open.cancelled.cancel()),
            "begin" => {
                let [machine, name, subject] =
                    ["on", "call", "subject"].map(|it| call.param::<String>(it));
                held(&self.spans)
                    .insert(count, timeline.begin(&machine?, &name?, &subject?, call.open.line));
                return Ok(count.into());
            }
            "end" => {
                let (step, failure) =
                    (call.param("step")?, call.param::<Option<String>>("failure")?);
                held(&self.spans)
                    .remove(&step)
                    .into_iter()
                    .for_each(|it| timeline.end(it, failure.as_deref()));
            }
            "read_picture" if self.mode == Mode::Fork => {
                let read = client::read_picture(
                    network.rig,
                    bytes,
                    call.param("reading")?,
                    call.param("timeout")?,
                );
                return read.map(Value::from).map_err(|error| Raised::Machine(error.message));
            }
            "show_consoles" => {
                network.log.shows_consoles.store(call.param("shown")?, Ordering::Relaxed)
            }
            "explain" => {
                network.forgive();
                network.log.show(&(call.param::<String>("message")? + &network.circumstances()));
                network.nodes.iter().try_for_each(|it| network.remove_watches(it, End::Removed))?;
            }
            _ => return call.answer(),
        }
        Ok(Value::Null)
    }

    fn finish(&self, params: &Value) -> Result<Ending> {
        let exception = Option::deserialize(&params["failure"]);
        match exception
            .map_err(|cause| Error::failure(format!("the script sent nonsense: {cause}")))?
        {
            Some(Exception { message, diverged: Some(depth), .. }) => {
                return Ok(Ending::Diverged(depth, message));
            }
            Some(Exception { message, line, syntax: true, case, .. }) => {
                return Ok(Ending::Refused(Error::input(message), line, case));
            }
            Some(Exception { message, line, .. }) => self.fail(Error::failure(message), line),
            None if self.mode == Mode::Prompt => {}
            None => {
                self.network.check_step()?;
                self.network.nodes.iter().try_for_each(|node| node.check_expected())?;
            }
        }
        Ok(Ending::Passed)
    }

    fn fail(&self, error: Error, line: Option<usize>) {
        let _ = self.failure.set((error, line));
    }

    fn send(&self, id: &Value, mut message: Value, bytes: &[u8]) {
        if !id.is_null() {
            message["id"] = id.clone();
        }
        let (whole, _alone) =
            ([format!("{message}\n").as_bytes(), bytes].concat(), held(&self.writing));
        // If the client has gone, the next read says so.
        let _ = { self.socket }.write_all(&whole);
    }
}
