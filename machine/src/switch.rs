//! A learning Ethernet switch in this process. It touches no interface of the host, and leads
//! nowhere but to its ports. Partitions, delay and loss are made here.

mod capture;
mod faults;
mod packet;
mod port;
#[cfg(test)]
mod tests;
mod traffic;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::BufReader;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use store_core::{Context, Result};

use self::capture::Capture;
pub use self::faults::Fault;
use self::faults::Faults;
pub use self::packet::{Filter, Packet};
use self::port::{Flow, Frame, Outbox};
pub use self::traffic::{InFlight, Traffic};
use crate::{Tap, held};

/// Past this many, the switch forgets all addresses, or all kinds of packet, and starts again.
const MEMORY: usize = 1 << 16;

/// A machine, by its number.
pub type Station = usize;

#[derive(Default)]
pub struct Switch(Arc<Mutex<Fabric>>);

#[derive(Default)]
struct Fabric {
    ports: BTreeMap<u64, Port>,
    next_port: u64,
    learned: HashMap<(u16, [u8; 6]), u64>,
    /// `None` for an address that several stations have.
    owners: HashMap<IpAddr, Option<Station>>,
    faults: Faults,
    /// Each kind of packet that was delivered, with its sender and its receiver, and when first.
    delivered: HashMap<(Station, Station, Packet), u64>,
    count: u64,
    /// Each kind of packet that was on its way to a router with both of its ends visible.
    routed: HashSet<Packet>,
    capture: Option<Capture>,
    /// The stations that get no frame until they speak.
    secluded: HashSet<Station>,
}

struct Port {
    station: Station,
    /// Which of the station's network cards it is for.
    card: usize,
    vlan: u16,
    outbox: Arc<Outbox>,
    tap: Option<Tap>,
}

impl Switch {
    /// Adds a port, which lasts until the socket is closed. It carries frames as QEMU's `stream`
    /// back end does.
    pub(crate) fn plug(&self, station: Station, card: usize, vlan: u16) -> Result<UnixStream> {
        let (reader, theirs) = UnixStream::pair().context("create a socket")?;
        let outbox = Outbox::start(reader.try_clone().context("copy a socket")?);
        let (fabric, reader) = (self.0.clone(), Tap::new(reader));
        let tap = Some(reader.clone());
        let port = held(&fabric).add(Port { station, card, vlan, outbox, tap });
        thread::spawn(move || {
            let mut reader = BufReader::with_capacity(128 << 10, reader);
            while let Ok(frame) = Frame::read(&mut reader) {
                held(&fabric).forward(port, &frame);
            }
            held(&fabric).ports.remove(&port).inspect(|port| port.outbox.close());
        });
        Ok(theirs)
    }

    /// Says whose address this is, so that a fault between two stations holds across a router too.
    pub fn assign(&self, address: IpAddr, station: Station) {
        let mut fabric = held(&self.0);
        fabric.owners.entry(address).or_insert(Some(station)).take_if(|owner| *owner != station);
    }

    /// Keeps a station from all others, so that its state owes nothing to them, until it tries to
    /// reach one.
    pub fn seclude(&self, station: Station) {
        held(&self.0).secluded.insert(station);
    }

    /// Ends that, and says whether it is certain to have lasted until now.
    pub fn admit(&self, station: Station) -> bool {
        let is_drained = self.drain(Some(station)).is_ok();
        held(&self.0).secluded.remove(&station) && is_drained
    }

    /// Adds to the faults on the way from one station to another.
    pub fn add_fault(&self, from: Station, to: Station, fault: Fault) {
        let mut fabric = held(&self.0);
        fabric.faults.add(from, to, fault);
        fabric.delivered.clear();
    }

    /// The ways from one station to another that have any, in order.
    pub fn faulty(&self) -> Vec<(Station, Station)> {
        let mut ways: Vec<_> = held(&self.0).faults.ways.keys().copied().collect();
        ways.sort_unstable();
        ways
    }

    pub fn heal(&self) {
        let mut fabric = held(&self.0);
        fabric.faults.clear();
        for port in fabric.ports.values() {
            port.outbox.heal();
        }
        fabric.delivered.clear();
    }

    /// The first packet that matches, of those that were delivered since the faults last changed.
    /// All that match are forgotten.
    pub fn take_packet(&self, filter: &Filter) -> Option<(Station, Station, Packet)> {
        let mut fabric = held(&self.0);
        let found = fabric.delivered.extract_if(|(from, to, it), _| filter.matches(*from, *to, it));
        found.min_by_key(|(_, count)| *count).map(|(packet, _)| packet)
    }

