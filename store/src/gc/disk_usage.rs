//! Measures and estimates disk usage, for `store gc --max-size` and for the sizes that it reports.
//!
//! A *blob* is the store's single copy of one file content, to which the files of objects are hard
//! links.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::blobs::StoreBlob;
use crate::layout::{
    ADDED_BYTES_FILE, CACHE_ENTRIES, FAILURES, FORMAT_FILE, MEASUREMENT_FILE, OBSOLETE_INDEX_FILES,
    OTHER_OWNER_ROOTFS_COPIES, PROTECTED, ROOTFS_COPIES, SUBDIRECTORIES, UNPACKED_SNAPSHOTS,
};
use crate::{EntryKind, Store, Tree};

/// The assumed block size of the file system.
pub(super) const BLOCK_SIZE: u64 = 4096;

/// Returns the bytes that are allocated to a file.
pub(super) fn of_file(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

/// Returns the disk usage of a blob. A blob of 1 MiB or more may be sparse, so it is measured. The
/// usage of a smaller blob is estimated from its size, which saves a system call.
pub(super) fn of_blob(store: &Store, blob: &StoreBlob) -> u64 {
    if blob.size >= 1 << 20
        && let Ok(metadata) = store.blobs.path(blob).metadata()
    {
        return of_file(&metadata);
    }
    blob.size.next_multiple_of(BLOCK_SIZE)
}

/// Estimates the disk usage of the directories and symlinks in `tree`, assuming ext4.
pub(super) fn of_directories_and_symlinks(tree: &Tree) -> u64 {
    let sizes = tree.entries().iter().map(|entry| match &entry.kind {
        EntryKind::Directory(children) => {
            // A directory entry is its name, an 8-byte header and up to 4 bytes of padding. The
            // blocks of a directory are about three quarters full.
            let bytes: usize =
                children.clone().map(|child| 12 + tree.entry(child).name.len()).sum();
            (bytes as u64 * 4 / 3 + 1).next_multiple_of(BLOCK_SIZE)
        }
        // ext4 stores a target of fewer than 60 bytes in the inode.
        EntryKind::Symlink(target) if target.len() >= 60 => BLOCK_SIZE,
        _ => 0,
    });
    sizes.sum()
}

/// Returns the disk usage that belongs to no object or cache: that of the store's own directories
/// and files, and of the lists of past test failures.
pub(super) fn overhead(store: &Store) -> u64 {
    // The empty name is the store directory itself.
    let directories = [
        "",
        ROOTFS_COPIES,
        OTHER_OWNER_ROOTFS_COPIES,
        UNPACKED_SNAPSHOTS,
        CACHE_ENTRIES,
        PROTECTED,
    ];
    let files = [FORMAT_FILE, ADDED_BYTES_FILE, MEASUREMENT_FILE];
    let mut bytes = 0;
    for name in SUBDIRECTORIES.iter().chain(&OBSOLETE_INDEX_FILES).chain(&directories).chain(&files)
    {
        if let Ok(metadata) = store.directory().join(name).metadata() {
            bytes += of_file(&metadata);
        }
    }
    walk(&store.directory().join(FAILURES), |metadata| bytes += of_file(metadata));
    bytes
}

/// Calls `visit` for `top` and everything under it. Whatever cannot be read is skipped.
pub(super) fn walk(top: &Path, mut visit: impl FnMut(&Metadata)) {
    let Ok(metadata) = top.symlink_metadata() else { return };
    visit(&metadata);
    if !metadata.is_dir() {
        return;
    }
    let mut directories = vec![top.to_owned()];
    while let Some(directory) = directories.pop() {
        let Ok(entries) = fs::read_dir(directory) else { continue };
        for entry in entries.flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            visit(&metadata);
            if metadata.is_dir() {
                directories.push(entry.path());
            }
        }
    }
}
