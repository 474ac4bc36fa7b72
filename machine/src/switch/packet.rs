//! Parses the few Ethernet and IP header fields that the virtual switch between a test's machines
//! needs. Frames come from machines, so any of them may be malformed.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::MachineId;

/// The EtherTypes of 802.1Q and 802.1ad tags.
const VLAN_ETHER_TYPES: [u16; 2] = [0x8100, 0x88a8];
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
/// The IPv6 extension header that multicast listener reports start with.
const HOP_BY_HOP: u8 = 0;
const IGMP: u8 = 2;
const ICMPV6: u8 = 58;
/// The ICMPv6 type of an echo reply. Higher types are for discovering neighbours, routers and
/// multicast groups.
const ECHO_REPLY: u8 = 129;
const ROUTER_SOLICITATION: u8 = 133;
/// TCP, UDP and SCTP.
const PROTOCOLS_WITH_PORTS: [u8; 3] = [6, 17, 132];

/// The header fields of an IP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The IP protocol number, such as 6 for TCP.
    pub protocol: u8,
    /// The source port and the destination port, if the packet has them.
    pub ports: Option<(u16, u16)>,
}

/// Selects packets. A field that is `None` matches every packet.
#[derive(Default)]
pub struct PacketFilter {
    pub from: Option<MachineId>,
    pub to: Option<MachineId>,
    /// Matches either the source port or the destination port.
    pub port: Option<u16>,
    pub protocols: Option<&'static [u8]>,
}

/// Returns a frame's destination and source MAC addresses.
pub(super) fn addresses(frame: &[u8]) -> Option<([u8; 6], [u8; 6])> {
    Some((bytes_at(frame, 0)?, bytes_at(frame, 6)?))
}

/// Returns whether this is a frame that a kernel sends unprompted when an interface comes up, and
/// that can be dropped without harm. Such a frame announces multicast groups or solicits a router,
/// and the kernel repeats an unanswered solicitation.
pub(super) fn is_unsolicited(frame: &[u8]) -> bool {
    match ether_type_and_payload(frame) {
        Some((IPV4, ip)) => ip.get(9) == Some(&IGMP),
        Some((IPV6, ip)) => matches!(
            (ip.get(6), ip.get(40)),
            (Some(&HOP_BY_HOP), _) | (Some(&ICMPV6), Some(&ROUTER_SOLICITATION))
        ),
        _ => false,
    }
}

/// Skips any VLAN tags, and returns the EtherType and the bytes that follow it.
fn ether_type_and_payload(frame: &[u8]) -> Option<(u16, &[u8])> {
    let mut offset = 12;
    while VLAN_ETHER_TYPES.contains(&u16_at(frame, offset)?) {
        offset += 4;
    }
    Some((u16_at(frame, offset)?, frame.get(offset + 2..)?))
}

impl Packet {
    /// Parses a frame's IP header. Returns `None` for other protocols, and for the packets with
    /// which kernels discover neighbours, routers and multicast groups.
    pub(super) fn parse(frame: &[u8]) -> Option<Self> {
        let (kind, ip) = ether_type_and_payload(frame)?;
        let (source, destination, protocol, payload) = match kind {
            IPV4 => {
                // Only the first fragment has the ports.
                let is_first_fragment = u16_at(ip, 6)? & 0x1fff == 0;
                let payload = ip.get(usize::from(ip[0] & 15) * 4..).filter(|_| is_first_fragment);
                (bytes_at::<4>(ip, 12)?.into(), bytes_at::<4>(ip, 16)?.into(), ip[9], payload)
            }
            IPV6 => {
                (bytes_at::<16>(ip, 8)?.into(), bytes_at::<16>(ip, 24)?.into(), ip[6], ip.get(40..))
            }
            _ => return None,
        };
        if protocol == IGMP
            || protocol == HOP_BY_HOP
            || protocol == ICMPV6 && payload?.first().is_some_and(|kind| *kind > ECHO_REPLY)
        {
            return None;
        }
        let payload = payload.filter(|_| PROTOCOLS_WITH_PORTS.contains(&protocol));
        let ports = payload.and_then(|payload| u16_at(payload, 0).zip(u16_at(payload, 2)));
        Some(Self { source, destination, protocol, ports })
    }
}

impl PacketFilter {
    pub(super) fn matches(&self, from: MachineId, to: MachineId, packet: &Packet) -> bool {
        self.from.is_none_or(|wanted| wanted == from)
            && self.to.is_none_or(|wanted| wanted == to)
            && self.port.is_none_or(|port| {
                packet
                    .ports
                    .is_some_and(|(source, destination)| port == source || port == destination)
            })
            && self.protocols.is_none_or(|wanted| wanted.contains(&packet.protocol))
    }
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes_at(bytes, offset).map(u16::from_be_bytes)
}
