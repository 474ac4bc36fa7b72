//! Copies a source, which is a user's file or directory, into a temporary directory, from which it
//! is then moved into the store.
//!
//! A source's store path is known only once all of its files have been hashed, and if the store has
//! that path, nothing needs to be copied. But one file whose content the store lacks proves that
//! the source is new. Such files are therefore written as soon as they have been hashed. They are
//! read only once, and the disk works while the remaining files are hashed.
//!
//! A *blob* is the store's single copy of one file content, to which the files of objects are hard
//! links. An entry's *position* is its index in a `Tree`, the listing of an object's files.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use crate::blobs::StoreBlob;
use crate::source::modified_while_reading_error;
use crate::{Context, Digest, EntryKind, FileListing, HashedFiles, Result, Store, Tree, files};

/// A smaller tree is hashed without a writer thread, which would cost more time than it saves.
const MIN_ENTRIES_FOR_WRITER_THREAD: u32 = 64;
/// Files are sent to the writer thread in batches of about this size.
const BATCH_BYTES: usize = 512 << 10;
/// Each file counts as this much larger, which limits the number of tiny files in a batch.
const BYTES_PER_FILE: usize = 1024;
const MAX_QUEUED_BATCHES: usize = 16;

/// An incomplete copy of a source.
pub(crate) struct Draft<'a> {
    store: &'a Store,
    location: PathBuf,
    /// The positions of the files that have been written. All directories are created just before
    /// the first file.
    written_files: HashSet<u32>,
}

/// A file whose content the store lacks.
struct NewFile {
    position: u32,
    bytes: Vec<u8>,
}

impl<'a> Draft<'a> {
    /// Starts a copy at `location`, which must not exist.
    pub(crate) fn new(store: &'a Store, location: PathBuf) -> Self {
        Self { store, location, written_files: HashSet::new() }
    }

    /// Hashes the listed files. Meanwhile, a second thread writes those that have no blob yet.
    pub(crate) fn hash_and_copy_new_files(&mut self, listing: FileListing) -> Result<HashedFiles> {
        if listing.tree().count() < MIN_ENTRIES_FOR_WRITER_THREAD {
            return listing.read();
        }
        let blobs = &self.store.blobs;
        let tree = listing.tree().clone();
        let (sender, receiver) = mpsc::sync_channel::<Vec<NewFile>>(MAX_QUEUED_BATCHES);
        thread::scope(|scope| {
            let writer = scope.spawn(move || -> Result<()> {
                for file in receiver.into_iter().flatten() {
                    self.write_file(&tree, &file)?;
                }
                Ok(())
            });
            let mut batch = Vec::new();
            let mut batch_bytes = 0;
            let mut on_file = |position, kind: &EntryKind, bytes: Vec<u8>| {
                if StoreBlob::of(kind).is_some_and(|blob| !blobs.path(&blob).exists()) {
                    batch_bytes += bytes.len() + BYTES_PER_FILE;
                    batch.push(NewFile { position, bytes });
                }
                if batch_bytes >= BATCH_BYTES {
                    batch_bytes = 0;
                    // Sending fails only if the writer has failed, and `join` returns that error.
                    let _ = sender.send(std::mem::take(&mut batch));
                }
            };
            let source = listing.read_with(&mut |_| (), Some(&mut on_file));
            let _ = sender.send(batch);
            drop(sender);
            writer.join().expect("writing does not panic")?;
            source
        })
    }

    /// Creates the entries of `source` that are still missing, and returns the copy's location.
    pub(crate) fn complete(self, source: &HashedFiles) -> Result<PathBuf> {
        let tree = &source.tree;
        if self.written_files.is_empty() {
            tree.create_directories(&self.location)?;
        }
        tree.create_files(&self.location, |position, path, digest, _| {
            if self.written_files.contains(&position) {
                return Ok(());
            }
            match StoreBlob::of(&tree.entry(position).kind) {
                Some(blob) if self.store.blobs.try_link(&blob, path) => Ok(()),
                Some(_) => copy_verified(&tree.locate(&source.location, position)?, path, digest),
                None => File::create_new(path).map(drop).path_context("create", path),
            }
        })?;
        Ok(self.location)
    }

    fn write_file(&mut self, tree: &Tree, file: &NewFile) -> Result<()> {
        if self.written_files.is_empty() {
            tree.create_directories(&self.location)?;
        }
        self.written_files.insert(file.position);
        files::write_and_start_writeback(
            &tree.locate(&self.location, file.position)?,
            &file.bytes,
        )?;
        self.store.flusher.count_file(self.store.directory())
    }
}

/// Copies a file, and fails if the copied bytes do not have `digest`.
fn copy_verified(from: &Path, to: &Path, digest: &Digest) -> Result<()> {
    let mut copy = files::SparseWriter::create(to)?;
    if let Err(error) = files::read_chunks(from, |chunk| copy.write(chunk)) {
        return Err(if from.exists() { error } else { modified_while_reading_error(from) });
    }
    if copy.finish()? != *digest {
        return Err(modified_while_reading_error(from));
    }
    Ok(())
}
