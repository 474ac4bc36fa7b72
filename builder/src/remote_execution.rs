//! Both ends of remote execution: sends a derivation to a worker, and runs it on that worker.
//!
//! The client's builder turns a derivation whose inputs are all built into a [`WorkerRequest`]. The
//! caller supplies a [`RemoteExecutor`], which carries the request and the inputs to a worker. The
//! worker's builder runs the request with [`Builder::run_request`], and the executor brings the
//! [`RemoteResult`] back.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use store_core::{
    CancellationToken, Context, Derivation, DerivationOutput, Error, ErrorCategory, FailureHistory,
    Outputs, Result, StorePath, alias_key, files,
};

use crate::log::log_hint;
use crate::ready::{ReadyDerivation, RunContext, RunResult};
use crate::{Activity, BuildLimits, Builder, RealiseOptions, Verdict, explain, failure_history};

/// A client of a cluster of workers.
pub trait RemoteExecutor: Send + Sync {
    /// Runs `job` on a worker, and adds its outputs to the local store. An error means that the remote
    /// execution itself failed. A failure of the build is reported in the result.
    fn execute(&self, job: &RemoteJob<'_>) -> Result<RemoteResult>;
}

/// Everything that a worker is told about a derivation, apart from the contents of its inputs.
#[derive(Serialize, Deserialize)]
pub struct WorkerRequest {
    /// The store path of the derivation as the evaluator wrote it.
    path: String,
    /// The store path of the resolved derivation, in which each input derivation is replaced by the
    /// paths of its outputs.
    #[serde(rename = "key")]
    cache_key: String,
    /// The resolved derivation, in the ATerm format of `.drv` files.
    resolved: Vec<u8>,
    /// The store path of the root file system, for a sandboxed build.
    #[serde(rename = "root")]
    rootfs: Option<String>,
    limits: BuildLimits,
    /// For a test, the two histories of its earlier failures; see the module `failure_history`.
    /// They keep the worker from using a cached pass of a test that has failed since. They are also
    /// part of the digest under which the cluster caches the request, so the cluster does not
    /// return such a pass either.
    histories: Vec<FailureHistory>,
    /// For a builtin, the text that [`Builtin::worker_settings`](crate::Builtin::worker_settings) returned.
    pub settings: Option<String>,
}

/// What a [`RemoteExecutor`] needs in order to run one derivation.
pub struct RemoteJob<'a> {
    /// The request to send to the worker.
    pub request: WorkerRequest,
    /// The store objects to upload: the closure of the derivation's inputs and root file system.
    pub inputs: BTreeSet<StorePath>,
    /// Whether the cluster may answer from its action cache, and may add to that cache.
    pub may_cache: bool,
    pub cancellation: &'a CancellationToken,
    /// Receives whole lines of the build's log.
    pub on_log: &'a (dyn Fn(&[u8]) + Sync),
    /// Receives whole lines of the worker's own messages.
    pub on_message: &'a (dyn Fn(&[u8]) + Sync),
}

/// The result of a run on a worker. A failed test has both outputs (its report) and a failure.
pub struct RemoteResult {
    pub outputs: Outputs,
    pub failure: Option<Error>,
    /// Whether the outputs were cached, so that the derivation did not have to run.
    pub is_cache_hit: bool,
    /// The failure histories of the request, as they are after the run.
    pub histories: Vec<FailureHistory>,
    /// Whether this is a pass of a flaky test, which the cluster must not cache.
    pub is_flaky: bool,
}

impl RemoteResult {
    /// Creates the result of a run that has failed without producing outputs.
    pub fn failed(error: Error) -> Self {
        Self {
            outputs: Outputs::new(),
            failure: Some(error),
            is_cache_hit: false,
            histories: Vec::new(),
            is_flaky: false,
        }
    }
}

impl WorkerRequest {
    /// Returns the store path of the derivation as the evaluator wrote it.
    pub fn path(&self) -> Result<StorePath> {
        self.path.parse().map_err(Error::input)
    }
}

impl Builder {
    /// Runs a client's request on this worker. The request's inputs must already be in the store.
    /// Cancelling `cancellation` ends a test early, but still produces its report.
    pub fn run_request(
        &self,
        request: &WorkerRequest,
        cancellation: &CancellationToken,
    ) -> Result<RemoteResult> {
        let path = request.path()?;
        let cache_key = request.cache_key.parse().map_err(Error::input)?;
        let resolved = Derivation::from_aterm(&cache_key, &request.resolved)?;
        let rootfs = request.rootfs.as_deref().map(str::parse).transpose().map_err(Error::input)?;
        let task = self.task(&resolved)?;
        // A test's failures are recorded under its alias key: a hash of its derivation and of
        // `store.lock`, which pins package versions. A worker has no such file, and hashes the
        // cache key in its place.
        let test_alias_key = match task.activity {
            Activity::Test => Some(alias_key(&path, &request.cache_key)),
            _ => None,
        };
        let ready = ReadyDerivation {
            path,
            resolved,
            cache_key,
            rootfs,
            task,
            origin: None,
            cached_outputs: None,
            is_check: false,
            test_alias_key,
        };
        merge_histories(self, &ready, &request.histories)?;

        let options = RealiseOptions { limits: request.limits, ..RealiseOptions::default() };
        let context = RunContext { options, cancellation, is_on_worker: true, free_slot: &|| () };
        let result = match self.run(&ready, &context, &mut None) {
            Ok(RunResult { outputs, verdict: Verdict::Passed, is_cache_hit }) => RemoteResult {
                is_flaky: !self.is_cacheable(&ready, &outputs)?,
                outputs,
                failure: None,
                is_cache_hit,
                histories: Vec::new(),
            },
            Ok(RunResult { outputs, verdict: Verdict::Failed(error), .. }) => {
                RemoteResult { outputs, ..RemoteResult::failed(error) }
            }
            Err(error) => RemoteResult::failed(error),
        };
        Ok(RemoteResult { histories: read_histories(self, &ready)?, ..result })
    }
}

