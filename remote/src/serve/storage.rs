//! The cache server's access to its store, and the eviction that keeps the store under its size limit.
//!
//! A handle on the store normally *pins* every object that it has touched: the garbage collector leaves the
//! object alone until the handle is closed. A server with one such handle could never evict anything. So
//! the server reads through a handle that pins nothing, and writes through a second handle that it closes
//! every second.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use parking_lot::{Mutex, RwLock};
use store_builder::format_size;
use store_core::{GarbageCollector, GcOptions, Result, Store};

use super::error::RequestError;

/// The disk space that an object takes in addition to its contents: its metadata, its cache key, and the
/// rest of its last block.
const OBJECT_OVERHEAD: u64 = 16 << 10;
/// How often the store is measured again, because other commands may add to it.
const MEASURE_INTERVAL: Duration = Duration::from_secs(600);
/// After an eviction has failed to make room, no further eviction is tried for this long.
const EVICTION_RETRY_DELAY: Duration = Duration::from_secs(2);

pub(super) struct ServerStorage {
    /// The handle for reading, which pins nothing.
    pub reader: Store,
    /// The handle that provides scratch directories, in which uploads are received and unpacked. No object
    /// is read or registered through it, so it pins nothing either.
    pub scratch_store: Store,
    /// The handle for writing. It is opened on demand.
    writer: Mutex<Option<Arc<Store>>>,
    /// Writes hold this lock shared, and an eviction holds it exclusively. So when an eviction measures the
    /// store, no write is under way that has already been added to `estimated_size`.
    eviction: RwLock<LastEviction>,
    /// The limit on the size of the store, in bytes.
    pub max_size: u64,
    /// The size of the store when it was last measured, plus everything that has been written since.
    pub estimated_size: AtomicU64,
    pub evicted_objects: AtomicU64,
}

struct LastEviction {
    time: Instant,
    /// Whether the eviction failed to make the room that was needed.
    has_failed: bool,
}

impl ServerStorage {
    /// Opens the store, and evicts objects if it is larger than `max_size` bytes.
    pub(super) fn open(directory: &Path, max_size: u64) -> Result<Self> {
        let storage = Self {
            scratch_store: Store::open(directory)?,
            reader: Store::open_unpinned(directory)?,
            writer: Mutex::new(None),
            eviction: RwLock::new(LastEviction { time: Instant::now(), has_failed: false }),
            max_size,
            estimated_size: AtomicU64::new(0),
            evicted_objects: AtomicU64::new(0),
        };
        storage.evict_down_to(max_size)?;
        Ok(storage)
    }

