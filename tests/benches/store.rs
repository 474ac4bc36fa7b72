//! Whole commands of the store and the builder, beside Debian 13's Nix 2.26 where that has the like.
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

use crate::support::{Peer, folder, is_chosen, store};

type Section = fn(&Bench);

const SECTIONS: [(&str, Section); 7] = [
    ("builds", building::trivial_builds),
    ("idle", building::nothing_to_do),
    ("command", building::one_command),
    ("tree", adding::large_tree),
    ("file", adding::large_file),
    ("source", adding::unchanged_source),
    ("scale", scale::many_objects),
];

struct Bench {
    nix: Peer,
    /// Emptied for each section.
    work: PathBuf,
}

fn main() {
    let bench = Bench { nix: Peer::new("nix-bin"), work: folder().join("work") };
    for (_, section) in SECTIONS.iter().filter(|(name, _)| is_chosen(name)) {
        files::remove(&bench.work).unwrap();
        files::create_folder(&bench.work).unwrap();
        bench.settle();
        section(&bench);
    }
    files::remove(&bench.work).unwrap();
}

impl Bench {
    fn ours(&self, root: &Path, args: &[&str]) -> Command {
        let mut command = store(args);
        command.env("STORE_ROOT", root);
        command
    }

    /// With its defaults, apart from what a store of one user without a daemon needs.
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

    /// So that no side pays for what the other has written.
    fn settle(&self) {
        files::sync_file_system(&self.work).unwrap();
    }
}

fn disk_usage(folder: &Path) -> f64 {
    let output = Command::new("du").args(["-s", "-B1"]).arg(folder).output().unwrap();
    String::from_utf8_lossy(&output.stdout).split('\t').next().unwrap().parse().unwrap()
}
