//! A learning Ethernet switch that connects the machines of a test.
//!
//! The switch runs in this process. It uses no network interface of the host, and frames can reach
//! only its own ports. Network faults are injected here: partitions, delay and packet loss.

mod capture;
mod faults;
mod packet;
mod port;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::BufReader;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use store_core::{Context, Result};

use self::capture::PacketCapture;
pub use self::faults::Fault;
use self::faults::Faults;
pub use self::packet::{Packet, PacketFilter};
use self::port::{Flow, Frame, Outbox};
pub use self::snapshot::{InFlight, SwitchSnapshot};
use crate::DrainableReader;

/// When one of the switch's tables reaches this size, it is cleared. Guests could otherwise fill
/// the host's memory.
const MAX_TABLE_SIZE: usize = 1 << 16;

/// The number that identifies a machine on the switch.
pub type MachineId = usize;

/// The switch of one test network.
#[derive(Default)]
pub struct Switch(Arc<Mutex<SwitchState>>);

#[derive(Default)]
struct SwitchState {
    /// The ports, by their IDs.
    ports: BTreeMap<u64, Port>,
    next_port: u64,
    /// The port behind each MAC address, for each VLAN.
    mac_table: HashMap<(u16, [u8; 6]), u64>,
    /// The machine that has each IP address, or `None` if several machines have it.
    ip_owners: HashMap<IpAddr, Option<MachineId>>,
    faults: Faults,
    /// Each distinct packet header that was delivered, with its sender and its receiver. The value
    /// is the sequence number of its first delivery.
    delivered: HashMap<(MachineId, MachineId, Packet), u64>,
    /// The sequence number of the latest delivery.
    delivery_count: u64,
    /// The headers of routed packets whose sending and receiving machines were both known from
    /// their IP addresses on the hop to the router. The faults between those two machines were
    /// applied on that hop, and must not be applied again on the last hop.
    routed: HashSet<Packet>,
    capture: Option<PacketCapture>,
    /// The machines that receive no frames until they send one. See
    /// [`Switch::isolate_during_boot`].
    isolated: HashSet<MachineId>,
    /// Is called when `delivered` gets a new entry.
    on_new_packet: Option<Box<dyn Fn() + Send>>,
}

/// The connection to one network interface of a machine.
struct Port {
    machine_id: MachineId,
    /// The index of the interface within its machine.
    interface: usize,
    vlan: u16,
    /// The frames that are waiting to be delivered to the machine.
    outbox: Arc<Outbox>,
    /// The source of the machine's frames. Only the ports of the fuzz target have none.
    reader: Option<DrainableReader>,
}

impl Switch {
    /// Adds a port, and returns the machine's end of its socket. The port exists until that socket
    /// is closed. Frames on the socket have the format of QEMU's `stream` network back end.
    pub(crate) fn plug(
        &self,
        machine_id: MachineId,
        interface: usize,
        vlan: u16,
    ) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().context("create a socket")?;
        self.attach(ours, machine_id, interface, vlan)?;
        Ok(theirs)
    }

    /// Like [`Self::plug`], for a socket whose other end the machine already has.
    pub(crate) fn attach(
        &self,
        reader: UnixStream,
        machine_id: MachineId,
        interface: usize,
        vlan: u16,
    ) -> Result<()> {
        let outbox = Outbox::start(reader.try_clone().context("copy a socket")?);
        let state = self.0.clone();
        let reader = DrainableReader::new(reader);
        let port = state.lock().add(Port {
            machine_id,
            interface,
            vlan,
            outbox,
            reader: Some(reader.clone()),
        });
        thread::spawn(move || {
            let mut reader = BufReader::with_capacity(128 << 10, reader);
            while let Ok(frame) = Frame::read(&mut reader) {
                state.lock().forward(port, &frame);
            }
            if let Some(port) = state.lock().ports.remove(&port) {
                port.outbox.close();
            }
        });
        Ok(())
    }

    /// Records which machine has an IP address, so that a fault between two machines also applies
    /// across a router.
    pub fn assign(&self, address: IpAddr, machine_id: MachineId) {
        let mut state = self.0.lock();
        let owner = state.ip_owners.entry(address).or_insert(Some(machine_id));
        if *owner != Some(machine_id) {
            *owner = None;
        }
    }

    /// Delivers no frames to a booting machine, so that its state does not depend on other machines
    /// and its snapshot can be reused. The isolation ends when the machine sends a frame, other
    /// than those that a kernel sends unprompted.
    pub fn isolate_during_boot(&self, machine_id: MachineId) {
        self.0.lock().isolated.insert(machine_id);
    }

    /// Returns whether a machine is still isolated, and none of its frames is waiting to be forwarded.
    pub fn is_isolated(&self, machine_id: MachineId) -> bool {
        self.drain(Some(machine_id)).is_ok() && self.0.lock().isolated.contains(&machine_id)
    }

    /// Ends a machine's isolation. Returns true only if the machine was still isolated, and none of
    /// its frames is waiting to be forwarded.
    pub fn end_isolation(&self, machine_id: MachineId) -> bool {
        let is_drained = self.drain(Some(machine_id)).is_ok();
        self.0.lock().isolated.remove(&machine_id) && is_drained
    }

    /// Adds a fault to the path from one machine to another. The opposite direction is not
    /// affected.
    pub fn add_fault(&self, from: MachineId, to: MachineId, fault: Fault) {
        let mut state = self.0.lock();
        state.faults.add(from, to, fault);
        state.delivered.clear();
    }

    /// Returns the sender and the receiver of each path that has a fault, sorted.
    pub fn faulty_paths(&self) -> Vec<(MachineId, MachineId)> {
        let mut paths: Vec<_> = self.0.lock().faults.paths.keys().copied().collect();
        paths.sort_unstable();
        paths
    }

    /// Removes all faults.
    pub fn heal(&self) {
        let mut state = self.0.lock();
        state.faults.clear();
        for port in state.ports.values() {
            port.outbox.heal();
        }
        state.delivered.clear();
    }

    /// Returns the first matching packet that was delivered since the faults last changed, with its
    /// sender and receiver. All matching packets are then forgotten.
    pub fn take_packet(&self, filter: &PacketFilter) -> Option<(MachineId, MachineId, Packet)> {
        let mut state = self.0.lock();
        let found =
            state.delivered.extract_if(|(from, to, packet), _| filter.matches(*from, *to, packet));
        found.min_by_key(|(_, sequence_number)| *sequence_number).map(|(packet, _)| packet)
    }

    /// Sets a function that is called whenever [`Self::take_packet`] has a new packet to offer. The
    /// function runs while the switch is locked, so it must not block or use the switch.
    pub fn on_new_packet(&self, callback: impl Fn() + Send + 'static) {
        self.0.lock().on_new_packet = Some(Box::new(callback));
    }

    /// Starts to record every frame that is sent, in one file `vlanN.pcap` for each VLAN in
    /// `directory`.
    pub fn capture(&self, directory: &Path) {
        self.0.lock().capture.get_or_insert_with(|| PacketCapture::new(directory));
    }

    /// Flushes the capture files. Returns whether a capture is running.
    pub fn flush_capture(&self) -> bool {
        let mut state = self.0.lock();
        let Some(capture) = &mut state.capture else { return false };
        capture.flush();
        true
    }

    /// Ends the capture. Fails if any part of it could not be written.
    pub fn finish_capture(&self) -> Result<()> {
        self.0.lock().capture.take().map_or(Ok(()), PacketCapture::finish)
    }
}

