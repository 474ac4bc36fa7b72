//! Decides what a derivation needs next: its inputs, a query of the binary caches, a run, or nothing.
//!
//! The planner runs nothing itself. The scheduler calls [`Planner::next_action`], carries out the action,
//! and asks again, until the derivation is realised.
//!
//! Once a derivation's inputs are realised, it is *resolved*: each input derivation is replaced by
//! the paths of its outputs. The result is cached under the resolved derivation. So an input that
//! is rebuilt to the same bytes causes no rebuild of its dependants.
//!
//! A result is also cached under an *alias key*, a hash of the unresolved derivation and the lock
//! file. That key finds the result without realising any input. The lock file *pins* (records) the
//! version of each package that builds use.
//!
//! A *failure history* lists a test's failures, so that its cached pass is not used after it has
//! failed. Each test has two: one under its alias key, which is named after the *spec* (the Nix
//! file that describes the test), and one under its built inputs.
//!
//! The *origin* of a download whose hash a person has written is a cache key that stands for its URL
//! or script. Other derivations have no origin.

use std::collections::{HashMap, HashSet};

use store_core::{CachedResult, Derivation, Error, HistoryKey, Outputs, Result, StorePath};

use crate::alias_keys::AliasKeys;
use crate::fetch_origin::{self, ChangedFetches};
use crate::ready::ReadyDerivation;
use crate::result_cache::{has_floating_outputs, static_output_paths};
use crate::substitution::{self, CacheQuery};
use crate::{
    Activity, Builder, GeneratedDerivation, PackageResolver, SkippedWork, failure_history,
};

/// The only system for which derivations can be built.
const SYSTEM: &str = "x86_64-linux";

/// What the scheduler has to do next for a derivation.
pub(crate) enum NextAction {
    /// Realise the derivations in `inputs`, and then ask again.
    Wait {
        inputs: Vec<StorePath>,
        /// Whether the derivation will have to run, whatever contents those inputs get. A dry run shows this.
        will_run: bool,
    },
    /// Query the binary caches, and then ask again.
    QueryCaches(CacheQuery),
    Run(Box<ReadyDerivation>),
    /// Nothing is left to do, because these outputs are in the store.
    Done(Outputs),
    /// Nothing is left to do, because the goal was [`PlanGoal::Pin`] and the packages are pinned.
    Pinned,
}

/// How far to take a derivation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PlanGoal {
    /// Get its outputs into the store.
    Realise,
    /// Only pin its packages in the lock file.
    Pin,
    /// Run it even if its outputs are cached, in order to compare the two results.
    Check,
}

/// The planning state of one call of [`Builder::realise`].
pub(crate) struct Planner<'a> {
    builder: &'a Builder,
    packages: Box<dyn PackageResolver + 'a>,
    /// The derivations whose last action was [`NextAction::Wait`].
    waiting: HashMap<StorePath, WaitingDerivation>,
    /// Finds the downloads whose URL or script has changed while their hash has not.
    changed_fetches: ChangedFetches,
    alias_keys: AliasKeys<'a>,
    /// The queries that have been handed to the scheduler. No query is made twice.
    past_queries: HashSet<CacheQuery>,
    /// The tests, and all derivations that depend on one. Their cached results can be revoked,
    /// because a test's cached pass stops counting once that test has failed.
    revocable: HashSet<StorePath>,
    /// The outputs of every derivation that has been realised. The scheduler fills this in.
    pub realised: HashMap<StorePath, Outputs>,
}

struct WaitingDerivation {
    derivation: Derivation,
    will_run: bool,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(builder: &'a Builder) -> Self {
        Self {
            builder,
            packages: builder.packages.resolver(),
            waiting: HashMap::new(),
            changed_fetches: ChangedFetches::default(),
            alias_keys: AliasKeys::new(builder),
            past_queries: HashSet::new(),
            revocable: HashSet::new(),
            realised: HashMap::new(),
        }
    }

