//! Runs builds and tests through the Remote Execution API, version 2.
//!
//! Store paths are absolute, and an action's inputs are not. So the action's command is this very
//! program, which unpacks its inputs into a store, and runs the order in its own sandboxes.

mod action;
mod blobs;
mod connection;
mod logs;
mod operation;
mod parcel;
mod worker;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bazel_remote_apis::build::bazel::remote::execution::v2 as api;
use store_builder::{Commission, Executor, Fulfilment, Progress};
use store_core::{Context, Error, Result, Store};
use tonic::{Code, Status};

use self::action::{Action, Program};
use self::connection::Connection;
use self::logs::Logs;
pub use self::operation::cancel_all;
use self::parcel::{OBJECTS, RECEIPT, Receipt};
pub use self::worker::work;

/// How long a cluster may go on failing: once it has answered, and before that.
const OUTAGE: Duration = Duration::from_secs(120);
const FIRST_CONTACT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// How often an action is tried that the cluster itself has failed at.
const MOST_FAULTS: u32 = 4;
/// And one that it keeps losing or giving up.
const MOST_RUNS: u32 = 10;
/// The properties by which BuildBox is told whom to run an action as.
const USER: [&str; 2] = ["unixUID", "unixGID"];
/// Notes the clusters on which that has helped.
const ASKS_FOR_USER: &str = "cluster-user";
const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub struct ClusterSettings {
    pub url: String,
    pub instance: Option<String>,
    pub headers: Vec<(String, String)>,
    /// They choose the workers.
    pub properties: Vec<(String, String)>,
    pub authority: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A store on the workers, which is kept from one action to the next.
    pub worker_root: Option<String>,
    pub timeout: Option<Duration>,
}

pub struct Cluster {
    store: Arc<Store>,
    settings: ClusterSettings,
    connection: Connection,
    program: OnceLock<Result<Program>>,
    progress: Arc<dyn Progress>,
    /// Actions ask not to be run as root.
    asks_for_user: OnceLock<()>,
}

/// Why an attempt has given no verdict.
enum Setback {
    Cluster(Status),
    /// Another attempt would help no more.
    Final(Error),
}

/// What lasts from one attempt at an order to the next.
struct Attempts {
    may_recall: bool,
    has_user: bool,
    /// How often the cluster has taken the action on.
    runs: u32,
    /// The operation that may still be running.
    operation: Option<operation::Open>,
    /// When the cluster was last seen to work on it.
    heard: Instant,
}

impl ClusterSettings {
    fn names_user(&self) -> bool {
        self.properties.iter().any(|(name, _)| USER.contains(&&**name))
    }
}

impl Cluster {
    /// Nothing is asked of it yet.
    pub fn new(
        store: Arc<Store>,
        settings: ClusterSettings,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let connection = Connection::new(&settings)?;
        let known =
            store.notes(ASKS_FOR_USER).read::<()>(&settings.url).filter(|_| !settings.names_user());
        let asks_for_user = known.map_or_else(OnceLock::new, OnceLock::from);
        Ok(Self { store, settings, connection, program: OnceLock::new(), progress, asks_for_user })
    }

    fn attempt(
        &self,
        commission: &Commission<'_>,
        attempts: &mut Attempts,
        logs: &Logs<'_>,
    ) -> Result<Fulfilment, Setback> {
        let program = self.program.get_or_init(Program::ours).as_ref().map_err(Error::clone)?;
        let mut settings = self.settings.clone();
        if attempts.operation.is_none() {
            attempts.has_user = self.asks_for_user.get().is_some();
        }
        settings.properties.extend(
            USER.iter().filter(|_| attempts.has_user).map(|it| (it.to_string(), "1000".into())),
        );
        let action = Action::new(&self.store, &settings, program, commission)?;
        if attempts.operation.is_none() {
            self.connection.upload(&self.store, &action.blobs, commission.cancelled)?;
        }
        let response =
            self.connection.operate(&action.digest, attempts, logs, commission.cancelled)?;
        if let Some(status) = response.status.filter(|it| it.code != 0) {
            return match Code::from(status.code) {
                Code::DeadlineExceeded => {
                    Ok(self.collect_partial(response.result, logs, commission))
                }
                code => Err(Status::new(code, status.message).into()),
            };
        }
        let result = response.result.ok_or_else(|| Status::internal("its answer has no result"))?;
        // What the cluster remembers may be gone from its storage.
        let may_recall = std::mem::take(&mut attempts.may_recall);
        // Some remember failures too.
        if may_recall && response.cached_result && result.exit_code != 0 {
            return self.attempt(commission, attempts, logs);
        }
        let (fulfilment, wants_user) =
            self.collect(&result, response.cached_result, logs, commission)?;
        if wants_user && !settings.names_user() {
            let note = "the workers can make no sandbox as root, so actions ask for unixUID=1000 and unixGID=1000";
            self.asks_for_user.get_or_init(|| self.progress.note(note));
            attempts.may_recall = may_recall;
            return self.attempt(commission, attempts, logs);
        }
        if attempts.has_user && fulfilment.failure.is_none() {
            self.store.notes(ASKS_FOR_USER).write(&self.settings.url, &());
        }
        Ok(Fulfilment {
            is_remembered: fulfilment.is_remembered || response.cached_result,
            ..fulfilment
        })
    }

