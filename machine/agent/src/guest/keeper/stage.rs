//! The mounts from which a container boots, laid out as a guest's initramfs has them: the root and the
//! store in `/export`, and its disk at `/disk`. Their overlay is at `/merged`.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use rustix::mount::MountPropagationFlags;
use store_agent::container::{Fix, IDS, Ids, Plan};

use crate::boot::{create_folder, mount};
use crate::{Context, Result};

/// Where a path of the host's is from now on.
pub(super) fn on_host(path: impl AsRef<OsStr>) -> PathBuf {
    [OsStr::new("/host"), path.as_ref()].join(OsStr::new("")).into()
}

/// Gives a file to the container's root.
pub(super) fn give(path: &Path, ids: Ids) -> Result<()> {
    let root = Some((ids == Ids::Shifted).into());
    lchown(path, root, root).to(format_args!("hand over {}", path.display()))
}

pub(super) fn assemble(plan: &Plan) -> Result<()> {
    rustix::process::umask(0o022.into());
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).to("keep the mounts apart")?;
    // The pivot takes this mount away again, so it hides nothing of the host.
    mount("tmpfs", "tmpfs", "/tmp", c"mode=755")?;
    create_folder("/tmp/host")?;
    rustix::process::pivot_root("/tmp", "/tmp/host")
        .and_then(|()| rustix::process::chdir("/"))
        .to("change the root")?;

    mount("tmpfs", "tmpfs", "/export", c"mode=755")?;
    create_folder("/export/store")?;
    bind(&on_host(&plan.root), Path::new("/export/root")).to("mount the root")?;
    for object in plan.objects.iter().map(on_host) {
        let inside = Path::new("/export/store").join(object.file_name().unwrap_or_default());
        bind(&object, &inside).to(format_args!("mount {}", inside.display()))?;
    }
    store_sandbox::make_read_only(c"/export").to("make the store read-only")?;

    // On the host's disk, the files of other users could not be removed from outside.
    let options = CString::new(format!("mode=755,size={}m", plan.disk_size)).unwrap_or_default();
    mount("tmpfs", "tmpfs", "/disk", &options)?;
    ["/disk/upper", "/disk/work", "/disk/plain", "/new"].into_iter().try_for_each(create_folder)?;
    ["/disk/upper", "/disk/plain"].iter().try_for_each(|it| give(Path::new(it), plan.ids))?;
    let layers = c"lowerdir=/export/root,upperdir=/disk/upper,workdir=/disk/work,userxattr";
    mount("overlay", "overlay", "/merged", layers)?;
    mount("devpts", "devpts", "/pts", c"mode=620,ptmxmode=600")?;
    plan.fixes.iter().try_for_each(|fix| {
        apply(fix, plan.ids).to(format_args!("give /{} its owner and mode", fix.path.display()))
    })
}

fn bind(from: &Path, to: &Path) -> io::Result<()> {
    match from.symlink_metadata()?.file_type() {
        // Mounting a link would mount what it points to on the host.
        kind if kind.is_symlink() => return symlink(from.read_link()?, to),
        kind if kind.is_dir() => fs::create_dir(to)?,
        _ => drop(File::create_new(to)?),
    }
    Ok(rustix::mount::mount_bind(from, to)?)
}

/// The overlay copies the file, so the host's stays as it is. Only folders lead to it, and no link.
fn apply(fix: &Fix, ids: Ids) -> io::Result<()> {
    let path = Path::new("/merged").join(&fix.path);
    if ids != Ids::One && fix.uid.max(fix.gid) < IDS {
        let first = u32::from(ids == Ids::Shifted);
        lchown(&path, Some(first + fix.uid), Some(first + fix.gid))?;
    }
    // A new owner clears the setuid bit and the capability, so those come after it.
    if !path.is_symlink() {
        fs::set_permissions(&path, Permissions::from_mode(fix.mode))?;
    }
    let Some(capability) = &fix.capability else { return Ok(()) };
    Ok(rustix::fs::lsetxattr(&path, "security.capability", capability, XattrFlags::empty())?)
}
