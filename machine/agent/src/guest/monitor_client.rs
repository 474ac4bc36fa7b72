//! The agent's connection to the [monitor](crate::monitor), the process that implements watches. A
//! *watch* is a breakpoint that a test script sets in a machine's program. The *agent* is our
//! program inside each machine, which carries out the host's requests.
//!
//! The agent starts the monitor for the first watch, forwards the host's requests to it, and
//! forwards its events to the host.

use std::collections::HashMap;
use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, mpsc};
use std::thread;

use store_agent::monitoring::MonitorRequest;
use store_agent::{AgentCommand, AgentRequest, Event};

use crate::{Agent, OperationContext, Result, children, monitor};

const MONITOR_KILLED: &str =
    "the process that monitors its watches was killed, which ended all of them";

#[derive(Default)]
pub(crate) struct MonitorClient {
    /// The socket to the monitor, or `None` if the monitor has not been started.
    socket: Mutex<Option<UnixStream>>,
    /// For each request that the monitor is serving, the channel that takes its result.
    waiting: Mutex<HashMap<u32, mpsc::Sender<Result<i32>>>>,
}

impl MonitorClient {
    /// Sends a request to the monitor, and waits for its result.
    pub(crate) fn forward(
        &self,
        agent: &'static Agent,
        id: u32,
        request: MonitorRequest,
    ) -> Result<i32> {
        let (sender, receiver) = mpsc::channel();
        let mut socket = self.socket.lock().unwrap();
        let connection = match (&mut *socket, &request) {
            (Some(connection), _) => connection,
            (None, MonitorRequest::Add(_)) => socket.insert(start(agent)?),
            // Without a monitor there are no watches, so there is nothing to do.
            (None, _) => return Ok(0),
        };
        self.waiting.lock().unwrap().insert(id, sender);
        store_agent::send(
            connection,
            &AgentRequest { id, command: AgentCommand::Monitor(request) },
        )
        .map_err(|_| MONITOR_KILLED)?;
        drop(socket);
        receiver.recv().map_err(|_| MONITOR_KILLED)?
    }

    /// Reads the monitor's events until it exits, and then fails all pending requests.
    fn listen(&self, agent: &Agent, socket: UnixStream) {
        let mut events = BufReader::new(socket);
        while let Ok(event) = store_agent::receive(&mut events) {
            match event {
                Event::Done { id, result } => {
                    if let Some(sender) = self.waiting.lock().unwrap().remove(&id) {
                        let _ = sender.send(result);
                    }
                }
                event => agent.host.send(&event),
            }
        }
        self.waiting.lock().unwrap().clear();
    }
}

/// Starts the monitor and the thread that reads its events.
fn start(agent: &'static Agent) -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair().context("create a socket")?;
    let mut command = children::agent_command(monitor::MONITOR_MODE);
    command.stdin(OwnedFd::from(theirs));
    agent.children.spawn(command).context("start the monitor")?;
    let events = ours.try_clone().context("copy a socket")?;
    thread::spawn(move || agent.monitor.listen(agent, events));
    Ok(ours)
}
