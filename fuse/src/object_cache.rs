//! The state that all views of an `Exporter` share: the store, the objects' file listings that have
//! been loaded from it, and the open blobs. A listing stays in memory for as long as the `Exporter`
//! exists.
//!
//! A *view* is a read-only file system that shows a chosen set of store objects, and an `Exporter`
//! creates views. A *blob* is the store's single copy of one file content, named by its hash.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use store_core::{Result, Rootfs, Store, StorePath};

use crate::blob_reader::BlobReader;
use crate::object::LoadedObject;

type LoadedObjects = Mutex<HashMap<StorePath, Arc<LoadedObject>>>;

pub(crate) struct ObjectCache {
    pub(crate) store: Arc<Store>,
    pub(crate) blobs: BlobReader,
    objects: LoadedObjects,
    root_file_systems: LoadedObjects,
}

impl ObjectCache {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self {
            blobs: BlobReader::new(store.clone()),
            store,
            objects: LoadedObjects::default(),
            root_file_systems: LoadedObjects::default(),
        }
    }

    /// Returns the listing of a store object.
    pub(crate) fn object(&self, path: &StorePath) -> Result<Arc<LoadedObject>> {
        get_or_load(&self.objects, path, || self.store.tree(path).map(LoadedObject::from_tree))
    }

    /// Returns the merged listing of a root file system, which the store keeps as a chain of
    /// layers. `path` is the top layer.
    pub(crate) fn rootfs(&self, path: &StorePath) -> Result<Arc<LoadedObject>> {
        let load = || Rootfs::load(&self.store, path).map(LoadedObject::from_rootfs);
        get_or_load(&self.root_file_systems, path, load)
    }
}

/// The lock is held while `load` runs, so that VMs which boot together do the work only once.
fn get_or_load(
    cache: &LoadedObjects,
    path: &StorePath,
    load: impl FnOnce() -> Result<LoadedObject>,
) -> Result<Arc<LoadedObject>> {
    let mut cache = cache.lock();
    if let Some(object) = cache.get(path) {
        return Ok(object.clone());
    }
    let object = Arc::new(load()?);
    cache.insert(path.clone(), object.clone());
    Ok(object)
}
