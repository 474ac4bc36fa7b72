//! The watches of all machines, as the end of a step and a report see them.

use std::time::Duration;

use store_agent::Command;
use store_agent::monitoring::Order;
use store_core::Result;

use super::Network;
use crate::logs::brief;
use crate::node::Node;
use crate::report::{Mark, Watched};
use crate::watches::{End, Watch};

const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// The timeline gets so many of one watch's events in each step.
const MARK_LIMIT: usize = 200;

impl Network<'_> {
    /// Waits until all hits so far have reached the host, unless the machine does not answer.
    pub(crate) fn flush_watches(&self, node: &Node) -> Result<()> {
        let is_active = node.log.watches.ledger().is_active();
        if is_active { self.order_monitor(node, Order::Flush) } else { Ok(()) }
    }

    /// Leaves all programs running as they did before.
    pub(crate) fn remove_watches(&self, node: &Node, end: End) -> Result<()> {
        if !node.log.watches.ledger().watches.is_empty() {
            self.order_monitor(node, Order::RemoveAll)?;
            node.log.watches.ledger().end(None, end);
        }
        Ok(())
    }

    /// Enters the events that are new in the timeline.
    pub(super) fn mark_events(&self) {
        let start = self.clock.now().as_secs_f64() - self.timeline.elapsed().as_secs_f64();
        for node in &self.nodes {
            for watch in &mut node.log.watches.ledger().watches {
                let from = std::mem::replace(&mut watch.marked, watch.events.len());
                self.timeline.add_marks(watch.events[from..].iter().take(MARK_LIMIT).map(|hit| {
                    Mark {
                        machine: node.name().into(),
                        place: watch.place.clone(),
                        time: (hit.time as f64 / 1e9 - start).max(0.0),
                        pid: hit.pid,
                        values: brief(&watch.describe_values(hit)),
                        held: hit.hold.is_some(),
                    }
                }));
            }
        }
    }

    pub(super) fn watched(&self) -> Vec<Watched> {
        let of = |node: &Node| {
            let ledger = node.log.watches.ledger();
            let made = ledger.watches.iter().filter(|watch| watch.end != Some(End::Refused));
            let all = made.map(|Watch { binary, place, count, lost, programs, .. }| Watched {
                case: None,
                machine: node.name().into(),
                binary: binary.clone(),
                place: place.clone(),
                count: *count,
                lost: *lost,
                programs: programs.iter().cloned().collect(),
            });
            all.collect::<Vec<_>>()
        };
        self.nodes.iter().flat_map(|node| of(node)).collect()
    }

    fn order_monitor(&self, node: &Node, order: Order) -> Result<()> {
        if let Some(machine) = node.machine().filter(|_| !node.state().is_paused) {
            self.is_done(&*machine, &machine.agent().call(Command::Monitor(order)), ANSWER_LIMIT)?;
        }
        Ok(())
    }
}
