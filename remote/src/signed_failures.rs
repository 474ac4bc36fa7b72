//! The file in which a binary cache records a failure history. A failure history lists the failures of one
//! test or command, so that a host does not use a cached pass which another host has contradicted.
//!
//! The file has one signed copy of the history for each signer. A reader merges the copies that a trusted
//! key has signed. A writer replaces only its own copy, so it neither erases nor signs the copies of
//! signers that it does not trust.

use serde::{Deserialize, Serialize};
use store_core::{FailureHistory, HistoryKey};

use crate::keys::{PublicKey, SecretKey, signer_name};
use crate::narinfo::{MAX_DOCUMENT_SIZE, MAX_SIGNATURES};
use crate::signed_result::SignedResult;

/// The contents of a binary cache's file for one [`HistoryKey`].
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SignedHistories {
    /// The most recently written copy comes first.
    histories: Vec<SignedHistory>,
}

/// One signer's copy of a failure history.
#[derive(PartialEq, Serialize, Deserialize)]
struct SignedHistory {
    failures: FailureHistory,
    signature: String,
}

impl SignedHistories {
    /// Returns the name of the file, which is in the same directory as the result files.
    pub(crate) fn file_name(key: &HistoryKey) -> String {
        SignedResult::file_name(key.path())
    }

    /// Parses the file. The error is a phrase that says what is wrong with it.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut parsed: Self = serde_json::from_slice(bytes).map_err(|cause| cause.to_string())?;
        parsed.histories.truncate(MAX_SIGNATURES);
        Ok(parsed)
    }

    pub(crate) fn to_text(&self) -> String {
        serde_json::to_string(self).expect("a history can be serialised") + "\n"
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.histories.is_empty()
    }

    pub(crate) fn signatures(&self) -> impl Iterator<Item = &String> {
        self.histories.iter().map(|history| &history.signature)
    }

    /// Merges the copies that one of `trusted_keys` has signed.
    pub(crate) fn merge_trusted(
        &self,
        key: &HistoryKey,
        trusted_keys: &[PublicKey],
    ) -> FailureHistory {
        self.merge_if(|SignedHistory { failures, signature }| {
            let fingerprint = fingerprint(key, failures);
            trusted_keys.iter().any(|trusted| trusted.has_signed(&fingerprint, [signature]))
        })
    }

    /// Merges all copies, for a server that trusts whoever may write to it.
    pub(crate) fn merge_all(&self) -> FailureHistory {
        self.merge_if(|_| true)
    }

    /// Adds `failures`, signed, in place of the copy that the same key has signed before.
    pub(crate) fn sign(&mut self, key: &HistoryKey, failures: FailureHistory, signer: &SecretKey) {
        let signature = signer.sign(&fingerprint(key, &failures));
        self.insert(SignedHistory { failures, signature });
    }

    /// Adds the copies in `newer`, each in place of the copy from the same signer.
    pub(crate) fn update(&mut self, newer: Self) {
        for history in newer.histories.into_iter().rev() {
            self.insert(history);
        }
    }

    /// Adds a copy, and drops the oldest copies if the file would be too large for a reader.
    fn insert(&mut self, history: SignedHistory) {
        if self.histories.contains(&history) {
            return;
        }
        self.histories
            .retain(|other| signer_name(&other.signature) != signer_name(&history.signature));
        self.histories.insert(0, history);
        self.histories.truncate(MAX_SIGNATURES);
        while self.histories.len() > 1 && self.to_text().len() as u64 > MAX_DOCUMENT_SIZE {
            self.histories.pop();
        }
    }

    fn merge_if(&self, is_accepted: impl Fn(&SignedHistory) -> bool) -> FailureHistory {
        let mut merged = FailureHistory::default();
        for history in self.histories.iter().filter(|history| is_accepted(history)) {
            merged.merge(&history.failures);
        }
        merged
    }
}

/// Returns the text that a signature covers.
fn fingerprint(key: &HistoryKey, failures: &FailureHistory) -> String {
    let signed = ("store-failures-1", key.path().to_basename(), failures);
    serde_json::to_string(&signed).expect("a history can be serialised")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{secret_key, store_path};

    fn failure_of(case: &str) -> FailureHistory {
        let mut history = FailureHistory::default();
        history.add_failure(case);
        history
    }

    #[test]
    fn only_trusted_copies_for_the_same_test_are_merged() {
        let key = HistoryKey::of(&store_path("test"));
        let trusted = [secret_key("friend").public().clone()];
        let failure = failure_of("a");
        let mut file = SignedHistories::default();
        file.sign(&key, failure.clone(), &secret_key("friend"));
        file.sign(&key, failure_of("b"), &secret_key("stranger"));

        let file = SignedHistories::parse(file.to_text().as_bytes()).unwrap();
        assert!(file.merge_trusted(&key, &trusted) == failure);
        assert!(file.merge_all().passes_since_failure(|case| case == "b").is_some());
        assert!(file.merge_trusted(&HistoryKey::of(&store_path("other")), &trusted).is_empty());
    }

    #[test]
    fn a_signer_replaces_only_its_own_copy() {
        let key = HistoryKey::of(&store_path("test"));
        let mut file = SignedHistories::default();
        for name in ["one", "two", "one"] {
            file.sign(&key, failure_of(name), &secret_key(name));
        }
        let signers: Vec<_> = file.signatures().map(|signature| signer_name(signature)).collect();
        assert_eq!(signers, ["one", "two"]);
    }
}
