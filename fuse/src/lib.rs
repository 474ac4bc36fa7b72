//! One read-only file system over store objects, with two transports.
//!
//! An [`Exporter`] makes [`View`]s. [`Mount`] serves a view to the host's kernel, and [`VirtioFs`]
//! serves one to a guest. This crate starts no QEMU, and knows nothing of tests. See docs/concepts/exporter.md.

mod blobs;
mod exporter;
mod mount;
mod node;
mod numbers;
mod object;
#[cfg(test)]
mod tests;
mod view;
mod virtio;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use exporter::Exporter;
pub use mount::{Mount, check_fuse};
pub use view::View;
pub use virtio::VirtioFs;
#[cfg(feature = "fuzzing")]
pub use virtio::fuzzing::fuzz_request;

/// Every mutex here guards a value that is sound between any two statements, so one thread's panic
/// need not spread to the other guests.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
