//! Lists a directory tree on disk with the metadata of its files, without reading their contents.
//!
//! The metadata has two uses. It detects a file that is modified while it is being hashed. A hash
//! of the names and the metadata is also the *fingerprint*, the key under which the hash of the
//! files' contents is cached.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rayon::prelude::*;

use super::{FileCallback, HashedFiles, modified_while_reading_error};
use crate::files::ShortPath;
use crate::{Context, Digest, EntryKind, Error, ErrorCategory, Result, Tree, files};

/// A tree that is below both of these limits gets no fingerprint, because hashing it is as fast as
/// looking it up in the cache.
const MIN_ENTRIES_FOR_FINGERPRINT: usize = 32;
const MIN_BYTES_FOR_FINGERPRINT: u64 = 256 << 10;

/// The names, kinds and metadata of everything at and under one path.
pub struct FileListing {
    location: PathBuf,
    /// The digests of the files in this tree are placeholders.
    tree: Tree,
    /// The version of each entry, in the same order as the entries of `tree`.
    versions: Vec<FileVersion>,
    /// When the listing was started, as the time since the epoch.
    start_time: Duration,
}

/// Decides whether to include an entry, given its path relative to the listed directory.
pub type EntryFilter<'a> = &'a mut dyn FnMut(&Path, FileType) -> Result<bool>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    Regular,
    Directory,
    Symlink,
    /// A socket, pipe or device, which no store object can contain.
    Other,
}

/// The metadata that changes when a file is written or replaced.
#[derive(Clone, Copy)]
struct FileVersion {
    device: u64,
    inode: u64,
    mtime: Timestamp,
    /// Unlike the mtime, the ctime cannot be set back by a program.
    ctime: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Timestamp {
    seconds: i64,
    nanoseconds: i64,
}

impl FileListing {
    /// Lists `location`. If `location` is a symlink, it is not followed. The filter is not called
    /// for `location` itself.
    pub fn new(location: &Path, mut filter: Option<EntryFilter<'_>>) -> Result<Self> {
        Self::walk(location, |relative, _, metadata| match &mut filter {
            Some(include) if relative != Path::new("") => {
                include(relative, metadata.file_type().into())
            }
            _ => Ok(true),
        })
    }

    /// Like [`Self::new`], but also makes every entry readable and writable for its owner. A mode
    /// belongs to an inode, so the files must have no hard links outside `location`.
    pub fn new_making_writable(location: &Path) -> Result<Self> {
        Self::walk(location, |_, path, metadata| {
            let needed = if metadata.is_dir() { 0o700 } else { 0o600 };
            if !metadata.is_symlink() && metadata.mode() & needed != needed {
                let executable_bit = metadata.mode() & 0o100;
                files::set_mode(path, executable_bit | needed)?;
            }
            Ok(true)
        })
    }

    /// Hashes every file. Fails if a file has been modified since it was listed.
    pub fn read(self) -> Result<HashedFiles> {
        self.read_observed(&mut |_| ())
    }

    /// Like [`Self::read`], but also passes the NAR to `on_nar_bytes`.
    pub(crate) fn read_observed(self, on_nar_bytes: &mut dyn FnMut(&[u8])) -> Result<HashedFiles> {
        self.read_with(on_nar_bytes, None)
    }

    /// Like [`Self::read_observed`], but also passes each small file to `on_file`.
    pub(crate) fn read_with(
        self,
        on_nar_bytes: &mut dyn FnMut(&[u8]),
        on_file: Option<FileCallback<'_>>,
    ) -> Result<HashedFiles> {
        let source = HashedFiles::hash_with(&self.location, self.tree, on_nar_bytes, on_file)?;
        check_versions(&source.location, &source.tree, &self.versions)?;
        Ok(source)
    }

