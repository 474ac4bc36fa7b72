//! Tests the README's example, `examples/greet`: a first run with an empty store, runs as different
//! users, and the work that is repeated after an edit.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, path::Path};

use crate::support::{NOBODY, Project, Run, STORE, Server, fixture, nonce, require_root};

#[test]
fn an_edit_repeats_only_the_work_that_it_affects() {
    let project = Project::with_packages();
    project.copy_example("greet");
    project.edit("src/main.c", "usage:", &format!("usage {}:", nonce()));

    let first = project.store(&["vm"]).succeeds();
    assert_eq!(first.work(), ["building greetd", "testing greet"]);
    let choices = first.stderr.lines().filter(|line| line.starts_with("using "));
    assert_eq!(choices.count(), 1, "{}", first.stderr);
    assert!(first.stdout.starts_with("greet: passed in "), "{}", first.stdout);
    assert!(project.read("result/index.html").contains("curl -sf http://server:8080/"));
    assert!(project.read("result/junit.xml").contains("tests=\"1\" skipped=\"0\" failures=\"0\""));
    assert!(
        project.read("result/machines/server/jobs/greetd.log").contains("POST / HTTP/1.1: 200 OK")
    );

    let again = project.store(&["vm", "--json"]).succeeds();
    assert_eq!(again.stderr, "");
    assert_eq!(
        (&again.json()["passed"], &again.json()["remembered"]),
        (&true.into(), &true.into())
    );

    // Editing a comment produces the same binary, so the test's cached result is used.
    project.edit("src/main.c", "A small HTTP server", "A tiny HTTP server");
    assert_eq!(project.store(&["vm"]).succeeds().work(), ["building greetd"]);

    project.edit("src/main.c", "Hello, %s", "Goodbye, %s");
    let broken =
        project.store(&["vm"]).fails(1, &["default.nix:21: ", "AssertionError: Goodbye, Ada!"]);
    assert_eq!(broken.work(), ["building greetd", "testing greet"]);
    assert!(project.read("result/junit.xml").contains("failures=\"1\""));
}

#[test]
fn the_example_runs_with_an_empty_store_for_a_user_without_subordinate_ids() {
    require_root();
    let project = Project::empty();
    let mirror = Server::for_directory(&fixture().mirror);
    project.copy_example("greet");
    // The user gets a copy of the `store` binary, and no other file of this repository.
    let binary = project.home().join("store");
    fs::copy(STORE, &binary).unwrap();
    let mut command = project.program(&binary);
    command.arg("vm").env_remove("STORE_ROOT").env("STORE_MIRRORS", fixture().mirrors(&mirror.url));
    let ranges = fs::read_to_string("/etc/subuid").unwrap_or_default();
    assert!(!ranges.contains("nobody:"), "the user nobody has subordinate IDs");
    let mut chown = Command::new("chown");
    Run::of(chown.args(["-R", &format!("{NOBODY}:{NOBODY}")]).arg(project.home())).succeeds();
    command.uid(NOBODY).gid(NOBODY);

    let run = Run::of(&mut command).succeeds();
    assert!(run.work().contains(&"installing debian-base"), "{}", run.stderr);
    assert!(
        fs::read_link(project.path("result"))
            .unwrap()
            .starts_with(project.home().join(".local/share/store"))
    );
    let lock = project.read("store.lock");
    assert!(lock.contains("[packages.curl]") && !lock.contains("127.0.0.1"), "{lock}");
    assert_eq!(Run::of(&mut command).succeeds().stderr, "");
    let scratch = project.home().join(".local/share/store/tmp");
    assert_eq!(fs::read_dir(scratch).unwrap().count(), 0);
}

#[test]
fn the_example_runs_for_the_root_user() {
    require_root();
    let project = Project::with_packages();
    project.copy_example("greet");
    let run = project.store(&["vm", "--rerun"]).succeeds();
    assert!(run.work().contains(&"testing greet"), "{}", run.stderr);
}

/// The agent runs inside guests, so it must not depend on the host's C library, or on the guest
/// having a similar version. The test starts the agent in a root file system without a C library.
#[test]
fn the_agent_needs_no_c_library() {
    let agent_directory = Path::new(env!("STORE_AGENT")).parent().unwrap();
    let root = store_sandbox::SandboxRootfs::ReadOnly(agent_directory.to_owned());
    let agent = store_sandbox::Sandbox::new(root, "/store-agent").spawn().unwrap();
    assert!(agent.wait().code().is_some());
}
