//! The requests of rtnetlink(7) that setting up a network takes.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

const HEADER: usize = 16;
const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_APPEND) as u16;

pub(crate) struct Netlink(OwnedFd);

/// A `struct rtattr` with its value, padded.
pub(crate) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

pub(crate) fn name_attribute(name: &str) -> Vec<u8> {
    attribute(libc::IFLA_IFNAME, &[name.as_bytes(), b"\0"].concat())
}

/// What kind of link is to be made, with the attributes that are that kind's own.
pub(crate) fn kind_attribute(kind: &[u8], own: &[u8]) -> Vec<u8> {
    let info = [attribute(libc::IFLA_INFO_KIND, kind), attribute(libc::IFLA_INFO_DATA, own)];
    attribute(libc::IFLA_LINKINFO, &info.concat())
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        Ok(Self(rustix::net::socket_with(family, SocketType::RAW, flags, None)?))
    }

    pub(crate) fn index(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    pub(crate) fn add_link(&self, attributes: &[u8]) -> io::Result<()> {
        self.ask(libc::RTM_NEWLINK, CREATE, &[&[0; 16], attributes].concat())
    }

    pub(crate) fn set_link(&self, index: u32, up: bool, attributes: &[u8]) -> io::Result<()> {
        // A `struct ifinfomsg`: the family and type, the index, flags, and which of those count.
        let flags = if up { libc::IFF_UP as u32 } else { 0 };
        let head = [0, index, flags, libc::IFF_UP as u32].map(u32::to_ne_bytes).concat();
        self.ask(libc::RTM_SETLINK, 0, &[&head, attributes].concat())
    }

    pub(crate) fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        let (family, bytes) = split(address);
        let head = [[family, prefix, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
        let mut message = [head, attribute(libc::IFA_LOCAL, &bytes)].concat();
        if let (IpAddr::V4(address), ..31) = (address, prefix) {
            let broadcast = address.to_bits() | (u32::MAX >> prefix);
            message.extend(attribute(libc::IFA_BROADCAST, &broadcast.to_be_bytes()));
        }
        self.ask(libc::RTM_NEWADDR, CREATE, &message)
    }

    pub(crate) fn add_route(
        &self,
        (to, prefix): (IpAddr, u8),
        via: Option<IpAddr>,
        interface: Option<u32>,
        metric: Option<u32>,
    ) -> io::Result<()> {
        let (family, bytes) = split(to);
        let scope = if via.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK };
        let (table, origin, kind) = (libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RTN_UNICAST);
        let head = vec![family, prefix, 0, 0, table, origin, scope, kind, 0, 0, 0, 0];
        let parts = [
            Some(head),
            Some(attribute(libc::RTA_DST, &bytes)),
            via.map(|via| attribute(libc::RTA_GATEWAY, &split(via).1)),
            interface.map(|index| attribute(libc::RTA_OIF, &index.to_ne_bytes())),
            metric.map(|metric| attribute(libc::RTA_PRIORITY, &metric.to_ne_bytes())),
        ];
        self.ask(
            libc::RTM_NEWROUTE,
            CREATE,
            &parts.into_iter().flatten().flatten().collect::<Vec<_>>(),
        )
    }

    /// As a stale entry, which is checked and corrected like any other. The kernel does not count
    /// one that is "externally learned" towards its limit.
    pub(crate) fn add_neighbour(&self, index: u32, address: IpAddr, mac: &[u8]) -> io::Result<()> {
        const NTF_EXT_LEARNED: u8 = 0x10;
        let ((family, bytes), state) = (split(address), libc::NUD_STALE.to_ne_bytes());
        let head =
            [[family, 0, 0, 0], index.to_ne_bytes(), [state[0], state[1], NTF_EXT_LEARNED, 0]];
        let parts =
            [head.concat(), attribute(libc::NDA_DST, &bytes), attribute(libc::NDA_LLADDR, mac)];
        self.ask(libc::RTM_NEWNEIGH, CREATE, &parts.concat())
    }

    /// The answer is a header, then zero or a negative error number.
    fn ask(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        let flags = flags | (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let length = ((HEADER + body.len()) as u32).to_ne_bytes();
        let message = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
        rustix::io::write(&self.0, &message.concat())?;
        let mut answer = [[0; 4]; HEADER / 4 + 1];
        rustix::io::read(&self.0, answer.as_flattened_mut())?;
        match i32::from_ne_bytes(answer[HEADER / 4]) {
            0 => Ok(()),
            number => Err(io::Error::from_raw_os_error(-number)),
        }
    }
}

fn split(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().into()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().into()),
    }
}
