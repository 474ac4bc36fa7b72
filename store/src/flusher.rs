//! Starts writing a large object's files to the disk while the rest are still being created, so
//! that the final sync has less to wait for.
//!
//! Starting the writeback of each small file costs as much time as it saves. So the whole file
//! system is synced on a background thread, once for every [`FILES_PER_SYNC`] files.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use crate::{Result, files};

const FILES_PER_SYNC: usize = 1000;

/// Counts the files that are written to the store's file system, and syncs it in the background.
#[derive(Default)]
pub(crate) struct Flusher {
    files_since_last_sync: AtomicUsize,
    background_sync: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Flusher {
    /// Counts one written file, and starts a background sync if one is due. Fails if the previous
    /// background sync failed.
    pub(crate) fn count_file(&self, store_directory: &Path) -> Result<()> {
        if self.files_since_last_sync.fetch_add(1, Ordering::Relaxed) < FILES_PER_SYNC {
            return Ok(());
        }
        let Some(mut background_sync) = self.background_sync.try_lock() else { return Ok(()) };
        if background_sync.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(());
        }
        self.files_since_last_sync.store(0, Ordering::Relaxed);
        let directory = store_directory.to_owned();
        let thread = thread::spawn(move || files::sync_file_system(&directory));
        join(background_sync.replace(thread))
    }

    /// Makes everything on the file system durable. This also fails if the last background sync
    /// failed, because the kernel reports a write error to only one sync.
    pub(crate) fn sync(&self, store_directory: &Path) -> Result<()> {
        self.files_since_last_sync.store(0, Ordering::Relaxed);
        files::sync_file_system(store_directory)?;
        join(self.background_sync.lock().take())
    }
}

fn join(background_sync: Option<JoinHandle<Result<()>>>) -> Result<()> {
    match background_sync {
        Some(thread) => thread.join().expect("syncing does not panic"),
        None => Ok(()),
    }
}
