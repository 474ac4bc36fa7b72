//! The BLAKE3 Merkle tree of a store object: its whole listing, without its bytes.
//!
//! Entries lie in one vector, breadth first, so a folder's children are a sorted slice. A name is
//! found by binary search, an entry's position is a stable number for it, and nothing recurses.

mod create;

use std::ffi::OsStr;
use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::files::Short;
use crate::{Error, Result};

/// A BLAKE3 hash.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The positions of its children.
    Directory(Range<u32>),
    File {
        size: u64,
        executable: bool,
        digest: Digest,
    },
    Symlink(BString),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Empty for the top.
    pub name: BString,
    /// The top is its own parent.
    pub parent: u32,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    entries: Vec<Entry>,
}

impl Tree {
    /// The position of the top entry.
    pub const TOP: u32 = 0;
    /// How many folders may lie inside one another.
    pub const DEPTH_LIMIT: usize = 4096;
    pub(crate) const ENTRY_LIMIT: usize = 1 << 24;

    /// Grows a tree from its top. `list` gives the children of the folder at a relative path, in
    /// any order; the ranges that it puts in folders are ignored.
    pub fn build(
        top: Kind,
        mut list: impl FnMut(&Path) -> Result<Vec<(BString, Kind)>>,
    ) -> Result<Self> {
        let top = Entry { name: BString::default(), parent: Self::TOP, kind: top };
        let mut tree = Self { entries: vec![top] };
        let mut parent = Self::TOP;
        while parent < tree.count() {
            if tree.entry(parent).kind.is_directory() {
                if tree.line(parent).count() > Self::DEPTH_LIMIT {
                    let limit = Self::DEPTH_LIMIT;
                    return Err(Error::input(format!("folders nest more than {limit} deep")));
                }
                let mut children = list(&tree.path(parent))?;
                if tree.entries.len() + children.len() > Self::ENTRY_LIMIT {
                    let limit = Self::ENTRY_LIMIT;
                    return Err(Error::input(format!("a tree has more than {limit} entries")));
                }
                children.sort_unstable_by(|a, b| a.0.cmp(&b.0));
                let first = tree.count();
                let entries = children.into_iter().map(|(name, kind)| Entry { name, parent, kind });
                tree.entries.extend(entries);
                tree.entries[parent as usize].kind = Kind::Directory(first..tree.count());
            }
            parent += 1;
        }
        Ok(tree)
    }

    /// Every entry, each after its parent.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn entry(&self, position: u32) -> &Entry {
        &self.entries[position as usize]
    }

    /// The sizes of all its files together.
    pub(crate) fn file_bytes(&self) -> u64 {
        self.entries.iter().fold(0, |sum, entry| match entry.kind {
            Kind::File { size, .. } => sum.saturating_add(size),
            _ => sum,
        })
    }

    /// Empty for anything but a folder.
    pub fn children(&self, position: u32) -> Range<u32> {
        match &self.entry(position).kind {
            Kind::Directory(children) => children.clone(),
            _ => 0..0,
        }
    }

    pub fn child(&self, position: u32, name: &[u8]) -> Option<u32> {
        let Range { start, end } = self.children(position);
        let children = &self.entries[start as usize..end as usize];
        let index = children.binary_search_by(|entry| entry.name.as_slice().cmp(name)).ok()?;
        Some(start + index as u32)
    }

    /// Finds a relative path. Links are not followed.
    pub fn find(&self, path: &Path) -> Option<u32> {
        path.iter().try_fold(Self::TOP, |position, name| self.child(position, name.as_bytes()))
    }

    /// The path of an entry from the top; empty for the top.
    pub fn path(&self, position: u32) -> PathBuf {
        let names: Vec<_> = self.line(position).collect();
        names.iter().rev().map(|&at| OsStr::from_bytes(&self.entry(at).name)).collect()
    }

    /// Where an entry lies when the top lies at `top`, which need not be a folder.
    pub fn path_under(&self, top: &Path, position: u32) -> PathBuf {
        if position == Self::TOP { top.to_owned() } else { top.join(self.path(position)) }
    }

    /// Like [`Self::path_under`], for the kernel, at any depth.
    pub fn locate(&self, top: &Path, position: u32) -> Result<Short> {
        Short::new(self.path_under(top, position))
    }

    /// An entry and the folders above it, without the top.
    fn line(&self, position: u32) -> impl Iterator<Item = u32> {
        let line = std::iter::successors(Some(position), |&at| Some(self.entry(at).parent));
        line.take_while(|&at| at != Self::TOP)
    }

    /// The Merkle hash of the whole tree.
    pub fn digest(&self) -> Digest {
        let mut digests = vec![Digest::default(); self.entries.len()];
        for (position, entry) in self.entries.iter().enumerate().rev() {
            let mut hasher = blake3::Hasher::new();
            match &entry.kind {
                Kind::File { executable, digest, .. } => {
                    hasher.update(if *executable { b"x" } else { b"f" }).update(&digest.0);
                }
                Kind::Symlink(target) => {
                    hasher.update(b"l").update(target);
                }
                Kind::Directory(children) => {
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

    pub(crate) fn set_file(&mut self, position: u32, kind: Kind) {
        self.entries[position as usize].kind = kind;
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.entries).expect("entries hold only plain data")
    }

    /// `None` unless the bytes hold a tree as [`Self::build`] makes them.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (count, _) = postcard::take_from_bytes::<usize>(bytes).ok()?;
        let bytes = (count <= Self::ENTRY_LIMIT).then_some(bytes)?;
        let entries: Vec<Entry> = postcard::from_bytes(bytes).ok()?;
        let mut next = 1;
        for (position, entry) in (0..).zip(&entries) {
            if position >= next {
                return None;
            }
            let Kind::Directory(range) = &entry.kind else { continue };
            let children = entries.get(range.start as usize..range.end as usize)?;
            let sound = range.start == next
                && children.is_sorted_by(|a, b| a.name < b.name)
                && children.iter().all(|child| child.parent == position && is_name(&child.name));
            next = sound.then_some(range.end)?;
        }
        let top = entries.first().filter(|top| top.parent == Self::TOP && top.name.is_empty());
        // Breadth first, no folder lies deeper than the last.
        let deepest = top.map(|_| entries.iter().rposition(|entry| entry.kind.is_directory()))?;
        let tree = Self { entries };
        (tree.line(deepest.unwrap_or(0) as u32).count() <= Self::DEPTH_LIMIT).then_some(tree)
    }
}

impl Kind {
    /// A folder whose children [`Tree::build`] is yet to place.
    pub const DIRECTORY: Self = Self::Directory(0..0);

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory(_))
    }
}

/// Whether a folder can hold an entry of this name.
pub(crate) fn is_name(name: &[u8]) -> bool {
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
