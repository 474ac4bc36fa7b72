//! Saves and restores the virtual switch between a test's machines as part of a snapshot: the
//! queued frames, the injected *faults* (partitions, delay and loss), and the switch's tables.
//!
//! To take a snapshot, call [`Switch::hold`], pause (*freeze*) the machines, call [`Switch::save`],
//! and finally call [`Switch::release`].

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::port::{Outbox, SavedQueue};
use super::{Fault, MachineId, Packet, Port, Switch};
use crate::drain::{SNAPSHOT_TIMEOUT, wait_until};

/// A machine, and the index of one of its network interfaces. Unlike a port's ID, this is the same
/// after a restore.
type InterfaceId = (MachineId, usize);

/// The saved state of a switch.
#[derive(Serialize, Deserialize)]
pub struct SwitchSnapshot {
    /// The frames that are waiting for each interface.
    queues: Vec<(InterfaceId, SavedQueue)>,
    /// The interface behind each MAC address, for each VLAN.
    learned: Vec<((u16, [u8; 6]), InterfaceId)>,
    /// The faults on the path from one machine to another, by sender and receiver.
    faults: Vec<((MachineId, MachineId), Vec<Fault>)>,
    /// The state of the random number generator for loss and jitter.
    #[serde(rename = "dice")]
    rng_seed: u64,
    /// Each distinct packet header that was delivered, with its sender, its receiver and the
    /// sequence number of its first delivery.
    delivered: Vec<((MachineId, MachineId, Packet), u64)>,
    /// The sequence number of the latest delivery.
    count: u64,
    /// The headers of packets to which faults were applied on the hop to a router, so that the last
    /// hop does not apply them again.
    routed: Vec<Packet>,
}

/// The reason why the switch cannot be saved: frames are in a socket between the switch and a
/// machine, and a snapshot would lose them.
#[derive(Debug, PartialEq)]
pub enum InFlight {
    /// This machine has not read frames from the switch.
    To(MachineId),
    /// The switch has not read frames from this machine.
    From(MachineId),
}

impl Switch {
    /// Suspends delivery to these machines, and waits until they have read the frames that were
    /// already written. QEMU would drop those frames when it pauses a guest. If a machine does not
    /// read them, [`Self::save`] fails until that machine is released.
    pub fn hold(&self, machine_ids: &[MachineId]) {
        let outboxes = self.outboxes(machine_ids);
        for outbox in &outboxes {
            outbox.hold();
        }
        if !wait_until(SNAPSHOT_TIMEOUT, || outboxes.iter().all(|outbox| outbox.is_delivered())) {
            for outbox in outboxes.iter().filter(|outbox| !outbox.is_delivered()) {
                outbox.mark_stalled();
            }
        }
    }

    /// Resumes delivery to these machines.
    pub fn release(&self, machine_ids: &[MachineId]) {
        for outbox in self.outboxes(machine_ids) {
            outbox.release();
        }
    }

    /// Returns the switch's state. All machines must be held and frozen.
    pub fn save(&self) -> Result<SwitchSnapshot, InFlight> {
        self.drain(None)?;
        let state = self.0.lock();
        let queue = |port: &Port| {
            Ok((port.interface_id(), port.outbox.save().ok_or(InFlight::To(port.machine_id))?))
        };
        let learned = state.mac_table.iter();
        let learned =
            learned.filter_map(|(key, to)| Some((*key, state.ports.get(to)?.interface_id())));
        Ok(SwitchSnapshot {
            queues: state.ports.values().map(queue).collect::<Result<_, _>>()?,
            learned: learned.collect(),
            faults: state.faults.paths.clone().into_iter().collect(),
            rng_seed: state.faults.rng.get_seed(),
            delivered: state.delivered.clone().into_iter().collect(),
            count: state.delivery_count,
            routed: state.routed.iter().copied().collect(),
        })
    }

    /// Loads a saved state into a new switch that has the same ports. All ports are left held.
    pub fn restore(&self, snapshot: SwitchSnapshot) {
        let SwitchSnapshot { queues, learned, faults, rng_seed, delivered, count, routed } =
            snapshot;
        let state = &mut *self.0.lock();
        let find =
            |interface| state.ports.iter().find(|(_, port)| port.interface_id() == interface);
        for port in state.ports.values() {
            port.outbox.hold();
        }
        for (interface, queue) in queues {
            if let Some((_, port)) = find(interface) {
                port.outbox.restore(queue);
            }
        }
        let learned =
            learned.into_iter().filter_map(|(key, interface)| Some((key, *find(interface)?.0)));
        state.mac_table = learned.collect();
        state.faults.paths = faults.into_iter().collect();
        state.faults.rng.seed(rng_seed);
        state.routed = routed.into_iter().collect();
        state.delivered = delivered.into_iter().collect();
        state.delivery_count = count;
    }

    /// Mixes `number` into the random number generator, so that networks which are restored from
    /// one snapshot see different loss and jitter if they get different numbers.
    pub fn reseed_faults(&self, number: u64) {
        let rng = &mut self.0.lock().faults.rng;
        rng.seed(rng.get_seed() ^ fastrand::Rng::with_seed(number).u64(..));
    }

    /// Waits until the switch has forwarded all frames that the machine `machine_id` has sent. With
    /// `None`, it waits for the frames of all machines.
    pub(super) fn drain(&self, machine_id: Option<MachineId>) -> Result<(), InFlight> {
        let is_selected =
            |port: &&Port| machine_id.is_none_or(|selected| selected == port.machine_id);
        let readers: Vec<_> = self
            .0
            .lock()
            .ports
            .values()
            .filter(is_selected)
            .filter_map(|port| Some((port.machine_id, port.reader.clone()?)))
            .collect();
        for (machine_id, reader) in readers {
            if !reader.drain_within(SNAPSHOT_TIMEOUT) {
                return Err(InFlight::From(machine_id));
            }
        }
        Ok(())
    }

    fn outboxes(&self, machine_ids: &[MachineId]) -> Vec<Arc<Outbox>> {
        let state = self.0.lock();
        let ports = state.ports.values().filter(|port| machine_ids.contains(&port.machine_id));
        ports.map(|port| port.outbox.clone()).collect()
    }
}

impl Port {
    fn interface_id(&self) -> InterfaceId {
        (self.machine_id, self.interface)
    }
}
