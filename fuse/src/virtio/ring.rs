//! A virtqueue that loses no wake-up when QEMU stops and resumes it.
//!
//! It is the library's `VringMutex`, except in the three methods that come first.

use std::fs::File;
use std::io::{self, Write};
use std::sync::MutexGuard;

use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VringMutex, VringState, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::{Error, QueueT};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

/// The guest's RAM. The bitmap tells QEMU which pages we write during a migration.
pub(super) type Ram = GuestMemoryMmap<BitmapMmapRegion>;
pub(super) type Memory = GuestMemoryAtomic<Ram>;

#[derive(Clone)]
pub(super) struct Ring(VringMutex<Memory>);

impl<'a> VringStateGuard<'a, Memory> for Ring {
    type G = MutexGuard<'a, VringState<Memory>>;
}

impl<'a> VringStateMutGuard<'a, Memory> for Ring {
    type G = MutexGuard<'a, VringState<Memory>>;
}

macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.0.$name($($argument),*)
        })*
    };
}

impl VringT<Memory> for Ring {
    /// Requests may be waiting from before a snapshot, and the guest will not kick for them again.
    fn set_kick(&self, file: Option<File>) {
        if let Some(mut kick) = file.as_ref() {
            _ = kick.write_all(&1_u64.to_ne_bytes());
        }
        self.0.set_kick(file);
    }

    /// QEMU starts a ring before it gives it the guest's interrupt, so replies may have gone
    /// unannounced. Drivers must bear an interrupt that brings nothing.
    fn set_call(&self, file: Option<File>) {
        self.0.set_call(file);
        let ring = self.0.get_ref();
        if ring.get_queue().ready() {
            _ = ring.signal_used_queue();
        }
    }

    /// The descriptor may have been replaced since `epoll` reported it, and an error here would end
    /// the worker.
    fn read_kick(&self) -> io::Result<bool> {
        match self.0.read_kick() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            enabled => enabled,
        }
    }

    fn new(memory: Memory, max_size: u16) -> Result<Self, Error> {
        VringMutex::new(memory, max_size).map(Self)
    }

    delegate! {
        fn get_ref() -> MutexGuard<'_, VringState<Memory>>;
        fn get_mut() -> MutexGuard<'_, VringState<Memory>>;
        fn add_used(head: u16, length: u32) -> Result<(), Error>;
        fn signal_used_queue() -> io::Result<()>;
        fn enable_notification() -> Result<bool, Error>;
        fn disable_notification() -> Result<(), Error>;
        fn needs_notification() -> Result<bool, Error>;
        fn set_enabled(enabled: bool);
        fn set_queue_info(descriptors: u64, available: u64, used: u64) -> Result<(), Error>;
        fn queue_next_avail() -> u16;
        fn set_queue_next_avail(index: u16);
        fn set_queue_next_used(index: u16);
        fn queue_used_idx() -> Result<u16, Error>;
        fn set_queue_size(size: u16);
        fn set_queue_event_idx(enabled: bool);
        fn set_queue_ready(ready: bool);
        fn set_err(file: Option<File>);
    }
}
