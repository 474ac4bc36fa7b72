//! [`BuildJob`]: what a sandboxed build or a builtin can access while it runs one derivation. A
//! builtin is a builder that is Rust code in this program, such as a download or a VM test.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bstr::ByteSlice;
use parking_lot::Mutex;
use store_core::{
    CancellationToken, Derivation, Error, Outputs, Result, ScratchDirectory, Store, StorePath,
};

use crate::{BuildLimits, Builder, FailureRecorder, Progress, ProgressTask, interrupted_error};

/// The attribute that lists inputs which the outputs depend on even if they do not mention them.
const RUNTIME_INPUTS_ATTRIBUTE: &str = "__runtimeInputs";

/// One run of a derivation: its attributes and inputs, where to create its outputs, and its cancellation.
pub struct BuildJob<'a> {
    pub store: &'a Store,
    pub progress: &'a Arc<dyn Progress>,
    /// The derivation, with each input derivation and each placeholder replaced by a store path. So
    /// all its inputs are in `input_sources`.
    pub derivation: Derivation,
    /// The path of the derivation as the evaluator wrote it.
    pub path: &'a StorePath,
    /// Whether this run is for `--check`, and so may reuse nothing from earlier runs.
    pub is_check: bool,
    /// Whether this process is a remote execution worker, which runs the derivation for another host.
    pub(crate) is_on_worker: bool,
    pub(crate) builder: &'a Builder,
    /// The store path under which each output is built.
    pub(crate) outputs: Outputs,
    /// The temporary directory in which the outputs are created.
    pub(crate) output_directory: ScratchDirectory,
    /// The objects that the run has used or created besides its inputs and outputs, such as
    /// snapshots of virtual machines.
    pub(crate) related_objects: Mutex<BTreeSet<StorePath>>,
    pub(crate) task: &'a ProgressTask,
    pub(crate) limits: BuildLimits,
    /// A child of the scheduler's token, so that [`Self::abort`] can cancel this run alone.
    pub(crate) cancellation: CancellationToken,
    /// The first error that was passed to [`Self::abort`].
    pub(crate) abort_error: OnceLock<Error>,
    /// This is `Some` if the derivation is a test.
    pub(crate) recorder: Option<FailureRecorder<'a>>,
}

impl BuildJob<'_> {
    /// Returns the host path at which to create the output `name`.
    pub fn output(&self, name: &str) -> Result<PathBuf> {
        let path = self.outputs.get(name).ok_or_else(|| self.missing_error("output", name))?;
        Ok(self.output_directory.join(path.to_basename()))
    }

    /// Returns the value of an attribute of the derivation. Fails if it is missing or is not UTF-8.
    pub fn attribute(&self, attribute: &str) -> Result<&str> {
        let Some(value) = self.derivation.variable(attribute) else {
            return Err(self.missing_error("attribute", attribute));
        };
        value
            .to_str()
            .map_err(|_| Error::input(format!("the attribute '{attribute}' is not UTF-8")))
    }

    /// Returns the one input whose store path is the value of `attribute`.
    pub fn input(&self, attribute: &str) -> Result<StorePath> {
        self.declared_input(self.attribute(attribute)?)
    }

    /// Returns the inputs whose store paths `attribute` lists, separated by white space.
    pub fn inputs(&self, attribute: &str) -> Result<Vec<StorePath>> {
        self.attribute(attribute)?
            .split_whitespace()
            .map(|path| self.declared_input(path))
            .collect()
    }

    /// Parses a store path, and fails unless it is an input of the derivation.
    pub fn declared_input(&self, path: &str) -> Result<StorePath> {
        match path.parse() {
            Ok(input) if self.derivation.input_sources.contains(&input) => Ok(input),
            _ => Err(self.missing_error("input", path)),
        }
    }

    /// Looks up an intermediate result that a builtin has cached under a key of its own, first in the
    /// store and then in the binary caches. `description` names the object in the progress display.
    pub fn cached_object(&self, key: &StorePath, description: &str) -> Result<Option<StorePath>> {
        let name = format!("{description} for {}", self.task.name);
        let object = self.builder.cached_object(key, &name, &self.cancellation)?;
        if let Some(object) = &object {
            self.add_related_object(object);
        }
        Ok(object)
    }

    /// Caches `object` under `key`, so that [`Self::cached_object`] finds it in later runs.
    pub fn cache_object(&self, key: &StorePath, object: &StorePath) -> Result<()> {
        self.add_related_object(object);
        self.store.cache().add_object(key, object)
    }

    /// Records that the run has used or created `object`, so that an upload of the outputs can include it.
    pub fn add_related_object(&self, object: &StorePath) {
        self.related_objects.lock().insert(object.clone());
    }

    /// Shows `line` in the progress display, like a line of a build's log.
    pub fn log_line(&self, line: &str) {
        self.progress.printed(self.task, line);
    }

    /// Returns the token that is cancelled when the run is interrupted or aborted.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }

    /// Fails once the run has been interrupted or aborted. A long run calls this between its steps.
    pub fn check_cancelled(&self) -> Result<()> {
        if self.should_continue() {
            return Ok(());
        }
        Err(self.abort_error.get().cloned().unwrap_or_else(interrupted_error))
    }

    /// Whether the run has been neither interrupted nor aborted.
    pub fn should_continue(&self) -> bool {
        !self.cancellation.is_cancelled()
    }

    /// Cancels this run on all its threads because of a fault of the host. From now on,
    /// [`Self::check_cancelled`] fails with the first `fault` that was given.
    pub fn abort(&self, fault: Error) {
        self.abort_error.get_or_init(|| fault);
        self.cancellation.cancel();
    }

    /// Returns the recorder of a test's passes and failures. Panics if the derivation is not a test.
    pub fn recorder(&self) -> &FailureRecorder<'_> {
        self.recorder.as_ref().expect("the planner gives every test an alias key")
    }

    /// Returns the inputs that `__runtimeInputs` lists. They become references of the outputs, even of
    /// an output that is a single file with no place to mention them.
    pub(crate) fn runtime_inputs(&self) -> BTreeSet<StorePath> {
        let structured_value = self.structured_attribute(RUNTIME_INPUTS_ATTRIBUTE);
        let list = match &structured_value {
            Some(json) => json.as_bytes(),
            None => self.derivation.variable(RUNTIME_INPUTS_ATTRIBUTE).unwrap_or_default(),
        };
        let inputs = self.derivation.input_sources.iter();
        inputs.filter(|input| list.contains_str(input.to_basename())).cloned().collect()
    }

    /// Returns the JSON text of an attribute, if the derivation uses `__structuredAttrs` and has it.
    fn structured_attribute(&self, name: &str) -> Option<String> {
        let attributes: serde_json::Value =
            serde_json::from_slice(self.derivation.variable("__json")?).ok()?;
        Some(attributes.get(name)?.to_string())
    }

    fn missing_error(&self, kind: &str, name: &str) -> Error {
        Error::input(format!("'{}' has no {kind} '{name}'", self.derivation.name))
    }
}
