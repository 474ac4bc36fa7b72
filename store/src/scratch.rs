//! Temporary folders on the store's file system, which no way of dying leaves behind for long.
//!
//! Each process keeps its folders inside one of its own, and holds a lock on that. Whoever opens
//! the store next removes the folders whose lock is free.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Context, Result, files};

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
        let _ = files::remove(&self.0);
    }
}

/// One process's folder. Only its owner may enter: builds can leave setuid files in it.
pub(crate) struct Area {
    folder: Scratch,
    count: AtomicU64,
    _lock: File,
}

impl Area {
    /// Claims a folder in `parent`, and sweeps away those of dead processes. `guard` is a lock
    /// that keeps a sweep from seeing a folder between its creation and its locking.
    pub(crate) fn claim(parent: &Path, guard: File) -> Result<Self> {
        let abandoned: Vec<_> = (fs::read_dir(parent).at("read", parent)?.flatten())
            .filter_map(|entry| {
                let lock = File::open(entry.path()).ok()?;
                lock.try_lock().ok().map(|()| (Scratch(entry.path()), lock))
            })
            .collect();
        let folder = tempfile::Builder::new().prefix("").tempdir_in(parent);
        let folder = Scratch(folder.at("create a folder in", parent)?.keep());
        files::set_mode(folder.path(), 0o700)?;
        let lock = File::open(folder.path()).at("open", folder.path())?;
        lock.lock().at("lock", folder.path())?;
        drop(guard);
        drop(abandoned);
        Ok(Self { folder, count: AtomicU64::new(0), _lock: lock })
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let path = self.folder.join(self.count.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&path).at("create", &path)?;
        Ok(Scratch(path))
    }
}
