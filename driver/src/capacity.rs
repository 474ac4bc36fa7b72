//! Limits how many test networks run and how many machines boot at once, so that the tests stay
//! within the host's memory and cores.
//!
//! The unit that is limited is the *branch*: one network of machines and one Python process, which
//! run some of a test's scenarios.

mod memory;

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use store_core::{CancellationToken, Result, Store};
use store_vmimage::Manifest;

pub(crate) use self::memory::{ForkHistory, MemoryForecast, MemoryReservation};

/// The most memory that QEMU itself is expected to need besides the guest's RAM.
const QEMU_OVERHEAD_MIB: u64 = 128;
/// An estimate of the memory that a container needs. It is not enforced.
const CONTAINER_MIB: u64 = 64;
/// Nothing announces that another process has freed memory, so a waiting branch looks this often.
const MEMORY_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The user is told about a wait for memory that takes longer than this.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(10);

static RUNNING_BRANCHES: Semaphore = Semaphore::new();
/// Only one branch of a process looks for memory at a time, and the others sleep.
static LOOKING_FOR_MEMORY: Semaphore = Semaphore::new();
static BOOTING_MACHINES: Semaphore = Semaphore::new();

/// Allows one branch of a test, which is one network of machines, to run until this is dropped.
pub(crate) struct BranchPermit {
    pub memory: Mutex<MemoryReservation>,
    _job_slot: CapacityPermit,
}

/// Waits until fewer than `jobs` branches run in this process, and the host has the memory that
/// `forecast` asks for. `on_long_wait` is called with that number of MiB if the memory takes long to come.
pub(crate) fn acquire_branch(
    store: &Store,
    mut forecast: MemoryForecast,
    jobs: usize,
    cancellation: &CancellationToken,
    on_long_wait: impl FnOnce(u64),
) -> Result<BranchPermit> {
    let _job_slot = RUNNING_BRANCHES.acquire(jobs, cancellation)?;
    let _turn = LOOKING_FOR_MEMORY.acquire(1, cancellation)?;
    let start = Instant::now();
    let mut on_long_wait = Some(on_long_wait);
    loop {
        forecast = match MemoryReservation::try_new(store, forecast, memory::available_memory_mib)?
        {
            Ok(reservation) => return Ok(BranchPermit { memory: reservation.into(), _job_slot }),
            Err(forecast) => forecast,
        };
        if let Some(on_long_wait) = on_long_wait.take_if(|_| start.elapsed() > NOTICEABLE_WAIT) {
            on_long_wait(forecast.expected_growth_mib());
        }
        cancellation.sleep(MEMORY_POLL_INTERVAL)?;
    }
}

/// Waits up to `timeout` for a machine's turn to boot. At most two machines for each core boot at a
/// time. If all machines booted at once, each would be too slow for its timeouts.
pub(crate) fn try_acquire_boot(timeout: Duration) -> Option<CapacityPermit> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    BOOTING_MACHINES.try_acquire(2 * cores, timeout)
}

/// Returns the most MiB of the host's memory that a machine is expected to use.
pub(crate) fn memory_limit(manifest: &Manifest) -> u64 {
    if manifest.is_container() {
        CONTAINER_MIB
    } else {
        manifest.hardware.memory_size + QEMU_OVERHEAD_MIB
    }
}

/// Counts how many permits are in use. Each caller passes the limit that applies to it.
struct Semaphore {
    used: Mutex<usize>,
    changed: Condvar,
}

/// A permit of a [`Semaphore`], which is released when this is dropped.
pub(crate) struct CapacityPermit(&'static Semaphore);

impl Semaphore {
    const fn new() -> Self {
        Self { used: Mutex::new(0), changed: Condvar::new() }
    }

    /// Waits until fewer than `limit` permits are in use, or fails when `cancellation` ends the wait.
    fn acquire(
        &'static self,
        limit: usize,
        cancellation: &CancellationToken,
    ) -> Result<CapacityPermit> {
        let _wake_on_cancel = cancellation.on_cancel(|| {
            // With the lock held, the waiter cannot be between its check and its wait.
            let _used = self.used.lock();
            self.changed.notify_all();
        });
        let mut used = self.used.lock();
        while *used >= limit {
            cancellation.check()?;
            self.changed.wait(&mut used);
        }
        *used += 1;
        Ok(CapacityPermit(self))
    }

    /// Waits up to `timeout` until fewer than `limit` permits are in use.
    fn try_acquire(&'static self, limit: usize, timeout: Duration) -> Option<CapacityPermit> {
        let mut used = self.used.lock();
        self.changed.wait_while_for(&mut used, |used| *used >= limit, timeout);
        if *used >= limit {
            return None;
        }
        *used += 1;
        Some(CapacityPermit(self))
    }
}

impl Drop for CapacityPermit {
    fn drop(&mut self) {
        *self.0.used.lock() -= 1;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use store_core::ErrorKind;

    use super::*;

    #[test]
    fn no_more_permits_than_the_limit_are_given_out() {
        static SEMAPHORE: Semaphore = Semaphore::new();
        let try_acquire = || SEMAPHORE.try_acquire(2, Duration::ZERO);
        let permits = [try_acquire().unwrap(), try_acquire().unwrap()];
        assert!(try_acquire().is_none());
        drop(permits);
        assert!(try_acquire().is_some());
    }

    #[test]
    fn releasing_a_permit_wakes_a_waiter() {
        static SEMAPHORE: Semaphore = Semaphore::new();
        let acquire = || SEMAPHORE.acquire(1, &CancellationToken::new());
        let permit = acquire().unwrap();
        let waiter = thread::spawn(acquire);
        drop(permit);
        assert!(waiter.join().unwrap().is_ok());
    }

    #[test]
    fn cancellation_wakes_a_waiter() {
        static SEMAPHORE: Semaphore = Semaphore::new();
        let cancellation = CancellationToken::new();
        let _permit = SEMAPHORE.acquire(1, &cancellation).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| SEMAPHORE.acquire(1, &cancellation));
            cancellation.cancel();
            assert_eq!(waiter.join().unwrap().err().unwrap().kind, ErrorKind::Cancelled);
        });
    }
}
