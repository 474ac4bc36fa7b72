//! The flags that send builds and tests to a cluster that speaks Bazel's Remote Execution API.

use std::env;
use std::path::PathBuf;

use store_core::{Error, Result};
use store_remote::{ClientIdentity, ClusterSettings};

use crate::flags::amounts::TimeSpan;

/// The environment variable that has headers for the cluster, one on each line.
const HEADERS_VARIABLE: &str = "STORE_REMOTE_HEADERS";

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Remote execution")]
pub(crate) struct ClusterFlags {
    /// Run builds and tests on this cluster, through Bazel's Remote Execution API: grpcs://HOST:PORT, grpc://HOST:PORT or unix:PATH
    #[arg(long, value_name = "URL", env = "STORE_REMOTE", hide_env_values = true)]
    remote: Option<String>,
    /// The cluster's instance name [default: the path in the URL of --remote]
    #[arg(long, value_name = "NAME", env = "STORE_REMOTE_INSTANCE")]
    remote_instance: Option<String>,
    /// A header to send with each request to the cluster; may be repeated [env: STORE_REMOTE_HEADERS, one per line]
    #[arg(long, value_name = "NAME=VALUE")]
    remote_header: Vec<String>,
    /// A platform property that the cluster's workers must have; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    remote_property: Vec<String>,
    /// The CA certificate with which to verify the cluster [default: the CAs that the host trusts]
    #[arg(long, value_name = "FILE")]
    remote_ca: Option<PathBuf>,
    /// A TLS client certificate to present to the cluster
    #[arg(long, value_name = "FILE", requires = "remote_key")]
    remote_cert: Option<PathBuf>,
    /// The private key for --remote-cert
    #[arg(long, value_name = "FILE", requires = "remote_cert")]
    remote_key: Option<PathBuf>,
    /// A directory on each worker in which to keep a store between builds and tests, so that snapshots of machines are reused
    #[arg(long, value_name = "DIR", env = "STORE_REMOTE_ROOT")]
    remote_root: Option<String>,
    /// How long each build or test may run on the cluster [default: the cluster's own limit]
    #[arg(long, value_name = "TIME")]
    remote_timeout: Option<TimeSpan>,
}

impl ClusterFlags {
    /// Returns a hash of the flags that choose the workers, or the empty string without a cluster.
    /// If a test's machines are containers, its result depends on the kernel that runs them. The
    /// workers' kernel is unknown here, so cache keys include this hash in place of that kernel.
    /// The URL is hashed because it may hold a password.
    pub(crate) fn fingerprint(&self) -> String {
        let Some(url) = self.url() else { return String::new() };
        let choice = format!("{:?}", (url, &self.remote_instance, &self.remote_property));
        format!("; cluster {}", blake3::hash(choice.as_bytes()))
    }

    /// Validates the flags. Returns `None` if the work is to run on this host.
    pub(crate) fn to_settings(&self, is_offline: bool) -> Result<Option<ClusterSettings>> {
        let Some(url) = self.url() else { return Ok(None) };
        if is_offline && !url.starts_with("unix:") {
            return Err(Error::input("--offline forbids --remote"));
        }
        if self.remote_root.as_ref().is_some_and(|directory| !directory.starts_with('/')) {
            return Err(Error::input("--remote-root takes an absolute path"));
        }
        let from_environment = env::var(HEADERS_VARIABLE).unwrap_or_default();
        let headers = from_environment
            .lines()
            .filter(|line| !line.trim().is_empty())
            .chain(self.remote_header.iter().map(String::as_str));
        let properties = self.remote_property.iter().map(String::as_str);
        let identity_files = self.remote_cert.clone().zip(self.remote_key.clone());
        Ok(Some(ClusterSettings {
            url: url.to_owned(),
            instance: self.remote_instance.clone(),
            headers: parse_pairs(headers, &['=', ':'], "a header")?,
            properties: parse_pairs(properties, &['='], "a property")?,
            ca_certificate: self.remote_ca.clone(),
            identity: identity_files.map(|(certificate, key)| ClientIdentity { certificate, key }),
            worker_store: self.remote_root.clone(),
            timeout: self.remote_timeout.map(|span| span.0).filter(|timeout| !timeout.is_zero()),
        }))
    }

    /// Returns the cluster's URL. An empty URL means no cluster, so that `--remote=` can override
    /// the variable `STORE_REMOTE`.
    fn url(&self) -> Option<&str> {
        self.remote.as_deref().filter(|url| !url.is_empty())
    }
}

/// Splits each text into a name and a value at the first of `separators`. The error does not quote the
/// text, because it may be a secret.
fn parse_pairs<'a>(
    texts: impl Iterator<Item = &'a str>,
    separators: &[char],
    description: &str,
) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    for text in texts {
        let Some((name, value)) = text.split_once(separators) else {
            return Err(Error::input(format!(
                "{description} for the cluster is written NAME=VALUE"
            )));
        };
        pairs.push((name.trim().into(), value.trim().into()));
    }
    Ok(pairs)
}
