//! The flags that name a cluster.

use std::env;
use std::path::PathBuf;

use store_core::{Error, Result};
use store_remote::ClusterSettings;

use crate::amounts::Time;

/// How many actions run at once, unless `-j` says.
pub(crate) const DEFAULT_JOBS: usize = 64;
/// A line for each.
const HEADERS: &str = "STORE_REMOTE_HEADERS";

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Remote execution")]
pub(crate) struct ClusterFlags {
    /// Run builds and tests on this cluster: grpcs://HOST:PORT, grpc://HOST:PORT or unix:PATH
    #[arg(long, value_name = "URL", env = "STORE_REMOTE", hide_env_values = true)]
    remote: Option<String>,
    /// The name of its instance [default: the URL's path]
    #[arg(long, value_name = "NAME", env = "STORE_REMOTE_INSTANCE")]
    remote_instance: Option<String>,
    /// A header for each request; may be given several times [env: STORE_REMOTE_HEADERS, a line for each]
    #[arg(long, value_name = "NAME=VALUE")]
    remote_header: Vec<String>,
    /// A property that workers have to have; may be given several times
    #[arg(long, value_name = "NAME=VALUE")]
    remote_property: Vec<String>,
    /// The authority that has signed its certificate [default: the host's]
    #[arg(long, value_name = "FILE")]
    remote_ca: Option<PathBuf>,
    /// A certificate to show to it
    #[arg(long, value_name = "FILE", requires = "remote_key")]
    remote_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "remote_cert")]
    remote_key: Option<PathBuf>,
    /// A folder on the workers for a store that outlasts an action, with its roots and snapshots
    #[arg(long, value_name = "DIR", env = "STORE_REMOTE_ROOT")]
    remote_root: Option<String>,
    /// How long an action may take [default: the cluster's own limit]
    #[arg(long, value_name = "TIME")]
    remote_timeout: Option<Time>,
}

impl ClusterFlags {
    /// Returns a hash of the flags that choose the workers, or the empty string without a cluster. It
    /// stands for the workers' kernel in cache keys. The URL is hashed because it may hold a password.
    pub(crate) fn fingerprint(&self) -> String {
        let Some(url) = self.remote.as_ref().filter(|url| !url.is_empty()) else {
            return String::new();
        };
        let choice = format!("{:?}", (url, &self.remote_instance, &self.remote_property));
        format!("; cluster {}", blake3::hash(choice.as_bytes()))
    }

    pub(crate) fn settings(&self, is_offline: bool) -> Result<Option<ClusterSettings>> {
        let Some(url) = self.remote.clone().filter(|url| !url.is_empty()) else { return Ok(None) };
        if is_offline && !url.starts_with("unix:") {
            return Err(Error::input("--offline forbids --remote"));
        }
        if self.remote_root.as_ref().is_some_and(|root| !root.starts_with('/')) {
            return Err(Error::input("--remote-root takes an absolute path"));
        }
        let exported = env::var(HEADERS).unwrap_or_default();
        let headers = exported
            .lines()
            .filter(|it| !it.trim().is_empty())
            .chain(self.remote_header.iter().map(String::as_str));
        Ok(Some(ClusterSettings {
            url,
            instance: self.remote_instance.clone(),
            headers: pairs(headers, &['=', ':'], "a header")?,
            properties: pairs(
                self.remote_property.iter().map(String::as_str),
                &['='],
                "a property",
            )?,
            authority: self.remote_ca.clone(),
            identity: self.remote_cert.clone().zip(self.remote_key.clone()),
            worker_root: self.remote_root.clone(),
            timeout: self.remote_timeout.map(|time| time.0).filter(|time| !time.is_zero()),
        }))
    }
}

/// No error quotes one, which may be a secret.
fn pairs<'a>(
    texts: impl Iterator<Item = &'a str>,
    signs: &[char],
    what: &str,
) -> Result<Vec<(String, String)>> {
    let pairs = texts.map(|text| {
        text.split_once(signs).map(|(name, it)| (name.trim().into(), it.trim().into()))
    });
    pairs
        .collect::<Option<_>>()
        .ok_or_else(|| Error::input(format!("{what} for the cluster is written NAME=VALUE")))
}