    /// Computes only [`Tree::digest`]. Unlike a NAR hash, that digest is built from a separate hash
    /// of each file, so the files can be read on all cores.
    pub(crate) fn digest(&self) -> Result<Digest> {
        let hashed_files =
            (0..self.tree.count()).into_par_iter().with_min_len(16).map(|position| {
                let EntryKind::File { size, executable, .. } = self.tree.entry(position).kind
                else {
                    return Ok(None);
                };
                let digest = files::digest(&self.tree.locate(&self.location, position)?)
                    .map_err(|error| error.with_category(ErrorCategory::Input))?;
                Ok(Some((position, EntryKind::File { size, executable, digest })))
            });
        let hashed_files: Vec<_> = hashed_files.collect::<Result<_>>()?;
        let mut tree = self.tree.clone();
        for (position, kind) in hashed_files.into_iter().flatten() {
            tree.set_file(position, kind);
        }
        self.check_unchanged()?;
        Ok(tree.digest())
    }

    /// Fails if a file has been modified since it was listed.
    pub fn check_unchanged(&self) -> Result<()> {
        check_versions(&self.location, &self.tree, &self.versions)
    }

    /// Returns the listed entries. The digests of the files are placeholders.
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Returns whether an entry has the mtime that [`files::set_store_time`] sets.
    pub(crate) fn has_store_time(&self, position: u32) -> bool {
        self.versions[position as usize].mtime == Timestamp { seconds: 1, nanoseconds: 0 }
    }

    /// Copies the listed entries to `target`, without using hard links.
    pub(crate) fn copy_to(&self, target: &Path) -> Result<()> {
        self.tree.create(target, |position, copy, _, _| {
            let original = self.tree.locate(&self.location, position)?;
            fs::copy(&*original, copy).path_context("create", copy)?;
            Ok(())
        })
    }

    /// Hashes the names and the metadata. Two listings with the same fingerprint have the same
    /// contents.
    ///
    /// Returns `None` if the tree is small, or if a file was changed too recently for its
    /// timestamps to be relied on.
    pub(crate) fn fingerprint(&self) -> Option<Digest> {
        if self.versions.len() < MIN_ENTRIES_FOR_FINGERPRINT
            && self.tree.file_bytes() < MIN_BYTES_FOR_FINGERPRINT
        {
            return None;
        }
        let mut bytes = self.tree.encode();
        for (entry, version) in self.tree.entries().iter().zip(&self.versions) {
            if !matches!(entry.kind, EntryKind::File { .. }) {
                continue;
            }
            if !version.is_reliable_at(self.start_time) {
                return None;
            }
            bytes.extend(version.device.to_le_bytes());
            bytes.extend(version.inode.to_le_bytes());
            for time in [version.mtime, version.ctime] {
                bytes.extend(time.seconds.to_le_bytes());
                bytes.extend(time.nanoseconds.to_le_bytes());
            }
        }
        Some(blake3::hash(&bytes).into())
    }

