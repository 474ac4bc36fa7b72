//! Writes a root file system from the store into a plain host directory, for sandboxes and containers.
//!
//! A root file system is the set of installed packages that a build or a machine sees as `/`. The
//! store keeps it as a chain of layers. The files of a layer are read-only like all store objects,
//! and their true owners and modes are in a separate table. Giving a file its true mode would
//! change the store, so the files are copied and not hard-linked.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use store_core::{
    CacheEntry, Context, EntryKind, Error, FileAttributes, Result, Rootfs, RootfsLayer, Store,
    StorePath, files,
};
use store_sandbox::Mount;

/// Caches the result of [`lost_attributes`] by the NAR hash of the root file system.
struct LostAttributes;

impl CacheEntry for LostAttributes {
    const KIND: &str = "lost-attributes";
    type Key = str;
    type Value = Vec<(OsString, FileAttributes)>;
}

/// Returns a host directory with the files of the root file system at `path`. The directory is cached
/// and shared, so it must not be changed.
pub fn materialise(store: &Store, path: &StorePath) -> Result<PathBuf> {
    materialise_with_owner(store, path, None)
}

/// Like [`materialise`], but if `owner` is given, all files belong to the user and group with that ID.
///
/// Only the root user can change the owner of a file. Only one copy with a changed owner is cached
/// for each root file system, so every call has to pass the same `owner`.
pub fn materialise_with_owner(
    store: &Store,
    path: &StorePath,
    owner: Option<u32>,
) -> Result<PathBuf> {
    // Reading an object's metadata marks the object as in use. That protects both the object and
    // its cached directory from garbage collection.
    store.info(path)?;
    let directory = if owner.is_some() {
        store.shifted_rootfs_copy_path(path)
    } else {
        store.rootfs_copy_path(path)
    };
    if directory.exists() {
        return Ok(directory);
    }
    let _lock = store.lock(&format!("materialise-{}", path.to_basename()))?;
    if directory.exists() {
        return Ok(directory);
    }

    let parent = match RootfsLayer::parent(store, path)? {
        Some(parent) => {
            Some((materialise_with_owner(store, &parent, owner)?, Rootfs::load(store, &parent)?))
        }
        None => None,
    };
    let parent = parent.as_ref().map(|(directory, rootfs)| (directory.as_path(), rootfs));
    let scratch = store.scratch()?;
    let staging = scratch.join("root");
    let rootfs = Rootfs::load(store, path)?;
    write_rootfs(store, &rootfs, &staging, parent)?;
    if owner.is_some() {
        for position in 0..rootfs.tree.count() {
            let file = rootfs.tree.path_under(&staging, position);
            lchown(&file, owner, owner).path_context("change the owner of", &file)?;
        }
    }
    files::sync_file_system(&staging)?;
    files::create_directory(directory.parent().unwrap_or(&directory))?;
    fs::rename(&staging, &directory).path_context("create", &directory)?;
    Ok(directory)
}

/// Returns the entries of the root file system at `path` whose owner, mode or capability is missing from
/// the materialised copy. Each comes with its relative path and its true attributes.
pub fn lost_attributes(store: &Store, path: &StorePath) -> Result<Vec<(OsString, FileAttributes)>> {
    let nar_hash = store.info(path)?.nar_hash;
    if let Some(cached) = store.cache().get::<LostAttributes>(&nar_hash) {
        return Ok(cached);
    }
    let Rootfs { tree, attributes: all_attributes } = Rootfs::load(store, path)?;
    let mut lost = Vec::new();
    for (position, attributes) in (0..).zip(all_attributes) {
        let is_preserved = attributes.uid == 0
            && attributes.gid == 0
            && attributes.capability.is_none()
            && host_mode(&tree.entry(position).kind, &attributes) == u32::from(attributes.mode);
        if !is_preserved {
            lost.push((tree.path(position).into(), attributes));
        }
    }
    store.cache().put::<LostAttributes>(&nar_hash, &lost);
    Ok(lost)
}

/// Returns the mount that adds `line` to `/etc/passwd` of the root file system that is materialised at
/// `directory`. Returns `None` if there is no such file, as in some container images.
pub fn mount_passwd(directory: &Path, line: &str) -> Result<Option<Mount>> {
    let file = directory.canonicalize().path_context("read", directory)?.join("etc/passwd");
    let Ok(canonical) = file.canonicalize() else { return Ok(None) };
    // A package can make part of that path a symbolic link, which would lead to the host's files.
    if canonical != file {
        return Err(Error::failure("a package has replaced /etc/passwd with a symbolic link"));
    }
    let mut text = fs::read(&file).path_context("read", &file)?;
    text.extend(line.bytes().chain([b'\n']));
    Ok(Some(Mount::Text(text)))
}

/// Copies the files of `rootfs` into the new directory `target`.
///
/// `parent` is the directory and the description of a lower layer that is already materialised. Files
/// that are the same in that layer are hard-linked from it instead of copied.
pub fn write_rootfs(
    store: &Store,
    rootfs: &Rootfs,
    target: &Path,
    parent: Option<(&Path, &Rootfs)>,
) -> Result<()> {
    let tree = &rootfs.tree;
    tree.create(target, |position, path, digest, executable| {
        let kind = &tree.entry(position).kind;
        let attributes = &rootfs.attributes[position as usize];
        // Hard links within the root file system are made below, once their targets exist.
        if attributes.hard_link.is_some() {
            return Ok(());
        }
        if let Some((parent_directory, parent)) = parent {
            let relative_path = tree.path(position);
            if let Some(parent_position) = parent.tree.find(&relative_path)
                && parent.tree.entry(parent_position).kind == *kind
                && parent.attributes[parent_position as usize] == *attributes
                && fs::hard_link(parent_directory.join(relative_path), path).is_ok()
            {
                return Ok(());
            }
        }
        let written = match kind {
            // The store keeps the contents of each file in a blob, but has no blob for an empty
            // file.
            EntryKind::File { size: 0, .. } => fs::write(path, ""),
            _ => fs::copy(store.blob_path(digest, executable), path).map(drop),
        };
        written.path_context("create", path)
    })?;
    for position in 0..tree.count() {
        if let Some(original) = &rootfs.attributes[position as usize].hard_link {
            let path = tree.path_under(target, position);
            fs::hard_link(target.join(OsStr::from_bytes(original)), &path)
                .path_context("link", &path)?;
        }
    }
    for position in 0..tree.count() {
        let path = tree.path_under(target, position);
        let kind = &tree.entry(position).kind;
        if !matches!(kind, EntryKind::Symlink(_)) {
            files::set_mode(&path, host_mode(kind, &rootfs.attributes[position as usize]))?;
        }
        // Caches such as Python's `.pyc` files are valid only if their sources keep the store's timestamp.
        files::set_store_time(&path)?;
    }
    Ok(())
}

/// Returns the mode that an entry gets on the host: never setuid or setgid, and always readable and
/// writable by its owner.
pub fn host_mode(kind: &EntryKind, attributes: &FileAttributes) -> u32 {
    let owner_permissions = if kind.is_directory() { 0o700 } else { 0o600 };
    (u32::from(attributes.mode) & 0o1777) | owner_permissions
}
