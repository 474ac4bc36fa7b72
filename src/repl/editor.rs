//! The line editor of `store repl`, with history and tab completion.

use std::cell::RefCell;
use std::path::PathBuf;

use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Helper, highlight, hint, validate};
use store_core::{Context, Result};

use super::input::{COMMANDS, is_identifier, is_identifier_character};
use super::scope::ReplScope;
use crate::terminal;

const MAX_HISTORY_ENTRIES: usize = 10_000;

pub(super) struct LineEditor<'a, 'b> {
    editor: rustyline::Editor<ScopeCompleter<'a, 'b>, FileHistory>,
    history_file: PathBuf,
}

/// What the user has done at the prompt.
pub(super) enum EditorEvent {
    Line(String),
    /// The user has pressed Ctrl-C.
    Interrupt,
    /// The user has pressed Ctrl-D.
    EndOfFile,
}

/// Completes variables, attribute paths, file names and the REPL's commands.
struct ScopeCompleter<'a, 'b>(&'a RefCell<ReplScope<'b>>);

impl<'a, 'b> LineEditor<'a, 'b> {
    pub(super) fn new(scope: &'a RefCell<ReplScope<'b>>, history_file: PathBuf) -> Result<Self> {
        let mut editor = Config::builder()
            .completion_type(CompletionType::List)
            .max_history_size(MAX_HISTORY_ENTRIES)
            .and_then(|config| rustyline::Editor::with_config(config.build()))
            .context("set up the terminal")?;
        editor.set_helper(Some(ScopeCompleter(scope)));
        // The file does not exist before the first session.
        let _ = editor.load_history(&history_file);
        Ok(Self { editor, history_file })
    }

    pub(super) fn read_line(&mut self, prompt: &str) -> Result<EditorEvent> {
        match self.editor.readline(prompt) {
            Err(ReadlineError::Interrupted) => Ok(EditorEvent::Interrupt),
            Err(ReadlineError::Eof) => Ok(EditorEvent::EndOfFile),
            line => line.map(EditorEvent::Line).context("read from the terminal"),
        }
    }

    /// Writes an input to the history file at once, so that it is kept even if evaluating it never ends.
    pub(super) fn add_to_history(&mut self, text: &str) {
        let added = self.editor.add_history_entry(text);
        if let Err(cause) = added.and_then(|_| self.editor.append_history(&self.history_file)) {
            terminal::eprint(&format!(
                "warning: cannot write {}: {cause}",
                self.history_file.display()
            ));
        }
    }
}

impl Completer for ScopeCompleter<'_, '_> {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &rustyline::Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let typed = &line[..cursor];
        let before_word = typed
            .trim_end_matches(|character| is_identifier_character(character) || character == '.');
        if before_word.ends_with('/') || typed.starts_with(":l ") || typed.starts_with(":load ") {
            return FilenameCompleter::new().complete_path(line, cursor);
        }
        let word = &typed[before_word.len()..];
        let is_command = before_word == ":";
        let (prefix, mut names) = if is_command {
            (typed, COMMANDS.iter().map(|command| command.long_name.to_owned()).collect())
        } else if let Some((attribute_path, prefix)) = word.rsplit_once('.') {
            (prefix, self.0.borrow().attribute_names(attribute_path))
        } else {
            (word, self.0.borrow().variable_names())
        };
        names.retain(|name| name.starts_with(prefix));
        names.sort();
        names.dedup();
        let candidates = names.into_iter().map(|name| {
            let replacement =
                if is_command || is_identifier(&name) { name.clone() } else { quote(&name) };
            Pair { replacement, display: name }
        });
        Ok((cursor - prefix.len(), candidates.collect()))
    }
}

/// Writes an attribute name as a Nix string literal.
fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"").replace("${", "\\${"))
}

// rustyline requires all these traits of a completer. Their default methods do nothing.
impl Helper for ScopeCompleter<'_, '_> {}
impl highlight::Highlighter for ScopeCompleter<'_, '_> {}
impl validate::Validator for ScopeCompleter<'_, '_> {}

impl hint::Hinter for ScopeCompleter<'_, '_> {
    type Hint = String;
}
