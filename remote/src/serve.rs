//! The cache server: Nix's protocol, Bazel's, and a store of keys and values, all over one store.
//!
//! This file has the connections. docs/guides/serve.md has the routes and the limits.

mod action_result;
mod body;
mod entries;
mod keeper;
mod metrics;
mod nix;
mod recent;
mod refusal;
mod routes;
mod socket;
mod tokens;
mod upload;
mod webdav;

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use store_builder::Progress;
use store_core::{Context, Error, Result};
use tokio::net::TcpStream;
use tokio::runtime::{self, Runtime};
use tokio::sync::Semaphore;

use self::keeper::Keeper;
use self::metrics::Metrics;
use self::recent::Recent;
use self::refusal::Refusal;
use self::socket::{Outlet, Socket};
pub use self::tokens::Tokens;
use crate::{PublicKey, SecretKey};

const MOST_CONNECTIONS: u64 = 4096;
/// Descriptors that connections leave to the store.
const SPARE_FILES: u64 = 768;
/// For the head of a request, and for each piece of its body.
const BUFFER: usize = 128 << 10;
/// Threads that write to the store.
const MOST_WORKERS: usize = 96;

pub struct ServeSettings {
    pub root: PathBuf,
    pub tokens: Tokens,
    pub key: SecretKey,
    /// If given, an upload to Nix's protocol needs a content address, or a signature by one of these.
    pub required: Option<Vec<PublicKey>>,
    /// In bytes: of the whole root, and of one upload.
    pub max_size: u64,
    pub max_upload: u64,
    pub idle_limit: Duration,
    pub compresses: bool,
    pub progress: Arc<dyn Progress>,
}

/// It serves until it is dropped.
pub struct Server {
    pub address: SocketAddr,
    runtime: Option<Runtime>,
}

/// What all connections share.
struct State {
    settings: ServeSettings,
    keeper: Keeper,
    recent: Recent,
    archives: nix::Archives,
    metrics: Metrics,
}

impl Server {
    /// The first of `addresses` that can be had.
    pub fn start(addresses: &[SocketAddr], settings: ServeSettings) -> Result<Self> {
        let listener =
            TcpListener::bind(addresses).context(&format!("listen on {}", addresses[0]))?;
        let address = listener.local_addr().context("listen")?;
        listener.set_nonblocking(true).context("listen")?;
        // The standard library's queue of 128 would make a crowd that comes at once wait a second.
        rustix::net::listen(&listener, MOST_CONNECTIONS as i32).context("listen")?;
        let keeper = Keeper::open(&settings.root, settings.max_size)?;
        let (recent, archives, metrics) = Default::default();
        let state = Arc::new(State { settings, keeper, recent, archives, metrics });
        let mut builder = runtime::Builder::new_multi_thread();
        let runtime = builder
            .max_blocking_threads(MOST_WORKERS)
            .enable_all()
            .build()
            .context("start threads")?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) });
        runtime.spawn(accept(listener.context("listen")?, state.clone()));
        runtime.spawn(tidy(state));
        Ok(Self { address, runtime: Some(runtime) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(|it| it.shutdown_timeout(Duration::from_secs(5)));
    }
}

async fn accept(listener: tokio::net::TcpListener, state: Arc<State>) {
    let room = Arc::new(Semaphore::new(most_connections()));
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let state = state.clone();
        tokio::spawn(async move {
            let _open = state.metrics.connection();
            converse(stream, &state).await;
            drop(place);
        });
    }
}

async fn converse(stream: TcpStream, state: &Arc<State>) {
    let (outlet, limit) = (Outlet::default(), state.settings.idle_limit);
    let mut socket = Socket::new(stream, &outlet, limit, &state.metrics.sent);
    let answer = service_fn(|request| async {
        let response = routes::answer(state, request).await;
        outlet.expect(response.body());
        Ok::<_, Infallible>(response)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limit).max_buf_size(BUFFER).writev(true);
    // Whatever goes wrong here is the client's own affair.
    let _ = http.half_close(true).serve_connection(TokioIo::new(&mut socket), answer).await;
    socket.linger().await;
}

async fn tidy(state: Arc<State>) {
    loop {
        tokio::time::sleep(recent::LIFETIME).await;
        state.recent.clear();
        let _ = blocking(&state, |state| {
            state.archives.expire();
            Ok(state.keeper.tidy()?)
        })
        .await;
    }
}

/// Runs what waits for the disk, or takes long.
async fn blocking<T: Send + 'static>(
    state: &Arc<State>,
    work: impl FnOnce(&State) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let state = state.clone();
    tokio::task::spawn_blocking(move || work(&state)).await.map_err(Error::host)?
}

/// Each takes a socket, and perhaps a file.
fn most_connections() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (files.saturating_sub(SPARE_FILES) / 2).clamp(16, MOST_CONNECTIONS) as usize
}
