//! What the agent does differently as the first process of a container. `keeper/stage.rs` has the
//! mounts that it starts from.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags};
use rustix::net::{AddressFamily, SocketType};

use crate::boot::{self, create_folder, mount};
use crate::{Context, Result};

/// The variable by which systemd too knows that it is in a container.
pub(crate) const MARK: &str = "container";

/// The host's, with the host's modes. Those that it lacks are left out.
const DEVICES: [&str; 8] = ["null", "zero", "full", "random", "urandom", "tty", "fuse", "net/tun"];
/// A new network starts with the host's values of these, and a kernel with zeros.
const INHERITED: [&str; 3] = ["ip_forward", "conf/all/rp_filter", "conf/default/rp_filter"];

pub(crate) fn is_inside() -> bool {
    std::env::var_os(MARK).is_some()
}

pub(crate) fn enter_root(shows_layers: bool) -> Result<()> {
    // A mount that the keeper has made is locked, and cannot become the root.
    rustix::mount::mount_bind("/merged", "/new").to("mount the root")?;
    boot::furnish("/merged", shows_layers)?;
    let plain = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // Since `/sys` is read-only, udev does not start.
    for (kind, at, flags) in
        [("proc", "/new/proc", plain), ("sysfs", "/new/sys", plain | MountFlags::RDONLY)]
    {
        rustix::mount::mount(kind, at, kind, flags, None).to(format_args!(
            "mount {kind}, which a host refuses if it hides parts of its own, as Docker does"
        ))?;
    }
    mount("tmpfs", "tmpfs", "/new/dev", c"mode=755")?;
    create_folder("/new/dev/net")?;
    let console = std::env::args().nth(1).unwrap_or_default();
    let devices = DEVICES.map(|name| (format!("/host/dev/{name}"), name));
    let consoles = ["console", "ttyS0"].map(|name| (console.clone(), name));
    for (from, name) in devices.iter().chain(&consoles).filter(|it| Path::new(&it.0).exists()) {
        let to = format!("/new/dev/{name}");
        let bind = |_| Ok(rustix::mount::mount_bind(from, &to)?);
        File::create_new(&to).and_then(bind).to(format_args!("create /dev/{name}"))?;
    }
    // This stacks the old root on the new one, from where it is unmounted.
    rustix::process::chdir("/new")
        .and_then(|()| rustix::process::pivot_root(".", "."))
        .and_then(|()| rustix::mount::unmount(".", UnmountFlags::DETACH))
        .to("change the root")?;
    boot::settle()?;
    std::os::unix::fs::symlink("pts/ptmx", "/dev/ptmx").to("fill /dev")?;
    new_boot_id().to("make a boot ID")?;
    INHERITED.iter().for_each(|it| _ = fs::write(format!("/proc/sys/net/ipv4/{it}"), "0"));
    let cards = (0..).map(|number| format!("eth{number}"));
    cards.take_while(|name| Path::new("/sys/class/net").join(name).exists()).try_for_each(|name| {
        complete_frames(&name).to(format_args!("turn the offloads of {name} off"))
    })
}

pub(crate) fn prepare_for_systemd() -> Result<()> {
    // Debian's own range has groups that a container lacks, and so is refused.
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", "0 65535");
    mount("cgroup2", "cgroup2", "/sys/fs/cgroup", c"")
}

fn new_boot_id() -> io::Result<()> {
    let mut id = String::new();
    File::open("/proc/sys/kernel/random/uuid")?.read_to_string(&mut id)?;
    fs::write("/run/store/boot-id", id)?;
    Ok(rustix::mount::mount_bind("/run/store/boot-id", "/proc/sys/kernel/random/boot_id")?)
}

/// A veth card leaves checksums and the cutting of large packets to the kernel at its other end.
/// Without the first, it does neither.
fn complete_frames(card: &str) -> io::Result<()> {
    const ETHTOOL_STXCSUM: u32 = 0x17;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut setting = [ETHTOOL_STXCSUM, 0];
    // SAFETY: all zeros are a valid request, and its data is an `ethtool_value` that outlives the call.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(card.bytes()).for_each(|(to, byte)| *to = byte as _);
        request.ifr_ifru.ifru_data = setting.as_mut_ptr().cast();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &request)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
