//! The names that the prompt knows, and what each entry does with them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use store_core::Error;
use store_eval::{Kind, Value};

use super::entry::{self, Definition, Entry};
use crate::expression::{Evaluation, Expression, Inputs, Mode, current_folder};
use crate::failure::Result;
use crate::interrupt::Diversion;
use crate::session::Session;
use crate::ui;

/// The most members of a set or list that are shown without `:p`.
const WIDTH: usize = 100;

pub(super) struct Scope<'a> {
    expression: &'a Expression,
    evaluation: Evaluation,
    inputs: Inputs<'a>,
    folder: PathBuf,
    variables: BTreeMap<String, Value>,
    definitions: Vec<Definition>,
}

impl<'a> Scope<'a> {
    pub(super) fn new(expression: &'a Expression, session: Rc<Session>) -> Result<Self> {
        let evaluation = expression.start(session, Mode::default())?;
        let inputs = expression.inputs(&evaluation.nix)?;
        let variables = inputs.ours.iter().map(|&(name, value)| (name.into(), value)).collect();
        let (folder, definitions) = (current_folder()?, Vec::new());
        let mut scope = Self { expression, evaluation, inputs, folder, variables, definitions };
        if expression.is_given() {
            let _diversion = scope.divert_ctrl_c();
            for set in expression.values(&scope.evaluation.nix, &scope.inputs, Mode::default())? {
                scope.add(set)?;
            }
        }
        Ok(scope)
    }

    /// Whether `text` stops in the middle of an expression.
    pub(super) fn needs_more(&self, text: &[u8]) -> bool {
        let Ok(entry) = Entry::parse(text) else { return false };
        let error = entry.code().and_then(|code| self.compile(code).err());
        error.is_some_and(|error| error.is_incomplete_input())
    }

    pub(super) fn obey(&mut self, entry: Entry) -> Result {
        let (nix, diversion) = (&self.evaluation.nix, self.divert_ctrl_c());
        let output = match entry {
            Entry::Nothing | Entry::Quit => return Ok(()),
            Entry::Reload => return self.reload(),
            Entry::Build(code) => return self.build(self.evaluate(code)?, diversion),
            Entry::Define(definition) => {
                self.define(&definition)?;
                self.definitions.push(definition);
                return Ok(());
            }
            Entry::Help => entry::help().into(),
            Entry::Show(code) => nix.print_shallow(self.evaluate(code)?, 1, WIDTH)?,
            Entry::Type(code) => self.type_of(self.evaluate(code)?)?.into(),
            Entry::Print(code) => match self.evaluate(code)? {
                text if nix.kind(text)? == Kind::String => nix.print_raw(text)?,
                value => nix.print_shallow(value, usize::MAX, usize::MAX)?,
            },
        };
        self.evaluation.host.flush()?;
        Ok(ui::print(output)?)
    }

    /// The names in the set at an attribute path, or those in scope if there is no path.
    pub(super) fn names(&self, path: Option<&str>) -> Vec<String> {
        let nix = &self.evaluation.nix;
        match path {
            None => self.variables.keys().cloned().chain(nix.global_names()).collect(),
            Some(path) => {
                let set = self.evaluate(path.as_bytes());
                set.and_then(|set| nix.attr_names(set)).unwrap_or_default()
            }
        }
    }

    fn define(&mut self, definition: &Definition) -> Result {
        let nix = &self.evaluation.nix;
        match definition {
            Definition::Bind(name, code) => {
                // A binding may end as it does in a file.
                let bare = code.strip_suffix(b";").filter(|bare| self.compile(bare).is_ok());
                let code = bare.unwrap_or(code);
                if self.compile(code).is_err() {
                    // It fails before anything runs, and quotes the text as it was typed.
                    self.evaluate(code)?;
                }
                let value = nix.delay_text(code, &self.folder, &self.variables());
                self.variables.insert(name.clone(), value);
                Ok(())
            }
            Definition::Add(code) => self.add(self.evaluate(code)?),
            Definition::Load(file) => {
                let path = match &file[..] {
                    [b'<' | b'"' | b'~', ..] => nix.as_path(self.evaluate(file)?)?,
                    _ => self.folder.join(OsStr::from_bytes(file)),
                };
                self.add(self.inputs.call(nix, nix.eval_file(&path)?, true)?)
            }
        }
    }

    fn add(&mut self, set: Value) -> Result {
        let attributes = self.evaluation.nix.attrs(set)?;
        let count = attributes.len();
        self.variables.extend(attributes);
        ui::say(&format!("added {}", ui::count(count, "name")));
        Ok(())
    }

    /// Starts a new evaluation, since the old one remembers files. If that fails, the old one stays.
    fn reload(&mut self) -> Result {
        let mut fresh = Self::new(self.expression, self.evaluation.host.session.clone())?;
        let _diversion = fresh.divert_ctrl_c();
        self.definitions.iter().try_for_each(|definition| fresh.define(definition))?;
        fresh.definitions = std::mem::take(&mut self.definitions);
        *self = fresh;
        Ok(())
    }

    /// On a terminal, Ctrl-C leads back to the prompt. From a pipe there is none to go back to.
    fn divert_ctrl_c(&self) -> Option<Diversion> {
        io::stdin().is_terminal().then(|| Diversion::to(self.evaluation.nix.interrupter()))
    }

    fn build(&self, value: Value, diversion: Option<Diversion>) -> Result {
        let targets = self.evaluation.derivations(value)?;
        // A build stops only with the process.
        drop(diversion);
        if targets.is_empty() {
            return Err(Error::input("the expression holds nothing to build").into());
        }
        let report = self.evaluation.realise(&targets)?;
        let store = self.evaluation.host.session.store()?;
        for realised in targets.iter().filter_map(|target| report.realised.get(target)) {
            for (name, path) in &realised.outputs {
                ui::print(format!("{name} -> {}", store.real_path(path).display()))?;
            }
        }
        self.evaluation.check(&report)
    }

    fn type_of(&self, value: Value) -> Result<&'static str> {
        let nix = &self.evaluation.nix;
        Ok(match nix.kind(value)? {
            Kind::Null => "null",
            Kind::Bool => "a Boolean",
            Kind::Int => "an integer",
            Kind::Float => "a float",
            Kind::String => "a string",
            Kind::Path => "a path",
            Kind::List => "a list",
            Kind::Set if nix.is_derivation(value)? => "a derivation",
            Kind::Set => "a set",
            Kind::Function => "a function",
        })
    }

    fn evaluate(&self, code: &[u8]) -> store_eval::Result<Value> {
        self.evaluation.nix.eval_text(code, &self.folder, &self.variables())
    }

    /// Checks the syntax and the variables. As the body of a function, the code does not run.
    fn compile(&self, code: &[u8]) -> store_eval::Result<Value> {
        self.evaluate(&[b"{ }: ", code].concat())
    }

    fn variables(&self) -> Vec<(&str, Value)> {
        self.variables.iter().map(|(name, value)| (name.as_str(), *value)).collect()
    }
}
