//! Tests that the sandbox of `store suite` contains a program that misbehaves. `store suite` runs a
//! C program once for each test in a suite, and `next()` in the program reads the test's next
//! input.

use std::fs;
use std::os::unix::process::CommandExt;

use super::suite_project;
use crate::support::{NOBODY, Project, Run, STORE, require_root};

/// A program whose input, from 1 to 11, selects a way to misbehave. Input 11 checks that earlier
/// tests left nothing behind. `@` stands for the project directory.
const HARMFUL: &str = r#"
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static char block[1 << 20];
int main(void) {
  switch (next()) {
  case 1: while (1) fork();
  case 2: return !remove("@/important.txt") + !remove("important.txt") + !remove("/test/program") + !!fopen("/usr/mine", "w");
  case 3: while (1) ;
  case 4: pause();
  case 5: while (1) memset(malloc(1 << 20), 1, 1 << 20);
  case 6: while (1) puts("more and more");
  case 7: for (int file = creat("large", 0600); ; ) write(file, block, sizeof block);
  case 8: for (int n = 0; ; n++) { sprintf(block, "/dev/shm/%d", n); if (write(creat(block, 0600), block, sizeof block) < 0) return n; }
  case 9: creat("left", 0600); creat("/dev/shm/left", 0600); if (!fork()) { setsid(); pause(); } return 0;
  case 10: return kill(-1, SIGKILL);
  case 11: return !access("left", F_OK) + !access("/dev/shm/left", F_OK) + (getpid() > 3);
  }
}"#;

/// Runs the harmful suite under tight limits, and asserts how each test ends and that the project's
/// file survives. `run` runs `store` with the given arguments.
fn assert_contained(project: &Project, run: impl Fn(&[&str]) -> Run) {
    let limits = [
        "--timelimit-per-run",
        "2",
        "--memlimit",
        "100MB",
        "--max-disk",
        "4M",
        "--max-processes",
        "50",
    ];
    let run = run(&[
        &["suite", "--test-suite", "suite", "--no-stop-on-success", "--rerun", "program.c"],
        &limits[..],
    ]
    .concat())
    .succeeds();
    assert!(
        run.stdout.contains("Tests run: 11\n") && run.stdout.ends_with("Result: UNKNOWN\n"),
        "{}",
        run.stdout
    );
    let terminations = [
        "process limit",
        "exit",
        "timeout",
        "timeout",
        "memory limit",
        "output limit",
        "disk limit",
        "exit",
        "exit",
        "crash (SIGKILL)",
        "exit",
    ];
    assert_eq!(project.column("Termination"), terminations);
    // Input 2 changed no file, input 8 could write only four files of 1 MiB, and input 11 found
    // nothing left behind.
    let codes = project.column("Returncode");
    assert_eq!([&codes[1], &codes[7], &codes[10]], [0, 4, 0]);
    assert!(project.column("Memory used (byte)")[4].as_u64().unwrap() > 100 << 20);
    assert_eq!(project.read("important.txt"), "kept");
}

/// Creates a project with the program [`HARMFUL`], and one test for each of its inputs.
fn harmful_project() -> Project {
    let tests = Vec::from_iter((1..=11).map(|number| number.to_string()));
    let project = suite_project("", &Vec::from_iter(tests.iter().map(String::as_str)));
    let program = HARMFUL.replace('@', project.directory.to_str().unwrap());
    project.write("program.c", super::NONDET.to_owned() + &program).write("important.txt", "kept");
    project
}

#[test]
fn a_harmful_program_affects_neither_the_host_nor_the_next_test_for_any_user() {
    require_root();
    let project = harmful_project();
    assert_contained(&project, |args| project.store(args));
    // Without `--rerun`, the results are cached. A test that ran out of wall-clock time is not
    // cached, so input 4 (which sleeps) runs again. On a busy host, so does input 3 (which spins).
    assert_contained(&project, |args| {
        let again = Vec::from_iter(args.iter().copied().filter(|arg| *arg != "--rerun"));
        let run = project.store(&again);
        let counts = ["executed: 1; remembered: 10", "executed: 2; remembered: 9"];
        assert!(counts.iter().any(|count| run.stderr.contains(count)), "{}", run.stderr);
        run
    });
    // Repeat as `nobody`, whose store gets the compiler from a binary cache in a directory.
    let cache = format!("file://{}/cache", project.home().display());
    project.store(&["build", "-E", "import <store/suite.nix>"]).succeeds();
    project.store(&["push", &cache, "result"]).succeeds();
    let key = project.store(&["key"]).succeeds().stdout;
    fs::copy(STORE, project.path("store")).unwrap();
    project.shell("rm result; chown -R nobody: ..");
    assert_contained(&project, |args| {
        let mut command = project.program("./store");
        command.args(args).args([
            "--offline",
            "--substituter",
            &cache,
            "--trusted-key",
            key.trim(),
        ]);
        Run::of(command.env_remove("STORE_ROOT").uid(NOBODY).gid(NOBODY))
    });
}
