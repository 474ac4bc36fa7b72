//! The parts of a machine's boot that are specific to containers. The agent, which is our program
//! inside each machine, runs them as the container's process 1.
//!
//! The *supervisor* is the process on the host that owns one container's mounts and starts each of
//! its boots. The boot starts from the mounts that `supervisor/rootfs.rs` has prepared: `/merged`
//! is an overlay of the writable disk over the root file system, and `/host` is the host's root.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags};
use rustix::net::{AddressFamily, SocketType};

use crate::mounts::{self, create_directory, mount};
use crate::{OperationContext, Result};

/// The devices that are bind-mounted from the host, because a user namespace may not create device
/// nodes. They keep the host's modes, and any that the host lacks are skipped.
const DEVICES: [&str; 8] = ["null", "zero", "full", "random", "urandom", "tty", "fuse", "net/tun"];
/// The IPv4 settings that a new network namespace copies from the host. They are reset to zero, as
/// in a freshly booted kernel.
const INHERITED_SYSCTLS: [&str; 3] = ["ip_forward", "conf/all/rp_filter", "conf/default/rp_filter"];

/// Switches to the container's root file system, and fills its `/dev`. With `shows_layers`, the two
/// layers of the root's overlay are also mounted separately, so that the agent can track which
/// files change. With `keeps_run`, `/run` is not a tmpfs.
pub(crate) fn enter_root(shows_layers: bool, keeps_run: bool) -> Result<()> {
    // The kernel locks mounts that were inherited from the supervisor's user namespace, and
    // `pivot_root` refuses a locked mount. A new bind mount is not locked.
    rustix::mount::mount_bind("/merged", "/new").context("mount the root")?;
    mounts::mount_before_switch("/merged", shows_layers, keeps_run)?;
    let restricted = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // Since `/sys` is read-only, udev does not start.
    for (kind, mount_point, flags) in
        [("proc", "/new/proc", restricted), ("sysfs", "/new/sys", restricted | MountFlags::RDONLY)]
    {
        rustix::mount::mount(kind, mount_point, kind, flags, None).context(format_args!(
            "mount {kind}, which the kernel refuses if parts of the host's {kind} are hidden, as in Docker"
        ))?;
    }
    mount("tmpfs", "tmpfs", "/new/dev", c"mode=755")?;
    create_directory("/new/dev/net")?;
    // The supervisor passes the path of the console's terminal as the first argument.
    let console = std::env::args().nth(1).unwrap_or_default();
    let devices = DEVICES.map(|name| (format!("/host/dev/{name}"), name));
    let consoles = ["console", "ttyS0"].map(|name| (console.clone(), name));
    for (source, name) in devices.iter().chain(&consoles) {
        if Path::new(source).exists() {
            let target = format!("/new/dev/{name}");
            let operation = format_args!("create /dev/{name}");
            let _mount_point = File::create_new(&target).context(operation)?;
            rustix::mount::mount_bind(source, &target).context(operation)?;
        }
    }
    // `pivot_root(".", ".")` stacks the old root on top of the new one, where it can be unmounted.
    rustix::process::chdir("/new")
        .and_then(|()| rustix::process::pivot_root(".", "."))
        .and_then(|()| rustix::mount::unmount(".", UnmountFlags::DETACH))
        .context("change the root")?;
    mounts::mount_after_switch(keeps_run)?;
    std::os::unix::fs::symlink("pts/ptmx", "/dev/ptmx").context("fill /dev")?;
    new_boot_id().context("make a boot ID")?;
    for setting in INHERITED_SYSCTLS {
        let _ = fs::write(format!("/proc/sys/net/ipv4/{setting}"), "0");
    }
    for number in 0.. {
        let name = format!("eth{number}");
        if !Path::new("/sys/class/net").join(&name).exists() {
            break;
        }
        disable_offloads(&name).context(format_args!("turn the offloads of {name} off"))?;
    }
    Ok(())
}

/// Sets up what systemd needs in a container, and cannot set up itself.
pub(crate) fn prepare_for_systemd() -> Result<()> {
    // The kernel refuses Debian's default for `ping_group_range`, which includes groups that the
    // container does not have.
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", "0 65535");
    mount("cgroup2", "cgroup2", "/sys/fs/cgroup", c"")
}

/// Covers the host's boot ID with a random one, so that each boot of the container has its own.
fn new_boot_id() -> io::Result<()> {
    let mut id = String::new();
    File::open("/proc/sys/kernel/random/uuid")?.read_to_string(&mut id)?;
    fs::write("/run/store/boot-id", id)?;
    Ok(rustix::mount::mount_bind("/run/store/boot-id", "/proc/sys/kernel/random/boot_id")?)
}

/// Makes a veth interface send complete Ethernet frames. By default, it leaves checksums and the
/// segmentation of large packets to the receiving kernel. Turning checksum offload off also turns
/// segmentation offload off.
fn disable_offloads(interface: &str) -> io::Result<()> {
    const ETHTOOL_STXCSUM: u32 = 0x17;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut setting = [ETHTOOL_STXCSUM, 0];
    // SAFETY: all zeros are a valid request, and its data is an `ethtool_value` that outlives the call.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (slot, byte) in request.ifr_name.iter_mut().zip(interface.bytes()) {
            *slot = byte as _;
        }
        request.ifr_ifru.ifru_data = setting.as_mut_ptr().cast();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &request)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
