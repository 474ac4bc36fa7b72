//! What a folder holds, as far as that shows without reading a file.

use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rayon::prelude::*;

use super::{Source, Taker, modified_while_reading_error};
use crate::files::Short;
use crate::{Context, Digest, Error, ErrorCategory, Kind, Result, Tree, files};

/// A tree that is smaller than this in both ways is read as quickly as it is looked up.
const FEW_ENTRIES: usize = 32;
const FEW_BYTES: u64 = 256 << 10;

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

/// Names, kinds and times, before any file is read.
pub struct Listing {
    location: PathBuf,
    /// Without digests.
    tree: Tree,
    /// One for each position.
    stamps: Vec<Stamp>,
    /// When the first was taken, since the epoch.
    began: Duration,
}

#[derive(Clone, Copy)]
struct Stamp {
    device: u64,
    inode: u64,
    modified: (i64, i64),
    /// No program can set this back.
    changed: (i64, i64),
}

impl Listing {
    /// `location` is not followed if it is a link.
    pub fn new(location: &Path, mut filter: Option<Filter<'_>>) -> Result<Self> {
        Self::walk(location, |relative, _, metadata| match &mut filter {
            Some(keep) if relative != Path::new("") => keep(relative, metadata.file_type().into()),
            _ => Ok(true),
        })
    }

    /// Also lets the owner read and write all of it. A file's mode belongs to its inode, so this is
    /// only for a tree that shares none.
    pub fn unlocking(location: &Path) -> Result<Self> {
        Self::walk(location, |_, path, metadata| {
            let needed = if metadata.is_dir() { 0o700 } else { 0o600 };
            if !metadata.is_symlink() && metadata.mode() & needed != needed {
                files::set_mode(path, metadata.mode() & 0o100 | needed)?;
            }
            Ok(true)
        })
    }

    /// Reads every file. It is an error if one has been written to since it was listed.
    pub fn read(self) -> Result<Source> {
        self.read_observed(&mut |_| ())
    }

    /// Also feeds the NAR to `observer`.
    pub(crate) fn read_observed(self, observer: &mut dyn FnMut(&[u8])) -> Result<Source> {
        self.read_with(observer, None)
    }

    pub(crate) fn read_with(
        self,
        observer: &mut dyn FnMut(&[u8]),
        taker: Option<Taker<'_>>,
    ) -> Result<Source> {
        let source = Source::hash_with(&self.location, self.tree, observer, taker)?;
        check_stamps(&source.location, &source.tree, &self.stamps).map(|()| source)
    }

    /// Reads every file, on all cores, for the Merkle hash alone.
    pub(crate) fn digest(&self) -> Result<Digest> {
        let files = (0..self.tree.count()).into_par_iter().with_min_len(16).map(|position| {
            let Kind::File { size, executable, .. } = self.tree.entry(position).kind else {
                return Ok(None);
            };
            let digest = files::digest(&self.tree.locate(&self.location, position)?);
            let digest = digest.map_err(|error| error.with_category(ErrorCategory::Input))?;
            Ok(Some((position, Kind::File { size, executable, digest })))
        });
        let mut tree = self.tree.clone();
        files
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .for_each(|(at, kind)| tree.set_file(at, kind));
        self.check_unchanged().map(|()| tree.digest())
    }

    /// Fails if a file has been written to since it was listed.
    pub fn check_unchanged(&self) -> Result<()> {
        check_stamps(&self.location, &self.tree, &self.stamps)
    }

    /// The tree, without digests.
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    pub(crate) fn has_store_time(&self, position: u32) -> bool {
        self.stamps[position as usize].modified == (1, 0)
    }

    /// Lays a copy out at `target`, in inodes of its own.
    pub(crate) fn copy_to(&self, target: &Path) -> Result<()> {
        self.tree.create(target, |position, copy, _, _| {
            fs::copy(&*self.tree.locate(&self.location, position)?, copy)
                .map(drop)
                .path_context("create", copy)
        })
    }

