//! Caches results under the unresolved derivation, so that they are found without realising any input.
//!
//! A result's own cache key is the *resolved* derivation, in which each input derivation is
//! replaced by the paths of its outputs. That key is known only once all inputs are in the store.
//! An *alias key* is a second key for the same result. It is a hash of the derivation as the
//! evaluator wrote it, and of the lock file (`store.lock`, which records the version of each
//! package). So an alias key finds the result even after the inputs have been garbage-collected, or
//! on a host that has never had them.

use std::collections::HashMap;

use store_core::{CachedResult, Outputs, Result, StorePath, alias_key};

use crate::Builder;

/// Looks up alias keys during one call of [`Builder::realise`], and collects the aliases to save
/// when that call ends.
pub(crate) struct AliasKeys<'a> {
    builder: &'a Builder,
    /// The fingerprint of the lock file at the time of the first lookup.
    initial_fingerprint: Option<String>,
    unsaved: Vec<UnsavedAlias>,
}

struct UnsavedAlias {
    derivation: StorePath,
    /// The result's own cache key. This is `None` for input-addressed outputs, which are found by
    /// their paths and need no key.
    cache_key: Option<StorePath>,
}

impl<'a> AliasKeys<'a> {
    pub(crate) fn new(builder: &'a Builder) -> Self {
        Self { builder, initial_fingerprint: None, unsaved: Vec::new() }
    }

    /// Returns the alias key of `derivation` under the lock file as it was when this method was
    /// first called.
    pub(crate) fn initial_key(&mut self, derivation: &StorePath) -> Result<StorePath> {
        let fingerprint = match &mut self.initial_fingerprint {
            Some(fingerprint) => fingerprint,
            unset => unset.insert(self.builder.packages.fingerprint()?),
        };
        Ok(alias_key(derivation, fingerprint))
    }

    /// Returns the alias key of `derivation` under the lock file as it is now, including the
    /// packages that this command has added to it.
    pub(crate) fn current_key(&self, derivation: &StorePath) -> Result<StorePath> {
        Ok(alias_key(derivation, &self.builder.packages.fingerprint()?))
    }

    /// Returns the result that the store has cached under the alias key of `derivation`.
    pub(crate) fn look_up(&mut self, derivation: &StorePath) -> Result<Option<CachedResult>> {
        self.builder.store.cache().result(&self.initial_key(derivation)?)
    }

    /// Schedules an alias for `derivation`, which [`Self::save`] writes if the derivation gets realised.
    pub(crate) fn add(&mut self, derivation: &StorePath, cache_key: Option<&StorePath>) {
        self.unsaved
            .push(UnsavedAlias { derivation: derivation.clone(), cache_key: cache_key.cloned() });
    }

    /// Writes the scheduled aliases of the derivations in `realised`. Their keys use the final state of
    /// the lock file, because that is the state which the next command will see.
    pub(crate) fn save(&self, realised: &HashMap<StorePath, Outputs>) {
        if self.unsaved.is_empty() {
            return;
        }
        let Ok(fingerprint) = self.builder.packages.fingerprint() else { return };
        for UnsavedAlias { derivation, cache_key } in &self.unsaved {
            if let Some(outputs) = realised.get(derivation) {
                let result = CachedResult { outputs: outputs.clone(), via: cache_key.clone() };
                self.builder.store.cache().add_alias(&alias_key(derivation, &fingerprint), &result);
            }
        }
    }
}
