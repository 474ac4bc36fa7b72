//! What a machine starts from: its [`Manifest`], and a [`BootImage`]. This crate runs nothing.

mod boot;
mod kernel;
mod manifest;

pub use boot::BootImage;
#[cfg(feature = "fuzzing")]
pub use kernel::fuzz_kernel;
pub use manifest::{Forward, Hardware, Manifest, mentioned};
