//! Runs third-party programs from Debian 13's packages, without installing them on the host. So the
//! tests get the same version on every host, and no package starts a system service.

use std::path::PathBuf;
use std::process::Command;

use super::Project;

/// A Debian package and its dependencies, unpacked into the store that the tests share.
pub(crate) struct UnpackedPackage {
    pub directory: PathBuf,
}

impl UnpackedPackage {
    /// `packages.nix` must list a `tree` with the same `name` and `package`, so that it is downloaded.
    pub(crate) fn new(name: &str, package: &str) -> Self {
        let tree = format!(
            r#"(import <store/pkgs/debian.nix>).tree {{ name = "{name}"; packages = "{package}"; }}"#
        );
        let run = Project::with_packages().store(&["build", "--no-link", "-E", &tree]);
        Self { directory: run.succeeds().stdout.trim_end().into() }
    }

    /// Prepares to run `program`, a path within the package, with Debian's dynamic loader and
    /// libraries instead of the host's.
    pub(crate) fn command(&self, project: &Project, program: &str) -> Command {
        let libraries = self.directory.join("usr/lib/x86_64-linux-gnu");
        let mut command = project.program(libraries.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(libraries).arg(self.directory.join(program));
        command
    }
}
