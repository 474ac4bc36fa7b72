//! What the agent asks of the kernel: its clock, random numbers, file systems and processes.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::time::{ClockId, Timespec};

use crate::{Context, Result, container};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

#[repr(C)]
struct PoolInfo {
    bits: libc::c_int,
    size: libc::c_int,
    bytes: [u8; 32],
}

/// The agent is the first process, unless systemd is.
pub(crate) fn has_systemd() -> bool {
    std::process::id() != 1
}

pub(crate) fn set_clock(now: Duration) -> Result<()> {
    let now = Timespec::try_from(now).to("read the time")?;
    rustix::time::clock_settime(ClockId::Realtime, now).to("set the clock")
}

pub(crate) fn reseed(entropy: [u8; 32]) -> Result<()> {
    let random = File::open("/dev/urandom").to("open /dev/urandom")?;
    let info = PoolInfo { bits: 256, size: 32, bytes: entropy };
    // New entropy alone changes no output until the generator is next reseeded.
    // SAFETY: `info` is a `rand_pool_info` with as many bytes as it says; the other takes nothing.
    let failed = unsafe {
        libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &info) != 0
            || libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) != 0
    };
    if failed { Err(io::Error::last_os_error()).to("reseed the kernel") } else { Ok(()) }
}

/// The top of one of the kernel's own file systems, in a mount that nobody else sees.
pub(crate) fn mount_apart(kind: &str) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

/// A container's disk is in memory, and its sync would be one of the whole host.
pub(crate) fn sync() {
    if !container::is_inside() {
        rustix::fs::sync();
    }
}

/// How long the processors have worked for a machine with systemd, all together.
pub(crate) fn busy_time() -> Duration {
    let numbers = |file, count| {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.split_whitespace().skip(1).take(count).flat_map(str::parse::<u64>).sum::<u64>()
    };
    match container::is_inside() {
        true => Duration::from_micros(numbers("/sys/fs/cgroup/cpu.stat", 1)),
        // proc_stat(5) gives it in ticks of 10 ms.
        false => Duration::from_millis(10 * numbers("/proc/stat", 3)),
    }
}

/// The ID of each process, with what proc_pid_stat(5) has after its name.
pub(crate) fn processes() -> impl Iterator<Item = (u32, String)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read(entry.path().join("stat")).ok()?;
        Some((id, String::from_utf8_lossy(&status).rsplit_once(") ")?.1.to_owned()))
    })
}

/// Whether nothing but the caller has work to do.
pub(crate) fn is_at_rest() -> bool {
    if !container::is_inside() {
        // proc_loadavg(5): the fourth field starts with the number of threads that can run.
        return fs::read_to_string("/proc/loadavg").is_ok_and(|it| it.contains(" 1/"));
    }
    let others = processes().filter(|(id, _)| *id != std::process::id());
    let mut threads = others.flat_map(|(id, _)| fs::read_dir(format!("/proc/{id}/task"))).flatten();
    !threads.any(|thread| {
        let status = thread.and_then(|it| fs::read(it.path().join("stat"))).unwrap_or_default();
        let after_name = status.rsplit(|byte| *byte == b')').next().unwrap_or_default();
        matches!(after_name, [_, b'R' | b'D', ..])
    })
}
