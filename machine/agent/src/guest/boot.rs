//! From the initramfs to the Debian root, and on to systemd.

use std::convert::Infallible;
use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::mount::MountFlags;
use store_agent::{BESIDE, FILE_SYSTEM_TAG, JOURNAL_SOCKET, LAYERS, MODULES};

use crate::startup::EARLY;
use crate::{Agent, Context, Result, children, container};

const SYSTEMD: &str = "/usr/lib/systemd/systemd";
const KERNEL_FILE_SYSTEMS: [(&str, &str); 3] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];

/// systemd would start a program for each of these.
const FOR_SYSTEMD: [(&str, &str); 5] = [
    ("debugfs", "/sys/kernel/debug"),
    ("fusectl", "/sys/fs/fuse/connections"),
    ("hugetlbfs", "/dev/hugepages"),
    ("mqueue", "/dev/mqueue"),
    ("tracefs", "/sys/kernel/tracing"),
];

/// What is the same for every machine.
pub(crate) fn prepare() -> Result<()> {
    KERNEL_FILE_SYSTEMS.iter().try_for_each(|(kind, at)| mount(kind, kind, at, c""))?;
    let folder = fs::read_dir(Path::new("/").join(MODULES)).to("list the kernel modules")?;
    let mut modules: Vec<PathBuf> = folder.flatten().map(|entry| entry.path()).collect();
    modules.sort();
    for module in modules {
        let what = format_args!("load {}", module.display());
        rustix::system::finit_module(File::open(&module).to(what)?, c"", 0).to(what)?;
        fs::remove_file(&module).to(what)?;
    }
    Ok(())
}

/// The root is the host's, read-only, under an overlay on the machine's own disk.
pub(crate) fn enter_root(shows_layers: bool) -> Result<()> {
    read_partitions();
    // On a writable mount, each read would make the next `stat` ask the host for the access time.
    mount("virtiofs", FILE_SYSTEM_TAG, "/export", c"ro")?;
    mount("ext4", "/dev/vda", "/disk", c"noinit_itable")?;
    ["/disk/upper", "/disk/work"].into_iter().try_for_each(create_folder)?;
    // Without `redirect_dir`, a folder of the lower layer cannot be renamed.
    let layers = c"lowerdir=/export/root,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    mount("overlay", "overlay", "/new", layers)?;
    raise_read_ahead();
    create_folder("/disk/plain").and_then(|()| furnish("/export/root", shows_layers))?;
    for (_, at) in KERNEL_FILE_SYSTEMS {
        rustix::mount::mount_move(at, format!("/new{at}")).to(format_args!("move {at}"))?;
    }
    // An initramfs cannot be unmounted, so the new root is moved over it.
    rustix::process::chdir("/new")
        .and_then(|()| rustix::mount::mount_move(".", "/"))
        .and_then(|()| rustix::process::chroot("."))
        .to("change the root")?;
    settle()
}

/// Mounts in `/new` what comes from outside it. The folders of its `/run` are those of `model`.
pub(crate) fn furnish(model: &str, shows_layers: bool) -> Result<()> {
    let bind = |from: &str, to: &str| {
        let to = format!("/new{to}");
        create_folder(&to)?;
        rustix::mount::mount_bind_recursive(from, &to).to(format_args!("mount {from}"))
    };
    // The store grows, and an overlay must not have a lower layer that changes.
    bind("/export/store", "/nix/store")?;
    mount("tmpfs", "tmpfs", "/new/run", c"mode=755")?;
    copy_folders(&Path::new(model).join("run"), Path::new("/new/run")).to("fill /run")?;
    if shows_layers {
        bind("/export/root", &format!("{LAYERS}/lower"))?;
        bind("/disk/upper", &format!("{LAYERS}/upper"))?;
    }
    // For what an overlay cannot do, such as being exported over NFS.
    bind("/disk/plain", "/run/store/plain")
}

