//! The *exporter*: a read-only file system that serves store objects to the host and to guest VMs.
//!
//! An [`Exporter`] creates [`FileSystemView`]s, each of which shows a set of objects. [`FuseMount`]
//! serves a view to the host's kernel through `/dev/fuse`, and [`VirtioFs`] serves one to a guest
//! through virtio-fs. This crate does not start QEMU, and knows nothing about tests.
//! docs/concepts/exporter.md describes the behaviour.

mod blob_reader;
mod exporter;
mod mount;
mod node;
mod object;
mod object_cache;
mod object_numbers;
#[cfg(test)]
mod tests;
mod view;
mod virtio;

pub use exporter::Exporter;
pub use mount::{FuseMount, check_fuse};
pub use view::FileSystemView;
pub use virtio::VirtioFs;
#[cfg(feature = "fuzzing")]
pub use virtio::fuzzing::fuzz_request;
