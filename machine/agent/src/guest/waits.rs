//! Waits for something to hold, without starting a program to find out.

use std::net::{SocketAddr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram, UnixStream};
use std::path::Path;
use std::time::Duration;

use store_agent::Condition;

use crate::open::Open;
use crate::{Agent, Context, Result, accounts};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(15);

pub(crate) fn wait(agent: &Agent, condition: &Condition, open: &Open) -> Result<()> {
    loop {
        let holds = match condition {
            Condition::Port { host, port, open } => dial(host, *port)?.is_some() == *open,
            Condition::UnixSocket { path, datagram } => is_bound(path, *datagram)?,
            Condition::File(path) => Path::new(path).exists(),
            Condition::Job { name, may_have_ended } => agent.jobs.is_up(name, *may_have_ended)?,
            Condition::Unit { name, user, is_untouched, may_have_ended } => {
                return agent.units.wait(
                    name,
                    user.as_deref(),
                    *is_untouched,
                    *may_have_ended,
                    open,
                );
            }
        };
        if holds || !open.pause(RETRY) {
            return Ok(());
        }
    }
}

/// A connection to the first of the host's addresses that accepts one.
pub(crate) fn dial(host: &str, port: u16) -> Result<Option<TcpStream>> {
    let connect =
        |address| TcpStream::connect_timeout(&SocketAddr::new(address, port), CONNECT_TIMEOUT);
    // With nothing listening, a socket that is given this very port connects to itself.
    let is_real = |it: &TcpStream| it.local_addr().ok() != it.peer_addr().ok();
    Ok(accounts::addresses(host)?.into_iter().flat_map(connect).find(is_real))
}

/// A name that starts with `@` is an abstract one.
fn is_bound(path: &str, datagram: bool) -> Result<bool> {
    let address = match path.strip_prefix('@') {
        Some(name) => net::SocketAddr::from_abstract_name(name),
        None => net::SocketAddr::from_pathname(path),
    };
    let address = address.to(format_args!("use {path} as a socket"))?;
    Ok(match datagram {
        true => UnixDatagram::unbound().and_then(|socket| socket.connect_addr(&address)).is_ok(),
        false => UnixStream::connect_addr(&address).is_ok(),
    })
}