    /// Returns what has to happen next for the derivation at `path`.
    pub(crate) fn next_action(&mut self, path: &StorePath, goal: PlanGoal) -> Result<NextAction> {
        let derivation = match self.waiting.remove(path) {
            Some(waiting) => waiting.derivation,
            None => self.builder.store.read_derivation(path)?,
        };
        let is_test =
            self.builder.task(&derivation).is_ok_and(|task| task.activity == Activity::Test);
        if is_test {
            self.revocable.insert(path.clone());
        }
        // A cached result for the unresolved derivation saves realising any of its inputs.
        let cache_action = match goal {
            PlanGoal::Realise if is_test => self.find_cached_pass(path, &derivation)?,
            PlanGoal::Realise => self.find_cached_build(path, &derivation)?,
            PlanGoal::Pin | PlanGoal::Check => None,
        };
        let action = match cache_action {
            Some(action) => action,
            None => self.plan_from_inputs(path, &derivation, goal)?,
        };
        if let NextAction::Wait { will_run, .. } = action {
            self.waiting.insert(path.clone(), WaitingDerivation { derivation, will_run });
        }
        Ok(action)
    }

    /// Describes a derivation that is still waiting for its inputs at the end of a dry run.
    pub(crate) fn waiting_work(&self, path: &StorePath) -> Option<SkippedWork> {
        let waiting = self.waiting.get(path)?;
        Some(SkippedWork {
            derivation: path.clone(),
            task: self.builder.task(&waiting.derivation).ok()?,
            is_certain: waiting.will_run,
            reasons: Vec::new(),
        })
    }

    /// Caches the results of this call under their alias keys, so that later commands find them at once.
    pub(crate) fn save_alias_keys(&self) {
        self.alias_keys.save(&self.realised);
    }

    /// Looks for the result of an unresolved derivation that is not a test, in the store and then in the
    /// binary caches. Returns `None` if the derivation has to be resolved.
    fn find_cached_build(
        &mut self,
        path: &StorePath,
        derivation: &Derivation,
    ) -> Result<Option<NextAction>> {
        let builder = self.builder;
        if let Some(outputs) = builder.existing_outputs(derivation)? {
            let changed_fetches = self.changed_fetches.find(builder, path)?.iter();
            let inputs: Vec<_> = changed_fetches
                .filter(|fetch| !self.realised.contains_key(fetch))
                .cloned()
                .collect();
            match &inputs[..] {
                [] => return Ok(Some(NextAction::Done(outputs))),
                // This derivation is itself the changed download, and cannot wait for itself.
                [fetch] if fetch == path => {}
                _ => return Ok(Some(NextAction::Wait { inputs, will_run: false })),
            }
        } else if builder.may_use_cache(path, derivation)
            && !derivation.input_derivations.is_empty()
            && let Some(result) = self.alias_keys.look_up(path)?
        {
            return Ok(Some(NextAction::Done(result.outputs)));
        }
        self.query_unresolved(path, derivation)
    }

    /// Looks for a pass of an unresolved test that no failure contradicts, in the store and then in the
    /// binary caches. The caches are asked for failures even if the pass is already in the store.
    fn find_cached_pass(
        &mut self,
        path: &StorePath,
        test: &Derivation,
    ) -> Result<Option<NextAction>> {
        let builder = self.builder;
        if !builder.may_use_cache(path, test) {
            return Ok(None);
        }
        let alias_key = self.alias_keys.initial_key(path)?;
        if let Some(action) = self.query_failure_history(path, HistoryKey::of(&alias_key)) {
            return Ok(Some(action));
        }
        if failure_history::spec_has_failed(builder, &alias_key)? {
            return Ok(None);
        }
        let Some(CachedResult { outputs, via: Some(cache_key) }) = self.alias_keys.look_up(path)?
        else {
            return self.query_unresolved(path, test);
        };
        let parts = failure_history::passed_parts(builder, test, &cache_key, &outputs)?;
        if let Some(action) = self.query_failure_history(path, parts.input_history.clone()) {
            return Ok(Some(action));
        }
        Ok(failure_history::is_pass_trusted(builder, &alias_key, &parts)?
            .then_some(NextAction::Done(outputs)))
    }

