//! Opens blobs, and keeps a few of them open between reads. A *blob* is the store's single copy of
//! one file content, from which this file system serves a file's bytes.
//!
//! The file system tells the kernel not to send FUSE's OPEN and RELEASE, so it never learns when a
//! file is no longer needed. Only a file that was not read to its end stays open, because a request
//! for its next part is likely.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use store_core::{Context, Digest, Result, Store};

/// The most blobs that stay open between reads. This is far below the usual limit of 1,024
/// descriptors, which the rest of the process needs too.
pub(crate) const MAX_IDLE_FILES: usize = 64;

/// Identifies one of the store's blobs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BlobId {
    pub(crate) digest: Digest,
    pub(crate) executable: bool,
}

pub(crate) struct BlobReader {
    store: Arc<Store>,
    /// The open blobs, most recently used first. A blob is taken out of this list while it is being
    /// read.
    idle_files: Mutex<VecDeque<(BlobId, File)>>,
}

impl BlobReader {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self { store, idle_files: Mutex::default() }
    }

    /// Calls `read` with the blob's open file. With `keep_open`, the file is kept for a later call.
    pub(crate) fn read(
        &self,
        blob: BlobId,
        keep_open: bool,
        read: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let path = || self.store.blob_path(&blob.digest, blob.executable);
        let mut file = match self.take_idle_file(blob) {
            Some(file) => file,
            None => {
                let path = path();
                File::open(&path).path_context("read", &path)?
            }
        };
        if let Err(cause) = read(&mut file) {
            return Err(cause).path_context("read", &path());
        }
        if keep_open {
            let mut idle_files = self.idle_files.lock();
            idle_files.truncate(MAX_IDLE_FILES - 1);
            idle_files.push_front((blob, file));
        }
        Ok(())
    }

    fn take_idle_file(&self, blob: BlobId) -> Option<File> {
        let mut idle_files = self.idle_files.lock();
        let index = idle_files.iter().position(|(idle_blob, _)| *idle_blob == blob)?;
        idle_files.remove(index).map(|(_, file)| file)
    }
}
