//! Tests the manual's examples of container images and Compose files. A registry on the loopback interface
//! stands in for Docker Hub.
//!
//! `manual.rs` says which code blocks each function receives.

use super::blocks::Block;
use crate::images::Registry;
use crate::support::{Project, Run, STORE, third_party_program};

pub(super) fn two_images_reach_each_other(spec: &Block) {
    let project = Project::with_packages();
    let _registry = Registry::with_official_images(&project, &["redis:8", "nginx:latest"]);
    project
        .write("sites/site.conf", "server { return 200 hello; }")
        .write("default.nix", &spec.text)
        .fetch();
    project.store(&["vm", "--rerun", "--backend", "container"]).succeeds();
    assert!(project.read("result/machines/cache/commands.log").contains("hello"));
}

pub(super) fn a_compose_file_runs_from_the_command_line_and_from_pytest(
    commands: &Block,
    test: &Block,
) {
    let project = Project::with_packages();
    let _registry = Registry::with_official_images(&project, &["redis:8"]);
    let service =
        "{ image: 'redis:8', ports: ['6379:6379'], healthcheck: { test: redis-cli ping } }";
    project.write("compose.yaml", format!("services:\n  cache: {service}\n"));
    let [init, run_test] = commands.lines();
    project.run_bash(init).succeeds();
    project.fetch();
    project.run_bash(run_test).succeeds();
    assert!(project.read("result/merged.log").contains("Ready to accept connections"));

    // Both copies of the test pass only if each has its own server.
    project.write("default.nix", "{ compose = ./compose.yaml; }");
    project.write("test_one.py", &test.text).write("test_two.py", &test.text);
    let mut pytest = project.program(third_party_program("python/bin/pytest"));
    pytest.env("STORE", STORE).env("PYTHONDONTWRITEBYTECODE", "1");
    pytest.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/driver/python"));
    let run =
        Run::of(pytest.args(["-p", "store_pytest.plugin", "--store-args=--offline"])).succeeds();
    assert!(run.stdout.contains("2 passed"), "{}", run.stdout);
}
