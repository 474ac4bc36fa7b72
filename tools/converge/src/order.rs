//! The dependencies among the actions of a configuration script.
//!
//! An action is a shell command, a Puppet resource or an Ansible task, and is identified by its
//! index in the script. Its ancestors are the actions that must run before it, directly or
//! indirectly. A sequence is a list of actions in which each follows all its ancestors.

use std::collections::HashMap;

use store_core::{Error, Result};

use crate::script::ScriptAction;

/// `store converge` tests pairs of actions, so its work grows with the square of the number of actions.
const MAX_ACTIONS: usize = 1000;

/// The dependency graph of a script. It has no cycle.
pub(super) struct DependencyOrder {
    /// For each action, its sorted direct dependencies.
    dependencies: Vec<Vec<usize>>,
    /// `ancestors[a][b]` says whether `b` is an ancestor of `a`.
    ancestors: Vec<Vec<bool>>,
}

impl DependencyOrder {
    /// Fails if the script has no action, too many actions, an unknown dependency or a cycle.
    pub(super) fn new(actions: &[ScriptAction]) -> Result<Self> {
        let count = actions.len();
        if count == 0 {
            return Err(Error::input("the script has no action"));
        }
        if count > MAX_ACTIONS {
            let message = format!("the script has {count} actions, but the limit is {MAX_ACTIONS}");
            return Err(Error::input(message).hint("test it in parts"));
        }
        let index_by_name: HashMap<_, _> =
            actions.iter().map(|action| &action.name).zip(0..).collect();
        let mut dependencies = Vec::new();
        for action in actions {
            let mut indices: Vec<usize> = Vec::new();
            for name in &action.after {
                let index = index_by_name
                    .get(name)
                    .ok_or_else(|| unknown_dependency(action, name, actions))?;
                indices.push(*index);
            }
            indices.sort_unstable();
            dependencies.push(indices);
        }

        let mut order = Self { dependencies, ancestors: Vec::new() };
        if let Some(cycle) = order.find_cycle() {
            let names: Vec<_> =
                cycle.iter().chain(&cycle[..1]).map(|index| &*actions[*index].name).collect();
            let message = format!("there is a cycle: {}", names.join(" comes after "));
            return Err(with_location(Error::input(message), &actions[cycle[0]]));
        }
        order.compute_ancestors();
        Ok(order)
    }

    pub(super) fn action_count(&self) -> usize {
        self.dependencies.len()
    }

    /// Returns the actions that `action` directly depends on.
    pub(super) fn dependencies(&self, action: usize) -> &[usize] {
        &self.dependencies[action]
    }

    /// Whether `earlier` must run before `later`.
    pub(super) fn is_ancestor(&self, earlier: usize, later: usize) -> bool {
        self.ancestors[later][earlier]
    }

    /// Makes `later` depend on `earlier`. Returns `false`, and changes nothing, if the two actions already
    /// have an order.
    pub(super) fn add_dependency(&mut self, earlier: usize, later: usize) -> bool {
        if earlier == later || self.is_ancestor(later, earlier) || self.is_ancestor(earlier, later)
        {
            return false;
        }
        self.dependencies[later].push(earlier);
        self.dependencies[later].sort_unstable();
        self.compute_ancestors();
        true
    }

    /// Returns a sequence that runs `targets` in turn, each preceded by its ancestors that have not run yet.
    pub(super) fn sequence_for(&self, targets: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut sequence = Vec::new();
        let mut is_visited = vec![false; self.action_count()];
        for action in targets {
            self.append_with_ancestors(action, &mut is_visited, &mut sequence);
        }
        sequence
    }

    /// Returns all actions, in the script's own order as far as their dependencies allow.
    pub(super) fn full_sequence(&self) -> Vec<usize> {
        self.sequence_for(0..self.action_count())
    }

    /// Returns the shortest sequence that contains `earlier` and ends with `last`. `earlier` comes as late
    /// in it as possible.
    pub(super) fn shortest_sequence(&self, earlier: usize, last: usize) -> Vec<usize> {
        let others = self.dependencies[last].iter().copied().filter(|other| *other != earlier);
        let (descendants, unrelated): (Vec<_>, Vec<_>) =
            others.partition(|other| self.is_ancestor(earlier, *other));
        self.sequence_for([unrelated, vec![earlier], descendants, vec![last]].concat())
    }

    fn append_with_ancestors(
        &self,
        action: usize,
        is_visited: &mut [bool],
        sequence: &mut Vec<usize>,
    ) {
        if is_visited[action] {
            return;
        }
        is_visited[action] = true;
        for &dependency in &self.dependencies[action] {
            self.append_with_ancestors(dependency, is_visited, sequence);
        }
        sequence.push(action);
    }

    fn compute_ancestors(&mut self) {
        let count = self.action_count();
        self.ancestors = vec![vec![false; count]; count];
        for action in self.full_sequence() {
            let mut row = std::mem::take(&mut self.ancestors[action]);
            for &dependency in self.dependencies[action].iter().rev() {
                // If this is already an ancestor, its own ancestors are in the row too.
                if row[dependency] {
                    continue;
                }
                row[dependency] = true;
                for (is_ancestor, inherited) in row.iter_mut().zip(&self.ancestors[dependency]) {
                    *is_ancestor |= inherited;
                }
            }
            self.ancestors[action] = row;
        }
    }

    /// Returns actions of which each depends on the next, and the last depends on the first.
    fn find_cycle(&self) -> Option<Vec<usize>> {
        let mut can_run = vec![false; self.action_count()];
        for action in self.full_sequence() {
            can_run[action] =
                self.dependencies[action].iter().all(|dependency| can_run[*dependency]);
        }
        // An action that cannot run has a dependency that cannot run, so following those leads to a cycle.
        let mut chain = vec![can_run.iter().position(|can_run| !can_run)?];
        loop {
            let dependencies = &self.dependencies[*chain.last()?];
            let next = *dependencies.iter().find(|dependency| !can_run[**dependency])?;
            match chain.iter().position(|action| *action == next) {
                Some(start) => return Some(chain.split_off(start)),
                None => chain.push(next),
            }
        }
    }
}

fn unknown_dependency(action: &ScriptAction, name: &str, actions: &[ScriptAction]) -> Error {
    let mut error = Error::input(format!(
        "{} has to run after '{name}', and there is no such action",
        action.name
    ));
    let distances =
        actions.iter().map(|other| (strsim::osa_distance(name, &other.name), &other.name));
    if let Some((distance, similar)) = distances.min()
        && distance <= 1 + name.len() / 4
    {
        error = error.hint(format!("did you mean '{similar}'?"));
    }
    with_location(error, action)
}

fn with_location(error: Error, action: &ScriptAction) -> Error {
    match &action.location {
        Some(location) => error.during(location),
        None => error,
    }
}
