//! Any run of adding, linking, using and collecting, beside a model that is two sets.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use proptest::prelude::*;
use proptest::sample::Index;
use store_core::{Collection, Store, StorePath, Text};

use crate::Temporary;

#[derive(Clone, Debug)]
enum Step {
    /// Few contents, so that objects share blobs.
    Add {
        contents: u8,
        references: Vec<Index>,
    },
    Link(u8, Index),
    Unlink(u8),
    /// A command starts, and uses an object.
    Start(Index),
    End,
    Collect(Option<u64>),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => (0..4_u8, prop::collection::vec(any::<Index>(), 0..3))
            .prop_map(|(contents, references)| Step::Add { contents, references }),
        2 => (0..3_u8, any::<Index>()).prop_map(|(link, object)| Step::Link(link, object)),
        1 => (0..3_u8).prop_map(Step::Unlink),
        1 => any::<Index>().prop_map(Step::Start),
        1 => Just(Step::End),
        2 => prop::option::of(0..200_000_u64).prop_map(Step::Collect),
    ]
}

fn check(steps: Vec<Step>) {
    let (top, folder) = (Temporary::new(), tempfile::tempdir().unwrap());
    let open = || Store::open(top.root()).unwrap();
    let mut objects: BTreeMap<StorePath, BTreeSet<StorePath>> = BTreeMap::new();
    let (mut links, mut commands) = (BTreeMap::new(), Vec::new());
    for (number, step) in steps.into_iter().enumerate() {
        let pick = |index: &Index| objects.keys().nth(index.index(objects.len().max(1))).cloned();
        match step {
            Step::Add { contents, references } => {
                let references: BTreeSet<_> = references.iter().filter_map(pick).collect();
                let text =
                    Text::new(&format!("n{number}"), vec![contents], references.clone()).unwrap();
                open().add_texts([&text]).unwrap();
                objects.insert(text.path().clone(), references);
            }
            Step::Link(link, index) => {
                let Some(object) = pick(&index) else { continue };
                open().link(&folder.path().join(link.to_string()), &object).unwrap();
                links.insert(link, object);
            }
            Step::Unlink(link) => {
                links.remove(&link).map(|_| fs::remove_file(folder.path().join(link.to_string())));
            }
            Step::Start(index) => {
                let (Some(object), store) = (pick(&index), open()) else { continue };
                assert!(store.contains(&object).unwrap());
                commands.push((store, object));
            }
            Step::End => drop(commands.pop()),
            Step::Collect(max_size) => {
                let mut pending: Vec<_> =
                    links.values().chain(commands.iter().map(|it| &it.1)).collect();
                let mut live = BTreeSet::new();
                while let Some(object) = pending.pop() {
                    pending.extend(objects[object].iter().filter(|_| !live.contains(object)));
                    live.insert(object.clone());
                }
                let collector = Store::open_to_look(top.root()).unwrap();
                let collected =
                    collector.collect_garbage(Collection { max_size, dry_run: false }).unwrap();
                objects.retain(|object, _| !collected.removed.contains(object));
                let left: BTreeSet<_> = collector.paths().unwrap().into_iter().collect();
                assert!(left.iter().eq(objects.keys()) && left.is_superset(&live));
                assert!(
                    left == live || max_size.is_some_and(|limit| collected.bytes_left <= limit)
                );
                assert_eq!(collector.verify(&Vec::from_iter(left), || ()).unwrap(), []);
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(24))]

    #[test]
    fn the_collector_takes_all_garbage_and_nothing_else(steps in prop::collection::vec(step(), 1..30)) {
        check(steps);
    }
}
