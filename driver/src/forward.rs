//! Leads TCP connections from the host's loopback interface into a guest.
//!
//! They go through the agent, which connects from within. So no network leads from a guest to the host.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use store_agent::{CHUNK, Command};
use store_core::{Context, Result};
use store_machine::{Call, Machine, Reply, Station};
use store_vmimage::Forward;

use crate::accept::next_connection;
use crate::held;
use crate::logs::Log;
use crate::network::TICK;
use crate::node::Node;

/// The ports that listen, until this is dropped.
#[derive(Default)]
pub(crate) struct Forwards(Mutex<Vec<(TcpListener, Station, Forward)>>);

/// One connection inside a guest, which is closed when this is dropped.
pub(crate) struct Tunnel<'a> {
    machine: &'a dyn Machine,
    connection: Call<'a>,
}

impl Forwards {
    /// Returns the port on the host. That is another than the one asked for, if that is taken.
    pub(crate) fn add(&self, node: &Arc<Node>, forward: &Forward, log: &Log) -> Result<u16> {
        let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, forward.host)) {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) =>
            {
                log.show(&format!(
                    "{}: cannot have port {} of the host: {cause}",
                    node.name(),
                    forward.host
                ));
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            }
            result => result,
        };
        let listener = listener.context("listen on loopback")?;
        let address = listener.local_addr().context("listen on loopback")?;
        log.show(&format!("{}: {address} leads to its port {}", node.name(), forward.guest));
        held(&self.0).push((
            listener.try_clone().context("copy a socket")?,
            node.station,
            forward.clone(),
        ));
        let (node, forward) = (Arc::downgrade(node), forward.clone());
        thread::spawn(move || {
            while let Ok((client, _)) = next_connection(|| listener.accept()) {
                let (node, forward) = (node.clone(), forward.clone());
                let _ = thread::Builder::new().spawn(move || serve(&client, &node, &forward));
            }
        });
        Ok(address.port())
    }

    /// What was asked for.
    pub(crate) fn list(&self) -> Vec<(Station, Forward)> {
        held(&self.0).iter().map(|(_, station, forward)| (*station, forward.clone())).collect()
    }
}

impl Drop for Forwards {
    fn drop(&mut self) {
        for (listener, ..) in held(&self.0).iter() {
            // SAFETY: the descriptor is open. This ends the `accept` that waits on it.
            unsafe { libc::shutdown(listener.as_raw_fd(), libc::SHUT_RDWR) };
        }
    }
}

fn serve(mut client: &TcpStream, node: &Weak<Node>, forward: &Forward) -> Option<()> {
    let (machine, command) =
        node.upgrade().map(|node| (node.machine(), connect(&node, forward)))?;
    let machine = machine?;
    let tunnel = &Tunnel::open(machine.as_ref(), command)?;
    let (machine, id) = (tunnel.machine, tunnel.id());
    let _ = client.set_nodelay(true);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut bytes = vec![0; CHUNK];
            loop {
                let length = client.read(&mut bytes).unwrap_or(0);
                let write =
                    machine.agent().call(Command::Write { to: id, bytes: bytes[..length].into() });
                if !matches!(next(machine, &write), Some(Reply::Done(Ok(_)))) || length == 0 {
                    return;
                }
            }
        });
        while let Some(bytes) = tunnel.read()
            && client.write_all(&bytes).is_ok()
        {}
        let _ = client.shutdown(Shutdown::Both);
    });
    Some(())
}

/// The request that opens a connection for a forwarded port.
pub(crate) fn connect(node: &Node, forward: &Forward) -> Command {
    let own = node.manifest.setup.interfaces.iter().flat_map(|interface| &interface.addresses);
    let hosts = ["localhost".to_owned()].into_iter().chain(own.map(|(address, _)| address.clone()));
    let hosts = forward.address.clone().map_or_else(|| hosts.collect(), |address| vec![address]);
    Command::Connect { hosts, port: forward.guest }
}

impl<'a> Tunnel<'a> {
    pub(crate) fn open(machine: &'a dyn Machine, connect: Command) -> Option<Self> {
        let connection = machine.agent().call(connect);
        matches!(next(machine, &connection)?, Reply::Output(..))
            .then_some(Self { machine, connection })
    }

    pub(crate) fn id(&self) -> u32 {
        self.connection.id()
    }

    /// `None` at the end. Nothing is read unasked, so a slow client holds up nobody else.
    fn read(&self) -> Option<Vec<u8>> {
        match next(self.machine, &self.machine.agent().call(Command::Read(self.id())))? {
            Reply::Output(_, bytes) if !bytes.is_empty() => Some(bytes),
            _ => None,
        }
    }
}

/// `None` once the machine is off.
fn next(machine: &dyn Machine, call: &Call<'_>) -> Option<Reply> {
    loop {
        match call.next(TICK) {
            None if machine.ended().is_none() => {}
            reply => return reply,
        }
    }
}
