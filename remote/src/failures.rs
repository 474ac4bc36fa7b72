//! Failure histories in a binary cache: their signed format, and pushing them.
//!
//! A cache holds one file for each history, with one signed copy of the history for each signer. A
//! reader merges the copies that a trusted key has signed. A writer replaces only its own copy, so it
//! neither erases nor vouches for what a key that it does not trust has said.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use store_core::{FailureHistory, HistoryKey, Result, Store};

use crate::cache::unless_damaged;
use crate::narinfo::{DOCUMENT_LIMIT, MOST_SIGNATURES};
use crate::results::SignedOutcome;
use crate::{Cache, PublicKey, SecretKey, in_parallel};

/// The namespace in [`Store::notes`] for each history as it was last pushed to each cache.
const PUSHED_NOTES: &str = "pushed-failures";
/// Caches cannot lock a file, so a push by another host at the same moment may overwrite ours. For this
/// long after a history has changed, each push checks that the cache still has the change.
const RECHECK_TIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// How many times one push writes a history that it then does not find in the cache.
const MAX_WRITES: usize = 3;

/// The contents of a cache's file for one [`HistoryKey`].
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SignedHistories {
    /// The most recently written comes first.
    histories: Vec<SignedHistory>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct SignedHistory {
    failures: FailureHistory,
    signature: String,
}

impl SignedHistories {
    pub(crate) fn file_name(key: &HistoryKey) -> String {
        SignedOutcome::name_of(key.path())
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut parsed: Self = serde_json::from_slice(bytes).map_err(|cause| cause.to_string())?;
        parsed.histories.truncate(MOST_SIGNATURES);
        Ok(parsed)
    }

    pub(crate) fn text(&self) -> String {
        serde_json::to_string(self).expect("it is plain data") + "\n"
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.histories.is_empty()
    }

    pub(crate) fn signatures(&self) -> impl Iterator<Item = &String> {
        self.histories.iter().map(|history| &history.signature)
    }

    /// Merges the copies that one of `trusted` has signed.
    pub(crate) fn merge_trusted(&self, key: &HistoryKey, trusted: &[PublicKey]) -> FailureHistory {
        self.merge_if(|SignedHistory { failures, signature }| {
            let text = fingerprint(key, failures);
            trusted.iter().any(|public_key| public_key.has_signed(&text, [signature]))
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

    /// Adds the copies of `newer`, each in place of the one from the same signer.
    pub(crate) fn update(&mut self, newer: Self) {
        for history in newer.histories.into_iter().rev() {
            self.insert(history);
        }
    }

    fn insert(&mut self, history: SignedHistory) {
        if self.histories.contains(&history) {
            return;
        }
        self.histories.retain(|other| other.signer() != history.signer());
        self.histories.insert(0, history);
        self.histories.truncate(MOST_SIGNATURES);
        while self.histories.len() > 1 && self.text().len() as u64 > DOCUMENT_LIMIT {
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

impl SignedHistory {
    fn signer(&self) -> &str {
        self.signature.split(':').next().unwrap_or_default()
    }
}

/// Returns the text that is signed.
fn fingerprint(key: &HistoryKey, failures: &FailureHistory) -> String {
    let signed = ("store-failures-1", key.path().to_basename(), failures);
    serde_json::to_string(&signed).expect("it is plain data")
}

impl Cache {
    /// Sends the store's failure histories, and returns how many were new to the cache. Call this
    /// before pushing any pass, so that a push that is cut off leaves no false pass.
    ///
    /// All histories are sent, since any of them may contradict a pass that the cache holds. Unless
    /// `resend` is set, those that this cache was sent more than [`RECHECK_TIME`] ago are skipped.
    pub(crate) fn push_failures(
        &self,
        store: &Store,
        signer: &SecretKey,
        resend: bool,
    ) -> Result<usize> {
        let notes = store.notes(PUSHED_NOTES);
        let were_new = in_parallel(&store.failure_history_keys()?, |key| {
            let subject = format!("{} {} {}", self.name(), signer.public(), key.path());
            let local = store.failure_history(key)?;
            let pushed = notes.read::<(FailureHistory, SystemTime)>(&subject);
            let pushed_at = pushed.filter(|(history, _)| *history == local).map(|(_, time)| time);
            let age = pushed_at.and_then(|time| time.elapsed().ok());
            if !resend && age.is_some_and(|age| age > RECHECK_TIME) {
                return Ok(false);
            }
            let mut is_new = false;
            for _ in 0..MAX_WRITES {
                if !self.push_history(key, &local, signer)? {
                    break;
                }
                is_new = true;
            }
            if pushed_at.is_none() {
                notes.write(&subject, &(&local, SystemTime::now()));
            }
            Ok::<_, store_core::Error>(is_new)
        })?;
        Ok(were_new.into_iter().filter(|is_new| *is_new).count())
    }

    /// Returns whether the cache lacked any of `local` under this signer's name.
    fn push_history(
        &self,
        key: &HistoryKey,
        local: &FailureHistory,
        signer: &SecretKey,
    ) -> Result<bool> {
        let mut file = unless_damaged(self.failure_histories(key))?.unwrap_or_default();
        // Other hosts may sign with the same key, as the runners of one CI system do.
        let known = file.merge_trusted(key, std::slice::from_ref(signer.public()));
        let mut merged = known.clone();
        merged.merge(local);
        if merged == known {
            return Ok(false);
        }
        file.sign(key, merged, signer);
        self.put(&SignedHistories::file_name(key), file.text().as_bytes())?;
        Ok(true)
    }
}
