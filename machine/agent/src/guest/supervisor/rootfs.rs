//! Prepares the mounts from which a container boots, in the supervisor's mount namespace.
//!
//! The *supervisor* is the process on the host that owns one container's mounts and starts each of
//! its boots.
//!
//! The layout matches the initramfs of our virtual machines, so that both can boot with the same
//! code: the root file system and the store are in `/export`, and the writable disk is at `/disk`.
//! The overlay of the disk over the root file system is at `/merged`, and the host's own root moves
//! to `/host`. `/disk/plain` is writable space outside the overlay, and `/new` is the mount point
//! for the container's root.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use rustix::mount::MountPropagationFlags;
use store_agent::container::{ContainerSpec, FileMetadata, ID_COUNT, IdMapping};

use crate::mounts::{create_directory, mount};
use crate::{OperationContext, Result};

/// Replaces the supervisor's root with a tmpfs, and mounts the container's file systems in it.
pub(super) fn mount_all(spec: &ContainerSpec) -> Result<()> {
    rustix::process::umask(0o022.into());
    // `pivot_root` refuses shared mounts, and no mount may propagate to the host.
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).context("make the mounts private")?;
    // `pivot_root` moves this mount away from `/tmp`, so the host's `/tmp` stays visible under
    // `/host`.
    mount("tmpfs", "tmpfs", "/tmp", c"mode=755")?;
    create_directory("/tmp/host")?;
    rustix::process::pivot_root("/tmp", "/tmp/host")
        .and_then(|()| rustix::process::chdir("/"))
        .context("change the root")?;

    mount("tmpfs", "tmpfs", "/export", c"mode=755")?;
    create_directory("/export/store")?;
    bind(&host_path(&spec.root), Path::new("/export/root")).context("mount the root")?;
    for object in spec.objects.iter().map(host_path) {
        let inside = Path::new("/export/store").join(object.file_name().unwrap_or_default());
        bind(&object, &inside).context(format_args!("mount {}", inside.display()))?;
    }
    store_sandbox::make_read_only(c"/export").context("make the store read-only")?;

    // The disk is a tmpfs. On the host's disk, the user who runs `store` could not remove the files
    // of the container's other users.
    let options = CString::new(format!("mode=755,size={}m", spec.disk_size)).unwrap_or_default();
    mount("tmpfs", "tmpfs", "/disk", &options)?;
    for directory in ["/disk/upper", "/disk/work", "/disk/plain", "/new"] {
        create_directory(directory)?;
    }
    for directory in ["/disk/upper", "/disk/plain"] {
        chown_to_root(Path::new(directory), spec.ids)?;
    }
    // A user namespace may not set `trusted.*` attributes, so the overlay needs `userxattr`.
    let layers = c"lowerdir=/export/root,upperdir=/disk/upper,workdir=/disk/work,userxattr";
    mount("overlay", "overlay", "/merged", layers)?;
    mount("devpts", "devpts", "/pts", c"mode=620,ptmxmode=600")?;
    for metadata in &spec.file_metadata {
        apply_metadata(metadata, spec.ids)
            .context(format_args!("give /{} its owner and mode", metadata.path.display()))?;
    }
    Ok(())
}

/// Returns the path under which the supervisor reaches an absolute host path after [`mount_all`].
pub(super) fn host_path(path: impl AsRef<OsStr>) -> PathBuf {
    [OsStr::new("/host"), path.as_ref()].join(OsStr::new("")).into()
}

/// Makes the container's root user the owner of a file. With `IdMapping::Shifted`, each ID of the
/// container is one higher in the supervisor's namespace, so that user has the ID 1.
pub(super) fn chown_to_root(path: &Path, ids: IdMapping) -> Result<()> {
    let root = Some((ids == IdMapping::Shifted).into());
    lchown(path, root, root).context(format_args!("hand over {}", path.display()))
}

/// Makes the file, directory or symbolic link `from` appear at `to`.
fn bind(from: &Path, to: &Path) -> io::Result<()> {
    match from.symlink_metadata()?.file_type() {
        // A bind mount would follow the link, and expose its target on the host.
        kind if kind.is_symlink() => return symlink(from.read_link()?, to),
        kind if kind.is_dir() => fs::create_dir(to)?,
        _ => drop(File::create_new(to)?),
    }
    Ok(rustix::mount::mount_bind(from, to)?)
}

/// Sets the owner, mode and capability of a file in the overlay. The overlay copies the file up, so
/// the host's file is unchanged. The path must not lead through a symbolic link.
fn apply_metadata(metadata: &FileMetadata, ids: IdMapping) -> io::Result<()> {
    let path = Path::new("/merged").join(&metadata.path);
    // With `IdMapping::One`, the container has no user but root.
    if ids != IdMapping::One && metadata.uid.max(metadata.gid) < ID_COUNT {
        let id_offset = u32::from(ids == IdMapping::Shifted);
        lchown(&path, Some(id_offset + metadata.uid), Some(id_offset + metadata.gid))?;
    }
    // The kernel clears the setuid bit and the capability when the owner changes, so they are set
    // last.
    if !path.is_symlink() {
        fs::set_permissions(&path, Permissions::from_mode(metadata.mode))?;
    }
    let Some(capability) = &metadata.capability else { return Ok(()) };
    Ok(rustix::fs::lsetxattr(&path, "security.capability", capability, XattrFlags::empty())?)
}
