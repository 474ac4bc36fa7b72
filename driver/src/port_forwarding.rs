//! Forwards TCP connections from the host's loopback interface into a machine.
//!
//! The bytes travel over the host's connection to the *agent*, which is our program inside the
//! machine. The agent opens the TCP connection from inside. So forwarding needs no network between
//! the machine and the host.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::Mutex;
use store_agent::{AgentCommand, MAX_CHUNK_SIZE};
use store_core::{Context, Result};
use store_machine::{AgentReply, Machine, MachineId, PendingRequest};
use store_vmimage::PortForward;

use crate::accept::next_connection;
use crate::deadline::HEALTH_CHECK_INTERVAL;
use crate::logs::BranchLog;
use crate::node::NetworkNode;

/// The forwarded ports of one network. They stop listening when this is dropped.
#[derive(Default)]
pub(crate) struct PortForwards(Mutex<Vec<ForwardedPort>>);

struct ForwardedPort {
    listener: TcpListener,
    /// The index of the machine in its network.
    machine_id: MachineId,
    /// The ports as they were requested. The listener may have another port.
    requested: PortForward,
}

impl PortForwards {
    /// Starts forwarding, and returns the host's port. If the requested port is taken or is
    /// privileged, a free port is used.
    pub(crate) fn add(
        &self,
        node: &Arc<NetworkNode>,
        forward: &PortForward,
        log: &BranchLog,
    ) -> Result<u16> {
        let name = node.name();
        let mut bound = TcpListener::bind((Ipv4Addr::LOCALHOST, forward.host));
        if let Err(cause) = &bound
            && matches!(cause.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied)
        {
            log.show(&format!(
                "{name}: cannot listen on port {} of the host: {cause}",
                forward.host
            ));
            bound = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        }
        let listener = bound.context("listen on loopback")?;
        let address = listener.local_addr().context("listen on loopback")?;
        log.show(&format!("{name}: {address} leads to its port {}", forward.guest));
        self.0.lock().push(ForwardedPort {
            listener: listener.try_clone().context("copy a socket")?,
            machine_id: node.machine_id,
            requested: forward.clone(),
        });

        let node = Arc::downgrade(node);
        let forward = forward.clone();
        thread::spawn(move || {
            while let Ok((client, _)) = next_connection(|| listener.accept()) {
                let node = node.clone();
                let forward = forward.clone();
                // If no thread can be started, this one connection is closed.
                let _ = thread::Builder::new().spawn(move || relay(&client, &node, &forward));
            }
        });
        Ok(address.port())
    }

    /// Returns the host's port that leads to a port of a machine, if that is forwarded.
    pub(crate) fn find(&self, machine_id: MachineId, guest_port: u16) -> Option<u16> {
        let ports = self.0.lock();
        let port = ports
            .iter()
            .find(|port| port.machine_id == machine_id && port.requested.guest == guest_port)?;
        Some(port.listener.local_addr().ok()?.port())
    }

    /// Returns each forwarding as it was requested, with the index of its machine.
    pub(crate) fn list(&self) -> Vec<(MachineId, PortForward)> {
        self.0.lock().iter().map(|port| (port.machine_id, port.requested.clone())).collect()
    }
}

impl Drop for PortForwards {
    fn drop(&mut self) {
        for port in self.0.get_mut() {
            // Shutting a listener down ends the accept(2) that another thread is blocked in.
            // SAFETY: the listener owns the descriptor, so it is open.
            unsafe { libc::shutdown(port.listener.as_raw_fd(), libc::SHUT_RDWR) };
        }
    }
}

/// Copies bytes in both directions between a client on the host and a new connection in the
/// machine.
fn relay(mut client: &TcpStream, node: &Weak<NetworkNode>, forward: &PortForward) {
    let Some(node) = node.upgrade() else { return };
    let Some(machine) = node.machine() else { return };
    let connect = connect_command(&node, forward.address.as_deref(), forward.guest);
    // An open connection must not keep the machine's disks alive after its network has ended.
    drop(node);
    let machine = machine.as_ref();
    let Some(tunnel) = Tunnel::open(machine, connect) else { return };
    let tunnel_id = tunnel.id();
    let _ = client.set_nodelay(true);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![0; MAX_CHUNK_SIZE];
            loop {
                // Writing no bytes tells the agent that the client has closed its side.
                let length = client.read(&mut buffer).unwrap_or(0);
                let bytes = buffer[..length].into();
                let write = machine.agent().call(AgentCommand::Write { to: tunnel_id, bytes });
                if !matches!(next_reply(machine, &write), Some(AgentReply::Done(Ok(_))))
                    || length == 0
                {
                    return;
                }
            }
        });
        while let Some(bytes) = tunnel.read() {
            if client.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = client.shutdown(Shutdown::Both);
    });
}

/// Returns the request that makes the agent connect to `port`. Without an `address`, the agent
/// tries `localhost`, and then the machine's own addresses.
pub(crate) fn connect_command(
    node: &NetworkNode,
    address: Option<&str>,
    port: u16,
) -> AgentCommand {
    let mut hosts = vec![address.unwrap_or("localhost").to_owned()];
    if address.is_none() {
        for interface in &node.manifest.setup.interfaces {
            hosts.extend(interface.addresses.iter().map(|(address, _)| address.clone()));
        }
    }
    AgentCommand::Connect { hosts, port }
}

/// A TCP connection that the agent has opened inside a machine. It is closed when this is dropped.
pub(crate) struct Tunnel<'a> {
    machine: &'a dyn Machine,
    /// The request [`AgentCommand::Connect`], which lasts as long as the connection.
    connection: PendingRequest<'a>,
}

impl<'a> Tunnel<'a> {
    /// Sends a [`connect_command`]. Returns `None` if nothing listens, or if the machine goes off.
    pub(crate) fn open(machine: &'a dyn Machine, connect: AgentCommand) -> Option<Self> {
        let connection = machine.agent().call(connect);
        match next_reply(machine, &connection)? {
            AgentReply::Output(..) => Some(Self { machine, connection }),
            AgentReply::Done(_) => None,
        }
    }

    /// Returns the ID by which requests to read and write name the connection.
    pub(crate) fn id(&self) -> u32 {
        self.connection.id()
    }

    /// Returns the next bytes, or `None` at the end. The agent sends bytes only when it is asked
    /// to, so a slow client cannot hold up the agent's other replies.
    fn read(&self) -> Option<Vec<u8>> {
        let read = self.machine.agent().call(AgentCommand::Read(self.id()));
        match next_reply(self.machine, &read)? {
            AgentReply::Output(_, bytes) if !bytes.is_empty() => Some(bytes),
            _ => None,
        }
    }
}

/// Waits for the next reply to a request. Returns `None` once the machine is off. A reply ends the
/// wait at once, but nothing announces that a machine has stopped, so that state is polled.
fn next_reply(machine: &dyn Machine, request: &PendingRequest<'_>) -> Option<AgentReply> {
    loop {
        let reply = request.next(HEALTH_CHECK_INTERVAL);
        if reply.is_some() || machine.ended().is_some() {
            return reply;
        }
    }
}
