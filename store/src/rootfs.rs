//! The format of a root file system: a chain of layers, each a tree plus a table.
//!
//! A layer is a store object. Its folder `tree` holds what it adds or changes. Its file `table`
//! names the layer below, and holds what a store object cannot: owners, modes, capabilities, hard
//! links and deletions.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use crate::{Context, Error, Kind, Result, Store, StorePath, Tree, files};

const MAGIC: &[u8] = b"store root table 1\n";

/// What a root knows of an entry beyond its [`Kind`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// Permission, setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// The value of `security.capability`.
    pub capability: Option<BString>,
    /// For a further name of a file, the path of its first name, relative to the top.
    pub hard_link: Option<BString>,
}

/// A whole root file system.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    /// Each file's bytes are in the store's blob of that digest.
    pub tree: Tree,
    /// One for each position in `tree`.
    pub attributes: Vec<Attributes>,
}

/// The table of one layer. Paths are relative to the top.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Layer {
    #[serde(deserialize_with = "crate::record::deserialize_optional_path")]
    parent: Option<StorePath>,
    /// Every path of the layers below that is gone, not only the topmost.
    deleted: Vec<BString>,
    /// For entries of this layer's tree, where they differ from [`Attributes::usual`].
    attributes: BTreeMap<BString, Attributes>,
}

/// A root by path. Sorted so, every folder comes before its children.
type Listing = BTreeMap<BString, (Kind, Attributes)>;

impl Attributes {
    /// Those of most entries of this kind on Debian.
    pub fn usual(kind: &Kind) -> Self {
        let mode = match kind {
            Kind::File { executable: false, .. } => 0o644,
            Kind::File { .. } | Kind::Directory(_) => 0o755,
            Kind::Symlink(_) => 0o777,
        };
        Self { mode, uid: 0, gid: 0, capability: None, hard_link: None }
    }
}

impl Root {
    /// Merges the layer at `path` with those below it.
    pub fn load(store: &Store, path: &StorePath) -> Result<Self> {
        let mut layers = Vec::new();
        let mut next = Some(path.clone());
        while let Some(path) = next {
            let layer = Layer::read(store, &path)?;
            next = layer.parent.clone();
            layers.push((layer, store.tree(&path)?));
        }
        let mut listing = Listing::new();
        for (layer, object) in layers.iter().rev() {
            layer.apply(object, &mut listing);
        }
        Self::from_listing(listing)
    }

    fn from_listing(listing: Listing) -> Result<Self> {
        let mut folders: BTreeMap<&[u8], Vec<(BString, Kind)>> = BTreeMap::new();
        for (path, (kind, _)) in listing.iter().filter(|(path, _)| !path.is_empty()) {
            let (folder, name) = path.rsplit_once_str("/").unwrap_or((b"", path));
            folders.entry(folder).or_default().push((name.into(), kind.clone()));
        }
        let tree = Tree::build(Kind::DIRECTORY, |folder| {
            Ok(folders.remove(folder.as_os_str().as_bytes()).unwrap_or_default())
        })?;
        let attributes = (0..tree.count()).map(|position| {
            let listed = listing.get(&bytes(tree.path(position)));
            listed.map_or_else(|| Attributes::usual(&Kind::DIRECTORY), |entry| entry.1.clone())
        });
        Ok(Self { attributes: attributes.collect(), tree })
    }

    fn listing(&self) -> Listing {
        let entries = (0..).zip(self.tree.entries()).zip(&self.attributes);
        let entries = entries.map(|((position, entry), attributes)| {
            let kind = if entry.kind.is_directory() { Kind::DIRECTORY } else { entry.kind.clone() };
            (bytes(self.tree.path(position)), (kind, attributes.clone()))
        });
        entries.collect()
    }
}

impl Layer {
    /// Writes at `target` the layer that turns `parent` into `root`, moving the files that it needs
    /// out of `location`, where `root` lies.
    pub fn write(
        target: &Path,
        parent: Option<(&StorePath, &Root)>,
        root: &Root,
        location: &Path,
    ) -> Result<()> {
        let before = parent.map(|(_, root)| root.listing()).unwrap_or_default();
        let after = root.listing();
        let changed = after.iter().filter(|(path, entry)| before.get(*path) != Some(entry));
        let needed: BTreeSet<&Path> = changed
            .flat_map(|(path, _)| Path::new(OsStr::from_bytes(path)).ancestors())
            .chain([Path::new("")])
            .collect();
        let mut layer = Self {
            parent: parent.map(|(path, _)| path.clone()),
            deleted: before.into_keys().filter(|path| !after.contains_key(path)).collect(),
            attributes: BTreeMap::new(),
        };
        for path in needed {
            let key = bytes(path.to_owned());
            let (kind, attributes) = &after[&key];
            let place = target.join("tree").join(path);
            if kind.is_directory() {
                files::create_folder(&place)?;
            } else {
                fs::rename(location.join(path), &place).path_context("create", &place)?;
            }
            if *attributes != Attributes::usual(kind) {
                layer.attributes.insert(key, attributes.clone());
            }
        }
        let table = postcard::to_extend(&layer, MAGIC.to_vec()).expect("a table is plain data");
        fs::write(target.join("table"), table).path_context("write", target)
    }

    /// The layer that the one at `path` lies on.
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
        postcard::from_bytes(table.strip_prefix(MAGIC)?).ok()
    }

    /// The root that this table would give over a tree with a file `a` and a folder `b`.
    #[cfg(feature = "fuzzing")]
    pub(crate) fn alone(&self) -> Result<Root> {
        let file = Kind::File { size: 0, executable: false, digest: crate::Digest::default() };
        let object = Tree::build(Kind::DIRECTORY, |folder| {
            Ok(match folder.to_str() {
                Some("") => vec![("tree".into(), Kind::DIRECTORY)],
                Some("tree") => vec![("a".into(), file.clone()), ("b".into(), Kind::DIRECTORY)],
                _ => Vec::new(),
            })
        })?;
        let mut listing = Listing::new();
        self.apply(&object, &mut listing);
        Root::from_listing(listing)
    }

    fn apply(&self, object: &Tree, listing: &mut Listing) {
        for path in &self.deleted {
            listing.remove(path);
        }
        for (position, entry) in (0..).zip(object.entries()) {
            if let Ok(path) = object.path(position).strip_prefix("tree") {
                let path = bytes(path.to_owned());
                let attributes = self.attributes.get(&path).cloned();
                let attributes = attributes.unwrap_or_else(|| Attributes::usual(&entry.kind));
                listing.insert(path, (entry.kind.clone(), attributes));
            }
        }
    }
}

fn bytes(path: PathBuf) -> BString {
    path.into_os_string().into_vec().into()
}
