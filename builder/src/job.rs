//! What a builtin is, and what a run has to work with.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use bstr::ByteSlice;
use store_core::{
    CancellationToken, Derivation, Error, HistoryKey, Outputs, Result, Scratch, Store, StorePath,
};

use crate::{Activity, Builder, Limits, PassedParts, Progress, Recorder, Task, held};

/// A way to realise a derivation other than running its builder in a sandbox.
pub trait Builtin: Send + Sync {
    fn task(&self, derivation: &Derivation) -> Task {
        Task { activity: Activity::Quiet, name: derivation.name.clone() }
    }

    /// Fails if this host cannot run it. It is asked before any input is made.
    fn check_host(&self) -> Result<()> {
        Ok(())
    }

    /// Whether an earlier result may stand for this run.
    fn may_recall(&self, _derivation: &Derivation) -> bool {
        true
    }

    /// Whether only a part of the derivation at this path is run. That stands for no other run, and
    /// no other stands for it.
    fn is_partial(&self, _path: &StorePath) -> bool {
        false
    }

    /// For a test that has parts, returns the key of the history in which their failures are recorded.
    /// Derivations that can share a part must have the same key.
    fn input_history(&self, _resolved: &Derivation) -> Option<HistoryKey> {
        None
    }

    /// For a test that has parts, reads from the outputs of a pass which parts it is made of.
    fn passed_parts(&self, _pass: &Outputs) -> Result<Option<PassedParts>> {
        Ok(None)
    }

    /// Whether to ask caches for its result.
    fn is_worth_fetching(&self, derivation: &Derivation) -> bool {
        self.task(derivation).activity != Activity::Quiet
    }

    /// What a builtin of its name on another host has to be told, if that can run it too.
    fn for_worker(&self, _path: &StorePath, _derivation: &Derivation) -> Option<String> {
        None
    }

    /// The objects that the outputs are searched for.
    fn may_refer_to(&self, _job: &Job<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(BTreeSet::new())
    }

    /// Creates each output at its [`Job::output`].
    fn run(&self, job: &Job<'_>) -> Result<Verdict>;
}

/// What became of a run that created its outputs.
pub enum Verdict {
    Passed,
    /// The outputs are kept, for a person to read, but never stand for a later run.
    Failed(Error),
}

/// What a run has to work with.
pub struct Job<'a> {
    pub store: &'a Store,
    pub progress: &'a Arc<dyn Progress>,
    /// With every placeholder filled in. Its inputs are all in `input_sources`.
    pub derivation: Derivation,
    /// The derivation as it was written.
    pub path: &'a StorePath,
    pub(crate) builder: &'a Builder,
    /// What it has used or left besides its inputs and outputs.
    pub(crate) extras: Mutex<BTreeSet<StorePath>>,
    pub(crate) outputs: Outputs,
    pub(crate) folder: Scratch,
    pub(crate) task: &'a Task,
    pub(crate) limits: Limits,
    pub(crate) cancelled: &'a CancellationToken,
    /// The host fault that has ended this run, if there was one.
    pub(crate) host_fault: OnceLock<Error>,
    pub(crate) recorder: Option<Recorder<'a>>,
    /// This run is for `--check`, so it may reuse nothing from earlier runs.
    pub is_check: bool,
}

impl Job<'_> {
    /// Where to create an output on the host.
    pub fn output(&self, name: &str) -> Result<PathBuf> {
        let path = self.outputs.get(name).ok_or_else(|| self.lacks("output", name))?;
        Ok(self.folder.join(path.to_basename()))
    }

    pub fn text(&self, variable: &str) -> Result<&str> {
        let value = self.derivation.variable(variable);
        let value = value.ok_or_else(|| self.lacks("attribute", variable))?;
        value.to_str().map_err(|_| Error::input(format!("the attribute '{variable}' is not UTF-8")))
    }

    /// The inputs that a variable lists.
    pub(crate) fn inputs(&self, variable: &str) -> Result<Vec<StorePath>> {
        self.text(variable)?.split_whitespace().map(|path| self.declared(path)).collect()
    }

    /// The one input that a variable names.
    pub fn input(&self, variable: &str) -> Result<StorePath> {
        self.declared(self.text(variable)?)
    }

    /// The input at this logical path.
    pub fn declared(&self, path: &str) -> Result<StorePath> {
        let input = path.parse().ok().filter(|path| self.derivation.input_sources.contains(path));
        input.ok_or_else(|| self.lacks("input", path))
    }

    /// The inputs and all that they refer to.
    pub(crate) fn closure(&self) -> Result<BTreeSet<StorePath>> {
        self.store.closure(&self.derivation.input_sources)
    }

    /// The object that is remembered under a key of the builtin's own, here or else in a cache.
    pub fn recall(&self, key: &StorePath, what: &str) -> Result<Option<StorePath>> {
        let name = format!("{what} for {}", self.task.name);
        Ok(self.builder.remembered(key, &name, self.cancelled)?.inspect(|it| self.mention(it)))
    }

    pub fn remember(&self, key: &StorePath, object: &StorePath) -> Result<()> {
        self.mention(object);
        self.store.add_realisation(key, &[("out".into(), object.clone())].into())
    }

    /// Has an object travel with the outputs.
    pub fn mention(&self, object: &StorePath) {
        held(&self.extras).insert(object.clone());
    }

    /// Says what it is doing, as a line of a build's output would.
    pub fn tell(&self, line: &str) {
        self.progress.printed(self.task, line);
    }

    /// Fails once the result is no longer wanted. A long run asks now and then.
    pub fn check_wanted(&self) -> Result<()> {
        if let Some(fault) = self.host_fault.get() {
            return Err(fault.clone());
        }
        if self.is_wanted() { Ok(()) } else { Err(interrupted()) }
    }

    pub fn is_wanted(&self) -> bool {
        !self.cancelled.is_cancelled() && self.host_fault.get().is_none()
    }

    /// Ends the run on all of its threads, as an interrupt does. From now on, [`Self::check_wanted`]
    /// fails with the first `fault` that was given.
    pub fn abort(&self, fault: Error) {
        self.host_fault.get_or_init(|| fault);
    }

    /// Returns what a test records its passes and failures with. Panics for any other job.
    pub fn recorder(&self) -> &Recorder<'_> {
        self.recorder.as_ref().expect("the planner gives every test a shortcut")
    }

    /// The inputs that `__runtimeInputs` lists. They follow the outputs wherever those run, even
    /// an output that is one file with no room to mention them.
    pub(crate) fn runtime_inputs(&self) -> BTreeSet<StorePath> {
        const NAME: &str = "__runtimeInputs";
        let json =
            self.derivation.variable("__json").map(serde_json::from_slice::<serde_json::Value>);
        let structured = json.and_then(|json| Some(json.ok()?.get(NAME)?.to_string()));
        let listed = structured.as_deref().map(str::as_bytes).or(self.derivation.variable(NAME));
        let listed = listed.unwrap_or_default();
        let inputs = self.derivation.input_sources.iter();
        inputs.filter(|input| listed.contains_str(input.to_basename())).cloned().collect()
    }

    fn lacks(&self, what: &str, name: &str) -> Error {
        Error::input(format!("'{}' has no {what} '{name}'", self.derivation.name))
    }
}

/// The error for a panic. It says nothing about the build or test that was running.
pub fn internal_error() -> Error {
    Error::host("store itself failed; please report this")
}

pub(crate) fn interrupted() -> Error {
    Error::failure("it was interrupted")
}
