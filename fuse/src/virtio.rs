//! Serves a view to a guest over virtio-fs, as a vhost-user back end on a thread of this process. A
//! *view* is a read-only file system that shows a chosen set of store objects, which are
//! packages and build results as in Nix.
//!
//! This file runs that thread. `device` handles QEMU's control messages, `memory` reaches the
//! guest's RAM, `queue` takes requests from a virtqueue in that RAM, and `request` and `reply`
//! handle the FUSE protocol.

mod device;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod memory;
mod queue;
mod reply;
mod request;

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use store_core::{Context, Error, Result};
use vhost::vhost_user::{self, BackendReqHandler};

use self::device::FsDevice;
use crate::FileSystemView;

/// A virtio-fs server for one guest. Dropping the server stops its thread, whether or not QEMU is
/// still running.
pub struct VirtioFs {
    view: Arc<FileSystemView>,
    socket: Arc<UnixStream>,
    thread: Option<JoinHandle<()>>,
}

impl VirtioFs {
    /// Starts serving `view` to the QEMU at the other end of the vhost-user connection `socket`.
    ///
    /// `qemu_memory` is that process's `/proc/PID/mem`, open for reading and writing. QEMU's device
    /// must have the option `packed=on`.
    pub fn serve(view: FileSystemView, socket: UnixStream, qemu_memory: File) -> Result<Self> {
        let view = Arc::new(view);
        let socket = Arc::new(socket);
        let device = FsDevice::new(view.clone(), qemu_memory);
        let thread = thread::Builder::new().name("virtio-fs".into()).spawn({
            let view = view.clone();
            let socket = socket.clone();
            move || {
                if let Err(error) = serve_connection(device, &socket) {
                    view.record_error(error);
                }
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        Ok(Self { view, socket, thread: Some(thread.context("start the exporter")?) })
    }

    /// Returns the first error on the host's side, such as a file that is missing from the store or
    /// a VM snapshot that does not match the view. The guest and QEMU learn only that something
    /// failed.
    pub fn first_error(&self) -> Option<Error> {
        self.view.first_error()
    }
}

impl Drop for VirtioFs {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Handles QEMU's messages and the guest's requests until the connection ends.
///
/// One thread does both. So when QEMU stops a queue for a snapshot, no request has been taken from
/// that queue without being answered.
fn serve_connection(device: FsDevice, socket: &UnixStream) -> Result<()> {
    use vhost_user::Error::{Disconnected, PartialMessage, SocketBroken};

    // The `vhost` library asks for a mutex, although no other thread uses the device.
    let device = Arc::new(Mutex::new(device));
    let lock_device = || device.lock().expect("only this thread locks the device");
    let connection = socket.try_clone().context("copy a socket")?;
    let mut messages = BackendReqHandler::from_stream(connection, device.clone());
    loop {
        if wait_for_work(&mut lock_device(), socket)? {
            match messages.handle_request() {
                Ok(()) => {}
                Err(Disconnected | PartialMessage | SocketBroken(_)) => return Ok(()),
                Err(cause) => return Err(cause.to_string()).context("serve virtio-fs"),
            }
        }
        lock_device().answer_requests();
    }
}

/// Waits until a queue may have requests or QEMU has sent a message. Returns whether QEMU has sent
/// a message.
fn wait_for_work(device: &mut FsDevice, socket: &UnixStream) -> Result<bool> {
    let timeout = device.may_have_requests().then_some(Timespec::default());
    let mut watched = vec![PollFd::new(socket, PollFlags::IN)];
    watched.extend(device.kick_events().map(|kick| PollFd::new(kick, PollFlags::IN)));
    retry_on_intr(|| poll(&mut watched, timeout.as_ref())).context("serve virtio-fs")?;
    let is_ready: Vec<_> = watched.iter().map(|file| !file.revents().is_empty()).collect();
    device.receive_kicks(&is_ready[1..]);
    Ok(is_ready[0])
}
