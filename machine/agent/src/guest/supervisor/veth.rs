//! Creates a container's network interfaces. Each is one end of a veth pair. The other end stays in
//! the supervisor's network namespace, where a packet socket carries its frames to and from the
//! host's switch. Unlike a TAP device, a veth pair needs no access to anything in `/dev`.
//!
//! The *supervisor* is the process on the host that owns one container's mounts and starts each of
//! its boots. The *switch* is the virtual Ethernet switch that connects a test's machines.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Pid;

use super::rootfs;
use crate::netlink::{Netlink, attribute, kind_attribute, name_attribute};
use crate::{OperationContext, Result};

/// The netlink attribute that describes the other end of a veth pair, from `linux/veth.h`.
const VETH_INFO_PEER: u16 = 1;

/// Turns IPv6 off in the supervisor's namespace, so that its ends of the pairs send no packets of
/// their own.
pub(super) fn prepare() -> Result<()> {
    match fs::write(rootfs::host_path("/proc/sys/net/ipv6/conf/default/disable_ipv6"), "1") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        written => written.context("turn IPv6 off"),
    }
}

/// Creates the interface `eth{number}` in the network namespace of `process`, and returns the
/// packet socket for it.
pub(super) fn create(boot: u32, number: usize, process: Pid) -> Result<OwnedFd> {
    let create = || {
        let netlink = Netlink::open()?;
        let ours = outer_name(boot, number);
        // The peer's attributes follow an empty `struct ifinfomsg`.
        let peer = [
            vec![0; 16],
            name_attribute(&format!("eth{number}")),
            attribute(libc::IFLA_NET_NS_PID, &process.as_raw_pid().to_ne_bytes()),
        ];
        let kind = kind_attribute(b"veth", &attribute(VETH_INFO_PEER, &peer.concat()));
        netlink.add_link(&[name_attribute(&ours), kind].concat())?;
        let index = netlink.index(&ours)?;
        // A veth drops frames above the receiver's MTU, so this end gets the largest MTU.
        netlink.set_link(index, true, &attribute(libc::IFLA_MTU, &65535_u32.to_ne_bytes()))?;
        open_packet_socket(index)
    };
    create().context("create a network interface")
}

/// Connects or disconnects the container's first interface. A veth loses its carrier when its peer
/// is down.
pub(super) fn set_link(boot: u32, up: bool) -> Result<()> {
    let set = |netlink: Netlink| netlink.set_link(netlink.index(&outer_name(boot, 0))?, up, &[]);
    Netlink::open().and_then(set).context("change the link of the network interface")
}

/// Returns the name of the supervisor's end of a pair. It includes the number of the boot, because
/// the kernel removes the previous boot's interfaces asynchronously.
fn outer_name(boot: u32, number: usize) -> String {
    format!("c{boot}-{number}")
}

/// Opens a packet socket that sends and receives all frames on the interface with this index.
fn open_packet_socket(index: u32) -> io::Result<OwnedFd> {
    let socket = rustix::net::socket_with(
        AddressFamily::PACKET,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // The kernel silently caps this size at the host's `net.core.rmem_max`.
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
    let descriptor = socket.as_raw_fd();
    let enabled: libc::c_int = 1;
    // The kernel strips a frame's 802.1Q tag. With `PACKET_AUXDATA`, it reports the tag in a
    // control message.
    //
    // SAFETY: each call gets a pointer to a value of the size that is passed with it.
    let failed = unsafe {
        libc::setsockopt(
            descriptor,
            libc::SOL_PACKET,
            libc::PACKET_AUXDATA,
            (&raw const enabled).cast(),
            4,
        ) != 0
            || libc::bind(descriptor, (&raw const address).cast(), size_of_val(&address) as u32)
                != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(socket) }
}
