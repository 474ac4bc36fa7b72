//! A machine's disks, and the saving of a machine's disks and RAM into a snapshot.
//!
//! A snapshot holds one *image* for each machine: the contents of that machine's disks and RAM. A
//! machine is *frozen* while it is paused for a snapshot.

use std::fs::File;

use serde_bytes::ByteBuf;
use store_core::{Context, Result, ScratchDirectory};
use store_vmimage::{MachineImage, SnapshotWriter};

use crate::Machine;
use crate::container::SupervisorClient;

/// The name under which a snapshot stores the result of [`Machine::capture`], beside the machine's
/// image.
const DEVICE_STATE: &str = "devices";

/// The disks of one machine. They outlive the machine's boots.
pub struct Disks {
    /// The temporary directory that holds the disk files, and which QEMU may write to.
    pub(crate) directory: ScratchDirectory,
    /// The disk files. They are opened before QEMU runs, because QEMU could replace them with
    /// symbolic links to the host's files.
    pub(crate) files: Vec<File>,
    /// A container has no disk files. Its disk is a tmpfs, which cannot be saved. The container's
    /// supervisor, a separate process on the host, keeps that tmpfs mounted.
    pub(crate) supervisor: Option<SupervisorClient>,
}

impl Disks {
    /// Adds the image `name` to a snapshot. The image holds the disks and, if the machine is
    /// running, its RAM and the state of its devices. A running `machine` must be frozen. The image
    /// may share data with `base`, the image that the machine was last restored from or saved to.
    pub fn save(
        &self,
        machine: Option<&dyn Machine>,
        writer: &SnapshotWriter<'_>,
        name: &str,
        base: Option<&MachineImage>,
    ) -> Result<()> {
        if let Some(machine) = machine {
            writer.add(&format!("{name}.{DEVICE_STATE}"), &ByteBuf::from(machine.capture()?))?;
        }
        writer.add_image(name, &self.volumes(machine)?, base)
    }

    /// Returns how many bytes [`Self::save`] would have to read.
    pub fn footprint(&self, machine: Option<&dyn Machine>) -> u64 {
        self.volumes(machine).map_or(0, |volumes| store_vmimage::allocated_bytes(&volumes))
    }

    /// Returns the files that make up an image: the disks, and then the RAM.
    fn volumes(&self, machine: Option<&dyn Machine>) -> Result<Vec<File>> {
        let files = self.files.iter().chain(machine.and_then(Machine::ram));
        files.map(|file| file.try_clone().context("save a machine")).collect()
    }
}

/// Reads the device state that [`Disks::save`] has stored with an image.
pub(crate) fn read_device_state(image: &MachineImage) -> Result<Vec<u8>> {
    image.read(DEVICE_STATE).map(ByteBuf::into_vec)
}
