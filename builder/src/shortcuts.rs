//! Remembers what a derivation, as it was written, came to under a lock.
//!
//! With that, its result is found without a walk of its inputs, and so even after those have been
//! collected.

use serde::{Deserialize, Serialize};
use store_core::{Notes, Outputs, Result, StorePath};

use crate::Builder;

pub(crate) struct Shortcuts<'a> {
    builder: &'a Builder,
    notes: Notes,
    /// Of the lock, when the first was looked up.
    fingerprint: Option<String>,
    new: Vec<(StorePath, Shortcut)>,
}

#[derive(Serialize, Deserialize)]
enum Shortcut {
    /// The resolved derivation. Its realisation may be replaced or taken back.
    Resolved(String),
    /// The outputs, where the resolved derivation decides them.
    Outputs(Vec<(String, String)>),
}

impl<'a> Shortcuts<'a> {
    pub(crate) fn new(builder: &'a Builder) -> Self {
        Self { builder, notes: builder.store.notes("shortcut"), fingerprint: None, new: Vec::new() }
    }

    pub(crate) fn follow(&mut self, derivation: &StorePath) -> Result<Option<Outputs>> {
        let Builder { store, debian, .. } = self.builder;
        let fingerprint = match &mut self.fingerprint {
            Some(fingerprint) => fingerprint,
            empty => empty.insert(debian.fingerprint()?),
        };
        match self.notes.read(format!("{derivation} {fingerprint}")) {
            None => Ok(None),
            Some(Shortcut::Resolved(key)) => {
                key.parse().map_or(Ok(None), |key| store.realisation(&key))
            }
            Some(Shortcut::Outputs(paths)) => {
                let mut outputs = Outputs::new();
                for (name, path) in paths {
                    match path.parse() {
                        Ok(path) if store.contains(&path)? => outputs.insert(name, path),
                        _ => return Ok(None),
                    };
                }
                Ok(Some(outputs))
            }
        }
    }

    pub(crate) fn lead_to_realisation(&mut self, derivation: &StorePath, key: &StorePath) {
        self.new.push((derivation.clone(), Shortcut::Resolved(key.to_string())));
    }

    pub(crate) fn lead_to_outputs(&mut self, derivation: &StorePath, outputs: &Outputs) {
        let paths = outputs.iter().map(|(name, path)| (name.clone(), path.to_string()));
        self.new.push((derivation.clone(), Shortcut::Outputs(paths.collect())));
    }

    /// Writes the new ones, under the lock as it has grown meanwhile.
    pub(crate) fn save(&self) {
        if !self.new.is_empty()
            && let Ok(fingerprint) = self.builder.debian.fingerprint()
        {
            for (derivation, shortcut) in &self.new {
                self.notes.write(format!("{derivation} {fingerprint}"), shortcut);
            }
        }
    }
}
