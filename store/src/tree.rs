//! The complete listing of a store object: the names, kinds and BLAKE3 hashes of its entries.
//!
//! The entries are stored breadth first in one vector, and an entry's index is called its
//! *position*. The children of a directory are adjacent and sorted by name, so a name is found by
//! binary search, and no operation needs recursion. The *top* is the entry for the object itself,
//! which may be a directory, a file or a symlink.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use bstr::BString;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::files::ShortPath;
use crate::{Context, Error, Result};

/// A directory tree without the contents of its files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    entries: Vec<TreeEntry>,
}

/// A directory, file or symlink in a [`Tree`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TreeEntry {
    /// The top has the empty name.
    pub name: BString,
    /// The position of the parent directory. The top is its own parent.
    pub parent: u32,
    pub kind: EntryKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    /// A directory, with the positions of its children.
    Directory(Range<u32>),
    File {
        size: u64,
        executable: bool,
        /// The hash of the file's bytes.
        digest: Digest,
    },
    /// A symlink, with its target.
    Symlink(BString),
}

/// A BLAKE3 hash. It is displayed in hexadecimal.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

impl Tree {
    /// The position of the top entry.
    pub const TOP: u32 = 0;
    /// The maximum nesting depth of directories.
    pub const DEPTH_LIMIT: usize = 4096;
    pub(crate) const ENTRY_LIMIT: usize = 1 << 24;

    /// Builds a tree breadth first. `list` is called with the relative path of each directory, and
    /// returns its children in any order. Use [`EntryKind::DIRECTORY`] for a child directory.
    pub fn build(
        top: EntryKind,
        mut list: impl FnMut(&Path) -> Result<Vec<(BString, EntryKind)>>,
    ) -> Result<Self> {
        let top = TreeEntry { name: BString::default(), parent: Self::TOP, kind: top };
        let mut tree = Self { entries: vec![top] };
        let mut parent = Self::TOP;
        while parent < tree.count() {
            if tree.entry(parent).kind.is_directory() {
                if tree.depth(parent) > Self::DEPTH_LIMIT {
                    let limit = Self::DEPTH_LIMIT;
                    return Err(Error::input(format!("directories nest more than {limit} deep")));
                }
                let mut children = list(&tree.path(parent))?;
                if tree.entries.len() + children.len() > Self::ENTRY_LIMIT {
                    let limit = Self::ENTRY_LIMIT;
                    return Err(Error::input(format!("a tree has more than {limit} entries")));
                }
                children.sort_unstable_by(|(left, _), (right, _)| left.cmp(right));
                let first_child = tree.count();
                let entries =
                    children.into_iter().map(|(name, kind)| TreeEntry { name, parent, kind });
                tree.entries.extend(entries);
                tree.entries[parent as usize].kind =
                    EntryKind::Directory(first_child..tree.count());
            }
            parent += 1;
        }
        Ok(tree)
    }

    /// Returns all entries, indexed by position. Each entry comes after its parent.
    pub fn entries(&self) -> &[TreeEntry] {
        &self.entries
    }

    /// Returns the number of entries, including the top.
    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn entry(&self, position: u32) -> &TreeEntry {
        &self.entries[position as usize]
    }

    /// Returns the total size of all files.
    pub(crate) fn file_bytes(&self) -> u64 {
        self.entries.iter().fold(0, |sum, entry| match entry.kind {
            EntryKind::File { size, .. } => sum.saturating_add(size),
            _ => sum,
        })
    }

    /// Returns the positions of a directory's children. The range is empty for a file or symlink.
    pub fn children(&self, position: u32) -> Range<u32> {
        match &self.entry(position).kind {
            EntryKind::Directory(children) => children.clone(),
            _ => 0..0,
        }
    }

    /// Returns the position of the child called `name` of the directory at `position`.
    pub fn child(&self, position: u32, name: &[u8]) -> Option<u32> {
        let Range { start, end } = self.children(position);
        let children = &self.entries[start as usize..end as usize];
        let index = children.binary_search_by(|entry| entry.name.as_slice().cmp(name)).ok()?;
        Some(start + index as u32)
    }

    /// Returns the position of a path that is relative to the top. Symlinks are not followed.
    pub fn find(&self, path: &Path) -> Option<u32> {
        path.iter().try_fold(Self::TOP, |position, name| self.child(position, name.as_bytes()))
    }

    /// Returns an entry's path relative to the top. The top itself has the empty path.
    pub fn path(&self, position: u32) -> PathBuf {
        let ancestors: Vec<_> = self.ancestors(position).collect();
        let names = ancestors.iter().rev().map(|&ancestor| &self.entry(ancestor).name);
        names.map(|name| OsStr::from_bytes(name)).collect()
    }

    /// Returns an entry's path when the tree is located at `top`, which need not be a directory.
    pub fn path_under(&self, top: &Path, position: u32) -> PathBuf {
        if position == Self::TOP { top.to_owned() } else { top.join(self.path(position)) }
    }

    /// Like [`Self::path_under`], but the result can be passed to the kernel even if the full path
    /// is longer than `PATH_MAX`.
    pub fn locate(&self, top: &Path, position: u32) -> Result<ShortPath> {
        ShortPath::new(self.path_under(top, position))
    }

