//! The format in which a root file system is stored: a chain of layers. A root file system is the
//! installed Debian packages, or the container image, that a build or a machine sees as `/`.
//!
//! A layer is a store object with two entries. The directory `tree` contains the files that the
//! layer adds or changes. The file `table` names the parent layer, and records what a store object
//! cannot represent: owners, modes, capabilities, hard links and deletions.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use crate::{Context, EntryKind, Error, Result, Store, StorePath, Tree, files};

/// The first line of a table. The rest is a [`RootfsLayer`] encoded with the crate `postcard`.
const TABLE_HEADER: &[u8] = b"store root table 1\n";

/// A root file system with all of its layers merged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rootfs {
    /// The merged listing. [`Store::blob_path`] finds the bytes of each file from the file's
    /// digest.
    pub tree: Tree,
    /// The attributes of each entry, in the same order as the entries of `tree`.
    pub attributes: Vec<FileAttributes>,
}

/// The metadata of an entry of a root file system that a [`Tree`] does not have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileAttributes {
    /// The permission, setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// The value of the extended attribute `security.capability`.
    pub capability: Option<BString>,
    /// If a file has several names, this is the relative path of its first name. It is `None` in
    /// the entry of the first name itself.
    pub hard_link: Option<BString>,
}

/// The table of one layer. Its paths have no leading slash.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RootfsLayer {
    #[serde(deserialize_with = "crate::record::deserialize_optional_path")]
    parent: Option<StorePath>,
    /// Every path of the lower layers that this layer deletes, including those inside a deleted
    /// directory.
    deleted: Vec<BString>,
    /// The attributes of this layer's entries, where they differ from
    /// [`FileAttributes::default_for`].
    attributes: BTreeMap<BString, FileAttributes>,
}

/// The entries of a root file system by relative path. Each directory sorts before its children.
pub type RootfsEntries = BTreeMap<BString, (EntryKind, FileAttributes)>;

impl Rootfs {
    /// Reads the layer at `path`, and merges it with all layers below it.
    pub fn load(store: &Store, path: &StorePath) -> Result<Self> {
        Self::from_entries(&Self::load_entries(store, path)?)
    }

    /// Like [`Self::load`], but returns the entries by their paths.
    pub fn load_entries(store: &Store, path: &StorePath) -> Result<RootfsEntries> {
        let mut layers = Vec::new();
        let mut next = Some(path.clone());
        while let Some(path) = next {
            let layer = RootfsLayer::read(store, &path)?;
            next = layer.parent.clone();
            layers.push((layer, store.tree(&path)?));
        }
        let mut entries = RootfsEntries::new();
        for (layer, object_tree) in layers.iter().rev() {
            layer.apply(object_tree, &mut entries);
        }
        Ok(entries)
    }

    fn from_entries(entries: &RootfsEntries) -> Result<Self> {
        let mut children: BTreeMap<&[u8], Vec<(BString, EntryKind)>> = BTreeMap::new();
        for (path, (kind, _)) in entries.iter().filter(|(path, _)| !path.is_empty()) {
            let (directory, name) = path.rsplit_once_str("/").unwrap_or((b"", path));
            children.entry(directory).or_default().push((name.into(), kind.clone()));
        }
        let tree = Tree::build(EntryKind::DIRECTORY, |directory| {
            Ok(children.remove(directory.as_os_str().as_bytes()).unwrap_or_default())
        })?;
        let attributes =
            (0..tree.count()).map(|position| match entries.get(&path_bytes(tree.path(position))) {
                Some((_, attributes)) => attributes.clone(),
                None => FileAttributes::default_for(&EntryKind::DIRECTORY),
            });
        Ok(Self { attributes: attributes.collect(), tree })
    }

    fn entries_by_path(&self) -> RootfsEntries {
        let entries = (0..self.tree.count()).zip(&self.attributes).map(|(position, attributes)| {
            let kind = self.tree.entry(position).kind.without_children();
            (path_bytes(self.tree.path(position)), (kind, attributes.clone()))
        });
        entries.collect()
    }
}

impl FileAttributes {
    /// Returns the attributes that most entries of this kind have on Debian.
    pub fn default_for(kind: &EntryKind) -> Self {
        let mode = match kind {
            EntryKind::File { executable: false, .. } => 0o644,
            EntryKind::File { .. } | EntryKind::Directory(_) => 0o755,
            EntryKind::Symlink(_) => 0o777,
        };
        Self { mode, uid: 0, gid: 0, capability: None, hard_link: None }
    }
}

