//! Decides what a derivation needs next. Running things, and when, is the scheduler's job.
//!
//! A derivation is resolved against the paths that its inputs were realised to, and its result is
//! remembered under that resolved form. So an input that is rebuilt to the same bytes changes
//! nothing downstream.

use std::collections::{HashMap, HashSet};

use store_core::{Derivation, Error, HistoryKey, Outcome, Outputs, Result, StorePath};

use crate::attempt::Ready;
use crate::debian::{Recipe, Wanted, WantedIndex};
use crate::explain::ROOT_VARIABLE;
use crate::memory::{floats, paths_of};
use crate::origin::ChangedFetches;
use crate::shortcuts::Shortcuts;
use crate::substitution::Inquiry;
use crate::{Activity, Builder, Task};

const SYSTEM: &str = "x86_64-linux";

pub(crate) enum Next {
    /// Ask again once these derivations are realised.
    Wait(Vec<StorePath>),
    /// Ask again once the caches have answered.
    Inquire(Inquiry),
    Done(Outputs),
    /// Its packages are in the lock, which is all that was asked.
    Pinned,
    Run(Box<Ready>),
}

/// How far to take a derivation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Realise,
    /// No further than to pin its Debian packages.
    Pin,
    /// To a second run, where it has had a first.
    Check,
}

