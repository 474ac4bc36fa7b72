//! Reads lines from a terminal, with history and completion.

use std::cell::RefCell;
use std::path::PathBuf;

use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Helper, highlight, hint, validate};
use store_core::{Context, Result};

use super::entry::{COMMANDS, is_in_name, is_name};
use super::scope::Scope;
use crate::ui;

const HISTORY_LENGTH: usize = 10_000;

pub(super) struct Editor<'a, 'b> {
    lines: rustyline::Editor<Completion<'a, 'b>, FileHistory>,
    history: PathBuf,
}

pub(super) enum Typed {
    Line(String),
    Interrupt,
    End,
}

struct Completion<'a, 'b>(&'a RefCell<Scope<'b>>);

impl<'a, 'b> Editor<'a, 'b> {
    pub(super) fn new(scope: &'a RefCell<Scope<'b>>, history: PathBuf) -> Result<Self> {
        let config = Config::builder().completion_type(CompletionType::List);
        let lines = (config.max_history_size(HISTORY_LENGTH))
            .and_then(|config| rustyline::Editor::with_config(config.build()));
        let mut lines = lines.context("set up the terminal")?;
        lines.set_helper(Some(Completion(scope)));
        // There is none the first time.
        let _ = lines.load_history(&history);
        Ok(Self { lines, history })
    }

    pub(super) fn read(&mut self, prompt: &str) -> Result<Typed> {
        match self.lines.readline(prompt) {
            Err(ReadlineError::Interrupted) => Ok(Typed::Interrupt),
            Err(ReadlineError::Eof) => Ok(Typed::End),
            line => line.map(Typed::Line).context("read from the terminal"),
        }
    }

    /// Saves an entry at once, so that it outlives an evaluation that has to be interrupted.
    pub(super) fn remember(&mut self, entry: &str) {
        let added = self.lines.add_history_entry(entry);
        if let Err(cause) = added.and_then(|_| self.lines.append_history(&self.history)) {
            ui::say(&format!("warning: cannot write {}: {cause}", self.history.display()));
        }
    }
}

impl Completer for Completion<'_, '_> {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &rustyline::Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let typed = &line[..cursor];
        let before = typed.trim_end_matches(|c| is_in_name(c) || c == '.');
        if before.ends_with('/') || typed.starts_with(":l ") || typed.starts_with(":load ") {
            return FilenameCompleter::new().complete_path(line, cursor);
        }
        let word = &typed[before.len()..];
        let (start, mut names) = match word.rsplit_once('.') {
            _ if before == ":" => (typed, COMMANDS.map(|row| row[1].to_owned()).into()),
            Some((path, start)) => (start, self.0.borrow().names(Some(path))),
            None => (word, self.0.borrow().names(None)),
        };
        names.retain(|name| name.starts_with(start));
        names.sort();
        names.dedup();
        let candidates = names.into_iter().map(|name| {
            let is_bare = is_name(&name) || before == ":";
            Pair { replacement: if is_bare { name.clone() } else { quoted(&name) }, display: name }
        });
        Ok((cursor - start.len(), candidates.collect()))
    }
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"").replace("${", "\\${"))
}

impl Helper for Completion<'_, '_> {}
impl highlight::Highlighter for Completion<'_, '_> {}
impl validate::Validator for Completion<'_, '_> {}

impl hint::Hinter for Completion<'_, '_> {
    type Hint = String;
}