impl RootfsLayer {
    /// Creates at `target` the layer that turns `parent` into `rootfs`. The files of `rootfs` are
    /// in the directory `location`, and those that the layer needs are moved out of it.
    pub fn write(
        target: &Path,
        parent: Option<(&StorePath, &Rootfs)>,
        rootfs: &Rootfs,
        location: &Path,
    ) -> Result<()> {
        let before = parent.map(|(_, parent)| parent.entries_by_path()).unwrap_or_default();
        let move_file = |path: &Path, _: &EntryKind, destination: &Path| {
            fs::rename(location.join(path), destination).path_context("create", destination)
        };
        let parent = parent.map(|(path, _)| path.clone());
        Self::write_entries(target, parent, &before, &rootfs.entries_by_path(), move_file)
    }

    /// Creates at `target` the layer that turns `before`, the entries of `parent`, into `after`. `create`
    /// must create each file and symbolic link that the layer needs. It is called with the entry's path in
    /// the root file system, its kind, and the place to create it at.
    pub fn write_entries(
        target: &Path,
        parent: Option<StorePath>,
        before: &RootfsEntries,
        after: &RootfsEntries,
        mut create: impl FnMut(&Path, &EntryKind, &Path) -> Result<()>,
    ) -> Result<()> {
        // The layer contains each changed entry with all the directories above it.
        let mut needed = BTreeSet::from([Path::new("")]);
        for (path, entry) in after {
            if before.get(path) != Some(entry) {
                needed.extend(Path::new(OsStr::from_bytes(path)).ancestors());
            }
        }
        let mut layer = Self {
            parent,
            deleted: before.keys().filter(|path| !after.contains_key(*path)).cloned().collect(),
            attributes: BTreeMap::new(),
        };
        for path in needed {
            let key = path_bytes(path.to_owned());
            let (kind, attributes) = &after[&key];
            let destination = target.join("tree").join(path);
            if kind.is_directory() {
                files::create_directory(&destination)?;
            } else {
                create(path, kind, &destination)?;
            }
            if *attributes != FileAttributes::default_for(kind) {
                layer.attributes.insert(key, attributes.clone());
            }
        }
        let table =
            postcard::to_extend(&layer, TABLE_HEADER.to_vec()).expect("a table is plain data");
        fs::write(target.join("table"), table).path_context("write", target)
    }

    /// Returns the layer directly below the layer at `path`.
    pub fn parent(store: &Store, path: &StorePath) -> Result<Option<StorePath>> {
        Ok(Self::read(store, path)?.parent)
    }

    fn read(store: &Store, path: &StorePath) -> Result<Self> {
        let table = fs::read(store.real_path(path).join("table")).ok();
        table
            .and_then(|table| Self::decode(&table))
            .ok_or_else(|| Error::input(format!("{path} is not a root file system")))
    }

    pub(crate) fn decode(table: &[u8]) -> Option<Self> {
        postcard::from_bytes(table.strip_prefix(TABLE_HEADER)?).ok()
    }

    /// Applies this table to a fixed layer that has a file `a` and a directory `b`.
    #[cfg(feature = "fuzzing")]
    pub(crate) fn apply_to_sample(&self) -> Result<Rootfs> {
        let file = EntryKind::File { size: 0, executable: false, digest: crate::Digest::default() };
        let object_tree = Tree::build(EntryKind::DIRECTORY, |directory| {
            Ok(match directory.to_str() {
                Some("") => vec![("tree".into(), EntryKind::DIRECTORY)],
                Some("tree") => {
                    vec![("a".into(), file.clone()), ("b".into(), EntryKind::DIRECTORY)]
                }
                _ => Vec::new(),
            })
        })?;
        let mut entries = RootfsEntries::new();
        self.apply(&object_tree, &mut entries);
        Rootfs::from_entries(&entries)
    }

    /// Applies this layer to `entries`. `object_tree` is the listing of the layer's store object.
    fn apply(&self, object_tree: &Tree, entries: &mut RootfsEntries) {
        for path in &self.deleted {
            entries.remove(path);
        }
        for (position, entry) in (0..).zip(object_tree.entries()) {
            if let Ok(path) = object_tree.path(position).strip_prefix("tree") {
                let path = path_bytes(path.to_owned());
                let attributes = self.attributes.get(&path).cloned();
                let attributes =
                    attributes.unwrap_or_else(|| FileAttributes::default_for(&entry.kind));
                entries.insert(path, (entry.kind.without_children(), attributes));
            }
        }
    }
}

fn path_bytes(path: PathBuf) -> BString {
    path.into_os_string().into_vec().into()
}
