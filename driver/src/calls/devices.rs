//! The calls that use a machine's keyboard, screen, console and monitor.

use std::time::Duration;

use serde_json::Value;
use store_agent::Command;
use store_core::Result;
use store_machine::Machine;

use super::{Answer, MachineCall};
use crate::network::Patience;

/// How long a key waits for the guest to have taken the one before.
const KEY_LIMIT: Duration = Duration::from_secs(2);

impl MachineCall<'_> {
    pub(super) fn device<T: Into<Value>>(
        &self,
        work: impl FnOnce(&dyn Machine) -> Result<T>,
    ) -> Answer {
        self.on_machine(work).map(Into::into)
    }

    pub(super) fn type_keys(&self) -> Answer {
        self.check_screen()?;
        let keys = match self.call.method {
            "send_key" => vec![self.call.param("key")?],
            _ => self.call.param::<String>("text")?.chars().map(String::from).collect(),
        };
        let delay =
            Duration::try_from_secs_f64(self.call.param::<Option<f64>>("delay")?.unwrap_or(0.0));
        let has_agent = self.node.state().disk.is_none();
        for key in keys {
            self.on_machine(|machine| machine.press(&key))?;
            // The keyboard drops what a guest is too slow for. An answer shows that it has caught up.
            if has_agent {
                self.network
                    .request(self.node, Command::Ping, Patience::of(KEY_LIMIT), |_| Ok(()))?;
            }
            self.network
                .poll(Patience::of(delay.clone().unwrap_or_default()), || Ok(None::<()>))?;
        }
        Ok(Value::Null)
    }

    pub(super) fn screenshot(&self) -> Answer {
        self.check_screen()?;
        (self.call.emit)(&self.on_machine(|machine| machine.screenshot())?);
        Ok(Value::Null)
    }

    pub(super) fn send_console(&self) -> Answer {
        let text: String = self.call.param("text")?;
        self.device(|machine| machine.type_on_console(text.as_bytes()))
    }

    /// Sends what has come since a position, once there is any, and gives the position after it.
    pub(super) fn read_console(&self) -> Answer {
        let from = self.call.param("from")?;
        let look = || Ok(Some(self.node.log.transcript(from)).filter(|(text, _)| !text.is_empty()));
        let (text, end) = self.network.poll(self.patience, look)?.unwrap_or((Vec::new(), from));
        (self.call.emit)(&text);
        Ok(end.into())
    }

    pub(super) fn monitor(&self) -> Answer {
        let command: String = self.call.param("command")?;
        self.device(|machine| machine.monitor(&command))
    }

    pub(super) fn next_event(&self) -> Answer {
        let machine = self.node.machine().ok_or_else(|| self.cannot("it is off"))?;
        Ok(self.network.poll(self.patience, || Ok(machine.next_event()))?.into())
    }

    fn on_machine<T>(&self, work: impl FnOnce(&dyn Machine) -> Result<T>) -> Answer<T> {
        let machine = self.node.machine().ok_or_else(|| self.went_off())?;
        work(machine.as_ref()).map_err(|error| self.refusal(error))
    }

    fn check_screen(&self) -> Answer<()> {
        let why = match self.node.manifest.is_container() {
            true => {
                "a container has no screen and no keyboard; set `virtualisation.backend = \"qemu\"`"
            }
            false => "it has no screen and no keyboard; set `virtualisation.graphics = true`",
        };
        if self.node.has_screen() { Ok(()) } else { Err(self.cannot(why)) }
    }
}
