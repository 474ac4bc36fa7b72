//! What a machine starts from: its [`Manifest`], a [`BootImage`], or a [`Snapshot`]. This crate runs
//! nothing.

mod boot;
mod image;
mod kernel;
mod key;
mod manifest;
mod snapshot;
mod stages;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use boot::BootImage;
pub use image::{Image, footprint};
#[cfg(feature = "fuzzing")]
pub use kernel::fuzz_kernel;
pub use key::Key;
pub use manifest::{Forward, Hardware, Manifest, Measured, mentioned};
pub use snapshot::{Draft, Snapshot};
pub use stages::{EarlyBoot, Stages};

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
