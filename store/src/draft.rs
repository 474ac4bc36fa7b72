//! The copy of a source, on its way into the store.
//!
//! A source's path is known only once all of it has been hashed. But a content that the store lacks
//! shows that the source is new, so it is written at once: it need not be read again, and the disk
//! works while the rest is hashed.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use crate::blobs::Blob;
use crate::source::changed;
use crate::{Context, Digest, Kind, Listing, Result, Source, Store, Tree, files};

/// Files go to the thread that writes them in batches of this many bytes, and so many may wait.
const BATCH: usize = 512 << 10;
const BACKLOG: usize = 16;
/// With fewer entries, that thread gains nothing.
const MANY: u32 = 64;

pub(crate) struct Draft<'a> {
    store: &'a Store,
    top: PathBuf,
    /// The positions of the files that are there. With the first come all folders.
    written: HashSet<u32>,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(store: &'a Store, top: PathBuf) -> Self {
        Self { store, top, written: HashSet::new() }
    }

    pub(crate) fn read(&mut self, listing: Listing) -> Result<Source> {
        if listing.tree().count() < MANY {
            return listing.read();
        }
        let (store, tree) = (self.store, listing.tree().clone());
        let (sender, batches) = mpsc::sync_channel::<Vec<(u32, Vec<u8>)>>(BACKLOG);
        thread::scope(|scope| {
            let new = batches.into_iter().flatten();
            let writer =
                scope.spawn(|| { new }.try_for_each(|(at, bytes)| self.write(&tree, at, &bytes)));
            let (mut batch, mut size) = (Vec::new(), 0);
            let mut take = |position, kind: &Kind, bytes: Vec<u8>| {
                if Blob::of(kind).is_some_and(|blob| !store.path_of(&blob).exists()) {
                    size += bytes.len() + 1024;
                    batch.push((position, bytes));
                }
                if size >= BATCH {
                    size = 0;
                    // If the writer has failed, it says why.
                    let _ = sender.send(std::mem::take(&mut batch));
                }
            };
            let source = listing.read_with(&mut |_| (), Some(&mut take));
            let _ = sender.send(batch);
            drop(sender);
            writer.join().expect("writing does not panic").and(source)
        })
    }

    /// Adds what is still missing, and returns where the copy is.
    pub(crate) fn complete(self, source: &Source) -> Result<PathBuf> {
        let tree = &source.tree;
        if self.written.is_empty() {
            tree.create_folders(&self.top)?;
        }
        tree.fill(&self.top, |position, path, digest, _| {
            match Blob::of(&tree.entry(position).kind) {
                _ if self.written.contains(&position) => Ok(()),
                Some(blob) if self.store.link_blob(&blob, path) => Ok(()),
                Some(_) => copy_verified(&tree.locate(&source.location, position)?, path, digest),
                None => File::create_new(path).map(drop).path_context("create", path),
            }
        })?;
        Ok(self.top)
    }

    fn write(&mut self, tree: &Tree, position: u32, bytes: &[u8]) -> Result<()> {
        if self.written.is_empty() {
            tree.create_folders(&self.top)?;
        }
        self.written.insert(position);
        files::write_ahead(&tree.locate(&self.top, position)?, bytes)?;
        self.store.flusher.count_file(self.store.root())
    }
}

fn copy_verified(from: &Path, to: &Path, digest: &Digest) -> Result<()> {
    let mut copy = files::SparseWriter::create(to)?;
    let copied = files::read_chunks(from, |chunk| copy.write(chunk));
    copied.map_err(|error| if from.exists() { error } else { changed(from) })?;
    if copy.finish()? == *digest { Ok(()) } else { Err(changed(from)) }
}
