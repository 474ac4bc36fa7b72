//! The gRPC connection to a remote execution cluster, with its TLS settings and its request headers.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bazel_remote_apis::google::bytestream::byte_stream_client::ByteStreamClient;
use store_core::{CancellationToken, Context, Error, ErrorCategory, ErrorKind, Result};
use tokio::runtime::{self, Runtime};
use tokio::sync::oneshot;
use tonic::metadata::{AsciiMetadataKey, AsciiMetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};
use url::{Position, Url};

use super::error::AttemptError;
use super::settings::{ClientIdentity, ClusterSettings};
use crate::{install_crypto_provider, root_cause_message};

/// The largest message that is accepted from the cluster. A result may include whole logs.
pub(super) const MAX_RESPONSE_SIZE: usize = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for a request that does not wait for any action.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// By default, a gRPC server closes a connection that sends pings more often than this.
const PING_INTERVAL: Duration = Duration::from_secs(300);
const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);

/// The runtime for all connections. It is global because the signal handler's thread uses it to cancel
/// running actions.
pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .expect("threads can be started")
});

/// A gRPC channel that adds the user's headers to each request.
pub(super) type ClusterChannel = InterceptedService<Channel, HeaderInterceptor>;

pub(super) struct Connection {
    /// The cluster's URL, for messages.
    pub name: String,
    pub channel: ClusterChannel,
    /// The instance name that each request has to give.
    pub instance: String,
    has_answered: AtomicBool,
}

impl Connection {
    /// Validates the settings. The connection is opened on first use, and reopened whenever it breaks.
    pub(super) fn new(settings: &ClusterSettings) -> Result<Self> {
        let name = settings.url.rsplit('@').next().unwrap_or_default().to_owned();
        let invalid = |problem: &dyn Display| {
            Error::input(format!("{name} is not a cluster: {problem}"))
                .hint("write grpcs://HOST:PORT, grpc://HOST:PORT for no TLS, or unix:PATH")
        };
        let url = Url::parse(&settings.url).map_err(|cause| invalid(&cause))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid(&"credentials go in --remote-header"));
        }
        let host_and_port = &url[Position::BeforeHost..Position::AfterPort];
        let address = match url.scheme() {
            "unix" => settings.url.clone(),
            "grpc" | "http" if url.has_host() => format!("http://{host_and_port}"),
            "grpcs" | "https" if url.has_host() => format!("https://{host_and_port}"),
            _ => return Err(invalid(&"its scheme is missing or unknown")),
        };
        let uses_tls = address.starts_with("https:");
        let mut endpoint = Endpoint::from_shared(address).map_err(|cause| invalid(&cause))?;
        if uses_tls {
            endpoint = endpoint.tls_config(tls_config(settings)?).map_err(|cause| {
                Error::input(format!(
                    "cannot set TLS up for {name}: {}",
                    root_cause_message(&cause)
                ))
                .with_source(cause)
            })?;
        } else if settings.ca_certificate.is_some() || settings.identity.is_some() {
            return Err(invalid(&"certificates are given, but the URL does not use TLS"));
        }
        let endpoint = endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .tcp_keepalive(Some(TCP_KEEPALIVE_INTERVAL))
            .http2_adaptive_window(true);
        let channel = RUNTIME.block_on(async { endpoint.connect_lazy() });
        let instance_in_url = if url.has_host() { url.path().trim_matches('/') } else { "" };
        Ok(Self {
            channel: InterceptedService::new(channel, HeaderInterceptor::new(&settings.headers)?),
            instance: settings.instance.clone().unwrap_or_else(|| instance_in_url.to_owned()),
            has_answered: AtomicBool::new(false),
            name,
        })
    }

    /// Returns whether any request through [`with_timeout`](Self::with_timeout) has succeeded.
    pub(super) fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// Waits for a request that should not take long. The timeout is shorter until the cluster has answered once.
    pub(super) async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let timeout = if self.has_answered() { REQUEST_TIMEOUT } else { 2 * CONNECT_TIMEOUT };
        let response = tokio::time::timeout(timeout, request)
            .await
            .map_err(|_| Status::deadline_exceeded("it does not answer"))??;
        self.has_answered.store(true, Ordering::Relaxed);
        Ok(response)
    }

    pub(super) fn byte_stream_client(&self) -> ByteStreamClient<ClusterChannel> {
        ByteStreamClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_SIZE)
    }

    /// Prefixes the name of a ByteStream resource with the instance name.
    pub(super) fn resource_name(&self, name: &str) -> String {
        if self.instance.is_empty() { name.to_owned() } else { format!("{}/{name}", self.instance) }
    }
}

/// Runs `future` on the current thread until it ends or the token is cancelled.
pub(super) fn block_until_cancelled<T>(
    cancellation: &CancellationToken,
    future: impl Future<Output = Result<T, AttemptError>>,
) -> Result<T, AttemptError> {
    let (sender, cancelled) = oneshot::channel();
    let _callback = cancellation.on_cancel(move || {
        let _ = sender.send(());
    });
    RUNTIME.block_on(async {
        tokio::select! {
            result = future => result,
            _ = cancelled => Err(Error::failure("cancelled").with_kind(ErrorKind::Cancelled).into()),
        }
    })
}

fn tls_config(settings: &ClusterSettings) -> Result<ClientTlsConfig> {
    install_crypto_provider();
    let read = |file: &Path| {
        fs::read(file)
            .path_context("read", file)
            .map_err(|error| error.with_category(ErrorCategory::Input))
    };
    let mut config = match &settings.ca_certificate {
        Some(file) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(file)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some(ClientIdentity { certificate, key }) = &settings.identity {
        config = config.identity(Identity::from_pem(read(certificate)?, read(key)?));
    }
    Ok(config)
}

/// Adds the headers from `--remote-header` to each request.
#[derive(Clone)]
pub(super) struct HeaderInterceptor(Arc<[(AsciiMetadataKey, AsciiMetadataValue)]>);

impl HeaderInterceptor {
    /// The error does not quote the header, because it may be a secret.
    fn new(headers: &[(String, String)]) -> Result<Self> {
        let invalid = || Error::input("a header for the cluster contains an invalid character");
        let mut parsed = Vec::new();
        for (name, value) in headers {
            let mut value: AsciiMetadataValue = value.parse().map_err(|_| invalid())?;
            value.set_sensitive(true);
            parsed.push((name.to_lowercase().parse().map_err(|_| invalid())?, value));
        }
        Ok(Self(parsed.into()))
    }
}

impl Interceptor for HeaderInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in self.0.iter() {
            request.metadata_mut().append(name.clone(), value.clone());
        }
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cancelling_ends_a_wait_for_the_cluster() {
        let cancellation = CancellationToken::new();
        let result: Result<(), _> = block_until_cancelled(&cancellation, async {
            cancellation.cancel();
            std::future::pending().await
        });
        assert!(
            matches!(result, Err(AttemptError::Fatal(error)) if error.kind == ErrorKind::Cancelled)
        );
    }
}
