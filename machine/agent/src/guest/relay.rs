//! The agent's end of the line to the [monitor](crate::monitor), which it starts with the first watch.

use std::collections::HashMap;
use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, mpsc};
use std::thread;

use store_agent::monitoring::Order;
use store_agent::{Command, Event, Request};

use crate::{Agent, Context, Result, children, monitor};

const GONE: &str = "its monitor has been killed, and all watches with it";

#[derive(Default)]
pub(crate) struct Relay {
    socket: Mutex<Option<UnixStream>>,
    waiting: Mutex<HashMap<u32, mpsc::Sender<Result<i32>>>>,
}

impl Relay {
    pub(crate) fn ask(&self, agent: &'static Agent, id: u32, order: Order) -> Result<i32> {
        let (sender, answer) = mpsc::channel();
        let mut socket = self.socket.lock().unwrap();
        let line = match (&mut *socket, &order) {
            (Some(line), _) => line,
            (None, Order::Add(_)) => socket.insert(start(agent)?),
            (None, _) => return Ok(0),
        };
        self.waiting.lock().unwrap().insert(id, sender);
        store_agent::send(line, &Request { id, command: Command::Monitor(order) })
            .map_err(|_| GONE)?;
        drop(socket);
        answer.recv().map_err(|_| GONE)?
    }

    fn listen(&self, agent: &Agent, socket: UnixStream) {
        let mut events = BufReader::new(socket);
        while let Ok(event) = store_agent::receive(&mut events) {
            match event {
                Event::Done { id, result } => {
                    self.waiting.lock().unwrap().remove(&id).map(|it| it.send(result));
                }
                event => agent.link.send(&event),
            }
        }
        self.waiting.lock().unwrap().clear();
    }
}

fn start(agent: &'static Agent) -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair().to("create a socket")?;
    let mut command = children::own_program(monitor::WORD);
    command.stdin(OwnedFd::from(theirs));
    agent.children.spawn(command).to("start the monitor")?;
    let events = ours.try_clone().to("copy a socket")?;
    thread::spawn(move || agent.relay.listen(agent, events));
    Ok(ours)
}
