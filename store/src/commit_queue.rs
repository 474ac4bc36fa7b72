//! Group commit for new objects: threads that register objects at the same time share one set of
//! directory syncs.
//!
//! To *commit* an object is to rename its files, and then its record, into the store. An object's
//! *record* is the file in `records/` with its metadata and its list of files. A *blob* is the
//! store's single copy of one file content, to which the files of objects are hard links.

use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};

use parking_lot::Mutex;

use crate::blobs::SealedBlobFile;
use crate::record::StagedObject;
use crate::{Context, Result};

/// A new object in a temporary directory. It is already read-only and synced to the disk, and only
/// has to be renamed into the store.
pub(crate) struct SealedObject {
    pub object: StagedObject,
    /// The files of the object from which missing blobs are created.
    pub blob_files: Vec<SealedBlobFile>,
    /// The temporary file that contains the object's record.
    pub record_file: PathBuf,
}

#[derive(Default)]
pub(crate) struct CommitQueue {
    waiting: Mutex<Vec<CommitRequest>>,
    /// The thread that holds this lock commits the requests of all waiting threads.
    committer: Mutex<()>,
}

struct CommitRequest {
    objects: Vec<SealedObject>,
    result_sender: Sender<Result<()>>,
}

impl CommitQueue {
    /// Queues `objects`, and returns once they have been committed.
    ///
    /// `commit` is called with the objects of all waiting threads. It is not called if another
    /// thread has committed every waiting request by the time that this thread gets its turn.
    pub(crate) fn submit(
        &self,
        objects: Vec<SealedObject>,
        commit: impl FnOnce(&[&SealedObject]) -> Result<()>,
    ) -> Result<()> {
        let (result_sender, result_receiver) = mpsc::channel();
        self.waiting.lock().push(CommitRequest { objects, result_sender });
        let _committer = self.committer.lock();
        let requests = std::mem::take(&mut *self.waiting.lock());
        if !requests.is_empty() {
            let batch: Vec<_> = requests.iter().flat_map(|request| &request.objects).collect();
            let result = commit(&batch);
            for request in &requests {
                let _ = request.result_sender.send(result.clone());
            }
        }
        result_receiver.recv().context("register an object")?
    }

    /// Waits for the current commit to finish, and blocks all later commits forever.
    pub(crate) fn close(&self) {
        std::mem::forget(self.committer.lock());
    }
}
