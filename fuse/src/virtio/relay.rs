//! Passes vhost-user control messages between QEMU and the `vhost-user-backend` library.
//!
//! The library does not expose its connection, and serves until its peer disconnects. A stuck QEMU
//! would therefore keep the library's threads and the guest's memory alive. With this relay in
//! between, this process can disconnect both sides. The guest's requests use shared memory, and
//! bypass the relay.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};

/// A message's header has three 32-bit fields: the request, the flags and the size of the body.
const HEADER_SIZE: usize = 12;
/// The size of the ancillary data for the most file descriptors that a message can carry.
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES));

/// Relays messages in both directions. When either side disconnects, this disconnects the other
/// side and returns.
pub(super) fn run(qemu: &UnixStream, backend: &UnixStream) -> io::Result<()> {
    let forward = |from: &UnixStream, to: &UnixStream| {
        while let Ok((message, files)) = receive(from) {
            if send(to, &message, &files).is_err() {
                break;
            }
        }
        let _ = from.shutdown(Shutdown::Both);
        let _ = to.shutdown(Shutdown::Both);
    };
    thread::scope(|scope| {
        let reply_thread = thread::Builder::new().name("virtio-fs".into());
        reply_thread.spawn_scoped(scope, || forward(backend, qemu))?;
        forward(qemu, backend);
        Ok(())
    })
}

/// Receives one message and its file descriptors. It reads exactly the message's bytes, because a
/// longer read could consume the descriptors of the next message.
fn receive(mut from: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut header = [0; HEADER_SIZE];
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        recvmsg(from, &mut [IoSliceMut::new(&mut header)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    from.read_exact(&mut header[received.bytes..])?;
    let size = u32::from_ne_bytes(*header.last_chunk().expect("the header has 12 bytes")) as usize;
    if size > MAX_MSG_SIZE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = header.to_vec();
    message.resize(HEADER_SIZE + size, 0);
    from.read_exact(&mut message[HEADER_SIZE..])?;
    Ok((message, files))
}

fn send(to: &UnixStream, mut message: &[u8], files: &[OwnedFd]) -> io::Result<()> {
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&files)) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    while !message.is_empty() {
        let parts = [IoSlice::new(message)];
        let sent = retry_on_intr(|| sendmsg(to, &parts, &mut control, SendFlags::NOSIGNAL))?;
        message = &message[sent..];
        // The descriptors are sent only with the first part.
        control.clear();
    }
    Ok(())
}
