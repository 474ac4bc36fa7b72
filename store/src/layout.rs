//! The layout of the store directory: the names of its subdirectories, its format version and its
//! permissions. docs/reference/formats.md describes what each subdirectory contains.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{Context, Error, Result, StorePath, files};

const FORMAT_VERSION: u32 = 1;
/// The file that contains [`FORMAT_VERSION`].
pub(crate) const FORMAT_FILE: &str = "format";

/// The objects, laid out as in `/nix/store`.
pub(crate) const OBJECTS: &str = "store";
/// Each distinct file content, named by its hash.
pub(crate) const BLOBS: &str = "blobs";
/// The metadata of each object.
pub(crate) const RECORDS: &str = "records";
/// The cached results: for each derivation or other piece of work, the objects that it produced.
pub(crate) const REALISATIONS: &str = "realisations";
/// The past failures of each test, which stop a flaky test's pass from being cached. This directory
/// is created when a test first fails.
pub(crate) const FAILURES: &str = "failures";
/// Data that can be recomputed. It may be deleted while no command is running.
pub(crate) const CACHE: &str = "cache";
/// One file for each [`CacheEntry`](crate::CacheEntry).
pub(crate) const CACHE_ENTRIES: &str = "cache/notes";
/// Root file systems whose layers have been merged into one directory, for sandboxes.
pub(crate) const ROOTFS_COPIES: &str = "cache/roots";
/// Like [`ROOTFS_COPIES`], with the files owned by a different user, for a sandbox that runs as
/// that user.
pub(crate) const OTHER_OWNER_ROOTFS_COPIES: &str = "cache/shifted-roots";
/// The uncompressed pages of VM snapshots, which running machines share.
pub(crate) const UNPACKED_SNAPSHOTS: &str = "cache/snapshots";
/// The number of bytes that have ever been added to the store, from which its size is estimated.
pub(crate) const ADDED_BYTES_FILE: &str = "cache/added-bytes";
/// What the last check for eviction has found.
pub(crate) const MEASUREMENT_FILE: &str = "cache/measurement";
/// For each source that contains files which Git ignores, the list of those files.
pub(crate) const IGNORED: &str = "ignored";
/// An empty file for each object that must never be evicted. This directory is created on demand.
pub(crate) const PROTECTED: &str = "protected";
/// A symlink to each `result` link that is a GC root.
pub(crate) const LINKS: &str = "links";
pub(crate) const LOCKS: &str = "locks";
/// The log of each derivation's last build.
pub(crate) const LOGS: &str = "logs";
/// One directory for each running command.
pub(crate) const PROCESSES: &str = "tmp";

/// The subdirectories that every store has.
pub(crate) const SUBDIRECTORIES: [&str; 9] =
    [OBJECTS, BLOBS, RECORDS, REALISATIONS, CACHE, LINKS, LOCKS, LOGS, PROCESSES];

/// An SQLite cache of the records, which earlier releases kept. The garbage collector deletes it.
pub(crate) const OBSOLETE_INDEX_FILES: [&str; 3] =
    ["index.sqlite", "index.sqlite-wal", "index.sqlite-shm"];

/// Parses a file name of the form `HASH-NAME`.
pub(crate) fn parse_basename(name: &OsStr) -> Option<StorePath> {
    StorePath::from_basename(name.as_bytes()).ok()
}

/// Locks the store directory itself. No process can open the store until the file is dropped.
pub(crate) fn lock_store_directory(directory: &Path) -> Result<File> {
    let lock = File::open(directory).path_context("open", directory)?;
    lock.lock().path_context("lock", directory)?;
    Ok(lock)
}

pub(crate) fn create_subdirectories(directory: &Path) -> Result<()> {
    for name in SUBDIRECTORIES {
        files::create_directory(&directory.join(name))?;
    }
    Ok(())
}

/// Checks that `directory` is a store whose format this release reads. An empty directory is
/// turned into a new store.
pub(crate) fn check_format(directory: &Path) -> Result<()> {
    let Some(text) = files::read_optional(&directory.join(FORMAT_FILE))? else {
        return initialise(directory);
    };
    let text = String::from_utf8_lossy(&text);
    let version = text.trim();
    if version == FORMAT_VERSION.to_string() {
        return Ok(());
    }
    if !version.starts_with(|first: char| first.is_ascii_digit()) {
        return Err(missing_version_error(directory));
    }
    let message = format!(
        "the store at {} has format '{version}', and this release reads format {FORMAT_VERSION}",
        directory.display()
    );
    Err(Error::host(message).hint("upgrade store, or set STORE_ROOT to another directory"))
}

/// Creates a store in a directory that has no format file.
fn initialise(directory: &Path) -> Result<()> {
    if [BLOBS, OBJECTS, RECORDS].iter().all(|name| directory.join(name).is_dir()) {
        return Err(missing_version_error(directory));
    }
    // Opening a store deletes files in `tmp/`, so a directory that is used for something else must
    // never become a store. A `.tmp` file is left if the write of the format file was interrupted.
    let is_harmless = |name: &OsStr| name == "lost+found" || name.as_bytes().starts_with(b".tmp");
    let mut entries = fs::read_dir(directory).path_context("read", directory)?.flatten();
    if entries.any(|entry| !is_harmless(&entry.file_name())) {
        return Err(Error::input(format!("{} is not a store, nor empty", directory.display()))
            .hint("set STORE_ROOT to a new or empty directory"));
    }
    let version = format!("{FORMAT_VERSION}\n");
    files::write_atomically(&directory.join(FORMAT_FILE), version.as_bytes())?;
    create_subdirectories(directory)?;
    files::sync(directory)
}

fn missing_version_error(directory: &Path) -> Error {
    let message = format!("the store at {} has lost its format's version", directory.display());
    Error::host(message).hint(format!(
        "unless a newer release has written to this store, run `echo {FORMAT_VERSION} > '{}'`",
        directory.join(FORMAT_FILE).display()
    ))
}

/// Keeps other users out of the store. Objects have Nix's modes, which let everybody read them,
/// although they include copies of private files and of virtual machines' RAM.
///
/// This runs whenever the store is opened, because a store that was unpacked from an archive, or
/// written by an older release, may be readable by others.
pub(crate) fn make_private(directory: &Path) -> Result<()> {
    if restrict_to_owner(directory)? {
        return Ok(());
    }
    // The directory belongs to another user but is writable, as a container's volume often is. Its
    // subdirectories may still belong to this user, so make those private instead.
    for name in SUBDIRECTORIES {
        if !restrict_to_owner(&directory.join(name))? {
            let message = format!("the store at {} belongs to another user", directory.display());
            return Err(Error::host(message).hint(
                "run as that user, change the store's owner with `chown -R`, or set STORE_ROOT",
            ));
        }
    }
    Ok(())
}

/// Removes the permissions of the group and of others from `directory`.
///
/// Returns false, and changes nothing, if the directory belongs to another user. Even the root user
/// must not restrict such a directory. Its owner is not mapped into a build sandbox's user
/// namespace, so root's privileges do not apply there, and the sandbox could no longer enter the
/// directory.
fn restrict_to_owner(directory: &Path) -> Result<bool> {
    let metadata = directory.metadata().path_context("read", directory)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        return Ok(false);
    }
    if metadata.mode() & 0o077 != 0 {
        files::set_mode(directory, metadata.mode() & 0o7700)?;
    }
    Ok(true)
}
