//! Filters the hits of all watches, and buffers the accepted ones until the monitor sends them to
//! the host.
//!
//! The *monitor* is the process in a virtual machine that carries out *watches*: breakpoints that a
//! test script sets on a function or a source line. Each time that a thread gets there is a *hit*.
//! A watch's *plan* says which values are read at a hit.
//!
//! A hit is rejected if the option `monitoring.deny` lists the program that the thread runs, if the
//! watch's condition is false, or if the watch was for one hit and has had it.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use store_agent::monitoring::{Hit, Watch, WatchEvent};

use super::deny::DenyList;
use crate::Result;

/// The active watches, and their events that have not been sent yet.
#[derive(Default)]
pub(super) struct HitCollector {
    watches: BTreeMap<u32, WatchState>,
    /// Each event with its timestamp and the ID of its watch.
    events: Vec<(u64, u32, WatchEvent)>,
    /// The one-shot watches that have fired since the last call of [`Self::take_expired`].
    expired: Vec<u32>,
}

struct WatchState {
    watch: Rc<Watch>,
    denied: DenyList,
    /// Each program in which the watch was hit, and whether `denied` allows that program.
    programs: HashMap<Rc<str>, bool>,
    /// Whether this is a one-shot watch that has fired.
    is_expired: bool,
}

impl HitCollector {
    /// Registers a watch. Fails if the watched program or library is itself denied.
    pub(super) fn add(&mut self, watch: Rc<Watch>) -> Result<()> {
        let denied = DenyList::new(&watch.deny);
        if denied.contains_path(&watch.path) {
            return Err(format!("monitoring.deny forbids watching {}", watch.path));
        }
        let entry = WatchState { watch, denied, programs: HashMap::new(), is_expired: false };
        self.watches.insert(entry.watch.id, entry);
        Ok(())
    }

    pub(super) fn remove(&mut self, watch: u32) {
        self.watches.remove(&watch);
    }

    pub(super) fn ids(&self) -> Vec<u32> {
        self.watches.keys().copied().collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.watches.is_empty()
    }

    /// Returns whether a watch may observe processes that run `program`.
    pub(super) fn allows(&self, watch: u32, program: &str) -> bool {
        self.watches.get(&watch).is_some_and(|entry| !entry.denied.contains_path(program))
    }

    /// Records a hit, which must have every value that the watch's plan reads, including those that
    /// only the condition uses. Returns whether the hit was accepted.
    pub(super) fn record_hit(&mut self, watch: u32, program: &Rc<str>, mut hit: Hit) -> bool {
        let Some(entry) = self.watches.get_mut(&watch).filter(|entry| !entry.is_expired) else {
            return false;
        };
        let is_allowed = *entry.programs.entry(program.clone()).or_insert_with(|| {
            let is_allowed = !entry.denied.contains_path(program);
            if is_allowed {
                self.events.push((hit.time, watch, WatchEvent::Program(program.to_string())));
            }
            is_allowed
        });
        let plan = &entry.watch.plan;
        if !is_allowed
            || plan.condition.as_ref().is_some_and(|condition| !condition.holds(&hit.values))
        {
            return false;
        }
        hit.values.truncate(plan.captured);
        self.events.push((hit.time, watch, WatchEvent::Hit(hit)));
        if entry.watch.once {
            entry.is_expired = true;
            self.expired.push(watch);
        }
        true
    }

    /// Records that `count` hits of a watch were dropped. The event sorts after all buffered hits.
    pub(super) fn record_loss(&mut self, watch: u32, count: u64) {
        if count > 0 && self.watches.get(&watch).is_some_and(|entry| !entry.is_expired) {
            self.events.push((u64::MAX, watch, WatchEvent::Lost(count)));
        }
    }

    /// Takes the buffered events in the order of their timestamps, each with the ID of its watch.
    pub(super) fn take_events(&mut self) -> impl Iterator<Item = (u32, WatchEvent)> + use<> {
        self.events.sort_by_key(|(time, ..)| *time);
        std::mem::take(&mut self.events).into_iter().map(|(_, watch, event)| (watch, event))
    }

    /// Takes the IDs of the one-shot watches that have fired, so that their uprobes can be removed.
    pub(super) fn take_expired(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.expired)
    }
}

#[cfg(test)]
mod tests {
    use store_agent::monitoring::{Formula, WatchPlan, WatchValue};

    use super::*;

    /// Creates a collector with watch 1, which captures slot 0 and uses slot 1 as its condition.
    fn collector(once: bool) -> HitCollector {
        let plan = WatchPlan {
            sites: Vec::new(),
            slots: 2,
            captured: 1,
            condition: Some(Formula::Slot(1)),
            is_traced: false,
        };
        let watch = Watch {
            id: 1,
            path: "/lib".into(),
            plan,
            suspend: None,
            once,
            deny: vec!["/nonexistent".into()],
        };
        let mut hits = HitCollector::default();
        hits.add(Rc::new(watch)).unwrap();
        hits
    }

    fn hit(time: u64, values: &[bool]) -> Hit {
        Hit {
            time,
            pid: 1,
            tid: 1,
            values: values.iter().copied().map(WatchValue::Bool).collect(),
            hold: None,
        }
    }

    #[test]
    fn only_allowed_hits_whose_condition_holds_are_reported() {
        let mut hits = collector(false);
        assert!(!hits.record_hit(1, &"/nonexistent/app".into(), hit(1, &[true, true])));
        assert!(!hits.record_hit(1, &"/app".into(), hit(2, &[true, false])));
        hits.record_loss(1, 5);
        assert!(hits.record_hit(1, &"/app".into(), hit(3, &[false, true])));
        let reported: Vec<_> = hits.take_events().map(|(_, event)| event).collect();
        assert_eq!(
            reported,
            [
                WatchEvent::Program("/app".into()),
                WatchEvent::Hit(hit(3, &[false])),
                WatchEvent::Lost(5)
            ]
        );
    }

    #[test]
    fn a_one_shot_watch_expires_after_its_first_hit() {
        let mut hits = collector(true);
        assert!(hits.record_hit(1, &"/app".into(), hit(1, &[true, true])));
        assert!(!hits.record_hit(1, &"/app".into(), hit(2, &[true, true])));
        assert_eq!(hits.take_expired(), [1]);
    }
}
