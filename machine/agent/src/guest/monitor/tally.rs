//! Decides which hits count, and keeps them until they are told.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use store_agent::monitoring::{Hit, News, Watch};

use super::deny::Denied;
use crate::Result;

#[derive(Default)]
pub(super) struct Tally {
    watches: BTreeMap<u32, Entry>,
    /// Each after its time and its watch.
    news: Vec<(u64, u32, News)>,
    spent: Vec<u32>,
}

struct Entry {
    watch: Rc<Watch>,
    denied: Denied,
    /// Those that have had a hit, and whether that may count.
    programs: HashMap<Rc<str>, bool>,
    is_spent: bool,
}

impl Tally {
    pub(super) fn add(&mut self, watch: Rc<Watch>) -> Result<()> {
        let denied = Denied::new(&watch.deny);
        if denied.has(&watch.path) {
            return Err(format!("monitoring.deny forbids watching {}", watch.path));
        }
        let entry = Entry { watch, denied, programs: HashMap::new(), is_spent: false };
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

    pub(super) fn allows(&self, watch: u32, program: &str) -> bool {
        self.watches.get(&watch).is_some_and(|entry| !entry.denied.has(program))
    }

    /// `hit` has a value for every slot. Says whether it counts.
    pub(super) fn enter(&mut self, watch: u32, program: &Rc<str>, mut hit: Hit) -> bool {
        let Some(entry) = self.watches.get_mut(&watch).filter(|it| !it.is_spent) else {
            return false;
        };
        let is_allowed = *entry.programs.entry(program.clone()).or_insert_with(|| {
            let is_allowed = !entry.denied.has(program);
            self.news
                .extend(is_allowed.then(|| (hit.time, watch, News::Program(program.to_string()))));
            is_allowed
        });
        let plan = &entry.watch.plan;
        if !is_allowed || plan.condition.as_ref().is_some_and(|it| !it.holds(&hit.values)) {
            return false;
        }
        hit.values.truncate(plan.captured);
        self.news.push((hit.time, watch, News::Hit(hit)));
        entry.is_spent = entry.watch.once;
        self.spent.extend(entry.is_spent.then_some(watch));
        true
    }

    pub(super) fn lose(&mut self, watch: u32, count: u64) {
        if count > 0 && self.watches.get(&watch).is_some_and(|entry| !entry.is_spent) {
            self.news.push((u64::MAX, watch, News::Lost(count)));
        }
    }

    /// In the order of their times.
    pub(super) fn take_news(&mut self) -> impl Iterator<Item = (u32, News)> + use<> {
        self.news.sort_by_key(|(time, ..)| *time);
        std::mem::take(&mut self.news).into_iter().map(|(_, watch, news)| (watch, news))
    }

    /// The watches that have had their one hit.
    pub(super) fn take_spent(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.spent)
    }
}
