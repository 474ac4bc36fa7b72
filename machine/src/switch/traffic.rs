//! The switch's part in a snapshot: the frames in flight, the faults, and what it has seen.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::port::{Outbox, SavedQueue};
use super::{Fault, Packet, Port, Station, Switch};
use crate::held;
use crate::tap::{SNAPSHOT_TIMEOUT, wait_until};

/// A station, and the number of one of its cards.
type Card = (Station, usize);

#[derive(Serialize, Deserialize)]
pub struct Traffic {
    queues: Vec<(Card, SavedQueue)>,
    learned: Vec<((u16, [u8; 6]), Card)>,
    faults: Vec<((Station, Station), Vec<Fault>)>,
    dice: u64,
    delivered: Vec<((Station, Station, Packet), u64)>,
    count: u64,
    routed: Vec<Packet>,
}

/// Frames that are neither in the switch nor in a machine, and that a snapshot would lose.
#[derive(Debug, PartialEq)]
pub enum InFlight {
    /// The station has not read them.
    To(Station),
    /// The switch has not read them from the station.
    From(Station),
}

impl Switch {
    /// Keeps frames for these stations in the switch, and waits until they have read those that it
    /// had given out. QEMU would drop the rest when it stops a guest. If a station does not read
    /// them, [`Self::save`] fails until that station is released.
    pub fn hold(&self, stations: &[Station]) {
        let outboxes = self.outboxes(stations);
        outboxes.iter().for_each(|outbox| outbox.hold());
        if !wait_until(SNAPSHOT_TIMEOUT, || outboxes.iter().all(|outbox| outbox.is_taken())) {
            for outbox in outboxes.iter().filter(|outbox| !outbox.is_taken()) {
                outbox.mark_stalled();
            }
        }
    }

    pub fn release(&self, stations: &[Station]) {
        self.outboxes(stations).iter().for_each(|outbox| outbox.release());
    }

    /// All stations have to be held, and their machines frozen.
    pub fn save(&self) -> Result<Traffic, InFlight> {
        self.drain(None)?;
        let fabric = held(&self.0);
        let queue =
            |port: &Port| Ok((port.card(), port.outbox.save().ok_or(InFlight::To(port.station))?));
        let learned = fabric.learned.iter();
        let learned = learned.filter_map(|(key, to)| Some((*key, fabric.ports.get(to)?.card())));
        Ok(Traffic {
            queues: fabric.ports.values().map(queue).collect::<Result<_, _>>()?,
            learned: learned.collect(),
            faults: fabric.faults.ways.clone().into_iter().collect(),
            dice: fabric.faults.dice.get_seed(),
            delivered: fabric.delivered.clone().into_iter().collect(),
            count: fabric.count,
            routed: fabric.routed.iter().copied().collect(),
        })
    }

    /// For a new switch that has the same ports. They are left held.
    pub fn restore(&self, traffic: Traffic) {
        let Traffic { queues, learned, faults, dice, delivered, count, routed } = traffic;
        let fabric = &mut *held(&self.0);
        let find = |card| fabric.ports.iter().find(|(_, port)| port.card() == card);
        fabric.ports.values().for_each(|port| port.outbox.hold());
        for (card, queue) in queues {
            if let Some((_, port)) = find(card) {
                port.outbox.restore(queue);
            }
        }
        let learned = learned.into_iter().filter_map(|(key, card)| Some((key, *find(card)?.0)));
        fabric.learned = learned.collect();
        fabric.faults.ways = faults.into_iter().collect();
        fabric.faults.dice.seed(dice);
        fabric.routed = routed.into_iter().collect();
        (fabric.delivered, fabric.count) = (delivered.into_iter().collect(), count);
    }

    /// Has loss and jitter fall otherwise than in a switch that was given another number.
    pub fn shuffle(&self, number: u64) {
        let dice = &mut held(&self.0).faults.dice;
        dice.seed(dice.get_seed() ^ fastrand::Rng::with_seed(number).u64(..));
    }

    /// Waits until what a station has sent, or all have, is in the queues.
    pub(super) fn drain(&self, station: Option<Station>) -> Result<(), InFlight> {
        let is_meant = |port: &&Port| station.is_none_or(|it| it == port.station);
        let taps: Vec<_> = held(&self.0)
            .ports
            .values()
            .filter(is_meant)
            .filter_map(|port| Some((port.station, port.tap.clone()?)))
            .collect();
        for (station, tap) in taps {
            if !tap.drain_within(SNAPSHOT_TIMEOUT) {
                return Err(InFlight::From(station));
            }
        }
        Ok(())
    }

    fn outboxes(&self, stations: &[Station]) -> Vec<Arc<Outbox>> {
        let fabric = held(&self.0);
        let ports = fabric.ports.values().filter(|port| stations.contains(&port.station));
        ports.map(|port| port.outbox.clone()).collect()
    }
}

impl Port {
    fn card(&self) -> Card {
        (self.station, self.card)
    }
}
