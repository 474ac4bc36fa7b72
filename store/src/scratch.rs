//! What a running process has in the root: scratch folders, and the list of objects that it uses.
//!
//! Both lie in one folder, on which the process holds a lock. Whoever opens the store next removes
//! the folders whose lock is free, so no way of dying leaves one behind for long.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::locks::GATE;
use crate::store::{AREAS, LOCKS};
use crate::{Context, Result, StorePath, files, held};

/// The hashes of the store paths that a process uses, one after another.
pub(crate) const PINS: &str = "pins";
pub(crate) type Pin = [u8; 20];

/// An empty folder, removed when dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What cannot be removed now goes with the process's folder, or in the next sweep.
        if fs::remove_dir(&self.0).is_err() {
            let _ = files::remove(&self.0);
        }
    }
}

/// One process's folder. Only its owner may enter: builds can leave setuid files in it.
pub(crate) struct Area {
    folder: Scratch,
    count: AtomicU64,
    pins: Mutex<Pins>,
    _lock: File,
}

struct Pins {
    pinned: HashSet<Pin>,
    file: File,
    /// A collector holds this alone, from reading the pins until its garbage has no records.
    gate: File,
}

impl Area {
    /// The folders of dead processes, which go when they are dropped. The caller holds the root's
    /// lock, so that no folder is seen between its creation and its locking.
    pub(crate) fn abandoned(root: &Path) -> Result<Vec<(Scratch, File)>> {
        let parent = root.join(AREAS);
        let areas =
            fs::read_dir(&parent).path_context("read", &parent)?.flatten().filter_map(|entry| {
                let lock = File::open(entry.path()).ok()?;
                lock.try_lock().ok().map(|()| (Scratch(entry.path()), lock))
            });
        Ok(areas.collect())
    }

    /// The caller holds the root's lock.
    pub(crate) fn claim(root: &Path) -> Result<Self> {
        let parent = root.join(AREAS);
        let folder = tempfile::Builder::new().prefix("").tempdir_in(&parent);
        let folder = Scratch(folder.path_context("create a folder in", &parent)?.keep());
        files::set_mode(folder.path(), 0o700)?;
        let lock = File::open(folder.path()).path_context("open", folder.path())?;
        lock.lock().path_context("lock", folder.path())?;
        let file = File::create(folder.join(PINS)).path_context("write in", folder.path())?;
        let gate = root.join(LOCKS).join(GATE);
        let gate =
            File::options().create(true).append(true).open(&gate).path_context("open", &gate)?;
        let pins = Mutex::new(Pins { pinned: HashSet::new(), file, gate });
        Ok(Self { folder, count: AtomicU64::new(0), pins, _lock: lock })
    }

    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let path = self.new_name();
        fs::create_dir(&path).path_context("create", &path)?;
        Ok(Scratch(path))
    }

    /// A path at which there is nothing yet.
    pub(crate) fn new_name(&self) -> PathBuf {
        self.folder.join(self.count.fetch_add(1, Ordering::Relaxed).to_string())
    }

    /// Says whether any was not pinned before.
    pub(crate) fn pin<'a>(&self, paths: impl IntoIterator<Item = &'a StorePath>) -> Result<bool> {
        let Pins { pinned, file, gate } = &mut *held(&self.pins);
        let end = (pinned.len() * size_of::<Pin>()) as u64;
        let pins = paths.into_iter().map(|path| *path.digest());
        let new: Vec<Pin> = pins.filter(|pin| pinned.insert(*pin)).collect();
        if new.is_empty() {
            return Ok(false);
        }
        let written = gate.lock_shared().and_then(|()| {
            let written = file.write_all_at(new.as_flattened(), end);
            gate.unlock().and(written)
        });
        if written.is_err() {
            new.iter().for_each(|pin| _ = pinned.remove(pin));
        }
        written.map(|()| true).path_context("write in", self.folder.path())
    }

    pub(crate) fn remove(&self) {
        // Other threads may still be writing there; what stays goes in the next sweep.
        let _ = files::remove(self.folder.path()).or_else(|_| files::remove(self.folder.path()));
    }
}
