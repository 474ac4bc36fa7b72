//! Runs the system tests in `examples/`, and checks that the manual lists them. Each example runs
//! twice: with a cold boot, and with its machines restored from snapshots of that boot.

use std::collections::BTreeSet;
use std::fs;

use crate::images::Registry;
use crate::snapshots::start_methods;
use crate::support::Project;

/// Defines one test for each example, and lists the tests' names in `TEST_NAMES`. The `slow` tests
/// are ignored by default.
macro_rules! example_tests {
    (quick: $($quick:ident),*; slow: $($slow:ident),*;) => {
        const TEST_NAMES: &[&str] = &[$(stringify!($quick),)* $(stringify!($slow),)*];
        $(
            #[test]
            fn $quick() {
                check_example_passes(&example_name(stringify!($quick)));
            }
        )*
        $(
            #[test]
            #[ignore = "it takes minutes under emulation; run it with scripts/test --all"]
            fn $slow() {
                check_example_passes(&example_name(stringify!($slow)));
            }
        )*
    };
}

example_tests! {
    quick: durability, empty, openssh, race;
    slow: compose, coverage, database, deb, desktop, installation, kernel_coverage, nfs, proxy, quake3,
        replication, subversion, trac, transmission;
}

#[test]
fn every_example_has_a_test() {
    let mut tested: BTreeSet<String> = TEST_NAMES.iter().copied().map(example_name).collect();
    // The tests of this example are in `greet.rs`.
    tested.insert("greet".to_owned());
    assert_eq!(tested, example_names(), "the lists in {} do not match examples/", file!());
}

/// The example set is `examples/default.nix`, which `store vm examples` runs.
#[test]
fn the_manual_lists_every_example_of_the_example_set() {
    let set = concat!("builtins.attrNames (import ", env!("CARGO_MANIFEST_DIR"), "/examples)");
    let names = Project::with_packages().store(&["eval", "--json", set]).succeeds().json();
    for name in names.as_array().unwrap().iter().map(|name| name.as_str().unwrap()) {
        assert!(example_names().contains(name), "{name}");
        let row = format!("| [{name}](../../examples/{name}/default.nix) |");
        assert!(include_str!("../../docs/getting-started/examples.md").contains(&row), "{name}");
    }
}

/// Returns the name of the example that a test runs. A test's name has `_` in place of `-`.
fn example_name(test_name: &str) -> String {
    test_name.replace('_', "-")
}

/// Returns the names of the directories in `examples/` that have a `default.nix`.
fn example_names() -> BTreeSet<String> {
    let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap().flatten();
    let specs = entries.filter(|entry| entry.path().join("default.nix").is_file());
    specs.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

/// Checks that an example passes with a cold boot, and again when restored from a snapshot.
fn check_example_passes(name: &str) {
    let project = Project::with_packages();
    project.copy_example(name);
    let _registry = if name == "compose" {
        Some(Registry::with_official_images(&project, &["postgres:17", "python:3.13-slim"]))
    } else {
        None
    };
    project.fetch();
    let run = |flag| start_methods(&project.store(&["vm", "--json", flag]).succeeds());
    // Only the first start of a machine is checked. A later start may be a restart or a boot from a
    // disk, and neither uses a snapshot.
    assert_eq!(run("--cold")[0], "cold", "{name}");
    assert_ne!(run("--rerun")[0], "cold", "{name}");
}
