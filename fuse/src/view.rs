//! A *view*: the read-only file system of store objects that one kernel sees, either the host's or
//! a guest VM's. A guest's view has the objects under `store`, and the guest's Debian root file
//! system under `root`. The FUSE and virtio-fs transports only translate requests into calls of the
//! view's methods. Error messages call this file server the *exporter*.
//!
//! Every node ID, name and offset may come from a hostile guest. A name is only ever compared with
//! a listing in memory, or parsed as a store path. A file on the host is opened only by the hash of
//! its contents, which names its *blob*, the store's single copy of those contents.
//!
//! The upper 32 bits of a node ID are the [number](crate::object_numbers) of a store object, and
//! the lower 32 bits are an entry's *position*, its index in the object's listing. The IDs whose
//! upper half is zero are [`TOP_ID`], [`GUEST_STORE_ID`] and those of the root file system.

mod readdir;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use store_core::{EntryKind, Error, Result, StorePath};

use crate::blob_reader::BlobId;
use crate::node::{FOREVER, FuseResult, LookupResult, NodeAttributes, NodeId, TOP_ID};
use crate::object::LoadedObject;
use crate::object_cache::ObjectCache;
use crate::object_numbers::{ObjectNumber, ObjectNumbers};

/// The ID of the directory `store` in a guest's view.
const GUEST_STORE_ID: NodeId = 2;
/// The ID of the directory `root` in a guest's view. The root file system's other entries follow
/// it. Their inode numbers must be small, because overlayfs with `xino` puts a layer's index in the
/// upper bits.
const ROOTFS_ID: NodeId = 3;

/// The only extended attribute that is served.
const CAPABILITY_XATTR: &[u8] = b"security.capability";

/// A set of store objects, and optionally a root file system, that can be served to one kernel.
pub struct FileSystemView {
    cache: Arc<ObjectCache>,
    visible_objects: VisibleObjects,
    /// Only a guest's view has a root file system.
    rootfs: Option<GuestRootfs>,
    numbers: Mutex<ObjectNumbers>,
    first_error: OnceLock<Error>,
}

pub(crate) enum VisibleObjects {
    All,
    Only(BTreeSet<StorePath>),
}

pub(crate) struct GuestRootfs {
    pub(crate) path: StorePath,
    pub(crate) object: Arc<LoadedObject>,
}

/// What a node ID refers to.
enum ViewNode {
    /// The top directory of a guest's view, which contains `root` and `store`.
    GuestTop,
    /// The directory that contains the store objects.
    StoreDirectory,
    /// An entry of an object or of the root file system. `base_id` is the ID of the object's top.
    Entry { object: Arc<LoadedObject>, base_id: NodeId, position: u32 },
}

impl FileSystemView {
    pub(crate) fn new(
        cache: Arc<ObjectCache>,
        visible_objects: VisibleObjects,
        rootfs: Option<GuestRootfs>,
    ) -> Self {
        Self {
            cache,
            visible_objects,
            rootfs,
            numbers: Mutex::default(),
            first_error: OnceLock::new(),
        }
    }

    pub(crate) fn attributes(&self, id: NodeId) -> FuseResult<NodeAttributes> {
        Ok(match self.node(id)? {
            ViewNode::GuestTop | ViewNode::StoreDirectory => {
                NodeAttributes::synthetic_directory(id)
            }
            ViewNode::Entry { object, base_id, position } => object.attributes(base_id, position),
        })
    }

    pub(crate) fn lookup(&self, directory: NodeId, name: &[u8]) -> FuseResult<LookupResult> {
        let found = match self.directory(directory)? {
            ViewNode::GuestTop => match name {
                b"root" => Some(self.attributes(ROOTFS_ID)?),
                b"store" => Some(self.attributes(GUEST_STORE_ID)?),
                _ => None,
            },
            ViewNode::StoreDirectory => return self.lookup_object(name),
            ViewNode::Entry { object, base_id, position } => {
                object.tree.child(position, name).map(|child| object.attributes(base_id, child))
            }
        };
        Ok(LookupResult { found, valid_for: FOREVER })
    }

