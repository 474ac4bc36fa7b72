//! A machine's disks, and the saving of a machine's disks and RAM into a snapshot.
//!
//! A snapshot holds one *image* for each machine: the contents of that machine's disks and RAM. A
//! machine is *frozen* while it is paused for a snapshot.

mod nbd;
mod overlay;

use std::sync::Arc;

use serde_bytes::ByteBuf;
use store_core::{Result, ScratchDirectory, Store};
use store_vmimage::{MachineImage, SnapshotWriter};

pub(crate) use self::nbd::NbdServer;
pub(crate) use self::overlay::OverlayDisk;
use crate::Machine;
use crate::container::SupervisorClient;

/// The name under which a snapshot stores the state of a machine's devices, from [`Machine::capture`],
/// beside the machine's image.
const DEVICE_STATE: &str = "devices";

/// The disks of one machine. They outlive the machine's boots.
pub struct Disks {
    pub(crate) disks: Vec<Arc<OverlayDisk>>,
    /// The temporary directory that holds what the machine has written to its disks.
    pub(crate) _directory: ScratchDirectory,
    /// Set only for a machine that is a container, for which `disks` is empty. Its disk is a tmpfs,
    /// which cannot be saved. The container's supervisor, a separate process on the host, keeps that
    /// tmpfs mounted.
    pub(crate) supervisor: Option<SupervisorClient>,
}

impl Disks {
    /// Adds the image `name` to a snapshot. The image holds the disks and, if the machine is
    /// running, its RAM and the state of its devices. A running `machine` must be frozen.
    pub fn save(
        &self,
        machine: Option<&dyn Machine>,
        writer: &SnapshotWriter<'_>,
        name: &str,
    ) -> Result<()> {
        let mut ram = None;
        if let Some(machine) = machine {
            writer.add(&format!("{name}.{DEVICE_STATE}"), &ByteBuf::from(machine.capture()?))?;
            ram = Some(machine.changed_ram()?);
        }
        writer.add_image(name, self.disks.iter().map(|disk| disk.changes()).collect(), ram)
    }

    /// Makes a machine share its disks and its RAM with the `image` that [`Self::save`] has just made
    /// of it, and so with the machines that are restored from that image. The next image then holds
    /// only what changes from now on. A running `machine` must have stayed frozen since it was saved.
    pub fn rebase(
        &self,
        machine: Option<&dyn Machine>,
        store: &Store,
        image: &MachineImage,
    ) -> Result<()> {
        for (disk, volume) in self.disks.iter().zip(image.open_disks(store)?) {
            disk.rebase(volume);
        }
        machine.map_or(Ok(()), |machine| machine.rebase_ram(image.open_ram(store)?))
    }

    /// Returns how many bytes [`Self::save`] would have to read.
    pub fn changed_bytes(&self, machine: Option<&dyn Machine>) -> u64 {
        let ram = machine.and_then(|machine| machine.changed_ram().ok());
        let volumes = self.disks.iter().map(|disk| disk.changes()).chain(ram);
        volumes.map(|volume| volume.changed_bytes()).sum()
    }
}

/// Reads the device state that [`Disks::save`] has stored with an image.
pub(crate) fn read_device_state(image: &MachineImage) -> Result<Vec<u8>> {
    image.read(DEVICE_STATE).map(ByteBuf::into_vec)
}
