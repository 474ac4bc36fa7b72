//! Limits how many test networks run and how many machines boot at once, so that all tests of this
//! process together stay within the host's memory and cores.
//!
//! The unit that is limited is the *branch*: one network of machines and one Python process, which
//! run some of a test's scenarios.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use parking_lot::{Condvar, Mutex};
use store_core::{CancellationToken, Result};
use store_vmimage::Manifest;

/// The memory that QEMU itself needs besides the guest's RAM.
const QEMU_OVERHEAD_MIB: u64 = 128;
/// An estimate of the memory that a container needs. It is not enforced.
const CONTAINER_MIB: u64 = 64;

static RUNNING_BRANCHES: WeightedSemaphore = WeightedSemaphore::new();
static RESERVED_MEMORY_MIB: WeightedSemaphore = WeightedSemaphore::new();
static BOOTING_MACHINES: WeightedSemaphore = WeightedSemaphore::new();
/// Is measured once, before the first machine starts.
static AVAILABLE_MEMORY_MIB: LazyLock<u64> = LazyLock::new(available_memory_mib);

/// Allows one branch of a test, which is one network of machines, to run until this is dropped.
pub(crate) struct BranchPermit {
    _job_slot: CapacityPermit,
    _memory: CapacityPermit,
}

/// Waits until fewer than `jobs` branches run, and the host has `memory_mib` to spare.
pub(crate) fn acquire_branch(
    memory_mib: u64,
    jobs: usize,
    cancellation: &CancellationToken,
) -> Result<BranchPermit> {
    Ok(BranchPermit {
        _job_slot: RUNNING_BRANCHES.acquire(1, jobs as u64, cancellation)?,
        _memory: RESERVED_MEMORY_MIB.acquire(memory_mib, *AVAILABLE_MEMORY_MIB, cancellation)?,
    })
}

/// Waits up to `timeout` for a machine's turn to boot. At most two machines for each core boot at a
/// time. If all machines booted at once, each would be too slow for its timeouts.
pub(crate) fn try_acquire_boot(timeout: Duration) -> Option<CapacityPermit> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    BOOTING_MACHINES.try_acquire(1, 2 * cores as u64, timeout)
}

/// Returns how many MiB of the host's memory to reserve for a machine.
pub(crate) fn memory_needed(manifest: &Manifest) -> u64 {
    if manifest.is_container() {
        CONTAINER_MIB
    } else {
        manifest.hardware.memory_size + QEMU_OVERHEAD_MIB
    }
}

/// Counts how much of a resource is in use. Each caller passes the limit that applies to it.
struct WeightedSemaphore {
    used: Mutex<u64>,
    changed: Condvar,
}

/// An amount of a resource, which is released when this is dropped.
pub(crate) struct CapacityPermit {
    semaphore: &'static WeightedSemaphore,
    amount: u64,
}

impl WeightedSemaphore {
    const fn new() -> Self {
        Self { used: Mutex::new(0), changed: Condvar::new() }
    }

    /// Waits until `amount` fits within `limit`, or fails when `cancellation` ends the wait.
    fn acquire(
        &'static self,
        amount: u64,
        limit: u64,
        cancellation: &CancellationToken,
    ) -> Result<CapacityPermit> {
        let _wake_on_cancel = cancellation.on_cancel(|| {
            // With the lock held, the waiter cannot be between its check and its wait.
            let _used = self.used.lock();
            self.changed.notify_all();
        });
        let mut used = self.used.lock();
        while !fits(*used, amount, limit) {
            cancellation.check()?;
            self.changed.wait(&mut used);
        }
        *used += amount;
        Ok(CapacityPermit { semaphore: self, amount })
    }

    /// Waits up to `timeout` until `amount` fits within `limit`.
    fn try_acquire(
        &'static self,
        amount: u64,
        limit: u64,
        timeout: Duration,
    ) -> Option<CapacityPermit> {
        let mut used = self.used.lock();
        self.changed.wait_while_for(&mut used, |used| !fits(*used, amount, limit), timeout);
        if !fits(*used, amount, limit) {
            return None;
        }
        *used += amount;
        Some(CapacityPermit { semaphore: self, amount })
    }
}

