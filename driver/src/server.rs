//! Answers the requests of one test script, or of one client of `store forks`, until it is done.
//!
//! One thread reads the requests, and each call is answered on a thread of its own, so a script can
//! have several calls open at once. The calls about the connection and the report are answered
//! here, and the calls about machines in [`crate::calls`].
//!
//! The command `store forks` gives other tools copies of a test's machines, called *forks*. A
//! *step* is one piece of a test's Python: its setup script `testScript`, or a part of one of the
//! scenarios (*cases*) that follow it. After a restore from a snapshot, Python *replays* the
//! earlier steps with recorded answers. The *client* is the script or the other tool. A *prompt* is
//! an interactive Python prompt, which opens instead of the script or after the script has failed.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Scope};

use parking_lot::Mutex;
use serde_json::Value;
use store_agent::TerminalSize;
use store_core::{Error, ErrorCategory, Result};

use crate::calls::{self, CallContext, CallError, CallInput, CallResult, OpenCall};
use crate::case_tree::SETUP_STEP;
use crate::network::{TestNetwork, diagnosis, jobs, measurements, power, reporting};
use crate::protocol::call::{
    FlowCall, InvalidCall, ScriptCall, ScriptException, SessionCall, unknown_call_message,
};
use crate::protocol::{AnswerWriter, ScriptMode, ScriptRequest, protocol_error, read_request};
use crate::python;
use crate::report::CallRecord;
use crate::watches::WatchEnd;

/// Answers the call `next`, with which the script ends a step and asks for the next one. If the
/// script knows that the finished step cannot be replayed later, the argument says why.
pub(crate) type NextStepHandler<'a> = &'a mut dyn FnMut(Option<String>) -> Result<Value>;

/// How a script has ended. `line` is the line of the script that is to blame.
pub(crate) enum ScriptEnd {
    Passed,
    Failed {
        error: Error,
        line: Option<usize>,
    },
    /// The script has a mistake that was found without running it. `position` is an index into the
    /// sequences of steps that the script was asked to check.
    LintFailed {
        error: Error,
        line: Option<usize>,
        position: usize,
    },
    /// While the script replayed the step that has `depth` steps before it, it made other calls
    /// than in the original run.
    ReplayDiverged {
        depth: usize,
        reason: String,
    },
    /// The client has closed the connection without calling `finish`.
    Disconnected,
}

impl ScriptEnd {
    /// Returns the error with which the script has failed, if it has.
    pub(crate) fn into_error(self) -> Option<Error> {
        match self {
            Self::Failed { error, .. } | Self::LintFailed { error, .. } => Some(error),
            Self::Passed | Self::ReplayDiverged { .. } | Self::Disconnected => None,
        }
    }
}

/// Answers requests until the client finishes or the test fails, and then ends all open calls.
///
/// `socket` needs a read timeout, because the machines are checked each time that a read returns.
/// `description` is the answer to the call `describe`.
pub(crate) fn serve(
    network: &TestNetwork<'_>,
    socket: &UnixStream,
    mode: ScriptMode,
    description: Value,
    next_step: NextStepHandler<'_>,
) -> ScriptEnd {
    let server = CallServer {
        network,
        mode,
        description,
        answers: AnswerWriter::new(socket),
        open_calls: Mutex::default(),
        open_entries: Mutex::default(),
        failure: OnceLock::new(),
    };
    let end = thread::scope(|scope| {
        let end = server.read_requests(socket, scope, next_step).unwrap_or_else(|error| {
            let latest_line =
                server.open_calls.lock().values().next_back().and_then(|call| call.line);
            server.fail(error, latest_line)
        });
        network.watchdog.abort();
        // The client of a fork still gets a last message, which tells it how the fork has ended.
        let _ =
            socket.shutdown(if mode == ScriptMode::Fork { Shutdown::Read } else { Shutdown::Both });
        end
    });

    let failure = server.failure.into_inner();
    let message =
        failure.as_ref().map_or("it was left unfinished", |failure| &failure.error.message);
    for entry in server.open_entries.into_inner().into_values().rev() {
        network.timeline.end(entry, Some(message));
    }
    failure.map_or(end, ScriptEnd::from)
}

/// The state of one connection. Requests are numbered from 0 in the order of their arrival.
struct CallServer<'a> {
    network: &'a TestNetwork<'a>,
    mode: ScriptMode,
    description: Value,
    answers: AnswerWriter<'a>,
    /// The calls that have not been answered yet, by the numbers of their requests.
    open_calls: Mutex<BTreeMap<u64, Arc<OpenCall>>>,
    /// The entries of the report that the client has begun and not ended, by the numbers of their
    /// requests.
    open_entries: Mutex<BTreeMap<u64, CallRecord>>,
    /// The first failure of the test. It takes precedence over however the script ends.
    failure: OnceLock<FirstFailure>,
}

