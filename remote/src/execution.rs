//! Runs builds and tests on a cluster, through version 2 of Bazel's Remote Execution API.
//!
//! A *job* is one build or one test. It runs as an *action*, the API's term for a command with its input
//! files.
//!
//! Store paths are absolute, but an action can only have inputs at relative paths. So the action's command
//! is this very program, run as `store worker`. That command unpacks the inputs into a store on the *worker*
//! (the cluster's machine that runs the action), and creates the sandboxes in which the job runs.
//!
//! This file has the client's main loop, which submits an action and retries it when the cluster fails.

mod action;
mod action_files;
mod blobs;
mod capabilities;
mod connection;
mod error;
mod logs;
mod operation;
mod retry_info;
mod settings;
mod worker;

use std::fs::{self, File};
use std::io::BufReader;
use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bazel_remote_apis::build::bazel::remote::execution::v2 as api;
use store_builder::{Progress, RemoteExecutor, RemoteJob, RemoteResult};
use store_core::{CacheEntry, Context, Error, Result, Store};
use tonic::{Code, Status};

use self::action::{Action, WorkerProgram};
use self::action_files::{OBJECTS_FILE, RESULT_FILE, WorkerResult};
use self::capabilities::UploadLimits;
use self::connection::Connection;
use self::error::{AttemptError, describe_status, timeout_error};
use self::logs::ActionLogs;
use self::operation::OperationState;
pub use self::operation::cancel_all_actions;
use self::retry_info::{requested_delay, status_with_details};
pub use self::settings::ClusterSettings;
pub use self::worker::run_worker;

/// How long an unreachable cluster is retried, once it has answered some request.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a cluster that has never answered is retried. This time is short, because most likely the
/// address is wrong.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(5);
/// The delay between attempts starts at this value, and doubles up to [`MAX_RETRY_DELAY`].
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);
/// If a cluster asks for a longer delay than this before the next attempt, the action is given up instead.
const MAX_REQUESTED_DELAY: Duration = Duration::from_secs(600);
/// An action is given up after this many internal errors of the cluster.
const MAX_INTERNAL_ERRORS: u32 = 4;
/// An action is given up after the cluster has accepted it and then lost or aborted it this many times.
const MAX_RUNS: u32 = 10;
/// The platform properties that tell BuildBox, a worker implementation, which user and group to run an
/// action as.
const USER_PROPERTIES: [&str; 2] = ["unixUID", "unixGID"];

/// Remembers across commands that a cluster's actions succeed only if they ask not to run as the root user.
/// The key is the cluster's URL.
struct NeedsNonRootUser;

impl CacheEntry for NeedsNonRootUser {
    const KIND: &str = "cluster-user";
    type Key = str;
    type Value = ();
}

/// The client for a remote execution cluster.
pub struct Cluster {
    store: Arc<Store>,
    settings: ClusterSettings,
    connection: Connection,
    /// This is set once the cluster has reported its capabilities.
    upload_limits: OnceLock<UploadLimits>,
    /// The files that a worker needs to run this program. They are read when the first action is submitted.
    program: OnceLock<Result<WorkerProgram>>,
    progress: Arc<dyn Progress>,
    /// This is set once it is known that actions must ask not to run as the root user.
    needs_non_root_user: OnceLock<()>,
}

/// One job on the cluster, with the state that lasts from one attempt to the next.
struct JobAttempts<'a> {
    job: &'a RemoteJob<'a>,
    logs: ActionLogs<'a>,
    operation: OperationState,
    /// Whether the next attempt may be answered from the cluster's action cache.
    may_use_action_cache: bool,
    /// Whether the current action asks not to run as the root user.
    asks_for_non_root_user: bool,
}

/// What a finished action has produced.
struct ActionOutput {
    result: RemoteResult,
    /// Whether the worker could not create a sandbox because it ran as the root user.
    failed_as_root: bool,
}

impl RemoteExecutor for Cluster {
    fn execute(&self, job: &RemoteJob<'_>) -> Result<RemoteResult> {
        let mut attempts = JobAttempts {
            job,
            logs: ActionLogs::new(job.on_log, job.on_message),
            operation: OperationState::new(),
            may_use_action_cache: job.may_cache,
            asks_for_non_root_user: false,
        };
        let mut delay = FIRST_RETRY_DELAY;
        let mut is_first_failure = true;
        let mut internal_errors = 0;
        loop {
            let status = match self.attempt(&mut attempts) {
                Ok(result) => return Ok(result),
                Err(AttemptError::Fatal(error)) => return Err(error),
                Err(AttemptError::Cluster(status)) => status,
            };
            let operation = &mut attempts.operation;
            if is_first_failure {
                operation.last_contact = Instant::now();
            }
            let requested = requested_delay(&status);
            let has_answered = self.connection.has_answered() || requested.is_some();
            let should_retry = match classify(&status) {
                StatusClass::Outage if has_answered => {
                    operation.last_contact.elapsed() < OUTAGE_TIMEOUT
                }
                StatusClass::Outage => operation.last_contact.elapsed() < FIRST_CONTACT_TIMEOUT,
                StatusClass::InternalError => {
                    internal_errors += 1;
                    internal_errors < MAX_INTERNAL_ERRORS
                }
                StatusClass::Permanent => false,
            };
            let error =
                describe_status(&status).during(format!("the cluster at {}", self.connection.name));
            if !should_retry || (!operation.is_running() && operation.runs >= MAX_RUNS) {
                return Err(error);
            }
            let requested = requested.unwrap_or_default();
            if requested > MAX_REQUESTED_DELAY {
                let seconds = requested.as_secs();
                return Err(
                    error.hint(format!("the cluster says to try again in {seconds} seconds"))
                );
            }
            let pause = delay.max(requested);
            if requested > MAX_RETRY_DELAY || (is_first_failure && has_answered) {
                let seconds = pause.as_secs_f64().ceil();
                let when =
                    if seconds > 1.0 { format!(" in {seconds} seconds") } else { String::new() };
                self.progress.note(&format!("{}; trying again{when}", error.message));
            }
            is_first_failure = false;
            job.cancellation.sleep(pause)?;
            delay = MAX_RETRY_DELAY.min(2 * delay);
        }
    }
}

