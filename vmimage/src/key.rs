//! Names a snapshot, or a remembered result, by all that it depends on.

use std::collections::BTreeSet;

use serde::Serialize;
use store_core::{Result, Store, StorePath, build_text_path};

use crate::mentioned;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key([u8; 32]);

impl Key {
    /// The key of what depends on this, and on `part` as well.
    pub fn with(&self, part: &(impl Serialize + ?Sized)) -> Self {
        Self(blake3::keyed_hash(&self.0, json(part).as_bytes()).into())
    }

    /// Also on the contents of those `objects` that `part` mentions, and of all that they refer to.
    /// A path alone would not do: what is built again at the same path may differ, and a guest's
    /// page cache holds the old bytes.
    pub fn with_contents(
        &self,
        store: &Store,
        objects: &BTreeSet<StorePath>,
        part: &(impl Serialize + ?Sized),
    ) -> Result<Self> {
        let text = json(part);
        let closure = store.closure(mentioned(&text, objects))?;
        let digests = closure.iter().map(|object| Ok(store.info(object)?.digest));
        Ok(self.with(&text).with(&digests.collect::<Result<Vec<_>>>()?))
    }

    /// Returns the first 96 bits in hexadecimal, which tell the keys within one test apart.
    pub fn short(&self) -> String {
        blake3::Hash::from(self.0).to_hex()[..24].to_owned()
    }

    /// What stands for it among the store's realisations. No object has this path.
    pub fn path(&self) -> StorePath {
        build_text_path("key", &self.0, []).expect("the name is valid")
    }
}

fn json(part: &(impl Serialize + ?Sized)) -> String {
    serde_json::to_string(part).expect("the parts of a key are plain data")
}
