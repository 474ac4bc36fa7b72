//! The crate's tests, which use real stores in temporary directories.

mod fixture;
mod guest;
mod hostile;
mod mount;
mod view;
mod virtio;
