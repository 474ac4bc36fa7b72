//! Runs the real Nix (2.26, from Debian 13), so that tests can compare `store` with it.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::{Project, UnpackedPackage};

/// The contents of `NIX_CONFIG`. Nix builds nothing in these tests, and uses only loopback.
const NIX_CONFIG: &str = "build-users-group =
experimental-features = nix-command ca-derivations
fsync-metadata = false
substituters =
download-attempts = 1";

impl Project {
    /// Prepares to run one of Nix's programs, on a private Nix store under [`Self::nix_root`].
    pub(crate) fn nix(&self, program: &str) -> Command {
        static NIX: LazyLock<UnpackedPackage> =
            LazyLock::new(|| UnpackedPackage::new("nix", "nix-bin"));
        let mut command = NIX.command(self, &format!("usr/bin/{program}"));
        // Keep out the configuration and the state of any Nix that is installed on the host.
        command.env("NIX_CONF_DIR", self.home()).env("NIX_STATE_DIR", self.home().join("state"));
        command.env("NIX_CONFIG", NIX_CONFIG).arg("--store").arg(self.nix_root());
        command
    }

    /// Prepares to run `nix-instantiate` with the flags that make it print values as `store eval`
    /// does.
    pub(crate) fn nix_eval(&self, args: &[&str]) -> Command {
        let mut command = self.nix("nix-instantiate");
        command.args(["--eval", "--strict", "--read-write-mode"]).args(args);
        command
    }

    /// Returns the directory that Nix gets as `--store`.
    pub(crate) fn nix_root(&self) -> PathBuf {
        self.home().join("nix")
    }
}
