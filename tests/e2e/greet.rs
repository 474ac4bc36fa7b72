//! The README's example, from its first run to an edit.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, path::Path};

use crate::support::{NOBODY, Project, Run, STORE, Server, fixture, nonce, require_root};

#[test]
fn only_what_an_edit_reaches_is_redone() {
    let project = Project::with_packages();
    project.copy_example("greet");
    project.edit("src/main.c", "usage:", &format!("usage {}:", nonce()));

    let first = project.store(&["vm"]).succeeds();
    assert_eq!(first.work(), ["building greetd", "testing greet"]);
    let choices = first.stderr.lines().filter(|line| line.starts_with("using "));
    assert_eq!(choices.count(), 1, "{}", first.stderr);
    assert!(first.stdout.starts_with("greet: passed in "), "{}", first.stdout);
    assert!(project.read("result/index.html").contains("curl -sf http://server:8080/"));
    assert!(project.read("result/junit.xml").contains("tests=\"1\" failures=\"0\""));
    assert!(
        project.read("result/machines/server/jobs/greetd.log").contains("POST / HTTP/1.1: 200 OK")
    );

    let again = project.store(&["vm", "--json"]).succeeds();
    assert_eq!(again.stderr, "");
    assert_eq!(
        (&again.json()["passed"], &again.json()["remembered"]),
        (&true.into(), &true.into())
    );

    // The same program comes of it, so the test is not run.
    project.edit("src/main.c", "A small HTTP server", "A tiny HTTP server");
    assert_eq!(project.store(&["vm"]).succeeds().work(), ["building greetd"]);

    project.edit("src/main.c", "Hello, %s", "Goodbye, %s");
    let broken =
        project.store(&["vm"]).fails(1, &["default.nix:21: ", "AssertionError: Goodbye, Ada!"]);
    assert_eq!(broken.work(), ["building greetd", "testing greet"]);
    assert!(project.read("result/junit.xml").contains("failures=\"1\""));
}

#[test]
fn it_runs_from_nothing_for_a_user_without_subordinate_ids() {
    require_root();
    let (project, mirror) = (Project::empty(), Server::of_folder(&fixture().mirror));
    project.copy_example("greet");
    // The binary is all that there is of the project.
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
fn it_runs_for_root() {
    require_root();
    let project = Project::with_packages();
    project.copy_example("greet");
    let run = project.store(&["vm", "--rerun"]).succeeds();
    assert!(run.work().contains(&"testing greet"), "{}", run.stderr);
}

/// What runs in a guest must not need the host's C library, nor a guest's of the same age.
#[test]
fn the_agent_needs_no_c_library() {
    let folder = Path::new(env!("STORE_AGENT")).parent().unwrap();
    let root = store_sandbox::Root::ReadOnly(folder.to_owned());
    let agent = store_sandbox::Sandbox::new(root, "/store-agent").spawn().unwrap();
    assert!(agent.wait().code().is_some());
}
