//! The garbage collector's model of the store: the objects, their references and their disk usage.
//!
//! An *object* is the file or directory tree at one store path. Its *record* is the file in
//! `records/` with its metadata and its list of files. A *blob* is the store's single copy of one
//! file content, to which the files of objects are hard links.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use rayon::prelude::*;

use super::disk_usage;
use crate::blobs::StoreBlob;
use crate::store::damaged_object_error;
use crate::{Digest, Result, Store, StorePath};

/// A set of objects, and their total disk usage with each shared file counted once.
#[derive(Default)]
pub(super) struct Inventory {
    objects: HashMap<StorePath, InventoryObject>,
    /// The number of objects that use each shared file.
    use_counts: HashMap<SharedFile, u32>,
    bytes: u64,
}

struct InventoryObject {
    last_used: SystemTime,
    /// This is `None` if the object's record is damaged.
    references: Option<Vec<StorePath>>,
    deriver: Option<StorePath>,
    /// The disk usage of the object's directories, symlinks, record and log.
    own_bytes: u64,
    /// The part of `own_bytes` that the unpacked copy of a VM snapshot takes.
    unpacked_bytes: u64,
    /// The shared files that the object uses, each with its disk usage.
    shared_files: Vec<(SharedFile, u64)>,
}

/// An object that no GC root keeps alive, together with the garbage that can be reached from it
/// but not from any more recently used object.
///
/// Using an object counts as using everything that can be reached from it, so the objects of a
/// group share one time of last use.
pub(super) struct GarbageGroup {
    pub last_used: SystemTime,
    /// Each object comes before the objects that it refers to.
    pub objects: Vec<StorePath>,
}

/// A file whose space is freed only with the last object that uses it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SharedFile {
    /// Half of the digest is enough to tell blobs apart, and saves memory.
    Blob { digest_prefix: [u8; 16], executable: bool },
    /// The inode of a file in the copy of a root file system that build sandboxes mount, in which
    /// the layers are merged into one directory.
    RootfsCopy(u64),
}

/// A step of the depth-first search in [`Inventory::visit`].
enum SearchStep<'a> {
    Enter(&'a StorePath),
    /// All references of the object have been visited.
    Leave(&'a StorePath),
}

impl Inventory {
    /// Adds the store's objects that are not in the inventory yet.
    pub(super) fn add_new_objects(&mut self, store: &Store) -> Result<()> {
        let new_objects = store
            .paths()?
            .into_par_iter()
            .filter(|path| !self.objects.contains_key(path))
            .map(|path| Ok((InventoryObject::read(store, &path)?, path)))
            .collect::<Result<Vec<_>>>()?;
        for (object, path) in new_objects {
            self.bytes += object.own_bytes;
            for (file, bytes) in &object.shared_files {
                let use_count = self.use_counts.entry(*file).or_default();
                if *use_count == 0 {
                    self.bytes += bytes;
                }
                *use_count += 1;
            }
            self.objects.insert(path, object);
        }
        Ok(())
    }

    /// Removes an object from the inventory, but not from the store.
    pub(super) fn remove(&mut self, path: &StorePath) {
        let Some(object) = self.objects.remove(path) else { return };
        self.bytes -= object.own_bytes;
        for (file, bytes) in object.shared_files {
            let use_count = self.use_counts.get_mut(&file).expect("the file was counted");
            *use_count -= 1;
            if *use_count == 0 {
                self.use_counts.remove(&file);
                self.bytes = self.bytes.saturating_sub(bytes);
            }
        }
    }

    /// Stops counting the unpacked copy of a VM snapshot. Returns whether the object had such a copy.
    pub(super) fn remove_unpacked_copy(&mut self, path: &StorePath) -> bool {
        let Some(object) = self.objects.get_mut(path) else { return false };
        let bytes = std::mem::take(&mut object.unpacked_bytes);
        object.own_bytes -= bytes;
        self.bytes -= bytes;
        bytes > 0
    }

    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn contains(&self, path: &StorePath) -> bool {
        self.objects.contains_key(path)
    }

    pub(super) fn uses_blob(&self, digest: &Digest, executable: bool) -> bool {
        self.use_counts.contains_key(&SharedFile::blob(digest, executable))
    }

    /// Returns the path of each object, with the time of its own last use. Uses of the objects that
    /// refer to it do not count.
    pub(super) fn last_uses(&self) -> impl Iterator<Item = (&StorePath, SystemTime)> {
        self.objects.iter().map(|(path, object)| (path, object.last_used))
    }

    /// Reads the time of each object's last use again.
    pub(super) fn refresh_last_uses(&mut self, store: &Store) {
        self.objects.par_iter_mut().for_each(|(path, object)| {
            if let Ok(time) = store.record_path(path).metadata().and_then(|file| file.modified()) {
                object.last_used = time;
            }
        });
    }

    /// Fails if an object that is not `garbage` has a damaged record, because that object could
    /// refer to any of the garbage.
    pub(super) fn check_undamaged_outside(&self, garbage: &[GarbageGroup]) -> Result<()> {
        for (path, object) in &self.objects {
            if object.references.is_none()
                && !garbage.iter().any(|group| group.objects.contains(path))
            {
                let problem = "its record cannot be read, so its references are not known";
                return Err(damaged_object_error(path, problem));
            }
        }
        Ok(())
    }

    /// Returns the objects that cannot be reached from `roots` through references or derivers. The
    /// least recently used group comes first.
    pub(super) fn garbage<'a>(
        &'a self,
        roots: impl Iterator<Item = &'a StorePath>,
    ) -> Vec<GarbageGroup> {
        let mut visited = HashSet::new();
        let mut order = Vec::new();
        for root in roots {
            self.visit(root, &mut visited, &mut order);
        }
        // The live objects are now marked as visited, so the second pass finds only garbage.
        order.clear();
        let mut by_last_use: Vec<_> = self.last_uses().map(|(path, time)| (time, path)).collect();
        by_last_use.sort_unstable();
        let mut groups = Vec::new();
        for (last_used, path) in by_last_use.into_iter().rev() {
            self.visit(path, &mut visited, &mut order);
            if !order.is_empty() {
                groups.push(GarbageGroup {
                    last_used,
                    objects: order.drain(..).rev().cloned().collect(),
                });
            }
        }
        groups.reverse();
        groups
    }

    /// Returns the bytes that removing each of `groups` would free, if they are removed in order.
    pub(super) fn bytes_freed_by(&self, groups: &[GarbageGroup]) -> Vec<u64> {
        let mut removed_uses: HashMap<SharedFile, u32> = HashMap::new();
        let mut freed = Vec::with_capacity(groups.len());
        for group in groups {
            let mut bytes = 0;
            for object in group.objects.iter().map(|path| &self.objects[path]) {
                bytes += object.own_bytes;
                for (file, file_bytes) in &object.shared_files {
                    let uses = removed_uses.entry(*file).or_default();
                    *uses += 1;
                    if *uses == self.use_counts[file] {
                        bytes += file_bytes;
                    }
                }
            }
            freed.push(bytes);
        }
        freed
    }

    /// Appends the unvisited part of the closure of `start` to `order`, each object after its
    /// references. Then does the same for the derivers of the appended objects.
    fn visit<'a>(
        &'a self,
        start: &'a StorePath,
        visited: &mut HashSet<&'a StorePath>,
        order: &mut Vec<&'a StorePath>,
    ) {
        let mut starts = VecDeque::from([start]);
        let mut stack = Vec::new();
        while let Some(start) = starts.pop_front() {
            stack.push(SearchStep::Enter(start));
            while let Some(step) = stack.pop() {
                match step {
                    SearchStep::Enter(path) => {
                        if let Some(object) = self.objects.get(path)
                            && visited.insert(path)
                        {
                            stack.push(SearchStep::Leave(path));
                            stack.extend(object.references.iter().flatten().map(SearchStep::Enter));
                        }
                    }
                    SearchStep::Leave(path) => {
                        order.push(path);
                        if let Some(deriver) = &self.objects[path].deriver {
                            starts.push_back(deriver);
                        }
                    }
                }
            }
        }
    }
}

