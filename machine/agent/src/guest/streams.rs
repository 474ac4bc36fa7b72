//! The TCP connections and pseudo-terminals inside the machine that the host reads and writes
//! through the agent, which is our program inside the machine.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use store_agent::{MAX_CHUNK_SIZE, TerminalSize};

use crate::request::ActiveRequest;
use crate::{Agent, OperationContext, Result, waits};

/// Serves [`store_agent::AgentCommand::Connect`]. Opens the connection, and keeps it open until the
/// request is cancelled.
pub(crate) fn connect(
    agent: &Agent,
    id: u32,
    hosts: &[String],
    port: u16,
    request: &ActiveRequest,
) -> Result<()> {
    let connection = hosts.iter().find_map(|host| waits::try_connect(host, port).ok().flatten());
    let connection = connection.ok_or(format!("nothing listens on port {port}"))?;
    let _ = connection.set_nodelay(true);
    request.set_stream(OwnedFd::from(connection.try_clone().context("copy a socket")?).into());
    // An empty output tells the host that the connection is open.
    agent.host.output(id, Vec::new());
    while request.sleep(Duration::from_secs(3600)) {}
    // `shutdown`, unlike `close`, also wakes another thread that is blocked in a read.
    let _ = connection.shutdown(std::net::Shutdown::Both);
    Ok(())
}

/// Sends the next bytes from the connection of the request `from` as the output of the request
/// `id`.
pub(crate) fn read(agent: &Agent, id: u32, from: &ActiveRequest) -> Result<()> {
    let mut bytes = vec![0; MAX_CHUNK_SIZE];
    let length = (&*from.stream()?).read(&mut bytes).context("read")?;
    bytes.truncate(length);
    agent.host.output(id, bytes);
    Ok(())
}

/// Creates a pseudo-terminal. Returns the agent's end and the program's end.
pub(crate) fn terminal(window: TerminalSize) -> Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ends = pty::openpt(flags).and_then(|ours| {
        pty::unlockpt(&ours)?;
        tcsetwinsize(&ours, to_winsize(window))?;
        pty::ioctl_tiocgptpeer(&ours, flags).map(|theirs| (ours.into(), theirs))
    });
    ends.context("open a terminal")
}

pub(crate) fn resize(terminal: &ActiveRequest, window: TerminalSize) -> Result<()> {
    tcsetwinsize(terminal.stream()?, to_winsize(window)).context("resize the terminal")
}

fn to_winsize(window: TerminalSize) -> Winsize {
    Winsize { ws_row: window.rows, ws_col: window.columns, ws_xpixel: 0, ws_ypixel: 0 }
}
