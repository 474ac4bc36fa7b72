//! Small things that save work, and whose loss costs no more than that work.
//!
//! A note is never synced, and two writers may mix their bytes. Its checksum shows either.

use std::fs;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Store, files};

pub(crate) const NOTES: &str = "cache/notes";

/// The notes of one kind.
pub struct Notes {
    folder: PathBuf,
    kind: &'static str,
}

impl Store {
    /// `kind` has to change when the type of its notes does.
    pub fn notes(&self, kind: &'static str) -> Notes {
        Notes { folder: self.root().join(NOTES), kind }
    }
}

impl Notes {
    pub fn read<T: DeserializeOwned>(&self, subject: impl AsRef<[u8]>) -> Option<T> {
        let (file, key) = self.place(subject.as_ref());
        let bytes = fs::read(&file).ok()?;
        // The collector takes an old note for one that nobody reads.
        files::touch(&file);
        let (checksum, value) = bytes.split_first_chunk::<32>()?;
        (blake3::keyed_hash(&key, value) == *checksum).then(|| postcard::from_bytes(value).ok())?
    }

    pub fn write(&self, subject: impl AsRef<[u8]>, value: &impl Serialize) {
        let (file, key) = self.place(subject.as_ref());
        let value = postcard::to_stdvec(value).expect("a note is plain data");
        let bytes = [blake3::keyed_hash(&key, &value).as_bytes(), &value[..]].concat();
        // ext4 writes a file out at once if it has replaced another's contents.
        let _ = fs::remove_file(&file);
        let _ = fs::write(&file, &bytes)
            .or_else(|_| fs::create_dir_all(&self.folder).and_then(|()| fs::write(&file, &bytes)));
    }

    pub(crate) fn remove(&self, subject: impl AsRef<[u8]>) {
        let _ = fs::remove_file(self.place(subject.as_ref()).0);
    }

    fn place(&self, subject: &[u8]) -> (PathBuf, [u8; 32]) {
        let key = blake3::hash(&[self.kind.as_bytes(), subject].join(&0));
        (self.folder.join(format!("{}-{key}", self.kind)), key.into())
    }
}
