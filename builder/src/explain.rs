//! Implements `--explain`: says why a derivation has to run.
//!
//! The store keeps the last few derivations that have run under each package name. They are kept in
//! *resolved* form, in which each input derivation is replaced by the paths of its outputs. A
//! derivation that has to run is compared with each of them, and the shortest list of differences
//! is reported.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};
use store_core::{CacheEntry, Derivation, RootfsLayer, StorePath, TreeDifference};

use crate::ready::ReadyDerivation;
use crate::{Activity, Builder, ProgressTask};

/// How many runs are kept for each package name.
const MAX_PAST_RUNS: usize = 6;
/// The old and new values of an attribute are quoted only if neither has more bytes than this.
const MAX_QUOTED_LENGTH: usize = 40;
/// How many changed packages are listed before the rest are only counted.
const MAX_LISTED_PACKAGES: usize = 5;

/// Caches the recent runs of a package name, newest first.
struct RunHistory;

impl CacheEntry for RunHistory {
    const KIND: &str = "history";
    type Key = [u8];
    type Value = Vec<PastRun>;
}

/// One run of a derivation. It is stored with postcard, so the order of the fields matters.
#[derive(Serialize, Deserialize)]
struct PastRun {
    /// The store path of the resolved derivation.
    cache_key: String,
    /// The resolved derivation, in the ATerm format of `.drv` files.
    aterm: BString,
    passed: bool,
}

/// Returns the reasons why `ready` has to run. Each reason fits after "because".
pub(crate) fn reasons_to_run(builder: &Builder, ready: &ReadyDerivation) -> Vec<String> {
    let past_runs = read_past_runs(builder, ready);
    let cache_key = ready.cache_key.to_string();
    let reason = if ready.cached_outputs.is_some() {
        "--check builds it a second time"
    } else if builder.is_refetch(ready) {
        "its URL or script has changed, but its hash has not"
    } else if !builder.may_use_cache(&ready.path, &ready.resolved) {
        "it may not use a cached result"
    } else if let Some(same_run) = past_runs.iter().find(|run| run.cache_key == cache_key) {
        if same_run.passed { "its result is no longer in the store" } else { "it failed last time" }
    } else if let Some(changes) = fewest_changes(builder, &past_runs, &ready.resolved) {
        return changes;
    } else if matches!(ready.task.activity, Activity::Download { .. }) {
        "it is not in the store"
    } else {
        "this store has no record of an earlier run of it"
    };
    vec![reason.into()]
}

/// Adds a run to the history of its package name.
pub(crate) fn record_run(builder: &Builder, ready: &ReadyDerivation, passed: bool) {
    if !has_run_history(&ready.task) {
        return;
    }
    let cache_key = ready.cache_key.to_string();
    let mut runs = read_past_runs(builder, ready);
    runs.retain(|run| run.cache_key != cache_key);
    runs.insert(0, PastRun { cache_key, aterm: ready.resolved.to_aterm().into(), passed });
    runs.truncate(MAX_PAST_RUNS);
    builder.store.cache().put::<RunHistory>(package_name(&ready.resolved), &runs);
}

fn read_past_runs(builder: &Builder, ready: &ReadyDerivation) -> Vec<PastRun> {
    builder.store.cache().get::<RunHistory>(package_name(&ready.resolved)).unwrap_or_default()
}

/// Returns how `new` differs from the most similar of `past_runs`.
fn fewest_changes(
    builder: &Builder,
    past_runs: &[PastRun],
    new: &Derivation,
) -> Option<Vec<String>> {
    past_runs
        .iter()
        .filter_map(|run| Derivation::from_aterm(&run.cache_key.parse().ok()?, &run.aterm).ok())
        .map(|old| describe_changes(builder, &old, new))
        .filter(|changes| !changes.is_empty())
        .min_by_key(Vec::len)
}

/// Whether runs of this kind are recorded, so that later runs can be compared with them.
pub(crate) fn has_run_history(task: &ProgressTask) -> bool {
    !matches!(task.activity, Activity::Quiet | Activity::Download { .. })
}

/// Returns the derivation's name without its version if possible, so that versions share one history.
fn package_name(derivation: &Derivation) -> &[u8] {
    derivation.variable("pname").unwrap_or(derivation.name.as_bytes())
}

