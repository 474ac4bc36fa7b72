//! Starts the kernel's OOM killer when a virtual machine (a *guest*) is out of memory and thrashes.
//!
//! The kernel starts the OOM killer only once it can reclaim nothing. It can nearly always reclaim
//! the pages that hold the code of running programs. Those programs then read their code again,
//! from the root file system that the host serves. So a guest whose RAM is full can spend minutes
//! on page faults, and the slower the host is, the longer that lasts.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// How long a guest has to thrash before a process is killed.
const THRASHING_TIMEOUT: Duration = Duration::from_secs(3);
/// How many times over a guest has to read its page cache again before a process is killed. This
/// spares a program that is only being loaded once more, however long that takes on a busy host.
const CACHE_TURNOVERS: u64 = 3;
/// Memory counts as exhausted when less than this percentage of it, or less than [`TINY_KIB`], is
/// available.
const EXHAUSTED_PERCENT: u64 = 2;
/// A page cache below this size cannot hold the code of even a small program.
const TINY_KIB: u64 = 4 << 10;
/// The minimum percentage of its time that a thrashing guest spends waiting for memory.
const STALLED_PERCENT: u32 = 50;
/// Replaces [`STALLED_PERCENT`] when the page cache is tiny. Under emulation, most of the time then
/// goes into translating the code that was read again, which the kernel does not count as waiting.
const STALLED_PERCENT_WITH_TINY_CACHE: u32 = 20;
const PAGE_KIB: u64 = 4;

/// The kernel files that the watchdog uses. They stay open, because opening a file needs memory.
struct MemoryWatchdog {
    meminfo: File,
    vmstat: File,
    pressure: File,
    sysrq: File,
}

/// The guest's memory statistics at one moment.
#[derive(Clone, Copy)]
struct MemorySample {
    time: Instant,
    is_exhausted: bool,
    cache_kib: u64,
    /// For how long, since the boot, some task has been waiting for memory.
    stalled: Duration,
    /// How much has been evicted from the page cache and then read again, since the boot.
    refaulted_kib: u64,
}

/// Starts the watchdog's thread. A kernel without pressure stall information or without SysRq is
/// left to its own OOM killer.
pub(crate) fn start_watchdog() {
    if let Ok(watchdog) = MemoryWatchdog::open() {
        thread::spawn(move || watchdog.run());
    }
}

impl MemoryWatchdog {
    fn open() -> io::Result<Self> {
        Ok(Self {
            meminfo: File::open("/proc/meminfo")?,
            vmstat: File::open("/proc/vmstat")?,
            pressure: File::open("/proc/pressure/memory")?,
            sysrq: File::options().write(true).open("/proc/sysrq-trigger")?,
        })
    }

    fn run(mut self) {
        // The last sample before the guest began to stall.
        let mut start = self.sample();
        loop {
            // The decision depends on counters, which have to be sampled.
            thread::sleep(SAMPLE_INTERVAL);
            // Under emulation, a whole sample would be most of an idle guest's work. So none is taken
            // while no task has waited for memory.
            if let Some(since) = &mut start
                && self.total_stall() == Some(since.stalled)
            {
                since.time = Instant::now();
                continue;
            }
            let Some(now) = self.sample() else { continue };
            match start {
                Some(since) if now.is_stalled_since(&since) => {
                    if now.has_thrashed_since(&since) {
                        // The SysRq key `f` runs the OOM killer. The kernel chooses the victim, and
                        // names it on the console.
                        let _ = self.sysrq.write_all(b"f");
                        start = None;
                    }
                }
                _ => start = Some(now),
            }
        }
    }

    /// Returns for how long, since the boot, some task has been waiting for memory.
    fn total_stall(&self) -> Option<Duration> {
        let [microseconds] = read_numbers(&self.pressure, ["total="])?;
        Some(Duration::from_micros(microseconds))
    }

    fn sample(&self) -> Option<MemorySample> {
        let labels =
            ["MemTotal:", "MemAvailable:", "SwapFree:", "Active(file):", "Inactive(file):"];
        let [total, available, free_swap, active, inactive] = read_numbers(&self.meminfo, labels)?;
        let [refaulted_pages] = read_numbers(&self.vmstat, ["workingset_refault_file"])?;
        Some(MemorySample {
            time: Instant::now(),
            is_exhausted: available + free_swap < TINY_KIB.max(total * EXHAUSTED_PERCENT / 100),
            cache_kib: active + inactive,
            stalled: self.total_stall()?,
            refaulted_kib: refaulted_pages * PAGE_KIB,
        })
    }
}

impl MemorySample {
    /// Returns whether memory is exhausted, and tasks have waited for it for much of the time since
    /// `start`.
    fn is_stalled_since(&self, start: &Self) -> bool {
        let percent = if self.cache_kib < TINY_KIB {
            STALLED_PERCENT_WITH_TINY_CACHE
        } else {
            STALLED_PERCENT
        };
        let stalled = self.stalled.saturating_sub(start.stalled);
        self.is_exhausted && stalled * 100 >= (self.time - start.time) * percent
    }

    /// Returns whether a stall has lasted long enough, and reread enough, to justify killing a
    /// process.
    fn has_thrashed_since(&self, start: &Self) -> bool {
        let refaulted_kib = self.refaulted_kib.saturating_sub(start.refaulted_kib);
        self.time - start.time >= THRASHING_TIMEOUT
            && refaulted_kib >= CACHE_TURNOVERS * self.cache_kib
    }
}

/// Returns the number after the first occurrence of each label in a file of `/proc`. It allocates
/// no memory.
fn read_numbers<const N: usize>(file: &File, labels: [&str; N]) -> Option<[u64; N]> {
    let mut buffer = [0; 4096];
    let length = file.read_at(&mut buffer, 0).ok()?;
    let text = str::from_utf8(&buffer[..length]).ok()?;
    let mut numbers = [0; N];
    for (number, label) in numbers.iter_mut().zip(labels) {
        *number = text.split_once(label)?.1.split_whitespace().next()?.parse().ok()?;
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thrashing_needs_a_long_stall_and_repeated_rereading() {
        let start = MemorySample {
            time: Instant::now(),
            is_exhausted: true,
            cache_kib: 10_000,
            stalled: Duration::ZERO,
            refaulted_kib: 0,
        };
        let now = MemorySample {
            time: start.time + Duration::from_secs(4),
            stalled: Duration::from_secs(2),
            refaulted_kib: 30_000,
            ..start
        };
        assert!(now.is_stalled_since(&start) && now.has_thrashed_since(&start));
        assert!(!MemorySample { is_exhausted: false, ..now }.is_stalled_since(&start));
        assert!(!MemorySample { stalled: Duration::from_secs(1), ..now }.is_stalled_since(&start));
        assert!(!MemorySample { refaulted_kib: 29_999, ..now }.has_thrashed_since(&start));
    }
}
