//! The settings for a remote execution cluster, which come from the `--remote…` flags.

use std::path::PathBuf;
use std::time::Duration;

use store_http::ClientIdentity;

/// How to reach a cluster, and how it is to run actions. An action is one build or test, as the cluster
/// sees it.
#[derive(Clone, Default)]
pub struct ClusterSettings {
    /// The address, as `grpcs://HOST:PORT`, `grpc://HOST:PORT` or `unix:PATH`.
    pub url: String,
    /// The instance name of the Remote Execution API. The default is the path in `url`.
    pub instance: Option<String>,
    /// The names and values of headers to send with each request, such as credentials.
    pub headers: Vec<(String, String)>,
    /// The names and values of the platform properties by which the cluster chooses workers.
    pub properties: Vec<(String, String)>,
    /// A PEM file with the certificate authority to trust instead of the host's authorities.
    pub ca_certificate: Option<PathBuf>,
    pub identity: Option<ClientIdentity>,
    /// A store directory on the workers, which is kept from one action to the next.
    pub worker_store: Option<String>,
    /// How long each action may run. The default is the cluster's own limit.
    pub timeout: Option<Duration>,
}