impl Cluster {
    /// Validates the settings. No request is made yet.
    pub fn new(
        store: Arc<Store>,
        settings: ClusterSettings,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let connection = Connection::new(&settings)?;
        let needs_non_root_user = OnceLock::new();
        if store.cache().get::<NeedsNonRootUser>(&settings.url).is_some()
            && !chooses_user(&settings)
        {
            let _ = needs_non_root_user.set(());
        }
        Ok(Self {
            store,
            settings,
            connection,
            upload_limits: OnceLock::new(),
            program: OnceLock::new(),
            progress,
            needs_non_root_user,
        })
    }

    /// Asks the cluster for its capabilities, unless they are known. Parallel jobs do not wait for each
    /// other's request, because their timeouts would add up if the cluster is down.
    fn upload_limits(&self, job: &RemoteJob<'_>) -> Result<UploadLimits, AttemptError> {
        if let Some(limits) = self.upload_limits.get() {
            return Ok(*limits);
        }
        let limits = capabilities::query(&self.connection, job.cancellation)?;
        Ok(*self.upload_limits.get_or_init(|| limits))
    }

    /// Submits the job's action, or resumes waiting for it, and collects its result.
    fn attempt(&self, attempts: &mut JobAttempts<'_>) -> Result<RemoteResult, AttemptError> {
        let job = attempts.job;
        let limits = self.upload_limits(job)?;
        let program =
            self.program.get_or_init(WorkerProgram::current).as_ref().map_err(Error::clone)?;
        let is_resumed = attempts.operation.is_running();
        if !is_resumed {
            attempts.asks_for_non_root_user = self.needs_non_root_user.get().is_some();
        }
        let mut settings = self.settings.clone();
        if attempts.asks_for_non_root_user {
            settings.properties.extend(USER_PROPERTIES.map(|name| (name.into(), "1000".into())));
        }
        let action =
            Action::new(&self.store, &settings, program, &job.request, &job.inputs, job.may_cache)?;
        if !is_resumed {
            blobs::upload(&self.connection, limits, &self.store, &action.blobs, job.cancellation)?;
        }
        let request = api::ExecuteRequest {
            instance_name: self.connection.instance.clone(),
            skip_cache_lookup: !attempts.may_use_action_cache,
            action_digest: Some(action.digest),
            ..api::ExecuteRequest::default()
        };
        let response = attempts.operation.execute(
            &self.connection,
            request,
            &attempts.logs,
            job.cancellation,
        )?;
        if let Some(status) = response.status {
            match Code::from(status.code) {
                Code::Ok => {}
                Code::DeadlineExceeded => {
                    return Ok(self.collect_after_timeout(response.result, attempts));
                }
                _ => return Err(status_with_details(status).into()),
            }
        }
        let action_result =
            response.result.ok_or_else(|| Status::internal("its answer has no result"))?;

        // The files of a cached result may have been evicted from the cluster's storage. So if anything
        // fails from here on, the next attempt bypasses the action cache.
        let may_use_action_cache = mem::take(&mut attempts.may_use_action_cache);
        // Some clusters cache failed actions too. A failure may have been transient, so the action is run
        // again.
        if may_use_action_cache && response.cached_result && action_result.exit_code != 0 {
            return self.attempt(attempts);
        }
        let ActionOutput { mut result, failed_as_root } =
            self.collect(&action_result, response.cached_result, attempts)?;
        if failed_as_root && !chooses_user(&settings) {
            let note = "the workers cannot create a sandbox as root, so actions ask for unixUID=1000 and unixGID=1000";
            self.needs_non_root_user.get_or_init(|| self.progress.note(note));
            attempts.may_use_action_cache = may_use_action_cache;
            return self.attempt(attempts);
        }
        if attempts.asks_for_non_root_user && result.failure.is_none() {
            self.store.cache().put::<NeedsNonRootUser>(&self.settings.url, &());
        }
        result.is_cache_hit |= response.cached_result;
        Ok(result)
    }

