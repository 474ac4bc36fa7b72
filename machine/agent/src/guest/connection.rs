//! The connection between the host and the agent, which is our program inside each machine. It is a
//! virtio-serial port in a virtual machine (a *guest*), and a Unix socket in a container.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::Duration;
use std::{io, thread};

use store_agent::{Event, Stream};

use crate::{OperationContext, Result};

/// The sending side of the connection. The mutex keeps the messages of different threads from
/// interleaving.
pub(crate) struct HostConnection(pub Mutex<File>);

impl HostConnection {
    pub(crate) fn new(port: &File) -> Result<Self> {
        Ok(Self(Mutex::new(port.try_clone().context("open the port")?)))
    }

    pub(crate) fn send(&self, event: &Event) {
        // An error means that the host has gone, which the thread that reads requests notices too.
        let _ = store_agent::send(&mut *self.0.lock().unwrap(), event);
    }

    /// Sends bytes as the standard output of the request `id`.
    pub(crate) fn output(&self, id: u32, bytes: Vec<u8>) {
        self.send(&Event::Output { id, stream: Stream::Stdout, bytes });
    }
}

/// Opens the guest's virtio-serial port. The kernel creates the device only after QEMU has
/// announced the port, and there is no udev to report that, so this polls.
pub(crate) fn find_port() -> Result<File> {
    loop {
        let mut devices = fs::read_dir("/dev").context("read /dev")?.flatten();
        let port =
            devices.find(|device| device.file_name().as_encoded_bytes().starts_with(b"vport"));
        match port.map(|port| File::options().read(true).write(true).open(port.path())) {
            Some(Ok(port)) => return Ok(port),
            _ => thread::sleep(Duration::from_millis(2)),
        }
    }
}

/// Takes over the connection that the parent process passed as standard input. The connection has
/// to be inherited, because a socket pair has no path, and the kernel lets a virtio-serial port be
/// opened only once.
pub(crate) fn inherited_connection() -> Result<File> {
    let port = io::stdin().as_fd().try_clone_to_owned().context("take over the port")?;
    // Standard input becomes an empty pipe, so that no child process inherits the connection.
    io::pipe()
        .and_then(|(empty, _)| Ok(rustix::stdio::dup2_stdin(empty)?))
        .context("close the input")?;
    Ok(port.into())
}
