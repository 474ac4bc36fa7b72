//! The crate's tests, against real stores in temporary folders.

mod fixture;
mod guest;
mod hostile;
mod mount;
mod view;
mod virtio;
