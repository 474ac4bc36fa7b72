//! Mends damaged objects from what the store still has, and takes out those that it cannot.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;

use crate::blobs::{Blob, mode};
use crate::register::Staged;
use crate::{Context, Damage, ObjectInfo, Result, Source, Store, StorePath, Tree, files, record};

/// A repair that has begun. Until it is finished, objects may refer to lost ones, so that those can
/// be built again in the meantime.
pub struct Repair<'a> {
    store: &'a Store,
    pub damage: Vec<Damage>,
    pub lost: Vec<Lost>,
    _lock: File,
}

/// An object that is no longer in the store.
pub struct Lost {
    pub path: StorePath,
    pub deriver: Option<StorePath>,
}

impl Store {
    /// Verifies `paths` as [`Self::verify`] does, and mends or removes what is damaged.
    pub fn repair(&self, paths: &[StorePath], done: impl Fn() + Sync) -> Result<Repair<'_>> {
        let lock = self.lock_removal()?;
        let damage = self.damage(paths, done)?;
        let mut suspects: BTreeSet<_> = damage.iter().map(|it| it.path.clone()).collect();
        for Damage { path, .. } in &damage {
            let references = self.recorded_references(path)?.into_iter();
            suspects.extend(references.filter(|reference| !self.record_path(reference).exists()));
        }
        let described = suspects.into_iter().map(|path| Ok((self.descriptions(&path)?, path)));
        let described: Vec<_> = described.collect::<Result<_>>()?;
        // One object may hold the only good copy of a file that another needs.
        for (descriptions, path) in &described {
            descriptions.iter().try_for_each(|(_, tree)| self.rescue_blobs(path, tree))?;
        }
        let mut lost = Vec::new();
        for (descriptions, path) in described {
            let deriver = descriptions.first().and_then(|(info, _)| info.deriver.clone());
            let scratch = self.scratch()?;
            let candidates = (0..).zip(descriptions).map(|(number, (info, tree))| {
                self.reassemble(info, tree, &scratch.join(format!("{number}")))
            });
            let mended = candidates.filter_map(Result::transpose).next().transpose()?;
            match mended {
                Some(object) => self.replace(object)?,
                None => {
                    self.take_out(std::slice::from_ref(&path))?;
                    lost.push(Lost { path, deriver });
                }
            }
        }
        Ok(Repair { store: self, damage, lost, _lock: lock })
    }

    /// What an object may be meant to be: by its record, or by its row in the index.
    fn descriptions(&self, path: &StorePath) -> Result<Vec<(ObjectInfo, Tree)>> {
        let recorded = self.read_record(path)?;
        let tree = match &recorded {
            Some((_, tree)) => Some(tree.clone()),
            None => Source::read(&self.real_path(path), None).ok().map(|found| found.tree),
        };
        let indexed = self.index.get(path).filter(|it| recorded.iter().all(|(info, _)| info != it));
        Ok(recorded.into_iter().chain(indexed.zip(tree)).collect())
    }

    /// Leaves no bad blob of this tree, and makes good ones from the object's own files.
    fn rescue_blobs(&self, path: &StorePath, tree: &Tree) -> Result<()> {
        for (blob, positions) in Blob::all_of(tree) {
            let stored = self.path_of(&blob);
            if !blob.is_in(&stored) {
                files::remove(&stored)?;
                let own = positions.iter().flat_map(|at| tree.locate(&self.real_path(path), *at));
                match own.into_iter().find(|file| blob.is_in(file)) {
                    Some(file) => self.copy_blob(&file, &stored)?,
                    None => continue,
                }
            }
            files::set_mode(&stored, mode(blob.executable))?;
            files::set_store_time(&stored)?;
        }
        Ok(())
    }

    /// Lays an object out from the blobs. `None` if one is missing, or `info` is wrong.
    fn reassemble(
        &self,
        info: ObjectInfo,
        tree: Tree,
        location: &std::path::Path,
    ) -> Result<Option<Staged>> {
        if Blob::all_of(&tree).keys().any(|blob| !self.path_of(blob).exists()) {
            return Ok(None);
        }
        self.lay_out(&tree, location, |blob| self.path_of(blob))?;
        let contents = Source::hash(location, tree)?;
        Ok(info.describes(&contents).then_some(Staged { info, contents }))
    }

    /// Puts a sound copy in the place of a damaged object, which stays registered throughout.
    fn replace(&self, Staged { info, contents }: Staged) -> Result<()> {
        self.seal(&contents)?;
        files::sync_file_system(self.root())?;
        let _lock = self.lock_registration()?;
        self.discard_derived(&info.path)?;
        self.put_in_place(&contents, &info.path)?;
        files::sync_file_system(self.root())?;
        let (pending, target) = (self.area().new_name(), self.record_path(&info.path));
        files::write_atomically(&pending, &record::encode(&info, &contents.tree))?;
        std::fs::rename(&pending, &target).path_context("write", &target)?;
        self.index.remove(std::slice::from_ref(&info.path));
        files::sync(&target.with_file_name("."))
    }

    fn take_out(&self, paths: &[StorePath]) -> Result<()> {
        let _lock = self.lock_registration()?;
        self.unregister(paths)?;
        paths.iter().try_for_each(|path| files::remove(&self.real_path(path)))
    }
}

impl Repair<'_> {
    /// Removes whatever still refers to a lost object, and returns all that is gone.
    pub fn finish(self) -> Result<Vec<StorePath>> {
        let store = self.store;
        let lost = self.lost.into_iter().map(|lost| lost.path);
        let mut gone: Vec<_> = lost.filter(|path| !store.record_path(path).exists()).collect();
        if gone.is_empty() {
            return Ok(gone);
        }
        let mut referrers: HashMap<_, Vec<_>> = HashMap::new();
        for path in store.paths()? {
            for reference in store.recorded_references(&path)? {
                referrers.entry(reference).or_default().push(path.clone());
            }
        }
        let (mut seen, mut next): (BTreeSet<_>, _) = (gone.iter().cloned().collect(), 0);
        while let Some(path) = gone.get(next) {
            let above = referrers.remove(path).unwrap_or_default();
            gone.extend(above.into_iter().filter(|path| seen.insert(path.clone())));
            next += 1;
        }
        store.take_out(&Vec::from_iter(gone.iter().rev().cloned())).map(|()| gone)
    }
}
