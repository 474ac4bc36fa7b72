//! Hashes a file, symlink or directory on disk. One pass over the bytes gives both the BLAKE3 hash
//! of each file and the NAR hash of the whole.

mod listing;
mod stream_hash;

use std::path::{Path, PathBuf};

pub use self::listing::{EntryFilter, FileListing, FileType};
pub(crate) use self::stream_hash::hash_stream;
use crate::{
    CAHash, Digest, EntryKind, Error, ErrorCategory, HashAlgorithm, Hasher, NixHash, Result,
    StorePath, Tree, build_ca_path, files, nar,
};

/// The largest file that is held in memory for a [`FileCallback`].
const MAX_CALLBACK_FILE_SIZE: u64 = 4 << 20;

/// Files on disk, with the hashes that they had when they were read.
#[derive(Clone)]
pub struct HashedFiles {
    pub location: PathBuf,
    pub tree: Tree,
    pub nar_hash: NixHash,
    pub nar_size: u64,
}

/// Receives the index in the [`Tree`], the kind and the bytes of a file that has just been hashed.
pub(crate) type FileCallback<'a> = &'a mut dyn FnMut(u32, &EntryKind, Vec<u8>);

impl HashedFiles {
    /// Lists and hashes `location`. If `location` is a symlink, it is not followed.
    pub fn read(location: &Path, filter: Option<EntryFilter<'_>>) -> Result<Self> {
        FileListing::new(location, filter)?.read()
    }

    /// Returns the store path that these files get when they are added as a source called `name`.
    pub fn store_path(&self, name: &str) -> Result<StorePath> {
        build_ca_path(name, &CAHash::Nar(self.nar_hash.clone()), [], false).map_err(Error::input)
    }

    /// Describes a non-executable file at `location` that contains `bytes`, without reading it.
    pub(crate) fn of_bytes(location: PathBuf, bytes: &[u8]) -> Self {
        let size = bytes.len() as u64;
        let kind = EntryKind::File { size, executable: false, digest: blake3::hash(bytes).into() };
        let tree = Tree::build(kind, |_| Ok(Vec::new())).expect("a file is within every limit");
        let write_nar = |sink: &mut dyn FnMut(&[u8])| {
            nar::write(&tree, sink, |_, sink| {
                sink(bytes);
                Ok(())
            })
        };
        let (nar_hash, nar_size) = hash_stream(size, write_nar).expect("no file is read");
        Self { location, tree, nar_hash, nar_size }
    }

    /// Hashes the files under `location` that `tree` lists, and replaces their digests in the tree.
    pub(crate) fn hash(location: &Path, tree: Tree) -> Result<Self> {
        Self::hash_with(location, tree, &mut |_| (), None)
    }

    /// Like [`Self::hash`], but also passes the NAR to `on_nar_bytes`, and each file of up to
    /// [`MAX_CALLBACK_FILE_SIZE`] to `on_file`.
    fn hash_with(
        location: &Path,
        mut tree: Tree,
        on_nar_bytes: &mut dyn FnMut(&[u8]),
        mut on_file: Option<FileCallback<'_>>,
    ) -> Result<Self> {
        let mut hashed_files = Vec::new();
        let write_file = |position, sink: &mut dyn FnMut(&[u8])| {
            let EntryKind::File { size, executable, .. } = tree.entry(position).kind else {
                unreachable!("only files have contents");
            };
            let path = tree.locate(location, position)?;
            let kind;
            if let Some(on_file) = &mut on_file
                && size <= MAX_CALLBACK_FILE_SIZE
            {
                let mut bytes = Vec::with_capacity(size as usize);
                let digest = read_file(&path, size, |chunk| {
                    bytes.extend_from_slice(chunk);
                    sink(chunk);
                })?;
                kind = EntryKind::File { size, executable, digest };
                on_file(position, &kind, bytes);
            } else {
                kind = EntryKind::File { size, executable, digest: read_file(&path, size, sink)? };
            }
            hashed_files.push((position, kind));
            Ok(())
        };
        let (nar_hash, nar_size) = hash_stream(tree.file_bytes(), |hash| {
            let mut sink = |bytes: &[u8]| {
                hash(bytes);
                on_nar_bytes(bytes);
            };
            nar::write(&tree, &mut sink, write_file)
        })?;
        for (position, kind) in hashed_files {
            tree.set_file(position, kind);
        }
        Ok(Self { location: location.to_owned(), tree, nar_hash, nar_size })
    }
}

/// Passes a file's bytes to `sink`, and returns their BLAKE3 hash. Fails unless there are exactly
/// `size` bytes.
fn read_file(path: &Path, size: u64, mut sink: impl FnMut(&[u8])) -> Result<Digest> {
    let mut hasher = blake3::Hasher::new();
    let result = files::read_chunks(path, |chunk| {
        hasher.update(chunk);
        sink(chunk);
        if hasher.count() > size {
            return Err(modified_while_reading_error(path));
        }
        Ok(())
    });
    match result {
        Ok(()) if hasher.count() == size => Ok(hasher.finalize().into()),
        Err(error) if path.exists() => Err(error.with_category(ErrorCategory::Input)),
        _ => Err(modified_while_reading_error(path)),
    }
}

/// Hashes the bytes of one file.
pub fn hash_file(path: &Path, algorithm: HashAlgorithm) -> Result<NixHash> {
    let mut hasher = Hasher::new(algorithm);
    files::read_chunks(path, |chunk| {
        hasher.update(chunk);
        Ok(())
    })?;
    Ok(hasher.finalize())
}

/// Returns the store path of a single file that is addressed by the hash of its bytes.
pub(crate) fn flat_file_path(name: &str, hash: &NixHash) -> Result<StorePath> {
    build_ca_path(name, &CAHash::Flat(hash.clone()), [], false).map_err(Error::input)
}

pub(crate) fn modified_while_reading_error(path: &Path) -> Error {
    Error::input(format!("{} changed while it was being read", path.display()))
        .hint("run the command again once nothing writes to it")
}
