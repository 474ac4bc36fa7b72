//! The kernel and initramfs that every machine boots. Nothing of a machine's own is in them.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;
use store_agent::MODULES;
use store_core::{Context, Result, files};

use crate::kernel::Kernel;

/// What the agent needs to reach its root and the network. Some are built into some kernels.
const NEEDED: &str =
    "virtio_pci virtio_console virtiofs virtio_blk virtio_net crc32c_generic ext4 overlay";

/// A folder that holds the files named below.
pub struct BootImage(pub PathBuf);

impl BootImage {
    /// Not compressed, if it can be booted so: the host undoes that once, and much faster than an
    /// emulated guest would.
    pub const KERNEL: &str = "vmlinux";
    pub const INITRAMFS: &str = "initramfs";
    /// For a system that boots from a disk, and so without the initramfs.
    pub const AGENT: &str = "agent";

    /// Creates the image from the files of a kernel's package, and the agent's program.
    pub fn create(&self, package: &Path, agent: &[u8]) -> Result<()> {
        let kernel = Kernel::find(package)?;
        files::create_folder(&self.0)?;
        fs::write(self.0.join(Self::KERNEL), kernel.bootable()?).path_context("write", &self.0)?;
        fs::write(self.0.join(Self::AGENT), agent).path_context("write", &self.0)?;
        files::set_mode(&self.0.join(Self::AGENT), 0o755)?;
        initramfs(agent, &kernel.modules(NEEDED.split(' '))?)
            .and_then(|archive| fs::write(self.0.join(Self::INITRAMFS), archive))
            .path_context("write", &self.0)
    }
}

fn initramfs(agent: &[u8], modules: &[(String, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    let mut add = |name: &str, mode: u32, bytes: &[u8]| {
        let mut entry = NewcBuilder::new(name).mode(mode).write(&mut archive, bytes.len() as u32);
        entry.write_all(bytes).and_then(|()| entry.finish().map(drop))
    };
    add("init", 0o100_755, agent)?;
    add(MODULES, 0o40_755, &[])?;
    for (index, (name, bytes)) in modules.iter().enumerate() {
        add(&format!("{MODULES}/{index:02}-{name}.ko"), 0o100_644, bytes)?;
    }
    cpio::newc::trailer(archive)
}