    /// Lists `location`. `visit` is called for each entry with its relative path, a path through
    /// which it can be opened, and its metadata. It returns whether to include the entry.
    fn walk(
        location: &Path,
        mut visit: impl FnMut(&Path, &Path, &Metadata) -> Result<bool>,
    ) -> Result<Self> {
        let start_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let top = input_context(fs::symlink_metadata(location), location)?;
        visit(Path::new(""), location, &top)?;
        let mut versions = vec![FileVersion::of(&top)];
        let tree = Tree::build(entry_kind(location, &top)?, |relative| {
            let directory = ShortPath::new(location.join(relative))?;
            let entries: Vec<fs::DirEntry> =
                input_context(fs::read_dir(&*directory).and_then(Iterator::collect), &directory)?;
            let mut entries: Vec<_> = entries
                .into_par_iter()
                .with_min_len(64)
                .map(|entry| (entry.file_name(), entry.metadata()))
                .collect();
            // `versions` must be in the same order as the tree, which sorts by name.
            entries.sort_unstable_by(|(left, _), (right, _)| left.cmp(right));
            let mut children = Vec::with_capacity(entries.len());
            for (name, metadata) in entries {
                let path = directory.join(&name);
                let metadata = match metadata {
                    // The temporary files of editors and compilers can vanish at any moment.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    metadata => input_context(metadata, &path)?,
                };
                if visit(&relative.join(&name), &path, &metadata)? {
                    versions.push(FileVersion::of(&metadata));
                    children.push((name.into_vec().into(), entry_kind(&path, &metadata)?));
                }
            }
            Ok(children)
        })?;
        Ok(Self { location: location.to_owned(), tree, versions, start_time })
    }
}

impl FileVersion {
    fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            mtime: Timestamp { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() },
            ctime: Timestamp { seconds: metadata.ctime(), nanoseconds: metadata.ctime_nsec() },
        }
    }

    /// Returns whether every write after `time` is certain to change the file's ctime.
    ///
    /// Timestamps are coarse, so a write just after the previous one may get the same ctime. Their
    /// resolution is at most 10 ms, or 2 s on a file system that stores no fractions of a second.
    fn is_reliable_at(&self, time: Duration) -> bool {
        let Timestamp { seconds, nanoseconds } = self.ctime;
        let Ok(seconds) = u64::try_from(seconds) else { return false };
        let margin = Duration::from_millis(if nanoseconds == 0 { 2010 } else { 20 });
        Duration::new(seconds, nanoseconds as u32) + margin < time
    }
}

/// Fails if a file's size, inode or mtime differs from when it was listed. The ctime is ignored,
/// because creating a hard link to the file changes it.
fn check_versions(location: &Path, tree: &Tree, versions: &[FileVersion]) -> Result<()> {
    versions.par_iter().enumerate().with_min_len(256).try_for_each(|(position, listed)| {
        let EntryKind::File { size, .. } = tree.entry(position as u32).kind else { return Ok(()) };
        let path = tree.locate(location, position as u32)?;
        let is_unchanged = path.symlink_metadata().is_ok_and(|metadata| {
            let current = FileVersion::of(&metadata);
            metadata.len() == size && current.inode == listed.inode && current.mtime == listed.mtime
        });
        if is_unchanged { Ok(()) } else { Err(modified_while_reading_error(&path)) }
    })
}

fn entry_kind(path: &Path, metadata: &Metadata) -> Result<EntryKind> {
    match metadata.file_type().into() {
        FileType::Directory => Ok(EntryKind::DIRECTORY),
        FileType::Regular => Ok(EntryKind::File {
            size: metadata.len(),
            executable: metadata.mode() & 0o100 != 0,
            digest: Digest::default(),
        }),
        FileType::Symlink => {
            let target = input_context(fs::read_link(path), path)?;
            Ok(EntryKind::Symlink(target.into_os_string().into_vec().into()))
        }
        FileType::Other => Err(Error::input(format!(
            "{} is a socket, pipe or device; the store holds only files, directories and links",
            path.display()
        ))),
    }
}

/// Reports a failure to read `path` as a problem with the user's input, and not with the host.
fn input_context<T>(result: io::Result<T>, path: &Path) -> Result<T> {
    result.path_context("read", path).map_err(|error| error.with_category(ErrorCategory::Input))
}

impl From<fs::FileType> for FileType {
    fn from(file_type: fs::FileType) -> Self {
        if file_type.is_file() {
            Self::Regular
        } else if file_type.is_dir() {
            Self::Directory
        } else if file_type.is_symlink() {
            Self::Symlink
        } else {
            Self::Other
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_is_unreliable_until_its_resolution_has_passed() {
        let is_reliable = |nanoseconds, now_in_ms| {
            let ctime = Timestamp { seconds: 10, nanoseconds };
            let version = FileVersion { device: 0, inode: 0, mtime: ctime, ctime };
            version.is_reliable_at(Duration::from_millis(now_in_ms))
        };
        assert!(!is_reliable(1, 10_015) && is_reliable(1, 10_025));
        assert!(!is_reliable(0, 12_000) && is_reliable(0, 12_020));
    }
}
