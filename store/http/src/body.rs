//! Reads the body of an HTTP response, with a timeout for each read.

use std::io::{self, Read};
use std::time::Duration;

use bytes::{Buf, Bytes};
use store_core::CancellationToken;
use tokio::sync::mpsc;

use crate::error::HttpError;
use crate::runtime::block_on;

/// The body of a response. A read fails once the server has been silent for the request's timeout. The
/// whole body has no time limit, because no limit would suit downloads of every size.
pub struct ResponseBody {
    pub(crate) body: reqwest::Response,
    pub(crate) encoding: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) cancellation: CancellationToken,
    /// The part of the latest chunk that has not been read yet.
    pub(crate) unread: Bytes,
    /// The channel that supplies the request's body. A server may refuse an upload before it has all of
    /// it. Closing the channel then would break the connection before the server's reason has been read.
    pub(crate) _upload: mpsc::Sender<Bytes>,
}

impl ResponseBody {
    /// Returns the response's `Content-Encoding`. The client does not decode the body.
    pub fn encoding(&self) -> Option<&str> {
        self.encoding.as_deref()
    }

    /// Returns the next bytes, or `None` at the end. This is for asynchronous callers, in place of `read`.
    pub async fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        let Ok(chunk) = tokio::time::timeout(self.timeout, self.body.chunk()).await else {
            let message = format!("the server sent nothing for {:?}", self.timeout);
            return Err(io::Error::new(io::ErrorKind::TimedOut, message));
        };
        chunk.map_err(|cause| io::Error::other(HttpError::from(cause)))
    }
}

impl Read for ResponseBody {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let cancellation = self.cancellation.clone();
            match block_on(&cancellation, self.next_chunk()).map_err(io::Error::other)?? {
                Some(chunk) => self.unread = chunk,
                None => return Ok(0),
            }
        }
        (&mut self.unread).reader().read(buffer)
    }
}
