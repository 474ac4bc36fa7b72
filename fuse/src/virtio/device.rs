//! The virtio-fs device: the features that it offers, the state of its virtqueues, and the saving and
//! loading of its state in a VM snapshot. The library `vhost` decodes QEMU's vhost-user messages, and
//! calls one method here for each.
//!
//! The device serves a *view*, a read-only file system that shows a chosen set of store objects. In
//! vhost's terms, the guest *kicks* an eventfd to announce requests, and the device signals the *call*
//! eventfd to interrupt the guest.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use store_core::Context;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    Error, GpuBackend, Result, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
    VhostUserVirtioFeatures,
};

use super::memory::{GuestMemory, RamRegion};
use super::queue::{MAX_QUEUE_SIZE, PackedQueue};
use super::request;
use crate::FileSystemView;

/// The device has the high-priority queue, which carries only FORGET and INTERRUPT, and one request
/// queue.
const QUEUE_COUNT: usize = 2;

// The feature bits of the virtio specification that the device offers.
const VIRTIO_F_INDIRECT_DESC: u64 = 1 << 28;
const VIRTIO_F_VERSION_1: u64 = 1 << 32;
const VIRTIO_F_RING_PACKED: u64 = 1 << 34;

/// After this many requests from one queue, the device looks for QEMU's messages again. A guest may be
/// able to keep a queue full forever, even while it is paused, by pointing the reply buffers at the
/// queue itself, so that each reply announces another request.
const MAX_REQUESTS_PER_BATCH: usize = 64;

/// The limit in bytes on the device state in a snapshot. That state lists the store objects that the
/// guest has seen, and the limit is enough for about a million of them.
const MAX_STATE_SIZE: u64 = 64 << 20;

pub(super) struct FsDevice {
    view: Arc<FileSystemView>,
    memory: GuestMemory,
    queues: [QueueState; QUEUE_COUNT],
    /// The save or load that QEMU has started, and whose result it has not yet asked for.
    transfer: Option<StateTransfer>,
}

#[derive(Default)]
struct QueueState {
    ring: PackedQueue,
    /// `None` while the queue is stopped.
    kick: Option<File>,
    call: Option<File>,
    is_enabled: bool,
    /// Whether the ring has to be looked at even without another kick.
    may_have_requests: bool,
}

/// A thread that saves or loads the device's state through a pipe. A loading thread returns the
/// state.
type StateTransfer = JoinHandle<io::Result<Option<Vec<u8>>>>;

impl FsDevice {
    pub(super) fn new(view: Arc<FileSystemView>, qemu_memory: File) -> Self {
        let queues = std::array::from_fn(|_| QueueState::default());
        Self { view, memory: GuestMemory::new(qemu_memory), queues, transfer: None }
    }

    /// Returns the kick eventfd of each queue that has been started.
    pub(super) fn kick_events(&self) -> impl Iterator<Item = &File> {
        self.queues.iter().filter_map(|queue| queue.kick.as_ref())
    }

    /// Takes note of new kicks. `is_kicked` has one value for each of [`Self::kick_events`].
    pub(super) fn receive_kicks(&mut self, is_kicked: &[bool]) {
        let started = self.queues.iter_mut().filter(|queue| queue.kick.is_some());
        for (queue, &is_kicked) in started.zip(is_kicked) {
            if is_kicked && let Some(kick) = &mut queue.kick {
                let _ = kick.read(&mut [0; 8]);
                queue.may_have_requests = true;
            }
        }
    }

    /// Returns whether [`Self::answer_requests`] has work to do.
    pub(super) fn may_have_requests(&self) -> bool {
        self.queues.iter().any(QueueState::is_due)
    }

    /// Answers up to [`MAX_REQUESTS_PER_BATCH`] requests from each queue.
    pub(super) fn answer_requests(&mut self) {
        let Self { view, memory, queues, .. } = self;
        for queue in queues.iter_mut().filter(|queue| queue.is_due()) {
            for _ in 0..MAX_REQUESTS_PER_BATCH {
                if queue.ring.answer_next(memory, |chain| request::answer(view, chain)).is_none() {
                    queue.may_have_requests = false;
                    break;
                }
                if queue.ring.wants_interrupt(memory) {
                    queue.interrupt_guest();
                }
            }
        }
    }

    fn queue(&mut self, index: impl Into<u32>) -> Result<&mut QueueState> {
        self.queues.get_mut(index.into() as usize).ok_or(Error::InvalidParam)
    }

    /// Waits for the save or load in progress, and applies a loaded state to the view.
    fn finish_transfer(&mut self) -> store_core::Result<()> {
        let Some(thread) = self.transfer.take() else { return Ok(()) };
        let result = thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
        if let Some(state) = result.context("transfer the exporter's state")? {
            self.view.restore(&state)?;
        }
        Ok(())
    }
}

impl QueueState {
    fn is_due(&self) -> bool {
        self.may_have_requests && self.is_enabled && self.kick.is_some()
    }

    fn interrupt_guest(&mut self) {
        if let Some(call) = &mut self.call {
            let _ = call.write(&1_u64.to_ne_bytes());
        }
    }
}

