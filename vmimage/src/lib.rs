//! What a machine starts from: its [`Manifest`], and a [`BootImage`]. This crate runs nothing.

mod boot;
mod kernel;
mod manifest;

pub use boot::BootImage;
pub use manifest::{Hardware, Manifest, mentioned};
