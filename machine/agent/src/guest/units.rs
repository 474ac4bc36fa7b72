//! Tracks the status of systemd's units, and waits for a unit to come up.
//!
//! systemd unloads a unit once it has ended, and then cannot say how it ended. So the outcome of
//! each unit is taken from the journal. A journal entry about a unit also signals that it is worth
//! querying systemd again.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests. A *job* here is systemd's term for a pending start or stop of a
//! unit.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::dbus::{SystemdBus, Unit};
use crate::request::ActiveRequest;
use crate::{Result, accounts};

/// How often systemd is polled, because some changes leave no journal entry, such as the arrival of
/// a device.
const RECHECK_INTERVAL: Duration = Duration::from_millis(400);
/// How often systemd is polled while the unit has a job. The end of a job leaves a journal entry
/// unless journald is stopped, and each query slows systemd down.
const RECHECK_INTERVAL_WITH_JOB: Duration = Duration::from_secs(3);
/// How long a wait goes on for a unit that does not exist, once the boot is over. Something may be
/// about to create the unit.
const UNKNOWN_UNIT_TIMEOUT: Duration = Duration::from_secs(10);
const UNIT_TYPES: &str = "service socket target device mount automount swap timer path slice scope";

/// What the journal has reported about each unit.
#[derive(Default)]
pub(crate) struct Units {
    /// The status of each unit. The key is the ID of the user whose systemd instance has the unit,
    /// or `None` for the system's instance, and the unit's name.
    statuses: Mutex<HashMap<(Option<u32>, String), UnitStatus>>,
    /// The system's units whose latest journal entry says that they have started.
    just_started: Mutex<HashSet<String>>,
    /// Is notified when a status changes.
    changed: Condvar,
    /// See [`Self::progress`].
    progress: AtomicU64,
}

/// The status of a unit, according to its latest relevant journal entry.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum UnitStatus {
    Starting,
    Started,
    /// The commands of a oneshot service have all succeeded.
    OneshotDone,
    /// The unit is being stopped or restarted, or has failed to start.
    Stopping,
    /// The unit has ended successfully by itself.
    Finished,
    /// systemd has skipped or given up the unit's start, with this message.
    Abandoned(String),
}

impl UnitStatus {
    fn has_started(&self) -> bool {
        matches!(self, Self::Started | Self::OneshotDone)
    }
}

impl Units {
    /// Records a journal entry that systemd has written about a unit, with the status that it
    /// reports, if any.
    pub(crate) fn record(&self, user: Option<u32>, unit: &str, status: Option<UnitStatus>) {
        self.just_started.lock().unwrap().remove(unit);
        let Some(status) = status else { return };
        let mut statuses = self.statuses.lock().unwrap();
        // Progress is the first entry about a unit, or the entry that follows `Starting`. Other
        // entries of a unit that keeps being restarted do not advance the boot.
        let is_progress = statuses
            .get(&(user, unit.to_owned()))
            .is_none_or(|known| *known == UnitStatus::Starting);
        self.progress.fetch_add(is_progress.into(), Ordering::Relaxed);
        let known = statuses.entry((user, unit.to_owned())).or_insert(UnitStatus::Starting);
        // Three transitions are ignored:
        // - `Stopping` to `Finished`, because systemd also reports success for a stopped unit.
        // - `Finished` to `Started`, because systemd reports "Started" after the end of a forking
        //   service that left no process behind.
        // - `Abandoned` to `Abandoned`, so that the first reason for giving up is kept.
        if !matches!(
            (&*known, &status),
            (UnitStatus::Stopping, UnitStatus::Finished)
                | (UnitStatus::Finished, UnitStatus::Started)
                | (UnitStatus::Abandoned(_), UnitStatus::Abandoned(_))
        ) {
            *known = status;
        }
        if user.is_none() && known.has_started() {
            self.just_started.lock().unwrap().insert(unit.to_owned());
        }
        self.changed.notify_all();
    }

    /// Waits until the journal says that the system's unit `name` has started, or until the
    /// timeout.
    pub(crate) fn wait_for_start(&self, name: &str, timeout: Duration) {
        let key = (None, name.to_owned());
        let statuses = self.statuses.lock().unwrap();
        let is_pending =
            |statuses: &mut HashMap<_, _>| !statuses.get(&key).is_some_and(UnitStatus::has_started);
        drop(self.changed.wait_timeout_while(statuses, timeout, is_pending));
    }

    /// Waits until [`Self::progress`] no longer returns `progress`, or until the timeout.
    pub(crate) fn wait_for_progress(&self, progress: u64, timeout: Duration) {
        let statuses = self.statuses.lock().unwrap();
        drop(self.changed.wait_timeout_while(statuses, timeout, |_| self.progress() == progress));
    }

