//! The virtio-fs device, as a back end for the `vhost-user-backend` library: the features that it
//! offers, the processing of its virtqueues, and the saving and loading of its state in a snapshot.
//!
//! The device serves a *view*, a read-only file system that shows a chosen set of store objects.
//! "The library" below always means `vhost-user-backend`, and "the exporter" is this file server.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use store_core::{Context, Result};
use vhost::vhost_user::message::{VhostTransferStateDirection, VhostTransferStatePhase};
use vhost::vhost_user::{self, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon, VringT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;
use vm_memory::GuestAddressSpace;
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::request;
use super::ring::{GuestRam, SharedGuestRam, Virtqueue};
use super::socket::ListeningSocket;
use crate::FileSystemView;

/// The device has the high-priority queue, which carries only FORGET and INTERRUPT, and one request
/// queue.
const QUEUE_COUNT: usize = 2;
const MAX_QUEUE_SIZE: usize = 1024;

/// The epoll event that ends the library's worker thread. The library reserves the event numbers up
/// to and including `QUEUE_COUNT`.
const STOP_EVENT: u16 = QUEUE_COUNT as u16 + 1;
/// The epoll event with which the worker reminds itself that a queue may have more requests.
const CONTINUE_EVENT: u16 = STOP_EVENT + 1;

/// After this many requests from one queue, the worker handles its other events. A guest can keep a
/// queue full forever, even while it is paused, by pointing the reply buffers at the queue's
/// available ring, so that each reply announces another request.
const MAX_REQUESTS_PER_BATCH: usize = 64;

/// The limit in bytes on the device state in a snapshot, which is enough for about a million
/// objects.
const MAX_STATE_SIZE: u64 = 64 << 20;

/// The library's threads for one device. Dropping this value ends the worker thread.
pub(super) struct DeviceDaemon {
    inner: VhostUserDaemon<Arc<FsDevice>>,
    stop_event: EventFd,
}

struct FsDevice {
    view: Arc<FileSystemView>,
    memory: SharedGuestRam,
    continue_event: EventFd,
    /// The save or load that QEMU has started, and whose result it has not yet asked for.
    transfer: Mutex<Option<StateTransfer>>,
}

/// A thread that saves or loads the device's state through a pipe. A loading thread returns the
/// state.
type StateTransfer = JoinHandle<io::Result<Option<Vec<u8>>>>;

impl DeviceDaemon {
    pub(super) fn new(view: Arc<FileSystemView>) -> Result<Self> {
        let event = || EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).context("start the exporter");
        let stop_event = event()?;
        let continue_event = event()?;
        let memory = SharedGuestRam::new(GuestRam::new());
        let events =
            [(stop_event.as_raw_fd(), STOP_EVENT), (continue_event.as_raw_fd(), CONTINUE_EVENT)];
        let device =
            FsDevice { view, memory: memory.clone(), continue_event, transfer: Mutex::default() };
        let inner = VhostUserDaemon::new("virtio-fs".into(), Arc::new(device), memory)
            .map_err(|cause| cause.to_string())
            .context("start the exporter")?;
        // The library's own exit event is not used, because it leaks a descriptor for each device.
        let worker = inner.get_epoll_handlers().remove(0);
        for (event, number) in events {
            if let Err(cause) = worker.register_listener(event, EventSet::IN, number.into()) {
                // Dropping the daemon would wait forever for a worker that nothing can stop.
                std::mem::forget(inner);
                return Err(cause).context("start the exporter");
            }
        }
        Ok(Self { inner, stop_event })
    }

    /// Makes the library serve a new connection to `socket`, and returns the client's end of it.
    pub(super) fn connect(&mut self, socket: &ListeningSocket) -> Result<UnixStream> {
        let (stream, listener) = socket.connect_to_self().context("start the exporter")?;
        self.inner
            .start(&mut listener.into())
            .map_err(|cause| cause.to_string())
            .context("start the exporter")?;
        Ok(stream)
    }

    /// Waits until the connection has ended.
    pub(super) fn wait(&mut self) -> Result<()> {
        use vhost_user::Error::{Disconnected, PartialMessage};
        match self.inner.wait() {
            Err(vhost_user_backend::Error::HandleRequest(Disconnected | PartialMessage)) => Ok(()),
            result => result.map_err(|cause| cause.to_string()).context("serve virtio-fs"),
        }
    }
}

impl Drop for DeviceDaemon {
    fn drop(&mut self) {
        let _ = self.stop_event.write(1);
    }
}

