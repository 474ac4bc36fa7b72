//! Says why a derivation has to be run, by comparing it with the last few of its name that were.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};
use store_core::{Derivation, Difference, Layer, Store, StorePath};

use crate::attempt::Ready;
use crate::{Activity, Builder, Task};

const HISTORY: &str = "history";
/// How many runs of one name are remembered.
const DEPTH: usize = 6;
/// A longer value is not quoted.
const SHORT: usize = 40;
pub(crate) const ROOT_VARIABLE: &str = "__debianRoot";

#[derive(Serialize, Deserialize)]
struct Run {
    /// The path and the text of the resolved derivation.
    key: String,
    text: BString,
    passed: bool,
}

impl Builder {
    /// Enters a run in the history of its name.
    pub(crate) fn note_run(&self, ready: &Ready, passed: bool) {
        if has_history(&ready.task) {
            let (key, text) = (ready.key.to_string(), ready.resolved.to_aterm().into());
            let mut runs = self.history(ready);
            runs.retain(|run| run.key != key);
            runs.insert(0, Run { key, text, passed });
            runs.truncate(DEPTH);
            self.store.notes(HISTORY).write(subject(&ready.resolved), &runs);
        }
    }

    /// Each fits after "because".
    pub(crate) fn reasons(&self, ready: &Ready) -> Vec<String> {
        let runs = self.history(ready);
        let same = runs.iter().find(|run| run.key == ready.key.to_string());
        let reason = match same {
            _ if ready.earlier.is_some() => "it is being checked",
            _ if self.is_refetch(ready) => "its hash was last seen with another URL or script",
            _ if !self.may_recall(&ready.path, &ready.resolved) => "it is not to be remembered",
            Some(Run { passed: false, .. }) => "it failed last time",
            Some(_) => "its result is no longer in the store",
            None => {
                let earlier = runs.iter().filter_map(|run| {
                    Derivation::from_aterm(&run.key.parse().ok()?, &run.text).ok()
                });
                let changes = earlier.map(|old| changes(&self.store, &old, &ready.resolved));
                match changes.filter(|changes| !changes.is_empty()).min_by_key(Vec::len) {
                    Some(fewest) => return fewest,
                    None if matches!(ready.task.activity, Activity::Download { .. }) => {
                        "it is not in the store"
                    }
                    None => "this store remembers no earlier run of it",
                }
            }
        };
        vec![reason.into()]
    }

    fn history(&self, ready: &Ready) -> Vec<Run> {
        self.store.notes(HISTORY).read(subject(&ready.resolved)).unwrap_or_default()
    }
}

/// Whether its runs are noted, so that a later one can be compared with them.
pub(crate) fn has_history(task: &Task) -> bool {
    !matches!(task.activity, Activity::Quiet | Activity::Download { .. })
}

/// A new version is the same package.
fn subject(derivation: &Derivation) -> &[u8] {
    derivation.variable("pname").unwrap_or(derivation.name.as_bytes())
}