#[derive(Clone)]
struct FirstFailure {
    error: Error,
    /// The line of the script that is to blame.
    line: Option<usize>,
}

impl From<FirstFailure> for ScriptEnd {
    fn from(FirstFailure { error, line }: FirstFailure) -> Self {
        Self::Failed { error, line }
    }
}

impl CallServer<'_> {
    /// Reads requests, and starts a thread in `scope` for each call.
    fn read_requests<'scope>(
        &'scope self,
        socket: &UnixStream,
        scope: &'scope Scope<'scope, '_>,
        next_step: NextStepHandler<'_>,
    ) -> Result<ScriptEnd> {
        let mut reader = BufReader::new(socket);
        for number in 0.. {
            let Some(request) = read_request(&mut reader, || self.check_machines(scope))? else {
                break;
            };
            match ScriptCall::parse(&request.method, &request.params) {
                Ok(ScriptCall::Flow(FlowCall::Finish { failure })) => return self.finish(failure),
                Ok(ScriptCall::Flow(FlowCall::Next { obstacle })) => {
                    // In a mode with a prompt, a failure does not end the script at once. But no
                    // further step may start after a failure.
                    if let Some(failure) = self.failure.get() {
                        return Err(failure.error.clone());
                    }
                    self.answers.send_result(&request.id, next_step(obstacle)?);
                }
                Ok(ScriptCall::Session(call)) => {
                    self.spawn_call(scope, number, request, move |context, payload| {
                        self.answer_session_call(context, number, call, payload)
                    });
                }
                Ok(ScriptCall::Network(call)) => {
                    self.spawn_call(scope, number, request, |context, _| {
                        calls::answer_network_call(context, call)
                    });
                }
                Ok(ScriptCall::Machine { target, action, subject }) => {
                    self.spawn_call(scope, number, request, move |context, _| {
                        calls::answer_machine_call(context, &target, action, &subject)
                    });
                }
                Err(InvalidCall::Rejected(message)) => {
                    self.spawn_call(scope, number, request, |_, _| {
                        Err(CallError::Machine(message))
                    });
                }
                Err(InvalidCall::MalformedFlow(cause)) => return Err(protocol_error(cause)),
            }
        }
        Ok(ScriptEnd::Disconnected)
    }

    /// Starts the machines that have rebooted themselves, and fails if serving has to stop.
    fn check_machines<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) -> Result<()> {
        let health = self.network.watchdog.check();
        for node in &self.network.nodes {
            if std::mem::take(&mut node.state().needs_restart) {
                scope.spawn(|| {
                    if let Err(error) = power::start(self.network, node, None) {
                        self.fail(error, None);
                    }
                });
            }
        }
        if let Some(failure) = self.failure.get()
            && self.ends_script(&failure.error)
        {
            return Err(failure.error.clone());
        }
        // A person at a prompt, or another tool, learns of a problem from their next call.
        if self.mode == ScriptMode::Run { health } else { Ok(()) }
    }

    /// Whether a failure of the test ends the script at once. Otherwise the client is told, and may
    /// go on.
    fn ends_script(&self, error: &Error) -> bool {
        self.mode == ScriptMode::Run || error.category == ErrorCategory::Host
    }

    /// Runs `answer` on a new thread, with the request's payload, and sends its result to the
    /// client.
    fn spawn_call<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        number: u64,
        request: ScriptRequest,
        answer: impl FnOnce(&CallContext<'_>, Vec<u8>) -> CallResult + Send + 'scope,
    ) {
        let open_call = Arc::new(OpenCall::new(request.id.clone(), request.line));
        // The call is registered on this thread, so that the very next request can already refer to
        // it.
        self.open_calls.lock().insert(number, open_call.clone());
        scope.spawn(move || {
            let context = CallContext {
                network: self.network,
                method: &request.method,
                is_quiet: request.is_quiet(),
                open_call: &open_call,
                answers: &self.answers,
            };
            self.send_answer(&open_call, answer(&context, request.payload));
            context.close_input();
            self.open_calls.lock().remove(&number);
        });
    }

    fn send_answer(&self, call: &OpenCall, result: CallResult) {
        match result {
            Ok(value) => self.answers.send_result(&call.id, value),
            Err(CallError::Assertion(message)) => {
                self.answers.send_error(&call.id, "assertion", &message);
            }
            Err(CallError::CommandFailed { message, stderr }) => {
                self.answers.send_command_failure(&call.id, &message, &stderr);
            }
            Err(CallError::Machine(message)) => {
                self.answers.send_error(&call.id, "machine", &message);
            }
            // The script gets no answer, so that it cannot catch the error and carry on.
            Err(CallError::Fatal(error)) if self.ends_script(&error) => {
                self.fail(error, call.line);
            }
            Err(CallError::Fatal(error)) => {
                self.network.watchdog.clear_failure_and_timeouts();
                if self.mode != ScriptMode::Prompt {
                    self.fail(error.clone(), call.line);
                }
                self.answers.send_error(&call.id, "fatal", &error.to_string());
            }
        }
    }

    fn answer_session_call(
        &self,
        context: &CallContext<'_>,
        number: u64,
        call: SessionCall,
        payload: Vec<u8>,
    ) -> CallResult {
        let network = self.network;
        match call {
            SessionCall::Describe => return Ok(self.description.clone()),
            SessionCall::Input { call, timeout } => {
                let receiver = self.find_open_call(&call);
                return calls::send_input(
                    context,
                    receiver.as_deref(),
                    CallInput::Bytes(payload),
                    timeout,
                );
            }
            SessionCall::Resize { call, rows, columns, timeout } => {
                let input = CallInput::Resize(TerminalSize { rows, columns });
                return calls::send_input(
                    context,
                    self.find_open_call(&call).as_deref(),
                    input,
                    timeout,
                );
            }
            SessionCall::Cancel { call } => {
                if let Some(call) = self.find_open_call(&call) {
                    call.cancellation.cancel();
                }
            }
            SessionCall::Begin { machine, name, subject } => {
                let entry =
                    network.timeline.begin(&machine, &name, &subject, context.open_call.line);
                self.open_entries.lock().insert(number, entry);
                return Ok(number.into());
            }
            SessionCall::End { entry, failure } => {
                if let Some(entry) = self.open_entries.lock().remove(&entry) {
                    network.timeline.end(entry, failure.as_deref());
                }
            }
            SessionCall::ReadPicture { reading, timeout } => {
                if self.mode != ScriptMode::Fork {
                    return Err(CallError::Machine(unknown_call_message(context.method)));
                }
                let text = python::recognise_text(network.context, payload, reading, timeout);
                return text.map(Value::from).map_err(|error| CallError::Machine(error.message));
            }
            SessionCall::NameFork { name } => _ = network.fork_name.set(name),
            SessionCall::ShowConsoles { shown } => {
                network.log.shows_consoles.store(shown, Ordering::Relaxed);
            }
            SessionCall::Explain { mut message, failed_line } => {
                if let Some(line) = failed_line {
                    let location = network.context.locate_line(None, SETUP_STEP, line);
                    let location = location.unwrap_or(format!("line {line} of the script"));
                    message = format!("{location} failed: {message}");
                }
                // A prompt follows, at which the machines should run freely and without a time
                // limit.
                network.watchdog.clear_failure_and_timeouts();
                network.log.show(&(message + &diagnosis::describe_circumstances(network)));
                for node in &network.nodes {
                    measurements::remove_watches(network, node, WatchEnd::Removed)?;
                }
            }
        }
        Ok(Value::Null)
    }

    /// Returns the open call to which the client has given this ID.
    fn find_open_call(&self, id: &Value) -> Option<Arc<OpenCall>> {
        self.open_calls.lock().values().find(|call| call.id == *id).cloned()
    }

    /// Handles the client's last call, `finish`.
    fn finish(&self, exception: Option<ScriptException>) -> Result<ScriptEnd> {
        let Some(exception) = exception else {
            // For a test's own script, the case runner has made this check after the last step.
            if self.mode == ScriptMode::Fork {
                jobs::check_at_end(self.network)?;
            }
            if self.mode != ScriptMode::Prompt {
                reporting::check_step_passed(self.network)?;
                for node in &self.network.nodes {
                    node.check_expected_stop()?;
                }
            }
            return Ok(ScriptEnd::Passed);
        };
        let ScriptException { message, line, is_lint_error, lint_position, diverged_depth } =
            exception;
        Ok(if let Some(depth) = diverged_depth {
            ScriptEnd::ReplayDiverged { depth, reason: message }
        } else if is_lint_error {
            ScriptEnd::LintFailed { error: Error::input(message), line, position: lint_position }
        } else {
            self.fail(Error::failure(message), line)
        })
    }

    /// Records a failure unless the test has failed before, and returns the test's first failure.
    fn fail(&self, error: Error, line: Option<usize>) -> ScriptEnd {
        self.failure.get_or_init(|| FirstFailure { error, line }).clone().into()
    }
}
