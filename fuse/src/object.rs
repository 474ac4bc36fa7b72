//! A store object or root file system whose listing is in memory, and which can answer `stat` for
//! each entry. An entry is identified by its *position*, which is its index in the [`Tree`].
//!
//! A *root file system* is the Debian installation that a guest VM sees as `/`. Unlike an ordinary
//! object, it has owners, modes, hard links and capabilities.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::FileType;
use store_core::{EntryKind, FileAttributes, Rootfs, Tree};

use crate::node::{NodeAttributes, NodeId};

pub(crate) struct LoadedObject {
    pub(crate) tree: Tree,
    /// The owners and modes of a root file system, by position. This is empty for a store object.
    rootfs_attributes: Vec<FileAttributes>,
    /// The link count of each entry, by position.
    link_counts: Vec<u32>,
    /// Maps the position of each hard link to the position of its file's first name.
    hard_link_targets: HashMap<u32, u32>,
    /// Whether any file has the extended attribute `security.capability`.
    pub(crate) has_capabilities: bool,
}

impl LoadedObject {
    pub(crate) fn from_tree(tree: Tree) -> Self {
        Self::from_rootfs(Rootfs { tree, attributes: Vec::new() })
    }

    pub(crate) fn from_rootfs(Rootfs { tree, attributes }: Rootfs) -> Self {
        let mut link_counts = vec![1; tree.entries().len()];
        for (position, entry) in tree.entries().iter().enumerate() {
            if entry.kind.is_directory() {
                // A directory's `.` links to the directory itself, and its `..` to its parent.
                link_counts[position] += 1;
                if position != Tree::TOP as usize {
                    link_counts[entry.parent as usize] += 1;
                }
            }
        }
        let mut hard_link_targets = HashMap::new();
        for position in 0..attributes.len() as u32 {
            if let Some(target) = hard_link_target(&tree, &attributes, position) {
                hard_link_targets.insert(position, target);
                link_counts[target as usize] += 1;
            }
        }
        let has_capabilities = attributes.iter().any(|entry| entry.capability.is_some());
        Self {
            tree,
            rootfs_attributes: attributes,
            link_counts,
            hard_link_targets,
            has_capabilities,
        }
    }

    /// Returns the attributes of an entry. `base_id` is the node ID of the object's top entry. All
    /// hard links to a file give the same attributes, including the same ID.
    pub(crate) fn attributes(&self, base_id: NodeId, position: u32) -> NodeAttributes {
        let position = self.hard_link_targets.get(&position).copied().unwrap_or(position);
        let (kind, mode, size) = match &self.tree.entry(position).kind {
            EntryKind::Directory(_) => (FileType::Directory, 0o555, 0),
            EntryKind::File { size, executable: true, .. } => (FileType::RegularFile, 0o555, *size),
            EntryKind::File { size, .. } => (FileType::RegularFile, 0o444, *size),
            // The size must be exact, because the kernel truncates a cached target to it.
            EntryKind::Symlink(target) => (FileType::Symlink, 0o777, target.len() as u64),
        };
        let id = base_id + u64::from(position);
        let link_count = self.link_counts[position as usize];
        let mut attributes = NodeAttributes { id, kind, mode, uid: 0, gid: 0, size, link_count };
        if let Some(recorded) = self.rootfs_attributes.get(position as usize) {
            attributes.mode = recorded.mode & 0o7777;
            attributes.uid = recorded.uid;
            attributes.gid = recorded.gid;
        }
        attributes
    }

    /// Returns the value of an entry's `security.capability` attribute.
    pub(crate) fn capability(&self, position: u32) -> Option<&[u8]> {
        Some(self.rootfs_attributes.get(position as usize)?.capability.as_ref()?)
    }
}

/// Returns the position of the file that the entry at `position` is a hard link to.
///
/// A hard link is ignored unless its target has the same contents, and is neither a directory nor a
/// hard link itself. The entry is then served as a separate file.
fn hard_link_target(tree: &Tree, attributes: &[FileAttributes], position: u32) -> Option<u32> {
    let path = attributes[position as usize].hard_link.as_ref()?;
    let target = tree.find(Path::new(OsStr::from_bytes(path)))?;
    let target_kind = &tree.entry(target).kind;
    let is_valid = !target_kind.is_directory()
        && *target_kind == tree.entry(position).kind
        && attributes[target as usize].hard_link.is_none();
    is_valid.then_some(target)
}
