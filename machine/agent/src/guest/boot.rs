//! The first steps of a guest's boot: loading kernel modules in the initramfs, and switching to the
//! machine's root file system. `container.rs` has the equivalent for containers.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests. A *guest* is a machine that runs as a QEMU virtual machine, as
//! opposed to a container. The host shares a read-only *export* with the guest over virtio-fs,
//! which holds the root file system and the store.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_agent::{FILE_SYSTEM_TAG, MODULES_DIR};

use crate::mounts::{self, create_directory, mount};
use crate::{OperationContext, Result};

/// The type and the mount point of each file system that the agent needs from the start.
const KERNEL_FILE_SYSTEMS: [(&str, &str); 3] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];

/// Mounts the kernel's file systems and loads the initramfs's modules. Nothing here depends on the
/// machine's configuration, so machines can share a snapshot of the result.
pub(crate) fn prepare() -> Result<()> {
    for (kind, mount_point) in KERNEL_FILE_SYSTEMS {
        mount(kind, kind, mount_point, c"")?;
    }
    let directory =
        fs::read_dir(Path::new("/").join(MODULES_DIR)).context("list the kernel modules")?;
    let mut modules: Vec<PathBuf> = directory.flatten().map(|entry| entry.path()).collect();
    modules.sort();
    for module in modules {
        let operation = format_args!("load {}", module.display());
        rustix::system::finit_module(File::open(&module).context(operation)?, c"", 0)
            .context(operation)?;
        // The files of an initramfs occupy RAM until they are removed.
        fs::remove_file(&module).context(operation)?;
    }
    Ok(())
}

/// Switches to the machine's root file system. That is an overlay, whose lower layer the host
/// exports read-only, and whose upper layer is on the machine's own disk. With `shows_layers`, both
/// layers are also mounted separately, for tracking changes. With `keeps_run`, `/run` is not a tmpfs.
pub(crate) fn enter_root(shows_layers: bool, keeps_run: bool) -> Result<()> {
    reread_partition_tables();
    // On a writable mount, each read would make the next `stat` ask the host for the access time.
    mount("virtiofs", FILE_SYSTEM_TAG, "/export", c"ro")?;
    // `noinit_itable` stops ext4 from zeroing its inode tables in the background.
    mount("ext4", "/dev/vda", "/disk", c"noinit_itable")?;
    create_directory("/disk/upper")?;
    create_directory("/disk/work")?;
    // Without `redirect_dir`, overlayfs refuses to rename a directory of the lower layer.
    let layers = c"lowerdir=/export/root,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    mount("overlay", "overlay", "/new", layers)?;
    raise_read_ahead();
    // This is writable space for uses that an overlay does not support, such as an NFS export.
    create_directory("/disk/plain")?;
    mounts::mount_before_switch("/export/root", shows_layers, keeps_run)?;
    for (_, mount_point) in KERNEL_FILE_SYSTEMS {
        rustix::mount::mount_move(mount_point, format!("/new{mount_point}"))
            .context(format_args!("move {mount_point}"))?;
    }
    // The kernel cannot unmount or pivot away from an initramfs, so the new root is moved over it.
    rustix::process::chdir("/new")
        .and_then(|()| rustix::mount::mount_move(".", "/"))
        .and_then(|()| rustix::process::chroot("."))
        .context("change the root")?;
    mounts::mount_after_switch(keeps_run)
}

/// Makes the kernel read the partition tables of the additional disks again. The kernel may have
/// been restored from a snapshot in which those disks were still empty.
fn reread_partition_tables() {
    const BLKRRPART: libc::Ioctl = 0x125f;
    for disk in ('b'..='z').map_while(|letter| File::open(format!("/dev/vd{letter}")).ok()) {
        // SAFETY: the descriptor is open, and this ioctl takes no argument.
        unsafe { libc::ioctl(disk.as_raw_fd(), BLKRRPART) };
    }
}

/// Raises the read-ahead of the host's export. The kernel limits reads to 128 KiB by default, and
/// the host's file system server cannot change that limit.
fn raise_read_ahead() {
    if let Ok(export) = fs::metadata("/export") {
        let major = rustix::fs::major(export.dev());
        let minor = rustix::fs::minor(export.dev());
        let _ = fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), "1024");
    }
}
