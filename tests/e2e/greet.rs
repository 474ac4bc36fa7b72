//! Tests the README's example, `examples/greet`: a first run with an empty store, runs as different
//! users, and the work that is repeated after an edit.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{NOBODY, Project, Run, STORE, Server, fixture, nonce, require_root};

#[test]
fn the_example_runs_for_root_and_an_edit_repeats_only_the_work_that_it_affects() {
    require_root();
    let project = Project::with_packages();
    project.copy_example("greet");
    project.edit("src/main.c", "usage:", &format!("usage {}:", nonce()));

    let first = project.store(&["vm"]).succeeds();
    assert_eq!(first.work(), ["building greetd", "testing greet"]);
    // `store` says once which accelerator it is using for the VMs.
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

/// The agent is the program that `store` runs as the first process of a VM. It starts before the VM's
/// root file system is mounted, so it must not ask for a dynamic loader.
#[test]
fn the_agent_needs_no_c_library() {
    // These are types of ELF segments. `PT_INTERP` names the dynamic loader.
    const PT_LOAD: usize = 1;
    const PT_INTERP: usize = 3;
    let agent = fs::read(env!("STORE_AGENT")).unwrap();
    assert!(agent.starts_with(b"\x7fELF\x02\x01"), "the agent is not a 64-bit little-endian ELF");
    let integer_at = |offset: usize, size: usize| {
        agent[offset..offset + size]
            .iter()
            .rfold(0_usize, |value, byte| (value << 8) | usize::from(*byte))
    };
    // The ELF header locates the table of segments. Each entry starts with the segment's type.
    let table_offset = integer_at(0x20, 8);
    let entry_size = integer_at(0x36, 2);
    let entry_count = integer_at(0x38, 2);
    let types: Vec<usize> =
        (0..entry_count).map(|index| integer_at(table_offset + index * entry_size, 4)).collect();
    assert!(types.contains(&PT_LOAD) && !types.contains(&PT_INTERP), "{types:?}");
}
