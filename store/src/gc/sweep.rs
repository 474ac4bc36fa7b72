//! Removes what no record accounts for, and the caches that have gone stale.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rayon::prelude::*;

use super::inventory::{BLOCK, Inventory, on_disk, walk};
use crate::notes::NOTES;
use crate::store::{
    AREAS, BLOBS, CACHE, DERIVED, FAILURES, FOLDERS, IGNORED, LOCKS, LOGS, OBJECTS, REALISATIONS,
    SHIFTED, lock_root, object_named,
};
use crate::{Result, Store, StorePath, files, index, locks};

/// How long a cache is kept after it was last written to, or a note after it was read.
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// So many objects' files are removed before other commands get a turn to register.
const TURN: usize = 256;
/// The folders whose entries are named after an object, and go when its record has.
const BY_OBJECT: [&str; 5] = [OBJECTS, DERIVED, SHIFTED, LOGS, IGNORED];

/// Something in `cache/` that is removed whole.
pub(super) struct Cache {
    path: PathBuf,
    pub bytes: u64,
    pub modified: SystemTime,
    /// A command may rely on it for as long as it runs.
    needs_quiet: bool,
}

impl Cache {
    pub(super) fn is_note(&self) -> bool {
        !self.needs_quiet
    }

    pub(super) fn is_stale(&self) -> bool {
        self.modified.elapsed().is_ok_and(|age| age > LIFETIME)
    }
}

impl Store {
    /// The caller holds the lock on registration.
    pub(super) fn sweep_blobs(&self, inventory: &Inventory) -> Result<()> {
        self.unneeded_blobs(inventory)?.par_iter().try_for_each(|blob| files::remove(blob))
    }

    pub(super) fn sweep_leftovers(&self) -> Result<()> {
        let has_record =
            |name: &OsStr| object_named(name).is_some_and(|path| self.record_path(&path).exists());
        for folder in BY_OBJECT {
            let mut names = self.names_in(folder)?;
            names.retain(|name| !has_record(name));
            for names in names.chunks(TURN) {
                // The same object may be on its way in again.
                let _lock = self.lock_registration()?;
                let names = names.par_iter().filter(|name| !has_record(name));
                names.try_for_each(|name| files::remove(&self.root().join(folder).join(name)))?;
            }
        }
        self.names_in(REALISATIONS)?.par_iter().try_for_each(|name| {
            let outputs = object_named(name).and_then(|it| self.read_realisation(&it));
            match outputs.is_some_and(|it| it.values().all(|path| self.record_path(path).exists()))
            {
                true => Ok(()),
                false => files::remove(&self.root().join(REALISATIONS).join(name)),
            }
        })?;
        // An earlier release had a file for each lock.
        let current = [locks::NAMED, locks::REGISTER, locks::GATE];
        let old = self.names_in(LOCKS)?.into_iter().filter(|it| current.iter().all(|c| it != c));
        old.into_iter().try_for_each(|name| files::remove(&self.root().join(LOCKS).join(name)))
    }

    /// What crashes have left. A file with further links frees nothing.
    pub(super) fn bytes_of_leftovers(&self, inventory: &Inventory) -> Result<u64> {
        let mut bytes = 0;
        for blob in self.unneeded_blobs(inventory)? {
            walk(&blob, |file| bytes += on_disk(file));
        }
        for folder in BY_OBJECT {
            for name in self.names_in(folder)? {
                if !object_named(&name).is_some_and(|path| inventory.has(&path)) {
                    walk(&self.root().join(folder).join(name), |file| {
                        bytes += if file.is_dir() || file.nlink() == 1 { on_disk(file) } else { 0 };
                    });
                }
            }
        }
        Ok(bytes)
    }

    /// The root's own folders, the failure histories, and the index without the file that only a
    /// connection has.
    pub(super) fn bytes_of_bookkeeping(&self) -> u64 {
        let names = FOLDERS
            .iter()
            .chain(&index::FILES[..2])
            .chain(&["", "format", DERIVED, SHIFTED, NOTES]);
        let files = names.flat_map(|name| self.root().join(name).metadata());
        let mut bytes = files.map(|file| on_disk(&file)).sum();
        walk(&self.root().join(FAILURES), |file| bytes += on_disk(file));
        bytes
    }

    /// Each is counted with the first of its outputs.
    pub(super) fn bytes_of_realisations(&self) -> Result<HashMap<StorePath, u64>> {
        let mut bytes = HashMap::new();
        for first in self.realisations()?.into_values().filter_map(|it| it.into_values().next()) {
            *bytes.entry(first).or_default() += BLOCK;
        }
        Ok(bytes)
    }

    /// Each note, and each other folder of `cache/`. Its few plain files stay.
    pub(super) fn caches(&self) -> Result<Vec<Cache>> {
        let paths = |folder| {
            let names = self.names_in(folder)?.into_iter();
            Ok::<_, crate::Error>(names.map(move |name| self.root().join(folder).join(name)))
        };
        let is_whole = |path: &PathBuf| {
            path.is_dir() && [NOTES, DERIVED, SHIFTED].iter().all(|it| !path.ends_with(it))
        };
        let folders = paths(CACHE)?.filter(is_whole).map(|path| (path, true));
        let caches =
            folders.chain(paths(NOTES)?.map(|path| (path, false))).map(|(path, needs_quiet)| {
                let (mut bytes, mut modified) = (0, SystemTime::UNIX_EPOCH);
                walk(&path, |file| {
                    bytes += on_disk(file);
                    modified = modified.max(file.modified().unwrap_or(modified));
                });
                Cache { path, bytes, modified, needs_quiet }
            });
        Ok(caches.collect())
    }

    /// Says whether it went, or would go.
    pub(super) fn remove_cache(&self, cache: &Cache, dry_run: bool) -> Result<bool> {
        let guard = cache.needs_quiet.then(|| lock_root(self.root())).transpose()?;
        if guard.is_some() && !self.names_in(AREAS)?.is_empty() {
            return Ok(false);
        }
        if !dry_run {
            // Half of it must never be found. In `tmp`, the next command would finish the work.
            let aside = self.root().join(AREAS).join("cache");
            let is_aside = cache.needs_quiet && std::fs::rename(&cache.path, &aside).is_ok();
            files::remove(if is_aside { &aside } else { &cache.path })?;
        }
        Ok(true)
    }

    fn unneeded_blobs(&self, inventory: &Inventory) -> Result<Vec<PathBuf>> {
        let is_needed = |name: &OsStr| {
            let (digest, suffix) = name.as_bytes().split_at_checked(64)?;
            let digest = blake3::Hash::from_hex(digest).ok()?.into();
            Some(matches!(suffix, b"" | b"x") && inventory.needs_blob(&digest, suffix == b"x"))
        };
        let names = self.names_in(BLOBS)?.into_iter().filter(|name| is_needed(name) != Some(true));
        Ok(names.map(|name| self.root().join(BLOBS).join(name)).collect())
    }
}
