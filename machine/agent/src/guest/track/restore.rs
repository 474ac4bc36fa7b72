//! Rolls a machine's files back to an earlier scan of its file tree.
//!
//! A *scan* is a tree that records the machine's files at one moment. The root file system is an
//! overlay. `FileNode::may_differ_from_lower_layer` is false for a file that exists only in the overlay's read-only
//! lower layer.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FileType, Timespec, Timestamps, XattrFlags};

use super::tree::{Contents, DirectoryEntries, FileNode, read_xattrs, side_by_side};

/// systemd or one of its generators reads the paths that have one of these components.
const READ_BY_SYSTEMD: [&str; 3] = ["systemd", "init.d", "fstab"];

/// Changes the files from the state `current` to the state `wanted`. Returns whether systemd has to
/// reload its units. After an error, the files are in an unknown state.
pub(super) fn restore_tree(current: &Arc<FileNode>, wanted: &Arc<FileNode>) -> io::Result<bool> {
    let mut has_changed_units = false;
    restore(Path::new("/"), Some(current), Some(wanted), &mut has_changed_units)?;
    Ok(has_changed_units)
}

/// Restores one path and everything under it. `None` means that nothing exists at the path.
fn restore(
    path: &Path,
    current: Option<&Arc<FileNode>>,
    wanted: Option<&Arc<FileNode>>,
    has_changed_units: &mut bool,
) -> io::Result<()> {
    let kept =
        current.filter(|current| wanted.is_some_and(|wanted| can_keep(path, current, wanted)));
    if kept.is_none() {
        *has_changed_units |=
            path.iter().any(|name| READ_BY_SYSTEMD.iter().any(|known| name == *known));
        match current.map(|node| node.kind()) {
            Some(libc::S_IFDIR) => fs::remove_dir_all(path)?,
            Some(_) => fs::remove_file(path)?,
            None => {}
        }
        if let Some(wanted) = wanted {
            create(path, wanted)?;
        }
    }
    let Some(wanted) = wanted else { return Ok(()) };
    if let Some(wanted_children) = wanted.children(path) {
        let empty = DirectoryEntries::new();
        let current_children = kept.and_then(|node| node.children(path)).unwrap_or(&empty);
        for (name, current, wanted) in side_by_side(current_children, wanted_children) {
            if !current.zip(wanted).is_some_and(|(current, wanted)| Arc::ptr_eq(current, wanted)) {
                restore(&path.join(name), current, wanted, has_changed_units)?;
            }
        }
    }
    // A directory's metadata is always restored, because restoring its entries changes its time.
    if kept.is_some_and(|kept| kept.kind() != libc::S_IFDIR && has_same_metadata(kept, wanted)) {
        return Ok(());
    }
    restore_metadata(path, wanted)
}

/// Returns whether the existing file or directory can stay, so that at most its metadata and
/// entries need restoring.
fn can_keep(path: &Path, current: &FileNode, wanted: &FileNode) -> bool {
    if current.kind() != wanted.kind() {
        return false;
    }
    let links =
        |node: &FileNode| if node.may_differ_from_lower_layer { node.metadata.links } else { 1 };
    current.kind() == libc::S_IFDIR
        || links(current) == links(wanted) && current.has_same_contents(wanted, path)
}

fn has_same_metadata(current: &FileNode, wanted: &FileNode) -> bool {
    current.metadata.mode == wanted.metadata.mode
        && current.metadata.owner == wanted.metadata.owner
        && current.metadata.modified == wanted.metadata.modified
        && current.attributes == wanted.attributes
}

/// Creates the file that `node` describes, without its metadata or entries.
fn create(path: &Path, node: &FileNode) -> io::Result<()> {
    match &node.contents {
        Contents::Directory(_) => fs::create_dir(path),
        Contents::Link(target) => symlink(target, path),
        Contents::Special => {
            let kind = FileType::from_raw_mode(node.metadata.mode);
            Ok(rustix::fs::mknodat(CWD, path, kind, 0.into(), node.metadata.device)?)
        }
        // A file with several hard links cannot be recreated, because its other names would no
        // longer share it.
        _ if node.may_differ_from_lower_layer && node.metadata.links > 1 => {
            Err(ErrorKind::Unsupported.into())
        }
        _ => fs::write(path, node.bytes(path).ok_or(ErrorKind::Unsupported)?),
    }
}

/// Sets a file's owner, extended attributes, mode and times. The kernel clears the setuid bit and
/// the file's capabilities when the owner changes, so the owner is set first.
fn restore_metadata(path: &Path, node: &FileNode) -> io::Result<()> {
    let FileNode { metadata, .. } = node;
    lchown(path, Some(metadata.owner.0), Some(metadata.owner.1))?;
    for name in read_xattrs(path).keys().filter(|name| !node.attributes.contains_key(*name)) {
        rustix::fs::lremovexattr(path, name)?;
    }
    for (name, value) in &node.attributes {
        rustix::fs::lsetxattr(path, name, value, XattrFlags::empty())?;
    }
    if node.kind() != libc::S_IFLNK {
        fs::set_permissions(path, Permissions::from_mode(metadata.mode))?;
    }
    let time = Timespec { tv_sec: metadata.modified.0, tv_nsec: metadata.modified.1 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
