//! Buffers the `.drv` files and other text files that an evaluation creates, so that they can be added
//! to the store in batches. Adding them one at a time would be much slower.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{iter, mem};

use store_core::{Result, Store, StorePath, TextObject};

/// The buffer is written to the store when it has this many files, so that a large graph does not
/// stay in memory.
const WRITE_BATCH_SIZE: usize = 16_384;
/// The number of files that one background thread looks up in the store while evaluation continues.
const LOOKUP_BATCH_SIZE: usize = 512;

/// Text files that have a store path, but may not be in the store yet.
#[derive(Default)]
pub(crate) struct PendingTexts {
    texts: Vec<TextObject>,
    /// The index of each file in `texts`.
    indices: HashMap<StorePath, usize>,
    /// One thread for each complete run of [`LOOKUP_BATCH_SIZE`] files, in order. A thread returns, for
    /// each of its files, whether the store already has the file.
    lookups: Vec<JoinHandle<Vec<bool>>>,
}

impl PendingTexts {
    /// Adds a file to the buffer unless it is there already, and returns its store path.
    pub(crate) fn add(&mut self, text: TextObject) -> StorePath {
        let path = text.path().clone();
        self.indices.entry(path.clone()).or_insert_with(|| {
            self.texts.push(text);
            self.texts.len() - 1
        });
        path
    }

    pub(crate) fn get(&self, path: &StorePath) -> Option<&TextObject> {
        self.indices.get(path).map(|index| &self.texts[*index])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Writes the buffer to the store if it is full. Otherwise starts a lookup if enough new files have
    /// accumulated.
    pub(crate) fn process_full_batch(&mut self, store: &Arc<Store>) -> Result<()> {
        if self.texts.len() >= WRITE_BATCH_SIZE {
            return self.write(store);
        }
        let not_looked_up = &self.texts[self.lookups.len() * LOOKUP_BATCH_SIZE..];
        if let Some(batch) = not_looked_up.get(..LOOKUP_BATCH_SIZE) {
            let paths: Vec<_> = batch.iter().map(|text| text.path().clone()).collect();
            let store = store.clone();
            self.lookups.push(thread::spawn(move || store.pin_all(&paths)));
        }
        Ok(())
    }

    /// Adds the buffered files to the store, and empties the buffer.
    pub(crate) fn write(&mut self, store: &Store) -> Result<()> {
        let Self { texts, lookups, .. } = mem::take(self);
        let in_store = lookups
            .into_iter()
            .flat_map(|lookup| lookup.join().expect("a lookup does not panic"))
            .chain(iter::repeat(false));
        let missing = texts.iter().zip(in_store).filter(|(_, is_in_store)| !is_in_store);
        store.add_texts(missing.map(|(text, _)| text))
    }
}
