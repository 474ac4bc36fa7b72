//! The options of one call of [`Builder::realise`](crate::Builder::realise).

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Says how to realise a set of derivations. Most fields correspond to command-line flags.
#[derive(Clone, Copy, Debug, Default)]
pub struct RealiseOptions {
    /// How many builds may run at once on this host. Downloads do not count.
    pub jobs: usize,
    /// How many builds may run at once on remote workers.
    pub remote_jobs: usize,
    /// After a failure, continue with the derivations that do not depend on the failed one.
    pub keep_going: bool,
    /// Do only the work that is needed to record the versions of the targets' packages in
    /// `store.lock`.
    pub lock_only: bool,
    /// Report what would be built or downloaded. Only [`Quiet`](crate::Activity::Quiet) work, which
    /// is too quick to be shown, is done.
    pub dry_run: bool,
    /// Run the targets again, and fail if their outputs differ from the cached ones.
    pub check: bool,
    /// Print why each derivation has to run.
    pub explain: bool,
    /// Return the files of a failed build as a [`FailedBuild`](crate::FailedBuild), instead of deleting them.
    pub keep_failed_builds: bool,
    pub limits: BuildLimits,
}

/// The resource limits of each sandboxed build of a user's derivation. `None` means unlimited.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BuildLimits {
    /// How long the build may run.
    pub time: Option<Duration>,
    /// How long the build may go without printing anything.
    pub silence: Option<Duration>,
    /// How many bytes of memory the build may use.
    pub memory: Option<u64>,
    /// How many processes and threads the build may have at once.
    pub processes: Option<u64>,
    /// How many bytes the build may print.
    pub log: Option<u64>,
}

impl Default for BuildLimits {
    fn default() -> Self {
        Self { time: None, silence: None, memory: None, processes: Some(8192), log: Some(1 << 30) }
    }
}