    /// Returns the positions of an entry and of the directories above it, without the top.
    fn ancestors(&self, position: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(position), |&child| Some(self.entry(child).parent))
            .take_while(|&ancestor| ancestor != Self::TOP)
    }

    fn depth(&self, position: u32) -> usize {
        self.ancestors(position).count()
    }

    /// Returns the Merkle hash of the whole tree, which docs/reference/formats.md defines.
    pub fn digest(&self) -> Digest {
        let mut digests = vec![Digest::default(); self.entries.len()];
        // In reverse order, the children of a directory are hashed before it.
        for (position, entry) in self.entries.iter().enumerate().rev() {
            let mut hasher = blake3::Hasher::new();
            match &entry.kind {
                EntryKind::File { executable, digest, .. } => {
                    hasher.update(if *executable { b"x" } else { b"f" }).update(&digest.0);
                }
                EntryKind::Symlink(target) => {
                    hasher.update(b"l").update(target);
                }
                EntryKind::Directory(children) => {
                    hasher.update(b"d");
                    for child in children.clone() {
                        hasher.update(&self.entry(child).name).update(b"\0");
                        hasher.update(&digests[child as usize].0);
                    }
                }
            }
            digests[position] = hasher.finalize().into();
        }
        digests[0]
    }

    /// Replaces the kind of a file's entry, in order to fill in its digest.
    pub(crate) fn set_file(&mut self, position: u32, kind: EntryKind) {
        self.entries[position as usize].kind = kind;
    }

    /// Creates the tree on disk at `top`. `create_file` must create each regular file. It is called
    /// in parallel, with the file's position, its path, its digest and whether it is executable.
    pub fn create(
        &self,
        top: &Path,
        create_file: impl Fn(u32, &Path, &Digest, bool) -> Result<()> + Sync,
    ) -> Result<()> {
        self.create_directories(top)?;
        self.create_files(top, create_file)
    }

    /// The first half of [`Self::create`], which creates the directories.
    pub(crate) fn create_directories(&self, top: &Path) -> Result<()> {
        for position in 0..self.count() {
            if self.entry(position).kind.is_directory() {
                let path = self.locate(top, position)?;
                fs::create_dir(&*path).path_context("create", &path)?;
            }
        }
        Ok(())
    }

    /// The second half of [`Self::create`], which creates the files and symlinks.
    pub(crate) fn create_files(
        &self,
        top: &Path,
        create_file: impl Fn(u32, &Path, &Digest, bool) -> Result<()> + Sync,
    ) -> Result<()> {
        (0..self.count()).into_par_iter().with_min_len(8).try_for_each(|position| {
            let path = self.locate(top, position)?;
            match &self.entry(position).kind {
                EntryKind::Directory(_) => Ok(()),
                EntryKind::File { digest, executable, .. } => {
                    create_file(position, &path, digest, *executable)
                }
                EntryKind::Symlink(target) => {
                    std::os::unix::fs::symlink(OsStr::from_bytes(target), &*path)
                        .path_context("create", &path)
                }
            }
        })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.entries).expect("entries hold only plain data")
    }

    /// Decodes untrusted bytes. Returns `None` unless they are a tree that [`Self::build`] could
    /// have built, with valid file names.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (count, _) = postcard::take_from_bytes::<usize>(bytes).ok()?;
        if count > Self::ENTRY_LIMIT {
            return None;
        }
        let tree = Self { entries: postcard::from_bytes(bytes).ok()? };
        tree.is_valid().then_some(tree)
    }

    fn is_valid(&self) -> bool {
        if !self.entries.first().is_some_and(|top| top.parent == Self::TOP && top.name.is_empty()) {
            return false;
        }
        // The first position that no directory so far lists as its child.
        let mut next_unclaimed = 1;
        let mut last_directory = Self::TOP;
        for (position, entry) in (0..).zip(&self.entries) {
            if position >= next_unclaimed {
                return false;
            }
            let EntryKind::Directory(range) = &entry.kind else { continue };
            let Some(children) = self.entries.get(range.start as usize..range.end as usize) else {
                return false;
            };
            let are_valid = range.start == next_unclaimed
                && children.is_sorted_by(|left, right| left.name < right.name)
                && children
                    .iter()
                    .all(|child| child.parent == position && is_valid_name(&child.name));
            if !are_valid {
                return false;
            }
            next_unclaimed = range.end;
            last_directory = position;
        }
        // In breadth-first order, the last directory is one of the deepest.
        self.depth(last_directory) <= Self::DEPTH_LIMIT
    }
}

impl EntryKind {
    /// A directory whose children [`Tree::build`] has yet to fill in.
    pub const DIRECTORY: Self = Self::Directory(0..0);

    /// Returns a copy in which a directory does not have the positions of its children. Those positions shift
    /// whenever another file is added, so they must not count when the entries of two trees are compared.
    pub fn without_children(&self) -> Self {
        if self.is_directory() { Self::DIRECTORY } else { self.clone() }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory(_))
    }
}

/// Returns whether a directory can have an entry with this name.
pub(crate) fn is_valid_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoding_rejects_trees_that_could_not_have_been_built() {
        let tree = Tree::build(EntryKind::DIRECTORY, |directory| {
            let names: &[&str] = if directory == Path::new("") { &["b", "a"] } else { &[] };
            Ok(names.iter().map(|name| ((*name).into(), EntryKind::DIRECTORY)).collect())
        });
        let tree = tree.unwrap();
        assert_eq!(Tree::decode(&tree.encode()), Some(tree.clone()));
        let corruptions: [fn(&mut Vec<TreeEntry>); 6] = [
            |entries| entries.clear(),
            |entries| entries[1].name = "..".into(),
            |entries| entries[1].name = "b".into(),
            |entries| entries[2].parent = 2,
            |entries| entries[1].kind = EntryKind::Directory(0..1),
            |entries| entries.push(entries[2].clone()),
        ];
        for corrupt in corruptions {
            let mut corrupted = tree.clone();
            corrupt(&mut corrupted.entries);
            assert_eq!(Tree::decode(&corrupted.encode()), None, "{corrupted:?}");
        }
    }
}
