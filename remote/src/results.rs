//! What a cache says that a key has come to: a build, a test, a case, a snapshot or a command.
//!
//! Nothing but a signature can vouch for that.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use store_core::{Outcome, StorePath};

use crate::PublicKey;
use crate::narinfo::MOST_SIGNATURES;

pub(crate) const FOLDER: &str = "results";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SignedOutcome {
    pub key: StorePath,
    pub outcome: Outcome,
    pub signatures: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Written {
    key: String,
    outputs: BTreeMap<String, String>,
    via: Option<String>,
    signatures: BTreeSet<String>,
}

impl SignedOutcome {
    pub(crate) fn name_of(key: &StorePath) -> String {
        format!("{FOLDER}/{}.json", key.to_basename())
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let Written { key, outputs, via, signatures } =
            serde_json::from_slice(bytes).map_err(|cause| cause.to_string())?;
        let path =
            |name: String| StorePath::from_basename(name.as_bytes()).map_err(|it| it.to_string());
        let outputs = outputs.into_iter().map(|(name, object)| Ok((name, path(object)?)));
        let outputs = outputs.collect::<Result<BTreeMap<_, _>, String>>()?;
        if outputs.is_empty() {
            return Err("it has no outputs".into());
        }
        let outcome = Outcome { outputs, via: via.map(path).transpose()? };
        let signatures = signatures.into_iter().take(MOST_SIGNATURES).collect();
        Ok(Self { key: path(key)?, outcome, signatures })
    }

    pub(crate) fn text(&self) -> String {
        serde_json::to_string(&self.written()).expect("it is plain data") + "\n"
    }

    /// What is signed.
    pub(crate) fn fingerprint(&self) -> String {
        let Written { key, outputs, via, .. } = self.written();
        serde_json::json!(["store-result-1", key, outputs, via]).to_string()
    }

    pub(crate) fn is_vouched_for(&self, keys: &[PublicKey]) -> bool {
        let text = self.fingerprint();
        keys.iter().any(|key| key.has_signed(&text, &self.signatures))
    }

    fn written(&self) -> Written {
        let outputs =
            self.outcome.outputs.iter().map(|(name, it)| (name.clone(), it.to_basename()));
        Written {
            key: self.key.to_basename(),
            outputs: outputs.collect(),
            via: self.outcome.via.as_ref().map(StorePath::to_basename),
            signatures: self.signatures.clone(),
        }
    }
}
