//! The variables of a `store repl` session, and the execution of each input in their scope.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, IsTerminal};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use store_core::Error;
use store_eval::{NixValue, ValueKind};
use store_eval_host::{AutoArguments, EvalMode, Evaluation, Expression, current_directory};

use super::input::{self, ReplInput, ScopeChange};
use crate::error::Result;
use crate::interrupt::EvaluationInterrupt;
use crate::session::Session;
use crate::terminal;

/// Without `:print`, at most this many members of a set or list are shown.
const MAX_SHOWN_MEMBERS: usize = 100;

pub(super) struct ReplScope<'a> {
    /// The expression from the command line.
    expression: &'a Expression,
    session: Rc<Session>,
    evaluation: Evaluation,
    /// The arguments with which a loaded file is called, if its value is a function.
    auto_arguments: AutoArguments<'a>,
    /// The directory against which relative paths are resolved.
    directory: PathBuf,
    variables: BTreeMap<String, NixValue>,
    /// The inputs that have added variables so far, in order.
    changes: Vec<ScopeChange>,
}

impl<'a> ReplScope<'a> {
    /// Creates a scope with `pkgs`, `lib`, and the attributes of `expression` if the user has given
    /// one on the command line.
    pub(super) fn new(expression: &'a Expression, session: Rc<Session>) -> Result<Self> {
        let evaluation =
            Evaluation::without_values(expression, session.clone(), EvalMode::default())?;
        let auto_arguments = expression.auto_arguments(&evaluation.evaluator)?;
        let mut scope = Self {
            expression,
            session,
            evaluation,
            variables: auto_arguments
                .library
                .iter()
                .map(|&(name, value)| (name.into(), value))
                .collect(),
            auto_arguments,
            directory: current_directory()?,
            changes: Vec::new(),
        };
        if expression.text.is_some() {
            let _interrupt = scope.interrupt_on_ctrl_c();
            let evaluator = &scope.evaluation.evaluator;
            for set in expression.values(evaluator, &scope.auto_arguments, EvalMode::default())? {
                scope.add_attributes(set)?;
            }
        }
        Ok(scope)
    }

    /// Returns whether `text` ends in the middle of an expression, so that another line is needed.
    pub(super) fn is_incomplete(&self, text: &[u8]) -> bool {
        let Ok(input) = ReplInput::parse(text) else { return false };
        let error = input.code().and_then(|code| self.compile(code).err());
        error.is_some_and(|error| error.is_incomplete_input())
    }

    pub(super) fn execute(&mut self, input: ReplInput) -> Result {
        let evaluator = &self.evaluation.evaluator;
        let interrupt = self.interrupt_on_ctrl_c();
        let output = match input {
            ReplInput::Empty | ReplInput::Quit => return Ok(()),
            ReplInput::Reload => return self.reload(),
            ReplInput::Build(code) => return self.build(self.evaluate(code)?, interrupt),
            ReplInput::Define(change) => {
                self.apply(&change)?;
                self.changes.push(change);
                return Ok(());
            }
            ReplInput::Help => input::help().into(),
            ReplInput::Show(code) => {
                evaluator.print_shallow(self.evaluate(code)?, 1, MAX_SHOWN_MEMBERS)?
            }
            ReplInput::Type(code) => self.type_name(self.evaluate(code)?)?.into(),
            ReplInput::Print(code) => {
                let value = self.evaluate(code)?;
                if evaluator.kind(value)? == ValueKind::String {
                    evaluator.print_raw(value)?
                } else {
                    evaluator.print_shallow(value, usize::MAX, usize::MAX)?
                }
            }
        };
        self.evaluation.flush()?;
        Ok(terminal::print(output)?)
    }

    /// Returns the names of all variables in scope, including Nix's built-in ones.
    pub(super) fn variable_names(&self) -> Vec<String> {
        self.variables.keys().cloned().chain(self.evaluation.evaluator.global_names()).collect()
    }

    /// Returns the attribute names of the set at `attribute_path`, or nothing if that cannot be evaluated.
    pub(super) fn attribute_names(&self, attribute_path: &str) -> Vec<String> {
        let set = self.evaluate(attribute_path.as_bytes());
        set.and_then(|set| self.evaluation.evaluator.attr_names(set)).unwrap_or_default()
    }

