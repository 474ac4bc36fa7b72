//! Has the disk take the small files of large objects while the rest are still being written.
//!
//! To start each file on its way costs as much as it saves, so they go by the thousand.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use crate::{Result, files, held};

const BATCH: usize = 1000;

#[derive(Default)]
pub(crate) struct Flusher {
    /// Of the files that no sync has begun with.
    count: AtomicUsize,
    latest: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Flusher {
    /// One more file has been written under `root`.
    pub(crate) fn count_file(&self, root: &Path) -> Result<()> {
        if self.count.fetch_add(1, Ordering::Relaxed) < BATCH {
            return Ok(());
        }
        let Ok(mut latest) = self.latest.try_lock() else { return Ok(()) };
        if latest.as_ref().is_some_and(|it| !it.is_finished()) {
            return Ok(());
        }
        self.count.store(0, Ordering::Relaxed);
        let root = root.to_owned();
        outcome(latest.replace(thread::spawn(move || files::sync_file_system(&root))))
    }

    /// Makes everything durable. The kernel tells of a failed write only once, maybe to an early sync.
    pub(crate) fn sync(&self, root: &Path) -> Result<()> {
        self.count.store(0, Ordering::Relaxed);
        files::sync_file_system(root)?;
        outcome(held(&self.latest).take())
    }
}

fn outcome(sync: Option<JoinHandle<Result<()>>>) -> Result<()> {
    sync.map_or(Ok(()), |it| it.join().expect("syncing does not panic"))
}
