//! The mounts that virtual machines and containers both need around the switch to their root file
//! system.
//!
//! Before the switch, the new root is at `/new`, and the machine's disk is at `/disk`. `/export`
//! has the read-only files from the host: the root file system in `root`, and the store in `store`.
//! The new root is an overlay of `/export/root` and the writable `/disk/upper`.

use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::Path;

use rustix::mount::MountFlags;
use store_agent::LAYERS_DIR;

use crate::{OperationContext, Result, instrumentation};

/// The directories of the new root on which something is mounted before the switch.
const MOUNT_POINTS: [&str; 6] = ["dev", "nix", "nix/store", "proc", "run", "sys"];

/// Mounts everything in `/new` whose source is unreachable after the switch. The new `/run` gets
/// the directories that the root file system at `rootfs` has in its `run`. With `shows_layers`, the
/// two layers of the root's overlay are mounted too, so that changed files can be found. With
/// `keeps_run`, only `/run/store` is a tmpfs, and not all of `/run`.
pub(crate) fn mount_before_switch(rootfs: &str, shows_layers: bool, keeps_run: bool) -> Result<()> {
    // A container image may lack a mount point, or have a symbolic link there. Before the switch, such a
    // link would lead out of the new root.
    for directory in MOUNT_POINTS {
        let path = format!("/new/{directory}");
        if !fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_dir()) {
            let _ = fs::remove_file(&path);
            create_directory(&path)?;
        }
    }
    let bind = |source: &str, target: &str| {
        let target = format!("/new{target}");
        create_directory(&target)?;
        rustix::mount::mount_bind_recursive(source, &target).context(format_args!("mount {source}"))
    };
    // The store is not part of the overlay, because it grows, and the lower layer of an overlay
    // must not change.
    bind("/export/store", "/nix/store")?;
    if keeps_run {
        let _ = fs::remove_file("/new/run/store");
        mount("tmpfs", "tmpfs", "/new/run/store", c"mode=755")?;
    } else {
        mount("tmpfs", "tmpfs", "/new/run", c"mode=755")?;
        let original = Path::new(rootfs).join("run");
        if fs::symlink_metadata(&original).is_ok_and(|metadata| metadata.is_dir()) {
            copy_directories(&original, Path::new("/new/run")).context("fill /run")?;
        }
    }
    if shows_layers {
        bind("/export/root", &format!("{LAYERS_DIR}/lower"))?;
        bind("/disk/upper", &format!("{LAYERS_DIR}/upper"))?;
    }
    // This directory is for uses that an overlay does not support, such as an NFS export.
    bind("/disk/plain", "/run/store/plain")
}

/// Sets up the rest of `/run` and `/dev` inside the new root file system.
pub(crate) fn mount_after_switch(keeps_run: bool) -> Result<()> {
    if !keeps_run {
        mount("tmpfs", "tmpfs", "/run/lock", c"mode=1777")?;
    }
    mount("tmpfs", "tmpfs", "/dev/shm", c"mode=1777")?;
    instrumentation::create_directories()?;
    // The kernel refuses `gid=5`, the group `tty`, in a container that has only root's group.
    mount("devpts", "devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666")
        .or_else(|_| mount("devpts", "devpts", "/dev/pts", c"mode=620,ptmxmode=666"))?;
    for (name, suffix) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{suffix}"), format!("/dev/{name}")).context("fill /dev")?;
    }
    Ok(())
}

/// Creates the directory `target`, and mounts a file system of the type `kind` on it.
pub(crate) fn mount(kind: &str, source: &str, target: &str, options: &CStr) -> Result<()> {
    create_directory(target)?;
    rustix::mount::mount(source, target, kind, MountFlags::empty(), options)
        .context(format_args!("mount {kind} on {target}"))
}

pub(crate) fn create_directory(path: &str) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("create {path}"))
}

/// Copies a tree of directories with their owners and modes, but without any files. Packages create
/// directories in `/run` when they are installed, and expect them at every boot.
fn copy_directories(from: &Path, to: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(from)?.flatten() {
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            let copy = to.join(entry.file_name());
            fs::create_dir(&copy)?;
            chown(&copy, Some(metadata.uid()), Some(metadata.gid()))?;
            fs::set_permissions(&copy, metadata.permissions())?;
            copy_directories(&entry.path(), &copy)?;
        }
    }
    Ok(())
}
