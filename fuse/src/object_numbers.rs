//! Assigns a number to each store object that the kernel has seen in a *view*, a read-only file
//! system that shows a chosen set of objects. The number is the upper half of the FUSE node IDs of
//! the object's files. These numbers, and which root file system the guest has seen, are all that a
//! VM snapshot saves of a view.
//!
//! An object's number is a hash of its store path, or the next free number after that. A number is
//! never given to a second object, even after a snapshot is restored into a view that lacks the
//! first object. So a node ID that a guest has cached refers to the same file as before, or to
//! none.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use store_core::StorePath;

const STATE_HEADER: &[u8] = b"store exporter state 1\n";

/// An object's number. Zero is reserved for the top directories and the root file system.
pub(crate) type ObjectNumber = NonZeroU32;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct ObjectNumbers {
    /// The guest's root file system, once the kernel has learnt anything about it.
    pub(crate) seen_rootfs: Option<StorePath>,
    paths: BTreeMap<ObjectNumber, StorePath>,
    numbers: HashMap<StorePath, ObjectNumber>,
}

/// [`ObjectNumbers`] as a snapshot stores them, with each path as `HASH-NAME`.
#[derive(Serialize, Deserialize)]
struct SavedNumbers {
    seen_rootfs: Option<String>,
    objects: BTreeMap<ObjectNumber, String>,
}

impl ObjectNumbers {
    /// Returns an object's number, after assigning one if it has none yet.
    pub(crate) fn assign(&mut self, path: &StorePath) -> ObjectNumber {
        if let Some(&number) = self.numbers.get(path) {
            return number;
        }
        let mut number = preferred_number(path);
        while self.paths.contains_key(&number) {
            number = number.checked_add(1).unwrap_or(ObjectNumber::MIN);
        }
        self.paths.insert(number, path.clone());
        self.numbers.insert(path.clone(), number);
        number
    }

    pub(crate) fn path(&self, number: ObjectNumber) -> Option<&StorePath> {
        self.paths.get(&number)
    }

    /// Returns the object with the lowest number that is at least `start`.
    pub(crate) fn first_from(&self, start: u64) -> Option<(ObjectNumber, StorePath)> {
        let start = ObjectNumber::new(start.try_into().ok()?).unwrap_or(ObjectNumber::MIN);
        self.paths.range(start..).next().map(|(number, path)| (*number, path.clone()))
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let saved = SavedNumbers {
            seen_rootfs: self.seen_rootfs.as_ref().map(StorePath::to_basename),
            objects: self
                .paths
                .iter()
                .map(|(number, path)| (*number, path.to_basename()))
                .collect(),
        };
        postcard::to_extend(&saved, STATE_HEADER.to_vec()).expect("the state is plain data")
    }

    /// Returns `None` unless [`Self::encode`] could have produced `bytes`.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let saved: SavedNumbers = postcard::from_bytes(bytes.strip_prefix(STATE_HEADER)?).ok()?;
        let parse = |name: String| StorePath::from_basename(name.as_bytes()).ok();
        let mut decoded = Self::default();
        if let Some(name) = saved.seen_rootfs {
            decoded.seen_rootfs = Some(parse(name)?);
        }
        for (number, name) in saved.objects {
            let path = parse(name)?;
            decoded.paths.insert(number, path.clone());
            let has_two_numbers = decoded.numbers.insert(path, number).is_some();
            if has_two_numbers {
                return None;
            }
        }
        Some(decoded)
    }
}

/// Returns the number that an object gets unless another object already has it.
pub(crate) fn preferred_number(path: &StorePath) -> ObjectNumber {
    let hash = blake3::hash(path.to_basename().as_bytes());
    let prefix = *hash.as_bytes().first_chunk().expect("a hash has 32 bytes");
    ObjectNumber::new(u32::from_le_bytes(prefix)).unwrap_or(ObjectNumber::MIN)
}