    /// Takes what a cluster has kept of an action that it stopped at its timeout. A worker that got
    /// SIGTERM has written a report, and one that was killed may have left the end of its log.
    fn collect_partial(
        &self,
        result: Option<api::ActionResult>,
        logs: &Logs<'_>,
        commission: &Commission<'_>,
    ) -> Fulfilment {
        match result.map(|result| self.collect(&result, false, logs, commission)) {
            Some(Ok((fulfilment, _))) => Fulfilment { failure: Some(timed_out()), ..fulfilment },
            _ => {
                let error = timed_out();
                Fulfilment::failed(Error { message: error.message + &logs.last_notes(), ..error })
            }
        }
    }

    /// Also says whether the worker has failed for being root.
    fn collect(
        &self,
        result: &api::ActionResult,
        is_old: bool,
        logs: &Logs<'_>,
        commission: &Commission<'_>,
    ) -> Result<(Fulfilment, bool), Setback> {
        let scratch = self.store.scratch()?;
        let save = |name: &str, digest: Option<&api::Digest>, inline: &[u8]| {
            let path = scratch.join(name);
            match digest.filter(|it| inline.is_empty() && it.size_bytes > 0) {
                Some(digest) => self.connection.download(digest, &path, commission.cancelled)?,
                None => fs::write(&path, inline).path_context("write", &path)?,
            }
            Ok::<_, Setback>(path)
        };
        let stdout = save("stdout", result.stdout_digest.as_ref(), &result.stdout_raw)?;
        let stderr = save("stderr", result.stderr_digest.as_ref(), &result.stderr_raw)?;
        let outputs = BTreeMap::from_iter(result.output_files.iter().map(|it| (&*it.path, it)));
        let (Some(receipt), Some(objects)) = (outputs.get(RECEIPT), outputs.get(OBJECTS)) else {
            logs.finish(0, &stdout)?;
            logs.keep_last_notes(&fs::read(&stderr).path_context("read", &stderr)?);
            let said = logs.last_notes();
            let problem = format!(
                "the worker has ended with status {}, and without a result{said}",
                result.exit_code
            );
            return Err(Error::host(problem)
                .hint("docs/guides/remote.md says what a worker needs")
                .into());
        };
        let receipt = save(RECEIPT, receipt.digest.as_ref(), &receipt.contents)?;
        let objects = save(OBJECTS, objects.digest.as_ref(), &objects.contents)?;
        logs.finish(0, &stdout)?;
        if !is_old {
            logs.finish(1, &stderr)?;
        }
        let receipt = serde_json::from_reader(BufReader::new(
            File::open(&receipt).path_context("read", &receipt)?,
        ));
        let receipt: Receipt = receipt.context("read the worker's result")?;
        let wants_user = receipt.wants_user;
        Ok((
            receipt.open(&self.store, &objects).map_err(|it| it.during("the worker's result"))?,
            wants_user,
        ))
    }
}

impl Executor for Cluster {
    fn execute(&self, commission: &Commission<'_>) -> Result<Fulfilment> {
        let logs = Logs::new([commission.printed, commission.noted]);
        let mut attempts = Attempts {
            may_recall: commission.may_cache,
            has_user: false,
            runs: 0,
            operation: None,
            heard: Instant::now(),
        };
        let (mut pause, mut faults, name) = (TICK, 0, &self.connection.name);
        loop {
            let status = match self.attempt(commission, &mut attempts, &logs) {
                Ok(fulfilment) => return Ok(fulfilment),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Cluster(status)) => status,
            };
            if pause == TICK {
                attempts.heard = Instant::now();
            }
            let patience = if self.connection.has_answered() { OUTAGE } else { FIRST_CONTACT };
            let goes_on = match status.code() {
                // A connection that breaks shows as any of these, with its cause.
                _ if std::error::Error::source(&status).is_some() => {
                    attempts.heard.elapsed() < patience
                }
                Code::Unavailable
                | Code::ResourceExhausted
                | Code::Aborted
                | Code::DeadlineExceeded => attempts.heard.elapsed() < patience,
                // With the first two, it has evicted something, which the next attempt sends again.
                Code::FailedPrecondition
                | Code::NotFound
                | Code::Internal
                | Code::Unknown
                | Code::DataLoss
                | Code::Cancelled => {
                    faults += 1;
                    faults < MOST_FAULTS
                }
                _ => false,
            };
            let error = connection::describe(&status).during(format!("the cluster at {name}"));
            if !goes_on || attempts.operation.is_none() && attempts.runs >= MOST_RUNS {
                return Err(error);
            }
            if pause == TICK && self.connection.has_answered() {
                self.progress.note(&format!("{}; trying again", error.message));
            }
            pause = LONGEST_PAUSE.min(2 * pause);
            let began = Instant::now();
            while began.elapsed() < pause {
                if commission.cancelled.is_cancelled() {
                    return Err(Error::failure("cancelled"));
                }
                std::thread::sleep(TICK);
            }
        }
    }
}

fn timed_out() -> Error {
    Error::failure("it has run into the cluster's limit on time").hint("set --remote-timeout")
}

impl From<Status> for Setback {
    fn from(status: Status) -> Self {
        Self::Cluster(status)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}
