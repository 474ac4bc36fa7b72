//! One run of one resolved derivation, from its lock to its registered outputs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bstr::ByteSlice;
use store_core::{
    Built, Derivation, Error, Output, Outputs, Result, Scratch, Store, StorePath, build_text_path,
    files, output_path_name, own_placeholder,
};

use crate::{Activity, Builder, Progress, Task, command};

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
    pub(crate) outputs: Outputs,
    pub(crate) folder: Scratch,
    cancelled: &'a AtomicBool,
}

/// A derivation whose inputs are all in the store.
pub(crate) struct Ready {
    pub path: StorePath,
    pub resolved: Derivation,
    /// The path of the resolved derivation, under which its result is remembered.
    pub key: StorePath,
    /// The root file system of a sandboxed build.
    pub root: Option<StorePath>,
    pub task: Task,
}

/// What a run gave.
pub(crate) struct Finished {
    pub outputs: Outputs,
    pub verdict: Verdict,
    pub remembered: bool,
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
    pub fn inputs(&self, variable: &str) -> Result<Vec<StorePath>> {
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
    pub fn closure(&self) -> Result<BTreeSet<StorePath>> {
        self.store.closure(&self.derivation.input_sources)
    }

    /// Fails once the result is no longer wanted. A long run asks now and then.
    pub fn check_wanted(&self) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) { Err(Error::work("cancelled")) } else { Ok(()) }
    }

    /// The inputs that `__runtimeInputs` lists. They follow the outputs wherever those run, even
    /// an output that is one file with no room to mention them.
    fn runtime_inputs(&self) -> BTreeSet<StorePath> {
        let listed = self.derivation.variable("__runtimeInputs").unwrap_or_default();
        let inputs = self.derivation.input_sources.iter();
        inputs.filter(|input| listed.contains_str(input.to_basename())).cloned().collect()
    }

    fn lacks(&self, what: &str, name: &str) -> Error {
        Error::input(format!("'{}' has no {what} '{name}'", self.derivation.name))
    }
}

impl Builder {
    pub(crate) fn run(&self, ready: &Ready, cancelled: &AtomicBool) -> Result<Finished> {
        // Whoever held the lock may have been making the same thing.
        let _lock = self.store.lock(&ready.key.to_basename())?;
        if let Some(outputs) = self.recall(&ready.resolved, &ready.key)? {
            return Ok(Finished { outputs, verdict: Verdict::Passed, remembered: true });
        }
        let job = self.job(ready, cancelled)?;
        let (verdict, candidates) = match (self.builtin(&ready.resolved)?, &ready.root) {
            (Some(builtin), _) => (builtin.run(&job)?, builtin.may_refer_to(&job)?),
            (None, Some(root)) => (Verdict::Passed, command::run(&job, root)?),
            (None, None) => unreachable!("the planner gives every command a root"),
        };
        let floats = ready.resolved.outputs.values().all(|o| matches!(o, Output::Floating(..)));
        if let (Verdict::Failed(error), false) = (&verdict, floats) {
            // An object at a path that the derivation decides would be taken for a pass.
            return Err(error.clone());
        }
        let outputs = self.store.add_outputs(&Built {
            derivation: &ready.resolved,
            derivation_path: &ready.path,
            outputs: &job.outputs,
            folder: job.folder.path(),
            candidates: &candidates,
            required: &job.runtime_inputs(),
        })?;
        match verdict {
            Verdict::Passed if floats => self.store.add_realisation(&ready.key, &outputs)?,
            Verdict::Passed => {}
            // A pass that a rerun has contradicted is not to be believed again.
            Verdict::Failed(_) => self.store.remove_realisation(&ready.key)?,
        }
        Ok(Finished { outputs, verdict, remembered: false })
    }

    /// The outputs that a resolved derivation gave before, if they may stand for a run now.
    pub(crate) fn recall(&self, resolved: &Derivation, key: &StorePath) -> Result<Option<Outputs>> {
        if self.builtin(resolved)?.is_some_and(|builtin| !builtin.may_recall(resolved)) {
            return Ok(None);
        }
        match self.known_outputs(resolved)? {
            Some(outputs) => Ok(Some(outputs)),
            None => self.store.realisation(key),
        }
    }

    /// The outputs, if the derivation decides their paths and they are all in the store.
    pub(crate) fn known_outputs(&self, derivation: &Derivation) -> Result<Option<Outputs>> {
        let mut outputs = Outputs::new();
        for name in derivation.outputs.keys() {
            match derivation.output_path(name)? {
                Some(path) if self.store.contains(&path)? => outputs.insert(name.clone(), path),
                _ => return Ok(None),
            };
        }
        Ok(Some(outputs))
    }

    /// `None` if the builder is a program.
    pub(crate) fn builtin(&self, derivation: &Derivation) -> Result<Option<&dyn Builtin>> {
        let Some(name) = derivation.builder.strip_prefix(b"builtin:") else { return Ok(None) };
        match self.builtins.get(name.to_str_lossy().as_ref()) {
            Some(builtin) => Ok(Some(builtin.as_ref())),
            None => Err(Error::input(format!("there is no builder '{}'", derivation.builder))),
        }
    }

    fn job<'a>(&'a self, ready: &'a Ready, cancelled: &'a AtomicBool) -> Result<Job<'a>> {
        let mut derivation = ready.resolved.clone();
        let mut outputs = Outputs::new();
        for name in derivation.outputs.keys() {
            let path = derivation.output_path(name)?;
            outputs.insert(name.clone(), path.map_or_else(|| provisional(&derivation, name), Ok)?);
        }
        let paths = outputs.iter().map(|(name, path)| (own_placeholder(name), path.to_string()));
        derivation.fill_placeholders(&paths.collect::<BTreeMap<_, _>>());
        let folder = self.store.scratch()?;
        files::set_mode(folder.path(), 0o775)?;
        let (store, progress) = (self.store.as_ref(), &self.progress);
        Ok(Job { store, progress, derivation, path: &ready.path, outputs, folder, cancelled })
    }
}

/// The path under which a floating output is built. It follows from the name alone, so that a
/// checksum which covers it, such as a build ID, is the same whenever the code is.
fn provisional(derivation: &Derivation, output: &str) -> Result<StorePath> {
    let name = output_path_name(&derivation.name, output).map_err(Error::input)?;
    build_text_path(&name, b"a floating output before it has a path", []).map_err(Error::input)
}
