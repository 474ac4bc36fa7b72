//! Collects garbage, beside any number of commands that use the store.
//!
//! A command pins each object before it relies on it. The collector keeps all from pinning and
//! registering only while it decides, and removes records and blobs; it reads before that, and
//! removes the objects' files after it. It needs no room on the disk.

mod inventory;
mod roots;
mod sweep;

use std::collections::BTreeMap;

use self::inventory::Inventory;
pub use self::roots::Holder;
use crate::store::damaged;
use crate::{Result, Store, StorePath};

#[derive(Clone, Copy, Debug, Default)]
pub struct Collection {
    /// Stop once the root takes no more bytes than this. Without it, all garbage goes.
    pub max_size: Option<u64>,
    /// Only say what would go.
    pub dry_run: bool,
}

/// Sizes are those on the disk, with each content counted once.
#[derive(Debug)]
pub struct Collected {
    /// The least recently used comes first.
    pub removed: Vec<StorePath>,
    pub freed: u64,
    pub objects_left: usize,
    pub bytes_left: u64,
}

impl Store {
    pub fn collect_garbage(
        &self,
        Collection { max_size, dry_run }: Collection,
    ) -> Result<Collected> {
        let _removal = self.lock_removal()?;
        let mut inventory = Inventory::default();
        inventory.update(self)?;
        let mut caches = self.caches()?;
        let mut realised = self.bytes_of_realisations()?;

        let locks = (self.lock_registration()?, self.lock_pins()?);
        inventory.update(self)?;
        let garbage = inventory.garbage(self.find_roots(!dry_run)?.keys());
        if let Some(path) = inventory.damaged().find(|path| !garbage.contains(path)) {
            return Err(damaged(path, "its record cannot be read, so what it needs is not known"));
        }
        let bookkeeping = self.bytes_of_bookkeeping();
        let mut rest =
            bookkeeping + realised.values().chain(caches.iter().map(|it| &it.bytes)).sum::<u64>();
        let before = inventory.bytes() + rest + self.bytes_of_leftovers(&inventory)?;
        let is_over = |bytes: u64| max_size.is_some_and(|limit| bytes > limit);
        let mut removed = Vec::new();
        for path in garbage {
            if max_size.is_some() && !is_over(inventory.bytes() + rest) {
                break;
            }
            inventory.remove(&path);
            rest = rest.saturating_sub(realised.remove(&path).unwrap_or(0));
            removed.push(path);
        }
        if !dry_run {
            self.unregister(&removed)?;
            self.sweep_blobs(&inventory)?;
        }
        drop(locks);

        if !dry_run {
            self.sweep_leftovers()?;
            rest = (rest + self.bytes_of_bookkeeping()).saturating_sub(bookkeeping);
        }
        caches.sort_by_key(|cache| cache.modified);
        // Notes keep results hits, and so go only if that meets the limit.
        let all_caches: u64 = caches.iter().map(|cache| cache.bytes).sum();
        let is_hopeless = is_over((inventory.bytes() + rest).saturating_sub(all_caches));
        for cache in caches {
            let is_in_the_way =
                is_over(inventory.bytes() + rest) && !(is_hopeless && cache.is_note());
            let is_due = cache.is_stale() || is_in_the_way;
            if is_due && self.remove_cache(&cache, dry_run)? {
                rest = rest.saturating_sub(cache.bytes);
            }
        }
        let bytes_left = inventory.bytes() + rest;
        let (freed, objects_left) = (before.saturating_sub(bytes_left), inventory.len());
        Ok(Collected { removed, freed, objects_left, bytes_left })
    }

    /// The objects that are kept for their own sake, each with what keeps it.
    pub fn roots(&self) -> Result<BTreeMap<StorePath, Vec<Holder>>> {
        self.find_roots(false)
    }
}
