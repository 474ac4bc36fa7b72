//! What the caller of `store run`'s engine provides: the user's request, and a way to talk to the user.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use store_core::{Result, Store};
use store_coverage::{CoverageBundle, CoverageSummary};

use crate::guest::GuestRunner;

/// A command to run in a sandbox, as the user has described it. Nothing has been validated yet.
pub struct RunRequest<'a> {
    /// The program and its arguments.
    pub command: &'a [OsString],
    /// Each is the name of a Debian package, a `.deb` file, or a Nix file or expression.
    pub packages: &'a [OsString],
    /// The container image to run the command in, as a reference or a path.
    pub image: Option<&'a OsStr>,
    /// With this, the command runs in a virtual machine instead of a sandbox.
    pub guest: Option<&'a GuestRunner>,
    /// The package with that machine's kernel, in the same form as one of `packages`.
    pub kernel: Option<&'a OsStr>,
    /// The files and directories to copy into the sandbox. `-` stands for standard input.
    pub inputs: &'a [PathBuf],
    /// The files and directories to copy back.
    pub outputs: &'a [PathBuf],
    /// Environment variables. Each is `NAME=VALUE`, or `NAME` to pass on this process's value.
    pub variables: &'a [OsString],
    /// The names of environment variables whose values are passed on but must never be stored.
    pub secrets: &'a [OsString],
    /// Whether to replay a cached result if there is one, and to cache a successful run.
    pub cache: bool,
    /// Whether to run the command even if its result is cached.
    pub rerun: bool,
    /// The store directory. It is never copied into the sandbox, even if it is inside an input.
    pub store_directory: &'a Path,
}

/// The parts of a run that involve the user's terminal or the process as a whole.
pub trait RunFrontend {
    /// Prints a warning or a notice on standard error.
    fn print_message(&self, text: &str);

    /// Stops showing progress, because the command's own output is about to start.
    fn stop_progress(&self);

    /// Arranges for a temporary file to be removed even if the process is interrupted.
    fn remove_on_exit(&self, path: &Path);

    /// Creates a coverage report from the data that `add_data` puts into a bundle, and shows it to the user.
    fn publish_coverage(
        &self,
        store: &Store,
        add_data: &dyn Fn(&mut CoverageBundle) -> Result<()>,
    ) -> Result<CoverageSummary>;

    /// Fails if a successful command has not reached the coverage that the user requires. `summary` is
    /// `None` if no coverage was measured.
    fn check_coverage(&self, summary: Option<&CoverageSummary>) -> Result<()>;
}
