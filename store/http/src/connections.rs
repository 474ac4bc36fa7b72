//! Creates the `reqwest` clients. Each of them is a pool of open connections.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{Client, ClientBuilder, redirect};
use rustls::ClientConfig;

use crate::error::HttpError;
use crate::proxy::Proxy;
use crate::tls;

const USER_AGENT: &str = concat!("store/", env!("CARGO_PKG_VERSION"));
/// After a connection has been idle for this long, the kernel starts to check that the peer still exists.
const TCP_KEEPALIVE_TIME: Duration = Duration::from_secs(30);
const MAX_IDLE_CONNECTIONS_PER_HOST: usize = 32;

/// How the connection for a request is made. Requests with equal routes share a pool.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub proxy: Option<Proxy>,
    pub is_https: bool,
    pub connect_timeout: Duration,
}

impl Route {
    /// Returns the process's pool of HTTP/1.1 connections for this route. Parallel downloads are faster on
    /// connections of their own than on one shared HTTP/2 connection.
    pub(crate) fn http1_pool(&self) -> Result<Client, HttpError> {
        static POOLS: LazyLock<Mutex<HashMap<Route, Client>>> = LazyLock::new(Mutex::default);
        let mut pools = POOLS.lock();
        if let Some(pool) = pools.get(self) {
            return Ok(pool.clone());
        }
        let has_https_proxy =
            self.proxy.as_ref().is_some_and(|proxy| proxy.url.scheme() == "https");
        let tls = if self.is_https || has_https_proxy {
            tls::default_config()
        } else {
            tls::unused_config()
        };
        let builder = self.builder(tls, "http/1.1")?.http1_only();
        let pool = builder.pool_max_idle_per_host(MAX_IDLE_CONNECTIONS_PER_HOST).build()?;
        pools.insert(self.clone(), pool.clone());
        Ok(pool)
    }

    /// Returns the settings that all connections have. `protocol` is the ALPN name of the HTTP version.
    pub(crate) fn builder(
        &self,
        mut tls: ClientConfig,
        protocol: &str,
    ) -> Result<ClientBuilder, HttpError> {
        tls.alpn_protocols = vec![protocol.into()];
        let builder = Client::builder()
            .tls_backend_preconfigured(tls)
            .user_agent(USER_AGENT)
            .connect_timeout(self.connect_timeout)
            .tcp_keepalive(TCP_KEEPALIVE_TIME)
            // By default, the kernel would be told to drop a connection after 30 seconds in which a busy
            // server takes no data. The callers have timeouts of their own.
            .tcp_user_timeout(None)
            // The target of a redirect may need another route, so `HttpClient` follows redirects itself.
            .redirect(redirect::Policy::none())
            // A download's hash is of the bytes as sent, so they must not be decompressed, even if another
            // crate turns on these features of `reqwest`.
            .no_gzip()
            .no_brotli()
            .no_deflate()
            .no_zstd()
            .no_proxy();
        Ok(match &self.proxy {
            Some(proxy) => builder.proxy(reqwest::Proxy::all(proxy.url.clone())?),
            None => builder,
        })
    }

    /// Converts the error of a request on this route. Its message names the proxy, if there is one.
    pub(crate) fn describe(&self, error: impl Into<HttpError>) -> HttpError {
        match &self.proxy {
            Some(proxy) => error.into().through(proxy),
            None => error.into(),
        }
    }
}
