//! Keeps what runs at once, in the whole process, within the host's memory and cores.

use std::sync::{LazyLock, Mutex};
use std::{fs, thread};

use store_core::Result;

use crate::held;
use crate::network::TICK;

/// What QEMU itself takes beside a guest's RAM, in MiB.
pub(crate) const OVERHEAD: u64 = 128;
/// What a container is taken to need. Nothing holds it to that.
pub(crate) const CONTAINER: u64 = 64;

static TESTS: Mutex<u64> = Mutex::new(0);
static MEMORY: Mutex<u64> = Mutex::new(0);
static BOOTS: Mutex<u64> = Mutex::new(0);
static AVAILABLE: LazyLock<u64> = LazyLock::new(available_memory);

/// A share of something, which is given back when this is dropped.
pub(crate) struct Share(&'static Mutex<u64>, u64);

/// Waits for room for a test whose machines may take this many MiB.
pub(crate) fn test(memory: u64, jobs: usize, check: impl Fn() -> Result<()>) -> Result<[Share; 2]> {
    Ok([take(&TESTS, 1, jobs as u64, &check)?, take(&MEMORY, memory, *AVAILABLE, &check)?])
}

/// Waits for a machine's turn to boot. With all at once, each would take too long for its timeouts.
pub(crate) fn boot(check: impl Fn() -> Result<()>) -> Result<Share> {
    take(&BOOTS, 1, 2 * thread::available_parallelism().map_or(1, usize::from) as u64, &check)
}

/// What is too large by itself gets in alone.
fn take(
    used: &'static Mutex<u64>,
    amount: u64,
    limit: u64,
    check: &dyn Fn() -> Result<()>,
) -> Result<Share> {
    loop {
        let mut now = held(used);
        if *now == 0 || *now + amount <= limit {
            *now += amount;
            return Ok(Share(used, amount));
        }
        drop(now);
        check()?;
        thread::sleep(TICK);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        *held(self.0) -= self.1;
    }
}

/// In MiB: what the kernel could provide, within the limit of every control group above us.
fn available_memory() -> u64 {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let (host, groups) = (read("/proc/meminfo"), read("/proc/self/cgroup"));
    let host = host.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let host = host.and_then(|kib| kib.split_whitespace().next()?.parse::<u64>().ok());
    let group = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let limits = std::path::Path::new(group).ancestors().filter_map(|group| {
        read(&format!("/sys/fs/cgroup{}/memory.max", group.display())).trim().parse::<u64>().ok()
    });
    limits.map(|bytes| bytes >> 20).chain(host.map(|kib| kib >> 10)).min().unwrap_or(u64::MAX)
}
