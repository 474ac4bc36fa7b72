//! The validated model of a Compose project. Nix code reads it as JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Location;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Project {
    /// The services that the profiles enable. There is at least one.
    pub services: BTreeMap<String, Service>,
    /// The Compose files and the files of variables that were read. The files of mounts, secrets and
    /// builds are not listed, because loading only checks that they exist.
    pub files_read: Vec<PathBuf>,
    /// Whether any value came from the process environment, `.env`, an `env_file` or a secret.
    pub has_private_values: bool,
    /// Each warning starts with a file and a line.
    pub warnings: Vec<String>,
}

/// A service has an `image`, a `build` or both.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub location: Location,
    pub image: Option<String>,
    pub build: Option<Build>,
    /// `None` means that the image's entrypoint applies.
    pub entrypoint: Option<Vec<String>>,
    /// `None` means that the image's command applies.
    pub command: Option<Vec<String>>,
    /// Includes the variables of `env_file`. A value of `None` removes the image's variable.
    pub environment: BTreeMap<String, Option<String>>,
    pub user: Option<String>,
    pub group_add: Vec<String>,
    pub working_dir: Option<String>,
    pub hostname: Option<String>,
    pub stop_signal: Option<String>,
    /// In seconds.
    pub stop_grace_period: Option<f64>,
    pub restart: Restart,
    /// `None` means that there is no limit.
    pub max_restarts: Option<u32>,
    pub healthcheck: Option<Healthcheck>,
    /// Includes the services in `links`. Every service here is enabled, and there are no cycles.
    pub depends_on: BTreeMap<String, Condition>,
    /// The TCP ports, with ranges expanded.
    pub ports: Vec<Port>,
    /// Sorted by target, so a mount comes before the mounts below it. No two targets are equal.
    pub mounts: Vec<Mount>,
    /// Maps each network of the service to the names that the service has there besides its own.
    pub networks: BTreeMap<String, Vec<String>>,
    /// Maps an IP address to its names.
    pub extra_hosts: BTreeMap<String, Vec<String>>,
    pub sysctls: BTreeMap<String, String>,
    /// In bytes.
    pub memory_limit: Option<u64>,
    /// Whether the root file system is read-only.
    pub read_only: bool,
}

/// Says how to build a service's image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    pub location: Location,
    /// The absolute path of a directory that exists.
    pub context: PathBuf,
    /// An absolute path. Exactly one of `dockerfile` and `dockerfile_inline` is set.
    pub dockerfile: Option<PathBuf>,
    pub dockerfile_inline: Option<String>,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
    /// Each value is an absolute path, or a URL such as `docker-image://alpine`.
    pub additional_contexts: BTreeMap<String, String>,
    pub network: Option<String>,
    pub no_cache: bool,
    pub pull: bool,
}

/// Says when a service's process is started again after it exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    No,
    Always,
    OnFailure,
}

/// The state that a dependency must reach before the service that depends on it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    Started,
    Healthy,
    Completed,
}

/// For each field that is `None`, the image's setting applies.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Healthcheck {
    /// One of `["NONE"]`, `["CMD", PROGRAM, ...]` and `["CMD-SHELL", TEXT]`.
    pub test: Option<Vec<String>>,
    /// In seconds.
    pub interval: Option<f64>,
    /// In seconds.
    pub timeout: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Port {
    /// The port on which the service listens.
    pub target: u16,
    /// The port on the host, or 0 for any port.
    pub published: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub location: Location,
    /// An absolute path other than `/`, without `.`, `..` or a final slash.
    pub target: String,
    pub read_only: bool,
    #[serde(flatten)]
    pub source: MountSource,
}

/// Says what a mount contains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum MountSource {
    /// A file or a directory of the host. The path is absolute and exists.
    Bind { path: PathBuf },
    /// An empty directory. It stands for a host path that Docker would create, or for a volume with
    /// `nocopy`.
    Empty,
    /// A named or anonymous volume, which starts with the image's files at the target.
    Volume,
    /// A file system in memory. The size is in bytes.
    Tmpfs { size: Option<u64>, mode: Option<u32> },
    /// A secret or a config. Exactly one of `path` and `text` is set.
    File {
        path: Option<PathBuf>,
        text: Option<String>,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        is_secret: bool,
    },
}
