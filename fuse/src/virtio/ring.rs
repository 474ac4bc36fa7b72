//! A virtqueue that loses no notification when QEMU stops and restarts it, as it does for a
//! snapshot.
//!
//! [`Virtqueue`] wraps `VringMutex` from the library `vhost-user-backend`, and changes only
//! `set_kick`, `set_call` and `read_kick`. In vhost's terms, the guest *kicks* an eventfd to
//! announce requests, and the device signals the *call* eventfd to interrupt the guest.

use std::fs::File;
use std::io::{self, Write};
use std::sync::MutexGuard;

use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VringMutex, VringState, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::{Error, QueueT};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

/// The guest's RAM. During a migration, its bitmap tells QEMU which pages this process has written.
pub(super) type GuestRam = GuestMemoryMmap<BitmapMmapRegion>;
/// A shared handle on the guest's RAM, whose mapping the library can replace.
pub(super) type SharedGuestRam = GuestMemoryAtomic<GuestRam>;

#[derive(Clone)]
pub(super) struct Virtqueue(VringMutex<SharedGuestRam>);

impl<'a> VringStateGuard<'a, SharedGuestRam> for Virtqueue {
    type G = MutexGuard<'a, VringState<SharedGuestRam>>;
}

impl<'a> VringStateMutGuard<'a, SharedGuestRam> for Virtqueue {
    type G = MutexGuard<'a, VringState<SharedGuestRam>>;
}

/// Implements each listed method by calling the same method of the wrapped `VringMutex`.
macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.0.$name($($argument),*)
        })*
    };
}

impl VringT<SharedGuestRam> for Virtqueue {
    /// Kicks the new eventfd once. Requests may be waiting from before a snapshot, and the guest
    /// will not kick for them again.
    fn set_kick(&self, file: Option<File>) {
        if let Some(mut kick) = file.as_ref() {
            let _ = kick.write_all(&1_u64.to_ne_bytes());
        }
        self.0.set_kick(file);
    }

    /// Interrupts the guest once. QEMU starts a queue before it sets the call eventfd, so the guest
    /// may not have been told about some replies. Virtio drivers must tolerate a spurious
    /// interrupt.
    fn set_call(&self, file: Option<File>) {
        self.0.set_call(file);
        let ring = self.0.get_ref();
        if ring.get_queue().ready() {
            let _ = ring.signal_used_queue();
        }
    }

    /// Ignores an eventfd that has nothing to read. It may have been replaced since `epoll`
    /// reported it, and an error here would end the worker thread.
    fn read_kick(&self) -> io::Result<bool> {
        match self.0.read_kick() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            result => result,
        }
    }

    fn new(memory: SharedGuestRam, max_size: u16) -> Result<Self, Error> {
        VringMutex::new(memory, max_size).map(Self)
    }

    delegate! {
        fn get_ref() -> MutexGuard<'_, VringState<SharedGuestRam>>;
        fn get_mut() -> MutexGuard<'_, VringState<SharedGuestRam>>;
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
