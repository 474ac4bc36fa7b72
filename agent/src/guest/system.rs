//! The kernel's clock and random numbers.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::time::{ClockId, Timespec};

use crate::{Context, Result};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

#[repr(C)]
struct PoolInfo {
    bits: libc::c_int,
    size: libc::c_int,
    bytes: [u8; 32],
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