    /// Returns a counter that grows when a unit first appears in the journal, and when its start
    /// ends.
    pub(crate) fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }

    /// Returns the system's units that have started and whose names end with `suffix`.
    pub(crate) fn started(&self, suffix: &str) -> Vec<String> {
        let statuses = self.statuses.lock().unwrap();
        let all =
            statuses.iter().filter(|((user, _), status)| user.is_none() && status.has_started());
        all.map(|((_, name), _)| name).filter(|name| name.ends_with(suffix)).cloned().collect()
    }

    /// Waits for [`store_agent::Condition::Unit`]: until the unit is up, or the request is
    /// cancelled. `is_untouched` says that the test script has not changed the machine yet, so the
    /// journal cannot lag behind. With `may_have_ended`, any service that has ended successfully
    /// counts as up, and not only a oneshot service.
    pub(crate) fn wait(
        &self,
        name: &str,
        user: Option<&str>,
        is_untouched: bool,
        may_have_ended: bool,
        request: &ActiveRequest,
    ) -> Result<()> {
        let has_type = UNIT_TYPES
            .split(' ')
            .any(|kind| name.rsplit_once('.').is_some_and(|(_, suffix)| suffix == kind));
        let name = if has_type { name.to_owned() } else { format!("{name}.service") };
        // The journal is used instead of a query, because systemd's first reply in an emulated VM
        // that was restored from a snapshot takes as long as the restore itself.
        if is_untouched && user.is_none() && self.just_started.lock().unwrap().contains(&name) {
            return Ok(());
        }
        let uid = user.map(|user| accounts::id("/etc/passwd", user)).transpose()?;
        let socket =
            uid.map_or("/run".into(), |uid| format!("/run/user/{uid}")) + "/systemd/private";
        let mut key = (uid, name.clone());
        let mut unknown_since = Instant::now();
        while !request.is_cancelled() {
            let status = self.statuses.lock().unwrap().get(&key).cloned();
            let mut interval = RECHECK_INTERVAL;
            // The connection fails while this instance of systemd is still starting.
            if let Ok(unit) = SystemdBus::connect(&socket).and_then(|mut bus| bus.unit(&name)) {
                let unit =
                    unit.map_err(|reason| format!("cannot ask systemd for {name}: {reason}"))?;
                // If `name` is an alias, the journal uses the unit's primary name.
                if unit.id != key.1 {
                    key.1 = unit.id;
                    continue;
                }
                if is_up(&unit, status.as_ref(), may_have_ended, &socket)? {
                    return Ok(());
                }
                if unit.has_job {
                    interval = RECHECK_INTERVAL_WITH_JOB;
                }
                if unit.load_state != "not-found" || is_booting(&socket) {
                    unknown_since = Instant::now();
                } else if unknown_since.elapsed() > UNKNOWN_UNIT_TIMEOUT {
                    return Err(format!("there is no unit {name}"));
                }
            }
            let statuses = self.statuses.lock().unwrap();
            drop(self.changed.wait_timeout_while(statuses, interval, |statuses| {
                statuses.get(&key) == status.as_ref()
            }));
        }
        Ok(())
    }
}

/// Returns whether a wait for the unit is over. Fails if the unit is not going to come up.
fn is_up(
    unit: &Unit,
    status: Option<&UnitStatus>,
    may_have_ended: bool,
    socket: &str,
) -> Result<bool> {
    let Unit { id, load_state, active_state, has_job } = unit;
    match (active_state.as_str(), load_state.as_str(), status) {
        ("active", ..) => Ok(true),
        _ if *has_job => Ok(false),
        ("failed", ..) => Err(format!("the unit {id} has failed")),
        ("inactive", "masked", _) => Err(format!("the unit {id} is masked")),
        ("inactive", "bad-setting" | "error", _) => Err(format!("the unit {id} is not valid")),
        ("inactive", _, Some(UnitStatus::OneshotDone)) => Ok(true),
        ("inactive", _, Some(UnitStatus::Finished)) if may_have_ended => Ok(true),
        ("inactive", "loaded", Some(UnitStatus::Finished)) if id.ends_with(".service") => {
            // The journal may not have said yet that this is a oneshot service.
            match SystemdBus::connect(socket).and_then(|mut bus| bus.service_type(id)) {
                Ok(Ok(kind)) if kind == "oneshot" => Ok(true),
                Ok(Ok(kind)) => Err(format!(
                    "the unit {id} has exited; it has Type={kind}, and only a unit with \
                     Type=oneshot may have ended"
                )),
                _ => Ok(false),
            }
        }
        ("inactive", _, Some(UnitStatus::Abandoned(reason))) => {
            Err(format!("{id} did not start: {reason}"))
        }
        _ => Ok(false),
    }
}

fn is_booting(socket: &str) -> bool {
    let unit = SystemdBus::connect(socket).and_then(|mut bus| bus.unit("default.target"));
    matches!(unit, Ok(Ok(Unit { has_job: true, .. })))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_up_when(active_state: &str, has_job: bool, status: Option<UnitStatus>) -> Option<bool> {
        let unit = Unit {
            id: "a.service".into(),
            load_state: "loaded".into(),
            active_state: active_state.into(),
            has_job,
        };
        is_up(&unit, status.as_ref(), false, "").ok()
    }

    #[test]
    fn a_wait_fails_only_when_no_job_could_still_start_the_unit() {
        assert_eq!(is_up_when("active", true, None), Some(true));
        assert_eq!(is_up_when("failed", true, None), Some(false));
        assert_eq!(is_up_when("failed", false, None), None);
        assert_eq!(is_up_when("inactive", false, None), Some(false));
        assert_eq!(is_up_when("inactive", false, Some(UnitStatus::OneshotDone)), Some(true));
        assert_eq!(
            is_up_when("inactive", false, Some(UnitStatus::Abandoned("skipped".into()))),
            None
        );
    }

    #[test]
    fn a_forking_service_that_has_finished_does_not_count_as_started() {
        let units = Units::default();
        units.record(None, "a.service", Some(UnitStatus::Finished));
        units.record(None, "a.service", Some(UnitStatus::Started));
        units.record(None, "b.service", Some(UnitStatus::Started));
        units.record(Some(1000), "c.service", Some(UnitStatus::Started));
        assert_eq!(units.started(".service"), ["b.service"]);
    }
}
