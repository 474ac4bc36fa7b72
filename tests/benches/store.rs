//! Times whole `store` commands that build, add, export and collect objects. Where Debian 13's Nix
//! 2.26 has an equivalent command, the two run alternately on the same input.
//!
//! An argument selects the sections whose names contain it.

#[path = "store/adding.rs"]
mod adding;
#[path = "store/building.rs"]
mod building;
#[path = "store/scale.rs"]
mod scale;
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use store_core::files;

use crate::support::{Peer, bench_directory, is_selected, store};

type Section = fn(&Bench);

/// The sections of this benchmark, each with the name that selects it.
const SECTIONS: [(&str, Section); 7] = [
    ("builds", building::trivial_builds),
    ("idle", building::nothing_to_do),
    ("command", building::one_command),
    ("tree", adding::large_tree),
    ("file", adding::large_file),
    ("source", adding::unchanged_source),
    ("scale", scale::many_objects),
];

/// What every section needs: the Nix to compare with, and a scratch directory.
struct Bench {
    nix: Peer,
    /// The scratch directory, which is emptied before each section.
    work: PathBuf,
}

fn main() {
    let bench = Bench { nix: Peer::new("nix-bin"), work: bench_directory().join("work") };
    for (_, section) in SECTIONS.iter().filter(|(name, _)| is_selected(name)) {
        files::remove(&bench.work).unwrap();
        files::create_directory(&bench.work).unwrap();
        bench.sync_disk();
        section(&bench);
    }
    files::remove(&bench.work).unwrap();
}

impl Bench {
    /// Returns a `store` command that uses the store directory `root`.
    fn ours(&self, root: &Path, args: &[&str]) -> Command {
        let mut command = store(args);
        command.env("STORE_ROOT", root);
        command
    }

    /// Returns a command for one of Nix's programs that uses the store directory `root`. Nix keeps
    /// its defaults, apart from what a single-user store without a daemon needs.
    fn theirs(&self, root: &Path, program: &str) -> Command {
        let settings = "build-users-group =\nsubstituters =\nbuild-hook =\nsandbox = true\n\
                        sandbox-paths =\nexperimental-features = ca-derivations";
        let mut command = self.nix.command(&format!("usr/bin/{program}"));
        command
            .arg("--store")
            .arg(root)
            .env("NIX_CONFIG", settings)
            .env("NIX_CONF_DIR", &self.work);
        command.env("NIX_STATE_DIR", self.work.join("state")).env("HOME", &self.work);
        command
    }

    /// Flushes pending writes, so that neither side pays for what the other has written.
    fn sync_disk(&self) {
        files::sync_file_system(&self.work).unwrap();
    }
}

/// Returns the bytes that a directory takes on disk, according to `du`.
fn disk_usage(directory: &Path) -> f64 {
    let output = Command::new("du").args(["-s", "-B1"]).arg(directory).output().unwrap();
    String::from_utf8_lossy(&output.stdout).split('\t').next().unwrap().parse().unwrap()
}
