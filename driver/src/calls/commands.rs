//! The script's calls that run a line of bash on a machine, such as `succeed` and
//! `wait_until_fails`.
//!
//! A command's output can go to three places: to the script, to the user's terminal, and to the
//! machine's `commands.log`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use store_agent::{AgentCommand, CommandInput, Stream};
use store_core::{Error, Result};

use super::machine_call::MachineCall;
use super::not_run::{self, NotRunReason};
use super::{CallError, CallResult};
use crate::logs::{OutputEcho, append_to_tail, quote_tail};
use crate::network::agent::{RequestEnd, RequestEvent};
use crate::protocol::call::CommandParameters;
use crate::report::SubtestResult;

/// The most standard output that one command may produce, unless that is a file's contents.
const MAX_OUTPUT_BYTES: usize = 1 << 30;
/// The log takes only this much of a command's standard output, to leave room for later commands.
const MAX_LOGGED_BYTES: usize = 4 << 20;
/// The kernel's limit for one argument of a program. bash gets the whole command as one argument.
const MAX_COMMAND_BYTES: usize = (128 << 10) - 1;
/// Output that has been collected is sent to the script in messages of this size.
const OUTPUT_MESSAGE_BYTES: usize = 1 << 20;
/// The bounds of the pause between two tries of a command. The pause leaves the machine time to do
/// what the script is waiting for.
const MIN_RETRY_PAUSE: Duration = Duration::from_millis(20);
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The status of a command that has timed out, as with timeout(1) and in NixOS tests.
const TIMEOUT_STATUS: i32 = 124;

/// Says whether a command is meant to succeed or to fail.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExpectedStatus {
    Success,
    Failure,
}

impl ExpectedStatus {
    fn matches(self, status: i32) -> bool {
        (status == 0) == (self == Self::Success)
    }
}

/// Answers `execute`, which returns a command's status and output, whatever that status is.
pub(super) fn execute(call: &MachineCall<'_>, parameters: &CommandParameters) -> CallResult {
    if parameters.systemd {
        call.require_systemd()?;
    }
    let run = CommandRunner::for_script(call, parameters).run(&parameters.command, None)?;
    if run.machine_went_off && !parameters.may_stop {
        return Err(call.went_off_error());
    }
    let output = deliver_output(call, parameters, &run);
    Ok(json!({ "status": run.status.unwrap_or(TIMEOUT_STATUS), "output": output }))
}

/// Answers `spawn`, which starts a command in the background.
pub(super) fn spawn(call: &MachineCall<'_>, parameters: &CommandParameters) -> CallResult {
    let runner =
        CommandRunner { takes_input: parameters.input, ..CommandRunner::new(call).hidden() };
    runner.run(&format!("(\n{}\n) &", parameters.command), None)?;
    Ok(Value::Null)
}

/// Answers `succeed` and `fail`.
pub(super) fn expect(
    call: &MachineCall<'_>,
    parameters: &CommandParameters,
    expected: ExpectedStatus,
) -> CallResult {
    let run =
        CommandRunner::for_script(call, parameters).run_expecting(&parameters.command, expected)?;
    Ok(deliver_output(call, parameters, &run))
}

/// Answers `wait_until_succeeds` and `wait_until_fails`.
pub(super) fn wait_until(
    call: &MachineCall<'_>,
    parameters: &CommandParameters,
    expected: ExpectedStatus,
) -> CallResult {
    // The script gets only the output of the last try, so no output can be sent while a try runs.
    let runner = CommandRunner { takes_input: parameters.input, ..CommandRunner::new(call) };
    let run = runner.repeat_until(&parameters.command, expected)?;
    Ok(deliver_output(call, parameters, &run))
}

/// Answers `import_junit`, which adds the tests in a JUnit file on the machine to the report.
pub(super) fn import_junit(call: &MachineCall<'_>, path: &str) -> CallResult {
    let command = format!("cat -- {}", shell_quote(path));
    let run = CommandRunner::new(call).hidden().run_expecting(&command, ExpectedStatus::Success)?;
    let tests = SubtestResult::import(&format!("{}: {path}", call.node.name()), &run.stdout)
        .map_err(|reason| {
            call.machine_error(&format!("{path} is not a JUnit XML file: {reason}"))
        })?;
    if tests.is_empty() {
        return Err(call.assertion_error(&format!("{path} has no tests")));
    }
    let count = tests.len();
    call.network.timeline.add_subtests(tests);
    Ok(count.into())
}

/// Quotes a text as one word of bash.
pub(super) fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Gives the script the part of the standard output that has not been sent yet. If the script has
/// asked for binary messages, the output is sent in those, and the result is an empty string.
/// Otherwise the result is the output.
fn deliver_output(call: &MachineCall<'_>, parameters: &CommandParameters, run: &ShellRun) -> Value {
    if !parameters.stream {
        return String::from_utf8_lossy(&run.stdout).into();
    }
    for chunk in run.stdout.chunks(OUTPUT_MESSAGE_BYTES) {
        call.context.send_output(chunk);
    }
    "".into()
}