    fn apply(&mut self, change: &ScopeChange) -> Result {
        let evaluator = &self.evaluation.evaluator;
        match change {
            ScopeChange::Bind { name, code } => {
                // A binding may end in a semicolon, as it does in a file.
                let without_semicolon =
                    code.strip_suffix(b";").filter(|code| self.compile(code).is_ok());
                let code = without_semicolon.unwrap_or(code);
                if self.compile(code).is_err() {
                    // `compile` adds a prefix to the code, which its error would quote. `evaluate`
                    // fails in the same way before it runs anything, and quotes the code as it was
                    // typed.
                    self.evaluate(code)?;
                }
                let value = evaluator.delay_text(code, &self.directory, &self.bindings());
                self.variables.insert(name.clone(), value);
                Ok(())
            }
            ScopeChange::Add(code) => self.add_attributes(self.evaluate(code)?),
            ScopeChange::Load(file) => {
                let path = match &file[..] {
                    [b'<' | b'"' | b'~', ..] => evaluator.as_path(self.evaluate(file)?)?,
                    _ => self.directory.join(OsStr::from_bytes(file)),
                };
                self.add_attributes(
                    self.auto_arguments.call(evaluator, evaluator.eval_file(&path)?)?,
                )
            }
        }
    }

    fn add_attributes(&mut self, set: NixValue) -> Result {
        let attributes = self.evaluation.evaluator.attrs(set)?;
        let count = attributes.len();
        self.variables.extend(attributes);
        terminal::eprint(&format!("added {}", terminal::pluralise(count, "name")));
        Ok(())
    }

    /// Rebuilds the scope in a new evaluator, because an evaluator caches the files that it has read. If
    /// that fails, the old scope stays.
    fn reload(&mut self) -> Result {
        let mut reloaded = Self::new(self.expression, self.session.clone())?;
        let _interrupt = reloaded.interrupt_on_ctrl_c();
        for change in &self.changes {
            reloaded.apply(change)?;
        }
        reloaded.changes = mem::take(&mut self.changes);
        *self = reloaded;
        Ok(())
    }

    /// On a terminal, makes Ctrl-C return to the prompt. With input from a pipe, Ctrl-C ends the process.
    fn interrupt_on_ctrl_c(&self) -> Option<EvaluationInterrupt> {
        if !io::stdin().is_terminal() {
            return None;
        }
        Some(EvaluationInterrupt::new(self.evaluation.evaluator.interrupter()))
    }

    fn build(&self, value: NixValue, interrupt: Option<EvaluationInterrupt>) -> Result {
        let targets = self.evaluation.derivations_in(value)?;
        // Evaluation is over. During the build, Ctrl-C has to end the process, as nothing else stops it.
        drop(interrupt);
        if targets.is_empty() {
            return Err(Error::input("the expression holds nothing to build").into());
        }
        let report = self.evaluation.realise(&targets)?;
        let store = self.evaluation.store()?;
        for realised in targets.iter().filter_map(|target| report.realised.get(target)) {
            for (name, path) in &realised.outputs {
                terminal::print(format!("{name} -> {}", store.real_path(path).display()))?;
            }
        }
        Ok(self.evaluation.check(&report)?)
    }

    fn type_name(&self, value: NixValue) -> Result<&'static str> {
        let evaluator = &self.evaluation.evaluator;
        Ok(match evaluator.kind(value)? {
            ValueKind::Null => "null",
            ValueKind::Bool => "a Boolean",
            ValueKind::Int => "an integer",
            ValueKind::Float => "a float",
            ValueKind::String => "a string",
            ValueKind::Path => "a path",
            ValueKind::List => "a list",
            ValueKind::Set if evaluator.is_derivation(value)? => "a derivation",
            ValueKind::Set => "a set",
            ValueKind::Function => "a function",
        })
    }

    fn evaluate(&self, code: &[u8]) -> store_eval::Result<NixValue> {
        self.evaluation.evaluator.eval_text(code, &self.directory, &self.bindings())
    }

    /// Checks the syntax and the variables of `code` without running it, by making it a function's body.
    fn compile(&self, code: &[u8]) -> store_eval::Result<NixValue> {
        self.evaluate(&[b"{ }: ", code].concat())
    }

    fn bindings(&self) -> Vec<(&str, NixValue)> {
        self.variables.iter().map(|(name, value)| (name.as_str(), *value)).collect()
    }
}
