//! Reads a file that QEMU has written, such as a screenshot. QEMU is not trusted, because a guest
//! may have taken it over.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use store_core::{Context, Result};

const MAX_SIZE: u64 = 256 << 20;

/// Reads at most [`MAX_SIZE`] bytes of the file.
pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    // A symbolic link could lead to the host's files, and opening a FIFO would block.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).path_context("read", path)?);
    let mut bytes = Vec::new();
    file.take(MAX_SIZE).read_to_end(&mut bytes).path_context("read", path)?;
    Ok(bytes)
}
