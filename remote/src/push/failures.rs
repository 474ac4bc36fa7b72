//! Uploads the store's failure histories to a binary cache. A failure history lists the failures of one test
//! or command, and keeps other hosts from using a cached pass of something that has since failed.

use std::slice;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use store_core::{CacheEntry, FailureHistory, HistoryKey, Result, Store};

use crate::cache::{BinaryCache, ignore_damaged};
use crate::keys::SecretKey;
use crate::map_in_parallel;
use crate::signed_failures::SignedHistories;

/// Binary caches cannot lock a file, so a push by another host at the same moment may overwrite ours. For
/// this long after a history was first pushed, each push checks that the cache still has it.
const RECHECK_PERIOD: Duration = Duration::from_secs(7 * 24 * 3600);
/// How many times one push writes a history, if other hosts keep overwriting it.
const MAX_WRITES: usize = 3;

/// Records in the local store what was last pushed. The entry's key consists of the binary cache's name, the
/// signing key and the history's key.
#[derive(Serialize, Deserialize)]
struct LastPush {
    history: FailureHistory,
    /// When this version of the history was first pushed.
    time: SystemTime,
}

impl CacheEntry for LastPush {
    const KIND: &str = "pushed-failures";
    type Key = str;
    type Value = Self;
}

/// Uploads the failure histories, and returns how many of them had entries that the cache lacked.
///
/// All histories are considered, because any of them may contradict a pass that the cache holds. Unless
/// `recheck_all` is set, the histories that were pushed to this cache more than [`RECHECK_PERIOD`] ago are
/// skipped.
pub(super) fn push_histories(
    cache: &BinaryCache,
    store: &Store,
    signer: &SecretKey,
    recheck_all: bool,
) -> Result<usize> {
    let keys = store.cache().failure_history_keys()?;
    let were_new =
        map_in_parallel(&keys, |key| push_history(cache, store, key, signer, recheck_all))?;
    Ok(were_new.into_iter().filter(|was_new| *was_new).count())
}

fn push_history(
    cache: &BinaryCache,
    store: &Store,
    key: &HistoryKey,
    signer: &SecretKey,
    recheck_all: bool,
) -> Result<bool> {
    let history = store.cache().failure_history(key)?;
    let entry_key = format!("{} {} {}", cache.name(), signer.public(), key.path());
    let last_push =
        store.cache().get::<LastPush>(&entry_key).filter(|last_push| last_push.history == history);
    if !recheck_all
        && let Some(last_push) = &last_push
        && last_push.time.elapsed().is_ok_and(|age| age > RECHECK_PERIOD)
    {
        return Ok(false);
    }
    // Each round after the first reads the file back, and writes again only if another host has overwritten it.
    let mut writes = 0;
    while writes < MAX_WRITES && write_if_missing(cache, key, &history, signer)? {
        writes += 1;
    }
    if last_push.is_none() {
        store.cache().put::<LastPush>(&entry_key, &LastPush { history, time: SystemTime::now() });
    }
    Ok(writes > 0)
}

/// Merges `history` into the cache's file for `key`, which has one copy of the history for each signer.
/// Only the copy of `signer` is changed. Returns whether that copy lacked any of `history`.
fn write_if_missing(
    cache: &BinaryCache,
    key: &HistoryKey,
    history: &FailureHistory,
    signer: &SecretKey,
) -> Result<bool> {
    let mut file = ignore_damaged(cache.failure_histories(key))?.unwrap_or_default();
    // Other hosts may sign with the same key, as the runners of one CI system do.
    let existing = file.merge_trusted(key, slice::from_ref(signer.public()));
    let mut merged = existing.clone();
    merged.merge(history);
    if merged == existing {
        return Ok(false);
    }
    file.sign(key, merged, signer);
    cache.put(&SignedHistories::file_name(key), file.to_text().as_bytes())?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use store_builder::Substituter;

    use super::*;
    use crate::test_support::{TestStore, secret_key, store_path};

    fn record_failure(store: &Store, key: &HistoryKey, case: &str) {
        store.cache().update_failure_history(key, |history| history.add_failure(case)).unwrap();
    }

    fn has_failed(store: &Store, key: &HistoryKey, case: &str) -> bool {
        store
            .cache()
            .failure_history(key)
            .unwrap()
            .passes_since_failure(|name| name == case)
            .is_some()
    }

    #[test]
    fn a_pushed_history_is_read_back_only_by_a_host_that_trusts_the_signer() {
        let key = HistoryKey::of(&store_path("test"));
        let sender = TestStore::new();
        let url = sender.new_cache_url();
        record_failure(&sender, &key, "case");
        assert_eq!(sender.push(&url, &[], "sender").new_failures, 1);
        assert_eq!(sender.push(&url, &[], "sender").new_failures, 0);

        let receiver = TestStore::new();
        receiver.substituters(&[&url], "somebody-else").fetch_failures(&key);
        assert!(!has_failed(&receiver, &key, "case"));
        receiver.substituters(&[&url], "sender").fetch_failures(&key);
        assert!(has_failed(&receiver, &key, "case"));
    }

    #[test]
    fn hosts_that_share_a_key_keep_each_others_failures() {
        let key = HistoryKey::of(&store_path("test"));
        let receiver = TestStore::new();
        let url = receiver.new_cache_url();
        for case in ["first", "second"] {
            let sender = TestStore::new();
            record_failure(&sender, &key, case);
            sender.push(&url, &[], "shared");
        }
        receiver.substituters(&[&url], "shared").fetch_failures(&key);
        assert!(has_failed(&receiver, &key, "first") && has_failed(&receiver, &key, "second"));
    }

    #[test]
    fn an_overwritten_history_is_pushed_again_within_the_recheck_period() {
        let key = HistoryKey::of(&store_path("test"));
        let store = TestStore::new();
        let cache = BinaryCache::new(&store.new_cache_url()).unwrap();
        let signer = secret_key("sender");
        let overwrite_and_push = |recheck_all| {
            cache.put(&SignedHistories::file_name(&key), b"damaged").unwrap();
            push_histories(&cache, &store, &signer, recheck_all).unwrap()
        };
        record_failure(&store, &key, "case");
        assert_eq!([overwrite_and_push(false), overwrite_and_push(false)], [1, 1]);

        let entry_key = format!("{} {} {}", cache.name(), signer.public(), key.path());
        let history = store.cache().failure_history(&key).unwrap();
        store
            .cache()
            .put::<LastPush>(&entry_key, &LastPush { history, time: SystemTime::UNIX_EPOCH });
        assert_eq!([overwrite_and_push(false), overwrite_and_push(true)], [0, 1]);
    }
}
