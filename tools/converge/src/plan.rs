//! The paths to run: a state is a set of actions that have run, and an edge runs one more.
//!
//! The graph has an edge for each action from the state of its ancestors alone, where a missing
//! dependency shows, and edges on which each pair is checked. Long paths check many pairs, so two do for
//! actions that have no order at all. With `pairwise`, each pair has the smallest state that can show it.

use std::collections::BTreeSet;

use super::goals::Goals;
use super::order::Order;

pub(super) struct Plan {
    /// Sorted, so those that begin alike are neighbours, and none is the start of another.
    pub cases: Vec<Vec<Step>>,
}

#[derive(Clone)]
pub(super) struct Step {
    pub action: usize,
    /// Empty if an earlier case has this step.
    pub asserted: Vec<usize>,
    pub is_shared: bool,
}

impl Plan {
    pub(super) fn new(order: &Order, goals: &Goals, pairwise: bool) -> Self {
        let mut paths = if pairwise { smallest(order, goals) } else { few(order, goals.clone()) };
        paths.sort_unstable();
        let (mut goals, mut cases, mut before) = (goals.clone(), Vec::new(), Vec::new());
        for (number, path) in paths.iter().enumerate() {
            if paths.get(number + 1).is_some_and(|next| next.starts_with(path)) {
                continue;
            }
            let path = goals.useful(order, path);
            let shared = path.iter().zip(&before).take_while(|(a, b)| a == b).count();
            let steps = path.iter().enumerate().map(|(at, &action)| {
                let asserted =
                    if at < shared { Vec::new() } else { goals.meet(order, &path[..=at]) };
                Step { action, asserted, is_shared: at < shared }
            });
            if shared < path.len() {
                cases.push(steps.collect());
                before = path.to_vec();
            }
        }
        Self { cases }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = Vec<usize>> {
        self.cases.iter().map(|case| case.iter().map(|step| step.action).collect())
    }
}

fn smallest(order: &Order, goals: &Goals) -> Vec<Vec<usize>> {
    let all = 0..order.len();
    let pairs = all.clone().flat_map(|action| all.clone().map(move |by| (action, by)));
    let pairs = pairs.filter(|&(action, by)| goals.is_open(action, by));
    let alone = all.clone().filter(|it| goals.alone[*it]).map(|it| (it, it));
    let paths = pairs.chain(alone).map(|(action, by)| order.shortest(action, by));
    BTreeSet::from_iter(paths).into_iter().collect()
}

fn few(order: &Order, mut goals: Goals) -> Vec<Vec<usize>> {
    let (all, mut paths) = (0..order.len(), Vec::new());
    let mut add = |path: Vec<usize>, goals: &mut Goals| {
        let path = goals.useful(order, &path).to_vec();
        (1..=path.len()).for_each(|length| _ = goals.meet(order, &path[..length]));
        paths.push(path);
    };
    // The script's own order is the one that matters most.
    add(order.leading_to(all.clone()), &mut goals);
    let alone = order.leading_to(all.clone()).into_iter().rev().map(|it| (it, it));
    let pairs = all.clone().rev().flat_map(|action| all.clone().map(move |by| (action, by)));
    for (action, by) in alone.chain(pairs) {
        if goals.is_open(action, by) || action == by && goals.alone[action] {
            add(extended(order, &goals, order.shortest(action, by)), &mut goals);
        }
    }
    paths
}

/// Each further action is one that many others are still to follow, and few to precede.
fn extended(order: &Order, goals: &Goals, mut path: Vec<usize>) -> Vec<usize> {
    if !goals.has_pairs() {
        return path;
    }
    let mut is_in = vec![false; order.len()];
    path.iter().for_each(|it| is_in[*it] = true);
    let mut left = Vec::from_iter((0..order.len()).filter(|it| !is_in[*it]));
    let lead = |a: usize, b: usize| i32::from(goals.is_open(a, b)) - i32::from(goals.is_open(b, a));
    let mut scores =
        Vec::from_iter((0..order.len()).map(|a| left.iter().map(|b| lead(a, *b)).sum::<i32>()));
    loop {
        let ready = left.iter().copied().filter(|it| order.after(*it).iter().all(|it| is_in[*it]));
        let Some(next) = ready.min_by_key(|it| -scores[*it]) else { return path };
        left.retain(|it| *it != next);
        left.iter().for_each(|it| scores[*it] -= lead(*it, next));
        is_in[next] = true;
        path.push(next);
    }
}
