//! Waits for the conditions that test scripts ask for: a port, a socket, a file, a job (a declared
//! background program) or a systemd unit. The agent, which is our program inside the machine,
//! checks the conditions itself, because starting a program for each check would be slow under
//! emulation.

use std::net::{SocketAddr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram, UnixStream};
use std::path::Path;
use std::time::Duration;

use store_agent::Condition;

use crate::request::ActiveRequest;
use crate::{Agent, OperationContext, Result, accounts, system};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The conditions are polled, because the kernel has no event for a port or a socket that starts to
/// listen.
const POLL_INTERVAL: Duration = Duration::from_millis(15);

/// Waits until the condition holds, or until the request is cancelled.
/// While a job's ready check fails, the reason is sent as the output of the request `id`.
pub(crate) fn wait(
    agent: &Agent,
    id: u32,
    condition: &Condition,
    request: &ActiveRequest,
) -> Result<()> {
    system::set_urgent(true);
    loop {
        let holds = match condition {
            Condition::Port { host, port, open: should_be_open } => {
                try_connect(host, *port)?.is_some() == *should_be_open
            }
            Condition::UnixSocket { path, datagram } => is_bound(path, *datagram)?,
            Condition::File(path) => Path::new(path).exists(),
            Condition::Job { name, may_have_ended } => {
                system::set_urgent(false);
                let on_problem = |problem: String| agent.host.output(id, problem.into_bytes());
                return agent.job_starts.wait_until_ready(
                    agent,
                    name,
                    *may_have_ended,
                    request,
                    on_problem,
                );
            }
            Condition::Unit { name, user, is_untouched, may_have_ended } => {
                return agent.units.wait(
                    name,
                    user.as_deref(),
                    *is_untouched,
                    *may_have_ended,
                    request,
                );
            }
        };
        if holds {
            return Ok(());
        }
        // Polling must not slow down the program that the script is waiting for.
        system::set_urgent(false);
        if !request.sleep(POLL_INTERVAL) {
            return Ok(());
        }
    }
}

/// Connects to the first address of the name `host` that accepts a connection. Returns `None` if
/// none does.
pub(crate) fn try_connect(host: &str, port: u16) -> Result<Option<TcpStream>> {
    let connect =
        |address| TcpStream::connect_timeout(&SocketAddr::new(address, port), CONNECT_TIMEOUT);
    // If nothing listens and the kernel picks the same port for the local end, a TCP socket
    // connects to itself.
    let is_not_self = |stream: &TcpStream| stream.local_addr().ok() != stream.peer_addr().ok();
    Ok(accounts::addresses(host)?.into_iter().flat_map(connect).find(is_not_self))
}

/// Returns whether a Unix socket accepts connections. A path that starts with `@` is an abstract
/// address.
fn is_bound(path: &str, datagram: bool) -> Result<bool> {
    let address = match path.strip_prefix('@') {
        Some(name) => net::SocketAddr::from_abstract_name(name),
        None => net::SocketAddr::from_pathname(path),
    };
    let address = address.context(format_args!("use {path} as a socket"))?;
    if datagram {
        Ok(UnixDatagram::unbound().and_then(|socket| socket.connect_addr(&address)).is_ok())
    } else {
        Ok(UnixStream::connect_addr(&address).is_ok())
    }
}
