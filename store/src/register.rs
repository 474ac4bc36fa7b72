//! Moves finished objects into the store, so that each is there whole or not at all.
//!
//! An object exists once its record does. So its bytes become durable first, then its blobs and
//! its name, and then its record. Whatever is found without a record is left over from a crash.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::store::{BLOBS, OBJECTS, RECORDS};
use crate::{Context, Kind, ObjectInfo, Result, Source, Store, Tree, files, record};

/// Past this many entries, one sync of the file system is quicker than one for each.
const SYNC_EACH_LIMIT: usize = 16;

/// An object in a scratch folder.
pub(crate) struct Staged {
    pub info: ObjectInfo,
    pub contents: Source,
}

/// A file that is to become a blob: where it is, and where the blob goes.
type NewBlob = (PathBuf, PathBuf);

impl Store {
    /// Registers objects, given after those that they refer to. Any that exist are left alone.
    pub(crate) fn register(&self, objects: &[Staged]) -> Result<()> {
        if objects.is_empty() {
            return Ok(());
        }
        let scratch = self.scratch()?;
        let pending_record = |object: &Staged| scratch.join(object.info.path.to_basename());
        let mut blobs = Vec::with_capacity(objects.len());
        for object in objects {
            blobs.push(self.seal(&object.contents, scratch.path())?);
            let file = pending_record(object);
            fs::write(&file, record::encode(&object.info, &object.contents.tree))
                .at("write", &file)?;
        }
        let entries: usize = objects.iter().map(|o| o.contents.tree.entries().len()).sum();
        if entries > SYNC_EACH_LIMIT {
            files::sync_file_system(scratch.path())?;
        } else {
            for object in objects {
                sync_each(&object.contents)?;
                files::sync(&pending_record(object))?;
            }
        }

        let _lock = self.lock("register")?;
        let mut new = Vec::with_capacity(objects.len());
        for (object, blobs) in objects.iter().zip(blobs) {
            if !self.contains(&object.info.path)? {
                blobs.iter().try_for_each(|blob| self.add_blob(blob, scratch.path()))?;
                self.place(object)?;
                new.push(object);
            }
        }
        files::sync(&self.root().join(BLOBS))?;
        files::sync(&self.root().join(OBJECTS))?;
        for object in &new {
            let record = self.record_path(&object.info.path);
            fs::rename(pending_record(object), &record).at("write", &record)?;
        }
        files::sync(&self.root().join(RECORDS))?;
        self.query(|db| db.add_objects(new.iter().map(|object| &object.info)))
    }

    /// Makes a staged tree read-only and timeless, with each content in it once, shared with the
    /// store where that has it. Returns the files that the store lacks.
    fn seal(&self, contents: &Source, scratch: &Path) -> Result<Vec<NewBlob>> {
        let Source { location, tree, .. } = contents;
        let mut blobs = std::collections::HashMap::new();
        for position in (0..tree.count()).rev() {
            let path = tree.path_under(location, position);
            match tree.entry(position).kind {
                Kind::File { size, executable, digest } => {
                    let blob = self.blob_path(&digest, executable);
                    let original = blobs.get(&blob).unwrap_or(&blob);
                    if size > 0 && replace_by_link(&path, original, scratch)? {
                        continue;
                    }
                    files::set_mode(&path, if executable { 0o555 } else { 0o444 })?;
                    if size > 0 {
                        blobs.entry(blob).or_insert_with(|| path.clone());
                    }
                }
                // Moving a folder needs leave to write it, so `place` seals the top.
                Kind::Directory(_) if position != Tree::TOP => files::set_mode(&path, 0o555)?,
                _ => {}
            }
            files::set_store_time(&path)?;
        }
        Ok(blobs.into_iter().map(|(blob, path)| (path, blob)).collect())
    }

    fn add_blob(&self, (file, blob): &NewBlob, scratch: &Path) -> Result<()> {
        match fs::hard_link(file, blob) {
            // Another process was quicker. The object keeps its own copy.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(error) if error.kind() == ErrorKind::TooManyLinks => {
                let copy = scratch.join("blob");
                fs::copy(file, &copy).at("copy", file)?;
                files::set_store_time(&copy)?;
                files::sync(&copy)?;
                fs::rename(&copy, blob).at("create", blob)
            }
            result => result.at("create", blob),
        }
    }

    fn place(&self, object: &Staged) -> Result<()> {
        let target = self.real_path(&object.info.path);
        files::remove(&target)?;
        fs::rename(&object.contents.location, &target).at("create", &target)?;
        if object.contents.tree.entry(Tree::TOP).kind.is_directory() {
            files::set_mode(&target, 0o555)?;
            files::set_store_time(&target)?;
        }
        Ok(())
    }
}

/// Makes `path` a hard link to `original`, unless that is missing or can take no more links.
fn replace_by_link(path: &Path, original: &Path, scratch: &Path) -> Result<bool> {
    let link = scratch.join("link");
    match fs::hard_link(original, &link) {
        Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::TooManyLinks) => Ok(false),
        linked => {
            linked.and_then(|()| fs::rename(&link, path)).at("link", path)?;
            // `rename` does nothing if both names are one file already.
            files::remove(&link).map(|()| true)
        }
    }
}

fn sync_each(contents: &Source) -> Result<()> {
    let Source { location, tree, .. } = contents;
    (0..tree.count()).into_par_iter().try_for_each(|position| match tree.entry(position).kind {
        Kind::Symlink(_) => Ok(()),
        _ => files::sync(&tree.path_under(location, position)),
    })
}
