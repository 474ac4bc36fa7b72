//! The calls that stay open while bytes go both ways.

use serde_json::Value;
use store_agent::{Command, Input, Window};
use store_vmimage::Forward;

use super::{Answer, Call, MachineCall, Open, Raised};
use crate::forward::{self, Tunnel};
use crate::network::{Outcome, Progress};

/// Gives input, or a new size, to the call `open`. Says whether that still takes any.
pub(crate) fn feed(call: &Call<'_>, open: &Open, bytes: Vec<u8>) -> Answer {
    let (_, patience) = call.patience()?;
    let Some(Some((node, to))) = call.network.poll(patience, || Ok(open.channel.get()))? else {
        return Ok(false.into());
    };
    let command = match call.method {
        "resize" => Command::Resize(*to, window(call)?),
        _ => Command::Write { to: *to, bytes },
    };
    Ok(matches!(call.network.request(node, command, patience, |_| Ok(()))?, Outcome::Done(_))
        .into())
}

fn window(call: &Call<'_>) -> Result<Window, Raised> {
    Ok(Window { rows: call.param("rows")?, columns: call.param("columns")? })
}

impl MachineCall<'_> {
    /// Has this call's input go to the request that was just made.
    pub(super) fn take_input(&self, progress: &Progress<'_>) {
        if let Progress::Made(id) = progress {
            let _ = self.call.open.channel.set(Some((self.node.clone(), *id)));
        }
    }

    pub(super) fn terminal(&self) -> Answer {
        let (line, input) = (self.call.param("command")?, Input::Terminal(window(self.call)?));
        let status = self.request(Command::Execute { line, input }, |progress| {
            self.take_input(&progress);
            if let Progress::Output(_, bytes) = progress {
                (self.call.emit)(bytes);
            }
            Ok(())
        });
        Ok(status?.into())
    }

    pub(super) fn forward_port(&self) -> Answer {
        let forward = self.forward(self.call.param("host_port")?)?;
        Ok(self.network.forwards.add(self.node, &forward, self.network.log)?.into())
    }

    /// Lasts until the guest closes the connection, or the call is cancelled.
    pub(super) fn connect(&self) -> Answer {
        let machine = self.node.machine().ok_or_else(|| self.cannot("it is off"))?;
        let tunnel = Tunnel::open(machine.as_ref(), forward::connect(self.node, &self.forward(0)?));
        let tunnel = tunnel.ok_or_else(|| self.cannot("nothing listens on that port"))?;
        self.take_input(&Progress::Made(tunnel.id()));
        loop {
            let mut length = 0;
            self.attempt(Command::Read(tunnel.id()), |progress| {
                if let Progress::Output(_, bytes @ [_, ..]) = progress {
                    length += bytes.len();
                    (self.call.emit)(bytes);
                }
                Ok(())
            })?;
            if length == 0 {
                return Ok(Value::Null);
            }
        }
    }

    fn forward(&self, host: u16) -> Answer<Forward> {
        Ok(Forward { host, guest: self.call.param("port")?, address: self.call.param("address")? })
    }
}
