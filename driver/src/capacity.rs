//! Limits how many test networks run and how many machines boot at once, so that the tests stay
//! within the host's memory and cores.
//!
//! The unit that is limited is the *branch*: one network of machines and one Python process, which run
//! some of a test's scenarios. A branch needs a *turn* to run its *steps*, the pieces of Python that
//! make up a scenario. One more branch than there are turns may exist, so that it can be restored from
//! its snapshot while it waits.

mod memory;
mod turns;

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use store_core::{CancellationToken, Result, Store};
use store_vmimage::Manifest;

pub(crate) use self::memory::{ForkHistory, MemoryForecast, MemoryReservation};
use self::turns::{Ticket, TurnQueue};
use crate::stopwatch::{Stopwatch, StopwatchGuard};

/// The most memory that QEMU itself is expected to need besides the guest's RAM.
const QEMU_OVERHEAD_MIB: u64 = 128;
/// An estimate of the memory that a container needs. It is not enforced.
const CONTAINER_MIB: u64 = 64;
/// Nothing announces that another process has freed memory, so a waiting branch looks this often.
const MEMORY_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The user is told about a wait for memory that takes longer than this.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(10);

/// Counts the branches that exist, including one that is being prepared and has no turn yet.
static BRANCHES: Semaphore = Semaphore::new();
static TURNS: TurnQueue = TurnQueue::new();
/// Only one branch of a process looks for memory at a time, and the others sleep.
static LOOKING_FOR_MEMORY: Semaphore = Semaphore::new();
static BOOTING_MACHINES: Semaphore = Semaphore::new();

/// Allows one branch of a test, which is one network of machines, to exist until this is dropped.
pub(crate) struct BranchPermit {
    pub memory: Mutex<MemoryReservation>,
    pub ticket: Ticket,
    /// The stopwatch for the test's `globalTimeout`.
    stopwatch: Stopwatch,
    /// `None` while the branch waits for its turn.
    stopwatch_guard: Mutex<Option<StopwatchGuard>>,
    _job_slot: CapacityPermit,
}

impl BranchPermit {
    /// Waits until at most `jobs` other branches exist in this process, and the host has the memory that
    /// `forecast` asks for. If that memory takes long to come, `on_long_wait` is called with the MiB that
    /// the branch needs.
    pub(crate) fn acquire(
        store: &Store,
        mut forecast: MemoryForecast,
        jobs: usize,
        stopwatch: &Stopwatch,
        cancellation: &CancellationToken,
        on_long_wait: impl FnOnce(u64),
    ) -> Result<Self> {
        let _job_slot = BRANCHES.acquire(jobs.saturating_add(1), cancellation)?;
        let _looking = LOOKING_FOR_MEMORY.acquire(1, cancellation)?;
        let start = Instant::now();
        let mut on_long_wait = Some(on_long_wait);
        let reservation = loop {
            forecast =
                match MemoryReservation::try_new(store, forecast, memory::available_memory_mib)? {
                    Ok(reservation) => break reservation,
                    Err(forecast) => forecast,
                };
            if let Some(on_long_wait) = on_long_wait.take_if(|_| start.elapsed() > NOTICEABLE_WAIT)
            {
                on_long_wait(forecast.expected_growth_mib());
            }
            cancellation.sleep(MEMORY_POLL_INTERVAL)?;
        };
        Ok(Self {
            memory: reservation.into(),
            ticket: TURNS.take_ticket(jobs),
            stopwatch: stopwatch.clone(),
            stopwatch_guard: Mutex::new(Some(stopwatch.run())),
            _job_slot,
        })
    }

    /// Waits until the branch may run its steps.
    pub(crate) fn wait_for_turn(&self, cancellation: &CancellationToken) -> Result<()> {
        *self.stopwatch_guard.lock() = None;
        self.ticket.wait_for_turn(cancellation)?;
        *self.stopwatch_guard.lock() = Some(self.stopwatch.run());
        Ok(())
    }
}

/// Waits up to `timeout` until one more machine may boot. At most two machines for each core boot at a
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
