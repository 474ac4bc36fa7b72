//! The server's hold on the store, and the limit on its size.
//!
//! A command keeps all that it has touched from the collector, which a server must not do for long.
//! So it reads without keeping, and writes through a lease that it soon gives up.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use store_builder::size;
use store_core::{Collection, Result, Store};

use super::Refusal;
use crate::held;

/// What an object takes on the disk besides its bytes: a record, a key, and the rest of a block.
const OVERHEAD: u64 = 16 << 10;
/// How often the store is counted again, since other commands may add to it.
const RECOUNT: Duration = Duration::from_secs(600);
/// A collection that has failed to make room is not tried again sooner.
const RETRY: Duration = Duration::from_secs(2);

pub(super) struct Keeper {
    pub reader: Store,
    /// Only for scratch folders, so it keeps nothing.
    pub spool: Store,
    lease: Mutex<Option<Arc<Store>>>,
    /// Writes share it, so that a count sees all that `size` has had added.
    writing: RwLock<Count>,
    pub limit: u64,
    pub size: AtomicU64,
    pub evicted: AtomicU64,
}

struct Count {
    time: Instant,
    was_in_vain: bool,
}

impl Keeper {
    pub(super) fn open(root: &Path, limit: u64) -> Result<Self> {
        let (spool, reader) = (Store::open(root)?, Store::open_to_look(root)?);
        let writing = RwLock::new(Count { time: Instant::now(), was_in_vain: false });
        let (lease, size, evicted) = Default::default();
        let keeper = Self { reader, spool, lease, writing, limit, size, evicted };
        keeper.collect(limit)?;
        keeper.reader.complete_index().map(|()| keeper)
    }

    /// What is found or added through it stays until it is dropped, and a second longer.
    fn lease(&self) -> Result<Arc<Store>> {
        match &mut *held(&self.lease) {
            Some(store) => Ok(store.clone()),
            empty => Ok(empty.insert(Arc::new(Store::open(self.reader.root())?)).clone()),
        }
    }

    /// Makes room for `bytes`, by removing what was least recently used, and then calls `add`.
    pub(super) fn write<T>(
        &self,
        bytes: u64,
        add: impl FnOnce(&Store) -> Result<T>,
    ) -> Result<T, Refusal> {
        let bytes = bytes.saturating_add(OVERHEAD);
        let with = |size: u64| size.checked_add(bytes).filter(|size| *size <= self.limit);
        if bytes > self.limit {
            let problem = format!("it is larger than the whole cache of {}", size(self.limit));
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, problem));
        }
        loop {
            let shared = self.writing.read().unwrap_or_else(PoisonError::into_inner);
            if self.size.fetch_update(Ordering::Relaxed, Ordering::Relaxed, with).is_ok() {
                return Ok(add(&*self.lease()?)?);
            }
            drop(shared);
            let mut count = self.writing.write().unwrap_or_else(PoisonError::into_inner);
            let fits = || with(self.size.load(Ordering::Relaxed)).is_some();
            if !fits() && (!count.was_in_vain || count.time.elapsed() > RETRY) {
                // A count takes time, so it is to last for a while.
                self.collect((self.limit - bytes).min(self.limit / 10 * 9))?;
                *count = Count { time: Instant::now(), was_in_vain: !fits() };
            }
            if !fits() {
                let problem =
                    format!("links and running commands keep nearly all of {}", size(self.limit));
                return Err(Refusal::new(StatusCode::INSUFFICIENT_STORAGE, problem));
            }
        }
    }

    /// Calls `work` while nothing is evicted. An eviction reads the times of last use when it
    /// starts, so it would remove an object that is marked as used while it runs.
    pub(super) fn without_eviction<T>(&self, work: impl FnOnce() -> T) -> T {
        let _shared = self.writing.read().unwrap_or_else(PoisonError::into_inner);
        work()
    }

    pub(super) fn tidy(&self) -> Result<()> {
        self.end_lease();
        if self.writing.try_read().is_ok_and(|count| count.time.elapsed() > RECOUNT) {
            let mut count = self.writing.write().unwrap_or_else(PoisonError::into_inner);
            count.time = Instant::now();
            self.collect(self.limit)?;
        }
        Ok(())
    }

    fn collect(&self, target: u64) -> Result<()> {
        self.end_lease();
        let collected =
            self.reader.collect_garbage(Collection { max_size: Some(target), dry_run: false })?;
        self.size.store(collected.bytes_left, Ordering::Relaxed);
        self.evicted.fetch_add(collected.removed.len() as u64, Ordering::Relaxed);
        Ok(())
    }

    fn end_lease(&self) {
        let old = held(&self.lease).take();
        drop(old);
    }
}
