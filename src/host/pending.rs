//! Derivations and other texts that evaluation has made. They go to the store in batches.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use store_core::{Result, Store, StorePath, Text};

/// So many are written at once, so that a large graph does not stay in memory.
const BATCH: usize = 16_384;
/// So many are looked for at once, while evaluation goes on.
const LOOK: usize = 512;

#[derive(Default)]
pub(super) struct Pending {
    texts: Vec<Text>,
    positions: HashMap<StorePath, usize>,
    /// Whether the store has them already, for the first of the texts.
    looks: Vec<JoinHandle<Vec<bool>>>,
}

impl Pending {
    pub(super) fn add(&mut self, text: Text) -> StorePath {
        let path = text.path().clone();
        self.positions.entry(path.clone()).or_insert_with(|| {
            self.texts.push(text);
            self.texts.len() - 1
        });
        path
    }

    pub(super) fn get(&self, path: &StorePath) -> Option<&Text> {
        self.positions.get(path).map(|position| &self.texts[*position])
    }

    pub(super) fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Does what there are enough texts for.
    pub(super) fn keep_up(&mut self, store: &Arc<Store>) -> Result<()> {
        if self.texts.len() >= BATCH {
            return self.write(store);
        }
        if let Some(texts) = self.texts[self.looks.len() * LOOK..].get(..LOOK) {
            let paths: Vec<_> = texts.iter().map(|text| text.path().clone()).collect();
            let store = store.clone();
            self.looks.push(thread::spawn(move || store.keep_each(&paths)));
        }
        Ok(())
    }

    pub(super) fn write(&mut self, store: &Store) -> Result<()> {
        let Self { texts, looks, .. } = std::mem::take(self);
        let found = looks.into_iter().flat_map(|look| look.join().expect("looking does not panic"));
        let texts = texts.iter().zip(found.chain(iter::repeat(false)));
        store.add_texts(texts.filter(|(_, is_found)| !is_found).map(|(text, _)| text))
    }
}
