//! The body of a response from the cache server: bytes in memory, a file, or a stream that a thread produces.

use std::fs::File;
use std::io::{self, Write};
use std::mem;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use memmap2::Mmap;
use tokio::sync::mpsc;

pub(super) type Response = hyper::Response<ResponseBody>;

pub(super) const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
/// A file up to this size is read into memory, so that one system call sends it together with the headers.
const MAX_SMALL_FILE_SIZE: u64 = 16 << 10;
/// A [`StreamWriter`] passes its data on in chunks of about this size.
const CHUNK_SIZE: usize = 128 << 10;

pub(super) enum ResponseBody {
    /// A body whose contents exist already. It becomes `None` once it has been passed to hyper.
    Complete(Option<Content>),
    /// A body that a [`StreamWriter`] produces. After an error the connection is closed, so that the client
    /// cannot mistake a part of the body for the whole.
    Stream { chunks: mpsc::Receiver<io::Result<Bytes>>, length: Option<u64> },
}

/// The contents of a complete body. It is cheap to clone.
#[derive(Clone)]
pub(super) enum Content {
    Bytes(Bytes),
    File(Arc<MappedFile>),
}

/// An open file together with its mapping into memory.
///
/// hyper can send only from memory, so it is given the mapping. The connection's socket recognises addresses
/// inside the mapping, and sends those bytes from the file with `sendfile`.
pub(super) struct MappedFile {
    pub file: File,
    pub memory: Mmap,
}

impl ResponseBody {
    pub(super) fn text(text: impl Into<Bytes>) -> Self {
        Self::Complete(Some(Content::Bytes(text.into())))
    }

    /// Creates a streamed body and the writer that fills it. `length` is the total size, if that is known.
    pub(super) fn stream(length: Option<u64>) -> (StreamWriter, Self) {
        let (sender, chunks) = mpsc::channel(2);
        (StreamWriter { sender, buffer: Vec::new() }, Self::Stream { chunks, length })
    }

    /// Creates a response with the status 200.
    pub(super) fn into_response(self, content_type: &'static str) -> Response {
        let mut response = Response::new(self);
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }
}

/// Creates a response with the status 200 and no contents.
pub(super) fn empty_response() -> Response {
    Response::new(ResponseBody::text(""))
}

impl hyper::body::Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match &mut *self {
            Self::Complete(content) => {
                Poll::Ready(content.take().map(|content| Ok(Frame::data(content.into_bytes()))))
            }
            Self::Stream { chunks, .. } => chunks.poll_recv(context).map_ok(Frame::data),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Complete(None))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Complete(content) => {
                SizeHint::with_exact(content.as_ref().map_or(0, Content::len) as u64)
            }
            Self::Stream { length, .. } => length.map_or_else(SizeHint::new, SizeHint::with_exact),
        }
    }
}

impl Content {
    /// Reads or maps `file`, which has `size` bytes and must be a file in the store.
    pub(super) fn from_file(file: File, size: u64) -> io::Result<Self> {
        if size <= MAX_SMALL_FILE_SIZE {
            let mut bytes = vec![0; size as usize];
            file.read_exact_at(&mut bytes, 0)?;
            return Ok(Self::Bytes(bytes.into()));
        }
        // SAFETY: nothing writes to the store's files.
        let memory = unsafe { Mmap::map(&file) }?;
        Ok(Self::File(Arc::new(MappedFile { file, memory })))
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::File(file) => &file.memory,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.as_bytes().len()
    }

    fn into_bytes(self) -> Bytes {
        /// Keeps the file mapped for as long as the `Bytes` exist.
        struct SharedMapping(Arc<MappedFile>);

        impl AsRef<[u8]> for SharedMapping {
            fn as_ref(&self) -> &[u8] {
                &self.0.memory
            }
        }

        match self {
            Self::Bytes(bytes) => bytes,
            Self::File(file) => Bytes::from_owner(SharedMapping(file)),
        }
    }
}

/// The writing end of a [`ResponseBody::Stream`]. It blocks while the client is not reading, and must be
/// flushed at the end.
pub(super) struct StreamWriter {
    sender: mpsc::Sender<io::Result<Bytes>>,
    buffer: Vec<u8>,
}

impl StreamWriter {
    /// Ends the body with an error, which closes the connection.
    pub(super) fn abort(self) {
        let _ = self.sender.blocking_send(Err(io::Error::other("the body could not be produced")));
    }

    /// Returns whether the client has gone away.
    pub(super) fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

impl Write for StreamWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() >= CHUNK_SIZE {
            self.flush()?;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let chunk = mem::take(&mut self.buffer).into();
        self.sender.blocking_send(Ok(chunk)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
