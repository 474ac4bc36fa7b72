//! Small queries and operations on the machine: its kind, clock, random number generator, file
//! systems and processes.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests. A *guest* is a machine that runs as a QEMU virtual machine, as
//! opposed to a container.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::time::{ClockId, Timespec};

use crate::{OperationContext, Result};

/// The environment variable that marks a container's init process. systemd checks the same
/// variable.
pub(crate) const CONTAINER_VARIABLE: &str = "container";

/// The ioctl of random(4) that adds bytes to the entropy pool.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
/// The ioctl of random(4) that reseeds the generator from the pool.
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// The kernel's `struct rand_pool_info`, with 32 bytes of entropy.
#[repr(C)]
struct PoolInfo {
    bits: libc::c_int,
    size: libc::c_int,
    bytes: [u8; 32],
}

/// Returns whether the machine is a container, and not a guest.
pub(crate) fn is_container() -> bool {
    std::env::var_os(CONTAINER_VARIABLE).is_some()
}

/// Returns whether systemd is running. The agent is process 1 unless it has handed that over to
/// systemd.
pub(crate) fn has_systemd() -> bool {
    std::process::id() != 1
}

/// Sets the wall clock to this time since the epoch.
pub(crate) fn set_clock(now: Duration) -> Result<()> {
    let now = Timespec::try_from(now).context("read the time")?;
    rustix::time::clock_settime(ClockId::Realtime, now).context("set the clock")
}

/// Makes the kernel's random numbers depend on `entropy` from now on.
pub(crate) fn reseed(entropy: [u8; 32]) -> Result<()> {
    let random = File::open("/dev/urandom").context("open /dev/urandom")?;
    let info = PoolInfo { bits: 256, size: 32, bytes: entropy };
    // Added entropy changes no output until the generator is reseeded, so the second ioctl forces a
    // reseed.
    //
    // SAFETY: `info` has as many bytes as its `size` says, and the second ioctl takes no argument.
    let failed = unsafe {
        libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &info) != 0
            || libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) != 0
    };
    if failed { Err(io::Error::last_os_error()).context("reseed the kernel") } else { Ok(()) }
}

/// Mounts one of the kernel's virtual file systems, and returns its top directory. The mount is
/// attached to no path, so no other process can see it.
pub(crate) fn mount_detached(kind: &str) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

/// Flushes all file systems of a guest. A container skips this: its disk is in memory, and sync(2)
/// would flush all of the host's file systems.
pub(crate) fn sync() {
    if !is_container() {
        rustix::fs::sync();
    }
}

/// Returns the total processor time that the machine has used. In a container, this works only with
/// systemd, because only then does the container have a control group of its own.
pub(crate) fn busy_time() -> Duration {
    let sum_of_first = |count, file| {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.split_whitespace().skip(1).take(count).flat_map(str::parse::<u64>).sum::<u64>()
    };
    if is_container() {
        Duration::from_micros(sum_of_first(1, "/sys/fs/cgroup/cpu.stat"))
    } else {
        // proc_stat(5) starts with the user, nice and system times, in units of 10 ms.
        Duration::from_millis(10 * sum_of_first(3, "/proc/stat"))
    }
}

/// Lists all processes. Each has its ID, and the fields of proc_pid_stat(5) that follow its name.
pub(crate) fn processes() -> impl Iterator<Item = (u32, String)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read(entry.path().join("stat")).ok()?;
        Some((id, String::from_utf8_lossy(&status).rsplit_once(") ")?.1.to_owned()))
    })
}

/// Gives the calling thread the highest priority among ordinary threads, or takes that away again. New
/// threads and processes do not inherit it. In a container, this is not permitted and does nothing.
///
/// Right after a restore, systemd and its services all react to the jump of the clock. The agent's short
/// answers would otherwise have to share the processor with them.
pub(crate) fn set_urgent(is_urgent: bool) {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call only reads `parameters`. The ID 0 stands for the calling thread.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK, &parameters)
    };
    let _ = rustix::process::setpriority_process(None, if is_urgent { -20 } else { 0 });
}

/// Waits until no other thread has work to do, but at most for `timeout`.
pub(crate) fn wait_until_idle(timeout: Duration) {
    let start_time = Instant::now();
    while !is_idle() && start_time.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns whether no thread other than the caller has work to do.
pub(crate) fn is_idle() -> bool {
    if !is_container() {
        // The fourth field of proc_loadavg(5) starts with the number of runnable threads.
        return fs::read_to_string("/proc/loadavg").is_ok_and(|loadavg| loadavg.contains(" 1/"));
    }
    // A container's `/proc/loadavg` describes the host, so the state of each thread is checked
    // instead.
    let others = processes().filter(|(id, _)| *id != std::process::id());
    let mut threads = others.flat_map(|(id, _)| fs::read_dir(format!("/proc/{id}/task"))).flatten();
    !threads.any(|thread| {
        let status =
            thread.and_then(|entry| fs::read(entry.path().join("stat"))).unwrap_or_default();
        let after_name = status.rsplit(|byte| *byte == b')').next().unwrap_or_default();
        matches!(after_name, [_, b'R' | b'D', ..])
    })
}
