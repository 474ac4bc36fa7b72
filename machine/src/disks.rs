//! A machine's disks, and saving them together with the machine.

use std::fs::File;

use serde_bytes::ByteBuf;
use store_core::{Context, Result, Scratch};
use store_vmimage::{Draft, Image};

use crate::Machine;
use crate::container::Keeper;

/// Beside an image, what [`Machine::capture`] gave.
const DEVICES: &str = "devices";

pub struct Disks {
    /// The hypervisor may write here, so the files are opened before it runs.
    pub(crate) folder: Scratch,
    pub(crate) files: Vec<File>,
    /// A container has this in the place of files, and cannot be saved.
    pub(crate) keeper: Option<Keeper>,
}

impl Disks {
    /// Adds the image `name`: the disks, and then the RAM of `machine`, which is frozen.
    pub fn save(
        &self,
        machine: Option<&dyn Machine>,
        draft: &Draft<'_>,
        name: &str,
        base: Option<&Image>,
    ) -> Result<()> {
        if let Some(machine) = machine {
            draft.add(&format!("{name}.{DEVICES}"), &ByteBuf::from(machine.capture()?))?;
        }
        draft.add_image(name, &self.volumes(machine)?, base)
    }

    /// How many bytes a save has to look at.
    pub fn footprint(&self, machine: Option<&dyn Machine>) -> u64 {
        self.volumes(machine).map_or(0, |volumes| store_vmimage::footprint(&volumes))
    }

    fn volumes(&self, machine: Option<&dyn Machine>) -> Result<Vec<File>> {
        let files = self.files.iter().chain(machine.and_then(Machine::ram));
        files.map(|file| file.try_clone().context("save a machine")).collect()
    }
}

pub(crate) fn captured(image: &Image) -> Result<Vec<u8>> {
    image.read(DEVICES).map(ByteBuf::into_vec)
}
