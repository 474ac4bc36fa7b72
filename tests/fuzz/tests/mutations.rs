//! Runs every fuzz target on its seed inputs, and on random mutations of them. The random generator
//! has a fixed seed, so the test is repeatable. It needs no libFuzzer.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use store_fuzz::TARGETS;

/// One random edit of an input.
#[derive(Clone, Debug)]
enum Mutation {
    /// Overwrites one byte.
    Set(Index, u8),
    /// Removes up to this many bytes.
    Remove(Index, usize),
    /// Copies up to this many bytes from the first position, and inserts them at the second.
    Repeat(Index, usize, Index),
}

fn mutation() -> impl Strategy<Value = Mutation> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(b"\0\xff\x7f./\n\"\\09".to_vec())];
    prop_oneof![
        4 => (any::<Index>(), byte).prop_map(|(at, byte)| Mutation::Set(at, byte)),
        1 => (any::<Index>(), 1..600_usize).prop_map(|(at, length)| Mutation::Remove(at, length)),
        1 => (any::<Index>(), 1..40_usize, any::<Index>()).prop_map(|(from, length, to)| Mutation::Repeat(from, length, to)),
    ]
}

fn mutate(bytes: &mut Vec<u8>, mutation: &Mutation) {
    // Archives are mostly padding, so skip each position that ends a run of eight zero bytes.
    let positions: Vec<_> =
        (0..bytes.len()).filter(|at| bytes[at.saturating_sub(7)..=*at] != [0; 8]).collect();
    let range_at = |at: &Index, length: usize| {
        *at.get(&positions)..bytes.len().min(at.get(&positions) + length)
    };
    match mutation {
        _ if positions.is_empty() => {}
        Mutation::Set(at, byte) => bytes[*at.get(&positions)] = *byte,
        Mutation::Remove(at, length) => drop(bytes.drain(range_at(at, *length))),
        Mutation::Repeat(from, length, to) => {
            let copy = bytes[range_at(from, *length)].to_vec();
            let to = *to.get(&positions);
            bytes.splice(to..to, copy);
        }
    }
}

#[test]
fn each_parser_accepts_its_seeds_and_survives_their_mutations() {
    for (name, target) in TARGETS {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name);
        let mut seeds: Vec<_> = fs::read_dir(directory)
            .expect(name)
            .map(|entry| fs::read(entry.unwrap().path()).unwrap())
            .collect();
        seeds.sort();
        assert!(seeds.iter().all(|seed| target(seed)), "{name} rejects a seed");
        let config = Config {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let inputs = (prop::sample::select(seeds), prop::collection::vec(mutation(), 1..4));
        let result = TestRunner::new(config).run(&inputs, |(mut bytes, mutations)| {
            for mutation in &mutations {
                mutate(&mut bytes, mutation);
            }
            target(&bytes);
            Ok(())
        });
        result.expect(name);
    }
}
