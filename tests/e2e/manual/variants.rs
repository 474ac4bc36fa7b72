//! Tests the manual's examples of variants, of rebuilt Debian packages and of coverage. A *variant*
//! is another way to build a package, for example with a sanitizer.
//!
//! `manual.rs` says which code blocks each function receives.

use std::process::Command;

use serde_json::Value;

use super::blocks::Block;
use super::output::assert_shows;
use crate::support::{Project, Run};

pub(super) fn sanitizers_and_a_replacement_change_the_packages(commands: &Block) {
    let [_, with_sanitizers, with_replacement] = commands.lines();
    let project = Project::with_packages();
    project.copy_project("variants");
    project.fetch_with(&["--variant", "asan=libfoo", "--variant", "ubsan=libfoo,server"]);
    project.fetch();

    project.run_bash(with_sanitizers).fails(1, &[]);
    for (case, finding) in [
        ("library-heap", "…heap-use-after-free…"),
        ("library-overflow", "…foo.c:…signed integer overflow…"),
        ("server-overflow", "…server.c:…signed integer overflow…"),
    ] {
        let log = project.read(&format!("result/cases/{case}/machines/machine/sanitizers.log"));
        assert_shows(finding, &log);
    }

    // Without the sanitizers, the same faults go unnoticed.
    project.run_bash(with_replacement).succeeds();
    assert_shows("patched foo", &project.read("result/script.log"));
}

pub(super) fn programs_built_elsewhere_are_measured(options: &Block) {
    let project = Project::with_packages();
    project.copy_project("built-elsewhere");
    project.write("objects.nix", options.as_module()).shell("mkdir -p bin target/debug");
    for (source, program) in [("server.rs", "bin/server"), ("client.rs", "target/debug/client")] {
        let mut rustc = Command::new("rustc");
        rustc.args(["-Cinstrument-coverage", "-o"]).arg(project.path(program));
        Run::of(rustc.arg(project.path(source))).succeeds();
    }
    project.store(&["vm"]).succeeds();
    // In each program, line 2 has run once.
    let tracefile = project.read("result/coverage/lcov.info");
    assert_shows("SF:client.rs\nDA:2,1…\nSF:server.rs\nDA:2,1…", &tracefile);
}

/// One build of nginx serves all these examples, since patches and variants combine.
pub(super) fn nginx_is_rebuilt_with_a_patch_a_variant_and_coverage(
    from_source: &Block,
    own_variant: &Block,
    commands: &Block,
    with_threshold: &Block,
) {
    let [with_coverage, _, _] = commands.lines();
    let project = Project::with_packages();
    project.copy_project("variants");
    project.copy_project("nginx");
    project
        .write("from-source.nix", from_source.as_module())
        .write("chatty.nix", &own_variant.text);
    project.fetch_with(&["--coverage", "libfoo,nginx"]);

    project.run_bash(with_coverage).succeeds();
    assert_shows("chatty foo\npatched nginx\nchatty nginx", &project.read("result/script.log"));
    let report: Value =
        serde_json::from_str(&project.read("result/coverage/coverage.json")).unwrap();
    let packages = report["packages"].as_array().unwrap();
    assert_eq!(packages.len(), 2, "{packages:?}");
    assert!(
        packages.iter().all(|package| package["lines"]["hit"].as_u64() > Some(0)),
        "{packages:?}"
    );

    let long_form = with_coverage.split_once("# the same as ").unwrap().1;
    let same = project.run_bash(&format!("store vm {long_form}")).succeeds();
    assert_shows("…passed (remembered)…", &same.stdout);

    // The test only runs `nginx -v`, which covers far less than the example's threshold of 80%.
    project.run_bash(&with_threshold.text).fails(1, &["80"]);
}
