//! Has the machines of an instrumented test give up their counters.

use std::time::Duration;

use store_agent::Command;
use store_core::Result;

use super::{Network, for_all};
use crate::measures::{SHARES, step_name};
use crate::node::Node;

/// For a sign of life, and then for all that a machine has.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
const HARVEST_LIMIT: Duration = Duration::from_secs(120);

impl Network<'_> {
    /// Before a machine is stopped or killed, since the counters are in its RAM.
    pub(crate) fn harvest(&self, node: &Node) -> Result<()> {
        let machine =
            node.machine().filter(|_| node.log.is_harvest_due() && !node.state().is_paused);
        let Some(machine) = machine else { return Ok(()) };
        let ask = |command, limit| self.is_done(&*machine, &machine.agent().call(command), limit);
        let is_done = ask(Command::Ping, ANSWER_LIMIT)? && ask(Command::Harvest, HARVEST_LIMIT)?;
        if !is_done && machine.ended().is_none() {
            node.log.note_loss("it does not answer");
        }
        Ok(())
    }

    /// Keeps what has run during a step among the logs, where it follows forks and results.
    pub(super) fn keep_shares(&self, step: usize) -> Result<()> {
        if self.rig.measures.is_none() {
            return Ok(());
        }
        let (folder, step) = (self.log.folder.join(SHARES), step_name(self.rig, step));
        for_all(&self.nodes, |node| self.harvest(node))?;
        // One that has just gone off may have said more. If that ends the test, it does so again.
        let _ = self.check_now();
        self.nodes
            .iter()
            .try_for_each(|node| node.log.take_share().write(&folder, &step, node.name()))
    }
}
