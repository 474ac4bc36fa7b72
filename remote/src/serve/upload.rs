//! Receives the body of a request to the cache server, and enforces limits on its size and on its speed.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_RANGE};
use hyper::{Request, StatusCode};
use store_builder::format_size;
use store_core::{Context, HashAlgorithm, Hasher, NixHash, ScratchDirectory};
use tokio::time::{Instant, timeout_at};

use super::ServerState;
use super::error::RequestError;
use crate::narinfo::MAX_DOCUMENT_SIZE;

/// A client must send at least this many bytes within each idle timeout.
const MIN_BYTES_PER_TIMEOUT: u64 = 16 << 10;
const FILE_NAME: &str = "upload";

/// The total size of the uploads that are in temporary files, and not in the store yet.
static TEMPORARY_BYTES: AtomicU64 = AtomicU64::new(0);

/// The complete body of a request, in a temporary file that is removed when this is dropped.
pub(super) struct Upload {
    scratch: ScratchDirectory,
    pub size: u64,
    pub sha256: NixHash,
    _counted: CountedBytes,
}

/// One upload's part of [`TEMPORARY_BYTES`]. It is subtracted again when this is dropped.
struct CountedBytes(u64);

impl Upload {
    /// Writes the body of `request` to a temporary file.
    pub(super) async fn receive(
        state: &ServerState,
        request: Request<Incoming>,
    ) -> Result<Self, RequestError> {
        let scratch = state.storage.scratch_store.scratch()?;
        let mut counted = CountedBytes(0);
        let path = scratch.join(FILE_NAME);
        let mut file = File::create_new(&path).path_context("create", &path)?;
        let mut hasher = Hasher::new(HashAlgorithm::Sha256);
        let write_chunk = |chunk: &[u8]| {
            counted.add(chunk.len() as u64);
            // The temporary files together may be as large as the size limit of the store. If they take
            // more, drop the NARs that are waiting for a narinfo, because an interrupted push may have
            // abandoned them.
            while TEMPORARY_BYTES.load(Ordering::Relaxed) > state.settings.max_store_size {
                if !state.nars.remove_oldest_upload() {
                    return Err(RequestError::new(
                        StatusCode::SERVICE_UNAVAILABLE,
                        "too much is being uploaded at once",
                    ));
                }
            }
            hasher.update(chunk);
            Ok(file.write_all(chunk).path_context("write", &path)?)
        };
        let max_size = state.settings.max_upload_size.min(state.settings.max_store_size);
        receive_chunks(state, request, max_size, write_chunk).await?;
        Ok(Self { scratch, size: counted.0, sha256: hasher.finalize(), _counted: counted })
    }

    pub(super) fn path(&self) -> PathBuf {
        self.scratch.join(FILE_NAME)
    }
}

impl CountedBytes {
    fn add(&mut self, bytes: u64) {
        self.0 += bytes;
        TEMPORARY_BYTES.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Drop for CountedBytes {
    fn drop(&mut self) {
        TEMPORARY_BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// Reads a small body, such as a narinfo, into memory.
pub(super) async fn receive_document(
    state: &ServerState,
    request: Request<Incoming>,
) -> Result<Vec<u8>, RequestError> {
    let mut document = Vec::new();
    let append = |chunk: &[u8]| {
        document.extend_from_slice(chunk);
        Ok(())
    };
    receive_chunks(state, request, MAX_DOCUMENT_SIZE, append).await?;
    Ok(document)
}

/// Calls `consume` with each chunk of the request's body.
async fn receive_chunks(
    state: &ServerState,
    request: Request<Incoming>,
    max_size: u64,
    mut consume: impl FnMut(&[u8]) -> Result<(), RequestError>,
) -> Result<(), RequestError> {
    let headers = request.headers();
    if headers.contains_key(CONTENT_RANGE)
        || headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity")
    {
        return Err(RequestError::bad_request(
            "an upload must have neither Content-Range nor Content-Encoding",
        ));
    }
    let mut body = request.into_body();
    let mut received = 0_u64;
    let mut deadline = Instant::now() + state.settings.idle_timeout;
    loop {
        // The size hint is what remains of `Content-Length`, so an oversized upload is refused before it is
        // read.
        if received.saturating_add(body.size_hint().lower()) > max_size {
            let message = format!("it is over the limit of {}", format_size(max_size));
            return Err(RequestError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let chunk = match timeout_at(deadline, body.frame()).await {
            Err(_) => {
                return Err(RequestError::new(
                    StatusCode::REQUEST_TIMEOUT,
                    "the upload is too slow",
                ));
            }
            Ok(None) => return Ok(()),
            Ok(Some(Err(_))) => return Err(RequestError::bad_request("it is cut off")),
            Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
        };
        consume(&chunk)?;
        let length = chunk.len() as u64;
        if (received + length) / MIN_BYTES_PER_TIMEOUT > received / MIN_BYTES_PER_TIMEOUT {
            deadline = Instant::now() + state.settings.idle_timeout;
        }
        received += length;
        state.metrics.received_bytes.fetch_add(length, Ordering::Relaxed);
    }
}