impl InventoryObject {
    fn read(store: &Store, path: &StorePath) -> Result<Self> {
        let mut last_used = SystemTime::UNIX_EPOCH;
        let mut own_bytes = 0;
        if let Ok(record) = store.record_path(path).metadata() {
            last_used = record.modified().unwrap_or(last_used);
            own_bytes += disk_usage::of_file(&record);
        }
        if path.is_derivation()
            && let Ok(log) = store.log_path(path).metadata()
        {
            own_bytes += disk_usage::of_file(&log);
        }
        let Some((info, tree)) = store.try_record(path)? else {
            // A damaged object counts as the least recently used, so that it is removed first.
            return Ok(Self {
                last_used: SystemTime::UNIX_EPOCH,
                references: None,
                deriver: None,
                own_bytes,
                unpacked_bytes: 0,
                shared_files: Vec::new(),
            });
        };
        own_bytes += disk_usage::of_directories_and_symlinks(&tree);
        let blobs = StoreBlob::positions_in(&tree);
        let mut shared_files = Vec::with_capacity(blobs.len());
        for blob in blobs.keys() {
            let file = SharedFile::blob(&blob.digest, blob.executable);
            shared_files.push((file, disk_usage::of_blob(store, blob)));
        }
        for copy in store.rootfs_copy_paths(path) {
            disk_usage::walk(&copy, |metadata| {
                let file = SharedFile::RootfsCopy(metadata.ino());
                shared_files.push((file, disk_usage::of_file(metadata)));
            });
        }
        let mut unpacked_bytes = 0;
        if path.name().starts_with("snapshot-") {
            disk_usage::walk(&store.unpacked_snapshot_path(path), |metadata| {
                unpacked_bytes += disk_usage::of_file(metadata);
            });
        }
        own_bytes += unpacked_bytes;
        let references = Some(Vec::from_iter(info.references));
        Ok(Self {
            last_used,
            references,
            deriver: info.deriver,
            own_bytes,
            unpacked_bytes,
            shared_files,
        })
    }
}

impl SharedFile {
    fn blob(digest: &Digest, executable: bool) -> Self {
        let digest_prefix = *digest.0.first_chunk().expect("a digest has 32 bytes");
        Self::Blob { digest_prefix, executable }
    }
}
