//! The input and the result of one run of a derivation, which the planner, the scheduler and the running
//! threads pass to each other.

use store_core::{CancellationToken, Derivation, Error, Outputs, StorePath};

use crate::{ProgressTask, RealiseOptions};

/// A derivation that can run, because all its inputs are in the store.
pub(crate) struct ReadyDerivation {
    /// The path of the derivation as the evaluator wrote it.
    pub path: StorePath,
    /// The derivation with each input derivation replaced by the paths of its outputs.
    pub resolved: Derivation,
    /// The key under which the result is cached. It is the store path of `resolved`.
    pub cache_key: StorePath,
    /// The root file system of a sandboxed build. This is `None` if the builder is a builtin, which
    /// is Rust code in this program.
    pub rootfs: Option<StorePath>,
    pub task: ProgressTask,
    /// For a fixed-output derivation, a cache key that stands for its URL or script. It reveals a URL
    /// that has changed while the hash has not. See the module `fetch_origin`.
    pub origin: Option<StorePath>,
    /// The cached outputs, if there are any. A derivation with cached outputs runs only under
    /// `--check`, which compares the new outputs with these.
    pub cached_outputs: Option<Outputs>,
    /// Whether the derivation is a target of `--check`.
    pub is_check: bool,
    /// For a test, a second cache key, which is known before any input is built. It is a hash of the
    /// derivation at `path` and of `store.lock`, which pins the packages. See the module `alias_keys`.
    pub test_alias_key: Option<StorePath>,
}

/// What a run gets from the scheduler.
pub(crate) struct RunContext<'a> {
    pub options: RealiseOptions,
    pub cancellation: &'a CancellationToken,
    /// Whether this process is a remote execution worker, which runs the derivation for another host.
    pub is_on_worker: bool,
    /// Frees the run's job slot (one of the `--jobs` runs that may be active at once) early. A run
    /// calls this when it only has its outputs left to register, which is mostly waiting for the
    /// disk.
    pub free_slot: &'a dyn Fn(),
}

/// The result of a run that has produced outputs.
pub(crate) struct RunResult {
    pub outputs: Outputs,
    pub verdict: Verdict,
    /// Whether the outputs turned out to be cached, so that nothing had to run.
    pub is_cache_hit: bool,
}

/// Says whether a run that has created its outputs counts as a success.
pub enum Verdict {
    Passed,
    /// The outputs are stored for the user to read, such as a failed test's report, but are not cached.
    Failed(Error),
}
