//! The state that all branches of one running test share.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python. A *branch* is one network of
//! machines and one Python process, which run some of a test's cases. A test with several cases
//! runs several branches, possibly at the same time. A branch needs a *turn* to run its steps, and
//! `--jobs` sets the number of turns.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::de::DeserializeOwned;
use store_builder::BuildJob;
use store_core::{Error, IgnoredFilesTable, Result, StorePath};
use store_sandbox::Mount;
use store_vmimage::{CacheKey, Manifest, Snapshot, SnapshotWriter};

use crate::backends::Backends;
use crate::binaries::MachineBinaries;
use crate::capacity::{self, BranchPermit, ForkHistory, MemoryForecast};
use crate::case_tree::{CaseTree, SETUP_STEP};
use crate::instrumentation::TestInstrumentation;
use crate::settings::{LineLocator, TestSettings};
use crate::stopwatch::Stopwatch;

/// One test that is being run.
pub(crate) struct TestContext<'a> {
    /// The build of the test's derivation.
    pub job: &'a BuildJob<'a>,
    pub settings: &'a TestSettings,
    /// The names of the cases to run, or `None` to run all of them.
    pub selected_cases: Option<&'a BTreeSet<String>>,
    /// Finds the lines of the test's Python in the user's files. It is `None` if those files are not known.
    pub line_locator: Option<&'a LineLocator>,
    pub backends: Backends,
    pub name: &'a str,
    /// The prefix of the lines that the test prints.
    pub label: String,
    /// The description of each machine.
    pub manifests: Vec<Arc<Manifest>>,
    pub tree: CaseTree,
    /// `None` if no program of the test is instrumented for coverage or with a sanitizer.
    pub instrumentation: Option<TestInstrumentation>,
    pub binaries: MachineBinaries,
    /// The directory that holds the compiled Python package `store_driver`, through which a script
    /// controls the machines. `None` if the machines are driven by a tool that runs no script, such as
    /// `store converge`.
    pub python_client: Option<PathBuf>,
    /// A hash of what every snapshot depends on: this release of `store`, QEMU, the accelerator and
    /// the processor.
    pub host_key: CacheKey,
    /// The time limit for the whole test, from its option `globalTimeout`.
    pub global_timeout: Duration,
    /// The snapshot of the network after `testScript`. Only the command `store forks` creates it,
    /// to give a copy of the network to each of its clients.
    pub prepared_network: OnceLock<Snapshot>,
    /// Measures the time that counts towards `global_timeout`.
    pub stopwatch: Stopwatch,
    pub fork_history: Arc<ForkHistory>,
}

