//! What a machine starts from: its [`Manifest`], a [`BootImage`], or a [`Snapshot`]. This crate runs
//! nothing.

mod boot;
mod image;
mod kernel;
mod key;
mod manifest;
mod snapshot;
mod stages;

pub use boot::BootImage;
pub use image::{Image, footprint};
#[cfg(feature = "fuzzing")]
pub use kernel::fuzz_kernel;
pub use key::Key;
pub use manifest::{Forward, Hardware, Manifest, Measured, mentioned};
pub use snapshot::{Draft, Snapshot};
pub use stages::{EarlyBoot, Stages};
