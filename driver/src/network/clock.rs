//! The time of a network. It is the host's, less all the time for which the network was frozen.

use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use crate::held;

/// Since the epoch, at that instant.
pub(crate) struct Clock(Mutex<(Duration, Option<Instant>)>);

impl Default for Clock {
    fn default() -> Self {
        Self(Mutex::new((
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            Some(Instant::now()),
        )))
    }
}

impl Clock {
    pub(crate) fn now(&self) -> Duration {
        let (time, since) = *held(&self.0);
        time + since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn stop_at(&self, time: Duration) {
        *held(&self.0) = (time, None);
    }

    pub(super) fn start(&self) {
        held(&self.0).1.get_or_insert_with(Instant::now);
    }
}