/// Runs commands on the machine of one call, within that call's deadline.
#[derive(Clone, Copy)]
pub(super) struct CommandRunner<'a> {
    call: &'a MachineCall<'a>,
    stdout_mode: StdoutMode,
    /// Whether the output is shown on the user's terminal.
    shows_output: bool,
    /// Whether the command reads the input that the script gives to the call.
    takes_input: bool,
}

/// Says how a command's standard output reaches the script.
#[derive(Clone, Copy, PartialEq)]
enum StdoutMode {
    /// It is collected in [`ShellRun::stdout`].
    Collect,
    /// It is sent as it arrives.
    Stream,
    /// It is sent as it arrives, and is neither shown, logged nor limited, because it is a file's
    /// contents.
    StreamFile,
}

impl<'a> CommandRunner<'a> {
    /// Creates a runner that collects the output, and shows it unless the script has marked the
    /// call as quiet.
    pub(super) fn new(call: &'a MachineCall<'a>) -> Self {
        Self {
            call,
            stdout_mode: StdoutMode::Collect,
            shows_output: !call.context.is_quiet,
            takes_input: false,
        }
    }

    /// Creates a runner for a command that the script has given.
    fn for_script(call: &'a MachineCall<'a>, parameters: &CommandParameters) -> Self {
        let mut runner = Self { takes_input: parameters.input, ..Self::new(call) };
        if parameters.stream {
            runner.stdout_mode =
                if parameters.file { StdoutMode::StreamFile } else { StdoutMode::Stream };
        }
        runner
    }

    /// Keeps the output off the user's terminal.
    pub(super) fn hidden(self) -> Self {
        Self { shows_output: false, ..self }
    }

    /// Runs a command once, and fails unless it ends in time with the expected status.
    pub(super) fn run_expecting(
        self,
        command: &str,
        expected: ExpectedStatus,
    ) -> CallResult<ShellRun> {
        let call = self.call;
        let run = self.run(command, Some(expected))?;
        match run.status {
            Some(status) if expected.matches(status) => Ok(run),
            Some(0) => {
                Err(call.assertion_error(&format!("`{command}` succeeded, and should have failed")))
            }
            Some(status) => {
                let output = run.quote_output();
                let name = call.node.name();
                Err(CallError::CommandFailed {
                    message: format!("{name}: `{command}` failed with status {status}{output}"),
                    stderr: String::from_utf8_lossy(&run.stderr_tail).into_owned(),
                })
            }
            None if run.machine_went_off => Err(call.went_off_error()),
            None => {
                Err(call.timeout_error(&format!("`{command}` did not end"), &run.quote_output()))
            }
        }
    }

    /// Runs a command again and again until it has the expected status, and returns that last run.
    pub(super) fn repeat_until(
        mut self,
        command: &str,
        expected: ExpectedStatus,
    ) -> CallResult<ShellRun> {
        let call = self.call;
        let mut last_result = String::new();
        loop {
            let started_at = Instant::now();
            let run = self.run(command, Some(expected))?;
            match run.status {
                Some(status) if expected.matches(status) => return Ok(run),
                Some(status) => {
                    last_result = format!("; its last status was {status}{}", run.quote_output());
                }
                None if run.machine_went_off => call.restart_machine()?,
                None => {
                    let verb = if expected == ExpectedStatus::Success { "succeed" } else { "fail" };
                    return Err(
                        call.timeout_error(&format!("`{command}` did not {verb}"), &last_result)
                    );
                }
            }
            // Only the first try is shown. The log has them all.
            self.shows_output = false;
            // A slow command is a load on the machine, so it gets a longer pause.
            let pause = (started_at.elapsed() / 2).clamp(MIN_RETRY_PAUSE, MAX_RETRY_PAUSE);
            call.network.watchdog.sleep(call.deadline.at_most(pause))?;
        }
    }

