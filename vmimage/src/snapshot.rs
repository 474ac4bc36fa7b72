//! Writes and reads snapshots: store objects that contain the saved state of one or more machines.
//!
//! A snapshot is a flat directory. Every file in it is compressed with zstd and has a checksum, so
//! damage is detected when the file is read. The store's result cache finds a snapshot by its
//! [`CacheKey`], a hash of everything that the snapshot depends on. docs/reference/formats.md lists
//! the files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use store_core::{Context, HashedFiles, Result, ScratchDirectory, Store, StorePath, files};

use crate::{CacheKey, layer_cache};

/// The zstd level. Level 3 would make a guest's pages 4 to 8% smaller, and take twice as long.
pub(crate) const COMPRESSION_LEVEL: i32 = 1;

/// A snapshot that is in the store.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub path: StorePath,
    /// The location of the object on the host.
    pub(crate) directory: PathBuf,
}

/// A snapshot that is being written. Several threads may add files to it at once.
pub struct SnapshotWriter<'a> {
    pub(crate) store: &'a Store,
    scratch: ScratchDirectory,
    /// The earlier snapshots whose pages this snapshot reuses.
    references: Mutex<BTreeSet<StorePath>>,
    /// The name of each machine's image, and a temporary file with the uncompressed pages that the machine
    /// has changed. These files are kept for restoring the machines.
    new_layers: Mutex<Vec<(String, PathBuf)>>,
}

impl Snapshot {
    /// Returns the snapshot in the store object `path`. Nothing is read or checked.
    pub fn at(store: &Store, path: StorePath) -> Self {
        Self { directory: store.real_path(&path), path }
    }

    /// Stops this store from finding the snapshot that is cached under `key`, and from downloading
    /// one from a binary cache. The object itself is left to the garbage collector.
    pub fn revoke(store: &Store, key: &CacheKey) -> Result<()> {
        store.cache().revoke(&key.path())
    }

    /// Reads a value that was written with [`SnapshotWriter::add`].
    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let mut bytes = Vec::new();
        self.extract(name, &mut bytes)?;
        postcard::from_bytes(&bytes).path_context("read", &self.directory.join(name))
    }

    /// Decompresses a file that was written with [`SnapshotWriter::add_file`] into `output`.
    pub fn extract(&self, name: &str, output: impl Write) -> Result<()> {
        let path = self.directory.join(name);
        let file = File::open(&path).path_context("read", &path)?;
        // The decoder would accept a file that has been truncated to nothing.
        if file.metadata().path_context("read", &path)?.len() == 0 {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof)).path_context("read", &path);
        }
        zstd::stream::copy_decode(file, output).path_context("read", &path)
    }
}

impl<'a> SnapshotWriter<'a> {
    pub fn new(store: &'a Store) -> Result<Self> {
        let writer = Self {
            store,
            scratch: store.scratch()?,
            references: Mutex::default(),
            new_layers: Mutex::default(),
        };
        files::create_directory(&writer.directory())?;
        Ok(writer)
    }

    /// Adds a file that contains `value`, encoded with the crate `postcard`.
    pub fn add(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.add_file(name, &postcard::to_stdvec(value).expect("a snapshot holds plain data")[..])
    }

    /// Adds a file, and compresses `contents` into it.
    pub fn add_file(&self, name: &str, mut contents: impl Read) -> Result<()> {
        let path = self.directory().join(name);
        let mut write = || -> io::Result<()> {
            let mut encoder = zstd::Encoder::new(File::create_new(&path)?, COMPRESSION_LEVEL)?;
            encoder.include_checksum(true)?;
            io::copy(&mut contents, &mut encoder)?;
            encoder.finish()?;
            Ok(())
        };
        write().path_context("write", &path)
    }

    /// Adds the snapshot to the store under the name `snapshot-KIND`.
    pub fn finish(self, kind: &str) -> Result<Snapshot> {
        let contents = HashedFiles::read(&self.directory(), None)?;
        let name = format!("snapshot-{kind}");
        let path = self.store.move_source_with_references(
            &name,
            contents,
            self.references.into_inner(),
        )?;
        let snapshot = Snapshot::at(self.store, path);
        for (image_name, temporary_path) in self.new_layers.into_inner() {
            let path = layer_cache::layer_path(self.store, &snapshot.path, &image_name)?;
            layer_cache::add_layer(self.store, &temporary_path, &path)?;
        }
        Ok(snapshot)
    }

    pub(crate) fn add_new_layer(&self, image_name: &str, temporary_path: PathBuf) {
        self.new_layers.lock().push((image_name.to_owned(), temporary_path));
    }

    /// Returns a path for a file that is not part of the snapshot, and is deleted with this writer.
    pub(crate) fn temporary_path(&self, name: &str) -> PathBuf {
        self.scratch.join(name)
    }

    /// Adds an empty file, for a caller that does its own compression.
    pub(crate) fn create_file(&self, name: &str) -> Result<File> {
        let path = self.directory().join(name);
        File::create_new(&path).path_context("create", &path)
    }

    /// Makes this snapshot refer to an earlier one, which is then not garbage collected before this
    /// one.
    pub(crate) fn add_reference(&self, snapshot: &Snapshot) {
        self.references.lock().insert(snapshot.path.clone());
    }

    fn directory(&self) -> PathBuf {
        self.scratch.join("snapshot")
    }
}
