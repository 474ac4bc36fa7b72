//! Remembers what a derivation, as it was written, came to under a lock.
//!
//! With that, its result is found without a walk of its inputs, and so even after those have been
//! collected, or on a host that has never had them.

use std::collections::HashMap;

use store_core::{Outcome, Outputs, Result, StorePath, shortcut_key};

use crate::Builder;

pub(crate) struct Shortcuts<'a> {
    builder: &'a Builder,
    /// Of the lock, when the first was looked up.
    fingerprint: Option<String>,
    /// Each with the key of its realisation, unless its resolved form decides its outputs.
    new: Vec<(StorePath, Option<StorePath>)>,
}

impl<'a> Shortcuts<'a> {
    pub(crate) fn new(builder: &'a Builder) -> Self {
        Self { builder, fingerprint: None, new: Vec::new() }
    }

    pub(crate) fn key(&mut self, derivation: &StorePath) -> Result<StorePath> {
        let fingerprint = match &mut self.fingerprint {
            Some(fingerprint) => fingerprint,
            empty => empty.insert(self.builder.debian.fingerprint()?),
        };
        Ok(shortcut_key(derivation, fingerprint))
    }

    /// Like [`Self::key`], but under the lock as it has grown since the first lookup.
    pub(crate) fn current_key(&self, derivation: &StorePath) -> Result<StorePath> {
        Ok(shortcut_key(derivation, &self.builder.debian.fingerprint()?))
    }

    pub(crate) fn follow(&mut self, derivation: &StorePath) -> Result<Option<Outcome>> {
        self.builder.store.outcome(&self.key(derivation)?)
    }

    pub(crate) fn add(&mut self, derivation: &StorePath, via: Option<&StorePath>) {
        self.new.push((derivation.clone(), via.cloned()));
    }

    /// Writes the new ones that have been realised, under the lock as it has grown meanwhile.
    pub(crate) fn save(&self, realised: &HashMap<StorePath, Outputs>) {
        if !self.new.is_empty()
            && let Ok(fingerprint) = self.builder.debian.fingerprint()
        {
            for (derivation, via) in &self.new {
                if let Some(outputs) = realised.get(derivation).cloned() {
                    let outcome = Outcome { outputs, via: via.clone() };
                    self.builder
                        .store
                        .add_shortcut(&shortcut_key(derivation, &fingerprint), &outcome);
                }
            }
        }
    }
}
