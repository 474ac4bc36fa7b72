//! A property test of the garbage collector. It runs random sequences of operations on a store, and
//! compares the result with a simple model of which objects are alive.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use proptest::prelude::*;
use proptest::sample::Index;
use store_core::{GarbageCollector, GcOptions, GcRoots, Store, StorePath, TextObject};

use crate::{TemporaryStore, assert_undamaged};

/// An operation on the store. Each `Index` selects one of the objects that exist at that time.
#[derive(Clone, Debug)]
enum StoreOperation {
    /// Adds an object. There are only a few different contents, so that objects share blobs.
    Add {
        contents: u8,
        references: Vec<Index>,
    },
    /// Points the GC root with this number at an object.
    Link(u8, Index),
    Unlink(u8),
    /// Opens the store as another command would, and pins an object.
    StartCommand(Index),
    /// Ends the command that was started last.
    EndCommand,
    /// Collects garbage, with an optional size limit.
    Collect(Option<u64>),
}

fn operation() -> impl Strategy<Value = StoreOperation> {
    prop_oneof![
        5 => (0..4_u8, prop::collection::vec(any::<Index>(), 0..3))
            .prop_map(|(contents, references)| StoreOperation::Add { contents, references }),
        2 => (0..3_u8, any::<Index>()).prop_map(|(link, object)| StoreOperation::Link(link, object)),
        1 => (0..3_u8).prop_map(StoreOperation::Unlink),
        1 => any::<Index>().prop_map(StoreOperation::StartCommand),
        1 => Just(StoreOperation::EndCommand),
        2 => prop::option::of(0..200_000_u64).prop_map(StoreOperation::Collect),
    ]
}

fn check(operations: Vec<StoreOperation>) {
    let temporary = TemporaryStore::new();
    let link_directory = tempfile::tempdir().unwrap();
    let link_path = |number: u8| link_directory.path().join(number.to_string());
    let open = || Store::open(temporary.directory()).unwrap();
    // The model: each object with its references, the GC roots, and the running commands.
    let mut objects: BTreeMap<StorePath, BTreeSet<StorePath>> = BTreeMap::new();
    let mut links = BTreeMap::new();
    let mut commands = Vec::new();
    for (number, operation) in operations.into_iter().enumerate() {
        let pick = |index: &Index| objects.keys().nth(index.index(objects.len().max(1))).cloned();
        match operation {
            StoreOperation::Add { contents, references } => {
                let references: BTreeSet<_> = references.iter().filter_map(pick).collect();
                let text =
                    TextObject::new(&format!("n{number}"), vec![contents], references.clone())
                        .unwrap();
                open().add_texts([&text]).unwrap();
                objects.insert(text.path().clone(), references);
            }
            StoreOperation::Link(link, index) => {
                let Some(object) = pick(&index) else { continue };
                GcRoots::new(&open()).add_link(&link_path(link), &object).unwrap();
                links.insert(link, object);
            }
            StoreOperation::Unlink(link) => {
                if links.remove(&link).is_some() {
                    fs::remove_file(link_path(link)).unwrap();
                }
            }
            StoreOperation::StartCommand(index) => {
                let Some(object) = pick(&index) else { continue };
                let store = open();
                assert!(store.contains(&object).unwrap());
                commands.push((store, object));
            }
            StoreOperation::EndCommand => drop(commands.pop()),
            StoreOperation::Collect(max_size) => {
                let mut pending: Vec<_> =
                    links.values().chain(commands.iter().map(|(_, pinned)| pinned)).collect();
                let mut live = BTreeSet::new();
                while let Some(object) = pending.pop() {
                    if live.insert(object.clone()) {
                        pending.extend(&objects[object]);
                    }
                }
                let store = Store::open_unpinned(temporary.directory()).unwrap();
                let summary = GarbageCollector::new(&store)
                    .collect(GcOptions { max_size, dry_run: false })
                    .unwrap();
                objects.retain(|object, _| !summary.removed.contains(object));
                let left: BTreeSet<_> = store.paths().unwrap().into_iter().collect();
                assert!(left.iter().eq(objects.keys()) && left.is_superset(&live));
                assert!(left == live || max_size.is_some_and(|limit| summary.bytes_left <= limit));
                assert_undamaged(&store);
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::fixed_seed(24))]

    #[test]
    fn gc_removes_all_garbage_and_nothing_else(operations in prop::collection::vec(operation(), 1..30)) {
        check(operations);
    }
}
