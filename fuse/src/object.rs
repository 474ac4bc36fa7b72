//! A loaded store object or root: its listing, and the status of each entry.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::FileType;
use store_core::{Attributes, Kind, Root, Tree};

use crate::node::{NodeId, Status};

pub(crate) struct Object {
    pub(crate) tree: Tree,
    /// A root's table, by position. Empty for a store object.
    attributes: Vec<Attributes>,
    /// The link count, by position.
    links: Vec<u32>,
    /// From the position of each further name of a file to that of its first name.
    first_names: HashMap<u32, u32>,
    pub(crate) has_capabilities: bool,
}

impl Object {
    pub(crate) fn plain(tree: Tree) -> Self {
        Self::root(Root { tree, attributes: Vec::new() })
    }

    pub(crate) fn root(Root { tree, attributes }: Root) -> Self {
        let first_names: HashMap<u32, u32> = (0..attributes.len() as u32)
            .filter_map(|position| Some((position, first_name(&tree, &attributes, position)?)))
            .collect();
        let mut links = vec![1; tree.entries().len()];
        for (position, entry) in tree.entries().iter().enumerate() {
            if entry.kind.is_directory() {
                links[position] += 1;
                links[entry.parent as usize] += u32::from(position != Tree::TOP as usize);
            }
        }
        first_names.values().for_each(|&first| links[first as usize] += 1);
        let has_capabilities = attributes.iter().any(|entry| entry.capability.is_some());
        Self { tree, attributes, links, first_names, has_capabilities }
    }

    /// `base` is the ID of the object's top. All the names of a file give the same status.
    pub(crate) fn status(&self, base: NodeId, position: u32) -> Status {
        let position = self.first_names.get(&position).copied().unwrap_or(position);
        let (kind, mode, size) = match &self.tree.entry(position).kind {
            Kind::Directory(_) => (FileType::Directory, 0o555, 0),
            Kind::File { size, executable: true, .. } => (FileType::RegularFile, 0o555, *size),
            Kind::File { size, .. } => (FileType::RegularFile, 0o444, *size),
            // The kernel cuts a cached target off at the link's size.
            Kind::Symlink(target) => (FileType::Symlink, 0o777, target.len() as u64),
        };
        let table = self.attributes.get(position as usize);
        let (mode, uid, gid) = table.map_or((mode, 0, 0), |it| (it.mode & 0o7777, it.uid, it.gid));
        let links = self.links[position as usize];
        Status { id: base + u64::from(position), kind, mode, uid, gid, size, links }
    }

    pub(crate) fn capability(&self, position: u32) -> Option<&[u8]> {
        Some(self.attributes.get(position as usize)?.capability.as_ref()?)
    }
}

/// A link that leads to anything but the first name of an equal file is ignored: the entry then
/// stands alone, with its own contents.
fn first_name(tree: &Tree, attributes: &[Attributes], position: u32) -> Option<u32> {
    let path = attributes[position as usize].hard_link.as_ref()?;
    let first = tree.find(Path::new(OsStr::from_bytes(path)))?;
    let kind = &tree.entry(first).kind;
    let sound = !kind.is_directory()
        && *kind == tree.entry(position).kind
        && attributes[first as usize].hard_link.is_none();
    sound.then_some(first)
}
