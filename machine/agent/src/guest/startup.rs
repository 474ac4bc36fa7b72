//! Leads systemd through its boot in two halves, between which the machine gets its files.
//!
//! The first half reaches no target of Debian's. So the second runs all that is left in the usual
//! order, early units of the user's own included.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::bus::{Bus, ask};
use crate::open::Open;
use crate::system::busy_time;
use crate::{Agent, Result};

/// The target of the first half.
pub(crate) const EARLY: &str = "store-early.target";

/// Asking slows systemd down, and the journal tells of most changes at once.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
const GLANCE: Duration = Duration::from_millis(30);
/// A boot waits for something if no unit has started for so long while the machine was mostly idle,
/// or for the longer time whatever it did.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
const BUSY_LIMIT: Duration = Duration::from_secs(60);

pub(crate) fn finish_early(agent: &Agent, services: &[String], open: &Open) -> Result<()> {
    reach(agent, EARLY, open);
    for service in services {
        // One that is missing or masked is left out.
        let _ = ask(|bus| bus.call("StartUnit", &[service, "ignore-requirements"]));
    }
    services.last().into_iter().for_each(|last| reach(agent, last, open));
    let began = Instant::now();
    while Path::new("/run/udev/queue").exists()
        && began.elapsed() < BUSY_LIMIT
        && open.pause(GLANCE)
    {}
    let rest = ask(|bus| bus.unit("sysinit.target"))?;
    match rest.has_job || rest.active_state != "inactive" {
        true => Err("something has started sysinit.target".into()),
        false => Ok(()),
    }
}

pub(crate) fn go_on(changed: &[String], reload: bool) -> Result<()> {
    // What systemd has not loaded yet, it reads when that is first needed.
    let has_loaded = |bus: &mut Bus| {
        for unit in changed {
            // A template, or a folder such as `service.d`, stands for units that are not known.
            let is_many = unit.contains("@.") || unit.contains("-.") || !unit.contains('.');
            if is_many || bus.call("GetUnit", &[unit])?.is_ok() {
                return Ok(Ok(true));
            }
        }
        Ok(Ok(false))
    };
    if reload || ask(has_loaded)? {
        ask(|bus| bus.call("Reload", &[]))?;
    }
    ask(|bus| bus.call("StartUnit", &["default.target", "replace"]))
}

/// Returns how many units have failed.
pub(crate) fn finish(agent: &Agent, open: &Open) -> Result<i32> {
    reach(agent, "default.target", open);
    agent.timers.note(&agent.units.started(".timer"))?;
    ask(|bus| bus.count("NFailedUnits")).map(|count| count as i32)
}

/// Returns once systemd has no more job for this unit, or gets no further by itself.
fn reach(agent: &Agent, unit: &str, open: &Open) {
    let (mut progress, mut quiet) = (agent.units.progress(), Instant::now());
    let mut window = (Instant::now(), busy_time());
    while !open.is_cancelled() && quiet.elapsed() < BUSY_LIMIT {
        let began = Instant::now();
        match ask(|bus| bus.unit(unit)) {
            Ok(unit) if !unit.has_job => return,
            Ok(unit) => agent.units.pause_for(&unit.id, LOOK_AGAIN),
            // The manager is not up yet, and only that knows what an alias stands for.
            Err(_) => {}
        }
        open.pause(GLANCE.saturating_sub(began.elapsed()));
        if agent.units.progress() != progress {
            (progress, quiet) = (agent.units.progress(), Instant::now());
        } else if window.0.elapsed() < IDLE_LIMIT {
            continue;
        } else if busy_time().saturating_sub(window.1) < window.0.elapsed() / 3 {
            return;
        }
        window = (Instant::now(), busy_time());
    }
}
