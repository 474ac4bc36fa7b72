//! Tests the manual's examples of `store vm --explain`, `store run`, `store gc`, `store suite` and the
//! settings file. `manual.rs` says which code blocks each function receives.

use std::fs;
use std::sync::{Arc, Mutex};

use super::blocks::{Block, substitute};
use super::output::assert_shows;
use super::shell::exchanges;
use crate::support::{Project, Run, Server, fixture, nonce};

pub(super) fn an_edited_comment_reruns_no_test(console: &Block) {
    let project = Project::with_packages();
    project.copy_example("greet");
    project.store(&["vm"]).succeeds();
    project.edit("src/main.c", "A small HTTP server", &format!("HTTP server {}", nonce()));
    for exchange in exchanges(&console.text) {
        project.run_and_compare(&exchange);
    }
}

pub(super) fn the_settings_file_sets_the_root_and_the_mirrors(settings: &Block) {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let recorded = requests.clone();
    let mirror = Server::new(move |path| {
        recorded.lock().unwrap().push(path.to_owned());
        fs::read(fixture().mirror.join(path)).ok()
    });
    let project = Project::with_packages().online();
    let settings = substitute(&settings.text, &[("http://mirror.example", &mirror.url)]);
    project.write("../.config/store/config.toml", settings);

    // A single download exercises both settings. Installing the package would be much slower,
    // because the new store would need a whole root file system.
    let hello = &fixture().packages()["hello"];
    let download = format!(
        r#"derivation {{
          name = "hello.deb"; system = "builtin"; builder = "builtin:debian-download";
          file = {}; size = {}; outputHash = {}; outputHashAlgo = "sha256";
        }}"#,
        hello["file"], hello["size"], hello["sha256"]
    );
    let mut build = project.command(&["build", "-E", &download]);
    let built = Run::of(build.env_remove("STORE_ROOT").env_remove("STORE_MIRRORS")).succeeds();
    assert!(built.path().starts_with(project.directory.with_file_name("big-disk/store")));
    assert!(requests.lock().unwrap().contains(&fixture().file_of("hello")));
}

pub(super) fn run_compiles_a_file_and_gives_a_shell(commands: &Block) {
    let [compile, open_shell] = commands.lines();
    let project = Project::with_packages();
    project.copy_example("greet");
    project.with_mirror(&["run", "-p", "gcc", "-p", "libc6-dev", "true"]);
    project.with_mirror(&["run", "-p", "pkgs.callPackage ./greetd.nix { }", "-p", "curl", "true"]);

    project.write("main.c", "#include <stdio.h>\nint main(void) { puts(\"compiled\"); }\n");
    project.run_bash(compile).succeeds();
    assert_eq!(
        project.store(&["run", "--input", "main", "./main"]).succeeds().stdout,
        "compiled\n"
    );

    let typed = "greetd 8080 & curl -s --retry 9 --retry-connrefused -d name=Ada localhost:8080";
    let typed = fs::File::open(project.write("typed", typed).path("typed")).unwrap();
    let shell = Run::of(project.bash(open_shell).stdin(typed)).succeeds();
    assert_shows("Hello, Ada! …", &shell.stdout);
}

pub(super) fn run_caches_pytest_and_its_report(command: &Block) {
    let project = Project::with_packages();
    project.with_mirror(&["run", "-p", "python3-pytest", "true"]);
    // The test's name contains a random ID, so two equal reports prove that pytest ran only once.
    let test = "import pytest, uuid\n\
                @pytest.mark.parametrize('id', [str(uuid.uuid4())])\n\
                def test_it(id): pass";
    project.write("test_it.py", format!("{test} # {}\n", nonce()));
    let first = project.run_bash(&command.text).succeeds();
    assert_shows("…1 passed…", &first.stdout);
    let report = project.read("report.xml");
    assert!(report.contains("test_it["), "{report}");

    project.write("report.xml", "overwritten");
    assert_eq!(project.run_bash(&command.text).succeeds().stdout, first.stdout);
    assert_eq!(project.read("report.xml"), report);
}

pub(super) fn gc_lists_and_removes_only_garbage(commands: &Block) {
    let [to_size, collect, dry_run, print_roots] = commands.lines();
    let project = Project::with_own_base();
    let kept = project.store(&["build", r#"pkgs.writeText "kept" "text""#]).succeeds().path();
    let garbage = project.write("garbage", "text").store(&["add", "garbage"]).succeeds().path();

    assert_shows("…/project/result…-kept", &project.run_bash(print_roots).succeeds().stdout);
    let listed = project.run_bash(dry_run).succeeds().stdout;
    assert!(listed.contains("-garbage") && !listed.contains("-kept\n"), "{listed}");
    project.run_bash(to_size).succeeds();
    assert!(garbage.exists(), "the store is already below the maximum size");
    project.run_bash(collect).succeeds();
    assert!(kept.exists() && !garbage.exists());
}

pub(super) fn suite_prints_the_summary(console: &Block) {
    let project = Project::with_packages();
    project.copy_project("suite");
    project.edit("program.c", "NONCE", &(nonce() % (1 << 60)).to_string());
    project.shell("cd suite; python3 -m zipfile --create ../suite.zip *.xml");
    for exchange in exchanges(&console.text) {
        project.run_and_compare(&exchange);
    }
    assert!(project.path("output/reduced-suite.zip").exists());
}
