//! Serves a view to a guest over virtio-fs, as a vhost-user back end on threads of this process. A
//! *view* is a read-only file system that shows a chosen set of store objects.
//!
//! This file manages the connection to QEMU. `socket` and `relay` carry QEMU's control messages,
//! `device` and `ring` process the virtqueues, and `request` and `reply` handle the FUSE requests
//! in them.

mod device;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod relay;
mod reply;
mod request;
mod ring;
mod socket;

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use store_core::{Context, Error, Result};

use self::device::DeviceDaemon;
use self::socket::ListeningSocket;
use crate::FileSystemView;

/// A virtio-fs server for one guest. It accepts one vhost-user connection from QEMU on a Unix
/// socket.
///
/// Dropping the server stops its threads, unmaps the guest's memory and removes the socket, whether
/// or not QEMU has connected or is still running.
pub struct VirtioFs {
    shared: Arc<VirtioFsState>,
    thread: Option<JoinHandle<()>>,
}

/// The state that a [`VirtioFs`] shares with its thread.
struct VirtioFsState {
    view: Arc<FileSystemView>,
    socket: ListeningSocket,
    connection: Mutex<ConnectionState>,
}

enum ConnectionState {
    Listening,
    Connected(Arc<UnixStream>),
    /// The [`VirtioFs`] has been dropped.
    Dropped,
}

impl VirtioFs {
    /// Starts serving `view` at the path `socket`. QEMU can connect as soon as this returns.
    pub fn serve(view: FileSystemView, socket: &Path) -> Result<Self> {
        let view = Arc::new(view);
        let socket = ListeningSocket::listen(socket)?;
        let daemon = DeviceDaemon::new(view.clone())?;
        let shared = Arc::new(VirtioFsState {
            view,
            socket,
            connection: Mutex::new(ConnectionState::Listening),
        });
        let thread = thread::Builder::new().name("virtio-fs".into()).spawn({
            let shared = shared.clone();
            move || shared.run(daemon)
        });
        Ok(Self { shared, thread: Some(thread.context("start the exporter")?) })
    }

    /// Returns the first error on the host's side, such as a file that is missing from the store or
    /// a VM snapshot that does not match the view. The guest and QEMU learn only that something
    /// failed.
    pub fn first_error(&self) -> Option<Error> {
        self.shared.view.first_error()
    }
}

impl Drop for VirtioFs {
    fn drop(&mut self) {
        let connection =
            std::mem::replace(&mut *self.shared.connection.lock(), ConnectionState::Dropped);
        self.shared.socket.shut_down();
        if let ConnectionState::Connected(qemu) = connection {
            let _ = qemu.shutdown(Shutdown::Both);
        }
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl VirtioFsState {
    fn run(&self, daemon: DeviceDaemon) {
        if let Err(error) = self.serve_connection(daemon) {
            self.view.record_error(error);
        }
        self.socket.shut_down();
        if let ConnectionState::Connected(qemu) = &*self.connection.lock() {
            let _ = qemu.shutdown(Shutdown::Both);
        }
    }

    /// Accepts QEMU's connection, and relays it to `daemon` until either side disconnects.
    fn serve_connection(&self, mut daemon: DeviceDaemon) -> Result<()> {
        let qemu = Arc::new(self.socket.accept().context("accept QEMU's connection")?);
        match &mut *self.connection.lock() {
            ConnectionState::Dropped => return Ok(()),
            connection => *connection = ConnectionState::Connected(qemu.clone()),
        }
        let backend = daemon.connect(&self.socket)?;
        self.socket.shut_down();
        let relay_result = relay::run(&qemu, &backend).context("start the exporter");
        drop(backend);
        daemon.wait().and(relay_result)
    }
}
