//! Passes vhost-user control messages between QEMU and `vhost-user-backend`.
//!
//! That library keeps its connection to itself and serves until the peer hangs up, so a stuck QEMU
//! would pin its threads and the guest's memory. With this relay as its peer, we can hang up. The
//! guest's requests travel through shared memory, not through here.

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

/// Request, flags and the size of the body: 32 bits each.
const HEADER: usize = 12;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES));

/// Returns when either side has hung up, having hung up on the other.
pub(super) fn run(front: &UnixStream, back: &UnixStream) -> io::Result<()> {
    let pump = |from: &UnixStream, to: &UnixStream| {
        while receive(from).and_then(|(message, files)| send(to, &message, &files)).is_ok() {}
        _ = from.shutdown(Shutdown::Both);
        _ = to.shutdown(Shutdown::Both);
    };
    thread::scope(|scope| {
        let replies = thread::Builder::new().name("virtio-fs".into());
        replies.spawn_scoped(scope, || pump(back, front))?;
        pump(front, back);
        Ok(())
    })
}

/// Takes exactly one message: a longer read could pick up the descriptors of the next.
fn receive(mut from: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut header = [0; HEADER];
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
    let [.., a, b, c, d] = header;
    let size = u32::from_ne_bytes([a, b, c, d]) as usize;
    if size > MAX_MSG_SIZE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = header.to_vec();
    message.resize(HEADER + size, 0);
    from.read_exact(&mut message[HEADER..])?;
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
        control.clear();
    }
    Ok(())
}