    /// Makes room for `bytes` by evicting the least recently used objects, and then calls `add` with the
    /// handle for writing.
    pub(super) fn write<T>(
        &self,
        bytes: u64,
        add: impl FnOnce(&Store) -> Result<T>,
    ) -> Result<T, RequestError> {
        let bytes = bytes.saturating_add(OBJECT_OVERHEAD);
        if bytes > self.max_size {
            let message =
                format!("it is larger than the whole cache of {}", format_size(self.max_size));
            return Err(RequestError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let size_after_write =
            |size: u64| size.checked_add(bytes).filter(|size| *size <= self.max_size);
        let fits = || size_after_write(self.estimated_size.load(Ordering::Relaxed)).is_some();
        loop {
            let shared_lock = self.eviction.read();
            if self
                .estimated_size
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, size_after_write)
                .is_ok()
            {
                return Ok(add(&*self.writer()?)?);
            }
            drop(shared_lock);

            // Another thread may have made room while this one waited for the lock.
            let mut last_eviction = self.eviction.write();
            if !fits()
                && (!last_eviction.has_failed
                    || last_eviction.time.elapsed() > EVICTION_RETRY_DELAY)
            {
                // An eviction is slow, so it frees at least a tenth of the store.
                self.evict_down_to((self.max_size - bytes).min(self.max_size / 10 * 9))?;
                *last_eviction = LastEviction { time: Instant::now(), has_failed: !fits() };
            }
            if !fits() {
                let message = format!(
                    "there is no room: result links and running commands keep nearly all of the cache's {} in use",
                    format_size(self.max_size)
                );
                return Err(RequestError::new(StatusCode::INSUFFICIENT_STORAGE, message));
            }
        }
    }

    /// Calls `work` while nothing is evicted. An eviction reads the times of last use when it starts, so it
    /// would remove an object that is marked as used while it runs.
    pub(super) fn without_eviction<T>(&self, work: impl FnOnce() -> T) -> T {
        let _shared_lock = self.eviction.read();
        work()
    }

    /// Unpins the objects that have been written, and measures the store if that is due. Call this every second.
    pub(super) fn maintain(&self) -> Result<()> {
        // Closing takes time, and the newest objects stay pinned until it ends. An eviction that ran
        // meanwhile would remove objects that were used more recently than the pinned objects.
        self.without_eviction(|| self.close_writer());
        let is_due = self
            .eviction
            .try_read()
            .is_some_and(|last_eviction| last_eviction.time.elapsed() > MEASURE_INTERVAL);
        if is_due {
            let mut last_eviction = self.eviction.write();
            last_eviction.time = Instant::now();
            self.evict_down_to(self.max_size)?;
        }
        Ok(())
    }

    /// Returns the handle for writing. What is found or added through it stays pinned until the handle is
    /// dropped and [`close_writer`](Self::close_writer) has been called.
    fn writer(&self) -> Result<Arc<Store>> {
        let mut writer = self.writer.lock();
        match &*writer {
            Some(store) => Ok(store.clone()),
            None => Ok(writer.insert(Arc::new(Store::open(self.reader.directory())?)).clone()),
        }
    }

    fn close_writer(&self) {
        // Closing a store takes time, so it is dropped after the lock has been released.
        let writer = self.writer.lock().take();
        drop(writer);
    }

    /// Measures the store, and evicts objects until it is no larger than `target_size` or only pinned objects are left.
    fn evict_down_to(&self, target_size: u64) -> Result<()> {
        self.close_writer();
        let summary = GarbageCollector::new(&self.reader)
            .collect(GcOptions { max_size: Some(target_size), dry_run: false })?;
        self.estimated_size.store(summary.bytes_left, Ordering::Relaxed);
        self.evicted_objects.fetch_add(summary.removed.len() as u64, Ordering::Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use store_core::{GcRoots, StorePath, TextObject};

    use super::*;
    use crate::test_support::TestStore;

    const MAX_SIZE: u64 = 1 << 20;
    /// Three objects of this size fit into the store, and four do not.
    const OBJECT_SIZE: usize = 270 << 10;

    fn write_object(storage: &ServerStorage, number: u8) -> Result<StorePath, RequestError> {
        let text = TextObject::new("object", vec![number; OBJECT_SIZE], [].into()).unwrap();
        storage.write(OBJECT_SIZE as u64, |store| store.add_texts([&text]))?;
        Ok(text.path().clone())
    }

    #[test]
    fn objects_are_evicted_to_make_room_unless_a_link_keeps_them() {
        let store = TestStore::new();
        let storage = ServerStorage::open(store.directory(), MAX_SIZE).unwrap();
        let linked = write_object(&storage, 0).unwrap();
        GcRoots::new(&storage.reader).add_link(&store.temporary_path(), &linked).unwrap();
        for number in 1..8 {
            let object = write_object(&storage, number).unwrap();
            assert!(
                storage.reader.contains(&object).unwrap()
                    && storage.reader.contains(&linked).unwrap()
            );
            assert!(storage.reader.paths().unwrap().len() <= 3);
        }
        assert!(storage.evicted_objects.load(Ordering::Relaxed) >= 5);
    }

    #[test]
    fn a_write_is_refused_if_no_room_can_be_made() {
        let store = TestStore::new();
        let storage = ServerStorage::open(store.directory(), MAX_SIZE).unwrap();
        assert_eq!(
            storage.write(MAX_SIZE, |_| Ok(())).unwrap_err().status,
            StatusCode::PAYLOAD_TOO_LARGE
        );
        for number in 0..3 {
            let object = write_object(&storage, number).unwrap();
            GcRoots::new(&storage.reader).add_link(&store.temporary_path(), &object).unwrap();
        }
        assert_eq!(write_object(&storage, 3).unwrap_err().status, StatusCode::INSUFFICIENT_STORAGE);
    }
}
