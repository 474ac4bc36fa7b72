//! Counts the bytes that are added to the store, so that a command can estimate the store's size
//! without measuring it.
//!
//! The count is a little-endian number in one file, and only ever rises. The store has therefore grown
//! by about the difference between two readings. If the file is lost, the store is measured again.

use std::fs;
use std::path::Path;

use super::disk_usage::{self, BLOCK_SIZE};
use crate::layout::ADDED_BYTES_FILE;
use crate::{Result, Store, Tree, files};

/// An allowance for a store object's metadata file, and for its build log and cache entries, which
/// are written later.
const METADATA_BYTES: u64 = 4 * BLOCK_SIZE;

/// The estimated disk usage of a batch of new objects.
#[derive(Default)]
pub(crate) struct Growth(u64);

impl Growth {
    /// Counts a file content of `size` bytes that is new to the store.
    pub(crate) fn add_blob(&mut self, size: u64) {
        self.0 += size.next_multiple_of(BLOCK_SIZE);
    }

    /// Counts everything of an object except the contents of its files.
    pub(crate) fn add_object(&mut self, tree: &Tree) {
        self.0 += METADATA_BYTES + disk_usage::of_directories_and_symlinks(tree);
    }

    /// Adds the batch to the store's count. The caller must hold the registration lock, which stops
    /// other processes from adding objects.
    pub(crate) fn save(self, store: &Store) {
        let total = added_bytes(store.directory()).wrapping_add(self.0);
        // A failure only makes the estimate too low, which the next measurement corrects.
        let _ =
            files::write_in_place(&store.directory().join(ADDED_BYTES_FILE), &total.to_le_bytes());
    }
}

/// Tells the check of the store's size limit that `bytes` have been written to the store's cache directory.
pub fn count_added_bytes(store: &Store, bytes: u64) -> Result<()> {
    let _lock = store.locks.lock_registration()?;
    Growth(bytes).save(store);
    Ok(())
}

/// Returns the count of bytes that have been added to the store in `directory`.
pub(super) fn added_bytes(directory: &Path) -> u64 {
    let bytes = fs::read(directory.join(ADDED_BYTES_FILE)).unwrap_or_default();
    bytes.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}
