//! Keeps the contents that the cache server has just served in memory, so that a popular file is served
//! without reading the store each time.
//!
//! A hit in this cache does not mark the object as used in the store. When a write overfills the store, the
//! least recently used objects are evicted, and a popular object could look like one of them. So the server
//! clears the whole cache after every write, and the next read of each object marks it as used again. The
//! server also clears the cache every second, because other commands may change the store.

use std::collections::HashMap;
use std::mem;

use parking_lot::Mutex;

use super::body::Content;
use super::error::RequestError;

const MAX_BYTES: usize = 16 << 20;
/// The limit on cached large files. Each of them holds a file descriptor.
const MAX_FILES: usize = 256;
/// The bytes that an entry is charged in addition to its name and its contents.
const ENTRY_OVERHEAD: usize = 128;

#[derive(Default)]
pub(super) struct ResponseCache(Mutex<CachedContents>);

#[derive(Default)]
struct CachedContents {
    by_name: HashMap<String, Content>,
    /// The memory that has been used since the cache was last cleared.
    bytes: usize,
    /// The number of large files that have been added since the cache was last cleared.
    files: usize,
    /// How often the cache has been cleared. If this changes during a read, that read may be out of date.
    generation: u64,
}

impl ResponseCache {
    /// Returns the cached contents for `name`. If there are none, calls `read` and caches what it returns.
    pub(super) fn get_or_read(
        &self,
        name: &str,
        read: impl FnOnce() -> Result<Content, RequestError>,
    ) -> Result<Content, RequestError> {
        let generation = {
            let cached = self.0.lock();
            if let Some(content) = cached.by_name.get(name) {
                return Ok(content.clone());
            }
            cached.generation
        };
        let content = read()?;

        let mut cached = self.0.lock();
        let mut bytes = cached.bytes;
        let mut files = cached.files;
        match &content {
            Content::Bytes(contents) => bytes += ENTRY_OVERHEAD + name.len() + contents.len(),
            Content::File(_) => files += 1,
        }
        if cached.generation == generation && bytes <= MAX_BYTES && files <= MAX_FILES {
            cached.bytes = bytes;
            cached.files = files;
            cached.by_name.insert(name.to_owned(), content.clone());
        }
        Ok(content)
    }

    /// Removes all entries. Call this after a write, and before the write is acknowledged to the client.
    pub(super) fn clear(&self) {
        let mut cached = self.0.lock();
        cached.generation += 1;
        cached.bytes = 0;
        cached.files = 0;
        let old_entries = mem::take(&mut cached.by_name);
        // Unmapping and closing the files takes time, so it happens after the lock is released.
        drop(cached);
        drop(old_entries);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(text: &'static str) -> Result<Content, RequestError> {
        Ok(Content::Bytes(text.into()))
    }

    #[test]
    fn contents_that_were_read_during_a_write_are_not_cached() {
        let cache = ResponseCache::default();
        let read_during_write = || {
            cache.clear();
            text("old")
        };
        cache.get_or_read("name", read_during_write).unwrap();
        assert_eq!(cache.get_or_read("name", || text("new")).unwrap().as_bytes(), b"new");
        assert_eq!(cache.get_or_read("name", || text("not read")).unwrap().as_bytes(), b"new");
    }
}
