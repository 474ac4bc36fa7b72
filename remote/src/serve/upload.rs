//! Takes the body of a request, within limits on its size and its slowness.

use std::fs::File;
use std::future::poll_fn;
use std::io::Write;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};

use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_RANGE};
use hyper::{Request, StatusCode};
use store_builder::size;
use store_core::{Context, HashAlgorithm, Hasher, NixHash, Scratch};
use tokio::time::{Instant, timeout_at};

use super::{Refusal, State};
use crate::narinfo::DOCUMENT_LIMIT;

/// So many bytes have to come within each limit on idleness.
const LEAST: u64 = 16 << 10;

/// The bytes of all uploads that are not in the store yet.
static SPOOLED: AtomicU64 = AtomicU64::new(0);

/// A whole body, in a file that goes with this.
pub(super) struct Upload {
    scratch: Scratch,
    pub size: u64,
    pub sha256: NixHash,
    _share: Share,
}

struct Share(u64);

impl Upload {
    pub(super) async fn receive(
        state: &State,
        request: Request<Incoming>,
    ) -> Result<Self, Refusal> {
        let (scratch, mut share) = (state.keeper.spool.scratch()?, Share(0));
        let path = scratch.join("upload");
        let mut file = File::create_new(&path).path_context("create", &path)?;
        let mut hasher = Hasher::new(HashAlgorithm::Sha256);
        let limit = state.settings.max_upload.min(state.settings.max_size);
        let take = |bytes: &[u8]| {
            share.0 += bytes.len() as u64;
            SPOOLED.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            // An archive that waits may have been left by a push that was cut off.
            while SPOOLED.load(Ordering::Relaxed) > state.settings.max_size {
                if state.archives.drop_oldest() {
                    continue;
                }
                return Err(Refusal::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "too much is being uploaded at once",
                ));
            }
            hasher.update(bytes);
            Ok(file.write_all(bytes).path_context("write", &path)?)
        };
        receive(state, request, limit, take).await?;
        Ok(Self { scratch, size: share.0, sha256: hasher.finalize(), _share: share })
    }

    pub(super) fn path(&self) -> PathBuf {
        self.scratch.join("upload")
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        SPOOLED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// A body that is to be parsed.
pub(super) async fn document(
    state: &State,
    request: Request<Incoming>,
) -> Result<Vec<u8>, Refusal> {
    let mut whole = Vec::new();
    let take = |bytes: &[u8]| {
        whole.extend_from_slice(bytes);
        Ok(())
    };
    receive(state, request, DOCUMENT_LIMIT, take).await.map(|()| whole)
}

async fn receive(
    state: &State,
    request: Request<Incoming>,
    limit: u64,
    mut take: impl FnMut(&[u8]) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let headers = request.headers();
    if headers.contains_key(CONTENT_RANGE)
        || headers.get(CONTENT_ENCODING).is_some_and(|it| it != "identity")
    {
        return Err(Refusal::wrong("an upload has to be whole, and have no Content-Encoding"));
    }
    let (mut body, patience) = (request.into_body(), state.settings.idle_limit);
    let (mut length, mut deadline) = (0_u64, Instant::now() + patience);
    loop {
        if length.saturating_add(body.size_hint().lower()) > limit {
            let problem = format!("it is over the limit of {}", size(limit));
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, problem));
        }
        let frame =
            timeout_at(deadline, poll_fn(|task| Pin::new(&mut body).poll_frame(task))).await;
        let frame =
            frame.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "it comes too slowly"))?;
        let Some(frame) = frame else { return Ok(()) };
        let bytes =
            frame.map_err(|_| Refusal::wrong("it is cut off"))?.into_data().unwrap_or_default();
        take(&bytes)?;
        let before = length;
        length += bytes.len() as u64;
        if length / LEAST > before / LEAST {
            deadline = Instant::now() + patience;
        }
        state.metrics.received.fetch_add(bytes.len() as u64, Ordering::Relaxed);
    }
}
