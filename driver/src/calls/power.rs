//! The calls that switch machines on and off, and that hold their time.

use std::time::Duration;

use serde_json::Value;
use store_agent::Command;

use super::{Answer, Call, MachineCall, Raised};
use crate::network::for_all;
use crate::node::Node;

/// The calls that do not start a machine which is off.
pub(super) const WITHOUT_POWER: &str = "crash shutdown reboot wait_for_shutdown is_up next_event connect \
    watch_count watch_events unwatch probe backtrace force_return resume_process";

/// Boots machines side by side.
pub(super) fn start(call: &Call<'_>) -> Answer {
    let names: Vec<String> = call.param("machines")?;
    let nodes = names.iter().map(|name| call.node(name)).collect::<Answer<Vec<_>>>()?;
    let (network, line) = (call.network, call.open.line);
    network.check()?;
    for node in &nodes {
        let disk =
            call.param::<Option<String>>("boot_from")?.map(|it| disk(node, &it)).transpose()?;
        let mut state = node.state();
        if state.machine.is_some() && disk.is_some_and(|disk| disk != state.disk) {
            return Err(Raised::Machine(format!("{}: it is on; shutdown() it first", node.name())));
        }
        state.disk = disk.unwrap_or(state.disk);
        state.may_restart |= call.flag("allow_reboot");
    }
    for_all(nodes, |node| network.start(node, line))?;
    Ok(Value::Null)
}

/// Which of the further disks has this name in the guest, or `None` for the store.
fn disk(node: &Node, name: &str) -> Answer<Option<usize>> {
    let count = node.manifest.hardware.empty_disks.len();
    let names: Vec<_> = ('b'..='z').take(count).map(|letter| format!("/dev/vd{letter}")).collect();
    match names.iter().position(|it| it == name) {
        None if name != "store" => Err(Raised::Machine(format!(
            "{}: it cannot boot from '{name}', only from 'store' and from its \
             virtualisation.emptyDiskImages: {names:?}",
            node.name()
        ))),
        found => Ok(found),
    }
}

impl MachineCall<'_> {
    pub(super) fn switch_off(&self) -> Answer {
        let is_off = match self.call.method {
            "crash" => {
                self.network.flush_watches(self.node)?;
                // A panic that has come first still counts.
                self.network.harvest(self.node).and_then(|()| self.network.check())?;
                self.node.crash();
                true
            }
            "wait_for_shutdown" => self.network.wait_until_off(self.node, self.patience)?,
            _ => self.network.shut_down(self.node, self.patience)?,
        };
        if !is_off {
            return Err(
                self.untrue(&format!("it did not go off in time{}", self.node.log.console_tail()))
            );
        }
        if self.call.method == "reboot" {
            self.network.start(self.node, self.call.open.line)?;
        }
        Ok(Value::Null)
    }

    pub(super) fn set_paused(&self, paused: bool) -> Answer {
        if paused {
            self.network.flush_watches(self.node).and_then(|()| self.network.harvest(self.node))?;
        }
        self.node.log.watches.ledger().forget_clock();
        // Frames wait in the switch, where a snapshot finds them.
        let (switch, station) = (&self.network.switch, [self.node.station]);
        paused.then(|| switch.hold(&station));
        self.device(|machine| machine.set_paused(paused))?;
        self.node.state().is_paused = paused;
        (!paused).then(|| switch.release(&station));
        Ok(Value::Null)
    }

    pub(super) fn set_clock(&self) -> Answer {
        if self.node.manifest.is_container() {
            return Err(self.cannot(
                "a container has the host's clock; set `virtualisation.backend = \"qemu\"`",
            ));
        }
        let time = Duration::try_from_secs_f64(self.call.param("time")?);
        self.order(Command::SetClock(time.map_err(|_| self.cannot("its clock starts in 1970"))?))
    }
}