fn changes(store: &Store, old: &Derivation, new: &Derivation) -> Vec<String> {
    let mut added: Vec<_> = new.input_sources.difference(&old.input_sources).collect();
    let (mut changes, mut renamed) = (Vec::new(), Vec::new());
    for before in old.input_sources.difference(&new.input_sources) {
        match added.iter().position(|after| after.name() == before.name()) {
            Some(index) => renamed.push((before, added.remove(index))),
            None => changes.push(format!("the input {} was removed", before.name())),
        }
    }
    changes.extend(added.iter().map(|input| format!("the input {} was added", input.name())));
    changes.extend(renamed.iter().map(|(before, after)| changed_input(store, before, after)));

    // A mention of a changed input is no further news.
    let is_same = |before: &BString, after: &BString| {
        let rename = |text: Vec<u8>, (from, to): &(&StorePath, &StorePath)| {
            text.replace(from.to_basename(), to.to_basename())
        };
        before == after || renamed.iter().fold(before.to_vec(), rename) == *after
    };
    let names: BTreeSet<_> = old.env.keys().chain(new.env.keys()).collect();
    for name in names {
        let is_output = new.outputs.keys().any(|output| name == output);
        changes.push(match (old.env.get(name), new.env.get(name)) {
            (Some(before), Some(after)) if is_same(before, after) => continue,
            (before, after) if name == ROOT_VARIABLE => changed_root(store, before, after),
            _ if is_output || name.starts_with(b"__") && name != "__json" => continue,
            (None, _) => format!("the attribute {name} was added"),
            (_, None) => format!("the attribute {name} was removed"),
            (Some(before), Some(after)) if before.len().max(after.len()) <= SHORT => {
                format!("the attribute {name} changed from {before:?} to {after:?}")
            }
            _ => format!("the attribute {name} changed"),
        });
    }
    let words = |it: &Derivation| [std::slice::from_ref(&it.builder), &it.args].concat();
    let (before, after) = (words(old), words(new));
    if before.len() != after.len() || !before.iter().zip(&after).all(|(a, b)| is_same(a, b)) {
        changes.push("its builder or that one's arguments changed".into());
    }
    changes
}

fn changed_input(store: &Store, before: &StorePath, after: &StorePath) -> String {
    let name = after.name();
    if let Some(versions) = changed_versions(store, before, after) {
        return format!("the packages of {name} changed: {versions}");
    }
    match store.tree(before).and_then(|old| Ok(old.differences(&store.tree(after)?))).as_deref() {
        Ok([]) => format!("what the input {name} refers to changed"),
        Ok(differences) if differences[0].path != *"" => {
            format!("the input {name} changed: {}", Difference::summary(differences))
        }
        _ => format!("the input {name} changed"),
    }
}

fn changed_root(store: &Store, before: Option<&BString>, after: Option<&BString>) -> String {
    let path = |text: Option<&BString>| text?.to_str().ok()?.parse::<StorePath>().ok();
    // One that names no package runs in the base, which is the bottom of the other's.
    let base = |other| {
        let below = |layer: &StorePath| Layer::parent(store, layer).ok()?;
        std::iter::successors(path(other), below).last()
    };
    let roots = path(before).or_else(|| base(after)).zip(path(after).or_else(|| base(before)));
    let versions = roots.and_then(|(a, b)| changed_versions(store, &a, &b));
    format!("its Debian packages changed{}", versions.map_or(String::new(), |it| format!(": {it}")))
}

/// For two roots, if their derivations are still here.
fn changed_versions(store: &Store, before: &StorePath, after: &StorePath) -> Option<String> {
    const SHOWN: usize = 5;
    let (before, after) = (versions(store, before)?, versions(store, after)?);
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let changes = names.into_iter().filter_map(|name| match (before.get(name), after.get(name)) {
        (Some(old), Some(new)) => (old != new).then(|| format!("{name} {old} -> {new}")),
        (None, _) => Some(format!("{name} added")),
        (_, None) => Some(format!("{name} removed")),
    });
    let mut changes: Vec<_> = changes.collect();
    if let more @ 2.. = changes.len().saturating_sub(SHOWN) {
        changes.splice(SHOWN.., [format!("and {more} more")]);
    }
    (!changes.is_empty()).then(|| changes.join(", "))
}

/// The packages of a root and of the layers below it, from the names of their files.
fn versions(store: &Store, root: &StorePath) -> Option<BTreeMap<String, String>> {
    let (mut all, mut layer) = (BTreeMap::new(), Some(root.clone()));
    while let Some(path) = layer {
        let recipe = store.read_derivation(&store.info(&path).ok()?.deriver?).ok()?;
        let paths = |name| {
            Some(recipe.variable(name)?.to_str().ok()?.split(' ').flat_map(str::parse::<StorePath>))
        };
        for deb in paths("debs")? {
            let (name, version) = deb.name().trim_end_matches(".deb").split_once('_')?;
            all.entry(name.to_owned()).or_insert_with(|| version.to_owned());
        }
        layer = paths("parent").and_then(|mut parent| parent.next());
    }
    Some(all)
}
