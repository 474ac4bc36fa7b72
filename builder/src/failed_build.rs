//! The files of a failed sandboxed build, which the user can keep or explore in a shell.

use std::fs;
use std::path::PathBuf;

use store_core::{Context, Result, ScratchDirectory, Store, StorePath, files};
use store_sandbox::Mount;

use crate::build_sandbox::BuildSandbox;
use crate::sandbox_error;

/// Where the sandbox sees [`BASHRC`].
const BASHRC_PATH: &str = "/tmp/.bashrc";
/// The start-up script of the debugging shell.
///
/// The build script of `mkDerivation` saves its variables and functions in the file `env-vars`, which
/// this script loads. The shell must survive a failing command, so the build's shell options and traps
/// are undone. `runPhase` is wrapped to run in a subshell that stops at the first failure, and whose
/// variables are loaded back if the phase succeeds.
const BASHRC: &str = r#"_loadBuildState() {
    eval "$(/usr/bin/sed 's/^declare /declare -g /' "$NIX_BUILD_TOP/env-vars")" 2>/dev/null
    _plainRunPhase=$(declare -f runPhase)
    runPhase() {
        (eval "$_plainRunPhase"; set -eo pipefail; shopt -s inherit_errexit; runPhase "$@"; dumpVars)
        local status=$?
        if [ $status = 0 ]; then _loadBuildState; fi
        return $status
    }
}
[ ! -e "$NIX_BUILD_TOP/env-vars" ] || _loadBuildState
set +eu
trap - EXIT ERR
[[ :$PATH: == *:/usr/bin:* ]] || PATH=$PATH:/usr/bin
HISTFILE= PS1='[$name] \w\$ '
"#;

/// The build directory and partial outputs of a failed build. Dropping this value deletes them.
pub struct FailedBuild {
    pub(crate) sandbox: BuildSandbox,
    pub(crate) output_directory: ScratchDirectory,
}

impl FailedBuild {
    /// Runs an interactive bash in the build's sandbox, and returns when the user leaves it.
    pub fn open_shell(&self) -> Result<()> {
        let mut shell = self.sandbox.command("/bin/bash".as_ref());
        shell
            .args(["--rcfile", BASHRC_PATH, "-i"])
            .mount(BASHRC_PATH, Mount::Text(BASHRC.into()))
            .env("TERM", std::env::var_os("TERM").unwrap_or("dumb".into()));
        shell.run_attached().map_err(sandbox_error)?;
        Ok(())
    }

    /// Moves the build directory and the partial outputs into the store's cache directory, where they
    /// outlast this process. Returns the directory that holds them.
    pub fn keep(self, store: &Store, derivation: &StorePath) -> Result<PathBuf> {
        let name = derivation.to_basename();
        let directory = store.cache_path(&format!("failed-{}", name.trim_end_matches(".drv")));
        files::remove(&directory)?;
        files::create_directory(&directory)?;
        // Other users are kept out, because the build may have created setuid files.
        files::set_mode(&directory, 0o700)?;
        self.sandbox.remove_mount_points();
        for (from, name) in [
            (self.sandbox.build_directory.path(), "build"),
            (self.output_directory.path(), "outputs"),
        ] {
            files::set_mode(from, 0o700)?;
            fs::rename(from, directory.join(name)).path_context("move", from)?;
        }
        Ok(directory)
    }
}
