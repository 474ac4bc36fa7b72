//! What is still to be checked.

use super::order::Order;
use super::script::Action;

#[derive(Clone)]
pub(super) struct Goals {
    /// Whether each action is still to be run after its ancestors alone.
    pub alone: Vec<bool>,
    /// Whether the first action is still to be asserted right after the second, which may be itself.
    pairs: Vec<Vec<bool>>,
    open_pairs: usize,
    is_asserted: Vec<bool>,
}

impl Goals {
    pub(super) fn new(order: &Order, actions: &[Action]) -> Self {
        let is_asserted = Vec::from_iter(actions.iter().map(|it| !it.is_consequence));
        let row = |action: usize| {
            Vec::from_iter(
                (0..order.len()).map(|by| is_asserted[action] && !order.is_ancestor(by, action)),
            )
        };
        let pairs = Vec::from_iter((0..order.len()).map(row));
        let open_pairs = pairs.iter().flatten().filter(|it| **it).count();
        Self { alone: vec![true; order.len()], pairs, open_pairs, is_asserted }
    }

    pub(super) fn count(&self) -> usize {
        self.open_pairs + self.alone.iter().filter(|it| **it).count()
    }

    pub(super) fn has_pairs(&self) -> bool {
        self.open_pairs > 0
    }

    pub(super) fn is_open(&self, action: usize, by: usize) -> bool {
        self.pairs[action][by]
    }

    pub(super) fn close(&mut self, action: usize, by: usize) {
        self.open_pairs -= usize::from(std::mem::take(&mut self.pairs[action][by]));
    }

    pub(super) fn close_where(&mut self, is_closed: impl Fn(usize, usize) -> bool) {
        let all = 0..self.alone.len();
        for (action, by) in all.clone().flat_map(|action| all.clone().map(move |by| (action, by))) {
            if self.is_open(action, by) && is_closed(action, by) {
                self.close(action, by);
            }
        }
    }

    /// The actions of a path that are to be asserted at its end, in its order.
    pub(super) fn at(&self, path: &[usize]) -> Vec<usize> {
        let Some(&last) = path.last() else { return Vec::new() };
        path.iter().copied().filter(|it| self.is_asserted[*it] && self.is_open(*it, last)).collect()
    }

    /// Whether its last action is still to be run alone, and is so here.
    pub(super) fn is_alone(&self, order: &Order, path: &[usize]) -> bool {
        path.split_last().is_some_and(|(&last, before)| {
            self.alone[last] && before.iter().all(|it| order.is_ancestor(*it, last))
        })
    }

    /// A path without the steps at its end that check nothing.
    pub(super) fn useful<'a>(&self, order: &Order, mut path: &'a [usize]) -> &'a [usize] {
        while !path.is_empty() && self.at(path).is_empty() && !self.is_alone(order, path) {
            path = &path[..path.len() - 1];
        }
        path
    }

    /// Closes all that the last step of a path checks, and gives the assertions among that.
    pub(super) fn meet(&mut self, order: &Order, path: &[usize]) -> Vec<usize> {
        let (asserted, last) = (self.at(path), path[path.len() - 1]);
        self.alone[last] &= !self.is_alone(order, path);
        asserted.iter().for_each(|action| self.close(*action, last));
        asserted
    }
}
