//! Checks objects against their records. Nothing here changes an object's bytes.

use std::collections::BTreeSet;

use rayon::prelude::*;

use crate::blobs::Blob;
use crate::output::content_hash;
use crate::store::damaged;
use crate::transfer::leads_to;
use crate::{
    CAHash, Context, Difference, Kind, Listing, ObjectInfo, Result, Root, Source, Store, StorePath,
    Tree, files,
};

/// What is wrong with an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub path: StorePath,
    pub problem: String,
}

impl Store {
    /// Reads every byte of these objects, on all cores, and calls `done` after each. One that has
    /// been collected meanwhile is passed over.
    pub fn verify(&self, paths: &[StorePath], done: impl Fn() + Sync) -> Result<Vec<Damage>> {
        let _lock = self.lock_removal()?;
        self.damage(paths, done)
    }

    /// Checks the copies of roots that are laid out for sandboxes. With `discard`, those that differ
    /// from their root are removed, to be laid out anew when they are needed.
    pub fn verify_layouts(&self, paths: &[StorePath], discard: bool) -> Result<Vec<Damage>> {
        let _lock = self.lock_removal()?;
        let mut found = Vec::new();
        let copies = paths.iter().flat_map(|path| self.derived_paths(path).map(|it| (path, it)));
        for (path, folder) in copies.filter(|(_, folder)| folder.exists()) {
            // A root that is damaged itself is reported as such.
            let Ok(root) = Root::load(self, path) else { continue };
            let problem = match Source::read(&folder, None) {
                Ok(copy) if copy.tree == root.tree => continue,
                Ok(copy) => Difference::summary(&root.tree.differences(&copy.tree)),
                Err(error) => error.message,
            };
            if discard {
                let scratch = self.scratch()?;
                std::fs::rename(&folder, scratch.join("damaged"))
                    .path_context("remove", &folder)?;
            }
            found.push(Damage {
                path: path.clone(),
                problem: format!("in its copy for sandboxes, {problem}"),
            });
        }
        Ok(found)
    }

    /// The closure of `paths` as far as records tell of it, however damaged the objects are.
    pub fn recorded_closure(&self, paths: &[StorePath]) -> Result<Vec<StorePath>> {
        let (mut closure, mut pending) = (BTreeSet::new(), paths.to_vec());
        for path in paths.iter().filter(|path| !self.record_path(path).exists()) {
            self.info(path)?;
        }
        while let Some(path) = pending.pop() {
            if closure.insert(path.clone()) {
                pending.extend(self.recorded_references(&path)?);
            }
        }
        Ok(Vec::from_iter(closure))
    }

    /// Fails if an object has been tampered with, in a time that does not grow with the size of its
    /// files. A file's bytes are read only if its time has changed; decay shows only in a `verify`.
    pub fn check_quickly(&self, path: &StorePath) -> Result<()> {
        let (tree, real) = (self.tree(path)?, self.real_path(path));
        let Ok(listing) = Listing::new(&real, None) else { return self.check_contents(path) };
        let is_same = |(position, (recorded, found)): (u32, (&crate::Entry, &crate::Entry))| {
            let kinds_agree = match (&recorded.kind, &found.kind) {
                (
                    Kind::File { size, executable, .. },
                    Kind::File { size: s, executable: x, .. },
                ) => (size, executable) == (s, x) && listing.has_store_time(position),
                (recorded, found) => recorded == found,
            };
            kinds_agree && recorded.name == found.name
        };
        let pairs = tree.entries().iter().zip(listing.tree().entries());
        if tree.count() == listing.tree().count() && (0..).zip(pairs).all(is_same) {
            return Ok(());
        }
        self.check_contents(path)?;
        // As after a copy of the root that did not keep times. They need not be read again.
        (0..tree.count()).for_each(|position| {
            let _ = tree.locate(&real, position).and_then(|it| files::set_store_time(&it));
        });
        Ok(())
    }

    pub(crate) fn damage(
        &self,
        paths: &[StorePath],
        done: impl Fn() + Sync,
    ) -> Result<Vec<Damage>> {
        let found = paths.par_iter().filter_map(|path| {
            let problem = self.problem(path).transpose();
            done();
            Some(problem?.map(|problem| Damage { path: path.clone(), problem }))
        });
        found.collect()
    }

    /// Fails unless an object's files are those of its record.
    pub(crate) fn check_contents(&self, path: &StorePath) -> Result<()> {
        let (_, tree) = self.record(path)?;
        self.read_as(path, &tree).map(drop).map_err(|problem| damaged(path, problem))
    }

    fn problem(&self, path: &StorePath) -> Result<Option<String>> {
        let Some((info, tree)) = self.read_record(path)? else {
            return Ok(self.record_path(path).exists().then(|| "its record cannot be read".into()));
        };
        let contents = match self.read_as(path, &tree) {
            Ok(contents) => contents,
            Err(problem) => return Ok(Some(problem)),
        };
        if !info.describes(&contents) {
            return Ok(Some("its record does not fit its contents".into()));
        }
        if self.index.get(path).is_some_and(|indexed| indexed != info) {
            return Ok(Some("the index disagrees with its record".into()));
        }
        if let Some(missing) = info.references.iter().find(|it| !self.record_path(it).exists()) {
            return Ok(Some(format!("{missing}, which it needs, is missing")));
        }
        for (blob, positions) in Blob::all_of(&tree) {
            let (file, stored) =
                (tree.locate(&contents.location, positions[0])?, self.path_of(&blob));
            if files::inode(&file) != files::inode(&stored) && !blob.is_in(&stored) {
                let name = tree.path_under(path.name().as_ref(), positions[0]);
                return Ok(Some(format!("the blob of {} is missing or changed", name.display())));
            }
        }
        Ok(None)
    }

    /// An object's files, or how they differ from `tree`.
    fn read_as(&self, path: &StorePath, tree: &Tree) -> Result<Source, String> {
        let real = self.real_path(path);
        if real.symlink_metadata().is_err() {
            return Err("it was deleted".into());
        }
        let contents = Source::read(&real, None).map_err(|error| error.message)?;
        match contents.tree == *tree {
            true => Ok(contents),
            false => Err(Difference::summary(&tree.differences(&contents.tree))),
        }
    }
}

impl ObjectInfo {
    /// Whether the hashes are those of `contents`, and any content address leads to the path.
    pub(crate) fn describes(&self, contents: &Source) -> bool {
        let has_address = |text: &String| {
            let address = CAHash::parse(text).ok()?;
            let own = self.references.get(&self.path);
            let hash = content_hash(contents, address.method(), address.hash().algorithm(), own);
            Some(leads_to(&address, &self.references, &self.path) && hash.ok()? == address.hash())
        };
        self.digest == contents.tree.digest().to_string()
            && self.nar_hash == contents.nar_hash.to_nix_nixbase32_string()
            && self.nar_size == contents.nar_size
            && self.content_address.iter().all(|address| has_address(address) == Some(true))
    }
}
