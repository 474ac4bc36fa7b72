//! Moves the clock of a machine that was restored from an old snapshot, without firing its systemd
//! calendar timers.
//!
//! systemd computes a timer's next run when the timer starts. So each timer that the jump would
//! make overdue is stopped before the jump, and started again after it.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

use std::fs::File;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use crate::dbus::with_systemd;
use crate::{Result, system};

/// A jump up to this size needs no care. A timer can fire that late anyway, if it falls due while
/// the machine is paused for a snapshot.
const MAX_HARMLESS_JUMP: Duration = Duration::from_secs(2);
/// How long systemd may take to stop and start all timers around one jump. The host waits 60
/// seconds for the whole request, so this is a little shorter, and the host still gets the error.
const RESTART_TIMEOUT: Duration = Duration::from_secs(55);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The name of each calendar timer, and the time of its next run.
#[derive(Default)]
pub(crate) struct Timers(Mutex<Vec<(String, Duration)>>);

impl Timers {
    /// Records when these timers are due. This happens before the snapshot is taken, so that most
    /// restores need not query systemd.
    pub(crate) fn record(&self, timers: &[String]) -> Result<()> {
        let mut known = self.0.lock().unwrap();
        with_systemd(|bus| {
            // Transient timers are skipped, because systemd deletes one when it is stopped.
            let transient = Path::new("/run/systemd/transient");
            for timer in timers.iter().filter(|timer| !transient.join(timer).exists()) {
                if let Some(due) = bus.next_elapse(timer)? {
                    known.push((timer.clone(), due));
                }
            }
            Ok(Ok(()))
        })
    }

    /// Moves the clock by `to - from`.
    pub(crate) fn skip(&self, from: Duration, to: Duration) -> Result<()> {
        let now =
            || (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + to).saturating_sub(from);
        let deadline = Instant::now() + RESTART_TIMEOUT;
        let mut overdue = std::mem::take(&mut *self.0.lock().unwrap());
        overdue.retain(|(_, due)| needs_restart(*due, now(), from, to));
        for (timer, _) in &overdue {
            // This fails for a timer with `RefuseManualStop=`, which then keeps running.
            let _ = with_systemd(|bus| bus.call("StopUnit", &[timer, "ignore-dependencies"]));
            wait_for_job(timer, "stop", deadline)?;
        }
        system::set_clock(now())?;
        for (timer, _) in &overdue {
            // For a timer with `Persistent=`, systemd takes this file's modification time as the
            // last run.
            let stamp = File::open(format!("/var/lib/systemd/timers/stamp-{timer}"));
            let _ = stamp.and_then(|stamp| stamp.set_modified(SystemTime::now()));
            let _ = with_systemd(|bus| bus.call("StartUnit", &[timer, "ignore-requirements"]));
            wait_for_job(timer, "start", deadline)?;
        }
        Ok(())
    }
}

/// Returns whether a timer must be restarted when the clock jumps by `to - from`, which makes the
/// time `now`. After a jump backwards, every timer's next run is too far away.
fn needs_restart(due: Duration, now: Duration, from: Duration, to: Duration) -> bool {
    (due <= now || to < from) && to.abs_diff(from) > MAX_HARMLESS_JUMP
}

/// Waits until systemd has finished starting or stopping the timer, and fails at `deadline`. `verb`
/// is "start" or "stop", for the error.
///
/// The agent's D-Bus client ignores systemd's signals, so this polls. systemd answers queries before it
/// does anything else, and this thread has the higher priority, so without a pause the wait would never end.
fn wait_for_job(timer: &str, verb: &str, deadline: Instant) -> Result<()> {
    while with_systemd(|bus| bus.unit(timer))?.has_job {
        if Instant::now() >= deadline {
            return Err(format!(
                "cannot move the clock after a snapshot: systemd did not {verb} {timer} within \
                 {RESTART_TIMEOUT:?}"
            ));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_is_restarted_if_the_clock_jumps_over_it_or_backwards() {
        let check = |due, from, to| {
            let [due, from, to] = [due, from, to].map(Duration::from_secs);
            needs_restart(due, to, from, to)
        };
        assert!(check(150, 100, 200));
        assert!(check(250, 200, 100));
        assert!(!check(250, 100, 200));
        assert!(!check(101, 100, 102));
    }
}