/// Whether `ready` is sent to a worker. Downloads run locally, because their credentials are here.
/// A comparison for `--check` also runs locally, and so does a build whose files the user wants to
/// inspect if it fails.
pub(crate) fn runs_remotely(
    builder: &Builder,
    ready: &ReadyDerivation,
    options: RealiseOptions,
) -> bool {
    let derivation = &ready.resolved;
    if builder.executor.is_none()
        || ready.cached_outputs.is_some()
        || options.keep_failed_builds
        || derivation.flag("preferLocalBuild") == Some(true)
    {
        return false;
    }
    match builder.builtin(derivation) {
        Ok(Some(builtin)) => builtin.worker_settings(&ready.path, derivation).is_some(),
        _ => {
            !derivation.outputs.values().any(|output| matches!(output, DerivationOutput::Fixed(_)))
        }
    }
}

/// Runs `ready` on a worker, and logs and caches it as if it had run locally.
pub(crate) fn run_remotely(
    builder: &Builder,
    executor: &dyn RemoteExecutor,
    ready: &ReadyDerivation,
    context: &RunContext<'_>,
) -> Result<RunResult> {
    let ReadyDerivation { path, resolved, cache_key, rootfs, task, .. } = ready;
    let inputs = builder.store.closure(resolved.input_sources.iter().chain(rootfs))?;
    builder.check_unmodified(&inputs)?;
    let log_path = builder.store.log_path(path);
    files::remove(&log_path)?;
    let log = Mutex::new(File::create(&log_path).path_context("create", &log_path)?);
    let on_log = |lines: &[u8]| {
        let _ = log.lock().write_all(lines);
        builder.progress.printed(task, &String::from_utf8_lossy(lines));
    };
    let on_message =
        |lines: &[u8]| builder.progress.note(String::from_utf8_lossy(lines).trim_end());
    let request = WorkerRequest {
        path: path.to_string(),
        cache_key: cache_key.to_string(),
        resolved: resolved.to_aterm(),
        rootfs: rootfs.as_ref().map(StorePath::to_string),
        limits: context.options.limits,
        histories: read_histories(builder, ready)?,
        settings: builder
            .builtin(resolved)?
            .and_then(|builtin| builtin.worker_settings(path, resolved)),
    };
    let job = RemoteJob {
        request,
        inputs,
        may_cache: builder.may_use_cache(path, resolved),
        cancellation: context.cancellation,
        on_log: &on_log,
        on_message: &on_message,
    };
    let result = executor.execute(&job)?;

    merge_histories(builder, ready, &result.histories)?;
    if !context.cancellation.is_cancelled() {
        explain::record_run(builder, ready, result.failure.is_none());
    }
    let verdict = match result.failure {
        None => Verdict::Passed,
        Some(mut error) => {
            // The worker names no log file, because the user can read only this host's copy.
            let is_failed_build = rootfs.is_some() && error.category == ErrorCategory::Failure;
            let has_log = log_path.metadata().is_ok_and(|metadata| metadata.len() > 0);
            if is_failed_build && has_log && error.hint.is_none() {
                error.hint = Some(log_hint(&log_path));
            }
            if result.outputs.is_empty() {
                return Err(error);
            }
            Verdict::Failed(error)
        }
    };
    if !result.outputs.keys().eq(resolved.outputs.keys()) {
        return Err(Error::host(
            "the outputs that the worker has sent are not those of the derivation",
        ));
    }
    builder.cache_result(ready, &result.outputs, &verdict, BTreeSet::new())?;
    Ok(RunResult { outputs: result.outputs, verdict, is_cache_hit: result.is_cache_hit })
}

/// Returns the two failure histories of a test, and none for any other derivation.
fn read_histories(builder: &Builder, ready: &ReadyDerivation) -> Result<Vec<FailureHistory>> {
    let Some(keys) = failure_history::history_keys(builder, ready)? else { return Ok(Vec::new()) };
    keys.iter().map(|key| builder.store.cache().failure_history(key)).collect()
}

/// Merges into the store's own histories what [`read_histories`] has returned on another host.
fn merge_histories(
    builder: &Builder,
    ready: &ReadyDerivation,
    histories: &[FailureHistory],
) -> Result<()> {
    let Some(keys) = failure_history::history_keys(builder, ready)? else { return Ok(()) };
    for (key, other) in keys.iter().zip(histories) {
        builder.store.cache().update_failure_history(key, |history| history.merge(other))?;
    }
    Ok(())
}
