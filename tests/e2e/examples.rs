//! The examples, each booted from nothing and then restored.

use std::fs;

use crate::snapshots::starts;
use crate::support::Project;

/// Most others take a minute or more each. `greet` has tests of its own.
const QUICK: [&str; 2] = ["durability", "race"];

#[test]
fn the_quick_ones_pass_both_cold_and_restored() {
    QUICK.into_iter().for_each(passes);
}

#[test]
#[ignore = "it takes an hour under emulation; run it with scripts/test --all"]
fn the_others_pass_both_cold_and_restored() {
    all().iter().map(String::as_str).filter(|name| !QUICK.contains(name)).for_each(passes);
}

#[test]
fn the_manual_has_a_row_for_each_of_the_set() {
    let set = concat!("builtins.attrNames (import ", env!("CARGO_MANIFEST_DIR"), "/examples)");
    let names = Project::with_packages().store(&["eval", "--json", set]).succeeds().json();
    for name in names.as_array().unwrap().iter().map(|it| it.as_str().unwrap()) {
        assert!(all().iter().any(|it| it == name), "{name}");
        let row = format!("| [{name}](../../examples/{name}/default.nix) |");
        assert!(include_str!("../../docs/getting-started/examples.md").contains(&row), "{name}");
    }
}

fn all() -> Vec<String> {
    let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap().flatten();
    let specs = entries.filter(|entry| entry.path().join("default.nix").is_file());
    specs.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

fn passes(name: &str) {
    let project = Project::with_packages();
    project.copy_example(name);
    project.fetch();
    let run = |flag| starts(&project.store(&["vm", "--json", flag]).succeeds());
    // A machine that is started again, or from a disk, comes later.
    assert_eq!(run("--cold")[0], "cold", "{name}");
    assert_ne!(run("--rerun")[0], "cold", "{name}");
}
