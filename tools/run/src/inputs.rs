//! Copies the user's input files into the work directory of the command that `store run` runs in a
//! sandbox. The files never enter the store.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use store_core::{Context, EntryKind, FileListing, FileType, Result, files};
use store_eval_host::GitIgnoreFilter;

use crate::invocation::{MappedPath, read_context};

/// With `--cache`, the copies are *normalised*: they get fixed modes and a fixed modification time.
/// The time is 2 January 1980, because zip files allow no earlier year.
const NORMALISED_TIME: Timespec = Timespec { tv_sec: 315_619_200, tv_nsec: 0 };
/// Binary files are an hour older, so that `make` rebuilds an object file that is among the inputs.
const NORMALISED_BINARY_TIME: Timespec =
    Timespec { tv_sec: NORMALISED_TIME.tv_sec - 3600, tv_nsec: 0 };

/// An input, with the list of the entries in it that the command will see.
pub(crate) struct ListedInput<'a> {
    path: &'a MappedPath,
    /// The input's canonical path on the host. A symbolic link is followed if the user names it
    /// directly. A link inside an input directory is copied as a link.
    real_path: PathBuf,
    pub listing: FileListing,
}

/// Lists the contents of each input. Inside a directory, this leaves out the host paths in
/// `excluded`, and everything that the Nix function `lib.cleanSource` would leave out: `.git`,
/// `result` links, `store.lock` and the files that Git ignores.
pub(crate) fn list<'a>(
    inputs: &'a [MappedPath],
    excluded: &[&Path],
) -> Result<Vec<ListedInput<'a>>> {
    let mut listed = Vec::new();
    for input in inputs {
        let real_path = read_context(input.host.canonicalize(), &input.host)?;
        let excluded_inside: HashSet<_> = excluded
            .iter()
            .filter_map(|path| {
                Some(path.canonicalize().ok()?.strip_prefix(&real_path).ok()?.to_owned())
            })
            .collect();
        let mut git_filter = GitIgnoreFilter::default();
        let mut keep = |path: &Path, file_type| {
            Ok(is_source_file(path, file_type)
                && !excluded_inside.contains(path)
                && !git_filter.ignores(&real_path.join(path))?)
        };
        let listing = FileListing::new(&real_path, Some(&mut keep))?;
        listed.push(ListedInput { path: input, real_path, listing });
    }
    Ok(listed)
}

