//! What a failed build has left, and two ways to look at it.

use std::fs;
use std::path::PathBuf;

use store_core::{Context, Result, Scratch, Store, StorePath, files};
use store_sandbox::Mount;

use crate::command::Workshop;
use crate::sandbox_error;

const START_FILE: &str = "/tmp/.bashrc";
/// The library's builder leaves its state in `env-vars`. None of its settings may end the shell.
/// So a phase runs in a subshell, which ends at its first failure, and hands its state back.
const START: &str = r#"_takeUp() {
    eval "$(/usr/bin/sed 's/^declare /declare -g /' "$NIX_BUILD_TOP/env-vars")" 2>/dev/null
    _plainRunPhase=$(declare -f runPhase)
    runPhase() {
        (eval "$_plainRunPhase"; set -eo pipefail; shopt -s inherit_errexit; runPhase "$@"; dumpVars)
        local status=$?
        if [ $status = 0 ]; then _takeUp; fi
        return $status
    }
}
[ ! -e "$NIX_BUILD_TOP/env-vars" ] || _takeUp
set +eu
trap - EXIT ERR
[[ :$PATH: == *:/usr/bin:* ]] || PATH=$PATH:/usr/bin
HISTFILE= PS1='[$name] \w\$ '
"#;

/// It goes when it is dropped.
pub struct Remains {
    pub(crate) workshop: Workshop,
    pub(crate) outputs: Scratch,
}

impl Remains {
    /// Runs bash in the build's sandbox, on the caller's standard streams, until it ends.
    pub fn open_shell(&self) -> Result<()> {
        let mut sandbox = self.workshop.sandbox("/bin/bash".as_ref());
        sandbox.args(["--rcfile", START_FILE, "-i"]).mount(START_FILE, Mount::Text(START.into()));
        sandbox.env("TERM", std::env::var_os("TERM").unwrap_or("dumb".into()));
        sandbox.run_attached().map(drop).map_err(sandbox_error)
    }

    /// Moves the build's folder, and its outputs so far, to where they outlast the command.
    pub fn keep(self, store: &Store, derivation: &StorePath) -> Result<PathBuf> {
        let name = derivation.to_basename();
        let folder = store.cache_path(&format!("failed-{}", name.trim_end_matches(".drv")));
        files::remove(&folder)?;
        files::create_folder(&folder)?;
        // It may hold setuid files.
        files::set_mode(&folder, 0o700)?;
        self.workshop.remove_mount_points();
        for (from, name) in [(self.workshop.work.path(), "build"), (self.outputs.path(), "outputs")]
        {
            files::set_mode(from, 0o700)?;
            fs::rename(from, folder.join(name)).path_context("move", from)?;
        }
        Ok(folder)
    }
}
