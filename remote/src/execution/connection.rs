//! The channel to a cluster, with its TLS and its headers.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use store_core::{CancellationToken, Context, Error, ErrorCategory, Result};
use tokio::runtime::{self, Runtime};
use tonic::metadata::{AsciiMetadataKey, AsciiMetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Status};
use url::Url;

use super::{ClusterSettings, Setback, TICK};
use crate::innermost;

const CONNECTING: Duration = Duration::from_secs(10);
/// By default, gRPC's servers take pings no more often.
const PING_EVERY: Duration = Duration::from_secs(300);
/// For an answer that does not wait for any action.
const PATIENCE: Duration = Duration::from_secs(120);

/// It outlives every cluster, since an interrupt cancels operations from a thread of its own.
pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .expect("threads can be started")
});

pub(super) type Service = InterceptedService<Channel, Headers>;

pub(super) struct Connection {
    /// For messages.
    pub name: String,
    pub service: Service,
    pub instance: String,
    has_answered: AtomicBool,
}

#[derive(Clone)]
pub(super) struct Headers(Arc<Vec<(AsciiMetadataKey, AsciiMetadataValue)>>);

impl Connection {
    pub(super) fn new(settings: &ClusterSettings) -> Result<Self> {
        let name = settings.url.rsplit('@').next().unwrap_or_default().to_owned();
        let wrong = |problem: &dyn std::fmt::Display| {
            Error::input(format!("{name} is not a cluster: {problem}"))
                .hint("write grpcs://HOST:PORT, grpc://HOST:PORT for no TLS, or unix:PATH")
        };
        let url = Url::parse(&settings.url).map_err(|cause| wrong(&cause))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(wrong(&"credentials go in --remote-header"));
        }
        let authority = &url[url::Position::BeforeHost..url::Position::AfterPort];
        let (address, is_tls) = match url.scheme() {
            "unix" => (settings.url.clone(), false),
            "grpc" | "http" if url.has_host() => (format!("http://{authority}"), false),
            "grpcs" | "https" if url.has_host() => (format!("https://{authority}"), true),
            _ => return Err(wrong(&"its scheme is missing or unknown")),
        };
        let mut endpoint = Endpoint::from_shared(address).map_err(|cause| wrong(&cause))?;
        if is_tls {
            crate::choose_cryptography();
            endpoint = endpoint.tls_config(tls(settings)?).map_err(|cause| {
                Error::input(format!("cannot set TLS up for {name}: {}", innermost(&cause)))
            })?;
        } else if settings.authority.is_some() || settings.identity.is_some() {
            return Err(wrong(&"certificates are given, and it has no TLS"));
        }
        let endpoint = endpoint.connect_timeout(CONNECTING).http2_keep_alive_interval(PING_EVERY);
        let endpoint =
            endpoint.tcp_keepalive(Some(Duration::from_secs(30))).http2_adaptive_window(true);
        let channel = RUNTIME.block_on(async { endpoint.connect_lazy() });
        let in_url = if url.has_host() { url.path().trim_matches('/') } else { "" };
        Ok(Self {
            service: InterceptedService::new(channel, Headers::new(&settings.headers)?),
            instance: settings.instance.clone().unwrap_or_else(|| in_url.to_owned()),
            has_answered: AtomicBool::new(false),
            name,
        })
    }

    pub(super) fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// Gives up on a call that should not take long.
    pub(super) async fn promptly<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let limit = if self.has_answered() { PATIENCE } else { 2 * CONNECTING };
        let late = |_| Status::deadline_exceeded("it does not answer");
        let answer = tokio::time::timeout(limit, call).await.map_err(late)??;
        self.has_answered.store(true, Ordering::Relaxed);
        Ok(answer)
    }

    /// The name of something of this instance's, for `ByteStream`.
    pub(super) fn resource(&self, name: &str) -> String {
        if self.instance.is_empty() { name.to_owned() } else { format!("{}/{name}", self.instance) }
    }
}

/// Waits for `work`, unless it is wanted no more.
pub(super) fn wait<T>(
    cancelled: &CancellationToken,
    work: impl Future<Output = Result<T, Setback>>,
) -> Result<T, Setback> {
    let watch = async {
        while !cancelled.is_cancelled() {
            tokio::time::sleep(TICK).await;
        }
    };
    RUNTIME.block_on(async {
        tokio::select! {
            result = work => result,
            () = watch => Err(Error::failure("cancelled").into()),
        }
    })
}

pub(super) fn describe(status: &Status) -> Error {
    let error = Error::host(match std::error::Error::source(status) {
        Some(cause) => innermost(cause),
        None => format!("{:?}: {:.500}", status.code(), status.message()),
    });
    match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => {
            error.hint("give credentials with --remote-header")
        }
        Code::Unimplemented => error.hint("it has to offer execution, and not only a cache"),
        _ if error.message.contains("certificate") => {
            error.hint("--remote-ca names an authority of your own")
        }
        _ => error,
    }
}

fn tls(settings: &ClusterSettings) -> Result<ClientTlsConfig> {
    let read = |file: &Path| {
        std::fs::read(file)
            .path_context("read", file)
            .map_err(|it| it.with_category(ErrorCategory::Input))
    };
    let tls = match &settings.authority {
        Some(file) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(file)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    Ok(match &settings.identity {
        Some((certificate, key)) => {
            tls.identity(Identity::from_pem(read(certificate)?, read(key)?))
        }
        None => tls,
    })
}

impl Headers {
    /// No error quotes one.
    fn new(pairs: &[(String, String)]) -> Result<Self> {
        let headers = pairs.iter().map(|(name, value)| {
            let mut value: AsciiMetadataValue = value.parse().ok()?;
            value.set_sensitive(true);
            Some((name.to_lowercase().parse().ok()?, value))
        });
        let headers = headers.collect::<Option<_>>().map(Arc::new).map(Self);
        headers.ok_or_else(|| {
            Error::input("a header for the cluster has a character that none may have")
        })
    }
}

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        self.0
            .iter()
            .cloned()
            .for_each(|(name, value)| _ = request.metadata_mut().append(name, value));
        Ok(request)
    }
}
