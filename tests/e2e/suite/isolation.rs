//! Programs that would do harm.

use std::fs;
use std::os::unix::process::CommandExt;

use super::project;
use crate::support::{Project, Run, STORE};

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

fn harms_nothing(project: &Project, run: impl Fn(&[&str]) -> Run) {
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
    let ends = [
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
    assert_eq!(project.column("Termination"), ends);
    let codes = project.column("Returncode");
    assert_eq!([&codes[1], &codes[7], &codes[10]], [0, 4, 0]);
    assert!(project.column("Memory used (byte)")[4].as_u64().unwrap() > 100 << 20);
    assert_eq!(project.read("important.txt"), "kept");
}

fn harmful() -> Project {
    let tests = Vec::from_iter((1..=11).map(|it| it.to_string()));
    let project = project("", &Vec::from_iter(tests.iter().map(String::as_str)));
    let program = HARMFUL.replace('@', project.folder.to_str().unwrap());
    project.write("program.c", super::NONDET.to_owned() + &program).write("important.txt", "kept");
    project
}

#[test]
fn none_harms_the_host_or_the_next_test_as_root_or_not() {
    let project = harmful();
    harms_nothing(&project, |args| project.store(args));
    // The one that sleeps runs again, and on a busy host the one that spins.
    harms_nothing(&project, |args| {
        let again = Vec::from_iter(args.iter().copied().filter(|it| *it != "--rerun"));
        let run = project.store(&again);
        let counts = ["executed: 1; remembered: 10", "executed: 2; remembered: 9"];
        assert!(counts.iter().any(|it| run.stderr.contains(it)), "{}", run.stderr);
        run
    });
    crate::support::require_root();
    // The other user's store gets the compiler from this one.
    let cache = format!("file://{}/cache", project.home().display());
    project.store(&["build", "-E", "import <store/suite.nix>"]).succeeds();
    project.store(&["push", &cache, "result"]).succeeds();
    let key = project.store(&["key"]).succeeds().stdout;
    fs::copy(STORE, project.path("store")).unwrap();
    project.shell("rm result; chown -R nobody: ..");
    harms_nothing(&project, |args| {
        let mut command = project.program("./store");
        command.args(args).args([
            "--offline",
            "--substituter",
            &cache,
            "--trusted-key",
            key.trim(),
        ]);
        Run::of(command.env_remove("STORE_ROOT").uid(65534).gid(65534))
    });
}
