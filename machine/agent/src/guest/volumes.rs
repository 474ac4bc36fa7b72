//! Mounts the volumes of a machine that runs a container image. This module is part of the *agent*, our
//! program that runs inside each machine of a test.
//!
//! The files of a volume are in the root file system already, because the host has added them as a layer.
//! So a volume is only mounted onto itself, which lets it be read-only or writable on its own.

use std::ffi::CString;
use std::path::Path;

use rustix::mount::MountFlags;
use store_agent::VolumeMount;

use crate::mounts::{create_directory, mount};
use crate::{OperationContext, Result};

/// Mounts `volumes`, in which each directory comes before the directories inside it. All are writable
/// until [`protect_all`] is called.
pub(crate) fn mount_all(volumes: &[VolumeMount]) -> Result<()> {
    for VolumeMount { path, tmpfs, .. } in volumes.iter().filter(|volume| volume.path != "/") {
        let operation = format_args!("mount {path}");
        if let Some(options) = tmpfs {
            mount("tmpfs", "tmpfs", path, &CString::new(options.as_str()).context(operation)?)?;
            continue;
        }
        if !Path::new(path).exists() {
            create_directory(path)?;
        }
        rustix::mount::mount_bind_recursive(path, path).context(operation)?;
    }
    Ok(())
}

/// Makes the read-only ones among the mounted `volumes` read-only.
pub(crate) fn protect_all(volumes: &[VolumeMount]) -> Result<()> {
    for VolumeMount { path, .. } in volumes.iter().filter(|volume| volume.read_only) {
        rustix::mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, "")
            .context(format_args!("make {path} read-only"))?;
    }
    Ok(())
}
