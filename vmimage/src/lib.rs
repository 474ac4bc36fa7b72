//! The data from which a VM or container is started. This crate runs nothing.
//!
//! - A [`Manifest`] describes one machine, as the Nix code in `lib/` wrote it.
//! - A [`BootImage`] has the kernel and the initramfs for a boot that restores no snapshot.
//! - A [`Snapshot`] has the saved state of machines, including their RAM and disks.
//! - A [`CacheKey`] identifies a snapshot by everything that it depends on.

mod boot;
mod image;
mod kernel;
mod key;
mod layer_cache;
mod manifest;
mod setup_stages;
mod snapshot;

pub use boot::BootImage;
pub use image::{ChangedVolume, LayerRun, MachineImage, PAGE_SIZE, Volume};
#[cfg(feature = "fuzzing")]
pub use kernel::fuzz_kernel;
pub use key::CacheKey;
pub use manifest::{
    EarlyBoot, ExternalCoverageProgram, Hardware, Manifest, PortForward, mentioned_objects,
};
pub use setup_stages::SetupStages;
pub use snapshot::{Snapshot, SnapshotWriter};
