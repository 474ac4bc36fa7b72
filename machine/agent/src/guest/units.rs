//! Waits for systemd's units.
//!
//! systemd forgets a unit once that has ended, so what became of each is taken from the journal.
//! That also says when to look again.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::bus::{Bus, Unit};
use crate::open::Open;
use crate::{Result, accounts};

/// Some changes leave nothing in the journal, such as a device's arrival.
const LOOK_AGAIN: Duration = Duration::from_millis(400);
/// The end of a job does, unless the journal has been stopped. Asking slows systemd down.
const LOOK_AT_JOB: Duration = Duration::from_secs(3);
/// How long after the boot a unit may be unknown. Something may be about to create it.
const UNKNOWN_LIMIT: Duration = Duration::from_secs(10);
const KINDS: &str = "service socket target device mount automount swap timer path slice scope";

#[derive(Default)]
pub(crate) struct Units {
    /// By the ID of the user whose manager has the unit, if any, and the unit's name.
    fates: Mutex<HashMap<(Option<u32>, String), Fate>>,
    /// The system's units of which the journal's last word is that they have started.
    fresh: Mutex<HashSet<String>>,
    changed: Condvar,
    progress: AtomicU64,
}

/// The last that the journal said of a unit.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fate {
    Starting,
    Started,
    /// The commands of a oneshot service have all succeeded.
    OneshotDone,
    Stopping,
    /// It has ended well, by itself.
    Finished,
    /// Its start was given up, for this reason.
    Abandoned(String),
}

impl Fate {
    fn has_started(&self) -> bool {
        matches!(self, Self::Started | Self::OneshotDone)
    }
}

impl Units {
    /// A manager has said something of a unit.
    pub(crate) fn note(&self, user: Option<u32>, unit: &str, fate: Option<Fate>) {
        self.fresh.lock().unwrap().remove(unit);
        let Some(fate) = fate else { return };
        let mut fates = self.fates.lock().unwrap();
        // A unit that is restarted again and again gets the boot no further.
        let is_news = fates.get(&(user, unit.to_owned())).is_none_or(|it| *it == Fate::Starting);
        self.progress.fetch_add(is_news.into(), Ordering::Relaxed);
        let known = fates.entry((user, unit.to_owned())).or_insert(Fate::Starting);
        // systemd says the same of a unit that was stopped, and says "Started" after the end of a
        // forking service that has left no process behind.
        if !matches!(
            (&*known, &fate),
            (Fate::Stopping, Fate::Finished)
                | (Fate::Finished, Fate::Started)
                | (Fate::Abandoned(_), Fate::Abandoned(_))
        ) {
            *known = fate;
        }
        if user.is_none() && known.has_started() {
            self.fresh.lock().unwrap().insert(unit.to_owned());
        }
        self.changed.notify_all();
    }

    /// Waits a while for the system's unit of this name to have started, unless it has.
    pub(crate) fn pause_for(&self, name: &str, time: Duration) {
        let (key, fates) = ((None, name.to_owned()), self.fates.lock().unwrap());
        let is_pending =
            |fates: &mut HashMap<_, _>| !fates.get(&key).is_some_and(Fate::has_started);
        drop(self.changed.wait_timeout_while(fates, time, is_pending));
    }

    /// It grows whenever a unit is first heard of, and when its start ends.
    pub(crate) fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }

    /// The system's units of this kind that have started.
    pub(crate) fn started(&self, suffix: &str) -> Vec<String> {
        let fates = self.fates.lock().unwrap();
        let all = fates.iter().filter(|((user, _), fate)| user.is_none() && fate.has_started());
        all.map(|((_, name), _)| name).filter(|name| name.ends_with(suffix)).cloned().collect()
    }

    pub(crate) fn wait(
        &self,
        name: &str,
        user: Option<&str>,
        is_untouched: bool,
        may_have_ended: bool,
        open: &Open,
    ) -> Result<()> {
        let has_kind =
            KINDS.split(' ').any(|kind| name.rsplit_once('.').is_some_and(|it| it.1 == kind));
        let name = if has_kind { name.to_owned() } else { format!("{name}.service") };
        // Just after a restore under emulation, systemd's first answer takes as long as the restore.
        if is_untouched && user.is_none() && self.fresh.lock().unwrap().contains(&name) {
            return Ok(());
        }
        let uid = user.map(|user| accounts::id("/etc/passwd", user)).transpose()?;
        let socket =
            uid.map_or("/run".into(), |uid| format!("/run/user/{uid}")) + "/systemd/private";
        let (mut key, mut known_or_booting) = ((uid, name.clone()), Instant::now());
        while !open.is_cancelled() {
            let fate = self.fates.lock().unwrap().get(&key).cloned();
            let mut pause = LOOK_AGAIN;
            // The manager may not be up yet.
            if let Ok(unit) = Bus::connect(&socket).and_then(|mut bus| bus.unit(&name)) {
                let unit = unit.map_err(|why| format!("cannot ask systemd for {name}: {why}"))?;
                if unit.id != key.1 {
                    key.1 = unit.id;
                    continue;
                }
                if is_up(&unit, fate.as_ref(), may_have_ended, &socket)? {
                    return Ok(());
                }
                if unit.has_job {
                    pause = LOOK_AT_JOB;
                }
                if unit.load_state != "not-found" || is_booting(&socket) {
                    known_or_booting = Instant::now();
                } else if known_or_booting.elapsed() > UNKNOWN_LIMIT {
                    return Err(format!("there is no unit {name}"));
                }
            }
            let fates = self.fates.lock().unwrap();
            drop(self.changed.wait_timeout_while(fates, pause, |it| it.get(&key) == fate.as_ref()));
        }
        Ok(())
    }
}

/// Fails if it is not going to be.
fn is_up(unit: &Unit, fate: Option<&Fate>, may_have_ended: bool, socket: &str) -> Result<bool> {
    let Unit { id, load_state, active_state, has_job } = unit;
    match (active_state.as_str(), load_state.as_str(), fate) {
        ("active", ..) => Ok(true),
        _ if *has_job => Ok(false),
        ("failed", ..) => Err(format!("the unit {id} has failed")),
        ("inactive", "masked", _) => Err(format!("the unit {id} is masked")),
        ("inactive", "bad-setting" | "error", _) => Err(format!("the unit {id} is not valid")),
        ("inactive", _, Some(Fate::OneshotDone)) => Ok(true),
        ("inactive", _, Some(Fate::Finished)) if may_have_ended => Ok(true),
        ("inactive", "loaded", Some(Fate::Finished)) if id.ends_with(".service") => {
            // The journal may not have said yet that this is a oneshot service.
            match Bus::connect(socket).and_then(|mut bus| bus.service_type(id)) {
                Ok(Ok(kind)) if kind == "oneshot" => Ok(true),
                Ok(Ok(kind)) => Err(format!(
                    "the unit {id} has exited; it has Type={kind}, and only a unit with \
                     Type=oneshot may have ended"
                )),
                _ => Ok(false),
            }
        }
        ("inactive", _, Some(Fate::Abandoned(why))) => Err(format!("{id} did not start: {why}")),
        _ => Ok(false),
    }
}

fn is_booting(socket: &str) -> bool {
    let unit = Bus::connect(socket).and_then(|mut bus| bus.unit("default.target"));
    matches!(unit, Ok(Ok(Unit { has_job: true, .. })))
}
