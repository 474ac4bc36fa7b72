//! Which actions have to come before which. An action is its number, in the order of the script.

use std::collections::HashMap;

use store_core::{Error, Result};

use super::script::Action;

/// The assertions grow with the square of the actions.
const MOST_ACTIONS: usize = 1000;

pub(super) struct Order {
    /// Directly, in their order.
    after: Vec<Vec<usize>>,
    /// For each action, whether each other is its ancestor.
    ancestors: Vec<Vec<bool>>,
}

impl Order {
    pub(super) fn new(actions: &[Action]) -> Result<Self> {
        match actions.len() {
            0 => return Err(Error::input("the script has no action")),
            1..=MOST_ACTIONS => {}
            count => {
                let problem =
                    format!("the script has {count} actions, and may have {MOST_ACTIONS}");
                return Err(Error::input(problem).hint("test it in parts"));
            }
        }
        let numbers = HashMap::<_, _>::from_iter(actions.iter().map(|it| &it.name).zip(0..));
        let after = actions.iter().map(|action| {
            let found = action.after.iter().map(|name| {
                numbers.get(name).copied().ok_or_else(|| unknown(action, name, actions))
            });
            found.collect::<Result<Vec<usize>>>()
        });
        let mut order = Self { after: after.collect::<Result<_>>()?, ancestors: Vec::new() };
        order.after.iter_mut().for_each(|it| it.sort_unstable());
        if let Some(cycle) = order.cycle() {
            let names =
                Vec::from_iter(cycle.iter().chain(&cycle[..1]).map(|it| &*actions[*it].name));
            let problem = format!("there is a cycle: {}", names.join(" comes after "));
            return Err(placed(&actions[cycle[0]], Error::input(problem)));
        }
        order.close();
        Ok(order)
    }

    pub(super) fn len(&self) -> usize {
        self.after.len()
    }

    pub(super) fn after(&self, action: usize) -> &[usize] {
        &self.after[action]
    }

    pub(super) fn is_ancestor(&self, action: usize, of: usize) -> bool {
        self.ancestors[of][action]
    }

    /// Has `later` follow `earlier` from now on. Says whether that is both new and possible.
    pub(super) fn require(&mut self, earlier: usize, later: usize) -> bool {
        if earlier == later || self.is_ancestor(later, earlier) || self.is_ancestor(earlier, later)
        {
            return false;
        }
        self.after[later].push(earlier);
        self.after[later].sort_unstable();
        self.close();
        true
    }

    /// These actions in turn, each after those of its ancestors that have not come yet.
    pub(super) fn leading_to(&self, actions: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let (mut path, mut is_in) = (Vec::new(), vec![false; self.len()]);
        actions.into_iter().for_each(|action| self.visit(action, &mut is_in, &mut path));
        path
    }

    /// The shortest path that ends with `later` and has `earlier`, as late as it can.
    pub(super) fn shortest(&self, earlier: usize, later: usize) -> Vec<usize> {
        let others = self.after[later].iter().copied().filter(|it| *it != earlier);
        let (bound, free): (Vec<_>, Vec<_>) = others.partition(|it| self.is_ancestor(earlier, *it));
        self.leading_to([free, vec![earlier], bound, vec![later]].concat())
    }

    fn visit(&self, action: usize, is_in: &mut [bool], path: &mut Vec<usize>) {
        if !std::mem::replace(&mut is_in[action], true) {
            self.after[action].iter().for_each(|it| self.visit(*it, is_in, path));
            path.push(action);
        }
    }

    fn close(&mut self) {
        self.ancestors = vec![vec![false; self.len()]; self.len()];
        for action in self.leading_to(0..self.len()) {
            let mut all = std::mem::take(&mut self.ancestors[action]);
            for &earlier in self.after[action].iter().rev() {
                if !std::mem::replace(&mut all[earlier], true) {
                    all.iter_mut()
                        .zip(&self.ancestors[earlier])
                        .for_each(|(ours, theirs)| *ours |= theirs);
                }
            }
            self.ancestors[action] = all;
        }
    }

    /// Each of its actions comes after the next.
    fn cycle(&self) -> Option<Vec<usize>> {
        let mut is_free = vec![false; self.len()];
        for action in self.leading_to(0..self.len()) {
            is_free[action] = self.after[action].iter().all(|it| is_free[*it]);
        }
        let mut walk = vec![is_free.iter().position(|it| !it)?];
        loop {
            let next = *self.after[*walk.last()?].iter().find(|it| !is_free[**it])?;
            match walk.iter().position(|it| *it == next) {
                Some(start) => return Some(walk.split_off(start)),
                None => walk.push(next),
            }
        }
    }
}

fn unknown(action: &Action, name: &str, actions: &[Action]) -> Error {
    let problem = format!("{} is to come after '{name}', and there is no such action", action.name);
    let distances = actions.iter().map(|it| (strsim::osa_distance(name, &it.name), &it.name));
    let near = distances.min().filter(|(distance, _)| *distance <= 1 + name.len() / 4);
    let hint = near.map(|(_, near)| format!("did you mean '{near}'?"));
    placed(action, Error { hint, ..Error::input(problem) })
}

fn placed(action: &Action, error: Error) -> Error {
    action.place.iter().fold(error, Error::during)
}
