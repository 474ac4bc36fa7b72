//! An HTTP/2 connection to one server, for gRPC.
//!
//! Bodies stream in both directions, and the trailers of a response are passed on. A request that is being
//! streamed cannot be sent again, so retries are left to the gRPC client.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::Body;
use hyper::{Request, Response};
use reqwest::{Client, ClientBuilder};
use store_core::Result;
use tokio::sync::Mutex;
use url::Url;

use crate::connections::Route;
use crate::error::HttpError;
use crate::proxy::Proxy;
use crate::tls::{self, TlsFiles};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// By default, a gRPC server closes a connection that sends pings more often than this.
const PING_INTERVAL: Duration = Duration::from_secs(300);
/// The name of HTTP/2 in the TLS handshake.
const ALPN_PROTOCOL: &str = "h2";

pub type Http2Response = Response<BoxBody<Bytes, HttpError>>;

/// A connection that is opened on first use, and again whenever it breaks. Clones share the connection.
#[derive(Clone)]
pub struct Http2Channel(Arc<Shared>);

struct Shared {
    client: Client,
    route: Route,
    /// The server's scheme, host and port.
    origin: Url,
    /// A request holds this lock until it has a connection. Without the lock, parallel requests would
    /// share one attempt to connect, and only one of them would learn why that attempt has failed.
    connecting: Arc<Mutex<()>>,
}

impl Http2Channel {
    /// Prepares a channel to `origin`, which is an `http` or `https` URL. Only `https` uses `tls_files`.
    pub fn new(origin: Url, tls_files: TlsFiles<'_>) -> Result<Self> {
        let is_https = origin.scheme() == "https";
        // An HTTP proxy expects unencrypted requests in HTTP/1.1, which cannot carry gRPC.
        let proxy = Proxy::for_url(&origin)?.filter(|proxy| is_https || proxy.is_socks());
        let route = Route::new(proxy, CONNECT_TIMEOUT);
        let tls = match &route.proxy {
            _ if !is_https => tls::unused_config(),
            Some(proxy) if proxy.url.scheme() == "https" => {
                tls_files.config_behind_proxy(&proxy.url)?
            }
            _ => tls_files.config()?,
        };
        Self::build(route.builder(tls, ALPN_PROTOCOL)?, route, origin)
    }

    /// Prepares an unencrypted channel to a Unix socket.
    pub fn unix(socket: &Path) -> Result<Self> {
        let route = Route::new(None, CONNECT_TIMEOUT);
        let builder = route.builder(tls::unused_config(), ALPN_PROTOCOL)?.unix_socket(socket);
        Self::build(builder, route, Url::parse("http://localhost").expect("the URL is valid"))
    }

    fn build(builder: ClientBuilder, route: Route, origin: Url) -> Result<Self> {
        let client = builder
            .http2_prior_knowledge()
            .http2_adaptive_window(true)
            .http2_keep_alive_interval(PING_INTERVAL)
            .pool_idle_timeout(None)
            .build()
            .map_err(HttpError::from)?;
        Ok(Self(Arc::new(Shared { client, route, origin, connecting: Arc::default() })))
    }

    /// Sends a request to the channel's server. Of the request's URI, only the path is used.
    pub async fn send<B>(self, request: Request<B>) -> Result<Http2Response, HttpError>
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let (head, body) = request.into_parts();
        let mut url = self.0.origin.clone();
        url.set_path(head.uri.path());
        // The body is first read once there is a connection, and is dropped if there is none. Either
        // event releases the lock.
        let mut lock = Some(self.0.connecting.clone().lock_owned().await);
        let mut chunks = Box::pin(body.into_data_stream());
        let body = reqwest::Body::wrap_stream(stream::poll_fn(move |context| {
            drop(lock.take());
            chunks.poll_next_unpin(context)
        }));
        let request = self.0.client.request(head.method, url).headers(head.headers).body(body);
        let response = tls::track_handshakes(request.send()).await;
        let response = response.map_err(|cause| self.0.route.describe(cause))?;
        let response = Response::<reqwest::Body>::from(response);
        Ok(response.map(|body| BodyExt::boxed(body.map_err(HttpError::from))))
    }
}
