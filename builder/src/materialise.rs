//! Lays a root out as plain files, for sandboxes. It shares no inode with the store, whose modes
//! are not Debian's.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use store_core::{Attributes, Context, Error, Kind, Layer, Result, Root, Store, StorePath, files};

/// The folder that holds the root at `path`. It is cached, and is not to be changed.
pub fn materialise(store: &Store, path: &StorePath) -> Result<PathBuf> {
    materialise_for(store, path, None)
}

/// The same, with all files given to `owner`, who is the same in every call. Only root can do that.
pub fn materialise_for(store: &Store, path: &StorePath, owner: Option<u32>) -> Result<PathBuf> {
    // Asking for it keeps the object, and so the folder, from the collector.
    store.info(path)?;
    let folder = if owner.is_some() { store.shifted_path(path) } else { store.derived_path(path) };
    if folder.exists() {
        return Ok(folder);
    }
    let _lock = store.lock(&format!("materialise-{}", path.to_basename()))?;
    if !folder.exists() {
        let below = match Layer::parent(store, path)? {
            Some(parent) => {
                Some((materialise_for(store, &parent, owner)?, Root::load(store, &parent)?))
            }
            None => None,
        };
        let scratch = store.scratch()?;
        let top = scratch.join("root");
        let below = below.as_ref().map(|(folder, root)| (folder.as_path(), root));
        let root = Root::load(store, path)?;
        lay_out(store, &root, &top, below)?;
        for position in (0..root.tree.count()).filter(|_| owner.is_some()) {
            let file = root.tree.path_under(&top, position);
            lchown(&file, owner, owner).path_context("change the owner of", &file)?;
        }
        files::sync_file_system(&top)?;
        files::create_folder(folder.parent().unwrap_or(&folder))?;
        fs::rename(&top, &folder).path_context("create", &folder)?;
    }
    Ok(folder)
}

/// The entries of a root whose owner, mode or capability its plain files do not have.
pub fn lost_attributes(store: &Store, path: &StorePath) -> Result<Vec<(OsString, Attributes)>> {
    let (notes, subject) = (store.notes("lost-attributes"), store.info(path)?.nar_hash);
    if let Some(known) = notes.read(&subject) {
        return Ok(known);
    }
    let Root { tree, attributes } = Root::load(store, path)?;
    let lost = (0..).zip(attributes).filter(|(position, it)| {
        let has_mode = real_mode(&tree.entry(*position).kind, it) == u32::from(it.mode);
        (it.uid, it.gid) != (0, 0) || !has_mode || it.capability.is_some()
    });
    let lost = Vec::from_iter(lost.map(|(position, it)| (tree.path(position).into(), it)));
    notes.write(&subject, &lost);
    Ok(lost)
}

/// The text of `/etc/passwd` in a root that is laid out at `folder`.
pub fn users(folder: &Path) -> Result<Vec<u8>> {
    let file = folder.canonicalize().path_context("read", folder)?.join("etc/passwd");
    // A package can put a link on the way, and that would lead to the host's files.
    if !file.canonicalize().is_ok_and(|real| real == file) {
        return Err(Error::failure("a package has removed /etc/passwd, or made a link of it"));
    }
    fs::read(&file).path_context("read", &file)
}

/// Copies `root` to `top`. Files that are the same in `below`, which is laid out already, are
/// linked to those instead.
pub(crate) fn lay_out(
    store: &Store,
    root: &Root,
    top: &Path,
    below: Option<(&Path, &Root)>,
) -> Result<()> {
    let Root { tree, attributes } = root;
    tree.create(top, |position, path, digest, executable| {
        let (kind, attributes) = (&tree.entry(position).kind, &attributes[position as usize]);
        if attributes.hard_link.is_some() {
            return Ok(());
        }
        if let Some((folder, below)) = below
            && let relative = tree.path(position)
            && let Some(twin) = below.tree.find(&relative)
            && (&below.tree.entry(twin).kind, &below.attributes[twin as usize])
                == (kind, attributes)
            && fs::hard_link(folder.join(relative), path).is_ok()
        {
            return Ok(());
        }
        match kind {
            Kind::File { size: 0, .. } => fs::write(path, ""),
            _ => fs::copy(store.blob_path(digest, executable), path).map(drop),
        }
        .path_context("create", path)
    })?;
    for position in 0..tree.count() {
        if let Some(first) = &attributes[position as usize].hard_link {
            let path = tree.path_under(top, position);
            fs::hard_link(top.join(OsStr::from_bytes(first)), &path).path_context("link", &path)?;
        }
    }
    for position in 0..tree.count() {
        let (path, kind) = (tree.path_under(top, position), &tree.entry(position).kind);
        if !matches!(kind, Kind::Symlink(_)) {
            files::set_mode(&path, real_mode(kind, &attributes[position as usize]))?;
        }
        // Python's caches, among others, hold the times of their sources.
        files::set_store_time(&path)?;
    }
    Ok(())
}

/// The mode on the host: never setuid, and never closed to the owner.
pub(crate) fn real_mode(kind: &Kind, attributes: &Attributes) -> u32 {
    u32::from(attributes.mode) & 0o1777 | if kind.is_directory() { 0o700 } else { 0o600 }
}
