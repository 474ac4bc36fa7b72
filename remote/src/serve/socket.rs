//! A client's connection. It sends files without a copy, and gives up on a client that reads nothing.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::SendFlags;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep, timeout};

use super::body::{Body, Content, Mapped};
use crate::held;

/// How long a refused upload is still read, since to close on it would wipe out the refusal.
const LINGER: Duration = Duration::from_secs(5);
/// So much of a file is sent before other connections get a turn.
const TURN: usize = 2 << 20;

/// The file that a connection is sending.
#[derive(Default)]
pub(super) struct Outlet(Mutex<Weak<Mapped>>);

pub(super) struct Socket<'a> {
    stream: TcpStream,
    outlet: &'a Outlet,
    limit: Duration,
    /// Runs while the client takes nothing.
    stall: Option<Pin<Box<Sleep>>>,
    sent: &'a AtomicU64,
}

impl Outlet {
    pub(super) fn expect(&self, body: &Body) {
        if let Body::Whole(Some(Content::File(mapped))) = body {
            *held(&self.0) = Arc::downgrade(mapped);
        }
    }
}

impl<'a> Socket<'a> {
    pub(super) fn new(
        stream: TcpStream,
        outlet: &'a Outlet,
        limit: Duration,
        sent: &'a AtomicU64,
    ) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream, outlet, limit, stall: None, sent }
    }

    pub(super) async fn linger(mut self) {
        let _ = self.stream.shutdown().await;
        let _ = timeout(LINGER, tokio::io::copy(&mut self.stream, &mut tokio::io::sink())).await;
    }

    fn send(&mut self, task: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let mapped = held(&self.outlet.0).upgrade();
        let is_mapped =
            |it: &Mapped, part: &IoSlice<'_>| it.memory.as_ptr_range().contains(&part.as_ptr());
        let found =
            mapped.and_then(|it| Some((parts.iter().position(|part| is_mapped(&it, part))?, it)));
        let Some((index, mapped)) = found else {
            return Pin::new(&mut self.stream).poll_write_vectored(task, parts);
        };
        let send = || match parts[..index].iter().find(|part| !part.is_empty()) {
            // The head waits for the file's first bytes.
            Some(head) => {
                rustix::net::send(&self.stream, head, SendFlags::MORE | SendFlags::NOSIGNAL)
            }
            None => {
                let mut offset =
                    (parts[index].as_ptr().addr() - mapped.memory.as_ptr().addr()) as u64;
                rustix::fs::sendfile(
                    &self.stream,
                    &mapped.file,
                    Some(&mut offset),
                    parts[index].len().min(TURN),
                )
            }
        };
        loop {
            ready!(self.stream.poll_write_ready(task))?;
            match self.stream.try_io(Interest::WRITABLE, || Ok(send()?)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, buffer)
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(result) = self.send(task, parts) {
            self.stall = None;
            self.sent.fetch_add(*result.as_ref().unwrap_or(&0) as u64, Ordering::Relaxed);
            return Poll::Ready(result);
        }
        let limit = self.limit;
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(task));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
