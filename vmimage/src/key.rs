//! Cache keys for VM snapshots and test results. A key is a hash of everything that the cached
//! value depends on, and is built by adding one input at a time.

use std::collections::BTreeSet;

use serde::Serialize;
use store_core::{Result, Store, StorePath, build_text_path};

use crate::mentioned_objects;

/// A BLAKE3 hash of a sequence of inputs. The default key has no inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheKey([u8; 32]);

impl CacheKey {
    /// Returns a key that depends on this key and on the JSON form of `input`.
    pub fn with(&self, input: &(impl Serialize + ?Sized)) -> Self {
        Self(blake3::keyed_hash(&self.0, json(input).as_bytes()).into())
    }

    /// Like [`Self::with`], but the key also depends on the contents of some store objects: the
    /// members of `objects` whose paths occur in `input`, and everything that those members refer
    /// to.
    ///
    /// The paths alone are not enough. An object that is rebuilt at the same path may have
    /// different contents, while a restored guest's page cache would still have the old bytes.
    pub fn with_contents(
        &self,
        store: &Store,
        objects: &BTreeSet<StorePath>,
        input: &(impl Serialize + ?Sized),
    ) -> Result<Self> {
        let text = json(input);
        let closure = store.closure(mentioned_objects(&text, objects))?;
        let digests = closure.iter().map(|object| Ok(store.info(object)?.digest));
        Ok(self.with(&text).with(&digests.collect::<Result<Vec<_>>>()?))
    }

    /// Returns the first 96 bits in hexadecimal, which is enough to tell one test's keys apart.
    pub fn short_hex(&self) -> String {
        blake3::Hash::from(self.0).to_hex()[..24].to_owned()
    }

    /// Returns the key as a store path, because the store's result cache uses store paths as its
    /// keys. No object has this path.
    pub fn path(&self) -> StorePath {
        build_text_path("key", &self.0, []).expect("the name is valid")
    }
}

fn json(input: &(impl Serialize + ?Sized)) -> String {
    serde_json::to_string(input).expect("the inputs of a key are plain data")
}
