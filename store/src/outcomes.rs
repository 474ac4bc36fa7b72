//! What a key has come to, as other stores are told it and tell it.
//!
//! Most keys have a realisation. A shortcut is the key of a derivation as it was written, under a
//! lock. It has only a note, since a walk of the derivation's inputs finds the same.

use serde::{Deserialize, Serialize};

use crate::{Error, Outputs, Result, Store, StorePath, build_text_path};

const SHORTCUT: &str = "shortcut";
const REVOKED: &str = "revoked";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub outputs: Outputs,
    /// The key whose realisation a shortcut leads to. That may be replaced or taken back.
    pub via: Option<StorePath>,
}

#[derive(Serialize, Deserialize)]
enum Shortcut {
    Via(String),
    /// Where the resolved derivation decides them.
    Outputs(Vec<(String, String)>),
}

/// `circumstances` stands for all that decides, beside a derivation, what it is resolved to.
pub fn shortcut_key(derivation: &StorePath, circumstances: &str) -> StorePath {
    build_text_path(SHORTCUT, format!("{derivation} {circumstances}").as_bytes(), [])
        .expect("the name is valid")
}

impl Store {
    /// `None` unless all of its outputs are here.
    pub fn outcome(&self, key: &StorePath) -> Result<Option<Outcome>> {
        let via =
            match (key.name() == SHORTCUT).then(|| self.notes(SHORTCUT).read(key.to_basename())) {
                None => None,
                Some(None) => return Ok(None),
                Some(Some(Shortcut::Via(via))) => via.parse().ok(),
                Some(Some(Shortcut::Outputs(paths))) => {
                    let outputs =
                        paths.into_iter().map(|(name, path)| Some((name, path.parse().ok()?)));
                    let outputs = self.if_here(outputs.collect())?;
                    return Ok(outputs.map(|outputs| Outcome { outputs, via: None }));
                }
            };
        Ok(self.realisation(via.as_ref().unwrap_or(key))?.map(|outputs| Outcome { outputs, via }))
    }

    /// Takes another store's word for it.
    pub fn add_outcome(&self, key: &StorePath, outcome: &Outcome) -> Result<()> {
        let outputs = self.if_here(Some(outcome.outputs.clone()))?;
        let outputs =
            outputs.ok_or_else(|| Error::input("its outputs are not all in the store"))?;
        if key.name() != SHORTCUT {
            return self.add_realisation(key, &outputs);
        }
        outcome.via.iter().try_for_each(|via| self.add_realisation(via, &outputs))?;
        self.add_shortcut(key, outcome);
        Ok(())
    }

    pub fn add_shortcut(&self, key: &StorePath, Outcome { outputs, via }: &Outcome) {
        let shortcut = match via {
            Some(via) => Shortcut::Via(via.to_string()),
            None => Shortcut::Outputs(
                outputs.iter().map(|(name, it)| (name.clone(), it.to_string())).collect(),
            ),
        };
        self.notes(SHORTCUT).write(key.to_basename(), &shortcut);
        outputs.values().for_each(|output| self.note_shortcut(output, key));
    }

    /// Forgets what a key gave, and accepts no other store's copy until it has been made here again.
    /// This is for snapshots. The failures of tests and commands go into a [`crate::FailureHistory`].
    pub fn revoke(&self, key: &StorePath) -> Result<()> {
        self.notes(REVOKED).write(key.to_basename(), &());
        self.remove_realisation(key)
    }

    pub fn is_revoked(&self, key: &StorePath) -> bool {
        self.notes(REVOKED).read::<()>(key.to_basename()).is_some()
    }

    pub(crate) fn reinstate(&self, key: &StorePath) {
        self.notes(REVOKED).remove(key.to_basename());
    }

    /// `None` unless all of them are in the store.
    pub fn if_here(&self, outputs: Option<Outputs>) -> Result<Option<Outputs>> {
        for path in outputs.iter().flat_map(Outputs::values) {
            if !self.contains(path)? {
                return Ok(None);
            }
        }
        Ok(outputs)
    }
}
