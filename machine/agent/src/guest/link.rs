//! The line to the host: a guest's virtio-serial port, or a container's socket.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::Duration;
use std::{io, thread};

use store_agent::{Event, Stream};

use crate::{Context, Result};

pub(crate) struct Link(pub Mutex<File>);

impl Link {
    pub(crate) fn new(port: &File) -> Result<Self> {
        Ok(Self(Mutex::new(port.try_clone().to("open the port")?)))
    }

    pub(crate) fn send(&self, event: &Event) {
        // If the host has gone, the reading end finds out.
        let _ = store_agent::send(&mut *self.0.lock().unwrap(), event);
    }

    /// A piece of what the request `id` gives.
    pub(crate) fn output(&self, id: u32, bytes: Vec<u8>) {
        self.send(&Event::Output { id, stream: Stream::Stdout, bytes });
    }
}

/// The driver creates the device once QEMU has told it of the port.
pub(crate) fn find_port() -> Result<File> {
    loop {
        let mut devices = fs::read_dir("/dev").to("read /dev")?.flatten();
        let port = devices.find(|d| d.file_name().as_encoded_bytes().starts_with(b"vport"));
        match port.map(|port| File::options().read(true).write(true).open(port.path())) {
            Some(Ok(port)) => return Ok(port),
            _ => thread::sleep(Duration::from_millis(2)),
        }
    }
}

/// The line that came as standard input. A socket has no name, and a port cannot be opened twice.
pub(crate) fn inherited_port() -> Result<File> {
    let port = io::stdin().as_fd().try_clone_to_owned().to("take over the port")?;
    // No program that is started from here gets it.
    io::pipe()
        .and_then(|(empty, _)| Ok(rustix::stdio::dup2_stdin(empty)?))
        .to("close the input")?;
    Ok(port.into())
}
