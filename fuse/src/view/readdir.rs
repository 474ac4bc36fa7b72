//! Lists the directories of a view, which is a read-only file system that shows a chosen set of
//! store objects. No directory handle is needed, because an offset alone determines where a listing
//! continues.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::FileType;
use store_core::Tree;

use super::{FileSystemView, GUEST_STORE_ID, ROOTFS_ID, ViewNode, VisibleObjects, base_id_of};
use crate::node::{DirectoryEntry, FuseResult, NodeId, TOP_ID};

/// The offset of a directory's first child. The offsets 0 and 1 are those of `.` and `..`.
const FIRST_CHILD_OFFSET: u64 = 2;

impl FileSystemView {
    /// Returns whether a directory's listing can change, in which case the kernel must not cache
    /// it.
    pub(crate) fn is_listing_mutable(&self, directory: NodeId) -> bool {
        directory == self.store_directory_id()
    }

    /// Calls `add` with each entry of a directory from `offset` on, until `add` returns false.
    pub(crate) fn list(
        &self,
        directory: NodeId,
        offset: u64,
        mut add: impl FnMut(DirectoryEntry<'_>) -> bool,
    ) -> FuseResult<()> {
        let node = self.directory(directory)?;
        let mut fixed_entries = vec![(".", directory), ("..", self.parent_id(&node))];
        if let ViewNode::GuestTop = node {
            fixed_entries.extend([("root", ROOTFS_ID), ("store", GUEST_STORE_ID)]);
        }
        for (next_offset, (name, id)) in (1..).zip(fixed_entries) {
            let name = name.as_bytes();
            let kind = FileType::Directory;
            if next_offset > offset
                && !add(DirectoryEntry { name, id, kind, attributes: None, next_offset })
            {
                return Ok(());
            }
        }
        let child_offset = offset.saturating_sub(FIRST_CHILD_OFFSET);
        match node {
            ViewNode::GuestTop => {}
            ViewNode::StoreDirectory => self.list_objects(child_offset, add)?,
            ViewNode::Entry { object, base_id, position } => {
                let children = object.tree.children(position);
                let to_skip = usize::try_from(child_offset).unwrap_or(usize::MAX);
                for child in children.clone().skip(to_skip) {
                    let attributes = object.attributes(base_id, child);
                    let entry = DirectoryEntry {
                        name: &object.tree.entry(child).name,
                        id: attributes.id,
                        kind: attributes.kind,
                        attributes: Some(attributes),
                        next_offset: FIRST_CHILD_OFFSET + u64::from(child - children.start) + 1,
                    };
                    if !add(entry) {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn parent_id(&self, node: &ViewNode) -> NodeId {
        match node {
            ViewNode::GuestTop | ViewNode::StoreDirectory => TOP_ID,
            ViewNode::Entry { base_id: ROOTFS_ID, position: Tree::TOP, .. } => TOP_ID,
            ViewNode::Entry { position: Tree::TOP, .. } => self.store_directory_id(),
            ViewNode::Entry { object, base_id, position } => {
                base_id + u64::from(object.tree.entry(*position).parent)
            }
        }
    }

    /// Lists the store objects whose number is at least `first_number`, without loading their file
    /// listings.
    ///
    /// Each object has a permanent number, which is the upper half of its node IDs. Objects are
    /// listed in the order of their numbers, which serve as offsets. So an offset stays valid while
    /// objects are added and removed.
    fn list_objects(
        &self,
        first_number: u64,
        mut add: impl FnMut(DirectoryEntry<'_>) -> bool,
    ) -> FuseResult<()> {
        if first_number == 0 {
            self.number_all_objects()?;
        }
        let mut next_number = first_number;
        loop {
            let Some((number, path)) = self.numbers.lock().first_from(next_number) else {
                return Ok(());
            };
            next_number = u64::from(number.get()) + 1;
            if !self.visible_objects.contains(&path) {
                continue;
            }
            let Ok(metadata) = fs::symlink_metadata(self.cache.store.real_path(&path)) else {
                continue;
            };
            let name = path.to_basename();
            let entry = DirectoryEntry {
                name: name.as_bytes(),
                id: base_id_of(number),
                kind: FileType::from_raw_mode(metadata.mode()),
                attributes: None,
                next_offset: FIRST_CHILD_OFFSET + next_number,
            };
            if !add(entry) {
                return Ok(());
            }
        }
    }

    fn number_all_objects(&self) -> FuseResult<()> {
        let paths = match &self.visible_objects {
            VisibleObjects::Only(objects) => objects.iter().cloned().collect(),
            VisibleObjects::All => {
                self.cache.store.paths().map_err(|error| self.record_error(error))?
            }
        };
        let mut numbers = self.numbers.lock();
        for path in &paths {
            numbers.assign(path);
        }
        Ok(())
    }
}
