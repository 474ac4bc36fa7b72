//! Tests the manual's examples for Cargo, npm, Go and Python projects, and for `store run --vm`.
//!
//! `manual.rs` says which code blocks each function receives.

use std::path::Path;

use super::blocks::Block;
use crate::support::{Project, Run, third_party_program};

/// Runs a spec in a project that has `files`. Before that, it checks that `store init` starts the same program.
fn check_spec(spec: &Block, files: &[(&str, &str)]) {
    let project = Project::with_packages();
    for (name, text) in files {
        project.write(name, text);
    }
    if let Some((_, program)) = spec.text.split_once("jobs.api.exec") {
        project.store(&["init"]).succeeds();
        assert!(project.read("default.nix").contains(program.lines().next().unwrap()));
    }
    project.write("default.nix", &spec.text).with_mirror(&["vm", "--backend", "container"]);
}

pub(super) fn the_spec_of_the_nix_page_passes(spec: &Block) {
    check_spec(spec, &[]);
}

pub(super) fn a_rust_server_answers(spec: &Block) {
    let main = r#"use std::io::{Read, Write};
    fn main() {
        for mut client in std::net::TcpListener::bind("0.0.0.0:8080").unwrap().incoming().flatten() {
            let _ = client.read(&mut [0; 4096]).and_then(|_| client.write(b"HTTP/1.0 200 OK\r\n\r\n"));
        }
    }"#;
    let manifest = "package = { name = 'api', edition = '2021' }";
    let lock = "version = 4\n\n[[package]]\nname = \"api\"\nversion = \"0.0.0\"\n";
    check_spec(spec, &[("Cargo.toml", manifest), ("Cargo.lock", lock), ("src/main.rs", main)]);
}

pub(super) fn a_python_server_answers(spec: &Block) {
    let manifest = "project = { name = 'api', version = '1', scripts.api = 'api:main' }
        build-system = { requires = [], build-backend = 'setuptools.build_meta' }";
    let main = "from http.server import *\ndef main(): HTTPServer(('', 8080), SimpleHTTPRequestHandler).serve_forever()";
    check_spec(spec, &[("pyproject.toml", manifest), ("api.py", main)]);
}

pub(super) fn a_node_server_answers(spec: &Block) {
    let files = [
        ("package.json", r#"{ "name": "api", "scripts": { "start": "node main.js" } }"#),
        ("package-lock.json", r#"{ "lockfileVersion": 3, "packages": { "": { "name": "api" } } }"#),
        ("main.js", "require('http').createServer((_, response) => response.end()).listen(8080)"),
    ];
    check_spec(spec, &files);
}

pub(super) fn a_go_server_answers(spec: &Block) {
    let main = r#"package main; import "net/http"; func main() { http.ListenAndServe(":8080", http.FileServer(http.Dir("/"))) }"#;
    check_spec(
        spec,
        &[("go.mod", "module example.org/api\ngo 1.22"), ("main.go", &main.replace("; ", "\n"))],
    );
}

pub(super) fn a_guest_creates_a_bridge(command: &Block) {
    let project = Project::with_packages();
    project.with_mirror(&["run", "-p", "iproute2", "true"]);
    project.run_bash(&command.text).succeeds();
}

/// Each test of the crate needs root, and would see the other's device if they shared a machine.
const CRATE: &str = r#"fn use_root() {
    let script = "test $(uname -n) = machine && mknod /mnt/device c 1 3";
    assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
}
#[test] fn one() { use_root() }
#[test] fn two() { use_root() }
#[test] fn fails() { panic!("on purpose") }"#;

/// Creates a crate whose runner is `settings`, and runs Cargo with `arguments`.
fn run_cargo(project: &Project, settings: &Block, arguments: &str) -> Run {
    project.write(
        "Cargo.toml",
        "package = { name = 'a', edition = '2021' }\nlib.doctest = false\n[workspace]",
    );
    project.write("src/lib.rs", CRATE).write(".cargo/config.toml", &settings.text);
    let toolchain = Path::new(env!("CARGO")).parent().unwrap().display();
    project.run_bash(&format!("PATH=$PATH:{toolchain}; {} {arguments}", env!("CARGO")))
}

pub(super) fn cargo_test_runs_in_a_guest(settings: &Block) {
    let run = run_cargo(&Project::with_packages(), settings, "test -- --skip two").fails(101, &[]);
    assert!(
        run.stdout.contains("1 passed; 1 failed") && run.stdout.contains("on purpose"),
        "{}",
        run.stdout
    );
}

pub(super) fn nextest_and_go_test_give_each_test_a_fresh_guest(
    settings: &Block,
    go_command: &Block,
) {
    let project = Project::with_packages();
    let nextest = third_party_program("conda/bin/cargo-nextest");
    project.shell(&format!("mkdir -p ../.cargo/bin; ln -s {} ../.cargo/bin", nextest.display()));
    run_cargo(&project, settings, "nextest run --no-fail-fast").fails(100, &["2 passed, 1 failed"]);

    let test = r#"package a
import ("os"; "syscall"; "testing")
func TestRoot(t *testing.T) {
	name, _ := os.Hostname()
	if name != "machine" { t.Fatal(name) }
	if err := syscall.Mount("none", "/mnt", "tmpfs", 0, ""); err != nil { t.Fatal(err) }
	if _, err := syscall.NetlinkRIB(syscall.RTM_GETLINK, syscall.AF_UNSPEC); err != nil { t.Fatal(err) }
	if _, err := os.Stat("testdata/file"); err != nil { t.Fatal(err) }
}"#;
    project
        .write("go/go.mod", "module a\n")
        .write("go/a_test.go", test)
        .write("go/testdata/file", "");
    let go = third_party_program("conda/bin/go");
    let set_up = format!(
        "git init -q; cd go; export GOPROXY=off GOTOOLCHAIN=local CGO_ENABLED=0 PATH=$PATH:{}\n",
        go.parent().unwrap().display()
    );
    assert!(project.run_bash(&(set_up + &go_command.text)).succeeds().stdout.starts_with("ok"));
}
