//! A container's network cards. Each is one end of a veth pair, and the host has a packet socket on the
//! other. Unlike a TAP device, that needs nothing in `/dev`.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Pid;

use super::stage;
use crate::netlink::{Netlink, attribute, kind_attribute, name_attribute};
use crate::{Context, Result};

const VETH_INFO_PEER: u16 = 1;

/// Our ends are to say nothing of their own.
pub(super) fn prepare() -> Result<()> {
    match fs::write(stage::on_host("/proc/sys/net/ipv6/conf/default/disable_ipv6"), "1") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        written => written.to("turn IPv6 off"),
    }
}

/// Gives the container of `process` the card `ethN`.
pub(super) fn create(boot: u32, number: usize, process: Pid) -> Result<OwnedFd> {
    let create = || {
        let (kernel, ours) = (Netlink::open()?, name(boot, number));
        let peer = [
            vec![0; 16],
            name_attribute(&format!("eth{number}")),
            attribute(libc::IFLA_NET_NS_PID, &process.as_raw_pid().to_ne_bytes()),
        ];
        let kind = kind_attribute(b"veth", &attribute(VETH_INFO_PEER, &peer.concat()));
        kernel.add_link(&[name_attribute(&ours), kind].concat())?;
        let index = kernel.index(&ours)?;
        kernel.set_link(index, true, &attribute(libc::IFLA_MTU, &65535_u32.to_ne_bytes()))?;
        listen(index)
    };
    create().to("create a network card")
}

pub(super) fn set_link(boot: u32, up: bool) -> Result<()> {
    let set = |kernel: Netlink| kernel.set_link(kernel.index(&name(boot, 0))?, up, &[]);
    Netlink::open().and_then(set).to("reach its network card")
}

/// Those of the boot before take a moment to go.
fn name(boot: u32, number: usize) -> String {
    format!("c{boot}-{number}")
}

fn listen(index: u32) -> io::Result<OwnedFd> {
    let (family, flags) = (AddressFamily::PACKET, SocketFlags::CLOEXEC);
    let socket = rustix::net::socket_with(family, SocketType::RAW, flags, None)?;
    // The host's settings may allow less.
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 8 << 20)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (number, on) = (socket.as_raw_fd(), 1 as libc::c_int);
    // SAFETY: each call reads a value of the size that it is told.
    let failed = unsafe {
        // The kernel takes a frame's 802.1Q tag out, and tells it beside the frame.
        libc::setsockopt(number, libc::SOL_PACKET, libc::PACKET_AUXDATA, (&raw const on).cast(), 4)
            != 0
            || libc::bind(number, (&raw const address).cast(), size_of_val(&address) as u32) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(socket) }
}
