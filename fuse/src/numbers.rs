//! The numbers of the objects that one kernel has seen: all the state that a view has.
//!
//! An object's number is a hash of its store path, or the next free one after that. A number is
//! never given to a second object, even after a restore into a view that lacks the first, so an ID
//! that a guest has kept leads to the same file or to none.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use store_core::StorePath;

const MAGIC: &[u8] = b"store exporter state 1\n";

/// The upper half of a node ID. Zero is for the top folders and the root.
pub(crate) type Number = NonZeroU32;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Numbers {
    /// The root, once the kernel has learnt anything about it.
    pub(crate) root: Option<StorePath>,
    paths: BTreeMap<Number, StorePath>,
    numbers: HashMap<StorePath, Number>,
}

/// [`Numbers`] in a snapshot, with base names for paths.
#[derive(Serialize, Deserialize)]
struct Saved {
    root: Option<String>,
    objects: BTreeMap<Number, String>,
}

impl Numbers {
    pub(crate) fn assign(&mut self, path: &StorePath) -> Number {
        if let Some(&number) = self.numbers.get(path) {
            return number;
        }
        let mut number = preferred(path);
        while self.paths.contains_key(&number) {
            number = number.checked_add(1).unwrap_or(Number::MIN);
        }
        self.paths.insert(number, path.clone());
        self.numbers.insert(path.clone(), number);
        number
    }

    pub(crate) fn path(&self, number: Number) -> Option<&StorePath> {
        self.paths.get(&number)
    }

    /// The object with the lowest number that is at least `start`.
    pub(crate) fn first_from(&self, start: u64) -> Option<(Number, StorePath)> {
        let start = Number::new(start.try_into().ok()?).unwrap_or(Number::MIN);
        self.paths.range(start..).next().map(|(number, path)| (*number, path.clone()))
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let objects = self.paths.iter().map(|(number, path)| (*number, path.to_basename()));
        let root = self.root.as_ref().map(StorePath::to_basename);
        let saved = Saved { root, objects: objects.collect() };
        postcard::to_extend(&saved, MAGIC.to_vec()).expect("the state is plain data")
    }

    /// `None` unless the bytes are as [`Self::encode`] makes them.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let saved: Saved = postcard::from_bytes(bytes.strip_prefix(MAGIC)?).ok()?;
        let parse = |name: String| StorePath::from_basename(name.as_bytes());
        let mut decoded = Self { root: saved.root.map(parse).transpose().ok()?, ..Self::default() };
        for (number, name) in saved.objects {
            let path = parse(name).ok()?;
            decoded.paths.insert(number, path.clone());
            decoded.numbers.insert(path, number);
        }
        (decoded.numbers.len() == decoded.paths.len()).then_some(decoded)
    }
}

/// The number that an object gets unless another has it.
pub(crate) fn preferred(path: &StorePath) -> Number {
    let [a, b, c, d, ..] = *blake3::hash(path.to_basename().as_bytes()).as_bytes();
    Number::new(u32::from_le_bytes([a, b, c, d])).unwrap_or(Number::MIN)
}
