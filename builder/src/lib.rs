//! Realises derivations: finds their outputs in the store or in a binary cache, or else builds them.
//!
//! [`Builder::realise`] is the entry point. The scheduler (`schedule`) walks the derivation graph
//! and asks the planner (`planner`) what each derivation needs next. A derivation whose inputs are
//! ready is then run (`run`): in a sandbox, by a [`Builtin`] (a builder that is Rust code in this
//! program), or on a remote execution worker.
//!
//! Everything else is plugged in through traits. A [`PackageProvider`] supplies the root file systems
//! that builds run in, a [`Substituter`] queries binary caches, a [`RemoteExecutor`] reaches workers, and
//! VM tests are builtins. This crate knows nothing of the Nix language or of any package manager.
//!
//! [`Fetcher`] is independent of the rest. It downloads what an expression asks for during evaluation.

mod alias_keys;
mod build_sandbox;
mod builtin;
pub mod compression;
mod explain;
mod failed_build;
mod failure_history;
mod fetch;
mod fetch_origin;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod job;
mod log;
mod materialise;
mod options;
mod output_diff;
mod package_provider;
mod planner;
mod progress;
mod ready;
mod remote_execution;
mod report;
mod result_cache;
mod run;
mod schedule;
mod substitution;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bstr::ByteSlice;
pub use builtin::Builtin;
pub use failed_build::FailedBuild;
pub use failure_history::{FailureRecorder, PassedParts, TestPart};
pub use fetch::{FetchSettings, FetchUrl, Fetcher, GitCheckout, GitFetchOptions, UrlFetchOptions};
pub use job::BuildJob;
pub use log::{error_kind_in_log, log_tail, run_logged};
pub use materialise::{
    host_mode, lost_attributes, materialise, materialise_with_owner, mount_passwd, write_rootfs,
};
pub use options::{BuildLimits, RealiseOptions};
pub use package_provider::{
    BuildRootfs, DownloadAccess, GeneratedDerivation, PackageProvider, PackageResolver,
};
use parking_lot::Mutex;
pub use progress::{Activity, Progress, ProgressTask, format_size};
pub use ready::Verdict;
pub use remote_execution::{RemoteExecutor, RemoteJob, RemoteResult, WorkerRequest};
pub use report::{FailedDerivation, RealiseReport, RealisedTarget, SkippedWork};
use store_core::{Derivation, Error, ErrorKind, Result, Store, StorePath};
pub use substitution::{SubstituteOptions, SubstituteRequest, Substituter};

/// Realises derivations in one store. Configure it first, and then call [`Builder::realise`], which
/// several threads may do at once.
pub struct Builder {
    store: Arc<Store>,
    packages: Box<dyn PackageProvider>,
    progress: Arc<dyn Progress>,
    /// The builtin for each NAME in a builder `builtin:NAME`.
    builtins: HashMap<String, Box<dyn Builtin>>,
    substituter: Option<Box<dyn Substituter>>,
    executor: Option<Box<dyn RemoteExecutor>>,
    /// The store objects that have already been checked for modifications by hand.
    unmodified_objects: Mutex<HashSet<StorePath>>,
    /// The cache keys that the substituter did not have, so that it is not asked for them again.
    substituter_misses: Mutex<HashSet<StorePath>>,
}

impl Builder {
    /// Creates a builder that has no builtins, no substituter and no remote executor.
    pub fn new(
        store: Arc<Store>,
        packages: impl PackageProvider + 'static,
        progress: Arc<dyn Progress>,
    ) -> Self {
        Self {
            store,
            packages: Box::new(packages),
            progress,
            builtins: HashMap::new(),
            substituter: None,
            executor: None,
            unmodified_objects: Mutex::default(),
            substituter_misses: Mutex::default(),
        }
    }

    /// Registers `builtin` to realise the derivations whose builder is `builtin:NAME`.
    pub fn add_builtin(&mut self, name: &str, builtin: impl Builtin + 'static) {
        self.builtins.insert(name.to_owned(), Box::new(builtin));
    }

    /// Sets the remote executor, which then runs every derivation that does not have to run locally.
    pub fn set_executor(&mut self, executor: impl RemoteExecutor + 'static) {
        self.executor = Some(Box::new(executor));
    }

    /// Sets the binary caches to query before building.
    pub fn set_substituter(&mut self, substituter: impl Substituter + 'static) {
        self.substituter = Some(Box::new(substituter));
    }

    /// Returns the builtin that realises `derivation`, or `None` if its builder is a program.
    fn builtin(&self, derivation: &Derivation) -> Result<Option<&dyn Builtin>> {
        let Some(name) = derivation.builder.strip_prefix(b"builtin:") else { return Ok(None) };
        match self.builtins.get(name.to_str_lossy().as_ref()) {
            Some(builtin) => Ok(Some(builtin.as_ref())),
            None => Err(Error::input(format!("there is no builder '{}'", derivation.builder))),
        }
    }

    /// Returns how running `derivation` is shown in the progress display.
    fn task(&self, derivation: &Derivation) -> Result<ProgressTask> {
        Ok(match self.builtin(derivation)? {
            Some(builtin) => builtin.task(derivation),
            None => ProgressTask { activity: Activity::Build, name: derivation.name.clone() },
        })
    }
}

/// Converts the error of a sandbox that did not start. A program that cannot be executed is a failure of
/// the build, and any other cause is a fault of the host.
pub fn sandbox_error(cause: store_sandbox::SandboxError) -> Error {
    let error = match cause {
        store_sandbox::SandboxError::Execute { .. } => Error::failure(&cause),
        _ => Error { hint: cause.hint(), ..Error::host(&cause) },
    };
    error.with_source(cause)
}

/// Returns the error for a panic. Its category is `Host`, so that the panic is not blamed on the
/// running build or test.
pub fn internal_error() -> Error {
    Error::host("store itself failed; please report this")
}

/// Returns the error for a run that was cancelled.
fn interrupted_error() -> Error {
    Error::failure("it was interrupted").with_kind(ErrorKind::Cancelled)
}
