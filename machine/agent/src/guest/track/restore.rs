//! Puts files back as they were at an earlier moment.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FileType, Timespec, Timestamps, XattrFlags};

use super::tree::{Body, Children, Node, attributes, side_by_side};

/// Folders that systemd, or one of its generators, reads.
const READ_BY_SYSTEMD: [&str; 3] = ["systemd", "init.d", "fstab"];

/// Says whether systemd has to read its units again. After an error, the files are in no known state.
pub(super) fn all(now: &Arc<Node>, then: &Arc<Node>) -> io::Result<bool> {
    let mut has_changed_units = false;
    restore(Path::new("/"), Some(now), Some(then), &mut has_changed_units)?;
    Ok(has_changed_units)
}

fn restore(
    path: &Path,
    now: Option<&Arc<Node>>,
    then: Option<&Arc<Node>>,
    has_changed_units: &mut bool,
) -> io::Result<()> {
    let kept = now.zip(then).filter(|(now, then)| {
        let links = |it: &Node| if it.is_own { it.stamp.links } else { 1 };
        let is_same = || links(now) == links(then) && now.holds_the_same(then, path);
        now.kind() == then.kind() && (now.kind() == libc::S_IFDIR || is_same())
    });
    if kept.is_none() {
        *has_changed_units |= path.iter().any(|name| READ_BY_SYSTEMD.iter().any(|it| name == *it));
        match now.map(|it| it.kind()) {
            Some(libc::S_IFDIR) => fs::remove_dir_all(path)?,
            Some(_) => fs::remove_file(path)?,
            None => {}
        }
        then.map(|then| create(path, then)).transpose()?;
    }
    let (Some(then), now) = (then, kept.map(|it| it.0)) else { return Ok(()) };
    if let Some(wanted) = then.children(path) {
        let none = Children::new();
        for (name, now, then) in
            side_by_side(now.and_then(|it| it.children(path)).unwrap_or(&none), wanted)
        {
            if !now.zip(then).is_some_and(|(now, then)| Arc::ptr_eq(now, then)) {
                restore(&path.join(name), now, then, has_changed_units)?;
            }
        }
    }
    let outside =
        |it: &Node| (it.stamp.mode, it.stamp.owner, it.stamp.modified, it.attributes.clone());
    match now.is_some_and(|now| outside(now) == outside(then) && now.kind() != libc::S_IFDIR) {
        true => Ok(()),
        false => describe(path, then),
    }
}

fn create(path: &Path, node: &Node) -> io::Result<()> {
    match &node.body {
        Body::Folder(_) => fs::create_dir(path),
        Body::Link(target) => symlink(target, path),
        Body::Special => {
            let kind = FileType::from_raw_mode(node.stamp.mode);
            Ok(rustix::fs::mknodat(CWD, path, kind, 0.into(), node.stamp.device)?)
        }
        // Its other names would no longer be the same file.
        _ if node.is_own && node.stamp.links > 1 => Err(ErrorKind::Unsupported.into()),
        _ => fs::write(path, node.bytes(path).ok_or(ErrorKind::Unsupported)?),
    }
}

/// A new owner clears the setuid bit and the capability, so that comes first.
fn describe(path: &Path, node: &Node) -> io::Result<()> {
    let Node { stamp, .. } = node;
    lchown(path, Some(stamp.owner.0), Some(stamp.owner.1))?;
    for name in attributes(path).keys().filter(|name| !node.attributes.contains_key(*name)) {
        rustix::fs::lremovexattr(path, name)?;
    }
    for (name, value) in &node.attributes {
        rustix::fs::lsetxattr(path, name, value, XattrFlags::empty())?;
    }
    if node.kind() != libc::S_IFLNK {
        fs::set_permissions(path, Permissions::from_mode(stamp.mode))?;
    }
    let time = Timespec { tv_sec: stamp.modified.0, tv_nsec: stamp.modified.1 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
