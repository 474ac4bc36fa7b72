//! Creates views: the read-only file systems of store objects that are served to the host's kernel
//! or to a guest VM.

use std::collections::BTreeSet;
use std::sync::Arc;

use store_core::{Result, Store, StorePath};

use crate::FileSystemView;
use crate::object_cache::ObjectCache;
use crate::view::{GuestRootfs, VisibleObjects};

/// Creates views of a store. Use one exporter for the whole process, so that all guests share the
/// objects' file listings that it has loaded.
pub struct Exporter {
    cache: Arc<ObjectCache>,
}

impl Exporter {
    pub fn new(store: Arc<Store>) -> Self {
        Self { cache: Arc::new(ObjectCache::new(store)) }
    }

    /// Returns a view whose top directory contains every object, including those that are added
    /// later.
    pub fn whole_store_view(&self) -> FileSystemView {
        FileSystemView::new(self.cache.clone(), VisibleObjects::All, None)
    }

    /// Returns a view whose top directory contains exactly `objects`, without their references.
    pub fn objects_view(&self, objects: BTreeSet<StorePath>) -> FileSystemView {
        FileSystemView::new(self.cache.clone(), VisibleObjects::Only(objects), None)
    }

    /// Returns the view for a guest. It has two directories: `root` is the Debian root file system
    /// in the object `rootfs`, with its owners and modes, and `store` contains exactly `objects`.
    pub fn guest_view(
        &self,
        rootfs: &StorePath,
        objects: BTreeSet<StorePath>,
    ) -> Result<FileSystemView> {
        let rootfs = GuestRootfs { path: rootfs.clone(), object: self.cache.rootfs(rootfs)? };
        Ok(FileSystemView::new(self.cache.clone(), VisibleObjects::Only(objects), Some(rootfs)))
    }
}
