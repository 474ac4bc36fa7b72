//! The virtio-fs transport: a vhost-user back end on threads of this process.
//!
//! This file runs the threads. `socket` and `relay` carry QEMU's control messages, `device` and
//! `ring` work the virtqueues, and `request` and `listing` answer the FUSE requests in them.

mod device;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod listing;
mod relay;
mod request;
mod ring;
mod socket;

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use store_core::{Context, Error, Result};

use self::device::Daemon;
use self::socket::Socket;
use crate::{View, lock};

/// Serves one vhost-user connection on a Unix socket.
///
/// Dropping it stops its threads, unmaps the guest's memory and removes the socket, whether or not
/// QEMU has connected or is still running.
pub struct VirtioFs {
    session: Arc<Session>,
    thread: Option<JoinHandle<()>>,
}

struct Session {
    view: Arc<View>,
    socket: Socket,
    state: Mutex<State>,
}

enum State {
    Listening,
    Connected(Arc<UnixStream>),
    Dropped,
}

impl VirtioFs {
    /// The socket is listening when this returns.
    pub fn serve(view: View, socket: &Path) -> Result<Self> {
        let (view, socket) = (Arc::new(view), Socket::listen(socket)?);
        let daemon = Daemon::new(view.clone())?;
        let session = Arc::new(Session { view, socket, state: Mutex::new(State::Listening) });
        let thread = thread::Builder::new().name("virtio-fs".into()).spawn({
            let session = session.clone();
            move || session.run(daemon)
        });
        Ok(Self { session, thread: Some(thread.context("start the exporter")?) })
    }

    /// The first thing that went wrong on this side, such as a missing blob or a snapshot that does
    /// not fit. The guest and QEMU learn only that something failed.
    pub fn fault(&self) -> Option<Error> {
        self.session.view.fault()
    }
}

impl Drop for VirtioFs {
    fn drop(&mut self) {
        let state = std::mem::replace(&mut *lock(&self.session.state), State::Dropped);
        self.session.socket.close();
        if let State::Connected(front) = state {
            _ = front.shutdown(Shutdown::Both);
        }
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

impl Session {
    fn run(&self, daemon: Daemon) {
        if let Err(error) = self.converse(daemon) {
            self.view.fail(error);
        }
        self.socket.close();
        if let State::Connected(front) = &*lock(&self.state) {
            _ = front.shutdown(Shutdown::Both);
        }
    }

    fn converse(&self, mut daemon: Daemon) -> Result<()> {
        let front = Arc::new(self.socket.accept().context("accept QEMU's connection")?);
        match &mut *lock(&self.state) {
            State::Dropped => return Ok(()),
            state => *state = State::Connected(front.clone()),
        }
        let back = daemon.connect(&self.socket)?;
        self.socket.close();
        let relayed = relay::run(&front, &back).context("start the exporter");
        drop(back);
        daemon.wait().and(relayed)
    }
}
