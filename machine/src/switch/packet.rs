//! As much of a frame as the switch looks at. It comes from a guest, and may be anything.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Station;

const TAGS: [u16; 2] = [0x8100, 0x88a8];
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const HOP_BY_HOP: u8 = 0;
const IGMP: u8 = 2;
const ICMPV6: u8 = 58;
const ECHO_REPLY: u8 = 129;
const ROUTER_SOLICITATION: u8 = 133;
/// TCP, UDP and SCTP.
const WITH_PORTS: [u8; 3] = [6, 17, 132];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// The source's and the destination's.
    pub ports: Option<(u16, u16)>,
}

/// What is left open matches anything.
#[derive(Default)]
pub struct Filter {
    pub from: Option<Station>,
    pub to: Option<Station>,
    /// At either end.
    pub port: Option<u16>,
    pub protocols: Option<&'static [u8]>,
}

/// The MAC addresses of the destination and the source.
pub(super) fn addresses(frame: &[u8]) -> Option<([u8; 6], [u8; 6])> {
    Some((array(frame, 0)?, array(frame, 6)?))
}

/// Whether a kernel sends this when a card comes up, and needs no answer: it names its multicast
/// groups, and asks whether there is a router. It asks again if none answers.
pub(super) fn is_routine(frame: &[u8]) -> bool {
    match contents(frame) {
        Some((IPV4, ip)) => ip.get(9) == Some(&IGMP),
        Some((IPV6, ip)) => matches!(
            (ip.get(6), ip.get(40)),
            (Some(&HOP_BY_HOP), _) | (Some(&ICMPV6), Some(&ROUTER_SOLICITATION))
        ),
        _ => false,
    }
}

/// The EtherType after any tags, and what follows it.
fn contents(frame: &[u8]) -> Option<(u16, &[u8])> {
    let mut at = 12;
    while TAGS.contains(&number(frame, at)?) {
        at += 4;
    }
    Some((number(frame, at)?, frame.get(at + 2..)?))
}

impl Packet {
    /// `None` too for what kernels send by themselves, to find neighbours, routers and groups.
    pub(super) fn parse(frame: &[u8]) -> Option<Self> {
        let (kind, ip) = contents(frame)?;
        let (source, destination, protocol, payload) = match kind {
            IPV4 => {
                // Only the first fragment has the ports.
                let is_first = number(ip, 6)? & 0x1fff == 0;
                let payload = ip.get(usize::from(ip[0] & 15) * 4..).filter(|_| is_first);
                (array::<4>(ip, 12)?.into(), array::<4>(ip, 16)?.into(), ip[9], payload)
            }
            IPV6 => (array::<16>(ip, 8)?.into(), array::<16>(ip, 24)?.into(), ip[6], ip.get(40..)),
            _ => return None,
        };
        if protocol == IGMP
            || protocol == HOP_BY_HOP
            || protocol == ICMPV6 && payload?.first().is_some_and(|kind| *kind > ECHO_REPLY)
        {
            return None;
        }
        let payload = payload.filter(|_| WITH_PORTS.contains(&protocol));
        let ports = payload.and_then(|payload| number(payload, 0).zip(number(payload, 2)));
        Some(Self { source, destination, protocol, ports })
    }
}

impl Filter {
    pub(super) fn matches(&self, from: Station, to: Station, packet: &Packet) -> bool {
        self.from.is_none_or(|wanted| wanted == from)
            && self.to.is_none_or(|wanted| wanted == to)
            && self.port.is_none_or(|it| packet.ports.is_some_and(|(a, b)| it == a || it == b))
            && self.protocols.is_none_or(|wanted| wanted.contains(&packet.protocol))
    }
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn number(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}