    /// From now on, each frame that is sent goes into `vlanN.pcap` in `folder`.
    pub fn capture(&self, folder: &Path) {
        held(&self.0).capture.get_or_insert_with(|| Capture::new(folder));
    }

    /// Writes out what has been captured. Says whether anything is being.
    pub fn flush_capture(&self) -> bool {
        held(&self.0).capture.as_mut().map(Capture::flush).is_some()
    }

    /// Ends the capture, and fails if that could not be written.
    pub fn finish_capture(&self) -> Result<()> {
        held(&self.0).capture.take().map_or(Ok(()), Capture::finish)
    }
}

impl Fabric {
    fn add(&mut self, port: Port) -> u64 {
        self.next_port += 1;
        self.ports.insert(self.next_port, port);
        self.next_port
    }

    fn forward(&mut self, from: u64, frame: &Frame) {
        let Port { station: sender, vlan, .. } = self.ports[&from];
        let Some((destination, source)) = packet::addresses(frame.bytes()) else { return };
        self.capture.iter_mut().for_each(|capture| capture.add(vlan, frame.bytes()));
        if self.secluded.contains(&sender) {
            if packet::is_routine(frame.bytes()) {
                return;
            }
            self.secluded.remove(&sender);
        }
        if self.learned.len() >= MEMORY {
            self.learned.clear();
        }
        if self.delivered.len() >= MEMORY {
            self.delivered.clear();
        }
        if self.routed.len() >= MEMORY {
            self.routed.clear();
        }
        // A group address is never learned, so frames for one go everywhere.
        if source[0] & 1 == 0 {
            self.learned.insert((vlan, source), from);
        }
        let packet = Packet::parse(frame.bytes());
        let owner = |address| self.owners.get(&address).copied().flatten();
        let origin = packet.and_then(|packet| owner(packet.source)).unwrap_or(sender);
        let target = packet.and_then(|packet| owner(packet.destination));
        let known = self.learned.get(&(vlan, destination)).filter(|to| self.ports.contains_key(to));
        let range = known.map_or(0..=u64::MAX, |&to| to..=to);
        for (_, port) in self.ports.range(range).filter(|&(&to, p)| to != from && p.vlan == vlan) {
            let receiver = port.station;
            if self.secluded.contains(&receiver) {
                continue;
            }
            // The faults between the two ends of a routed packet count once, on the first hop that
            // shows both ends. For a packet whose destination NAT has rewritten, that is the last hop.
            let ends = match (packet, target) {
                (Some(packet), Some(target)) if origin == sender && target != receiver => {
                    self.routed.insert(packet);
                    Some((origin, target))
                }
                (Some(packet), Some(target)) if origin != sender && target == receiver => {
                    Some((origin, target)).filter(|_| !self.routed.contains(&packet))
                }
                _ => None,
            };
            let ends = ends.filter(|ends| self.faults.ways.contains_key(ends));
            let mut ways = [Some((sender, receiver)), ends].into_iter().flatten();
            let delay = ways.try_fold(Duration::ZERO, |sum, (from, to)| {
                Some(sum + self.faults.pass(from, to)?)
            });
            if let Some(delay) = delay.filter(|_| !self.faults.is_cut(origin, receiver)) {
                port.outbox.send(frame.clone(), Flow { sender, ends }, delay);
                if let Some(packet) = packet.filter(|_| target.is_none_or(|it| it == receiver)) {
                    self.count += 1;
                    self.delivered.entry((origin, receiver, packet)).or_insert(self.count);
                }
            }
        }
    }
}

/// For `tests/fuzz/`: sends what a port might carry through a switch. Says whether it held a frame.
#[cfg(feature = "fuzzing")]
pub fn fuzz_frames(mut bytes: &[u8]) -> bool {
    let mut fabric = Fabric::default();
    let [first, ..] = [(0, 1), (1, 1), (2, 2)].map(|(station, vlan)| {
        fabric.add(Port { station, card: 0, vlan, outbox: Arc::default(), tap: None })
    });
    fabric.secluded.insert(0);
    let frames = std::iter::from_fn(|| Frame::read(&mut bytes).ok());
    let count = frames.map(|frame| fabric.forward(first, &frame)).count();
    assert!(fabric.delivered.keys().all(|(_, to, _)| *to == 1), "a frame has left its VLAN");
    count > 0
}
