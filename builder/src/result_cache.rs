//! Decides when a derivation's earlier result can be used instead of running it, and caches new results.
//!
//! How a result is found depends on the kind of output:
//!
//! - If the derivation determines its output paths, the result is cached when those paths are in the store.
//! - A fixed output must also have been downloaded from the same URL or script before. Its *origin*
//!   is a cache key that stands for that URL or script. See `fetch_origin`.
//! - Floating (content-addressed) outputs are found through a *realisation*, a cache entry that
//!   lists the outputs. Its key is the path of the resolved derivation, in which each input
//!   derivation is replaced by the paths of its outputs. A test's pass must also not be
//!   contradicted by a later failure.

use std::collections::BTreeSet;

use store_core::{Derivation, DerivationOutput, Outputs, Result, StorePath};

use crate::ready::ReadyDerivation;
use crate::{Builder, Verdict, failure_history, fetch_origin};

impl Builder {
    /// Returns the outputs of an earlier run, if they can be used instead of running the derivation.
    pub(crate) fn cached_outputs(&self, ready: &ReadyDerivation) -> Result<Option<Outputs>> {
        let existing = self.existing_outputs(&ready.resolved)?;
        if !self.may_use_cache(&ready.path, &ready.resolved) {
            return Ok(None);
        }
        if let Some(outputs) = existing {
            if let Some(origin) = &ready.origin
                && !fetch_origin::matches_origin(self, origin, &outputs["out"])?
            {
                return Ok(None);
            }
            return Ok(Some(outputs));
        }
        match self.store.cache().realisation(&ready.cache_key)? {
            Some(outputs) if self.is_cacheable(ready, &outputs)? => Ok(Some(outputs)),
            _ => Ok(None),
        }
    }

    /// Records what a run's outputs were built from, and caches them if the run has passed.
    /// `related_objects` are what the run has used or created besides its inputs and outputs.
    pub(crate) fn cache_result(
        &self,
        ready: &ReadyDerivation,
        outputs: &Outputs,
        verdict: &Verdict,
        related_objects: BTreeSet<StorePath>,
    ) -> Result<()> {
        let cache = self.store.cache();
        let mut inputs = Vec::from_iter(ready.resolved.input_sources.iter().cloned());
        inputs.extend(ready.rootfs.clone());
        inputs.extend(related_objects);
        if !inputs.is_empty() {
            for output in outputs.values() {
                cache.set_inputs(output, inputs.clone());
            }
        }

        let is_partial =
            self.builtin(&ready.resolved)?.is_some_and(|builtin| builtin.is_partial(&ready.path));
        if let Some(alias_key) = &ready.test_alias_key
            && failure_history::spec_has_failed(self, alias_key)?
        {
            // The test's cached passes are removed, so that they are not uploaded or exported. The
            // alias key, a hash of the unresolved derivation and the lock file, is invalidated too.
            // It may lead to a pass under an older cache key, if an input was garbage-collected and
            // then rebuilt to different bytes.
            cache.invalidate(alias_key)?;
            return cache.invalidate(&ready.cache_key);
        }
        let key = match &ready.origin {
            Some(origin) => origin,
            None if has_floating_outputs(&ready.resolved) && !is_partial => &ready.cache_key,
            None => return Ok(()),
        };
        if matches!(verdict, Verdict::Passed) && self.is_cacheable(ready, outputs)? {
            cache.add_realisation(key, outputs)?;
        }
        Ok(())
    }

    /// Whether the outputs of a successful run may be reused. The pass of a flaky test may not.
    pub(crate) fn is_cacheable(&self, ready: &ReadyDerivation, outputs: &Outputs) -> Result<bool> {
        let Some(alias_key) = &ready.test_alias_key else { return Ok(true) };
        failure_history::is_pass_trusted(
            self,
            alias_key,
            &failure_history::passed_parts(self, &ready.resolved, &ready.cache_key, outputs)?,
        )
    }

    /// Whether the derivation at `path` may use a cached result at all. A
    /// [`Builtin`](crate::Builtin) can forbid that, as the one for tests does under `--rerun`.
    /// `derivation` is the derivation at `path`, or its resolved form.
    pub(crate) fn may_use_cache(&self, path: &StorePath, derivation: &Derivation) -> bool {
        match self.builtin(derivation) {
            Ok(Some(builtin)) => builtin.may_use_cache(derivation) && !builtin.is_partial(path),
            _ => true,
        }
    }

    /// Whether `ready` is a download whose output is already in the store. If such a download has to
    /// run, the output came from another URL or script.
    pub(crate) fn is_refetch(&self, ready: &ReadyDerivation) -> bool {
        ready.origin.is_some() && matches!(self.existing_outputs(&ready.resolved), Ok(Some(_)))
    }

    /// Returns the outputs, if the derivation determines their paths and they are all in the store.
    pub(crate) fn existing_outputs(&self, derivation: &Derivation) -> Result<Option<Outputs>> {
        match static_output_paths(derivation)? {
            Some(outputs) if self.store.contains_all(outputs.values())? => Ok(Some(outputs)),
            _ => Ok(None),
        }
    }
}

/// Whether all outputs are content-addressed, so that their paths are known only after a run.
pub(crate) fn has_floating_outputs(derivation: &Derivation) -> bool {
    derivation.outputs.values().all(|output| matches!(output, DerivationOutput::Floating(..)))
}

/// Returns the paths of all outputs, if they are known without running the derivation.
pub(crate) fn static_output_paths(derivation: &Derivation) -> Result<Option<Outputs>> {
    let mut outputs = Outputs::new();
    for name in derivation.outputs.keys() {
        let Some(path) = derivation.output_path(name)? else { return Ok(None) };
        outputs.insert(name.clone(), path);
    }
    Ok(Some(outputs))
}
