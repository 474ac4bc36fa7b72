//! Copies the user's files into the command's folder. They never enter the store.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use store_core::{Context, Error, ErrorCategory, FileType, Kind, Listing, Result, files};

use super::call::Place;
use crate::ignored;

/// The second day of 1980, since zip has no earlier year.
const PLAIN_TIME: Timespec = Timespec { tv_sec: 315_619_200, tv_nsec: 0 };
/// Binary files are an hour older, so that `make` rebuilds an object file that is among the inputs.
const BINARY_TIME: Timespec = Timespec { tv_sec: PLAIN_TIME.tv_sec - 3600, tv_nsec: 0 };

/// An input, and all in it that the command is to see.
pub(super) struct Input<'a> {
    pub place: &'a Place,
    /// A link that is named is followed. One that is found in a folder stays a link.
    top: PathBuf,
    pub listing: Listing,
}

pub(super) struct Copies {
    /// Where each is from, and how it was before the command ran.
    files: HashMap<PathBuf, (PathBuf, Stamp)>,
    /// The host's files that were copied, and the links and folders that led to them. Each path is
    /// as [`with_real_parent`] gives it.
    originals: HashSet<PathBuf>,
    pub are_plain: bool,
}

/// A write changes it, since a copy starts with the older time of its original.
type Stamp = (u64, u32, u64, [i64; 4]);

/// Finds a missing input before any package is fetched.
pub(super) fn check(inputs: &[Place]) -> Result<()> {
    inputs.iter().try_for_each(|Place { host, .. }| match unreadable(host.metadata(), host)? {
        metadata if metadata.is_file() || metadata.is_dir() => Ok(()),
        _ => Err(Error::input(format!("{} is neither a file nor a folder", host.display()))),
    })
}

/// Within a folder, `hidden` are left out too.
pub(super) fn list<'a>(inputs: &'a [Place], hidden: &[&Path]) -> Result<Vec<Input<'a>>> {
    let list = |place: &'a Place| {
        let top = unreadable(place.host.canonicalize(), &place.host)?;
        let hidden = hidden.iter().flat_map(|path| path.canonicalize());
        let mut git = ignored::Filter::default();
        let left_out: HashSet<_> =
            hidden.flat_map(|it| it.strip_prefix(&top).map(Path::to_owned)).collect();
        let mut keep = |path: &Path, kind| {
            Ok(is_source(path, kind)
                && !left_out.contains(path)
                && !git.ignores(&top.join(path))?)
        };
        Ok(Input { place, listing: Listing::new(&top, Some(&mut keep))?, top })
    };
    inputs.iter().map(list).collect()
}

impl Copies {
    /// `plain` copies have nothing of their originals but what a store object would.
    pub(super) fn make(inputs: &[Input<'_>], work: &Path, plain: bool) -> Result<Self> {
        let mut copies =
            Self { files: HashMap::new(), originals: HashSet::new(), are_plain: plain };
        files::create_folder(work)?;
        let mut folders = vec![work.to_owned()];
        for Input { place, top, listing } in inputs {
            make_way(work, &place.inside)?;
            copies.originals.extend(place.host.ancestors().map(with_real_parent));
            let (tree, target) =
                (listing.tree(), work.iter().chain(&place.inside).collect::<PathBuf>());
            folders.extend(target.parent().map(Path::to_owned));
            for (position, entry) in (0..).zip(tree.entries()) {
                let (from, to) =
                    (tree.path_under(top, position), tree.path_under(&target, position));
                if entry.kind.is_directory() {
                    files::create_folder(&to)?;
                    folders.push(to);
                    continue;
                }
                files::remove(&to)?;
                copy_leaf(&from, &unreadable(from.symlink_metadata(), &from)?, &to)?;
                plain.then(|| make_plain(&to, &entry.kind)).transpose()?;
                copies.originals.insert(from.clone());
                copies.files.extend(to.symlink_metadata().map(|copy| (to, (from, stamp(&copy)))));
            }
        }
        for folder in folders
            .iter()
            .filter(|_| plain)
            .flat_map(|it| it.ancestors().filter(|it| it.starts_with(work)))
            .collect::<HashSet<_>>()
        {
            if !folder.is_symlink() {
                make_plain(folder, &Kind::DIRECTORY)?;
            }
        }
        Ok(copies)
    }

    /// Whether `path` is a copy of `original` that the command has left alone.
    pub(super) fn is_untouched(&self, path: &Path, metadata: &Metadata, original: &Path) -> bool {
        self.files.get(path).is_some_and(|(from, old)| from == original && *old == stamp(metadata))
    }

    /// Whether the host's file or link at `path` was one of the inputs, under whichever name.
    pub(super) fn is_input(&self, path: &Path) -> bool {
        self.originals.contains(&with_real_parent(path))
    }
}

/// Resolves the links in the folders above `path`, but not a link at `path` itself.
fn with_real_parent(path: &Path) -> PathBuf {
    match (path.parent().and_then(|parent| parent.canonicalize().ok()), path.file_name()) {
        (Some(parent), Some(name)) => parent.join(name),
        _ => path.to_owned(),
    }
}

/// Copies a file, with its time and without setuid, or a link. Nothing may be at `to`.
pub(super) fn copy_leaf(from: &Path, metadata: &Metadata, to: &Path) -> Result<()> {
    if metadata.is_symlink() {
        return symlink(unreadable(fs::read_link(from), from)?, to).path_context("create", to);
    }
    let mut original = unreadable(File::open(from), from)?;
    let mut options = File::options();
    options.write(true).create_new(true).mode(metadata.mode() & 0o777 | 0o600);
    let mut copy = options.open(to).path_context("create", to)?;
    std::io::copy(&mut original, &mut copy).path_context("copy", from)?;
    metadata.modified().and_then(|time| copy.set_modified(time)).path_context("set the time of", to)
}

/// Makes the folders above `inside`. An earlier input may have brought a link there, which would
/// lead the copy back to the host's files.
fn make_way(work: &Path, inside: &Path) -> Result<()> {
    let mut path = work.to_owned();
    for part in inside {
        files::create_folder(&path)?;
        path.push(part);
        if path.is_symlink() {
            files::remove(&path)?;
        }
    }
    Ok(())
}

fn make_plain(path: &Path, kind: &Kind) -> Result<()> {
    match kind {
        Kind::File { executable: false, .. } => files::set_mode(path, 0o644)?,
        Kind::Symlink(_) => {}
        _ => files::set_mode(path, 0o755)?,
    }
    let is_binary = matches!(kind, Kind::File { .. }) && is_binary(path)?;
    let time = if is_binary { BINARY_TIME } else { PLAIN_TIME };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
        .path_context("set the time of", path)
}

/// Whether the file has a zero byte near its start, which is how Git tells binary files from text.
fn is_binary(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(8000).read_to_end(&mut start))
        .path_context("read", path)?;
    Ok(start.contains(&0))
}

/// As `lib.cleanSource` has it. Sockets and pipes cannot be copied.
fn is_source(path: &Path, kind: FileType) -> bool {
    let name = path.file_name().unwrap_or_default();
    let is_result = name == "result" || name.as_encoded_bytes().starts_with(b"result-");
    let is_plain = kind != FileType::Other && !(kind == FileType::Symlink && is_result);
    is_plain && name != ".git" && name != store_packages::LOCK_FILE
}

fn stamp(m: &Metadata) -> Stamp {
    (m.ino(), m.mode(), m.len(), [m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec()])
}

fn unreadable<T>(result: std::io::Result<T>, path: &Path) -> Result<T> {
    result.path_context("read", path).map_err(|error| error.with_category(ErrorCategory::Input))
}
