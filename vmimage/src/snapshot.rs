//! A snapshot: a store object whose files are all compressed, and so have a checksum. It is found by
//! a [`Key`]. docs/reference/formats.md has the layout.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;
use store_core::{Context, Result, Scratch, Source, Store, StorePath, files};

use crate::{Key, held};

/// Level 3 makes a guest's pages 4 to 8% smaller, and takes twice as long.
pub(crate) const LEVEL: i32 = 1;

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub path: StorePath,
    pub(crate) folder: PathBuf,
}

/// A snapshot that is being written, by any number of threads.
pub struct Draft<'a> {
    pub(crate) store: &'a Store,
    scratch: Scratch,
    /// The earlier snapshots whose pages it uses.
    references: Mutex<BTreeSet<StorePath>>,
}

impl Snapshot {
    /// It is found no more, nor taken from a cache, and is left to the collector.
    pub fn forget(store: &Store, key: &Key) -> Result<()> {
        store.revoke(&key.path())
    }

    pub fn at(store: &Store, path: StorePath) -> Self {
        Self { folder: store.real_path(&path), path }
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let mut bytes = Vec::new();
        self.extract(name, &mut bytes)?;
        postcard::from_bytes(&bytes).path_context("read", &self.folder.join(name))
    }

    /// Gives back what [`Draft::add_file`] was given.
    pub fn extract(&self, name: &str, to: impl Write) -> Result<()> {
        let path = self.folder.join(name);
        let file = File::open(&path).path_context("read", &path)?;
        // The decoder takes an empty file for an empty text.
        let is_empty = file.metadata().path_context("read", &path)?.len() == 0;
        let copied = if is_empty {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            zstd::stream::copy_decode(file, to)
        };
        copied.path_context("read", &path)
    }
}

impl<'a> Draft<'a> {
    pub fn new(store: &'a Store) -> Result<Self> {
        let draft = Self { store, scratch: store.scratch()?, references: Mutex::default() };
        files::create_folder(&draft.top()).map(|()| draft)
    }

    pub fn add(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.add_file(name, &postcard::to_stdvec(value).expect("a snapshot holds plain data")[..])
    }

    pub fn add_file(&self, name: &str, mut contents: impl Read) -> Result<()> {
        let mut write = |path: &Path| {
            let mut encoder = zstd::Encoder::new(File::create_new(path)?, LEVEL)?;
            encoder.include_checksum(true)?;
            io::copy(&mut contents, &mut encoder).and_then(|_| encoder.finish())
        };
        let path = self.top().join(name);
        write(&path).map(drop).path_context("write", &path)
    }

    /// Puts it in the store as `snapshot-KIND`. Without a key, only this command knows of it.
    pub fn finish(self, kind: &str, key: Option<&Key>) -> Result<Snapshot> {
        let contents = Source::read(&self.top(), None)?;
        let references = self.references.into_inner().unwrap_or_else(PoisonError::into_inner);
        let name = format!("snapshot-{kind}");
        let path = self.store.move_source_with(&name, contents, references)?;
        if let Some(key) = key {
            self.store.add_realisation(&key.path(), &[("out".into(), path.clone())].into())?;
        }
        Ok(Snapshot::at(self.store, path))
    }

    pub(crate) fn create(&self, name: &str) -> Result<File> {
        let path = self.top().join(name);
        fs::File::create_new(&path).path_context("create", &path)
    }

    pub(crate) fn refer_to(&self, snapshot: &Snapshot) {
        held(&self.references).insert(snapshot.path.clone());
    }

    fn top(&self) -> PathBuf {
        self.scratch.join("snapshot")
    }
}
