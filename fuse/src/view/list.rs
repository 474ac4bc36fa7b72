//! Lists a view's folders. A listing needs no handle: its offset alone says where it goes on.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::FileType;
use store_core::Tree;

use super::{Node, ROOT, STORE, Scope, View, base};
use crate::lock;
use crate::node::{Answer, Listed, NodeId, Status, TOP};
use crate::numbers::Number;

/// Listing offsets 0 and 1 are `.` and `..`.
const FIRST_CHILD: u64 = 2;

impl View {
    /// Whether the folder's listing can change, so that no kernel may keep it.
    pub(crate) fn grows(&self, folder: NodeId) -> bool {
        folder == self.store_id()
    }

    /// Gives `add` the entries from `offset` on, until it returns false.
    pub(crate) fn list(
        &self,
        folder: NodeId,
        offset: u64,
        mut add: impl FnMut(Listed<'_>) -> bool,
    ) -> Answer<()> {
        let node = self.folder(folder)?;
        let parent = match &node {
            Node::Machine | Node::Store | Node::Entry { base: ROOT, position: Tree::TOP, .. } => {
                TOP
            }
            Node::Entry { position: Tree::TOP, .. } => self.store_id(),
            Node::Entry { object, base, position } => {
                base + u64::from(object.tree.entry(*position).parent)
            }
        };
        let mut folders: Vec<(&[u8], NodeId)> = vec![(b".", folder), (b"..", parent)];
        if let Node::Machine = node {
            folders.extend([(&b"root"[..], ROOT), (b"store", STORE)]);
        }
        for (next, (name, id)) in (1..).zip(folders) {
            let listed = Listed { name, id, kind: FileType::Directory, status: None, next };
            if next > offset && !add(listed) {
                return Ok(());
            }
        }
        let skipped = offset.saturating_sub(FIRST_CHILD);
        match node {
            Node::Machine => {}
            Node::Store => self.list_objects(skipped, add)?,
            Node::Entry { object, base, position } => {
                let children = object.tree.children(position);
                let skipped = usize::try_from(skipped).unwrap_or(usize::MAX);
                for child in children.clone().skip(skipped) {
                    let status @ Status { id, kind, .. } = object.status(base, child);
                    let name = &object.tree.entry(child).name;
                    let next = FIRST_CHILD + u64::from(child - children.start) + 1;
                    if !add(Listed { name, id, kind, status: Some(status), next }) {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// Lists in the order of numbers, which serve as offsets: they stay valid as objects come and
    /// go. No object's listing is loaded for this.
    fn list_objects(&self, start: u64, mut add: impl FnMut(Listed<'_>) -> bool) -> Answer<()> {
        if start == 0 {
            let paths = match &self.scope {
                Scope::Only(objects) => objects.iter().cloned().collect(),
                Scope::Everything => self.shared.store.paths().map_err(|error| self.fail(error))?,
            };
            let mut numbers = lock(&self.numbers);
            paths.iter().for_each(|path| _ = numbers.assign(path));
        }
        let from = |start| lock(&self.numbers).first_from(start);
        let after = |number: Number| u64::from(number.get()) + 1;
        let objects = std::iter::successors(from(start), |(number, _)| from(after(*number)));
        for (number, path) in objects.filter(|(_, path)| self.scope.admits(path)) {
            let Ok(top) = fs::symlink_metadata(self.shared.store.real_path(&path)) else {
                continue;
            };
            let kind = FileType::from_raw_mode(top.mode());
            let (name, next) = (path.to_basename(), FIRST_CHILD + after(number));
            if !add(Listed { name: name.as_bytes(), id: base(number), kind, status: None, next }) {
                break;
            }
        }
        Ok(())
    }
}
