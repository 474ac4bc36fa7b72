//! Creates the kernel and the initramfs from which VMs boot.
//!
//! The initramfs contains only a few kernel modules and the *agent*, the program that runs as
//! `/init` and carries out the host's requests. Nothing in the initramfs is specific to one
//! machine, so all machines with the same kernel share a boot image.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;
use store_agent::MODULES_DIR;
use store_core::{Context, Result, files};

use crate::kernel::{KernelModule, KernelPackage};

/// The modules that the agent needs to mount the root file system and to reach the host and the
/// network. A kernel may have any of them built in.
const REQUIRED_MODULES: [&str; 8] = [
    "virtio_pci",
    "virtio_console",
    "virtiofs",
    "virtio_blk",
    "virtio_net",
    "crc32c_generic",
    "ext4",
    "overlay",
];

/// The path of a directory that contains [`Self::KERNEL`], [`Self::INITRAMFS`] and [`Self::AGENT`].
pub struct BootImage(pub PathBuf);

impl BootImage {
    /// The kernel. It is stored decompressed if QEMU can boot it that way, because the host then
    /// decompresses it only once, and much faster than an emulated guest would at every boot.
    pub const KERNEL: &str = "vmlinux";
    pub const INITRAMFS: &str = "initramfs";
    /// The agent's executable, for a guest that boots from a disk and so does not use the
    /// initramfs.
    pub const AGENT: &str = "agent";

    /// Creates the directory from the files of a kernel package and the agent's executable.
    pub fn create(&self, package: &Path, agent: &[u8]) -> Result<()> {
        let directory = &self.0;
        let write = |name, bytes: &[u8]| {
            fs::write(directory.join(name), bytes).path_context("write", directory)
        };
        let kernel = KernelPackage::open(package)?;
        files::create_directory(directory)?;
        write(Self::KERNEL, &kernel.bootable_image()?)?;
        write(Self::AGENT, agent)?;
        files::set_mode(&directory.join(Self::AGENT), 0o755)?;
        let modules = kernel.modules_in_load_order(&REQUIRED_MODULES)?;
        write(Self::INITRAMFS, &initramfs(agent, &modules).path_context("write", directory)?)
    }
}

/// Returns a cpio archive. The modules are numbered, so that their names sort in load order.
fn initramfs(agent: &[u8], modules: &[KernelModule]) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    let mut add = |name: &str, mode: u32, bytes: &[u8]| -> io::Result<()> {
        let mut entry = NewcBuilder::new(name).mode(mode).write(&mut archive, bytes.len() as u32);
        entry.write_all(bytes)?;
        entry.finish()?;
        Ok(())
    };
    add("init", 0o100_755, agent)?;
    add(MODULES_DIR, 0o40_755, &[])?;
    for (index, module) in modules.iter().enumerate() {
        add(&format!("{MODULES_DIR}/{index:02}-{}.ko", module.name), 0o100_644, &module.elf)?;
    }
    cpio::newc::trailer(archive)
}
