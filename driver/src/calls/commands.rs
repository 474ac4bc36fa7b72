//! The calls that run a line of bash.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use store_agent::{Command, Input, Stream};
use store_core::Error;

use super::not_run::{self, NotRun};
use super::{Answer, MachineCall};
use crate::echo::Echo;
use crate::logs::{keep_end, quote};
use crate::network::{Outcome, Patience, Progress};
use crate::report::Case;

/// The most standard output that one command may give, unless it goes to a file.
const OUTPUT_LIMIT: usize = 1 << 30;
/// The most of that which the log takes, so that it has room for later commands.
const LOGGED_LIMIT: usize = 4 << 20;
/// The kernel's limit for one argument.
const COMMAND_LIMIT: usize = (128 << 10) - 1;
/// The pause between two tries of a command, which leaves the guest time for what is waited for.
const RETRY: Duration = Duration::from_millis(20);
/// What `timeout(1)` gives, and so NixOS.
const TIMED_OUT: i32 = 124;

/// One run of a command.
#[derive(Default)]
pub(super) struct Run {
    /// `None` if it timed out, or if the machine went off.
    pub status: Option<i32>,
    went_off: bool,
    /// Empty if it was sent ahead.
    stdout: Vec<u8>,
    end_of_stdout: Vec<u8>,
    end_of_stderr: Vec<u8>,
}

/// Where a run's output goes.
#[derive(Clone, Copy, Default)]
pub(super) struct Way {
    is_sent_ahead: bool,
    is_shown: bool,
    /// The command is meant to fail, so it is an error if a part of it cannot be run at all.
    expects_failure: bool,
}

