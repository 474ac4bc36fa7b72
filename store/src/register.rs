//! Moves finished objects into the store, so that each is there whole or not at all.
//!
//! An object exists once its record does. So its bytes become durable first, then its blobs and
//! its name, and then its record. Whatever is found without a record is left over from a crash.
//! Threads that finish at the same time share the later syncs.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};

use rayon::prelude::*;

use crate::blobs::Original;
use crate::store::{BLOBS, OBJECTS, RECORDS};
use crate::{
    Context, Error, Kind, ObjectInfo, Result, Source, Store, StorePath, Tree, files, held, record,
};

/// Past this many entries, one sync of the file system is quicker than one for each.
const SYNC_EACH_LIMIT: usize = 64;

/// An object in a scratch folder.
pub(crate) struct Staged {
    pub info: ObjectInfo,
    pub contents: Source,
}

/// One whose bytes are as the store wants them.
struct Sealed {
    object: Staged,
    originals: Vec<Original>,
    record: PathBuf,
}

/// What a thread waits to have registered, and where it hears of that.
type Request = (Vec<Sealed>, Sender<Result<()>>);

#[derive(Default)]
pub(crate) struct Queue {
    waiting: Mutex<Vec<Request>>,
    /// Held by the thread that registers for all.
    leader: Mutex<()>,
}

impl Queue {
    /// Waits for what is being registered, and holds up all that follows.
    pub(crate) fn close(&self) {
        std::mem::forget(held(&self.leader));
    }
}

impl Store {
    /// Registers objects, given after those that they refer to. Any that exist are left alone.
    pub(crate) fn register(&self, objects: Vec<Staged>) -> Result<()> {
        self.pin(objects.iter().flat_map(|it| it.info.references.iter().chain([&it.info.path])))?;
        self.check_references(&objects)?;
        let mut new = Vec::with_capacity(objects.len());
        for object in objects {
            match self.is_here(&object.info.path)? {
                true => _ = self.mark_used(&object.info.path),
                false => new.push(object),
            }
        }
        if new.is_empty() {
            return Ok(());
        }
        let sealed = self.make_durable(new)?;
        let (sender, outcome) = mpsc::channel();
        held(&self.queue.waiting).push((sealed, sender));
        let _leader = held(&self.queue.leader);
        let requests = std::mem::take(&mut *held(&self.queue.waiting));
        if !requests.is_empty() {
            let result = self.commit(requests.iter().flat_map(|(objects, _)| objects));
            requests.iter().for_each(|(_, sender)| _ = sender.send(result.clone()));
        }
        outcome.recv().context("register an object")?
    }

    fn check_references(&self, objects: &[Staged]) -> Result<()> {
        let mut known = HashSet::new();
        for Staged { info, .. } in objects {
            known.insert(&info.path);
            for reference in &info.references {
                if known.insert(reference) && !self.is_here(reference)? {
                    let path = &info.path;
                    let problem =
                        format!("{path} refers to {reference}, which is not in the store");
                    return Err(Error::input(problem));
                }
            }
        }
        Ok(())
    }

    fn make_durable(&self, objects: Vec<Staged>) -> Result<Vec<Sealed>> {
        let sealed = objects.into_par_iter().with_min_len(16).map(|object| {
            let (originals, record) = (self.seal(&object.contents)?, self.area().new_name());
            let bytes = record::encode(&object.info, &object.contents.tree);
            fs::write(&record, bytes).path_context("write", &record)?;
            Ok(Sealed { object, originals, record })
        });
        let sealed: Vec<_> = sealed.collect::<Result<_>>()?;
        let entries = sealed.iter().map(|it| it.object.contents.tree.entries().len());
        if entries.sum::<usize>() > SYNC_EACH_LIMIT {
            self.flusher.sync(self.root())?;
            return Ok(sealed);
        }
        let mut paths = Vec::new();
        for Sealed { object: Staged { contents, .. }, record, .. } in &sealed {
            paths.push(record.clone().into());
            for (position, entry) in (0..).zip(contents.tree.entries()) {
                if !matches!(entry.kind, Kind::Symlink(_)) {
                    paths.push(contents.tree.locate(&contents.location, position)?);
                }
            }
        }
        files::sync_all(&paths).map(|()| sealed)
    }

    fn commit<'a>(&self, objects: impl Iterator<Item = &'a Sealed>) -> Result<()> {
        let _lock = self.lock_registration()?;
        let (mut seen, mut new) = (HashSet::new(), Vec::new());
        for sealed in objects {
            let Staged { info, contents } = &sealed.object;
            if seen.insert(&info.path) && !self.is_here(&info.path)? {
                sealed.originals.iter().try_for_each(|it| self.add_blob(contents, it))?;
                self.place(&sealed.object)?;
                new.push(sealed);
            }
        }
        files::sync(&self.root().join(BLOBS))?;
        files::sync(&self.root().join(OBJECTS))?;
        for Sealed { object, record, .. } in &new {
            let target = self.record_path(&object.info.path);
            fs::rename(record, &target).path_context("write", &target)?;
        }
        files::sync(&self.root().join(RECORDS))?;
        self.index.add(new.iter().map(|sealed| &sealed.object.info));
        Ok(())
    }

    fn place(&self, Staged { info, contents }: &Staged) -> Result<()> {
        // An object that was deleted by hand has left its record, which must not vouch for this.
        if files::exists(&self.record_path(&info.path))? {
            self.unregister(std::slice::from_ref(&info.path))?;
        }
        self.put_in_place(contents, &info.path)
    }

    pub(crate) fn put_in_place(&self, contents: &Source, path: &StorePath) -> Result<()> {
        let target = self.real_path(path);
        files::remove(&target)?;
        fs::rename(&contents.location, &target).path_context("create", &target)?;
        if contents.tree.entry(Tree::TOP).kind.is_directory() {
            files::set_mode(&target, 0o555)?;
            files::set_store_time(&target)?;
        }
        Ok(())
    }

    /// Makes objects cease to exist, each before those that it refers to. Their files stay behind.
    /// The caller holds [`Self::lock_registration`].
    pub(crate) fn unregister(&self, paths: &[StorePath]) -> Result<()> {
        self.index.remove(paths);
        for path in paths {
            self.discard_derived(path)?;
            files::remove(&self.record_path(path))?;
        }
        files::sync(&self.root().join(RECORDS))
    }

    /// A derived folder is taken for whole if it exists, so it is moved aside for the collector.
    pub(crate) fn discard_derived(&self, path: &StorePath) -> Result<()> {
        for derived in self.derived_paths(path) {
            if !files::exists(&derived)? {
                continue;
            }
            let aside = derived.with_file_name(format!(".{}", path.to_basename()));
            files::remove(&aside)?;
            // A full disk may have no room for the new name.
            fs::rename(&derived, &aside).or_else(|_| files::remove(&derived))?;
            files::sync(&derived.with_file_name("."))?;
        }
        Ok(())
    }
}
