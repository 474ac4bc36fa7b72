//! The wall clock of a network of machines.
//!
//! It is the host's clock, except that it stands still while the machines are paused for a
//! snapshot. A restored network goes on from the time at which it was saved.

use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

/// A clock that can be stopped and set. All its times are durations since the Unix epoch.
pub(crate) struct NetworkClock(Mutex<ClockReading>);

struct ClockReading {
    time: Duration,
    /// The instant at which the clock showed `time`, or `None` while the clock is stopped.
    running_since: Option<Instant>,
}

impl NetworkClock {
    /// Creates a running clock that shows the host's time.
    pub(crate) fn from_host() -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Mutex::new(ClockReading { time, running_since: Some(Instant::now()) }))
    }

    pub(crate) fn now(&self) -> Duration {
        let reading = self.0.lock();
        reading.time + reading.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn stop_at(&self, time: Duration) {
        *self.0.lock() = ClockReading { time, running_since: None };
    }

    /// Lets a stopped clock run on. It has no effect on a running clock.
    pub(crate) fn start(&self) {
        self.0.lock().running_since.get_or_insert_with(Instant::now);
    }
}
