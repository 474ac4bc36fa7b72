//! A gRPC proxy on loopback that terminates TLS and requires a bearer token, like the front end of
//! a hosted remote execution cluster.

use std::path::Path;
use std::sync::{Arc, Mutex};

use http_body_util::{Either, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::tls_settings;

/// gRPC's status code for a request without valid credentials.
const UNAUTHENTICATED: u16 = 16;

/// A running proxy. Dropping it stops the proxy.
pub(crate) struct GrpcGateway {
    /// The address that the proxy listens on, as `127.0.0.1:PORT`.
    pub address: String,
    proxy: Arc<Proxy>,
    _runtime: Runtime,
}

/// The state that all connections share.
struct Proxy {
    /// The `authorization` header that a request must have.
    authorization: String,
    backend_port: u16,
    /// The paths of the calls that were forwarded so far.
    methods: Mutex<Vec<String>>,
}

impl GrpcGateway {
    /// Starts a proxy for the plain gRPC server on `backend_port`. `identity` is a PEM file that
    /// holds the proxy's certificate and private key.
    pub(crate) fn start(identity: &Path, token: &str, backend_port: u16) -> Self {
        let mut tls = Arc::unwrap_or_clone(tls_settings(identity));
        tls.alpn_protocols.push(b"h2".into());
        let tls = TlsAcceptor::from(Arc::new(tls));
        let authorization = format!("Bearer {token}");
        let proxy = Arc::new(Proxy { authorization, backend_port, methods: Mutex::default() });

        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let shared = proxy.clone();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let Ok(client) = tls.accept(client).await else { continue };
                let proxy = shared.clone();
                let service =
                    hyper::service::service_fn(move |request| proxy.clone().forward(request));
                let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(client), service));
            }
        });
        Self { address, proxy, _runtime: runtime }
    }

    /// The paths of the calls that were passed on to the backend.
    pub(crate) fn methods(&self) -> Vec<String> {
        self.proxy.methods.lock().unwrap().clone()
    }
}

impl Proxy {
    /// Forwards an authorised request over a new connection to the backend, and refuses any
    /// request that lacks the token.
    async fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> hyper::Result<Response<Either<Incoming, Empty<Bytes>>>> {
        if request.headers().get("authorization").is_none_or(|header| *header != self.authorization)
        {
            let refusal = Response::builder()
                .header("content-type", "application/grpc")
                .header("grpc-status", UNAUTHENTICATED);
            return Ok(refusal.body(Either::Right(Empty::new())).unwrap());
        }
        self.methods.lock().unwrap().push(request.uri().path().to_owned());
        let backend = TcpStream::connect(("127.0.0.1", self.backend_port)).await.unwrap();
        let (mut sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(backend))
                .await?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await?.map(Either::Left))
    }
}
