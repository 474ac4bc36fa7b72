//! `store repl`

mod editor;
mod entry;
mod scope;

use std::cell::RefCell;
use std::io::{self, BufRead, IsTerminal};
use std::rc::Rc;

use store_core::Context;

use self::editor::{Editor, Typed};
use self::entry::Entry;
use self::scope::Scope;
use crate::expression::Expression;
use crate::failure::{Failure, Result};
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.help(
    "A file, a folder with default.nix, or an expression, whose attributes come into scope"
)))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
}

pub(crate) fn run(Arguments { expression }: &Arguments, settings: Settings) -> Result {
    let folder = match expression.is_given() {
        true => expression.folder()?,
        false => crate::expression::current_folder()?,
    };
    let session = Rc::new(Session::new(settings, &folder));
    let scope = RefCell::new(Scope::new(expression, session.clone())?);
    if !io::stdin().is_terminal() {
        return run_script(&scope);
    }
    let mut editor = Editor::new(&scope, session.store()?.cache_path("repl-history"))?;
    ui::say("Type :? for help.");
    let mut text = String::new();
    loop {
        match editor.read(if text.is_empty() { "store> " } else { "     … " })? {
            Typed::Line(line) => text += &line,
            Typed::Interrupt => {
                text.clear();
                continue;
            }
            Typed::End => return Ok(()),
        }
        if scope.borrow().needs_more(text.as_bytes()) {
            text.push('\n');
            continue;
        }
        editor.remember(&text);
        match Entry::parse(text.as_bytes()) {
            Ok(Entry::Quit) => return Ok(()),
            entry => drop(obey(&scope, entry)),
        }
        text.clear();
    }
}

/// Takes entries from a pipe. It goes on after an error, and ends with the status of the first.
fn run_script(scope: &RefCell<Scope>) -> Result {
    let (mut text, mut outcome) = (Vec::new(), Ok(()));
    loop {
        let ended = io::stdin().lock().read_until(b'\n', &mut text).context("read the input")? == 0;
        if !ended && scope.borrow().needs_more(&text) {
            continue;
        }
        match Entry::parse(&text) {
            Ok(Entry::Quit) => return outcome,
            entry => outcome = outcome.and(obey(scope, entry)),
        }
        if ended {
            return outcome;
        }
        text.clear();
    }
}

/// Shows any error at once. The failure that it returns has nothing left to say.
fn obey(scope: &RefCell<Scope>, entry: Result<Entry>) -> Result {
    entry.and_then(|entry| scope.borrow_mut().obey(entry)).map_err(Failure::said)
}
