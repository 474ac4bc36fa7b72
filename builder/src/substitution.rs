//! Asks other stores for what would else be made here. How they are reached is left to the caller.

use std::sync::Once;

use store_core::{CancellationToken, Derivation, HistoryKey, Outputs, Result, StorePath};

use crate::memory::paths_of;
use crate::{Activity, Builder, Task, held};

pub trait Substituter: Send + Sync {
    /// Says whether the store has it afterwards, or in a dry run, whether it would.
    fn fetch(&self, wish: &Wish, errand: &Errand<'_>) -> bool;

    /// Merges the failures that other hosts have recorded under `key` into the store's own history.
    fn fetch_failures(&self, key: &HistoryKey);
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Wish {
    /// With all that they refer to. If `deriver` is given, no other may have made them.
    Objects { outputs: Outputs, deriver: Option<StorePath> },
    /// What a key has come to, and its objects.
    Outcome(StorePath),
}

pub struct Errand<'a> {
    pub dry_run: bool,
    pub cancelled: &'a CancellationToken,
    /// Says that it has been found, and that its download begins.
    pub begin: &'a (dyn Fn() + Sync),
}

/// The ways in which a derivation's result may be had from elsewhere.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Inquiry {
    pub path: StorePath,
    name: String,
    /// A failure history to bring up to date.
    history: Option<HistoryKey>,
    wishes: Vec<Wish>,
    /// How it fetches, if it has a fixed output.
    origin: Option<StorePath>,
}

impl Inquiry {
    pub(crate) fn task(&self) -> Task {
        Task { activity: Activity::Fetch, name: self.name.clone() }
    }
}

impl Builder {
    /// The object that is remembered under a key, here or else in a cache. `name` is for a person.
    pub fn remembered(
        &self,
        key: &StorePath,
        name: &str,
        cancelled: &CancellationToken,
    ) -> Result<Option<StorePath>> {
        let local = || Ok(self.store.realisation(key)?.and_then(|mut it| it.remove("out")));
        let found = local()?;
        if found.is_some() || self.substituter.is_none() {
            return Ok(found);
        }
        let (wishes, name) = (vec![Wish::Outcome(key.clone())], name.to_owned());
        let is_known_to_miss = held(&self.missed).contains(key);
        if is_known_to_miss
            || !self.inquire(
                &Inquiry { path: key.clone(), name, history: None, wishes, origin: None },
                false,
                cancelled,
            )
        {
            held(&self.missed).insert(key.clone());
        }
        local()
    }

    /// Brings a failure history up to date from the caches, if there are any.
    pub fn fetch_failures(&self, key: &HistoryKey) {
        if let Some(substituter) = &self.substituter {
            substituter.fetch_failures(key);
        }
    }

    /// Returns the inquiry that does [`Self::fetch_failures`] for the test at `path`.
    pub(crate) fn failures_inquiry(&self, path: &StorePath, key: HistoryKey) -> Option<Inquiry> {
        self.substituter.as_ref().map(|_| Inquiry {
            path: path.clone(),
            name: String::new(),
            history: Some(key),
            wishes: Vec::new(),
            origin: None,
        })
    }

    /// For `derivation`, which is the one at `path` or its resolved form. `key` is what its result
    /// is remembered under, if it does not decide its outputs.
    pub(crate) fn inquiry(
        &self,
        path: &StorePath,
        derivation: &Derivation,
        origin: impl FnOnce() -> Result<Option<StorePath>>,
        key: impl FnOnce() -> Result<Option<StorePath>>,
    ) -> Result<Option<Inquiry>> {
        // What stands for a root has no builder.
        let (Some(_), Ok(builtin)) = (&self.substituter, self.builtin(derivation)) else {
            return Ok(None);
        };
        if !builtin.is_none_or(|it| it.is_worth_fetching(derivation))
            || !self.may_recall(path, derivation)
            || derivation.flag("allowSubstitutes") == Some(false)
        {
            return Ok(None);
        }
        let (origin, mut wishes) = (origin()?, Vec::new());
        match paths_of(derivation)? {
            Some(_) if self.known_outputs(derivation)?.is_some() => {}
            Some(outputs) => {
                // Its path would be the same after a change of its URL.
                wishes.push(Wish::Objects {
                    outputs,
                    deriver: origin.as_ref().map(|_| path.clone()),
                });
            }
            None => wishes.extend(key()?.map(Wish::Outcome)),
        }
        wishes.extend(origin.clone().map(Wish::Outcome));
        let (path, name) = (path.clone(), self.task(derivation)?.name);
        let inquiry = Inquiry { path, name, history: None, wishes, origin };
        Ok((!inquiry.wishes.is_empty()).then_some(inquiry))
    }

    /// Says whether a wish has been met.
    pub(crate) fn inquire(
        &self,
        inquiry: &Inquiry,
        dry_run: bool,
        cancelled: &CancellationToken,
    ) -> bool {
        if let Some(key) = &inquiry.history {
            self.fetch_failures(key);
        }
        let (task, began) = (inquiry.task(), Once::new());
        let begin = &|| {
            began.call_once(|| {
                self.progress.queued(&task);
                self.progress.started(&task);
            });
        };
        let errand = Errand { dry_run, cancelled, begin };
        let is_met =
            |wish: &&Wish| self.substituter.as_ref().is_some_and(|it| it.fetch(wish, &errand));
        let met = inquiry.wishes.iter().find(is_met);
        if began.is_completed() {
            self.progress.finished(&task);
        }
        if let (Some(Wish::Objects { outputs, .. }), Some(origin), false) =
            (met, &inquiry.origin, dry_run)
        {
            // Without it, the file is only downloaded again.
            let _ = self.store.add_realisation(origin, outputs);
        }
        met.is_some()
    }
}