impl SwitchState {
    /// Adds a port, and returns its ID.
    fn add(&mut self, port: Port) -> u64 {
        self.next_port += 1;
        self.ports.insert(self.next_port, port);
        self.next_port
    }

    /// Forwards a frame that has arrived at the port `from`.
    fn forward(&mut self, from: u64, frame: &Frame) {
        let Port { machine_id: sender, vlan, .. } = self.ports[&from];
        let Some((destination, source)) = packet::addresses(frame.bytes()) else { return };
        if let Some(capture) = &mut self.capture {
            capture.add(vlan, frame.bytes());
        }
        if self.isolated.contains(&sender) {
            if packet::is_unsolicited(frame.bytes()) {
                return;
            }
            self.isolated.remove(&sender);
        }
        if self.mac_table.len() >= MAX_TABLE_SIZE {
            self.mac_table.clear();
        }
        if self.delivered.len() >= MAX_TABLE_SIZE {
            self.delivered.clear();
        }
        if self.routed.len() >= MAX_TABLE_SIZE {
            self.routed.clear();
        }
        // A multicast address is never learned, so frames for it go to all ports.
        if source[0] & 1 == 0 {
            self.mac_table.insert((vlan, source), from);
        }
        let packet = Packet::parse(frame.bytes());
        let owner = |address| self.ip_owners.get(&address).copied().flatten();
        // `sender` and `receiver` are the machines of this hop. `origin` and `target` own the
        // packet's IP addresses, and differ from `sender` and `receiver` if the packet is being
        // routed.
        let origin = packet.and_then(|packet| owner(packet.source)).unwrap_or(sender);
        let target = packet.and_then(|packet| owner(packet.destination));
        let known =
            self.mac_table.get(&(vlan, destination)).filter(|to| self.ports.contains_key(to));
        let range = known.map_or(0..=u64::MAX, |&to| to..=to);
        for (_, port) in
            self.ports.range(range).filter(|&(&to, port)| to != from && port.vlan == vlan)
        {
            let receiver = port.machine_id;
            if self.isolated.contains(&receiver) {
                continue;
            }
            // The faults between a routed packet's origin and target apply once, on the first hop
            // on which the packet has the addresses of both. If NAT rewrites the packet's
            // destination, only the last hop has both addresses.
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
            let ends = ends.filter(|ends| self.faults.paths.contains_key(ends));
            let Some(mut delay) = self.faults.pass(sender, receiver) else { continue };
            if let Some((origin, target)) = ends {
                let Some(routed_delay) = self.faults.pass(origin, target) else { continue };
                delay += routed_delay;
            }
            if self.faults.is_cut(origin, receiver) {
                continue;
            }
            port.outbox.send(frame.clone(), Flow { sender, ends }, delay);
            if let Some(packet) = packet
                && target.is_none_or(|target| target == receiver)
            {
                self.delivery_count += 1;
                if let Entry::Vacant(entry) = self.delivered.entry((origin, receiver, packet)) {
                    entry.insert(self.delivery_count);
                    if let Some(on_new_packet) = &self.on_new_packet {
                        on_new_packet();
                    }
                }
            }
        }
    }
}

/// The fuzz target for the switch. It forwards `bytes` as if a port had received them, and returns
/// whether they held a frame.
#[cfg(feature = "fuzzing")]
pub fn fuzz_frames(mut bytes: &[u8]) -> bool {
    let mut state = SwitchState::default();
    let [first, ..] = [(0, 1), (1, 1), (2, 2)].map(|(machine_id, vlan)| {
        state.add(Port { machine_id, interface: 0, vlan, outbox: Arc::default(), reader: None })
    });
    state.isolated.insert(0);
    let mut has_frames = false;
    while let Ok(frame) = Frame::read(&mut bytes) {
        state.forward(first, &frame);
        has_frames = true;
    }
    assert!(state.delivered.keys().all(|(_, to, _)| *to == 1), "a frame has left its VLAN");
    has_frames
}