/// Returns whether `amount` may be taken. An amount that exceeds the limit by itself is allowed
/// when nothing else is in use, because its caller would otherwise wait for ever.
fn fits(used: u64, amount: u64, limit: u64) -> bool {
    used == 0 || used + amount <= limit
}

impl Drop for CapacityPermit {
    fn drop(&mut self) {
        *self.semaphore.used.lock() -= self.amount;
        self.semaphore.changed.notify_all();
    }
}

fn available_memory_mib() -> u64 {
    available_memory_from(|path| fs::read_to_string(path).unwrap_or_default())
}

/// Returns the MiB that the kernel could provide, within the limits of this process's control group
/// and of all its ancestors. `read_file` returns an empty text for a missing file.
fn available_memory_from(read_file: impl Fn(&str) -> String) -> u64 {
    let meminfo = read_file("/proc/meminfo");
    let available_kib = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))
        .and_then(|value| value.split_whitespace().next()?.parse::<u64>().ok());
    let mut available_mib = available_kib.map_or(u64::MAX, |kib| kib >> 10);

    let cgroups = read_file("/proc/self/cgroup");
    let own_cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    for cgroup in Path::new(own_cgroup).ancestors() {
        let limit = read_file(&format!("/sys/fs/cgroup{}/memory.max", cgroup.display()));
        if let Ok(bytes) = limit.trim().parse::<u64>() {
            available_mib = available_mib.min(bytes >> 20);
        }
    }
    available_mib
}

#[cfg(test)]
mod tests {
    use store_core::ErrorKind;

    use super::*;

    #[test]
    fn permits_add_up_to_the_limit_and_an_oversized_one_runs_alone() {
        static SEMAPHORE: WeightedSemaphore = WeightedSemaphore::new();
        let try_acquire = |amount| SEMAPHORE.try_acquire(amount, 10, Duration::ZERO);
        let permits = [try_acquire(6).unwrap(), try_acquire(4).unwrap()];
        assert!(try_acquire(1).is_none());
        drop(permits);
        let _oversized = try_acquire(50).unwrap();
        assert!(try_acquire(1).is_none());
    }

    #[test]
    fn releasing_a_permit_wakes_a_waiter() {
        static SEMAPHORE: WeightedSemaphore = WeightedSemaphore::new();
        let acquire = || SEMAPHORE.acquire(1, 1, &CancellationToken::new());
        let permit = acquire().unwrap();
        let waiter = thread::spawn(acquire);
        drop(permit);
        assert!(waiter.join().unwrap().is_ok());
    }

    #[test]
    fn cancellation_wakes_a_waiter() {
        static SEMAPHORE: WeightedSemaphore = WeightedSemaphore::new();
        let cancellation = CancellationToken::new();
        let _permit = SEMAPHORE.acquire(1, 1, &cancellation).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| SEMAPHORE.acquire(1, 1, &cancellation));
            cancellation.cancel();
            assert_eq!(waiter.join().unwrap().err().unwrap().kind, ErrorKind::Cancelled);
        });
    }

    #[test]
    fn the_limit_of_a_parent_cgroup_counts() {
        let read_file = |path: &str| {
            let text = match path {
                "/proc/meminfo" => "MemTotal: 9999999 kB\nMemAvailable:   4194304 kB\n",
                "/proc/self/cgroup" => "0::/outer/inner\n",
                "/sys/fs/cgroup/outer/inner/memory.max" => "max\n",
                "/sys/fs/cgroup/outer/memory.max" => "1073741824\n",
                _ => "",
            };
            text.to_owned()
        };
        assert_eq!(available_memory_from(read_file), 1024);
        assert_eq!(available_memory_from(|_| String::new()), u64::MAX);
    }
}