    /// Returns the action that asks the binary caches for an unresolved derivation's result.
    fn query_unresolved(
        &mut self,
        path: &StorePath,
        derivation: &Derivation,
    ) -> Result<Option<NextAction>> {
        let builder = self.builder;
        let alias_key = || {
            if derivation.input_derivations.is_empty() {
                return Ok(None);
            }
            Ok(Some(self.alias_keys.initial_key(path)?))
        };
        let query = substitution::result_query(
            builder,
            path,
            derivation,
            || fetch_origin::origin_of(builder, derivation),
            alias_key,
        )?;
        Ok(self.query_once(query))
    }

    /// Returns the action that downloads a failure history for the test at `path`.
    fn query_failure_history(&mut self, path: &StorePath, key: HistoryKey) -> Option<NextAction> {
        self.query_once(substitution::failure_history_query(self.builder, path, key))
    }

    /// Returns the action that makes `query`, unless that query has been made before.
    fn query_once(&mut self, query: Option<CacheQuery>) -> Option<NextAction> {
        let query = query?;
        let is_new = self.past_queries.insert(query.clone());
        is_new.then_some(NextAction::QueryCaches(query))
    }

    /// Waits for the derivation's inputs, resolves it, and finds the packages that it needs.
    fn plan_from_inputs(
        &mut self,
        path: &StorePath,
        derivation: &Derivation,
        goal: PlanGoal,
    ) -> Result<NextAction> {
        let builder = self.builder;
        let inputs = derivation.input_derivations.keys();
        let missing: Vec<_> =
            inputs.filter(|input| !self.realised.contains_key(input)).cloned().collect();
        if !missing.is_empty() {
            if let Ok(Some(builtin)) = builder.builtin(derivation) {
                builtin.check_host()?;
            }
            let will_run = matches!(static_output_paths(derivation), Ok(Some(_)))
                || goal == PlanGoal::Check
                || !builder.may_use_cache(path, derivation);
            return Ok(NextAction::Wait { inputs: missing, will_run });
        }
        let mut resolved = derivation.resolve(|input, output| {
            let path = self.realised[input].get(output).cloned();
            path.ok_or_else(|| Error::input(format!("{input} has no output '{output}'")))
        })?;

        // A derivation that only lists packages is replaced by one that installs their pinned versions.
        if let Some(replacement) = self.packages.replacement(&resolved)? {
            self.inherit_revocability(path, derivation);
            return Ok(if goal == PlanGoal::Pin {
                NextAction::Pinned
            } else if self.realised.contains_key(&replacement.path) {
                NextAction::Done(Outputs::from([("out".to_owned(), replacement.output)]))
            } else {
                NextAction::Wait { inputs: vec![replacement.path], will_run: false }
            });
        }
        let mut rootfs = None;
        let mut rootfs_path = None;
        if builder.builtin(&resolved)?.is_none() {
            rootfs_path = own_rootfs(&resolved)?;
            if rootfs_path.is_none() {
                rootfs_path = Some(rootfs.insert(self.add_rootfs(&mut resolved)?).output.clone());
            }
        }
        if goal == PlanGoal::Pin {
            return Ok(NextAction::Pinned);
        }

        resolved
            .assign_paths(|_| unreachable!("a resolved derivation has no input derivations"))?;
        let cache_key = resolved.path(&resolved.to_aterm())?;
        let origin = fetch_origin::origin_of(builder, derivation)?;
        let task = builder.task(&resolved)?;
        let test_alias_key = match task.activity {
            Activity::Test => Some(self.alias_keys.current_key(path)?),
            _ => None,
        };
        let ready = ReadyDerivation {
            path: path.clone(),
            resolved,
            cache_key,
            rootfs: rootfs_path,
            task,
            origin,
            cached_outputs: None,
            is_check: goal == PlanGoal::Check,
            test_alias_key,
        };
        self.plan_resolved(derivation, ready, rootfs)
    }