/// What is left to do in the new root.
pub(crate) fn settle() -> Result<()> {
    mount("tmpfs", "tmpfs", "/run/lock", c"mode=1777")?;
    mount("tmpfs", "tmpfs", "/dev/shm", c"mode=1777")?;
    crate::observe::create_folders()?;
    // A container may have no group but root's.
    mount("devpts", "devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666")
        .or_else(|_| mount("devpts", "devpts", "/dev/pts", c"mode=620,ptmxmode=666"))?;
    let links = [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")];
    links.iter().try_for_each(|(name, number)| {
        symlink(format!("/proc/self/fd{number}"), format!("/dev/{name}")).to("fill /dev")
    })
}

/// Leaves a new agent behind, which answers the request `id`.
pub(crate) fn start_systemd(
    agent: &Agent,
    id: u32,
    only: Option<Vec<String>>,
) -> Result<Infallible> {
    fs::metadata(SYSTEMD).to("find systemd")?;
    let settings = format!("[Journal]\nForwardToSocket={JOURNAL_SOCKET}\nRateLimitBurst=0\n");
    create_folder("/run/systemd/journald.conf.d")?;
    fs::write("/run/systemd/journald.conf.d/store.conf", settings).to("configure the journal")?;
    for (kind, at) in FOR_SYSTEMD {
        // What this kernel lacks, systemd skips too.
        let _ = mount(kind, kind, at, c"");
    }
    container::is_inside().then(container::prepare_for_systemd).transpose()?;
    let mut systemd = Command::new(SYSTEMD);
    if let Some(units) = only {
        let units = units.join(" ");
        let target = format!(
            "[Unit]\nDescription=Early boot\nDefaultDependencies=no\nWants={units}\nAfter={units}\n"
        );
        create_folder("/run/systemd/system")?;
        fs::write(format!("/run/systemd/system/{EARLY}"), target).to("write a unit")?;
        systemd.arg(format!("--unit={EARLY}"));
    }
    // Held to the end, so that no message is cut off.
    let port = agent.link.0.lock().unwrap();
    let mut successor = children::own_program(BESIDE);
    successor.arg(id.to_string()).process_group(0);
    successor.stdin(port.try_clone().to("pass the port on")?).stdout(Stdio::null());
    agent.children.spawn(successor).to("start a new agent")?;
    Err(systemd.arg0("/sbin/init").exec()).to("start systemd")
}

/// The kernel may come from a snapshot, in which the further disks were still empty.
fn read_partitions() {
    const BLKRRPART: libc::Ioctl = 0x125f;
    for disk in ('b'..='z').map_while(|letter| File::open(format!("/dev/vd{letter}")).ok()) {
        // SAFETY: it takes no argument.
        unsafe { libc::ioctl(disk.as_raw_fd(), BLKRRPART) };
    }
}

/// Only the guest can let a read of the host's files be larger than 128 KiB.
fn raise_read_ahead() {
    if let Ok(export) = fs::metadata("/export") {
        let (major, minor) = (rustix::fs::major(export.dev()), rustix::fs::minor(export.dev()));
        let _ = fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), "1024");
    }
}

pub(crate) fn mount(kind: &str, source: &str, at: &str, options: &CStr) -> Result<()> {
    create_folder(at)?;
    rustix::mount::mount(source, at, kind, MountFlags::empty(), options)
        .to(format_args!("mount {kind} on {at}"))
}

/// Packages make their folders in `/run` when they are installed, and expect them at every start.
fn copy_folders(from: &Path, to: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(from)?.flatten() {
        let (metadata, copy) = (entry.metadata()?, to.join(entry.file_name()));
        if metadata.is_dir() {
            fs::create_dir(&copy)?;
            chown(&copy, Some(metadata.uid()), Some(metadata.gid()))?;
            fs::set_permissions(&copy, metadata.permissions())?;
            copy_folders(&entry.path(), &copy)?;
        }
    }
    Ok(())
}

pub(crate) fn create_folder(path: &str) -> Result<()> {
    fs::create_dir_all(path).to(format_args!("create {path}"))
}
