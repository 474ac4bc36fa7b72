//! The cache server's end of a TCP connection. It differs from a plain socket in two ways: it sends files
//! with `sendfile`, which avoids copying them, and it times out if the client stops reading.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::SendFlags;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep, timeout};

use super::body::{Content, MappedFile, ResponseBody};

/// How long the server keeps reading after its last response. Closing a socket that has unread data resets
/// the connection, and a client that is still uploading would then never see why it was refused.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
/// One call of `sendfile` sends at most this much, so that other connections get their turn.
const MAX_SENDFILE_SIZE: usize = 2 << 20;

/// Tells a [`ClientSocket`] which file the current response consists of. hyper sits between the request
/// handler and the socket, and passes on only slices of memory.
#[derive(Default)]
pub(super) struct OutgoingFile(Mutex<Weak<MappedFile>>);

impl OutgoingFile {
    /// Records the file of `body`, if it is a file. Call this before passing the response to hyper.
    pub(super) fn set(&self, body: &ResponseBody) {
        if let ResponseBody::Complete(Some(Content::File(file))) = body {
            *self.0.lock() = Arc::downgrade(file);
        }
    }
}

pub(super) struct ClientSocket<'a> {
    stream: TcpStream,
    outgoing_file: &'a OutgoingFile,
    write_timeout: Duration,
    /// This timer runs while a write is blocked because the client is not reading.
    write_timer: Option<Pin<Box<Sleep>>>,
    /// The server's counter of sent bytes.
    sent_bytes: &'a AtomicU64,
}

impl<'a> ClientSocket<'a> {
    pub(super) fn new(
        stream: TcpStream,
        outgoing_file: &'a OutgoingFile,
        write_timeout: Duration,
        sent_bytes: &'a AtomicU64,
    ) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream, outgoing_file, write_timeout, write_timer: None, sent_bytes }
    }

    /// Ends the sending side, and discards whatever the client still sends for up to [`LINGER_TIMEOUT`].
    pub(super) async fn close_gracefully(mut self) {
        let _ = self.stream.shutdown().await;
        let _ = timeout(LINGER_TIMEOUT, tokio::io::copy(&mut self.stream, &mut tokio::io::sink()))
            .await;
    }

    /// Sends a prefix of `slices`. A slice that lies in the mapping of the outgoing file is sent from the file.
    fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let file = self.outgoing_file.0.lock().upgrade();
        if let Some(file) = file
            && let Some(index) =
                slices.iter().position(|slice| file.memory.as_ptr_range().contains(&slice.as_ptr()))
        {
            return self.poll_send_file(context, &slices[..index], &file, &slices[index]);
        }
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    /// Sends from `headers` if any of them is left. Otherwise sends from the part of `file` that is
    /// mapped at `contents`.
    fn poll_send_file(
        &self,
        context: &mut Context<'_>,
        headers: &[IoSlice<'_>],
        file: &MappedFile,
        contents: &[u8],
    ) -> Poll<io::Result<usize>> {
        let send = || {
            if let Some(header) = headers.iter().find(|header| !header.is_empty()) {
                // With `MORE`, the kernel holds the headers back to share a packet with the file's first bytes.
                return rustix::net::send(
                    &self.stream,
                    header,
                    SendFlags::MORE | SendFlags::NOSIGNAL,
                );
            }
            let mut offset = (contents.as_ptr().addr() - file.memory.as_ptr().addr()) as u64;
            rustix::fs::sendfile(
                &self.stream,
                &file.file,
                Some(&mut offset),
                contents.len().min(MAX_SENDFILE_SIZE),
            )
        };
        loop {
            ready!(self.stream.poll_write_ready(context))?;
            match self.stream.try_io(Interest::WRITABLE, || Ok(send()?)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }
}

impl AsyncRead for ClientSocket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientSocket<'_> {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(result) = self.poll_send(context, slices) {
            self.write_timer = None;
            if let Ok(length) = result {
                self.sent_bytes.fetch_add(length as u64, Ordering::Relaxed);
            }
            return Poll::Ready(result);
        }
        let write_timeout = self.write_timeout;
        let timer = self.write_timer.get_or_insert_with(|| Box::pin(sleep(write_timeout)));
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
