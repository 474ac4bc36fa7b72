//! The vhost-user device: its features, the work on its queues, and its state in a snapshot.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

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
use super::ring::{Memory, Ram, Ring};
use super::socket::Socket;
use crate::{View, lock};

/// The high-priority queue, which carries only FORGET and INTERRUPT, and one request queue.
const QUEUES: usize = 2;
const MAX_QUEUE_SIZE: usize = 1024;

/// Our events for the worker. The library takes the numbers up to and including `QUEUES`.
const STOP: u16 = QUEUES as u16 + 1;
const GO_ON: u16 = STOP + 1;

/// Requests that one queue may have answered before the worker looks at its other events. A guest
/// can keep a queue full for ever, even when paused: it can aim our replies at the ring itself.
const TURN: usize = 64;

/// Room for the numbers of about a million objects.
const MAX_STATE: u64 = 64 << 20;

/// The library's threads for one device. Dropping it ends the worker.
pub(super) struct Daemon {
    inner: VhostUserDaemon<Arc<Device>>,
    stop: EventFd,
}

struct Device {
    view: Arc<View>,
    memory: Memory,
    go_on: EventFd,
    transfer: Mutex<Option<Transfer>>,
}

/// A thread that saves or loads the state. One that loads gives what it has read.
type Transfer = JoinHandle<io::Result<Option<Vec<u8>>>>;

impl Daemon {
    pub(super) fn new(view: Arc<View>) -> Result<Self> {
        let event = || EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).context("start the exporter");
        let (stop, go_on, memory) = (event()?, event()?, Memory::new(Ram::new()));
        let events = [(stop.as_raw_fd(), STOP), (go_on.as_raw_fd(), GO_ON)];
        let device = Device { view, memory: memory.clone(), go_on, transfer: Mutex::default() };
        let inner = VhostUserDaemon::new("virtio-fs".into(), Arc::new(device), memory)
            .map_err(|cause| cause.to_string())
            .context("start the exporter")?;
        // The library's own exit event leaks a descriptor for each device.
        let worker = inner.get_epoll_handlers().remove(0);
        for (event, number) in events {
            if let Err(cause) = worker.register_listener(event, EventSet::IN, number.into()) {
                // Dropping it would wait for a worker that nothing can stop.
                std::mem::forget(inner);
                return Err(cause).context("start the exporter");
            }
        }
        Ok(Self { inner, stop })
    }

    /// Starts to serve a new connection, and gives its front end.
    pub(super) fn connect(&mut self, socket: &Socket) -> Result<UnixStream> {
        let (stream, listener) = socket.dial().context("start the exporter")?;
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

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.stop.write(1);
    }
}

impl Device {
    fn take_turn(&self, ring: &Ring) -> io::Result<()> {
        if (0..TURN).all(|_| self.answer_one(ring).is_some()) {
            self.go_on.write(1)
        } else {
            Ok(())
        }
    }

    /// `None` if the ring is empty, stopped or corrupt.
    ///
    /// The ring is locked from taking a request to announcing its reply. QEMU's message to stop the
    /// ring needs that lock, so no snapshot holds a request that was taken but not answered.
    fn answer_one(&self, ring: &Ring) -> Option<()> {
        let mut ring = ring.get_mut();
        // Asking for a kick before looking leaves no gap in which a request could arrive unseen.
        if !(ring.is_enabled() && ring.get_queue().ready() && ring.enable_notification().ok()?) {
            return None;
        }
        let ram = self.memory.memory();
        let chain = ring.get_queue_mut().pop_descriptor_chain(&*ram)?;
        let head = chain.head_index();
        let written = request::answer(&self.view, &ram, chain);
        // This fails for a head that lies outside the ring, which leaves nothing to hand back.
        if ring.add_used(head, written).is_ok() && ring.needs_notification().unwrap_or(true) {
            _ = ring.signal_used_queue();
        }
        Some(())
    }

    fn finish_transfer(&self) -> Result<()> {
        let Some(thread) = lock(&self.transfer).take() else { return Ok(()) };
        let result = thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
        let loaded = result.context("transfer the exporter's state")?;
        loaded.map_or(Ok(()), |state| self.view.restore(&state))
    }
}

impl VhostUserBackend for Device {
    type Bitmap = BitmapMmapRegion;
    type Vring = Ring;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE
    }

    /// With indirect descriptors a read of many pages takes one slot. Event indices spare the guest
    /// kicks and interrupts. QEMU blocks migration unless the back end offers LOG_ALL.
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

    /// Each ring knows this by itself.
    fn set_event_idx(&self, _enabled: bool) {}

    /// `self.memory` is a handle on the same map, which the library has already replaced.
    fn update_memory(&self, _memory: Memory) -> io::Result<()> {
        Ok(())
    }

    /// An error ends the worker, so nothing that the guest does may cause one.
    fn handle_event(&self, event: u16, _: EventSet, rings: &[Ring], _: usize) -> io::Result<()> {
        match event {
            STOP => Err(io::ErrorKind::Interrupted.into()),
            GO_ON => {
                self.go_on.read()?;
                rings.iter().try_for_each(|ring| self.take_turn(ring))
            }
            queue => rings.get(usize::from(queue)).map_or(Ok(()), |ring| self.take_turn(ring)),
        }
    }

    /// QEMU turns to its end of the pipe only after our reply, so the transfer needs a thread.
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
                pipe.take(MAX_STATE).read_to_end(&mut state).map(|_| Some(state))
            }),
        };
        *lock(&self.transfer) = Some(transfer?);
        Ok(None)
    }

    fn check_device_state(&self) -> io::Result<()> {
        self.finish_transfer().map_err(|error| self.view.fail(error).into())
    }
}