/// Describes each difference between two resolved derivations.
fn describe_changes(builder: &Builder, old: &Derivation, new: &Derivation) -> Vec<String> {
    let mut changes = Vec::new();
    // A removed input and an added input with the same name are one input that has changed.
    let mut added: Vec<_> = new.input_sources.difference(&old.input_sources).collect();
    let mut changed_inputs = Vec::new();
    for before in old.input_sources.difference(&new.input_sources) {
        match added.iter().position(|after| after.name() == before.name()) {
            Some(index) => changed_inputs.push((before, added.remove(index))),
            None => changes.push(format!("the input {} was removed", before.name())),
        }
    }
    for input in added {
        changes.push(format!("the input {} was added", input.name()));
    }
    for (before, after) in &changed_inputs {
        changes.push(describe_changed_input(builder, before, after));
    }

    // A value that differs only in the paths of changed inputs is not reported again.
    let is_equivalent = |before: &BString, after: &BString| {
        if before == after {
            return true;
        }
        let mut updated = before.to_vec();
        for (old_path, new_path) in &changed_inputs {
            updated = updated.replace(old_path.to_basename(), new_path.to_basename());
        }
        updated == *after
    };
    let names: BTreeSet<_> = old.env.keys().chain(new.env.keys()).collect();
    for name in names {
        let before = old.env.get(name);
        let after = new.env.get(name);
        if before.zip(after).is_some_and(|(before, after)| is_equivalent(before, after)) {
            continue;
        }
        let is_output = new.outputs.keys().any(|output| name == output);
        let is_internal = name.starts_with(b"__") && name != "__json";
        if name == builder.packages.rootfs_attribute() {
            changes.push(describe_changed_rootfs(builder, before, after));
        } else if !is_output && !is_internal {
            changes.push(describe_changed_attribute(name, before, after));
        }
    }

    let is_same_command = is_equivalent(&old.builder, &new.builder)
        && old.args.len() == new.args.len()
        && old.args.iter().zip(&new.args).all(|(before, after)| is_equivalent(before, after));
    if !is_same_command {
        changes.push("its builder or the builder's arguments changed".into());
    }
    changes
}

fn describe_changed_attribute(
    name: &BString,
    before: Option<&BString>,
    after: Option<&BString>,
) -> String {
    let Some(before) = before else { return format!("the attribute {name} was added") };
    let Some(after) = after else { return format!("the attribute {name} was removed") };
    if before.len().max(after.len()) <= MAX_QUOTED_LENGTH {
        format!("the attribute {name} changed from {before:?} to {after:?}")
    } else {
        format!("the attribute {name} changed")
    }
}

fn describe_changed_input(builder: &Builder, before: &StorePath, after: &StorePath) -> String {
    let name = after.name();
    if let Some(versions) = describe_changed_versions(builder, before, after) {
        return format!("the packages of {name} changed: {versions}");
    }
    if let Ok(old_tree) = builder.store.tree(before)
        && let Ok(new_tree) = builder.store.tree(after)
    {
        let differences = old_tree.differences(&new_tree);
        let Some(first) = differences.first() else {
            return format!("the input {name} has the same files, but its references changed");
        };
        // An empty path means that the object as a whole differs, so there are no files to list.
        if first.path != *"" {
            return format!("the input {name} changed: {}", TreeDifference::summary(&differences));
        }
    }
    format!("the input {name} changed")
}

/// Describes a change of the attribute that holds the store path of a build's root file system.
fn describe_changed_rootfs(
    builder: &Builder,
    before: Option<&BString>,
    after: Option<&BString>,
) -> String {
    let parse = |value: Option<&BString>| value?.to_str().ok()?.parse::<StorePath>().ok();
    // A derivation without the attribute runs in the base system, which has only the essential
    // packages. Every root file system is layered on top of the base system, so the path of the
    // base system can be taken from the derivation that does have the attribute.
    let lowest_layer = |value| {
        std::iter::successors(parse(value), |layer| {
            RootfsLayer::parent(&builder.store, layer).ok()?
        })
        .last()
    };
    let label = builder.packages.rootfs_packages_label();
    if let Some(old_rootfs) = parse(before).or_else(|| lowest_layer(after))
        && let Some(new_rootfs) = parse(after).or_else(|| lowest_layer(before))
        && let Some(versions) = describe_changed_versions(builder, &old_rootfs, &new_rootfs)
    {
        return format!("its {label} changed: {versions}");
    }
    format!("its {label} changed")
}

/// Lists the packages that differ between two root file systems. Returns `None` if none differ, or if
/// the versions in either object are unknown.
fn describe_changed_versions(
    builder: &Builder,
    before: &StorePath,
    after: &StorePath,
) -> Option<String> {
    let before = builder.packages.installed_versions(before)?;
    let after = builder.packages.installed_versions(after)?;
    let mut changes = Vec::new();
    for name in BTreeSet::from_iter(before.keys().chain(after.keys())) {
        match (before.get(name), after.get(name)) {
            (Some(old), Some(new)) if old == new => {}
            (Some(old), Some(new)) => changes.push(format!("{name} {old} -> {new}")),
            (None, _) => changes.push(format!("{name} added")),
            (_, None) => changes.push(format!("{name} removed")),
        }
    }
    if changes.is_empty() {
        return None;
    }
    let unlisted = changes.len().saturating_sub(MAX_LISTED_PACKAGES);
    if unlisted > 1 {
        changes.truncate(MAX_LISTED_PACKAGES);
        changes.push(format!("and {unlisted} more"));
    }
    Some(changes.join(", "))
}
