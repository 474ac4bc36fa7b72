//! Runs the manual's commands in a shell, as a reader would type them.
//!
//! A *stand-in* is a script in `manual/stand-ins/` that takes the place of a real program, such as
//! `sudo` or `ssh`, so that an example can neither change this host nor contact another one.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use super::REPOSITORY;
use super::output::assert_shows;
use crate::support::{Project, Run, STORE};

impl Project {
    /// Copies the files of `manual/projects/NAME` into the project.
    pub(super) fn copy_project(&self, name: &str) {
        self.copy_from_checkout(&format!("tests/e2e/manual/projects/{name}"), ".");
    }

    /// Copies a file or directory of this repository to `target` in the project.
    pub(super) fn copy_from_checkout(&self, source: &str, target: &str) {
        fs::create_dir_all(self.path(target).parent().unwrap()).unwrap();
        Run::of(self.program("cp").arg("-RT").arg(Path::new(REPOSITORY).join(source)).arg(target))
            .succeeds();
    }

    /// Puts a script of `manual/stand-ins/` on the shell's `PATH`, as the program `name`.
    pub(super) fn stand_in(&self, name: &str, script: &str) {
        let link = self.home().join("bin").join(name);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        if !link.exists() {
            symlink(Path::new(REPOSITORY).join("tests/e2e/manual/stand-ins").join(script), link)
                .unwrap();
        }
    }

    /// The command lines that stand-ins have recorded.
    pub(super) fn recorded_commands(&self) -> String {
        self.read("../commands.log")
    }

    /// A command that runs `script` in bash and stops at the first failure. In the script, `store`
    /// is the program under test, with the same flags that [`Self::store`] gives it.
    pub(super) fn bash(&self, script: &str) -> Command {
        self.stand_in("store", "store");
        self.stand_in("sudo", "sudo");
        self.stand_in("ssh", "ssh");
        let store = self.command(&[]);
        let flags: Vec<_> = store.get_args().map(|flag| flag.to_str().unwrap()).collect();
        let mut bash = self.program("bash");
        bash.env("PATH", format!("{}/bin:/usr/bin:/bin", self.home().display()));
        bash.env("TESTED_PROGRAM", STORE).env("TESTED_FLAGS", flags.join(" "));
        bash.args(["-euo", "pipefail", "-c", script]);
        bash
    }

    /// Runs [`Self::bash`] to its end.
    pub(super) fn run_bash(&self, script: &str) -> Run {
        Run::of(&mut self.bash(script))
    }

    /// Runs one command of a `console` block, and compares what it prints with the page. The exit
    /// status has to be 1 if the page shows an error, and 0 otherwise.
    #[track_caller]
    pub(super) fn run_and_compare(&self, Exchange { command, output }: &Exchange) {
        let run = self.run_bash(&format!("exec 2>&1; {command}"));
        let status = if output.contains("error:") { 1 } else { 0 };
        assert_eq!(run.status, Some(status), "{command}:\n{}", run.stdout);
        assert_shows(output, &run.stdout);
    }
}

/// A command of a `console` block, and the output that is shown for it.
pub(super) struct Exchange<'a> {
    pub command: &'a str,
    pub output: &'a str,
}

/// Splits the text of a `console` block at its `$ ` prompts.
pub(super) fn exchanges(console: &str) -> impl Iterator<Item = Exchange<'_>> {
    let console = console.strip_prefix("$ ").expect("a console block starts with a prompt");
    console.split("\n$ ").map(|exchange| {
        let (command, output) = exchange.split_once('\n').unwrap_or((exchange, ""));
        Exchange { command, output }
    })
}