    /// What a later listing gives only if the contents are the same. `None` if that cannot be said,
    /// or is not worth saying.
    pub(crate) fn fingerprint(&self) -> Option<Digest> {
        if self.stamps.len() < FEW_ENTRIES && self.tree.file_bytes() < FEW_BYTES {
            return None;
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.tree.encode());
        let mut stamps = Vec::new();
        for (entry, stamp) in self.tree.entries().iter().zip(&self.stamps) {
            if matches!(entry.kind, Kind::File { .. }) {
                let Stamp { device, inode, modified, changed } = stamp.settled_by(self.began)?;
                let numbers =
                    [device as i64, inode as i64, modified.0, modified.1, changed.0, changed.1];
                stamps.extend_from_slice(numbers.map(i64::to_le_bytes).as_flattened());
            }
        }
        Some(hasher.update(&stamps).finalize().into())
    }

    /// `visit` gets each entry's path from the top, and one that reaches it. It says whether to keep it.
    fn walk(
        location: &Path,
        mut visit: impl FnMut(&Path, &Path, &Metadata) -> Result<bool>,
    ) -> Result<Self> {
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let top = readable(fs::symlink_metadata(location), location)?;
        visit(Path::new(""), location, &top)?;
        let mut stamps = vec![Stamp::of(&top)];
        let tree = Tree::build(kind(location, &top)?, |relative| {
            let folder = Short::new(location.join(relative))?;
            let entries: Vec<_> =
                readable(fs::read_dir(&*folder).and_then(Iterator::collect), &folder)?;
            let entries = entries.into_par_iter().with_min_len(64);
            let mut entries: Vec<_> =
                entries.map(|it: fs::DirEntry| (it.file_name(), it.metadata())).collect();
            entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            let mut children = Vec::with_capacity(entries.len());
            for (name, metadata) in entries {
                let path = folder.join(&name);
                let metadata = match metadata {
                    // It has gone since the folder was read, as editors' and compilers' files do.
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                    metadata => readable(metadata, &path)?,
                };
                if visit(&relative.join(&name), &path, &metadata)? {
                    stamps.push(Stamp::of(&metadata));
                    children.push((name.into_vec().into(), kind(&path, &metadata)?));
                }
            }
            Ok(children)
        })?;
        Ok(Self { location: location.to_owned(), tree, stamps, began })
    }
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// What a write changes, and a further hard link does not.
    fn version(&self) -> (u64, (i64, i64)) {
        (self.inode, self.modified)
    }

    /// A file's times advance in ticks, so a write in the tick of the last one would not show. A
    /// tick is at most 10 ms, or 2 s on a file system that keeps no fractions.
    fn settled_by(self, time: Duration) -> Option<Self> {
        let (seconds, nanoseconds) = self.changed;
        let tick = Duration::from_millis(if nanoseconds == 0 { 2010 } else { 20 });
        (Duration::new(seconds.try_into().ok()?, nanoseconds as u32) + tick < time).then_some(self)
    }
}

fn check_stamps(location: &Path, tree: &Tree, stamps: &[Stamp]) -> Result<()> {
    stamps.par_iter().enumerate().with_min_len(256).try_for_each(|(position, before)| {
        let Kind::File { size, .. } = tree.entry(position as u32).kind else { return Ok(()) };
        let path = tree.locate(location, position as u32)?;
        let now = path.symlink_metadata().map(|now| (now.len(), Stamp::of(&now).version()));
        if now.ok() == Some((size, before.version())) {
            Ok(())
        } else {
            Err(modified_while_reading_error(&path))
        }
    })
}

fn kind(path: &Path, metadata: &Metadata) -> Result<Kind> {
    match metadata.file_type().into() {
        FileType::Directory => Ok(Kind::DIRECTORY),
        FileType::Regular => Ok(Kind::File {
            size: metadata.len(),
            executable: metadata.mode() & 0o100 != 0,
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
    result.path_context("read", path).map_err(|error| error.with_category(ErrorCategory::Input))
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