impl TestContext<'_> {
    /// Whether this run may use the cached results of cases, and the snapshots that earlier runs
    /// took after steps.
    pub(crate) fn may_use_cache(&self) -> bool {
        !self.settings.rerun && !self.settings.capture && !self.job.is_check && self.is_cacheable()
    }

    /// Whether later runs may use the results of this run, and the snapshots that it takes after
    /// steps.
    pub(crate) fn is_cacheable(&self) -> bool {
        self.job.derivation.variable("cache") == Some(b"1")
    }

    /// Whether a person at a prompt drives the machines, instead of the script.
    pub(crate) fn is_interactive(&self) -> bool {
        self.job.derivation.variable("interactive") == Some(b"1")
    }

    pub(crate) fn is_case_selected(&self, name: &str) -> bool {
        self.selected_cases.is_none_or(|cases| cases.contains(name))
    }

    /// Looks for a snapshot in the store, and then in the binary caches.
    pub(crate) fn find_snapshot(&self, key: &CacheKey) -> Result<Option<Snapshot>> {
        let path = self.job.cached_object(&key.path(), "a snapshot")?;
        Ok(path.map(|path| Snapshot::at(self.job.store, path)))
    }

    /// Adds a finished snapshot to the store. `kind` becomes a part of the object's name.
    ///
    /// With a `key`, later runs can find the snapshot, and an upload of the test's result to a binary
    /// cache can include it.
    pub(crate) fn add_snapshot(
        &self,
        writer: SnapshotWriter<'_>,
        kind: &str,
        key: Option<&CacheKey>,
    ) -> Result<Snapshot> {
        let snapshot = writer.finish(kind)?;
        // A kernel snapshot is taken before the machine has seen anything of its test.
        if kind != "kernel" {
            self.protect_private_data(&snapshot.path)?;
        }
        if let Some(key) = key {
            self.job.cache_object(&key.path(), &snapshot.path)?;
        }
        Ok(snapshot)
    }

    /// If the test has private inputs, such as a Compose file's secrets, keeps `store push` from uploading
    /// `object`, which this run has made.
    pub(crate) fn protect_private_data(&self, object: &StorePath) -> Result<()> {
        IgnoredFilesTable::new(self.job.store)
            .inherit_marker(object, &self.job.derivation.input_sources)
    }

    /// Returns the cache key of [`Self::prepared_network`].
    ///
    /// It differs from the key of the usual snapshot after `testScript`. That snapshot also holds
    /// a record of the script's calls to the machines, which a new Python process replays to
    /// rebuild its variables. The prepared network has no such record.
    pub(crate) fn prepared_network_key(&self) -> CacheKey {
        self.tree.steps[SETUP_STEP].keys.snapshot.with("forks")
    }

    /// Returns the mount that gives a sandbox the Python package `store_driver`.
    pub(crate) fn python_client_mount(&self) -> Mount {
        Mount::ReadOnly(self.python_client.clone().expect("a test with a script has the client"))
    }

    /// Waits until the limit of `--jobs` and the host's memory allow one more branch to be prepared.
    /// `is_fork` says whether that branch starts from a snapshot of another branch.
    pub(crate) fn wait_for_capacity(&self, is_fork: bool) -> Result<BranchPermit> {
        let limit_mib =
            self.manifests.iter().map(|manifest| capacity::memory_limit(manifest)).sum();
        let history = if is_fork { Some(self.fork_history.clone()) } else { None };
        let forecast = MemoryForecast::new(limit_mib, history);
        let on_long_wait = |mib| {
            self.show(&format!(
                "waiting for {mib} MiB of memory, which other running machines use or may need"
            ));
        };
        // A client of `store forks` may need several copies of the network at once. It would wait
        // for ever if `--jobs` allowed fewer.
        let jobs = if self.settings.forks.is_some() { usize::MAX } else { self.settings.jobs };
        let Self { job, stopwatch, .. } = self;
        BranchPermit::acquire(
            job.store,
            forecast,
            jobs,
            stopwatch,
            job.cancellation(),
            on_long_wait,
        )
        .map_err(|error| self.explain_cancellation(error))
    }

    /// Waits until the limit of `--jobs` allows a branch to run its steps.
    pub(crate) fn wait_for_turn(&self, permit: &BranchPermit) -> Result<()> {
        permit
            .wait_for_turn(self.job.cancellation())
            .map_err(|error| self.explain_cancellation(error))
    }

    /// Replaces the error of a cancelled wait. The `BuildJob` knows whether an interrupt or a problem on
    /// the host, such as a full disk, has ended the wait.
    fn explain_cancellation(&self, error: Error) -> Error {
        self.job.check_cancelled().err().unwrap_or(error)
    }

    /// Starts a QEMU process for each virtual machine ahead of need, for the next time that it is
    /// restored from a snapshot.
    pub(crate) fn start_spare_machines(&self) {
        for manifest in &self.manifests {
            self.backends.for_machine(manifest).start_spare(manifest);
        }
    }

    /// Returns how long the test has been running, without its waits for other tests.
    pub(crate) fn elapsed(&self) -> Duration {
        self.stopwatch.elapsed()
    }

    /// Shows the user a line that concerns the whole test.
    pub(crate) fn show(&self, line: &str) {
        self.job.progress.note(&format!("{}> {line}", self.label));
    }

    /// Returns where a line of the test's Python is written, as "FILE:LINE". `line` is counted from 1, through
    /// all steps up to `step`. `case` is the case that runs the line, if that is known.
    pub(crate) fn locate_line(
        &self,
        case: Option<usize>,
        step: usize,
        line: usize,
    ) -> Option<String> {
        self.line_locator?(&self.tree.position_of(case, step, line)?)
    }

    /// Whether a flag in the derivation's attribute `scriptOptions` is set, such as "ocr".
    pub(crate) fn has_script_option(&self, name: &str) -> Result<bool> {
        Ok(parse_attribute::<serde_json::Value>(self.job, "scriptOptions")?[name] == true)
    }
}

/// Parses the JSON in an attribute of the derivation that `job` realises.
pub(crate) fn parse_attribute<T: DeserializeOwned>(job: &BuildJob<'_>, name: &str) -> Result<T> {
    serde_json::from_str(job.attribute(name)?)
        .map_err(|cause| Error::input(&cause).with_source(cause))
}
