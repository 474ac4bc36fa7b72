//! A root file system in memory, to which the entries of a container image's layer are applied.
//!
//! The tree holds names and metadata, and the digests of the files' contents. All paths are resolved inside
//! it, so no entry and no symbolic link can lead to a file of the host. A path here is relative, and the
//! empty path is the root. The *lower* entries are those that come from the layers below.

use std::collections::{BTreeMap, HashMap};

use bstr::{BStr, BString, ByteSlice};
use store_core::{EntryKind, Error, FileAttributes, Result, RootfsEntries};

/// Linux's limit on the symbolic links in one path.
const MAX_SYMLINKS: usize = 40;
/// Linux's `PATH_MAX`.
const MAX_PATH_LENGTH: usize = 4096;

/// The entries of a root file system, by path.
#[derive(Clone)]
pub(super) struct FileTree {
    nodes: BTreeMap<BString, Node>,
    next_inode: u64,
}

#[derive(Clone)]
struct Node {
    kind: EntryKind,
    /// The field `hard_link` is always `None` here, because `inode` takes its place.
    attributes: FileAttributes,
    /// All names of one file have the same number.
    inode: u64,
    /// Whether the current layer has this entry, or an entry inside it.
    is_in_layer: bool,
}

impl FileTree {
    /// Creates a tree whose lower entries are `lower`.
    pub(super) fn new(lower: &RootfsEntries) -> Self {
        let mut inodes = HashMap::new();
        let mut nodes = BTreeMap::new();
        for (path, (kind, attributes)) in lower {
            let next_inode = inodes.len() as u64;
            let inode =
                *inodes.entry(attributes.hard_link.as_ref().unwrap_or(path)).or_insert(next_inode);
            let attributes = FileAttributes { hard_link: None, ..attributes.clone() };
            nodes.insert(
                path.clone(),
                Node { kind: kind.clone(), attributes, inode, is_in_layer: false },
            );
        }
        let mut tree = Self { nodes, next_inode: inodes.len() as u64 };
        tree.create_directories(BStr::new(""));
        tree
    }

    /// Returns the entries in the form in which the store keeps them.
    pub(super) fn into_entries(self) -> RootfsEntries {
        let mut first_names: HashMap<u64, BString> = HashMap::new();
        let mut entries = RootfsEntries::new();
        for (path, Node { kind, mut attributes, inode, .. }) in self.nodes {
            if matches!(kind, EntryKind::File { .. }) {
                let first_name = first_names.entry(inode).or_insert_with(|| path.clone());
                attributes.hard_link = Some(first_name.clone()).filter(|name| *name != path);
            }
            entries.insert(path, (kind, attributes));
        }
        entries
    }

    /// Returns the path that an entry's name stands for. Symbolic links are followed in all components but
    /// the last. The path need not exist.
    pub(super) fn locate(&self, name: &[u8]) -> Result<BString> {
        let mut components = normalise(name)?;
        let Some(last) = components.pop() else { return Ok(BString::default()) };
        Ok(join(&self.follow(&components, name)?, last))
    }

    /// Like [`Self::locate`], but also follows a symbolic link in the last component.
    pub(super) fn locate_target(&self, name: &[u8]) -> Result<BString> {
        self.follow(&normalise(name)?, name)
    }

    pub(super) fn kind(&self, path: &BStr) -> Option<&EntryKind> {
        self.nodes.get(path).map(|node| &node.kind)
    }

    pub(super) fn has_entries_in(&self, directory: &BStr) -> bool {
        !self.paths_inside(directory).is_empty()
    }

    /// Puts an entry at a located path, in place of what is there. If both are directories, the existing
    /// directory keeps its contents. Missing parent directories are created.
    pub(super) fn insert(
        &mut self,
        path: &BStr,
        kind: EntryKind,
        attributes: FileAttributes,
    ) -> Result<()> {
        self.next_inode += 1;
        self.insert_node(path, Node { kind, attributes, inode: self.next_inode, is_in_layer: true })
    }

    /// Makes a located path another name of the file `target`, which may be in a lower layer.
    pub(super) fn insert_hard_link(&mut self, path: &BStr, target: &[u8]) -> Result<()> {
        let node =
            self.nodes.get(&self.locate(target)?).filter(|node| !node.kind.is_directory()).cloned();
        let node = node.ok_or_else(|| {
            Error::input(format!(
                "'{path}' is a hard link to '{}', which is not an earlier file",
                target.as_bstr()
            ))
        })?;
        self.insert_node(path, Node { is_in_layer: true, ..node })
    }

    /// Replaces what is at `path` with a copy of the entries at `source` in another tree.
    pub(super) fn insert_copy(&mut self, path: &BStr, other: &Self, source: &BStr) -> Result<()> {
        self.remove(path);
        for other_path in [source.to_owned()].into_iter().chain(other.paths_inside(source)) {
            let copy = [path.as_bytes(), &other_path[source.len()..]].concat();
            self.insert_node(copy.as_bstr(), other.nodes[&other_path].clone())?;
        }
        Ok(())
    }

