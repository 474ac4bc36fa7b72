//! Debian 13's Nix 2.26, as the oracle.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::Project;

/// As packages.nix has it.
const TREE: &str =
    r#"(import <store/pkgs/debian.nix>).tree { name = "nix"; packages = "nix-bin"; }"#;
/// Nix builds nothing here, and needs no network but loopback.
const SETTINGS: &str = "build-users-group =
experimental-features = nix-command ca-derivations
fsync-metadata = false
substituters =
download-attempts = 1";

impl Project {
    /// One of Nix's programs, with a store of its own under [`Self::nix_root`].
    pub(crate) fn nix(&self, program: &str) -> Command {
        static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
            let run = Project::with_packages().store(&["build", "--no-link", "-E", TREE]);
            run.succeeds().stdout.trim_end().into()
        });
        let libraries = FOLDER.join("usr/lib/x86_64-linux-gnu");
        let mut command = self.program(libraries.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(libraries).arg(FOLDER.join("usr/bin").join(program));
        // Neither the host's own Nix nor its settings take part.
        command.env("NIX_CONF_DIR", self.home()).env("NIX_STATE_DIR", self.home().join("state"));
        command.env("NIX_CONFIG", SETTINGS).arg("--store").arg(self.nix_root());
        command
    }

    /// `nix-instantiate`, printing as `store eval` does.
    pub(crate) fn nix_eval(&self, args: &[&str]) -> Command {
        let mut command = self.nix("nix-instantiate");
        command.args(["--eval", "--strict", "--read-write-mode"]).args(args);
        command
    }

    pub(crate) fn nix_root(&self) -> PathBuf {
        self.home().join("nix")
    }
}