    pub(crate) fn link_target(&self, id: NodeId) -> FuseResult<Vec<u8>> {
        let ViewNode::Entry { object, position, .. } = self.node(id)? else {
            return Err(Errno::INVAL);
        };
        match &object.tree.entry(position).kind {
            EntryKind::Symlink(target) => Ok(target.to_vec()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Reads up to `size` bytes of a file from `offset`.
    ///
    /// `copy` is called with the blob and a byte count, and must copy exactly that many bytes from
    /// `offset`. It is not called at the end of the file.
    pub(crate) fn read(
        &self,
        id: NodeId,
        offset: u64,
        size: u32,
        copy: impl FnOnce(&mut File, usize) -> io::Result<()>,
    ) -> FuseResult<()> {
        let ViewNode::Entry { object, position, .. } = self.node(id)? else {
            return Err(Errno::ISDIR);
        };
        let (file_size, blob) = match object.tree.entry(position).kind {
            EntryKind::File { size, executable, digest } => (size, BlobId { digest, executable }),
            EntryKind::Directory(_) => return Err(Errno::ISDIR),
            EntryKind::Symlink(_) => return Err(Errno::INVAL),
        };
        let remaining = file_size.saturating_sub(offset);
        let count = remaining.min(size.into());
        if count == 0 {
            return Ok(());
        }
        let keep_open = count < remaining;
        let result = self.cache.blobs.read(blob, keep_open, |file| copy(file, count as usize));
        result.map_err(|error| self.record_error(error))
    }

    /// Returns the value of an extended attribute.
    pub(crate) fn xattr(&self, id: NodeId, name: &[u8]) -> FuseResult<Vec<u8>> {
        match self.capability(id)? {
            Some(value) if name == CAPABILITY_XATTR => Ok(value),
            _ => Err(Errno::NODATA),
        }
    }

    /// Returns the names of a node's extended attributes, each followed by a zero byte.
    pub(crate) fn xattr_names(&self, id: NodeId) -> FuseResult<Vec<u8>> {
        if self.capability(id)?.is_none() {
            return Ok(Vec::new());
        }
        Ok([CAPABILITY_XATTR, b"\0"].concat())
    }

    /// Discards all object numbers. Call this only while the kernel has no node IDs cached, as on
    /// mounting and unmounting.
    pub(crate) fn reset(&self) {
        *self.numbers.lock() = ObjectNumbers::default();
    }

    /// Returns the state that a snapshot of the guest must contain.
    pub(crate) fn save(&self) -> Vec<u8> {
        self.numbers.lock().encode()
    }

    /// Takes over the node IDs of the view whose [`Self::save`] returned `state`.
    pub(crate) fn restore(&self, state: &[u8]) -> Result<()> {
        let numbers = ObjectNumbers::decode(state)
            .ok_or_else(|| Error::failure("the exporter's state in the snapshot is damaged"))?;
        if let Some(seen) = &numbers.seen_rootfs
            && self.rootfs.as_ref().is_none_or(|rootfs| rootfs.path != *seen)
        {
            let message = format!("the snapshot's guest uses another root file system, {seen}");
            return Err(Error::failure(message));
        }
        *self.numbers.lock() = numbers;
        Ok(())
    }

    /// Records an error on the host for [`Self::first_error`], and returns the error number to send
    /// to the kernel.
    pub(crate) fn record_error(&self, error: Error) -> Errno {
        self.first_error.get_or_init(|| error);
        Errno::IO
    }

    pub(crate) fn first_error(&self) -> Option<Error> {
        self.first_error.get().cloned()
    }

    /// Returns the location of the store on the host.
    pub(crate) fn store_directory(&self) -> &Path {
        self.cache.store.directory()
    }

    /// Returns the ID of the directory that contains the store objects.
    fn store_directory_id(&self) -> NodeId {
        if self.rootfs.is_some() { GUEST_STORE_ID } else { TOP_ID }
    }

    /// Resolves a node ID. An ID that refers to nothing in this view gives `ESTALE`.
    fn node(&self, id: NodeId) -> FuseResult<ViewNode> {
        let (object, base_id) = match ObjectNumber::new((id >> 32) as u32) {
            Some(number) => (self.numbered_object(number)?, base_id_of(number)),
            None if id == self.store_directory_id() => return Ok(ViewNode::StoreDirectory),
            None if id == TOP_ID => return Ok(ViewNode::GuestTop),
            None => (self.reveal_rootfs().ok_or(Errno::STALE)?.clone(), ROOTFS_ID),
        };
        let position = id.checked_sub(base_id).ok_or(Errno::STALE)? as u32;
        if position >= object.tree.count() {
            return Err(Errno::STALE);
        }
        Ok(ViewNode::Entry { object, base_id, position })
    }

    /// Like [`Self::node`], but fails unless the node is a directory.
    fn directory(&self, id: NodeId) -> FuseResult<ViewNode> {
        let node = self.node(id)?;
        if let ViewNode::Entry { object, position, .. } = &node
            && !object.tree.entry(*position).kind.is_directory()
        {
            return Err(Errno::NOTDIR);
        }
        Ok(node)
    }

    fn numbered_object(&self, number: ObjectNumber) -> FuseResult<Arc<LoadedObject>> {
        let path = self.numbers.lock().path(number).cloned().ok_or(Errno::STALE)?;
        // A restored state may have numbers for objects that this view does not show.
        if !self.visible_objects.contains(&path) {
            return Err(Errno::STALE);
        }
        self.cache.object(&path).map_err(|error| self.record_error(error))
    }

    /// Returns the root file system, for a reply that depends on it. The kernel may cache that
    /// reply, so from now on the guest can be restored only into a view with the same root file
    /// system.
    fn reveal_rootfs(&self) -> Option<&Arc<LoadedObject>> {
        let rootfs = self.rootfs.as_ref()?;
        self.numbers.lock().seen_rootfs.get_or_insert_with(|| rootfs.path.clone());
        Some(&rootfs.object)
    }

    /// Looks up a name in the directory that contains the store objects.
    fn lookup_object(&self, name: &[u8]) -> FuseResult<LookupResult> {
        // The kernel must not cache that an object is missing, because the object may be added
        // later.
        let miss = LookupResult { found: None, valid_for: Duration::ZERO };
        let Ok(path) = StorePath::from_basename(name) else { return Ok(miss) };
        let (is_present, valid_for) = match &self.visible_objects {
            VisibleObjects::Only(objects) => (objects.contains(&path), FOREVER),
            VisibleObjects::All => {
                let is_present = self.cache.store.contains(&path);
                // An object that exists is cached only briefly, because the object may be garbage
                // collected.
                (is_present.map_err(|error| self.record_error(error))?, Duration::from_secs(1))
            }
        };
        if !is_present {
            return Ok(miss);
        }
        let number = self.numbers.lock().assign(&path);
        Ok(LookupResult { found: Some(self.attributes(base_id_of(number))?), valid_for })
    }

    /// Returns the value of a node's `security.capability` attribute.
    fn capability(&self, id: NodeId) -> FuseResult<Option<Vec<u8>>> {
        // Kernels do not cache extended attributes, and request some for every `exec` and overlayfs
        // lookup. After one ENOSYS they stop asking for the whole mount.
        if !self.reveal_rootfs().is_some_and(|rootfs| rootfs.has_capabilities) {
            return Err(Errno::NOSYS);
        }
        Ok(match self.node(id)? {
            ViewNode::Entry { object, position, .. } => object.capability(position).map(Vec::from),
            ViewNode::GuestTop | ViewNode::StoreDirectory => None,
        })
    }
}

impl VisibleObjects {
    fn contains(&self, path: &StorePath) -> bool {
        match self {
            Self::All => true,
            Self::Only(objects) => objects.contains(path),
        }
    }
}

/// Returns the node ID of an object's top entry. Any entry's ID is this plus its position.
fn base_id_of(number: ObjectNumber) -> NodeId {
    NodeId::from(number.get()) << 32
}
