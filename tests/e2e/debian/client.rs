//! Runs `store` against the small archives of a [`Publisher`], on a host that has no apt.

use std::path::PathBuf;
use std::process::Command;

use super::publisher::{Archive, Publisher};
use crate::support::{DEBIAN_CACHE, Project, Run};

/// A project with an empty store, and the settings with which `store` runs there.
pub(super) struct Client {
    pub project: Project,
    /// The value of `STORE_KEYRING`.
    pub keyring: PathBuf,
    /// The URLs in `STORE_MIRRORS`.
    pub mirrors: Vec<String>,
    /// The value of `STORE_ARCHIVE`. It starts empty, which turns the snapshot service off.
    pub snapshot_url: String,
}

impl Client {
    /// Creates a client that trusts the key of `publisher`.
    pub(super) fn new(publisher: &Publisher, mirrors: Vec<String>) -> Self {
        let keyring = publisher.keyring();
        Self { project: Project::empty(), keyring, mirrors, snapshot_url: String::new() }
    }

    /// Prepares to run `store` with `args`. No program of the host is on its `PATH`.
    pub(super) fn command(&self, args: &[&str]) -> Command {
        let mut command = self.project.command(args);
        command
            .env("PATH", "/nowhere")
            .env("STORE_KEYRING", &self.keyring)
            .env("STORE_MIRRORS", self.mirrors.join(" "))
            .env("STORE_ARCHIVE", &self.snapshot_url);
        command
    }

    pub(super) fn store(&self, args: &[&str]) -> Run {
        Run::of(&mut self.command(args))
    }

    /// Pins a set of packages, whose names are separated by spaces.
    pub(super) fn lock(&self, packages: &str) -> Run {
        self.store(&["lock", "-E", &tree(packages, "")])
    }

    /// Deletes the cached package lists, as if the project had moved to another host.
    pub(super) fn forget_lists(&self) {
        store_core::files::remove(&self.project.store_directory.join(DEBIAN_CACHE)).unwrap();
    }

    /// Asserts that the table `packages` or `sources` of the lock file pins `version` of `name`, with the
    /// name and the date of `archive`.
    #[track_caller]
    pub(super) fn assert_pins(&self, table: &str, name: &str, version: &str, archive: &Archive) {
        let lock: toml::Table = self.project.read("store.lock").parse().unwrap();
        let pin = &lock[table][name];
        let found = ["version", "archive", "date"].map(|key| pin[key].as_str().unwrap());
        assert_eq!(found, [version, archive.name(), archive.date.as_str()], "{table}.{name}");
        // The tests' archives are not signed by Debian.
        assert_eq!(pin["own-keyring"].as_bool(), Some(true), "{table}.{name}");
    }
}

/// Returns an expression that pins the set `packages`. It downloads and unpacks those packages of the
/// set whose names start with a word of `only`.
pub(super) fn tree(packages: &str, only: &str) -> String {
    format!(
        r#"(import <store/pkgs/debian.nix>).tree {{ name = "tree"; packages = "{packages}"; only = "{only}"; }}"#
    )
}

/// Returns an expression that pins the source package of `name`, and downloads it without building it.
pub(super) fn source_files(name: &str) -> String {
    format!(
        r#"(import <store/pkgs/debian.nix>).builtin "debian-package" {{
          name = "source-files"; packages = ""; inherit ((pkgs.fromSource "{name}").build) unpackPhase;
        }}"#
    )
}
