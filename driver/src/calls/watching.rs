//! The calls that make, read and remove a watch.

use serde_json::{Value, json};
use store_agent::Command;
use store_agent::monitoring::{self, Order, Suspend, Touch};
use store_watch::{Planned, Wish};

use super::{Answer, MachineCall};
use crate::watches::{End, Watch};

impl MachineCall<'_> {
    pub(super) fn watch(&self) -> Answer {
        if self.node.manifest.is_container() {
            return Err(self.cannot(
                "a container has the host's kernel, in which a watch would see the host's processes; \
                 set `virtualisation.backend = \"qemu\"`",
            ));
        }
        let (call, (binary, path)) = (self.call, self.binary()?);
        let place: String = call.param("place")?;
        let captures = call.param::<Option<Vec<String>>>("capture")?.unwrap_or_default();
        let condition: Option<String> = call.param("condition")?;
        let (suspend, once) = (call.param::<Option<Suspend>>("suspend")?, call.flag("once"));
        let wish = Wish {
            place: &place,
            captures: &captures,
            condition: condition.as_deref(),
            at_return: call.flag("at_return"),
            suspends: suspend.is_some(),
        };
        let Planned { plan, stops } = binary.plan(&wish).map_err(|why| self.cannot(&why))?;

        let has_condition = condition.is_some();
        let entry = Watch {
            binary: path.clone(),
            place,
            captures,
            stops,
            has_condition,
            once,
            ..Watch::default()
        };
        let id = {
            let watches = &mut self.node.log.watches.ledger().watches;
            watches.push(entry);
            watches.len() as u32 - 1
        };
        let deny = self.node.manifest.deny.clone();
        let watch = monitoring::Watch { id, path, plan, suspend, once, deny };
        self.order(Command::Monitor(Order::Add(watch.into()))).map(|_| id.into()).inspect_err(
            |_| {
                // It may have been set all the same, if the call was given up.
                self.node
                    .machine()
                    .inspect(|it| it.agent().tell(Command::Monitor(Order::Remove(id))));
                self.node.log.watches.ledger().end(Some(id), End::Refused);
            },
        )
    }

    pub(super) fn read_watch(&self) -> Answer {
        let id = self.watch_id()?;
        let is_on = self.node.log.watches.ledger().watches[id as usize].end.is_none();
        if is_on && !self.node.state().is_paused {
            self.order_monitor(Order::Flush)?;
        }
        let watch = &self.node.log.watches.ledger().watches[id as usize];
        Ok(match self.call.method {
            "watch_events" => (0..watch.events.len()).map(|number| watch.event(number)).collect(),
            _ => json!({ "count": watch.count, "lost": watch.lost }),
        })
    }

    pub(super) fn unwatch(&self) -> Answer {
        let id = self.watch_id()?;
        self.order_monitor(Order::Remove(id))?;
        self.node.log.watches.ledger().end(Some(id), End::Removed);
        Ok(Value::Null)
    }

    pub(super) fn resume_process(&self) -> Answer {
        let (event, hold) = self.hold()?;
        hold.map(|hold| self.order_monitor(Order::Held(hold, Touch::Resume))).transpose()?;
        self.node.log.watches.ledger().holds.remove(&event);
        Ok(Value::Null)
    }

    /// The event that the call names, and its hold if that still lasts.
    pub(super) fn hold(&self) -> Answer<((u32, usize), Option<u32>)> {
        let (id, number) = (self.watch_id()?, self.call.param("event")?);
        let ledger = self.node.log.watches.ledger();
        let event = ledger.watches[id as usize].events.get::<usize>(number);
        match event.is_some_and(|event| event.hold.is_some()) {
            true => Ok(((id, number), ledger.holds.get(&(id, number)).copied())),
            false => {
                Err(self.cannot("that event has held no process; its watch needs suspend=True"))
            }
        }
    }

    fn watch_id(&self) -> Answer<u32> {
        let id: u32 = self.call.param("watch")?;
        let is_known = (id as usize) < self.node.log.watches.ledger().watches.len();
        if is_known { Ok(id) } else { Err(self.cannot(&format!("it has no watch {id}"))) }
    }

    /// A machine that is off has no watch left.
    fn order_monitor(&self, order: Order) -> Answer {
        self.network.check()?;
        if self.node.machine().is_some() {
            self.order(Command::Monitor(order))
        } else {
            Ok(Value::Null)
        }
    }
}
