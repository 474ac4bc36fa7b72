//! Runs the system tests in `examples/`, and checks that the manual lists them. Each example runs
//! twice: with a cold boot, and restored from a snapshot.

use std::fs;

use crate::snapshots::start_methods;
use crate::support::Project;

/// The examples that run by default. Most others take a minute or more each. The `greet` example
/// has its own tests in `greet.rs`.
const QUICK_EXAMPLES: [&str; 2] = ["durability", "race"];

#[test]
fn quick_examples_pass_both_cold_and_restored() {
    for name in QUICK_EXAMPLES {
        check_example_passes(name);
    }
}

#[test]
#[ignore = "it takes an hour under emulation; run it with scripts/test --all"]
fn slow_examples_pass_both_cold_and_restored() {
    for name in example_names() {
        if !QUICK_EXAMPLES.contains(&name.as_str()) {
            check_example_passes(&name);
        }
    }
}

#[test]
fn the_manual_lists_every_example_of_the_example_set() {
    let set = concat!("builtins.attrNames (import ", env!("CARGO_MANIFEST_DIR"), "/examples)");
    let names = Project::with_packages().store(&["eval", "--json", set]).succeeds().json();
    for name in names.as_array().unwrap().iter().map(|name| name.as_str().unwrap()) {
        assert!(example_names().iter().any(|example| example == name), "{name}");
        let row = format!("| [{name}](../../examples/{name}/default.nix) |");
        assert!(include_str!("../../docs/getting-started/examples.md").contains(&row), "{name}");
    }
}

/// Returns the names of the directories in `examples/` that have a `default.nix`.
fn example_names() -> Vec<String> {
    let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap().flatten();
    let specs = entries.filter(|entry| entry.path().join("default.nix").is_file());
    specs.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

/// Checks that an example passes with a cold boot, and again when restored from a snapshot.
fn check_example_passes(name: &str) {
    let project = Project::with_packages();
    project.copy_example(name);
    project.fetch();
    let run = |flag| start_methods(&project.store(&["vm", "--json", flag]).succeeds());
    // Only the first start is checked. Later starts may be restarts or boots from a disk.
    assert_eq!(run("--cold")[0], "cold", "{name}");
    assert_ne!(run("--rerun")[0], "cold", "{name}");
}
