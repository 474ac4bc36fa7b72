//! What a response carries: bytes, a file, or what a thread is still making.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use memmap2::Mmap;
use tokio::sync::mpsc;

pub(super) type Response = hyper::Response<Body>;

pub(super) const TEXT: &str = "text/plain; charset=utf-8";
/// A file up to this size is read, and goes out in one call with the head.
const SMALL: u64 = 16 << 10;
const CHUNK: usize = 128 << 10;

pub(super) enum Body {
    /// `None` once it has been sent.
    Whole(Option<Content>),
    /// If it fails, the connection is cut, so no client takes a part for the whole.
    Stream { chunks: mpsc::Receiver<io::Result<Bytes>>, length: Option<u64> },
}

#[derive(Clone)]
pub(super) enum Content {
    Bytes(Bytes),
    File(Arc<Mapped>),
}

/// hyper sends only memory. The socket knows this memory for the file's, and sends from that.
pub(super) struct Mapped {
    pub file: File,
    pub memory: Mmap,
}

/// The end of a [`Body::Stream`] that a thread writes to.
pub(super) struct Feed {
    chunks: mpsc::Sender<io::Result<Bytes>>,
    pending: Vec<u8>,
}

struct Owner(Arc<Mapped>);

impl Content {
    /// `file` is one of the store's.
    pub(super) fn of(file: File, size: u64) -> io::Result<Self> {
        if size <= SMALL {
            let mut bytes = vec![0; size as usize];
            return file.read_exact_at(&mut bytes, 0).map(|()| Self::Bytes(bytes.into()));
        }
        // SAFETY: nothing writes to the store's files.
        let memory = unsafe { Mmap::map(&file) }?;
        Ok(Self::File(Arc::new(Mapped { file, memory })))
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::File(mapped) => &mapped.memory,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.as_bytes().len()
    }
}

impl Body {
    pub(super) fn text(text: impl Into<Bytes>) -> Self {
        Self::Whole(Some(Content::Bytes(text.into())))
    }

    pub(super) fn stream(length: Option<u64>) -> (Feed, Self) {
        let (sender, chunks) = mpsc::channel(2);
        (Feed { chunks: sender, pending: Vec::new() }, Self::Stream { chunks, length })
    }

    pub(super) fn respond(self, content_type: &'static str) -> Response {
        let mut response = Response::new(self);
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }
}

pub(super) fn done() -> Response {
    Response::new(Body::text(""))
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match &mut *self {
            Self::Whole(content) => Poll::Ready(content.take().map(|content| {
                Ok(Frame::data(match content {
                    Content::Bytes(bytes) => bytes,
                    Content::File(mapped) => Bytes::from_owner(Owner(mapped)),
                }))
            })),
            Self::Stream { chunks, .. } => chunks.poll_recv(task).map_ok(Frame::data),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(None))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(content) => {
                SizeHint::with_exact(content.as_ref().map_or(0, Content::len) as u64)
            }
            Self::Stream { length, .. } => length.map_or_else(SizeHint::new, SizeHint::with_exact),
        }
    }
}

impl Feed {
    pub(super) fn fail(self) {
        let _ = self.chunks.blocking_send(Err(io::Error::other("the archive cannot be made")));
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.chunks.is_closed()
    }
}

impl Write for Feed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() >= CHUNK {
            self.flush()?;
        }
        self.pending.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let chunk = std::mem::take(&mut self.pending).into();
        self.chunks.blocking_send(Ok(chunk)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0.memory
    }
}
