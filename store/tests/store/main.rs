//! The store on real folders.

mod derivations;
mod model;
mod objects;
mod odd_trees;
mod released;
mod roots;
mod transfer;

use std::ops::Deref;

use proptest::test_runner::{Config, RngSeed};
use store_core::{Store, files};

/// A store in a temporary folder.
struct Temporary(Store);

impl Temporary {
    fn new() -> Self {
        Self(Store::open(&tempfile::tempdir().unwrap().keep()).unwrap())
    }
}

impl Deref for Temporary {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        files::remove(self.0.root()).unwrap();
    }
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