impl MachineCall<'_> {
    pub(super) fn execute(&self) -> Answer {
        if self.call.flag("systemd") {
            self.check_systemd()?;
        }
        self.execute_line(&self.call.param::<String>("command")?)
    }

    pub(super) fn execute_line(&self, command: &str) -> Answer {
        let run = self.run(command, self.way())?;
        if run.went_off && !self.call.flag("may_stop") {
            return Err(self.went_off());
        }
        Ok(json!({ "status": run.status.unwrap_or(TIMED_OUT), "output": self.output(&run) }))
    }

    pub(super) fn spawn(&self) -> Answer {
        let command: String = self.call.param("command")?;
        self.run(&format!("(\n{command}\n) &"), Way::default()).map(|_| Value::Null)
    }

    pub(super) fn expect(&self, success: bool) -> Answer {
        let command: String = self.call.param("command")?;
        self.check(&command, success, self.way()).map(|run| self.output(&run))
    }

    pub(super) fn wait_until(&self, success: bool) -> Answer {
        let run = self.repeat(&self.call.param::<String>("command")?, success)?;
        Ok(self.output(&run))
    }

    pub(super) fn import_junit(&self) -> Answer {
        let path: String = self.call.param("path")?;
        let run = self.check(&format!("cat -- {}", word(&path)), true, Way::default())?;
        let cases = Case::import(&format!("{}: {path}", self.node.name()), &run.stdout);
        let cases =
            cases.map_err(|why| self.cannot(&format!("{path} is not JUnit's XML: {why}")))?;
        if cases.is_empty() {
            return Err(self.untrue(&format!("{path} has no tests")));
        }
        let count = cases.len();
        self.network.timeline.add_cases(cases);
        Ok(count.into())
    }

    pub(super) fn check(&self, command: &str, success: bool, way: Way) -> Answer<Run> {
        let run = self.run(command, Way { expects_failure: !success, ..way })?;
        Err(match run.status {
            Some(status) if (status == 0) == success => return Ok(run),
            Some(0) => self.untrue(&format!("`{command}` succeeded, and should have failed")),
            Some(status) => {
                self.untrue(&format!("`{command}` failed with status {status}{}", run.last_words()))
            }
            None if run.went_off => self.went_off(),
            None => self.late(&format!("`{command}` did not end"), &run.last_words()),
        })
    }

    pub(super) fn repeat(&self, command: &str, success: bool) -> Answer<Run> {
        // Only the first try is shown; the log has them all.
        let (mut last, mut is_shown) = (String::new(), self.way().is_shown);
        loop {
            let began = Instant::now();
            let way = Way { is_sent_ahead: false, is_shown, expects_failure: !success };
            let run = self.run(command, way)?;
            match run.status {
                Some(status) if (status == 0) == success => return Ok(run),
                Some(status) => {
                    last = format!("; its last status was {status}{}", run.last_words())
                }
                None if run.went_off => {
                    self.node.check_expected()?;
                    self.network.start(self.node, self.call.open.line)?;
                }
                None => {
                    let verb = if success { "succeed" } else { "fail" };
                    return Err(self.late(&format!("`{command}` did not {verb}"), &last));
                }
            }
            is_shown = false;
            // A costly try leaves the guest as much time again, up to a point.
            let pause = Patience::of((began.elapsed() / 2).clamp(RETRY, 5 * RETRY)).deadline;
            let deadline = pause.into_iter().chain(self.patience.deadline).min();
            self.network.poll(Patience { deadline, ..self.patience }, || Ok(None::<()>))?;
        }
    }

    fn way(&self) -> Way {
        Way {
            is_sent_ahead: self.call.flag("stream"),
            is_shown: !self.call.flag("quiet"),
            expects_failure: false,
        }
    }

    /// What is left to give of the standard output.
    fn output(&self, run: &Run) -> Value {
        if !self.call.flag("stream") {
            return String::from_utf8_lossy(&run.stdout).into();
        }
        run.stdout.chunks(1 << 20).for_each(self.call.emit);
        "".into()
    }

    fn run(&self, command: &str, way: Way) -> Answer<Run> {
        let line =
            if way.expects_failure { not_run::with_detection(command) } else { command.into() };
        if line.len() > COMMAND_LIMIT || line.contains('\0') {
            return Err(self.cannot("a command has to be shorter than 128 KiB, and have no NUL"));
        }
        let (log, name, mut run) = (&self.node.log, self.node.name(), Run::default());
        let (is_file, mut size) = (self.call.flag("file"), 0);
        let mut echoes = [(); 2].map(|()| way.is_shown.then(|| Echo::new(self.network.log, name)));
        let input = if self.call.flag("input") { Input::Pipe } else { Input::Nothing };
        log.command(format!("$ {command}\n").as_bytes());
        let outcome = self.attempt(Command::Execute { line, input }, |progress| {
            let Progress::Output(stream, bytes) = progress else {
                self.take_input(&progress);
                echoes.iter_mut().flatten().for_each(|echo| echo.add(b""));
                return Ok(());
            };
            if stream == Stream::Stderr {
                keep_end(&mut run.end_of_stderr, bytes);
            } else if is_file && way.is_sent_ahead {
                (self.call.emit)(bytes);
                return Ok(());
            } else {
                size += bytes.len();
                if size > OUTPUT_LIMIT {
                    return Err(Error::failure(format!("`{command}` printed more than 1 GiB")));
                }
                keep_end(&mut run.end_of_stdout, bytes);
                if way.is_sent_ahead {
                    (self.call.emit)(bytes);
                } else {
                    run.stdout.extend_from_slice(bytes);
                }
            }
            echoes[stream as usize].iter_mut().for_each(|echo| echo.add(bytes));
            if stream == Stream::Stderr || size <= LOGGED_LIMIT {
                log.command(bytes);
            }
            Ok(())
        })?;
        let end = match outcome {
            Outcome::Done(status) => format!("status {}", run.status.insert(status)),
            Outcome::Refused(why) => return Err(self.cannot(&why)),
            Outcome::TimedOut => "timed out".into(),
            Outcome::Stopped => {
                run.went_off = true;
                "the machine went off".into()
            }
        };
        if size > LOGGED_LIMIT {
            log.command(format!("\n[it printed {size} bytes in all]\n").as_bytes());
        }
        log.command(format!("[{end}]\n").as_bytes());
        if way.expects_failure
            && let Some(cause) = run.why_not_run(command)
        {
            return Err(self.cannot(&format!(
                "`{command}` should have failed, but could not be run: {cause}{}",
                run.last_words()
            )));
        }
        Ok(run)
    }
}

impl Run {
    /// `None` if the command has succeeded, has not ended, or has really failed.
    fn why_not_run(&self, command: &str) -> Option<NotRun> {
        let status = self.status.filter(|status| *status != 0)?;
        let mut messages = String::from_utf8_lossy(&self.end_of_stderr).into_owned();
        if command.contains("2>&1") {
            messages.push('\n');
            messages.push_str(&String::from_utf8_lossy(&self.end_of_stdout));
        }
        NotRun::detect(status, &messages)
    }

    fn last_words(&self) -> String {
        match self.end_of_stderr.is_empty() {
            true => quote("its output", &self.end_of_stdout),
            false => quote("its standard error", &self.end_of_stderr),
        }
    }
}

/// A text as one word of bash.
pub(super) fn word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
