//! The description of a *job*, which is a background program that a machine's configuration declares,
//! and the messages about a job's start.
//!
//! The *agent* is our program inside each machine. `lib/test/jobs.nix` writes the descriptions as JSON,
//! so the names of fields and variants must match that file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One job. Without systemd, the agent runs the job's process. With systemd, the process belongs to a
/// service of the same name, and the agent only decides when that service starts and when it is ready.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub name: String,
    pub command: Vec<String>,
    /// `USER` or `USER:GROUP`, each as a name or a number.
    pub user: String,
    pub environment: BTreeMap<String, String>,
    pub directory: Option<String>,
    pub restart: Restart,
    /// Whether the job is meant to end. It is then ready once it has exited with 0.
    pub oneshot: bool,
    pub started_by: JobStarter,
    /// What the job waits for before it starts.
    pub after: Vec<Dependency>,
    pub ready: Option<ReadyCheck>,
    /// This is set if the job is the entrypoint of a container image.
    pub entrypoint: Option<Entrypoint>,
}

/// When a job is started again after its process has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    #[default]
    No,
    OnFailure,
    Always,
}

/// What becomes of a job whose process has ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum AfterExit {
    /// The job's restart policy starts it again.
    Restarts,
    /// The job has ended by itself, and is not started again.
    StaysDown,
    /// The test script or a shutdown had asked the job to stop.
    WasStopped,
}

/// Who starts a job first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum JobStarter {
    /// systemd starts the job as a part of its boot.
    Systemd,
    /// The agent starts the job after the boot, once the job's dependencies are ready.
    #[default]
    Agent,
    /// The job runs only when the test script starts it.
    Script,
}

/// Something that a job waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Dependency {
    /// Another job has to be ready or, with `only_started`, to have started.
    Job { id: JobId, only_started: bool },
    /// A TCP port of this machine of the test has to accept connections.
    Port { node: String, port: u16 },
}

/// Names a job of any machine of the test.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobId {
    /// The name of the job's machine, or `None` for a job of this machine.
    pub node: Option<String>,
    pub job: String,
}

/// The command that tells whether a job is ready. It runs with the job's user, environment and directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReadyCheck {
    pub command: Vec<String>,
    /// After this many seconds, one run of the command is killed, and counts as failed.
    pub timeout: f64,
    /// The TCP ports that a container image exposes. If the command succeeds while none of them is open,
    /// it may have reached only a temporary server, such as the one with which PostgreSQL's image
    /// initialises its database. The command then has to keep succeeding for `interval` seconds.
    pub ports: Vec<u16>,
    pub interval: f64,
}

/// The settings that only the entrypoint of a container image has. They mean what they mean in Docker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entrypoint {
    pub stop_signal: i32,
    /// The number of seconds between the stop signal and SIGKILL.
    pub stop_timeout: f64,
    pub max_restarts: Option<u32>,
    /// Further supplementary groups, each as a name or a number.
    pub extra_groups: Vec<String>,
}

/// How far the latest start of a job has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum JobProgress {
    /// The job has not been started, or was stopped before it became ready.
    #[default]
    Idle,
    /// The job waits for the dependency that the text names.
    Waiting(String),
    /// The job has started, and is not ready yet. The text says how its ready check last failed, and is
    /// empty if there is no such failure.
    Started(String),
    Ready,
    /// The job will not become ready.
    Failed {
        reason: String,
        /// Is false if the job never ran, because one of its dependencies has failed.
        has_started: bool,
        /// Is true for a oneshot job that the test script did not start.
        fails_test: bool,
    },
}

impl JobProgress {
    /// Whether the job is on its way to being ready.
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Waiting(_) | Self::Started(_))
    }
}

impl Dependency {
    /// Returns the name of the machine that has to run, or `None` for a job of the same machine.
    pub fn node(&self) -> Option<&str> {
        match self {
            Self::Job { id, .. } => id.node.as_deref(),
            Self::Port { node, .. } => Some(node),
        }
    }
}

/// Formats the dependency as it is written in the option `after`.
impl std::fmt::Display for Dependency {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(node) = self.node() {
            write!(f, "{node}:")?;
        }
        match self {
            Self::Job { id, .. } => write!(f, "{}", id.job),
            Self::Port { port, .. } => write!(f, "{port}"),
        }
    }
}