/// Fails if any file in `inputs` has changed since it was listed.
pub(crate) fn check_unchanged(inputs: &[ListedInput<'_>]) -> Result<()> {
    for input in inputs {
        input.listing.check_unchanged()?;
    }
    Ok(())
}

/// Applies the rules of `lib.cleanSource` that need no Git. Sockets and pipes cannot be copied at all.
fn is_source_file(path: &Path, file_type: FileType) -> bool {
    let name = path.file_name().unwrap_or_default();
    let is_result_link = file_type == FileType::Symlink
        && (name == "result" || name.as_encoded_bytes().starts_with(b"result-"));
    file_type != FileType::Other
        && !is_result_link
        && name != ".git"
        && name != store_packages::LOCK_FILE
}

/// A record of the copies in the work directory, which later tells what the command has changed.
pub(crate) struct InputCopies {
    /// The copied files and links, by their paths in the work directory.
    files: HashMap<PathBuf, CopiedFile>,
    /// The host's files that were copied, and the links and directories that led to them. Each path is
    /// in the form that [`with_real_parent`] returns.
    originals: HashSet<PathBuf>,
    /// Whether the copies have fixed modes and times, so that the command sees nothing about an input
    /// that is not in its cache key.
    pub are_normalised: bool,
}

struct CopiedFile {
    original: PathBuf,
    /// The state of the copy before the command ran.
    stamp: FileStamp,
}

/// The metadata by which a change to a copy is detected. Even an immediate write changes the modification
/// time, because a copy starts with an older time than the present.
#[derive(PartialEq)]
struct FileStamp {
    inode: u64,
    mode: u32,
    size: u64,
    /// The modification time, in seconds and nanoseconds.
    mtime: (i64, i64),
    /// The time of the last change to the inode, in seconds and nanoseconds.
    ctime: (i64, i64),
}

impl InputCopies {
    /// Creates `work_directory` and copies the inputs into it. If `normalise` is set, a copy keeps only
    /// what a store object would: its contents, and whether it is executable.
    pub(crate) fn create(
        inputs: &[ListedInput<'_>],
        work_directory: &Path,
        normalise: bool,
    ) -> Result<Self> {
        let mut copies =
            Self { files: HashMap::new(), originals: HashSet::new(), are_normalised: normalise };
        files::create_directory(work_directory)?;
        let mut directories = vec![work_directory.to_owned()];
        for ListedInput { path, real_path, listing } in inputs {
            create_parents(work_directory, &path.relative)?;
            copies.originals.extend(path.host.ancestors().map(with_real_parent));
            let tree = listing.tree();
            let target: PathBuf = work_directory.iter().chain(&path.relative).collect();
            directories.extend(target.parent().map(Path::to_owned));
            for (index, entry) in (0..).zip(tree.entries()) {
                let copy = tree.path_under(&target, index);
                if entry.kind.is_directory() {
                    files::create_directory(&copy)?;
                    directories.push(copy);
                } else {
                    copies.add_file(tree.path_under(real_path, index), copy, &entry.kind)?;
                }
            }
        }

        // Directories come last, because adding an entry to a directory changes its time.
        if normalise {
            let ancestors = directories.iter().flat_map(|directory| directory.ancestors());
            let directories: HashSet<_> =
                ancestors.filter(|directory| directory.starts_with(work_directory)).collect();
            for directory in directories {
                if !directory.is_symlink() {
                    normalise_metadata(directory, &EntryKind::DIRECTORY)?;
                }
            }
        }
        Ok(copies)
    }

    /// Returns whether `path` is a copy of `original` that the command has not changed. `metadata` is
    /// the current metadata of `path`.
    pub(crate) fn is_unchanged(&self, path: &Path, metadata: &Metadata, original: &Path) -> bool {
        let Some(file) = self.files.get(path) else { return false };
        file.original == original && file.stamp == FileStamp::of(metadata)
    }

    /// Returns whether the host's file or link at `path` was one of the inputs, under any name.
    pub(crate) fn is_input(&self, path: &Path) -> bool {
        self.originals.contains(&with_real_parent(path))
    }

    fn add_file(&mut self, original: PathBuf, copy: PathBuf, kind: &EntryKind) -> Result<()> {
        // Inputs may overlap, so an earlier input may have created the copy already.
        files::remove(&copy)?;
        copy_file_or_link(
            &original,
            &read_context(original.symlink_metadata(), &original)?,
            &copy,
        )?;
        if self.are_normalised {
            normalise_metadata(&copy, kind)?;
        }
        self.originals.insert(original.clone());
        if let Ok(metadata) = copy.symlink_metadata() {
            self.files.insert(copy, CopiedFile { original, stamp: FileStamp::of(&metadata) });
        }
        Ok(())
    }
}

impl FileStamp {
    fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            mode: metadata.mode(),
            size: metadata.len(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Resolves the symbolic links in the directories above `path`, but not a link at `path` itself.
fn with_real_parent(path: &Path) -> PathBuf {
    if let Some(name) = path.file_name()
        && let Some(parent) = path.parent().and_then(|parent| parent.canonicalize().ok())
    {
        return parent.join(name);
    }
    path.to_owned()
}

/// Copies a symbolic link or a file to `to`, which must not exist. A file keeps its modification time,
/// and loses its setuid and setgid bits. `metadata` is the metadata of `from`.
pub(crate) fn copy_file_or_link(from: &Path, metadata: &Metadata, to: &Path) -> Result<()> {
    if metadata.is_symlink() {
        return symlink(read_context(fs::read_link(from), from)?, to).path_context("create", to);
    }
    let mut original = read_context(File::open(from), from)?;
    let mut options = File::options();
    options.write(true).create_new(true).mode(metadata.mode() & 0o777 | 0o600);
    let mut copy = options.open(to).path_context("create", to)?;
    io::copy(&mut original, &mut copy).path_context("copy", from)?;
    metadata.modified().and_then(|time| copy.set_modified(time)).path_context("set the time of", to)
}

/// Creates the directories above `relative` in the work directory. Removes any symbolic link on the way
/// that an earlier input has brought, because copying through that link could write to the host's files.
pub(crate) fn create_parents(work_directory: &Path, relative: &Path) -> Result<()> {
    let mut path = work_directory.to_owned();
    for component in relative {
        files::create_directory(&path)?;
        path.push(component);
        if path.is_symlink() {
            files::remove(&path)?;
        }
    }
    Ok(())
}

/// Gives a copy a fixed mode and a fixed time.
fn normalise_metadata(path: &Path, kind: &EntryKind) -> Result<()> {
    match kind {
        EntryKind::File { executable: false, .. } => files::set_mode(path, 0o644)?,
        EntryKind::Symlink(_) => {}
        _ => files::set_mode(path, 0o755)?,
    }
    let is_binary = matches!(kind, EntryKind::File { .. }) && is_binary(path)?;
    let time = if is_binary { NORMALISED_BINARY_TIME } else { NORMALISED_TIME };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
        .path_context("set the time of", path)
}

/// Returns whether the file has a zero byte near its start, which is how Git tells binary files from text.
fn is_binary(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(8000).read_to_end(&mut start))
        .path_context("read", path)?;
    Ok(start.contains(&0))
}
