//! The workspace's only HTTP client. Downloads, binary caches, S3 and gRPC all go through this crate, so
//! that they share one set of rules for proxies and certificate authorities.
//!
//! - [`HttpClient`] makes HTTP/1.1 requests, follows redirects, and retries after transient failures.
//! - [`Http2Channel`] carries the streams of a gRPC client to one server.
//! - [`UrlSettings`] lets a caller give an `HttpClient` other proxies, passwords and TLS settings.
//!
//! The library underneath is `reqwest`. No thread starts and no file is read before the first request.
//! `docs/reference/network.md` describes the rules for users.

mod body;
mod client;
mod connections;
mod error;
mod http2;
mod netrc;
mod proxy;
mod rate_limit;
mod redact;
mod retry;
mod runtime;
mod settings;
mod tls;

pub use url::Url;

pub use crate::body::ResponseBody;
pub use crate::client::HttpClient;
pub use crate::error::{HttpError, HttpErrorKind};
pub use crate::http2::{Http2Channel, Http2Response};
pub use crate::rate_limit::{report_pauses_with, timeout_excluding_pauses};
pub use crate::redact::{redact_credentials, strip_credentials};
pub use crate::retry::{is_transient_status, requested_pause};
pub use crate::runtime::{RUNTIME, block_on};
pub use crate::settings::{
    ClientIdentity, Credentials, ProxyChoice, TlsSettings, UrlSettings, Verification,
};
pub use crate::tls::TlsFiles;
pub use crate::tls::default_authorities;

/// Fails if `offline` is set. `download` names what would be downloaded, for the error message.
pub fn check_online(download: &str, offline: bool) -> store_core::Result<()> {
    if offline {
        let message = format!("{download} has to be downloaded, and --offline forbids it");
        return Err(store_core::Error::host(message).hint("run once without --offline"));
    }
    Ok(())
}
