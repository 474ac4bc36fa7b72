//! Reads file contents through a small cache of open blobs.
//!
//! Kernels are told to skip `open`, so nothing says when a file is no longer needed. Only a file
//! that was read in part stays open, since a request for its next part is likely.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use store_core::{Context, Digest, Result, Store};

use crate::lock;

/// Far below the usual limit of 1,024 descriptors, which the rest of the process needs too.
pub(crate) const MAX_OPEN: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Blob {
    pub(crate) digest: Digest,
    pub(crate) executable: bool,
}

pub(crate) struct Blobs {
    store: Arc<Store>,
    /// The most recently used comes first. A file is taken out while it is read.
    idle: Mutex<VecDeque<(Blob, File)>>,
}

impl Blobs {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self { store, idle: Mutex::default() }
    }

    /// Lends the blob's file to `read`, and keeps it open afterwards if `keep`.
    pub(crate) fn read(
        &self,
        blob: Blob,
        keep: bool,
        read: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let path = || self.store.blob_path(&blob.digest, blob.executable);
        let result = self.take(blob).map_or_else(|| File::open(path()), Ok).and_then(|mut file| {
            read(&mut file)?;
            if keep {
                let mut idle = lock(&self.idle);
                idle.truncate(MAX_OPEN - 1);
                idle.push_front((blob, file));
            }
            Ok(())
        });
        result.or_else(|cause| Err(cause).path_context("read", &path()))
    }

    fn take(&self, blob: Blob) -> Option<File> {
        let mut idle = lock(&self.idle);
        let index = idle.iter().position(|(open, _)| *open == blob)?;
        idle.remove(index).map(|(_, file)| file)
    }
}
