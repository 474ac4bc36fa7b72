//! A minimal rtnetlink(7) client, which creates and configures network interfaces, addresses,
//! routes and neighbour entries.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// The size of a `struct nlmsghdr`.
const HEADER_SIZE: usize = 16;
const CREATE_FLAGS: u16 = (libc::NLM_F_CREATE | libc::NLM_F_APPEND) as u16;

/// A routing socket for the current network namespace.
pub(crate) struct Netlink(OwnedFd);

/// Encodes a `struct rtattr` and its value, padded to 4 bytes.
pub(crate) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

/// Encodes the name of an interface.
pub(crate) fn name_attribute(name: &str) -> Vec<u8> {
    attribute(libc::IFLA_IFNAME, &[name.as_bytes(), b"\0"].concat())
}

/// Encodes the type of a new interface, such as "vlan", with the attributes that are specific to
/// that type.
pub(crate) fn kind_attribute(kind: &[u8], specific: &[u8]) -> Vec<u8> {
    let info = [attribute(libc::IFLA_INFO_KIND, kind), attribute(libc::IFLA_INFO_DATA, specific)];
    attribute(libc::IFLA_LINKINFO, &info.concat())
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    /// Returns the index of the interface with this name.
    pub(crate) fn index(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    /// Creates an interface that `attributes` describe.
    pub(crate) fn add_link(&self, attributes: &[u8]) -> io::Result<()> {
        self.request(libc::RTM_NEWLINK, CREATE_FLAGS, &[&[0; 16], attributes].concat())
    }

    /// Brings an interface up or down, and applies `attributes` to it.
    pub(crate) fn set_link(&self, index: u32, up: bool, attributes: &[u8]) -> io::Result<()> {
        // The header is a `struct ifinfomsg`: the family and type, the index, the flags, and the
        // mask of the flags to change.
        let flags = if up { libc::IFF_UP as u32 } else { 0 };
        let header = [0, index, flags, libc::IFF_UP as u32].map(u32::to_ne_bytes).concat();
        self.request(libc::RTM_SETLINK, 0, &[&header, attributes].concat())
    }

    pub(crate) fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        let (family, bytes) = family_and_bytes(address);
        // The header is a `struct ifaddrmsg`.
        let header = [[family, prefix, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
        let mut message = [header, attribute(libc::IFA_LOCAL, &bytes)].concat();
        // The kernel does not derive the broadcast address. Networks with a prefix of 31 or 32 have
        // none.
        if let IpAddr::V4(address) = address
            && prefix < 31
        {
            let broadcast = address.to_bits() | (u32::MAX >> prefix);
            message.extend(attribute(libc::IFA_BROADCAST, &broadcast.to_be_bytes()));
        }
        self.request(libc::RTM_NEWADDR, CREATE_FLAGS, &message)
    }

    pub(crate) fn add_route(
        &self,
        (to, prefix): (IpAddr, u8),
        via: Option<IpAddr>,
        interface: Option<u32>,
        metric: Option<u32>,
    ) -> io::Result<()> {
        let (family, bytes) = family_and_bytes(to);
        let scope = if via.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK };
        // The message starts with a `struct rtmsg`, whose last four bytes are flags.
        let mut message = vec![family, prefix, 0, 0];
        message.extend([libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, libc::RTN_UNICAST]);
        message.extend([0; 4]);
        message.extend(attribute(libc::RTA_DST, &bytes));
        if let Some(gateway) = via {
            message.extend(attribute(libc::RTA_GATEWAY, &family_and_bytes(gateway).1));
        }
        if let Some(index) = interface {
            message.extend(attribute(libc::RTA_OIF, &index.to_ne_bytes()));
        }
        if let Some(metric) = metric {
            message.extend(attribute(libc::RTA_PRIORITY, &metric.to_ne_bytes()));
        }
        self.request(libc::RTM_NEWROUTE, CREATE_FLAGS, &message)
    }

    /// Adds a stale neighbour entry, which the kernel verifies and corrects like any other. The
    /// entry is flagged as externally learned, because the kernel does not count those towards the
    /// table's size limit.
    pub(crate) fn add_neighbour(&self, index: u32, address: IpAddr, mac: &[u8]) -> io::Result<()> {
        const NTF_EXT_LEARNED: u8 = 0x10;
        let (family, bytes) = family_and_bytes(address);
        let state = libc::NUD_STALE.to_ne_bytes();
        // The header is a `struct ndmsg`.
        let header =
            [[family, 0, 0, 0], index.to_ne_bytes(), [state[0], state[1], NTF_EXT_LEARNED, 0]];
        let parts =
            [header.concat(), attribute(libc::NDA_DST, &bytes), attribute(libc::NDA_LLADDR, mac)];
        self.request(libc::RTM_NEWNEIGH, CREATE_FLAGS, &parts.concat())
    }

    /// Sends a request, and reads the acknowledgement. That is a header, followed by zero or a
    /// negative error number.
    fn request(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        let flags = flags | (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let length = ((HEADER_SIZE + body.len()) as u32).to_ne_bytes();
        let message = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
        rustix::io::write(&self.0, &message.concat())?;
        let mut reply = [[0; 4]; HEADER_SIZE / 4 + 1];
        rustix::io::read(&self.0, reply.as_flattened_mut())?;
        match i32::from_ne_bytes(reply[HEADER_SIZE / 4]) {
            0 => Ok(()),
            number => Err(io::Error::from_raw_os_error(-number)),
        }
    }
}

fn family_and_bytes(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().into()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().into()),
    }
}
