//! Reads a file, link or folder on disk into a [`Tree`] and a NAR hash, in one pass over its bytes.

mod listing;
mod relay;

use std::path::{Path, PathBuf};

pub use self::listing::{FileType, Filter, Listing};
pub(crate) use self::relay::hash_stream;
use crate::files::read_chunks;
use crate::{
    CAHash, Error, ErrorCategory, HashAlgorithm, Hasher, Kind, NixHash, Result, StorePath, Tree,
    build_ca_path, nar,
};

/// Files on disk as they were when they were read.
#[derive(Clone)]
pub struct Source {
    pub location: PathBuf,
    pub tree: Tree,
    pub nar_hash: NixHash,
    pub nar_size: u64,
}

/// Gets a file's position, its kind and its bytes.
pub(crate) type Taker<'a> = &'a mut dyn FnMut(u32, &Kind, Vec<u8>);

/// The largest file that is held in memory for a [`Taker`].
const TAKEN_LIMIT: u64 = 4 << 20;

impl Source {
    /// Reads `location`, which is not followed if it is a link.
    pub fn read(location: &Path, filter: Option<Filter<'_>>) -> Result<Self> {
        Listing::new(location, filter)?.read()
    }

    /// The store path that these contents have under `name`.
    pub fn store_path(&self, name: &str) -> Result<StorePath> {
        build_ca_path(name, &CAHash::Nar(self.nar_hash.clone()), [], false).map_err(Error::input)
    }

    /// A file at `location` that has just been given these bytes.
    pub(crate) fn of_bytes(location: PathBuf, bytes: &[u8]) -> Self {
        let (size, digest) = (bytes.len() as u64, blake3::hash(bytes).into());
        let file = Kind::File { size, executable: false, digest };
        let tree = Tree::build(file, |_| Ok(Vec::new())).expect("a file is within every limit");
        let write = |sink: &mut dyn FnMut(&[u8])| {
            nar::write(&tree, sink, |_, sink| {
                sink(bytes);
                Ok(())
            })
        };
        let (nar_hash, nar_size) = hash_stream(size, write).expect("nothing is read");
        Self { location, tree, nar_hash, nar_size }
    }

    /// Reads the files that `tree` lists, and fills in their digests.
    pub(crate) fn hash(location: &Path, tree: Tree) -> Result<Self> {
        Self::hash_with(location, tree, &mut |_| (), None)
    }

    /// Also feeds the NAR to `observer`, and each file that is not too large to `taker`, whole.
    fn hash_with(
        location: &Path,
        mut tree: Tree,
        observer: &mut dyn FnMut(&[u8]),
        mut taker: Option<Taker<'_>>,
    ) -> Result<Self> {
        let mut files = Vec::new();
        let contents = |position, sink: &mut dyn FnMut(&[u8])| {
            let Kind::File { size, executable, .. } = tree.entry(position).kind else {
                unreachable!("only files have contents");
            };
            let path = tree.locate(location, position)?;
            let mut blake3 = blake3::Hasher::new();
            let is_taken = taker.is_some() && size <= TAKEN_LIMIT;
            let mut whole = Vec::with_capacity(if is_taken { size as usize } else { 0 });
            read_chunks(&path, |chunk| {
                blake3.update(chunk);
                whole.extend_from_slice(if is_taken { chunk } else { &[] });
                sink(chunk);
                if blake3.count() > size {
                    Err(modified_while_reading_error(&path))
                } else {
                    Ok(())
                }
            })
            .map_err(|error| {
                if path.exists() {
                    error.with_category(ErrorCategory::Input)
                } else {
                    modified_while_reading_error(&path)
                }
            })?;
            let digest = blake3.finalize().into();
            let kind = Kind::File { size, executable, digest };
            if let Some(taker) = taker.as_mut().filter(|_| is_taken) {
                taker(position, &kind, whole);
            }
            files.push((position, kind));
            if blake3.count() == size { Ok(()) } else { Err(modified_while_reading_error(&path)) }
        };
        let (nar_hash, nar_size) = hash_stream(tree.file_bytes(), |hash| {
            let mut sink = |bytes: &[u8]| {
                hash(bytes);
                observer(bytes);
            };
            nar::write(&tree, &mut sink, contents)
        })?;
        files.into_iter().for_each(|(position, kind)| tree.set_file(position, kind));
        Ok(Self { location: location.to_owned(), tree, nar_hash, nar_size })
    }
}

/// Hashes the bytes of one file.
pub fn hash_file(path: &Path, algorithm: HashAlgorithm) -> Result<NixHash> {
    let mut hasher = Hasher::new(algorithm);
    read_chunks(path, |chunk| {
        hasher.update(chunk);
        Ok(())
    })?;
    Ok(hasher.finalize())
}

pub(crate) fn modified_while_reading_error(path: &Path) -> Error {
    Error::input(format!("{} changed while it was being read", path.display()))
        .hint("run the command again once nothing writes to it")
}

pub(crate) fn flat_file_path(name: &str, hash: &NixHash) -> Result<StorePath> {
    build_ca_path(name, &CAHash::Flat(hash.clone()), [], false).map_err(Error::input)
}
