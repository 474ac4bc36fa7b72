//! Copies the user's files into the command's folder. They never enter the store.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use store_core::{Blame, Context, Error, Result, files};

use super::Place;
use crate::ignored;

/// The files that were copied: where each is from, and how it was before the command ran.
pub(super) struct Copies(HashMap<PathBuf, (PathBuf, Stamp)>);

/// A write changes it, since a copy starts with the older time of its original.
type Stamp = (u64, u32, u64, [i64; 4]);

/// Finds a missing input before any package is fetched.
pub(super) fn check(inputs: &[Place]) -> Result<()> {
    inputs.iter().try_for_each(|Place { host, .. }| match unreadable(host.metadata(), host)? {
        metadata if metadata.is_file() || metadata.is_dir() => Ok(()),
        _ => Err(Error::input(format!("{} is neither a file nor a folder", host.display()))),
    })
}

impl Copies {
    /// `work` may be inside an input, as part of the store at `store`.
    pub(super) fn make(inputs: &[Place], work: &Path, store: &Path) -> Result<Self> {
        let mut copies = Self(HashMap::new());
        files::create_folder(work)?;
        for Place { host, inside } in inputs {
            // A link that is named is followed. One that is found in a folder stays a link.
            let top = unreadable(host.canonicalize(), host)?;
            let mut left_out: HashSet<_> = ignored::paths(&top).into_iter().collect();
            left_out.extend(store.canonicalize());
            make_way(work, inside)?;
            let mut pending = vec![(top, work.iter().chain(inside).collect::<PathBuf>())];
            while let Some((from, to)) = pending.pop() {
                let metadata = unreadable(from.symlink_metadata(), &from)?;
                if !metadata.is_dir() {
                    files::remove(&to)?;
                    copy_leaf(&from, &metadata, &to)?;
                    copies.0.extend(to.symlink_metadata().map(|copy| (to, (from, stamp(&copy)))));
                    continue;
                }
                files::create_folder(&to)?;
                for entry in unreadable(fs::read_dir(&from), &from)? {
                    let entry = unreadable(entry, &from)?;
                    if is_source(&entry) && !left_out.contains(&entry.path()) {
                        pending.push((entry.path(), to.join(entry.file_name())));
                    }
                }
            }
        }
        Ok(copies)
    }

    /// Whether `path` is a copy of `original` that the command has left alone.
    pub(super) fn is_untouched(&self, path: &Path, metadata: &Metadata, original: &Path) -> bool {
        self.0.get(path).is_some_and(|(from, old)| from == original && *old == stamp(metadata))
    }
}

/// Copies a file, with its time and without setuid, or a link. Nothing may be at `to`.
pub(super) fn copy_leaf(from: &Path, metadata: &Metadata, to: &Path) -> Result<()> {
    if metadata.is_symlink() {
        return symlink(unreadable(fs::read_link(from), from)?, to).at("create", to);
    }
    let mut original = unreadable(File::open(from), from)?;
    let mut options = File::options();
    options.write(true).create_new(true).mode(metadata.mode() & 0o777 | 0o600);
    let mut copy = options.open(to).at("create", to)?;
    std::io::copy(&mut original, &mut copy).at("copy", from)?;
    metadata.modified().and_then(|time| copy.set_modified(time)).at("set the time of", to)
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

/// As `lib.cleanSource` has it. Sockets and pipes cannot be copied.
fn is_source(entry: &fs::DirEntry) -> bool {
    let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { return true };
    let is_result = name == "result" || name.as_encoded_bytes().starts_with(b"result-");
    let is_plain = kind.is_file() || kind.is_dir() || kind.is_symlink() && !is_result;
    is_plain && name != ".git" && name != store_builder::LOCK_FILE
}

fn stamp(m: &Metadata) -> Stamp {
    (m.ino(), m.mode(), m.len(), [m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec()])
}

fn unreadable<T>(result: std::io::Result<T>, path: &Path) -> Result<T> {
    result.at("read", path).map_err(|error| error.blaming(Blame::Input))
}
