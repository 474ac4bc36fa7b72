//! Cache entries: small values that save work, and can be recomputed if they are lost.
//!
//! Each entry is one file that contains a checksum followed by the value, encoded with the crate
//! `postcard`. The file is neither synced nor written atomically. A crash, or two concurrent
//! writers, can corrupt it; the checksum then fails, and the entry counts as missing.

use std::fs;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::layout::CACHE_ENTRIES;
use crate::{Digest, StorePath, files};

/// Declares a kind of cache entry, with the types of its keys and values.
///
/// Implement this trait for a unit struct, and pass that struct to
/// [`ResultCache::get`](crate::ResultCache::get) and [`ResultCache::put`](crate::ResultCache::put).
pub trait CacheEntry {
    /// The prefix of the entries' file names. It must be unique, and must be changed whenever the
    /// encoding of [`Self::Value`] changes.
    const KIND: &'static str;

    /// For values that go out of date, how long [`is_fresh`](crate::ResultCache::is_fresh) is true
    /// after an entry was written.
    const TIME_TO_LIVE: Option<Duration> = None;

    type Key: EntryKey + ?Sized;
    type Value: Serialize + DeserializeOwned;
}

/// A type that can be the key of a [`CacheEntry`].
pub trait EntryKey {
    /// Returns the bytes that are hashed to name the entry's file.
    fn key_bytes(&self) -> impl AsRef<[u8]>;
}

impl EntryKey for str {
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        self
    }
}

impl EntryKey for [u8] {
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        self
    }
}

impl EntryKey for Digest {
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        self.0
    }
}

impl EntryKey for StorePath {
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        self.to_basename()
    }
}

/// The file of one entry, which need not exist.
pub(super) struct EntryFile<E> {
    path: PathBuf,
    /// The hash of the entry's kind and key. The checksum is keyed with it, so a file is valid only
    /// under its own name.
    key_hash: blake3::Hash,
    kind: PhantomData<E>,
}

impl<E: CacheEntry> EntryFile<E> {
    pub(super) fn new(store_directory: &Path, key: &E::Key) -> Self {
        let key_hash = blake3::hash(&[E::KIND.as_bytes(), key.key_bytes().as_ref()].join(&0));
        let path = store_directory.join(CACHE_ENTRIES).join(format!("{}-{key_hash}", E::KIND));
        Self { path, key_hash, kind: PhantomData }
    }

    pub(super) fn read(&self) -> Option<E::Value> {
        let bytes = fs::read(&self.path).ok()?;
        // The garbage collector removes entries with an old modification time, so a read sets that
        // time to now. An entry with a time to live is not touched, because `is_fresh` needs the
        // time at which it was written.
        if E::TIME_TO_LIVE.is_none() {
            files::touch(&self.path);
        }
        let (checksum, encoded) = bytes.split_first_chunk::<32>()?;
        if self.checksum(encoded) != *checksum {
            return None;
        }
        postcard::from_bytes(encoded).ok()
    }

    /// Writes the entry. Errors are ignored, because any entry may be lost.
    pub(super) fn write(&self, value: &E::Value) {
        let encoded = postcard::to_stdvec(value).expect("a cache entry is plain data");
        let bytes = [self.checksum(&encoded).as_bytes(), &encoded[..]].concat();
        // Remove the old file first. ext4 flushes a file immediately if it was truncated and
        // rewritten, which is slow.
        self.remove();
        if fs::write(&self.path, &bytes).is_err()
            && let Some(directory) = self.path.parent()
            && fs::create_dir_all(directory).is_ok()
        {
            let _ = fs::write(&self.path, &bytes);
        }
    }

    pub(super) fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    pub(super) fn is_fresh(&self) -> bool {
        let Ok(written) = self.path.metadata().and_then(|metadata| metadata.modified()) else {
            return false;
        };
        E::TIME_TO_LIVE.is_none_or(|limit| written.elapsed().is_ok_and(|age| age < limit))
    }

    fn checksum(&self, encoded: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(self.key_hash.as_bytes(), encoded)
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    struct Expiring;

    impl CacheEntry for Expiring {
        const KIND: &str = "expiring";
        const TIME_TO_LIVE: Option<Duration> = Some(Duration::from_secs(3600));
        type Key = str;
        type Value = u32;
    }

    #[test]
    fn a_corrupted_or_misplaced_entry_counts_as_missing() {
        let directory = tempfile::tempdir().unwrap();
        let [entry, other] =
            ["a", "b"].map(|key| EntryFile::<Expiring>::new(directory.path(), key));
        entry.write(&7);
        assert_eq!(entry.read(), Some(7));

        let mut bytes = fs::read(&entry.path).unwrap();
        fs::write(&other.path, &bytes).unwrap();
        assert_eq!(other.read(), None);

        *bytes.last_mut().unwrap() += 1;
        fs::write(&entry.path, &bytes).unwrap();
        assert_eq!(entry.read(), None);
    }

    #[test]
    fn an_expired_entry_can_be_read_but_stays_expired() {
        let directory = tempfile::tempdir().unwrap();
        let entry = EntryFile::<Expiring>::new(directory.path(), "a");
        assert!(!entry.is_fresh());
        entry.write(&7);
        assert!(entry.is_fresh());

        fs::File::open(&entry.path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(entry.read(), Some(7));
        assert!(!entry.is_fresh());
    }
}