pub(crate) struct Planner<'a> {
    builder: &'a Builder,
    /// Those that wait, each with whether it is sure to be run.
    waiting: HashMap<StorePath, (Derivation, bool)>,
    wanted: WantedIndex,
    changed_fetches: ChangedFetches,
    shortcuts: Shortcuts<'a>,
    inquired: HashSet<Inquiry>,
    /// Tests, and all that depends on one. A rerun may take their results back.
    revocable: HashSet<StorePath>,
    /// The outputs of every derivation that is finished.
    pub realised: HashMap<StorePath, Outputs>,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(builder: &'a Builder) -> Self {
        let (waiting, wanted, changed_fetches, inquired, revocable, realised) = Default::default();
        Self {
            builder,
            waiting,
            wanted,
            changed_fetches,
            shortcuts: Shortcuts::new(builder),
            inquired,
            revocable,
            realised,
        }
    }

    pub(crate) fn next(&mut self, path: &StorePath, goal: Goal) -> Result<Next> {
        let derivation = match self.waiting.remove(path) {
            Some((derivation, _)) => derivation,
            None => self.builder.store.read_derivation(path)?,
        };
        let is_test = self.builder.task(&derivation).is_ok_and(|it| it.activity == Activity::Test);
        if is_test {
            self.revocable.insert(path.clone());
        }
        let next = match goal {
            Goal::Realise if is_test => self.cached_pass(path, &derivation)?,
            Goal::Realise => match self.without_inputs(path, &derivation)? {
                None => self.elsewhere(path, &derivation)?,
                next => next,
            },
            _ => None,
        };
        let mut is_sure = false;
        let next = next.map_or_else(|| self.plan(path, &derivation, goal, &mut is_sure), Ok)?;
        if matches!(next, Next::Wait(_)) {
            self.waiting.insert(path.clone(), (derivation, is_sure));
        }
        Ok(next)
    }

    /// The work of a derivation that still waits, and whether it is needed whatever its inputs give.
    pub(crate) fn held_up(&self, path: &StorePath) -> Option<(Task, bool)> {
        let (derivation, is_sure) = self.waiting.get(path)?;
        Some((self.builder.task(derivation).ok()?, *is_sure))
    }

    pub(crate) fn save_shortcuts(&self) {
        self.shortcuts.save(&self.realised);
    }

    /// Finds the result of a derivation as it is written, if that can be done.
    fn without_inputs(
        &mut self,
        path: &StorePath,
        derivation: &Derivation,
    ) -> Result<Option<Next>> {
        let builder = self.builder;
        let Some(outputs) = builder.known_outputs(derivation)? else {
            let may_follow =
                builder.may_recall(path, derivation) && !derivation.input_derivations.is_empty();
            return Ok(if may_follow {
                self.shortcuts.follow(path)?.map(|outcome| Next::Done(outcome.outputs))
            } else {
                None
            });
        };
        let changed = self.changed_fetches.of(builder, path)?.iter();
        let changed: Vec<_> =
            changed.filter(|it| !self.realised.contains_key(it)).cloned().collect();
        Ok(match &changed[..] {
            [] => Some(Next::Done(outputs)),
            [only] if only == path => None,
            _ => Some(Next::Wait(changed)),
        })
    }

    /// Finds a pass of a test as it is written, here or in a cache, that no failure contradicts.
    /// The caches are asked for failures even if the pass is here already.
    fn cached_pass(&mut self, path: &StorePath, test: &Derivation) -> Result<Option<Next>> {
        let builder = self.builder;
        if !builder.may_recall(path, test) {
            return Ok(None);
        }
        let shortcut = self.shortcuts.key(path)?;
        if let Some(next) = self.fetch_failures(path, HistoryKey::of(&shortcut)) {
            return Ok(Some(next));
        }
        if builder.spec_has_failed(&shortcut)? {
            return Ok(None);
        }
        let Some(Outcome { outputs, via: Some(key) }) = self.shortcuts.follow(path)? else {
            return self.elsewhere(path, test);
        };
        let parts = builder.passed_parts(test, &key, &outputs)?;
        if let Some(next) = self.fetch_failures(path, parts.input_history.clone()) {
            return Ok(Some(next));
        }
        Ok(builder.is_trusted(&shortcut, &parts)?.then_some(Next::Done(outputs)))
    }

    /// Returns the inquiry for a failure history, unless the caches have been asked for it already.
    fn fetch_failures(&mut self, path: &StorePath, key: HistoryKey) -> Option<Next> {
        self.once(self.builder.failures_inquiry(path, key))
    }

    /// Has the caches asked for it as it is written, before any of its inputs is made.
    fn elsewhere(&mut self, path: &StorePath, derivation: &Derivation) -> Result<Option<Next>> {
        let (builder, has_inputs) = (self.builder, !derivation.input_derivations.is_empty());
        let key = || has_inputs.then(|| self.shortcuts.key(path)).transpose();
        let inquiry = builder.inquiry(path, derivation, || builder.origin(derivation), key)?;
        Ok(self.once(inquiry))
    }

    fn once(&mut self, inquiry: Option<Inquiry>) -> Option<Next> {
        inquiry.filter(|it| self.inquired.insert(it.clone())).map(Next::Inquire)
    }

    fn plan(
        &mut self,
        path: &StorePath,
        derivation: &Derivation,
        goal: Goal,
        is_sure: &mut bool,
    ) -> Result<Next> {
        let builder = self.builder;
        let inputs = derivation.input_derivations.keys();
        let missing: Vec<_> = inputs.filter(|p| !self.realised.contains_key(p)).cloned().collect();
        if !missing.is_empty() {
            if let Ok(Some(builtin)) = builder.builtin(derivation) {
                builtin.check_host()?;
            }
            let has_paths = matches!(paths_of(derivation), Ok(Some(_)));
            *is_sure = has_paths || goal == Goal::Check || !builder.may_recall(path, derivation);
            return Ok(Next::Wait(missing));
        }
        let mut resolved = derivation.resolve(|input, output| {
            let path = self.realised[input].get(output).cloned();
            path.ok_or_else(|| Error::input(format!("{input} has no output '{output}'")))
        })?;

        let mut wanted = |inputs: &_| self.wanted.of(&builder.store, inputs);
        if let Some(recipe) = builder.debian.stand_in(&resolved, &mut wanted)? {
            let outputs = Outputs::from([("out".to_owned(), recipe.output.clone())]);
            let next = self.wait_for(&recipe).unwrap_or(Next::Done(outputs));
            self.note_inputs(path, derivation);
            return Ok(if goal == Goal::Pin { Next::Pinned } else { next });
        }
        let root = match builder.builtin(&resolved)? {
            Some(_) => None,
            None => Some(
                wanted(&resolved.input_sources)
                    .and_then(|wanted| self.root(&wanted, &mut resolved))?,
            ),
        };
        if goal == Goal::Pin {
            return Ok(Next::Pinned);
        }

        resolved
            .assign_paths(|_| unreachable!("a resolved derivation has no input derivations"))?;
        let (key, origin) = (resolved.path(&resolved.to_aterm())?, builder.origin(derivation)?);
        let task = builder.task(&resolved)?;
        let shortcut = match task.activity {
            Activity::Test => Some(self.shortcuts.current_key(path)?),
            _ => None,
        };
        let mut ready = Ready {
            path: path.clone(),
            resolved,
            key,
            root: root.as_ref().map(|root| root.output.clone()),
            task,
            origin,
            earlier: None,
            is_check: goal == Goal::Check,
            shortcut,
        };
        for history in builder.history_keys_of(&ready)?.into_iter().flatten() {
            if let Some(next) = self.fetch_failures(path, history) {
                return Ok(next);
            }
        }
        ready.earlier = builder.recall(&ready)?;
        let Ready { resolved, key, origin, earlier, shortcut, .. } = &ready;
        let has_failed = shortcut.as_ref().map_or(Ok(false), |it| builder.spec_has_failed(it))?;
        if earlier.is_none() && goal == Goal::Realise && !has_failed {
            let inquiry =
                builder.inquiry(path, resolved, || Ok(origin.clone()), || Ok(Some(key.clone())))?;
            if let Some(next) = self.once(inquiry) {
                return Ok(next);
            }
        }
        let runs = earlier.is_none() || goal == Goal::Check;
        *is_sure = true;
        if let Some(wait) = root.as_ref().filter(|_| runs).and_then(|root| self.wait_for(root)) {
            return Ok(wait);
        }
        if self.note_inputs(path, derivation) && origin.is_none() {
            self.add_shortcut(path, derivation, resolved, key)?;
        }
        Ok(match ready.earlier {
            Some(outputs) if !runs => Next::Done(outputs),
            _ => Next::Run(Box::new(ready)),
        })
    }

    /// Says whether none of its inputs can be taken back.
    fn note_inputs(&mut self, path: &StorePath, derivation: &Derivation) -> bool {
        let is_revocable =
            derivation.input_derivations.keys().any(|it| self.revocable.contains(it));
        self.revocable.extend(is_revocable.then(|| path.clone()));
        !is_revocable
    }

    fn add_shortcut(
        &mut self,
        path: &StorePath,
        written: &Derivation,
        resolved: &Derivation,
        key: &StorePath,
    ) -> Result<()> {
        match paths_of(resolved)? {
            _ if written.input_derivations.is_empty() || paths_of(written)?.is_some() => {}
            Some(_) => self.shortcuts.add(path, None),
            None if floats(resolved) => self.shortcuts.add(path, Some(key)),
            None => {}
        }
        Ok(())
    }

    /// The root that a command runs in. It enters the key only if a package was named, so that a
    /// plain derivation keeps Nix's paths: for that one, the base is what `/bin/sh` is in Nix.
    fn root(&self, wanted: &Wanted, resolved: &mut Derivation) -> Result<Recipe> {
        if resolved.system != SYSTEM {
            let system = &resolved.system;
            return Err(Error::input(format!("it is for '{system}'; only {SYSTEM} can be built")));
        }
        let root = self.builder.debian.root(wanted)?;
        if *wanted != Wanted::default() {
            resolved.env.insert(ROOT_VARIABLE.into(), root.output.to_string().into());
        }
        Ok(root)
    }

    fn wait_for(&self, recipe: &Recipe) -> Option<Next> {
        let needed = !self.realised.contains_key(&recipe.path);
        needed.then(|| Next::Wait(vec![recipe.path.clone()]))
    }
}
