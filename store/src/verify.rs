//! Finds damaged objects by comparing their files with their records. `repair.rs` repairs them.
//!
//! An object's *record* is the file in `records/` with its metadata and its list of files. A *blob*
//! is the store's single copy of one file content, to which the files of objects are hard links.

use std::collections::BTreeSet;
use std::fs;

use rayon::prelude::*;

use crate::blobs::StoreBlob;
use crate::content_address::info_matches_contents;
use crate::{
    Context, EntryKind, FileListing, HashedFiles, Result, Rootfs, Store, StorePath, Tree,
    TreeDifference, files,
};

/// Checks the objects of a store. It never changes their contents.
pub struct Verifier<'a> {
    store: &'a Store,
}

/// An object that failed verification.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedObject {
    pub path: StorePath,
    /// A clause that describes the damage to the user, such as "bin/a was removed".
    pub problem: String,
}

impl<'a> Verifier<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store }
    }

    /// Hashes every file of `paths` on all cores, and returns the damaged objects. `on_progress` is
    /// called after each object. An object that has been garbage collected is skipped.
    pub fn verify(
        &self,
        paths: &[StorePath],
        on_progress: impl Fn() + Sync,
    ) -> Result<Vec<DamagedObject>> {
        let _lock = self.store.locks.lock_removal()?;
        self.verify_locked(paths, on_progress)
    }

    /// Like [`Self::verify`], for a caller that already holds the lock that stops objects from
    /// being removed.
    pub(crate) fn verify_locked(
        &self,
        paths: &[StorePath],
        on_progress: impl Fn() + Sync,
    ) -> Result<Vec<DamagedObject>> {
        let results = paths.par_iter().map(|path| {
            let problem = self.find_problem(path);
            on_progress();
            Ok(problem?.map(|problem| DamagedObject { path: path.clone(), problem }))
        });
        results.filter_map(Result::transpose).collect()
    }

    /// A root file system is stored as layers, which are merged into copies for build sandboxes.
    /// This checks the copies of each root file system among `paths`. With `remove_damaged`, a
    /// damaged copy is removed, so that it is created again when it is needed.
    pub fn verify_rootfs_copies(
        &self,
        paths: &[StorePath],
        remove_damaged: bool,
    ) -> Result<Vec<DamagedObject>> {
        let _lock = self.store.locks.lock_removal()?;
        let mut damaged = Vec::new();
        for path in paths {
            for copy in self.store.rootfs_copy_paths(path) {
                if !copy.exists() {
                    continue;
                }
                // If the object itself is damaged, `verify` reports that.
                let Ok(rootfs) = Rootfs::load(self.store, path) else { continue };
                let problem = match HashedFiles::read(&copy, None) {
                    Ok(found) if found.tree == rootfs.tree => continue,
                    Ok(found) => TreeDifference::summary(&rootfs.tree.differences(&found.tree)),
                    Err(error) => error.message,
                };
                if remove_damaged {
                    let scratch = self.store.scratch()?;
                    fs::rename(&copy, scratch.join("damaged")).path_context("remove", &copy)?;
                }
                let problem = format!("in its copy for sandboxes, {problem}");
                damaged.push(DamagedObject { path: path.clone(), problem });
            }
        }
        Ok(damaged)
    }

    /// Like [`Store::closure`], but tolerates damage: it follows the references of every readable
    /// record. It fails only if one of `paths` itself has no record.
    pub fn recorded_closure(&self, paths: &[StorePath]) -> Result<Vec<StorePath>> {
        for path in paths {
            if !self.store.has_record(path) {
                // This produces the usual error for a missing object.
                self.store.info(path)?;
            }
        }
        let mut closure = BTreeSet::new();
        let mut pending = paths.to_vec();
        while let Some(path) = pending.pop() {
            if closure.insert(path.clone()) {
                pending.extend(self.store.recorded_references(&path)?);
            }
        }
        Ok(Vec::from_iter(closure))
    }

    /// Fails if an object was edited by hand. The files are read only if their names, sizes or
    /// timestamps have changed, so only [`Self::verify`] finds silent corruption of the disk.
    pub fn check_quickly(&self, path: &StorePath) -> Result<()> {
        let tree = self.store.tree(path)?;
        let location = self.store.real_path(path);
        let Ok(listing) = FileListing::new(&location, None) else {
            return self.store.check_contents(path);
        };
        if metadata_matches(&tree, &listing) {
            return Ok(());
        }
        self.store.check_contents(path)?;
        // Only timestamps differ, as when the store was copied without them. Reset them, so that
        // the next check does not read the files again.
        for position in 0..tree.count() {
            if let Ok(entry_path) = tree.locate(&location, position) {
                let _ = files::set_store_time(&entry_path);
            }
        }
        Ok(())
    }

    /// Returns a description of the first problem with an object, if it has one.
    fn find_problem(&self, path: &StorePath) -> Result<Option<String>> {
        let store = self.store;
        let Some((info, tree)) = store.try_record(path)? else {
            if store.has_record(path) {
                return Ok(Some("its record cannot be read".into()));
            }
            return Ok(None);
        };
        let contents = match store.hash_contents(path, &tree) {
            Ok(contents) => contents,
            Err(problem) => return Ok(Some(problem)),
        };
        if !info_matches_contents(&info, &contents) {
            return Ok(Some("the hashes in its record do not match its contents".into()));
        }
        if let Some(missing) = info.references.iter().find(|other| !store.has_record(other)) {
            return Ok(Some(format!("{missing}, which it needs, is missing")));
        }
        for (blob, positions) in StoreBlob::positions_in(&tree) {
            let file = tree.locate(&contents.location, positions[0])?;
            let blob_path = store.blobs.path(&blob);
            // A blob that is the same inode as the object's file has just been hashed.
            if files::inode(&file) != files::inode(&blob_path) && !blob.matches_file(&blob_path) {
                let name = tree.path_under(path.name().as_ref(), positions[0]);
                return Ok(Some(format!("the blob of {} is missing or changed", name.display())));
            }
        }
        Ok(None)
    }
}

/// Returns whether `listing` has the entries of `recorded`, and every file has the timestamp that
/// the store gives to all files, one second after the epoch.
fn metadata_matches(recorded: &Tree, listing: &FileListing) -> bool {
    if recorded.count() != listing.tree().count() {
        return false;
    }
    (0..recorded.count()).all(|position| {
        let expected = recorded.entry(position);
        let found = listing.tree().entry(position);
        let kinds_match = match (&expected.kind, &found.kind) {
            (
                EntryKind::File { size, executable, .. },
                EntryKind::File { size: found_size, executable: found_executable, .. },
            ) => {
                size == found_size
                    && executable == found_executable
                    && listing.has_store_time(position)
            }
            (expected_kind, found_kind) => expected_kind == found_kind,
        };
        kinds_match && expected.name == found.name
    })
}
