//! Deletes the files that no record accounts for.
//!
//! The garbage collector removes an object by removing its record. The object's files, blobs, log
//! and realisations are then *leftovers*, just like the files that a crash leaves without a record.
//!
//! An object's *record* is the file in `records/` with its metadata and its list of files. A *blob*
//! is the store's single copy of one file content, to which the files of objects are hard links. A
//! *realisation* is a cached result: it maps a piece of work, such as a derivation, to the objects
//! that the work produced. The *registration lock* stops other commands from adding objects.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rayon::prelude::*;

use super::disk_usage;
use super::inventory::Inventory;
use crate::layout::{
    BLOBS, IGNORED, LOGS, OBJECTS, OBSOLETE_INDEX_FILES, OTHER_OWNER_ROOTFS_COPIES, PROTECTED,
    ROOTFS_COPIES, UNPACKED_SNAPSHOTS, parse_basename,
};
use crate::{Digest, Result, Store, files};

/// The registration lock is released after this many deletions, so that other commands can proceed.
const DELETIONS_PER_LOCK: usize = 256;
/// The directories whose entries are named after the object that they belong to.
const PER_OBJECT_DIRECTORIES: [&str; 7] = [
    OBJECTS,
    ROOTFS_COPIES,
    OTHER_OWNER_ROOTFS_COPIES,
    UNPACKED_SNAPSHOTS,
    LOGS,
    IGNORED,
    PROTECTED,
];

/// Deletes the blobs that no object in `inventory` uses. The caller must hold the registration
/// lock.
pub(super) fn remove_unused_blobs(store: &Store, inventory: &Inventory) -> Result<()> {
    unused_blobs(store, inventory)?.par_iter().try_for_each(|blob| files::remove(blob))
}

/// Deletes all leftovers other than blobs. The caller must not hold the registration lock.
pub(super) fn remove_leftovers(store: &Store) -> Result<()> {
    let has_record =
        |name: &OsStr| parse_basename(name).is_some_and(|path| store.has_record(&path));
    for directory in PER_OBJECT_DIRECTORIES {
        let mut leftovers = store.list(directory)?;
        leftovers.retain(|name| !has_record(name));
        for batch in leftovers.chunks(DELETIONS_PER_LOCK) {
            // Another command may be adding the same object again, so check again under the lock.
            let _lock = store.locks.lock_registration()?;
            let names = batch.par_iter().filter(|name| !has_record(name));
            names.try_for_each(|name| {
                files::remove(&store.directory().join(directory).join(name))
            })?;
        }
    }
    store.cache().remove_dangling_realisations()?;
    for name in OBSOLETE_INDEX_FILES {
        files::remove(&store.directory().join(name))?;
    }
    Ok(())
}

/// Returns the disk usage of the leftovers that belong to no object in `inventory`.
pub(super) fn leftover_bytes(store: &Store, inventory: &Inventory) -> Result<u64> {
    let mut bytes = 0;
    for blob in unused_blobs(store, inventory)? {
        disk_usage::walk(&blob, |metadata| bytes += disk_usage::of_file(metadata));
    }
    for directory in PER_OBJECT_DIRECTORIES {
        for name in store.list(directory)? {
            if parse_basename(&name).is_some_and(|path| inventory.contains(&path)) {
                continue;
            }
            disk_usage::walk(&store.directory().join(directory).join(name), |metadata| {
                // Deleting a file that has other hard links frees nothing.
                if metadata.is_dir() || metadata.nlink() == 1 {
                    bytes += disk_usage::of_file(metadata);
                }
            });
        }
    }
    Ok(bytes)
}

fn unused_blobs(store: &Store, inventory: &Inventory) -> Result<Vec<PathBuf>> {
    let mut names = store.list(BLOBS)?;
    names.retain(|name| !is_used_blob(name, inventory));
    Ok(names.into_iter().map(|name| store.blobs.directory().join(name)).collect())
}

/// Returns whether `name` is the file name of a blob that an object in `inventory` uses.
fn is_used_blob(name: &OsStr, inventory: &Inventory) -> bool {
    let (hex, executable) = match name.as_bytes().strip_suffix(b"x") {
        Some(hex) => (hex, true),
        None => (name.as_bytes(), false),
    };
    blake3::Hash::from_hex(hex)
        .is_ok_and(|hash| inventory.uses_blob(&Digest::from(hash), executable))
}
