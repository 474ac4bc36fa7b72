//! Carries frames between the packet socket of a container's card and a port of the switch.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use store_core::{Context, Result};

/// The largest MTU, with an Ethernet header and two tags.
const FRAME_LIMIT: usize = 65535 + 22;
/// So many bytes of frames go to the switch in one write.
const BATCH: usize = 64 << 10;
/// A tag follows the two addresses.
const TAG_AT: usize = 12;

type Tag = [[u8; 2]; 2];

pub(super) struct Wire(Arc<(OwnedFd, UnixStream)>);

#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    data: libc::tpacket_auxdata,
}

impl Wire {
    pub(super) fn join(card: OwnedFd, port: UnixStream) -> Result<Self> {
        let ends = Arc::new((card, port));
        for carry in [to_switch, to_card] {
            let ends = ends.clone();
            thread::Builder::new()
                .spawn(move || carry(&ends.0, &ends.1))
                .context("start a thread")?;
        }
        Ok(Self(ends))
    }

    /// Unplugs the port, and ends both threads.
    pub(super) fn cut(&self) {
        let _ = self.0.1.shutdown(Shutdown::Both);
    }
}

fn to_card(card: &OwnedFd, port: &UnixStream) -> io::Result<()> {
    let (mut port, mut frame) = (BufReader::with_capacity(BATCH, port), Vec::new());
    loop {
        let mut length = [0; 4];
        port.read_exact(&mut length)?;
        frame.resize(u32::from_be_bytes(length) as usize, 0);
        port.read_exact(&mut frame)?;
        // A card that is unplugged or overrun loses it.
        let _ = rustix::io::write(card, &frame);
    }
}

fn to_switch(card: &OwnedFd, mut port: &UnixStream) -> io::Result<()> {
    let (mut frame, mut batch) = (vec![0; FRAME_LIMIT], Vec::new());
    loop {
        let mut ends = [PollFd::new(card, PollFlags::IN), PollFd::new(port, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut ends, None))?;
        if !ends[1].revents().is_empty() {
            return Ok(());
        }
        // It also fails once each time that the card is unplugged.
        while let Ok((length, tag)) = receive(card, &mut frame) {
            let (head, rest) = frame[..length].split_at(length.min(TAG_AT));
            let tag = tag.as_ref().map_or(&[][..], |tag| tag.as_flattened());
            batch.extend(((length + tag.len()) as u32).to_be_bytes());
            [head, tag, rest].iter().for_each(|part| batch.extend_from_slice(part));
            if batch.len() >= BATCH {
                break;
            }
        }
        port.write_all(&batch)?;
        batch.clear();
    }
}

/// The length of a frame that is waiting, and the 802.1Q tag that the kernel has taken out of it.
fn receive(card: &OwnedFd, frame: &mut [u8]) -> Result<(usize, Option<Tag>), Errno> {
    let mut data = libc::iovec { iov_base: frame.as_mut_ptr().cast(), iov_len: frame.len() };
    // SAFETY: zeros are valid for both, and the call writes only within the sizes that it is told.
    let (length, control) = unsafe {
        let (mut message, mut control) = std::mem::zeroed::<(libc::msghdr, Control)>();
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<Control>() as _;
        (libc::recvmsg(card.as_raw_fd(), &mut message, libc::MSG_DONTWAIT), control.data)
    };
    let is_tagged = control.tp_status & libc::TP_STATUS_VLAN_VALID != 0;
    let tag = is_tagged.then(|| [control.tp_vlan_tpid, control.tp_vlan_tci].map(u16::to_be_bytes));
    Ok((length.try_into().map_err(|_| Errno::AGAIN)?, tag))
}