impl FsDevice {
    /// Answers the requests in a queue, up to [`MAX_REQUESTS_PER_BATCH`].
    fn process_batch(&self, ring: &Virtqueue) -> io::Result<()> {
        for _ in 0..MAX_REQUESTS_PER_BATCH {
            if !self.answer_next_request(ring) {
                return Ok(());
            }
        }
        self.continue_event.write(1)
    }

    /// Answers one request. Returns false if the queue is empty, stopped or corrupt.
    ///
    /// The queue stays locked until the reply has been announced. QEMU's message to stop the queue
    /// needs the same lock, so a snapshot never contains a request that was taken but not answered.
    fn answer_next_request(&self, ring: &Virtqueue) -> bool {
        let mut ring = ring.get_mut();
        if !ring.is_enabled() || !ring.get_queue().ready() {
            return false;
        }
        // This enables notifications and then checks for requests, so no request can arrive unseen.
        let has_request = ring.enable_notification().unwrap_or(false);
        if !has_request {
            return false;
        }
        let ram = self.memory.memory();
        let Some(chain) = ring.get_queue_mut().pop_descriptor_chain(&*ram) else { return false };
        let head = chain.head_index();
        let written = request::answer(&self.view, &ram, chain);
        // `add_used` fails if the head is outside the queue, and then there is nothing to announce.
        if ring.add_used(head, written).is_ok() && ring.needs_notification().unwrap_or(true) {
            let _ = ring.signal_used_queue();
        }
        true
    }

    /// Waits for the save or load in progress, and applies a loaded state to the view.
    fn finish_transfer(&self) -> Result<()> {
        let Some(thread) = self.transfer.lock().take() else { return Ok(()) };
        let result = thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
        let loaded = result.context("transfer the exporter's state")?;
        if let Some(state) = loaded {
            self.view.restore(&state)?;
        }
        Ok(())
    }
}

impl VhostUserBackend for FsDevice {
    type Bitmap = BitmapMmapRegion;
    type Vring = Virtqueue;

    fn num_queues(&self) -> usize {
        QUEUE_COUNT
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE
    }

    /// With indirect descriptors, a read of many pages takes only one slot of the queue. Event
    /// indices reduce the number of kicks and interrupts. QEMU refuses to migrate a guest without
    /// LOG_ALL.
    fn features(&self) -> u64 {
        let vhost = VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL;
        1 << VIRTIO_F_VERSION_1
            | 1 << VIRTIO_RING_F_INDIRECT_DESC
            | 1 << VIRTIO_RING_F_EVENT_IDX
            | vhost.bits()
    }

    /// QEMU saves a guest only with both LOG_SHMFD and DEVICE_STATE.
    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::LOG_SHMFD
            | VhostUserProtocolFeatures::DEVICE_STATE
    }

    /// Nothing needs to be done, because the library also passes this setting to each queue.
    fn set_event_idx(&self, _enabled: bool) {}

    /// Nothing needs to be done, because `self.memory` shares the mapping that the library has
    /// replaced.
    fn update_memory(&self, _memory: SharedGuestRam) -> io::Result<()> {
        Ok(())
    }

    /// An error ends the worker thread, so nothing that the guest does may cause one.
    fn handle_event(
        &self,
        event: u16,
        _: EventSet,
        rings: &[Virtqueue],
        _: usize,
    ) -> io::Result<()> {
        match event {
            STOP_EVENT => Err(io::ErrorKind::Interrupted.into()),
            CONTINUE_EVENT => {
                self.continue_event.read()?;
                for ring in rings {
                    self.process_batch(ring)?;
                }
                Ok(())
            }
            queue_index => match rings.get(usize::from(queue_index)) {
                Some(ring) => self.process_batch(ring),
                None => Ok(()),
            },
        }
    }

    /// QEMU uses its end of the pipe only after this call has returned, so the transfer needs a
    /// thread.
    fn set_device_state_fd(
        &self,
        direction: VhostTransferStateDirection,
        _phase: VhostTransferStatePhase,
        mut pipe: File,
    ) -> io::Result<Option<File>> {
        let thread = thread::Builder::new().name("virtio-fs".into());
        let transfer = match direction {
            VhostTransferStateDirection::SAVE => {
                let state = self.view.save();
                thread.spawn(move || pipe.write_all(&state).map(|()| None))
            }
            VhostTransferStateDirection::LOAD => thread.spawn(move || {
                let mut state = Vec::new();
                pipe.take(MAX_STATE_SIZE).read_to_end(&mut state).map(|_| Some(state))
            }),
        };
        *self.transfer.lock() = Some(transfer?);
        Ok(None)
    }

    fn check_device_state(&self) -> io::Result<()> {
        self.finish_transfer().map_err(|error| self.view.record_error(error).into())
    }
}