    /// Removes an entry and everything inside it.
    pub(super) fn remove(&mut self, path: &BStr) {
        for inner in self.paths_inside(path) {
            self.nodes.remove(&inner);
        }
        if !path.is_empty() {
            self.nodes.remove(path);
        }
    }

    /// Applies a whiteout: removes the lower entry at `path`, and the lower entries inside it. The entries of
    /// the current layer stay, so a whiteout has the same effect wherever it stands in its layer.
    pub(super) fn remove_lower(&mut self, path: &BStr) {
        self.remove_lower_inside(path);
        if self.nodes.get(path).is_some_and(|node| !node.is_in_layer) {
            self.nodes.remove(path);
        }
    }

    /// Applies an opaque whiteout: removes the lower entries inside a directory.
    pub(super) fn remove_lower_inside(&mut self, directory: &BStr) {
        for inner in self.paths_inside(directory) {
            if !self.nodes[&inner].is_in_layer {
                self.nodes.remove(&inner);
            }
        }
    }

    fn insert_node(&mut self, path: &BStr, node: Node) -> Result<()> {
        if path.is_empty() && !node.kind.is_directory() {
            return Err(Error::input("the root would not be a directory"));
        }
        if let Some(obstacle) = self.create_directories(parent(path)) {
            return Err(Error::input(format!(
                "'{path}' is inside '{obstacle}', which is not a directory"
            )));
        }
        if !node.kind.is_directory() && self.kind(path).is_some_and(EntryKind::is_directory) {
            self.remove(path);
        }
        self.nodes.insert(path.to_owned(), node);
        Ok(())
    }

    /// Makes a directory and those above it a part of the current layer, and creates those that are missing.
    /// If one of them is a file, returns its path.
    fn create_directories<'a>(&mut self, mut directory: &'a BStr) -> Option<&'a BStr> {
        loop {
            match self.nodes.get_mut(directory) {
                Some(node) if !node.kind.is_directory() => return Some(directory),
                Some(node) if node.is_in_layer => return None,
                Some(node) => node.is_in_layer = true,
                None => {
                    let attributes = FileAttributes::default_for(&EntryKind::DIRECTORY);
                    let node = Node {
                        kind: EntryKind::DIRECTORY,
                        attributes,
                        inode: 0,
                        is_in_layer: true,
                    };
                    self.nodes.insert(directory.to_owned(), node);
                }
            }
            directory = parent(directory);
        }
    }

    fn paths_inside(&self, directory: &BStr) -> Vec<BString> {
        let prefix = join(directory, b"");
        let following = self
            .nodes
            .range(prefix.clone()..)
            .map(|(path, _)| path)
            .filter(|path| !path.is_empty());
        following.take_while(|path| path.starts_with(&prefix)).cloned().collect()
    }

    /// Resolves `components` as the kernel would if this tree were the root. `name` is for the error.
    fn follow(&self, components: &[&[u8]], name: &[u8]) -> Result<BString> {
        let mut pending: Vec<&[u8]> = components.iter().rev().copied().collect();
        let mut path = BString::default();
        let mut link_count = 0;
        while let Some(component) = pending.pop() {
            match component {
                b"" | b"." => continue,
                b".." => path = parent(path.as_bstr()).to_owned(),
                _ => path = join(&path, component),
            }
            if let Some(EntryKind::Symlink(target)) = self.kind(path.as_bstr()) {
                link_count += 1;
                path = if target.starts_with(b"/") {
                    BString::default()
                } else {
                    parent(path.as_bstr()).to_owned()
                };
                pending.extend(target.rsplit_str("/"));
            }
            if link_count > MAX_SYMLINKS || path.len() > MAX_PATH_LENGTH {
                return Err(Error::input(format!(
                    "'{}' leads through too many symbolic links",
                    name.as_bstr()
                )));
            }
        }
        Ok(path)
    }
}

/// Splits an entry's name into its components, without `.` and `..`. A leading slash is ignored.
fn normalise(name: &[u8]) -> Result<Vec<&[u8]>> {
    if name.len() > MAX_PATH_LENGTH || name.contains(&0) {
        return Err(Error::input(format!(
            "a name is longer than {MAX_PATH_LENGTH} bytes, or has a NUL byte"
        )));
    }
    let mut components = Vec::new();
    for component in name.split_str("/") {
        match component {
            b"" | b"." => {}
            b".." => {
                components.pop().ok_or_else(|| {
                    Error::input(format!("'{}' leads out of the root", name.as_bstr()))
                })?;
            }
            _ => components.push(component),
        }
    }
    Ok(components)
}

/// Returns the directory that contains `path`. The root is its own parent.
pub(super) fn parent(path: &BStr) -> &BStr {
    path.rsplit_once_str("/").map_or(&b""[..], |(directory, _)| directory).as_bstr()
}

pub(super) fn join(directory: &[u8], name: &[u8]) -> BString {
    if directory.is_empty() { name.into() } else { [directory, b"/", name].concat().into() }
}
