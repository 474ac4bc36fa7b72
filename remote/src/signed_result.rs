//! The file in which a binary cache records a cached result: the outputs that belong to the cache key of a
//! build, a test, one case of a test, a VM snapshot or a command. A cache key is a hash of all the inputs,
//! in the form of a store path.
//!
//! Unlike a content-addressed object, a result cannot be checked by hashing, so it always needs a signature.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use store_core::{CachedResult, StorePath};

use crate::keys::PublicKey;
use crate::narinfo::MAX_SIGNATURES;

/// The directory of a binary cache that has the result files.
pub(crate) const RESULTS_DIRECTORY: &str = "results";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SignedResult {
    /// The cache key.
    pub key: StorePath,
    pub result: CachedResult,
    pub signatures: BTreeSet<String>,
}

/// The JSON form of a [`SignedResult`], in which store paths are written as `HASH-NAME`.
#[derive(Serialize, Deserialize)]
struct ResultJson {
    key: String,
    outputs: BTreeMap<String, String>,
    /// If `key` is an alias (the key of a derivation whose inputs are not resolved yet), the cache key that
    /// it leads to. An alias whose output paths follow from the resolved derivation has none.
    via: Option<String>,
    signatures: BTreeSet<String>,
}

impl SignedResult {
    /// Returns the name of the file for a cache key, relative to the top of the binary cache.
    pub(crate) fn file_name(key: &StorePath) -> String {
        format!("{RESULTS_DIRECTORY}/{}.json", key.to_basename())
    }

    /// Parses a result file. The error is a phrase that says what is wrong with the file.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let json: ResultJson = serde_json::from_slice(bytes).map_err(|cause| cause.to_string())?;
        let parse_path = |name: String| {
            StorePath::from_basename(name.as_bytes()).map_err(|cause| cause.to_string())
        };
        let mut outputs = BTreeMap::new();
        for (name, object) in json.outputs {
            outputs.insert(name, parse_path(object)?);
        }
        if outputs.is_empty() {
            return Err("it has no outputs".into());
        }
        let result = CachedResult { outputs, via: json.via.map(parse_path).transpose()? };
        let signatures = json.signatures.into_iter().take(MAX_SIGNATURES).collect();
        Ok(Self { key: parse_path(json.key)?, result, signatures })
    }

    pub(crate) fn to_text(&self) -> String {
        serde_json::to_string(&self.to_json()).expect("strings can be serialised") + "\n"
    }

    /// Returns the text that signatures cover.
    pub(crate) fn fingerprint(&self) -> String {
        let ResultJson { key, outputs, via, .. } = self.to_json();
        serde_json::json!(["store-result-1", key, outputs, via]).to_string()
    }

    /// Returns whether one of `trusted_keys` has signed this result.
    pub(crate) fn is_trusted(&self, trusted_keys: &[PublicKey]) -> bool {
        let fingerprint = self.fingerprint();
        trusted_keys.iter().any(|key| key.has_signed(&fingerprint, &self.signatures))
    }

    fn to_json(&self) -> ResultJson {
        let outputs =
            self.result.outputs.iter().map(|(name, object)| (name.clone(), object.to_basename()));
        ResultJson {
            key: self.key.to_basename(),
            outputs: outputs.collect(),
            via: self.result.via.as_ref().map(StorePath::to_basename),
            signatures: self.signatures.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{secret_key, store_path};

    #[test]
    fn a_signature_covers_the_cache_key_and_the_outputs() {
        let signer = secret_key("one");
        let trusted = [signer.public().clone()];
        let result =
            CachedResult { outputs: [("out".into(), store_path("output"))].into(), via: None };
        let mut signed =
            SignedResult { key: store_path("cache-key"), result, signatures: BTreeSet::new() };
        assert!(!signed.is_trusted(&trusted));
        signed.signatures.insert(signer.sign(&signed.fingerprint()));

        let text = signed.to_text();
        assert!(SignedResult::parse(text.as_bytes()).unwrap().is_trusted(&trusted));
        for (old, new) in [("-cache-key", "-other"), ("-output", "-other"), ("\"out\"", "\"dev\"")]
        {
            assert!(
                !SignedResult::parse(text.replace(old, new).as_bytes())
                    .unwrap()
                    .is_trusted(&trusted)
            );
        }
    }
}
