//! Lists and removes the contents of the store's `cache/` directory, for the garbage collector.
//!
//! A *cache entry* is a file there that holds one value under a key. A *command* is any process of
//! `store` that uses the same store.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::disk_usage;
use crate::layout::{
    CACHE, CACHE_ENTRIES, OTHER_OWNER_ROOTFS_COPIES, PROCESSES, ROOTFS_COPIES, UNPACKED_SNAPSHOTS,
    lock_store_directory,
};
use crate::{Result, Store, files};

/// How long an item is kept after it was last modified. Reading a cache entry counts as modifying
/// it, unless the entry has a time to live, which is measured from when the entry was written.
const MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);

/// Something in `cache/` that is removed as a whole: either the file of one
/// [`CacheEntry`](crate::CacheEntry), or a subdirectory such as that of apt's lists.
pub(super) struct CacheItem {
    path: PathBuf,
    pub bytes: u64,
    /// The latest modification time of any file in the item.
    pub modified: SystemTime,
    /// A command may rely on a subdirectory for as long as it runs, whereas a cache entry may be
    /// removed at any time.
    pub is_directory: bool,
}

impl CacheItem {
    /// Lists the removable items. The few plain files directly in `cache/` are never removed. Nor
    /// does the list have the copies of root file systems, with their layers merged, that build
    /// sandboxes mount, or the unpacked copies of snapshots. Each copy is removed together with the
    /// store object that it was made from.
    pub(super) fn list(store: &Store) -> Result<Vec<Self>> {
        let handled_separately =
            [CACHE_ENTRIES, ROOTFS_COPIES, OTHER_OWNER_ROOTFS_COPIES, UNPACKED_SNAPSHOTS];
        let mut items = Vec::new();
        for name in store.list(CACHE)? {
            let path = store.directory().join(CACHE).join(name);
            if path.is_dir() && !handled_separately.iter().any(|suffix| path.ends_with(suffix)) {
                items.push(Self { is_directory: true, ..Self::measure(path) });
            }
        }
        for name in store.list(CACHE_ENTRIES)? {
            items.push(Self::measure(store.directory().join(CACHE_ENTRIES).join(name)));
        }
        Ok(items)
    }

    fn measure(path: PathBuf) -> Self {
        let mut bytes = 0;
        let mut modified = SystemTime::UNIX_EPOCH;
        disk_usage::walk(&path, |metadata| {
            bytes += disk_usage::of_file(metadata);
            modified = modified.max(metadata.modified().unwrap_or(modified));
        });
        Self { path, bytes, modified, is_directory: false }
    }

    /// A directory's name counts as ending in a slash, so the prefix `apt/` matches the directory `apt`.
    pub(super) fn name_starts_with(&self, prefix: &str) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(prefix) || (self.is_directory && prefix.strip_suffix('/') == Some(&*name))
    }

    pub(super) fn is_expired(&self) -> bool {
        self.modified.elapsed().is_ok_and(|age| age > MAX_AGE)
    }

    /// Removes the item, unless this is a dry run. Returns false, and removes nothing, if the item
    /// is a directory and a command is running. See [`is_any_command_running`] for `finished_command`.
    pub(super) fn try_remove(
        &self,
        store: &Store,
        dry_run: bool,
        finished_command: Option<&Path>,
    ) -> Result<bool> {
        if !self.is_directory {
            if !dry_run {
                files::remove(&self.path)?;
            }
            return Ok(true);
        }
        // This lock keeps new commands from starting.
        let _lock = lock_store_directory(store.directory())?;
        if is_any_command_running(store, finished_command)? {
            return Ok(false);
        }
        if !dry_run {
            // No command may ever find a half-deleted directory, so it is first moved to `tmp/`. If
            // the collector is killed, the next command finishes deleting it there.
            let moved = store.directory().join(PROCESSES).join("cache");
            let was_moved = fs::rename(&self.path, &moved).is_ok();
            files::remove(if was_moved { &moved } else { &self.path })?;
        }
        Ok(true)
    }
}

/// Returns whether any command has a directory in the store's `tmp/`. `finished_command` is the
/// directory of a command that does not count, because it has done its work.
pub(super) fn is_any_command_running(
    store: &Store,
    finished_command: Option<&Path>,
) -> Result<bool> {
    let finished_name = finished_command.and_then(Path::file_name);
    Ok(store.list(PROCESSES)?.iter().any(|name| Some(name.as_os_str()) != finished_name))
}