    /// Runs a command once. An unexpected exit status is returned, and is not an error.
    ///
    /// It is an error if the command is expected to fail, but has failed only because a part of it
    /// could not be run, such as a missing program.
    pub(super) fn run(
        self,
        command: &str,
        expected: Option<ExpectedStatus>,
    ) -> CallResult<ShellRun> {
        let call = self.call;
        let expects_failure = expected == Some(ExpectedStatus::Failure);
        let line = if expects_failure { not_run::with_detection(command) } else { command.into() };
        if line.len() > MAX_COMMAND_BYTES || line.contains('\0') {
            return Err(call
                .machine_error("a command must be shorter than 128 KiB, and contain no NUL byte"));
        }
        let log = &call.node.log;
        log.log_command(format!("$ {command}\n").as_bytes());
        let mut receiver = OutputReceiver::new(self, command);
        let input = if self.takes_input { CommandInput::Pipe } else { CommandInput::Nothing };
        let end =
            call.request(AgentCommand::Execute { line, input }, |event| receiver.handle(event))?;

        let mut run = receiver.run;
        let ending = match end {
            RequestEnd::Done(status) => {
                run.status = Some(status);
                format!("status {status}")
            }
            RequestEnd::Refused(reason) => return Err(call.machine_error(&reason)),
            RequestEnd::TimedOut => "timed out".into(),
            RequestEnd::MachineOff => {
                run.machine_went_off = true;
                "the machine went off".into()
            }
        };
        if receiver.stdout_bytes > MAX_LOGGED_BYTES {
            log.log_command(
                format!("\n[it printed {} bytes in all]\n", receiver.stdout_bytes).as_bytes(),
            );
        }
        log.log_command(format!("[{ending}]\n").as_bytes());
        if expects_failure && let Some(cause) = run.why_not_run(command) {
            let cause = if call.node.manifest.runs_image() {
                cause.describe_for_image()
            } else {
                cause.to_string()
            };
            return Err(call.machine_error(&format!(
                "`{command}` should have failed, but could not be run: {cause}{}",
                run.quote_output()
            )));
        }
        Ok(run)
    }
}

/// Passes the output of a running command on to the script, the terminal and the log.
struct OutputReceiver<'a> {
    runner: CommandRunner<'a>,
    command: &'a str,
    run: ShellRun,
    stdout_bytes: usize,
    /// For the standard output and the standard error, in that order. `None` if nothing is shown.
    echoes: Option<[OutputEcho<'a>; 2]>,
}

impl<'a> OutputReceiver<'a> {
    fn new(runner: CommandRunner<'a>, command: &'a str) -> Self {
        let new_echo = || OutputEcho::new(runner.call.network.log, runner.call.node.name());
        let echoes = if runner.shows_output { Some([new_echo(), new_echo()]) } else { None };
        Self { runner, command, run: ShellRun::default(), stdout_bytes: 0, echoes }
    }

    fn handle(&mut self, event: RequestEvent<'_>) -> Result<()> {
        match event {
            RequestEvent::Sent(request_id) => self.runner.call.direct_input_to(request_id),
            RequestEvent::Idle => {
                for echo in self.echoes.iter_mut().flatten() {
                    echo.flush_if_idle();
                }
            }
            RequestEvent::Output(Stream::Stdout, bytes) => self.handle_stdout(bytes)?,
            RequestEvent::Output(Stream::Stderr, bytes) => {
                append_to_tail(&mut self.run.stderr_tail, bytes);
                if let Some([_, echo]) = &mut self.echoes {
                    echo.write(bytes);
                }
                self.runner.call.node.log.log_command(bytes);
            }
        }
        Ok(())
    }

    fn handle_stdout(&mut self, bytes: &[u8]) -> Result<()> {
        let CommandRunner { call, stdout_mode, .. } = self.runner;
        if stdout_mode == StdoutMode::StreamFile {
            call.context.send_output(bytes);
            return Ok(());
        }
        self.stdout_bytes += bytes.len();
        if self.stdout_bytes > MAX_OUTPUT_BYTES {
            return Err(Error::failure(format!("`{}` printed more than 1 GiB", self.command)));
        }
        append_to_tail(&mut self.run.stdout_tail, bytes);
        if stdout_mode == StdoutMode::Stream {
            call.context.send_output(bytes);
        } else {
            self.run.stdout.extend_from_slice(bytes);
        }
        if let Some([echo, _]) = &mut self.echoes {
            echo.write(bytes);
        }
        if self.stdout_bytes <= MAX_LOGGED_BYTES {
            call.node.log.log_command(bytes);
        }
        Ok(())
    }
}

/// The result of running a command once.
#[derive(Default)]
pub(super) struct ShellRun {
    /// `None` if the command has timed out, or if the machine has gone off.
    status: Option<i32>,
    machine_went_off: bool,
    /// Empty if the standard output was sent to the script as it arrived.
    pub stdout: Vec<u8>,
    /// The ends of the two outputs, for error messages.
    stdout_tail: Vec<u8>,
    stderr_tail: Vec<u8>,
}

impl ShellRun {
    /// Returns `None` if the command has succeeded, has not ended, or has really run and failed.
    fn why_not_run(&self, command: &str) -> Option<NotRunReason> {
        let status = self.status.filter(|status| *status != 0)?;
        let mut messages = String::from_utf8_lossy(&self.stderr_tail).into_owned();
        if command.contains("2>&1") {
            messages.push('\n');
            messages.push_str(&String::from_utf8_lossy(&self.stdout_tail));
        }
        NotRunReason::detect(status, &messages)
    }

    /// Quotes the end of the standard error, or else of the standard output, for an error message.
    fn quote_output(&self) -> String {
        if self.stderr_tail.is_empty() {
            quote_tail("its output", &self.stdout_tail)
        } else {
            quote_tail("its standard error", &self.stderr_tail)
        }
    }
}
