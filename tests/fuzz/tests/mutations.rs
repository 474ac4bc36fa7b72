//! Every fuzz target on its seeds, and on seeded mutations of them.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use store_fuzz::TARGETS;

#[derive(Clone, Debug)]
enum Mutation {
    Set(Index, u8),
    Remove(Index, usize),
    /// Puts a piece in a second place too.
    Repeat(Index, usize, Index),
}

fn mutation() -> impl Strategy<Value = Mutation> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(b"\0\xff\x7f./\n\"\\09".to_vec())];
    prop_oneof![
        4 => (any::<Index>(), byte).prop_map(|(at, byte)| Mutation::Set(at, byte)),
        1 => (any::<Index>(), 1..600_usize).prop_map(|(at, length)| Mutation::Remove(at, length)),
        1 => (any::<Index>(), 1..40_usize, any::<Index>()).prop_map(|(a, n, b)| Mutation::Repeat(a, n, b)),
    ]
}

fn mutate(bytes: &mut Vec<u8>, mutation: &Mutation) {
    // Archives are mostly padding.
    let places: Vec<_> =
        (0..bytes.len()).filter(|at| bytes[at.saturating_sub(7)..=*at] != [0; 8]).collect();
    let piece =
        |at: &Index, length: usize| *at.get(&places)..bytes.len().min(at.get(&places) + length);
    match mutation {
        _ if places.is_empty() => {}
        Mutation::Set(at, byte) => bytes[*at.get(&places)] = *byte,
        Mutation::Remove(at, length) => drop(bytes.drain(piece(at, *length))),
        Mutation::Repeat(from, length, to) => {
            let (copy, to) = (bytes[piece(from, *length)].to_vec(), *to.get(&places));
            bytes.splice(to..to, copy);
        }
    }
}

#[test]
fn each_parser_takes_its_seeds_and_survives_their_mutations() {
    for (name, target) in TARGETS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name);
        let mut seeds: Vec<_> = fs::read_dir(folder)
            .expect(name)
            .map(|it| fs::read(it.unwrap().path()).unwrap())
            .collect();
        seeds.sort();
        assert!(seeds.iter().all(|seed| target(seed)), "{name} refuses a seed");
        let config = Config {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let inputs = (prop::sample::select(seeds), prop::collection::vec(mutation(), 1..4));
        let outcome = TestRunner::new(config).run(&inputs, |(mut bytes, mutations)| {
            mutations.iter().for_each(|mutation| mutate(&mut bytes, mutation));
            target(&bytes);
            Ok(())
        });
        outcome.expect(name);
    }
}
