//! Reads a file, link or folder on disk into a [`Tree`] and a NAR hash, in one pass over its bytes.

use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::files::read_chunks;
use crate::{
    Blame, CAHash, Context, Digest, Error, HashAlgorithm, Kind, NixHash, NixHasher, Result,
    StorePath, Tree, build_ca_path, nar,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    Regular,
    Directory,
    Symlink,
    /// A socket, pipe or device, which no store object can hold.
    Other,
}

/// Decides whether to keep an entry, given its path from the top.
pub type Filter<'a> = &'a mut dyn FnMut(&Path, FileType) -> Result<bool>;

/// Files on disk as they were when they were read.
pub struct Source {
    pub location: PathBuf,
    pub tree: Tree,
    pub nar_hash: NixHash,
    pub nar_size: u64,
}

impl Source {
    /// Reads `location`, which is not followed if it is a link.
    pub fn read(location: &Path, filter: Option<Filter<'_>>) -> Result<Self> {
        Self::read_observed(location, filter, &mut |_| ())
    }

    /// The store path that these contents have under `name`.
    pub fn store_path(&self, name: &str) -> Result<StorePath> {
        build_ca_path(name, &CAHash::Nar(self.nar_hash.clone()), [], false).map_err(Error::input)
    }

    /// Also feeds the NAR to `observer`.
    pub(crate) fn read_observed(
        location: &Path,
        filter: Option<Filter<'_>>,
        observer: &mut dyn FnMut(&[u8]),
    ) -> Result<Self> {
        Self::hash(location, list(location, filter)?, observer)
    }

    /// Reads the files that `tree` lists, and fills in their digests.
    pub(crate) fn hash(
        location: &Path,
        mut tree: Tree,
        observer: &mut dyn FnMut(&[u8]),
    ) -> Result<Self> {
        let mut hasher = NixHasher::new(HashAlgorithm::Sha256);
        let mut nar_size = 0;
        let mut files = Vec::new();
        let mut sink = |bytes: &[u8]| {
            hasher.update(bytes);
            observer(bytes);
            nar_size += bytes.len() as u64;
        };
        nar::write(&tree, &mut sink, |position, sink| {
            let Kind::File { size, executable, .. } = tree.entry(position).kind else {
                unreachable!("only files have contents");
            };
            let path = tree.path_under(location, position);
            let mut blake3 = blake3::Hasher::new();
            read_chunks(&path, |chunk| {
                blake3.update(chunk);
                sink(chunk);
                if blake3.count() > size { Err(changed(&path)) } else { Ok(()) }
            })
            .map_err(|error| error.blaming(Blame::Input))?;
            let digest = blake3.finalize().into();
            files.push((position, Kind::File { size, executable, digest }));
            if blake3.count() == size { Ok(()) } else { Err(changed(&path)) }
        })?;
        files.into_iter().for_each(|(position, kind)| tree.set_file(position, kind));
        Ok(Self { location: location.to_owned(), tree, nar_hash: hasher.finalize(), nar_size })
    }
}

/// Hashes the bytes of one file.
pub fn hash_file(path: &Path, algorithm: HashAlgorithm) -> Result<NixHash> {
    let mut hasher = NixHasher::new(algorithm);
    read_chunks(path, |chunk| {
        hasher.update(chunk);
        Ok(())
    })?;
    Ok(hasher.finalize())
}

pub(crate) fn changed(path: &Path) -> Error {
    Error::input(format!("{} changed while it was being read", path.display()))
        .hint("run the command again once nothing writes to it")
}

/// The tree at `location`, without digests.
pub(crate) fn list(location: &Path, mut filter: Option<Filter<'_>>) -> Result<Tree> {
    let top = readable(fs::symlink_metadata(location), location)?;
    Tree::build(kind(location, &top)?, |relative| {
        let folder = location.join(relative);
        let mut entries: Vec<_> =
            readable(fs::read_dir(&folder).and_then(Iterator::collect), &folder)?;
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        let mut children = Vec::with_capacity(entries.len());
        for entry in entries {
            let (name, path) = (entry.file_name(), entry.path());
            let metadata = readable(entry.metadata(), &path)?;
            if let Some(keep) = &mut filter
                && !keep(&relative.join(&name), metadata.file_type().into())?
            {
                continue;
            }
            children.push((name.into_vec().into(), kind(&path, &metadata)?));
        }
        Ok(children)
    })
}

fn kind(path: &Path, metadata: &Metadata) -> Result<Kind> {
    match metadata.file_type().into() {
        FileType::Directory => Ok(Kind::DIRECTORY),
        FileType::Regular => Ok(Kind::File {
            size: metadata.len(),
            executable: metadata.permissions().mode() & 0o100 != 0,
            digest: Digest::default(),
        }),
        FileType::Symlink => {
            let target = readable(fs::read_link(path), path)?;
            Ok(Kind::Symlink(target.into_os_string().into_vec().into()))
        }
        FileType::Other => Err(Error::input(format!(
            "{} is a socket, pipe or device; the store holds only files, folders and links",
            path.display()
        ))),
    }
}

fn readable<T>(result: std::io::Result<T>, path: &Path) -> Result<T> {
    result.at("read", path).map_err(|error| error.blaming(Blame::Input))
}

impl From<fs::FileType> for FileType {
    fn from(kind: fs::FileType) -> Self {
        match kind {
            _ if kind.is_file() => Self::Regular,
            _ if kind.is_dir() => Self::Directory,
            _ if kind.is_symlink() => Self::Symlink,
            _ => Self::Other,
        }
    }
}