    /// Collects what a cluster has kept of an action that it stopped at its timeout. A worker that got
    /// SIGTERM has written its result files, and one that was killed may have left the end of its log.
    fn collect_after_timeout(
        &self,
        action_result: Option<api::ActionResult>,
        attempts: &JobAttempts<'_>,
    ) -> RemoteResult {
        let mut error = timeout_error();
        if let Some(action_result) = action_result
            && let Ok(output) = self.collect(&action_result, false, attempts)
        {
            return RemoteResult { failure: Some(error), ..output.result };
        }
        error.message += &attempts.logs.stderr.last_lines();
        RemoteResult::failed(error)
    }

    /// Downloads the logs and the output files of a finished action, and adds the store objects that
    /// it has produced to the local store.
    /// `is_cached` says whether the result comes from the cluster's action cache.
    fn collect(
        &self,
        action_result: &api::ActionResult,
        is_cached: bool,
        attempts: &JobAttempts<'_>,
    ) -> Result<ActionOutput, AttemptError> {
        let JobAttempts { job, logs, .. } = attempts;
        let scratch = self.store.scratch()?;
        // The cluster may include a file's contents in the result, or may give only its digest.
        let save = |name: &str, digest: Option<&api::Digest>, inline_contents: &[u8]| {
            let path = scratch.join(name);
            match digest {
                Some(digest) if inline_contents.is_empty() && digest.size_bytes > 0 => {
                    blobs::download(&self.connection, digest, &path, job.cancellation)?;
                }
                _ => fs::write(&path, inline_contents).path_context("write", &path)?,
            }
            Ok::<_, AttemptError>(path)
        };
        let stdout =
            save("stdout", action_result.stdout_digest.as_ref(), &action_result.stdout_raw)?;
        let stderr =
            save("stderr", action_result.stderr_digest.as_ref(), &action_result.stderr_raw)?;
        let output_file = |name| action_result.output_files.iter().rfind(|file| file.path == name);
        let Some((result_file, objects_file)) =
            output_file(RESULT_FILE).zip(output_file(OBJECTS_FILE))
        else {
            logs.stdout.finish(&stdout)?;
            logs.stderr.set_last_lines(&fs::read(&stderr).path_context("read", &stderr)?);
            let message = format!(
                "the worker has ended with status {}, and has left no result{}",
                action_result.exit_code,
                logs.stderr.last_lines()
            );
            return Err(Error::host(message)
                .hint("docs/guides/remote.md says what a worker needs")
                .into());
        };
        let result_file = save(RESULT_FILE, result_file.digest.as_ref(), &result_file.contents)?;
        let objects_file =
            save(OBJECTS_FILE, objects_file.digest.as_ref(), &objects_file.contents)?;
        logs.stdout.finish(&stdout)?;
        // Standard error has the worker's progress messages, which would mislead for a cached result.
        if !is_cached {
            logs.stderr.finish(&stderr)?;
        }

        let reader = BufReader::new(File::open(&result_file).path_context("read", &result_file)?);
        let worker_result: WorkerResult =
            serde_json::from_reader(reader).context("read the worker's result")?;
        let failed_as_root = worker_result.failed_as_root;
        let result = worker_result
            .unpack(&self.store, &objects_file)
            .map_err(|error| error.during("the worker's result"))?;
        Ok(ActionOutput { result, failed_as_root })
    }
}

/// Returns whether the platform properties already say which user an action is to run as.
fn chooses_user(settings: &ClusterSettings) -> bool {
    settings.properties.iter().any(|(name, _)| USER_PROPERTIES.contains(&name.as_str()))
}

/// How an error from the cluster is retried.
#[derive(Debug, PartialEq)]
enum StatusClass {
    /// The cluster is unreachable or overloaded. The action is retried for a limited time.
    Outage,
    /// The cluster has made a mistake. The action is retried a limited number of times.
    InternalError,
    Permanent,
}

fn classify(status: &Status) -> StatusClass {
    // A broken connection can have almost any code, but only its status has an underlying error.
    if std::error::Error::source(status).is_some() {
        return StatusClass::Outage;
    }
    match status.code() {
        Code::Unavailable | Code::ResourceExhausted | Code::Aborted | Code::DeadlineExceeded => {
            StatusClass::Outage
        }
        // With these two codes, the cluster has evicted an input, which the next attempt uploads again.
        Code::FailedPrecondition | Code::NotFound => StatusClass::InternalError,
        Code::Internal | Code::Unknown | Code::DataLoss | Code::Cancelled => {
            StatusClass::InternalError
        }
        // A cluster that says when to try again does not consider the error permanent.
        _ if requested_delay(status).is_some() => StatusClass::InternalError,
        _ => StatusClass::Permanent,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_connection_is_an_outage_whatever_its_code() {
        let broken = Status::from_error(Box::new(std::io::Error::other("connection reset")));
        assert_eq!(classify(&broken), StatusClass::Outage);
        assert_eq!(
            classify(&Status::new(broken.code(), "from the server")),
            StatusClass::InternalError
        );
        assert_eq!(classify(&Status::permission_denied("")), StatusClass::Permanent);
    }
}
