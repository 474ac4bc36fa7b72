//! Copies Ethernet frames between a container's network interface and a port of the virtual switch
//! that connects a test's machines.
//!
//! The interface is reached through a packet socket, on which each datagram is one frame. The port
//! is a stream socket, on which each frame follows its length in four big-endian bytes.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use store_core::{Context, Result};

/// The largest MTU, plus an Ethernet header and two VLAN tags.
const MAX_FRAME_SIZE: usize = 65535 + 22;
/// Frames are written to the switch in batches of about this many bytes.
const BATCH_SIZE: usize = 64 << 10;
/// A VLAN tag follows the two MAC addresses.
const VLAN_TAG_OFFSET: usize = 12;

/// An 802.1Q tag as it appears in a frame: the protocol identifier, and the control information.
type VlanTag = [[u8; 2]; 2];

/// A handle on the two threads that copy frames, one for each direction.
pub(super) struct FrameBridge(Arc<Sockets>);

struct Sockets {
    interface: OwnedFd,
    port: UnixStream,
}

/// The `PACKET_AUXDATA` control message that accompanies each received frame.
#[repr(C)]
struct ControlMessage {
    header: libc::cmsghdr,
    data: libc::tpacket_auxdata,
}

impl FrameBridge {
    /// Starts to copy frames in both directions.
    pub(super) fn join(interface: OwnedFd, port: UnixStream) -> Result<Self> {
        let sockets = Arc::new(Sockets { interface, port });
        for copy_frames in [to_switch, to_interface] {
            let sockets = sockets.clone();
            thread::Builder::new()
                .spawn(move || copy_frames(&sockets.interface, &sockets.port))
                .context("start a thread")?;
        }
        Ok(Self(sockets))
    }

    /// Unplugs the port, and ends both threads.
    pub(super) fn disconnect(&self) {
        let _ = self.0.port.shutdown(Shutdown::Both);
    }
}

/// Copies frames from the switch's port to the container, until the port closes.
fn to_interface(interface: &OwnedFd, port: &UnixStream) -> io::Result<()> {
    let mut port = BufReader::with_capacity(BATCH_SIZE, port);
    let mut frame = Vec::new();
    loop {
        let mut length = [0; 4];
        port.read_exact(&mut length)?;
        frame.resize(u32::from_be_bytes(length) as usize, 0);
        port.read_exact(&mut frame)?;
        // An interface that is disconnected or overloaded loses the frame, as real hardware would.
        let _ = rustix::io::write(interface, &frame);
    }
}

/// Copies frames from the container to the switch's port, until the port closes.
fn to_switch(interface: &OwnedFd, mut port: &UnixStream) -> io::Result<()> {
    let mut frame = vec![0; MAX_FRAME_SIZE];
    let mut batch = Vec::new();
    loop {
        let mut sockets =
            [PollFd::new(interface, PollFlags::IN), PollFd::new(port, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut sockets, None))?;
        if !sockets[1].revents().is_empty() {
            return Ok(());
        }
        // `receive` fails when no frame is waiting, and also once each time that the interface goes
        // down.
        while let Ok((length, tag)) = receive(interface, &mut frame) {
            let (head, rest) = frame[..length].split_at(length.min(VLAN_TAG_OFFSET));
            let tag = tag.as_ref().map_or(&[][..], |tag| tag.as_flattened());
            batch.extend(((length + tag.len()) as u32).to_be_bytes());
            for part in [head, tag, rest] {
                batch.extend_from_slice(part);
            }
            if batch.len() >= BATCH_SIZE {
                break;
            }
        }
        port.write_all(&batch)?;
        batch.clear();
    }
}

/// Reads a frame without blocking. Returns its length, and the VLAN tag that the kernel has
/// stripped from it.
fn receive(interface: &OwnedFd, frame: &mut [u8]) -> Result<(usize, Option<VlanTag>), Errno> {
    let mut data = libc::iovec { iov_base: frame.as_mut_ptr().cast(), iov_len: frame.len() };
    // SAFETY: all zeros are valid for both structures, and the kernel writes only within the given
    // sizes.
    let (length, control) = unsafe {
        let (mut message, mut control) = std::mem::zeroed::<(libc::msghdr, ControlMessage)>();
        message.msg_iov = &raw mut data;
        message.msg_iovlen = 1;
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<ControlMessage>() as _;
        (libc::recvmsg(interface.as_raw_fd(), &mut message, libc::MSG_DONTWAIT), control.data)
    };
    let is_tagged = control.tp_status & libc::TP_STATUS_VLAN_VALID != 0;
    let tag =
        is_tagged.then_some([control.tp_vlan_tpid, control.tp_vlan_tci].map(u16::to_be_bytes));
    Ok((length.try_into().map_err(|_| Errno::AGAIN)?, tag))
}