    /// Looks for the result of a resolved derivation, in the store and then in the binary caches. If the
    /// derivation has to run, this first waits for its root file system.
    fn plan_resolved(
        &mut self,
        unresolved: &Derivation,
        mut ready: ReadyDerivation,
        rootfs: Option<GeneratedDerivation>,
    ) -> Result<NextAction> {
        let builder = self.builder;
        if let Some(keys) = failure_history::history_keys(builder, &ready)? {
            for key in keys {
                if let Some(action) = self.query_failure_history(&ready.path, key) {
                    return Ok(action);
                }
            }
        }
        ready.cached_outputs = builder.cached_outputs(&ready)?;
        let has_failed = match &ready.test_alias_key {
            Some(alias_key) => failure_history::spec_has_failed(builder, alias_key)?,
            None => false,
        };
        if ready.cached_outputs.is_none() && !ready.is_check && !has_failed {
            let origin = || Ok(ready.origin.clone());
            let cache_key = || Ok(Some(ready.cache_key.clone()));
            let query = substitution::result_query(
                builder,
                &ready.path,
                &ready.resolved,
                origin,
                cache_key,
            )?;
            if let Some(action) = self.query_once(query) {
                return Ok(action);
            }
        }
        let must_run = ready.cached_outputs.is_none() || ready.is_check;
        if must_run
            && let Some(rootfs) = rootfs
            && !self.realised.contains_key(&rootfs.path)
        {
            return Ok(NextAction::Wait { inputs: vec![rootfs.path], will_run: true });
        }
        // An alias key bypasses the inputs, so it would not notice that an input's result was revoked.
        let has_revocable_input = self.inherit_revocability(&ready.path, unresolved);
        if !has_revocable_input && ready.origin.is_none() {
            self.add_alias(unresolved, &ready)?;
        }
        Ok(match ready.cached_outputs {
            Some(outputs) if !must_run => NextAction::Done(outputs),
            _ => NextAction::Run(Box::new(ready)),
        })
    }

    /// Marks the derivation as revocable if one of its inputs is, and returns whether it has a
    /// revocable input.
    fn inherit_revocability(&mut self, path: &StorePath, derivation: &Derivation) -> bool {
        let has_revocable_input =
            derivation.input_derivations.keys().any(|input| self.revocable.contains(input));
        if has_revocable_input {
            self.revocable.insert(path.clone());
        }
        has_revocable_input
    }

    /// Schedules an alias key for the derivation, if finding its result would otherwise need its inputs.
    fn add_alias(&mut self, unresolved: &Derivation, ready: &ReadyDerivation) -> Result<()> {
        if unresolved.input_derivations.is_empty() || static_output_paths(unresolved)?.is_some() {
            return Ok(());
        }
        if static_output_paths(&ready.resolved)?.is_some() {
            self.alias_keys.add(&ready.path, None);
        } else if has_floating_outputs(&ready.resolved) {
            self.alias_keys.add(&ready.path, Some(&ready.cache_key));
        }
        Ok(())
    }

    /// Chooses the root file system of a sandboxed build, and records it in `resolved`, so that it
    /// becomes part of the cache key.
    ///
    /// The default root file system is not recorded, so that a derivation without packages gets the same
    /// output paths as in Nix. Like `/bin/sh` in Nix's sandbox, the default is not an input.
    fn add_rootfs(&mut self, resolved: &mut Derivation) -> Result<GeneratedDerivation> {
        if resolved.system != SYSTEM {
            let system = &resolved.system;
            return Err(Error::input(format!("it is for '{system}'; only {SYSTEM} can be built")));
        }
        let rootfs = self.packages.build_rootfs(resolved)?;
        if !rootfs.is_default {
            let attribute = self.builder.packages.rootfs_attribute();
            resolved.env.insert(attribute.into(), rootfs.derivation.output.to_string().into());
        }
        Ok(rootfs.derivation)
    }
}

/// Returns the root file system that a derivation has chosen itself, such as that of a container image. The
/// attribute `__buildRootfs` names it, and it has to be one of the derivation's inputs.
fn own_rootfs(resolved: &Derivation) -> Result<Option<StorePath>> {
    let Some(text) = resolved.variable("__buildRootfs") else { return Ok(None) };
    match String::from_utf8_lossy(text).parse() {
        Ok(path) if resolved.input_sources.contains(&path) => Ok(Some(path)),
        _ => Err(Error::input("its attribute __buildRootfs is not one of its inputs")),
    }
}