/// Implements each listed method by refusing it. QEMU sends none of these messages to this device.
macro_rules! refuse {
    ($(fn $name:ident($($type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&mut self, $(_: $type),*) -> Result<$result> {
            Err(Error::InvalidOperation(stringify!($name)))
        })*
    };
}

impl VhostUserBackendReqHandlerMut for FsDevice {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    /// With indirect descriptors, a read of many pages takes only one slot of the queue. QEMU refuses
    /// to save a guest without LOG_ALL.
    fn get_features(&mut self) -> Result<u64> {
        let vhost = VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL;
        Ok(VIRTIO_F_VERSION_1 | VIRTIO_F_RING_PACKED | VIRTIO_F_INDIRECT_DESC | vhost.bits())
    }

    /// Every Linux that has virtio-fs accepts packed queues.
    fn set_features(&mut self, features: u64) -> Result<()> {
        if features & VIRTIO_F_RING_PACKED == 0 {
            return Err(Error::InvalidOperation("the guest does not support packed virtqueues"));
        }
        Ok(())
    }

    /// QEMU saves a guest only with both LOG_SHMFD and DEVICE_STATE.
    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::LOG_SHMFD
            | VhostUserProtocolFeatures::DEVICE_STATE)
    }

    fn set_protocol_features(&mut self, _features: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(QUEUE_COUNT as u64)
    }

    /// The files behind the RAM regions are ignored. QEMU maps the RAM copy-on-write, so they do not
    /// hold the pages that the guest has changed.
    fn set_mem_table(&mut self, regions: &[VhostUserMemoryRegion], _: Vec<File>) -> Result<()> {
        let convert = |region: &VhostUserMemoryRegion| RamRegion {
            guest_address: region.guest_phys_addr,
            qemu_address: region.user_addr,
            size: region.memory_size,
        };
        self.memory.regions = regions.iter().map(convert).collect();
        Ok(())
    }

    /// The log tells a live migration which pages the device has written. Nothing is logged, because a
    /// snapshot leaves the RAM out of QEMU's migration stream.
    fn set_log_base(&mut self, _log: &VhostUserLog, _file: File) -> Result<()> {
        Ok(())
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        if size > MAX_QUEUE_SIZE.into() {
            return Err(Error::InvalidParam);
        }
        self.queue(index)?.ring.size = size as u16;
        Ok(())
    }

    /// The addresses are virtual addresses in the QEMU process. For a packed queue, `available` points
    /// to the driver's event suppression structure, and `used` to the device's. The device's structure
    /// stays zero, so the guest always kicks.
    fn set_vring_addr(
        &mut self,
        index: u32,
        _flags: VhostUserVringAddrFlags,
        descriptors: u64,
        _used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        // If the guest has put its queue outside its RAM, the queue's requests are never answered.
        let [ring_address, driver_event_address] = [descriptors, available]
            .map(|address| self.memory.guest_address(address).unwrap_or(u64::MAX));
        let ring = &mut self.queue(index)?.ring;
        ring.ring_address = ring_address;
        ring.driver_event_address = driver_event_address;
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.queue(index)?.ring.set_base(base);
        Ok(())
    }

    /// This message also stops the queue.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let queue = self.queue(index)?;
        queue.kick = None;
        queue.call = None;
        Ok(VhostUserVringState::new(index, queue.ring.base()))
    }

    /// This message also starts the queue. Requests may be waiting from before a snapshot, and the
    /// guest will not kick for them again.
    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let queue = self.queue(index)?;
        queue.kick = kick;
        queue.may_have_requests = true;
        Ok(())
    }

    /// QEMU starts a queue before it sets the call eventfd, so the guest may not have been told about
    /// some replies, and is interrupted once. Virtio drivers must tolerate a spurious interrupt.
    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        let queue = self.queue(index)?;
        queue.call = call;
        if queue.kick.is_some() {
            queue.interrupt_guest();
        }
        Ok(())
    }

    fn set_vring_err(&mut self, _index: u8, _event: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, is_enabled: bool) -> Result<()> {
        self.queue(index)?.is_enabled = is_enabled;
        Ok(())
    }

    /// QEMU uses its end of the pipe only after this call has returned, so the transfer needs a
    /// thread.
    fn set_device_state_fd(
        &mut self,
        direction: VhostTransferStateDirection,
        _phase: VhostTransferStatePhase,
        mut pipe: File,
    ) -> Result<Option<File>> {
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
        self.transfer = Some(transfer.map_err(Error::ReqHandlerError)?);
        Ok(None)
    }

    fn check_device_state(&mut self) -> Result<()> {
        let result = self.finish_transfer();
        result.map_err(|error| Error::ReqHandlerError(self.view.record_error(error).into()))
    }

    refuse! {
        fn reset_owner() -> ();
        fn reset_device() -> ();
        fn get_config(u32, u32, VhostUserConfigFlags) -> Vec<u8>;
        fn set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        fn set_gpu_socket(GpuBackend) -> ();
        fn get_shared_object(VhostUserSharedMsg) -> File;
        fn get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        fn set_inflight_fd(&VhostUserInflight, File) -> ();
        fn get_max_mem_slots() -> u64;
        fn add_mem_region(&VhostUserSingleMemoryRegion, File) -> ();
        fn remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        fn get_shmem_config() -> VhostUserShMemConfig;
    }
}
