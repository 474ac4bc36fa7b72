//! What all the views of a process share: the store, loaded listings and open blobs.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use store_core::{Result, Root, Store, StorePath};

use crate::blobs::Blobs;
use crate::object::Object;
use crate::view::Scope;
use crate::{View, lock};

/// Makes views. Keep one for the process, so that its guests share their listings.
pub struct Exporter {
    shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) store: Arc<Store>,
    pub(crate) blobs: Blobs,
    objects: Loaded,
    roots: Loaded,
}

#[derive(Default)]
struct Loaded(Mutex<HashMap<StorePath, Arc<Object>>>);

impl Exporter {
    pub fn new(store: Arc<Store>) -> Self {
        let blobs = Blobs::new(store.clone());
        let shared = Shared { store, blobs, objects: Loaded::default(), roots: Loaded::default() };
        Self { shared: Arc::new(shared) }
    }

    /// Every object of the store, including those added later. The top folder is the store.
    pub fn whole_store(&self) -> View {
        View::new(self.shared.clone(), Scope::Everything, None)
    }

    /// Exactly these objects, without what they refer to. The top folder is the store.
    pub fn objects(&self, objects: BTreeSet<StorePath>) -> View {
        View::new(self.shared.clone(), Scope::Only(objects), None)
    }

    /// For a guest. The top folder holds `root`, with that root's table applied, and `store`, with
    /// exactly these objects.
    pub fn machine(&self, root: &StorePath, objects: BTreeSet<StorePath>) -> Result<View> {
        let Shared { store, roots, .. } = &*self.shared;
        let loaded = roots.get(root, || Root::load(store, root).map(Object::root))?;
        Ok(View::new(self.shared.clone(), Scope::Only(objects), Some((root.clone(), loaded))))
    }
}

impl Shared {
    pub(crate) fn object(&self, path: &StorePath) -> Result<Arc<Object>> {
        self.objects.get(path, || self.store.tree(path).map(Object::plain))
    }
}

impl Loaded {
    /// Loads under the lock, so that guests which boot together do the work once.
    fn get(&self, path: &StorePath, load: impl FnOnce() -> Result<Object>) -> Result<Arc<Object>> {
        let mut loaded = lock(&self.0);
        if let Some(object) = loaded.get(path) {
            return Ok(object.clone());
        }
        let object = Arc::new(load()?);
        loaded.insert(path.clone(), object.clone());
        Ok(object)
    }
}
