//! The read-eval-print loop of `store repl`, on a terminal or on a pipe.

mod editor;
mod input;
mod scope;

use std::cell::RefCell;
use std::io::{self, BufRead, IsTerminal};
use std::rc::Rc;

use store_core::Context;
use store_eval_host::{Expression, HostServices};

use self::editor::{EditorEvent, LineEditor};
use self::input::ReplInput;
use self::scope::ReplScope;
use crate::error::{CommandError, Result};
use crate::session::Session;
use crate::terminal;

/// Runs the loop until the user quits. If the user has given an expression on the command line, its
/// attributes are brought into scope.
pub(crate) fn run(expression: &Expression, session: Session) -> Result {
    let session = Rc::new(session);
    let scope = RefCell::new(ReplScope::new(expression, session.clone())?);
    if !io::stdin().is_terminal() {
        return run_from_pipe(&scope);
    }
    let mut editor = LineEditor::new(&scope, session.store()?.cache_path("repl-history"))?;
    terminal::eprint("Type :? for help.");
    let mut text = String::new();
    loop {
        match editor.read_line(if text.is_empty() { "store> " } else { "     … " })? {
            EditorEvent::Line(line) => text += &line,
            EditorEvent::Interrupt => {
                text.clear();
                continue;
            }
            EditorEvent::EndOfFile => return Ok(()),
        }
        if scope.borrow().is_incomplete(text.as_bytes()) {
            text.push('\n');
            continue;
        }
        editor.add_to_history(&text);
        match ReplInput::parse(text.as_bytes()) {
            Ok(ReplInput::Quit) => return Ok(()),
            // An error has been printed, and does not affect the exit status of an interactive session.
            input => drop(execute(&scope, input)),
        }
        text.clear();
    }
}

/// Reads inputs without prompting. Continues after an error, and ends with the exit status of the
/// first error.
fn run_from_pipe(scope: &RefCell<ReplScope>) -> Result {
    let mut text = Vec::new();
    let mut first_error = Ok(());
    loop {
        let is_at_end =
            io::stdin().lock().read_until(b'\n', &mut text).context("read the input")? == 0;
        if !is_at_end && scope.borrow().is_incomplete(&text) {
            continue;
        }
        let result = match ReplInput::parse(&text) {
            Ok(ReplInput::Quit) => return first_error,
            input => execute(scope, input),
        };
        first_error = first_error.and(result);
        if is_at_end {
            return first_error;
        }
        text.clear();
    }
}

/// Executes a parsed input, and immediately prints any error from parsing or executing it.
fn execute(scope: &RefCell<ReplScope>, input: Result<ReplInput>) -> Result {
    input.and_then(|input| scope.borrow_mut().execute(input)).map_err(CommandError::print)
}
