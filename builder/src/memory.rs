//! Remembers what a run gave, and says when that may stand for another run.

use std::collections::BTreeSet;

use store_core::{Derivation, Output, Outputs, Result, StorePath};

use crate::attempt::Ready;
use crate::{Builder, Verdict};

impl Builder {
    /// The outputs that a resolved derivation gave before, if they may stand for a run now.
    pub(crate) fn recall(&self, ready: &Ready) -> Result<Option<Outputs>> {
        let Ready { path, resolved, key, origin, .. } = ready;
        match (self.known_outputs(resolved)?, origin) {
            _ if !self.may_recall(path, resolved) => Ok(None),
            (Some(outputs), Some(origin)) => {
                Ok(self.came_from(origin, &outputs["out"])?.then_some(outputs))
            }
            (Some(outputs), None) => Ok(Some(outputs)),
            (None, _) => match self.store.realisation(key)? {
                Some(outputs) if self.may_cache(ready, &outputs)? => Ok(Some(outputs)),
                _ => Ok(None),
            },
        }
    }

    /// Whether a successful run may stand for later runs. The pass of a flaky test may not.
    pub(crate) fn may_cache(&self, ready: &Ready, pass: &Outputs) -> Result<bool> {
        let Some(shortcut) = &ready.shortcut else { return Ok(true) };
        self.is_trusted(shortcut, &self.passed_parts(&ready.resolved, &ready.key, pass)?)
    }

    /// `derivation` is the one at `path`, or its resolved form.
    pub(crate) fn may_recall(&self, path: &StorePath, derivation: &Derivation) -> bool {
        let builtin = self.builtin(derivation).ok().flatten();
        builtin.is_none_or(|it| it.may_recall(derivation) && !it.is_partial(path))
    }

    /// Whether this is a fetch whose output is here already, from another origin.
    pub(crate) fn is_refetch(&self, ready: &Ready) -> bool {
        ready.origin.is_some() && matches!(self.known_outputs(&ready.resolved), Ok(Some(_)))
    }

    /// The outputs, if the derivation decides their paths and they are all in the store.
    pub(crate) fn known_outputs(&self, derivation: &Derivation) -> Result<Option<Outputs>> {
        self.store.if_here(paths_of(derivation)?)
    }

    /// `extras` are the objects that the run has used or left, besides its inputs and outputs.
    pub(crate) fn remember(
        &self,
        ready: &Ready,
        outputs: &Outputs,
        verdict: &Verdict,
        extras: BTreeSet<StorePath>,
    ) -> Result<()> {
        let inputs: Vec<_> =
            ready.resolved.input_sources.iter().chain(&ready.root).cloned().chain(extras).collect();
        if !inputs.is_empty() {
            outputs.values().for_each(|output| self.store.note_inputs(output, inputs.clone()));
        }
        let is_whole = self.builtin(&ready.resolved)?.is_none_or(|it| !it.is_partial(&ready.path));
        let is_keyed = floats(&ready.resolved) && is_whole;
        if let Some(shortcut) = &ready.shortcut
            && self.spec_has_failed(shortcut)?
        {
            return self.drop_passes(shortcut, &ready.key);
        }
        match (verdict, ready.origin.as_ref().or(is_keyed.then_some(&ready.key))) {
            (Verdict::Passed, Some(key)) if self.may_cache(ready, outputs)? => {
                self.store.add_realisation(key, outputs)
            }
            _ => Ok(()),
        }
    }
}

/// Whether only a run shows the paths of its outputs.
pub(crate) fn floats(derivation: &Derivation) -> bool {
    derivation.outputs.values().all(|output| matches!(output, Output::Floating(..)))
}

/// The outputs, if the derivation decides their paths.
pub(crate) fn paths_of(derivation: &Derivation) -> Result<Option<Outputs>> {
    let path = |name: &String| Ok(derivation.output_path(name)?.map(|it| (name.clone(), it)));
    derivation.outputs.keys().map(path).collect()
}
