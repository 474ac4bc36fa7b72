//! Deletes the objects that no GC root keeps alive, while other commands keep using the store.
//!
//! Before a command relies on an object, it *pins* the object by adding it to a list that the
//! collector reads. A pin is a GC root until the command exits. The collector works in three
//! phases, and blocks other commands only during the second:
//!
//! 1. It reads all records and measures the store.
//! 2. It stops commands from pinning and adding objects, chooses the garbage, and removes the
//!    garbage's records and blobs.
//! 3. It deletes the files of the garbage, and old items in the store's `cache/` directory.
//!
//! The collector needs no free space on the disk. It runs when the user asks for it. The
//! [`Evictor`] runs the same phases automatically, and removes only what can be made again.
//!
//! An *object* is the file or directory at a store path. Its *record* is the file in `records/`
//! with its metadata and its list of files. A *blob* is the store's single copy of one file
//! content, to which the files of objects are hard links. A *realisation* is a cached result: it
//! maps a piece of work, such as a derivation, to the objects that the work produced.

mod caches;
mod disk_usage;
mod eviction;
mod growth;
mod inventory;
mod protection;
mod roots;
mod sweep;
mod unseen_links;

use std::collections::HashMap;

use self::caches::CacheItem;
pub use self::eviction::{
    EvictionPolicy, EvictionReport, Evictor, Occasion, Shortage, SpaceHolders,
};
pub(crate) use self::growth::Growth;
pub use self::growth::count_added_bytes;
use self::inventory::Inventory;
pub use self::roots::{GcRoot, GcRoots};
use crate::registration::unregister;
use crate::{Result, Store, StorePath, files};

/// The garbage collector of a store. It also works on a store from [`Store::open_unpinned`], which
/// can be opened when the disk is full.
pub struct GarbageCollector<'a> {
    store: &'a Store,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct GcOptions {
    /// Stop once the store takes at most this many bytes. With `None`, all garbage is removed.
    pub max_size: Option<u64>,
    /// Only report what would be removed.
    pub dry_run: bool,
}

/// The result of a garbage collection. Sizes are disk usage, with shared files counted once.
#[derive(Debug)]
pub struct GcSummary {
    /// The removed objects, least recently used first.
    pub removed: Vec<StorePath>,
    /// The number of bytes that were freed.
    pub freed: u64,
    pub objects_left: usize,
    pub bytes_left: u64,
}

impl GcOptions {
    fn exceeds_limit(&self, bytes: u64) -> bool {
        self.max_size.is_some_and(|limit| bytes > limit)
    }
}

impl<'a> GarbageCollector<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store }
    }

    pub fn collect(&self, options: GcOptions) -> Result<GcSummary> {
        let store = self.store;
        let _removal_lock = store.locks.lock_removal()?;
        let mut inventory = Inventory::default();
        inventory.add_new_objects(store)?;
        let cache_items = CacheItem::list(store)?;
        let mut realisation_bytes = realisation_bytes(store)?;

        let registration_lock = store.locks.lock_registration()?;
        let pinning_lock = store.locks.lock_pinning()?;
        inventory.add_new_objects(store)?;
        let garbage = self.find_garbage(&inventory, options)?;
        let overhead_bytes = disk_usage::overhead(store);
        // The size of everything that is not an object.
        let mut other_bytes = overhead_bytes
            + realisation_bytes.values().sum::<u64>()
            + cache_items.iter().map(|item| item.bytes).sum::<u64>();
        let bytes_before =
            inventory.bytes() + other_bytes + sweep::leftover_bytes(store, &inventory)?;
        // An unpacked copy is several times as large as its snapshot and is quickly made again, so no
        // object is removed to make room for one.
        for path in &garbage {
            if inventory.remove_unpacked_copy(path) && !options.dry_run {
                files::remove(&store.unpacked_snapshot_path(path))?;
            }
        }
        let mut removed = Vec::new();
        for path in garbage {
            if options.max_size.is_some_and(|limit| inventory.bytes() + other_bytes <= limit) {
                break;
            }
            inventory.remove(&path);
            other_bytes = other_bytes.saturating_sub(realisation_bytes.remove(&path).unwrap_or(0));
            removed.push(path);
        }
        if !options.dry_run {
            unregister(store, &removed)?;
            sweep::remove_unused_blobs(store, &inventory)?;
        }
        drop(registration_lock);
        drop(pinning_lock);

        if !options.dry_run {
            sweep::remove_leftovers(store)?;
            other_bytes =
                (other_bytes + disk_usage::overhead(store)).saturating_sub(overhead_bytes);
        }
        let bytes_left = self.trim_caches(cache_items, inventory.bytes() + other_bytes, options)?;
        let freed = bytes_before.saturating_sub(bytes_left);
        Ok(GcSummary { removed, freed, objects_left: inventory.len(), bytes_left })
    }

    /// Returns the objects that no GC root keeps alive, in the order in which to remove them.
    fn find_garbage(&self, inventory: &Inventory, options: GcOptions) -> Result<Vec<StorePath>> {
        let gc_roots = GcRoots::new(self.store);
        let roots = if options.dry_run { gc_roots.list()? } else { gc_roots.list_and_prune()? };
        let groups = inventory.garbage(roots.keys());
        inventory.check_undamaged_outside(&groups)?;
        Ok(groups.into_iter().flat_map(|group| group.objects).collect())
    }

    /// Removes the expired items of `cache/`, and then the oldest items while the store is too
    /// large. Takes the store's size in bytes, and returns the new size.
    fn trim_caches(
        &self,
        mut items: Vec<CacheItem>,
        mut store_bytes: u64,
        options: GcOptions,
    ) -> Result<u64> {
        items.sort_by_key(|item| item.modified);
        // An item is a single file or a directory. Losing a file turns a cache hit into a miss, so
        // files are removed to make room only if emptying `cache/` would bring the store within the
        // limit. Directories, such as apt's lists, are removed even if it would not.
        let cache_bytes: u64 = items.iter().map(|item| item.bytes).sum();
        let can_reach_limit = !options.exceeds_limit(store_bytes.saturating_sub(cache_bytes));
        for item in items {
            let needs_room =
                options.exceeds_limit(store_bytes) && (can_reach_limit || item.is_directory);
            if (item.is_expired() || needs_room)
                && item.try_remove(self.store, options.dry_run, None)?
            {
                store_bytes = store_bytes.saturating_sub(item.bytes);
            }
        }
        Ok(store_bytes)
    }
}

/// Returns the disk usage of the realisations, each attributed to its first output.
fn realisation_bytes(store: &Store) -> Result<HashMap<StorePath, u64>> {
    let mut bytes = HashMap::new();
    for outputs in store.cache().realisations()?.into_values() {
        if let Some(first_output) = outputs.into_values().next() {
            *bytes.entry(first_output).or_default() += disk_usage::BLOCK_SIZE;
        }
    }
    Ok(bytes)
}
