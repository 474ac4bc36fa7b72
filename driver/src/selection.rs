//! Which cases of which tests a command runs, and what the tests are called in its output.

use std::collections::{BTreeSet, HashMap};

use store_core::StorePath;

/// The choices that a command makes for individual tests. Both maps are keyed by the path of the
/// test's derivation. The default runs every case of every test.
#[derive(Clone, Debug, Default)]
pub struct TestSelection {
    /// The names of the cases to run, for the tests of which only some cases are to run. The result of
    /// such a test is not cached as a whole, so leave out a test if all of its cases are selected.
    pub cases: HashMap<StorePath, BTreeSet<String>>,
    /// The prefix of a test's lines of output, if it is to differ from the test's own name.
    pub labels: HashMap<StorePath, String>,
}
