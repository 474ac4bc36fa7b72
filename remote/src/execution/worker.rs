//! The part of remote execution that runs on a worker of the cluster. The cluster starts it as the command
//! of an *action*, with the action's input files in the current directory. It unpacks those files into a
//! store, runs the *job* (one build or test), and writes the action's output files to the same directory.
//! The *manifest* is the input file that describes the job.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use store_builder::{RemoteResult, WorkerRequest};
use store_core::{CancellationToken, Context, Error, Result, Store, files, transfer};

use super::action_files::{
    ActionManifest, INPUTS_DIRECTORY, MANIFEST_FILE, OBJECTS_FILE, RESULT_FILE, WorkerResult,
    parse_narinfo, unpack_compressed_nar,
};
use super::error::timeout_error;
use crate::map_in_parallel;

/// The store directory for an action whose manifest names none. It is removed at the end.
const TEMPORARY_STORE: &str = "root";
/// A test is stopped at most this long before the action's timeout, so that it can still write its report.
const MAX_REPORT_TIME: Duration = Duration::from_secs(10);

/// Performs the action in the current directory, and returns whether the cluster may cache its result.
///
/// `sandbox_check` is an error if this worker cannot create sandboxes. `run_job` builds the derivation or
/// runs the test, and must return soon after `cancellation` is cancelled.
pub fn run_worker(
    sandbox_check: Result<()>,
    cancellation: &CancellationToken,
    run_job: impl FnOnce(&Arc<Store>, &WorkerRequest) -> Result<RemoteResult>,
) -> Result<bool> {
    let manifest = fs::read(MANIFEST_FILE).path_context("read", MANIFEST_FILE.as_ref())?;
    let manifest: ActionManifest<WorkerRequest> =
        serde_json::from_slice(&manifest).path_context("read", MANIFEST_FILE.as_ref())?;
    // Only a test has settings.
    let is_test = manifest.job.settings.is_some();
    let deadline = match manifest.timeout {
        Some(timeout) if is_test => Some(cancel_before_timeout(timeout, cancellation)),
        _ => None,
    };
    // Since Linux 5.12, the root user needs CAP_SETFCAP to map itself into a user namespace, and a worker's
    // container may lack that capability. Other users do not need it.
    let failed_as_root = sandbox_check.is_err() && rustix::process::geteuid().is_root();

    let store_directory = manifest.store_directory.as_deref().unwrap_or(TEMPORARY_STORE);
    let store = sandbox_check.and_then(|()| Store::open(store_directory.as_ref())).map(Arc::new);
    let result = store.clone().and_then(|store| {
        unpack_inputs(&store, &manifest.narinfos)?;
        run_job(&store, &manifest.job)
    });
    let mut result = result.unwrap_or_else(RemoteResult::failed);
    if result.failure.is_some() && cancellation.is_cancelled() {
        let has_timed_out = deadline.is_some_and(|deadline| Instant::now() >= deadline);
        result.failure = Some(if has_timed_out {
            timeout_error()
        } else {
            Error::host("the cluster has stopped the test")
        });
    }
    let is_cacheable = result.failure.is_none() && !result.is_flaky;

    let mut result = WorkerResult::pack(store.as_deref().ok(), result, OBJECTS_FILE.as_ref())?;
    result.failed_as_root = failed_as_root;
    let json = serde_json::to_vec(&result).expect("a result can be serialised");
    fs::write(RESULT_FILE, json).path_context("write", RESULT_FILE.as_ref())?;
    if manifest.store_directory.is_none() {
        // Not every cluster can clean up the store's read-only directories.
        files::remove(TEMPORARY_STORE.as_ref())?;
    }
    Ok(is_cacheable)
}

/// Arranges to cancel the token shortly before the cluster would kill the action. Returns the time of the
/// cancellation.
fn cancel_before_timeout(timeout: Duration, cancellation: &CancellationToken) -> Instant {
    let delay = timeout - MAX_REPORT_TIME.min(timeout / 4);
    let deadline = Instant::now() + delay;
    let cancellation = cancellation.clone();
    thread::spawn(move || {
        if cancellation.sleep(delay).is_ok() {
            cancellation.cancel();
        }
    });
    deadline
}

/// Adds the action's input objects to the store, except those that an earlier action has left there.
fn unpack_inputs(store: &Store, narinfos: &[String]) -> Result<()> {
    let mut missing = Vec::new();
    for text in narinfos {
        let narinfo = parse_narinfo(text)?;
        if !store.contains(&narinfo.claim.path)? {
            missing.push(narinfo);
        }
    }
    // The largest object starts first, so that it is not unpacked alone at the end.
    missing.sort_by_key(|narinfo| Reverse(narinfo.claim.nar_size));
    let unpacked = map_in_parallel(&missing, |narinfo| {
        let path = Path::new(INPUTS_DIRECTORY).join(&narinfo.url);
        unpack_compressed_nar(store, &narinfo.claim, File::open(&path).path_context("read", &path)?)
    })?;
    transfer::register_unpacked(store, unpacked)
}
