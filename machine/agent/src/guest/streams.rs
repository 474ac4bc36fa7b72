//! Connections and terminals that the host reads and writes.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use store_agent::{CHUNK, Window};

use crate::open::Open;
use crate::{Agent, Context, Result, waits};

pub(crate) fn connect(
    agent: &Agent,
    id: u32,
    hosts: &[String],
    port: u16,
    open: &Open,
) -> Result<()> {
    let connection = hosts.iter().find_map(|host| waits::dial(host, port).ok().flatten());
    let connection = connection.ok_or(format!("nothing listens on port {port}"))?;
    let _ = connection.set_nodelay(true);
    open.set_stream(OwnedFd::from(connection.try_clone().to("copy a socket")?).into());
    agent.link.output(id, Vec::new());
    while open.pause(Duration::from_secs(3600)) {}
    // That also ends a read which waits.
    let _ = connection.shutdown(std::net::Shutdown::Both);
    Ok(())
}

pub(crate) fn read(agent: &Agent, id: u32, from: &Open) -> Result<()> {
    let mut bytes = vec![0; CHUNK];
    let length = (&*from.stream()?).read(&mut bytes).to("read")?;
    bytes.truncate(length);
    agent.link.output(id, bytes);
    Ok(())
}

/// Our end, and the program's.
pub(crate) fn terminal(window: Window) -> Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ends = pty::openpt(flags).and_then(|ours| {
        pty::unlockpt(&ours)?;
        tcsetwinsize(&ours, size(window))?;
        pty::ioctl_tiocgptpeer(&ours, flags).map(|theirs| (ours.into(), theirs))
    });
    ends.to("open a terminal")
}

pub(crate) fn resize(terminal: &Open, window: Window) -> Result<()> {
    tcsetwinsize(terminal.stream()?, size(window)).to("resize the terminal")
}

fn size(window: Window) -> Winsize {
    Winsize { ws_row: window.rows, ws_col: window.columns, ws_xpixel: 0, ws_ypixel: 0 }
}
