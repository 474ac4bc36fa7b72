//! Moves the clock of a machine that booted long ago, without setting off its calendar timers.
//!
//! systemd counts a timer's next time from its start. So those that would be overdue are stopped,
//! and started again at the new time.

use std::fs::File;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use crate::bus::ask;
use crate::{Result, system};

/// A timer may be so late, as it is when it falls due while the snapshot is taken.
const MOMENT: Duration = Duration::from_secs(2);

/// The calendar timers, each with its next time.
#[derive(Default)]
pub(crate) struct Timers(Mutex<Vec<(String, Duration)>>);

impl Timers {
    /// Asks systemd now, so that most restores need not.
    pub(crate) fn note(&self, timers: &[String]) -> Result<()> {
        let mut known = self.0.lock().unwrap();
        ask(|bus| {
            // A transient timer would be gone once it is stopped.
            let transient = Path::new("/run/systemd/transient");
            for timer in timers.iter().filter(|timer| !transient.join(timer).exists()) {
                known.extend(bus.next_elapse(timer)?.map(|time| (timer.clone(), time)));
            }
            Ok(Ok(()))
        })
    }

    pub(crate) fn skip(&self, from: Duration, to: Duration) -> Result<()> {
        let now =
            || (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + to).saturating_sub(from);
        let mut overdue = std::mem::take(&mut *self.0.lock().unwrap());
        overdue.retain(|(_, due)| (*due <= now() || to < from) && to.abs_diff(from) > MOMENT);
        for (timer, _) in &overdue {
            // A timer may refuse to be stopped by hand.
            let _ = ask(|bus| bus.call("StopUnit", &[timer, "ignore-dependencies"]));
            while ask(|bus| bus.unit(timer))?.has_job {}
        }
        system::set_clock(now())?;
        for (timer, _) in &overdue {
            // With `Persistent=`, this file's time is that of the last run.
            let stamp = File::open(format!("/var/lib/systemd/timers/stamp-{timer}"));
            let _ = stamp.and_then(|stamp| stamp.set_modified(SystemTime::now()));
            let _ = ask(|bus| bus.call("StartUnit", &[timer, "ignore-requirements"]));
            while ask(|bus| bus.unit(timer))?.has_job {}
        }
        Ok(())
    }
}
