//! What the store holds, what each object takes on the disk, and in which order to remove garbage.
//! Only the records are believed, never the index.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use rayon::prelude::*;

use crate::blobs::Blob;
use crate::{Digest, Kind, Result, Store, StorePath, Tree};

pub(super) const BLOCK: u64 = 4096;

#[derive(Default)]
pub(super) struct Inventory {
    objects: HashMap<StorePath, Object>,
    /// How many objects have each.
    shared: HashMap<Share, u32>,
    bytes: u64,
}

struct Object {
    used: SystemTime,
    /// `None` if its record is damaged.
    references: Option<Vec<StorePath>>,
    deriver: Option<StorePath>,
    /// Its folders, record and log.
    own_bytes: u64,
    shares: Vec<(Share, u64)>,
}

/// Bytes that are freed with the last object that has them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Share {
    /// Half of the digest, which is enough to tell blobs apart.
    Blob([u8; 16], bool),
    /// A file of a derived folder.
    Inode(u64),
}

impl Inventory {
    /// Adds the objects that have been registered since the last call.
    pub(super) fn update(&mut self, store: &Store) -> Result<()> {
        let new = store.paths()?.into_par_iter().filter(|path| !self.objects.contains_key(path));
        let new = new.map(|path| Ok((Object::read(store, &path)?, path)));
        for (object, path) in new.collect::<Result<Vec<_>>>()? {
            self.bytes += object.own_bytes;
            for (share, bytes) in &object.shares {
                let count = self.shared.entry(*share).or_default();
                self.bytes += if *count == 0 { *bytes } else { 0 };
                *count += 1;
            }
            self.objects.insert(path, object);
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, path: &StorePath) {
        let Some(object) = self.objects.remove(path) else { return };
        self.bytes -= object.own_bytes;
        for (share, bytes) in object.shares {
            let count = self.shared.get_mut(&share).expect("it was counted");
            *count -= 1;
            if *count == 0 {
                self.shared.remove(&share);
                self.bytes = self.bytes.saturating_sub(bytes);
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn has(&self, path: &StorePath) -> bool {
        self.objects.contains_key(path)
    }

    pub(super) fn needs_blob(&self, digest: &Digest, executable: bool) -> bool {
        self.shared.contains_key(&Share::blob(digest, executable))
    }

    pub(super) fn damaged(&self) -> impl Iterator<Item = &StorePath> {
        self.objects.iter().filter(|(_, it)| it.references.is_none()).map(|(path, _)| path)
    }

    /// What `roots` do not keep, least recently used first, and each before what it refers to. An
    /// object counts as used whenever one that needs it was.
    pub(super) fn garbage<'a>(
        &'a self,
        roots: impl Iterator<Item = &'a StorePath>,
    ) -> Vec<StorePath> {
        let (mut seen, mut order) = (HashSet::new(), Vec::new());
        roots.for_each(|root| self.visit(root, &mut seen, &mut order));
        order.clear();
        let mut recent: Vec<_> = self.objects.iter().map(|(path, it)| (it.used, path)).collect();
        recent.sort_unstable();
        recent.iter().rev().for_each(|(_, path)| self.visit(path, &mut seen, &mut order));
        order.into_iter().rev().cloned().collect()
    }

    /// Appends the closure of `start`, each object after those that it refers to, and then the
    /// closures of their derivers.
    fn visit<'a>(
        &'a self,
        start: &'a StorePath,
        seen: &mut HashSet<&'a StorePath>,
        order: &mut Vec<&'a StorePath>,
    ) {
        let mut starts = VecDeque::from([start]);
        let mut pending = Vec::new();
        while let Some((path, is_done)) =
            pending.pop().or_else(|| Some((starts.pop_front()?, false)))
        {
            let Some(object) = self.objects.get(path) else { continue };
            if is_done {
                order.push(path);
                starts.extend(&object.deriver);
            } else if seen.insert(path) {
                pending.push((path, true));
                pending.extend(object.references.iter().flatten().map(|to| (to, false)));
            }
        }
    }
}

impl Object {
    fn read(store: &Store, path: &StorePath) -> Result<Self> {
        let record = store.record_path(path).metadata().ok();
        let log = path.is_derivation().then(|| store.log_path(path).metadata().ok()).flatten();
        let mut object = Self {
            used: record
                .as_ref()
                .and_then(|it| it.modified().ok())
                .unwrap_or(SystemTime::UNIX_EPOCH),
            references: None,
            deriver: None,
            own_bytes: record.iter().chain(&log).map(on_disk).sum(),
            shares: Vec::new(),
        };
        let Some((info, tree)) = store.read_record(path)? else {
            return Ok(Self { used: SystemTime::UNIX_EPOCH, ..object });
        };
        let blobs = Blob::all_of(&tree).into_keys();
        object.shares = blobs
            .map(|it| (Share::blob(&it.digest, it.executable), bytes_of_blob(store, &it)))
            .collect();
        object.own_bytes += bytes_of_folders(&tree);
        for folder in store.derived_paths(path) {
            walk(&folder, |file| object.shares.push((Share::Inode(file.ino()), on_disk(file))));
        }
        Ok(Self {
            references: Some(Vec::from_iter(info.references)),
            deriver: info.deriver,
            ..object
        })
    }
}

impl Share {
    fn blob(digest: &Digest, executable: bool) -> Self {
        Self::Blob(*digest.0.first_chunk().expect("a digest has 32 bytes"), executable)
    }
}

/// Only a large one is worth a look, for the holes that it may have.
fn bytes_of_blob(store: &Store, blob: &Blob) -> u64 {
    let file = (blob.size >= 1 << 20).then(|| store.path_of(blob).metadata().ok()).flatten();
    file.as_ref().map_or(blob.size.next_multiple_of(BLOCK), on_disk)
}

/// As on ext4, where a name takes 8 bytes more than its length, blocks of names are not quite
/// full, and a link of up to 59 bytes lies in its inode.
fn bytes_of_folders(tree: &Tree) -> u64 {
    let bytes = tree.entries().iter().map(|entry| match &entry.kind {
        Kind::Directory(children) => {
            let names: usize = children.clone().map(|at| 12 + tree.entry(at).name.len()).sum();
            (names as u64 * 4 / 3 + 1).next_multiple_of(BLOCK)
        }
        Kind::Symlink(target) if target.len() >= 60 => BLOCK,
        _ => 0,
    });
    bytes.sum()
}

pub(super) fn on_disk(file: &Metadata) -> u64 {
    file.blocks() * 512
}

/// Gives `each` whatever is at `top` or under it, as far as that can be read.
pub(super) fn walk(top: &Path, mut each: impl FnMut(&Metadata)) {
    let mut folders = Vec::new();
    if let Ok(metadata) = top.symlink_metadata() {
        each(&metadata);
        folders.extend(metadata.is_dir().then(|| top.to_owned()));
    }
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if let Ok(metadata) = entry.metadata() {
                each(&metadata);
                folders.extend(metadata.is_dir().then(|| entry.path()));
            }
        }
    }
}
