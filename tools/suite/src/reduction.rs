//! Chooses tests that together reach all that a suite does.

use std::collections::HashSet;

use store_coverage::{Reached, prune, smallest};

#[derive(Clone, Copy, PartialEq)]
pub enum Reduction {
    None,
    /// Each test that adds to those before it.
    ByOrder,
    /// The one that reaches most; then, line by line, the one that adds most of those that add there.
    Diff,
    /// The best of several, those two included, without what it can spare.
    Smallest,
}

impl Reduction {
    /// `lines` has the line of each goal. The positions of the chosen are in the order of the choice.
    pub(super) fn apply(self, all: &[&Reached], lines: &[u32]) -> Vec<usize> {
        // Of tests that reach the same, each way takes the first.
        let mut seen = HashSet::new();
        let firsts = Vec::from_iter((0..all.len()).filter(|it| seen.insert(all[*it])));
        let sets = Vec::from_iter(firsts.iter().map(|it| all[*it]));
        let chosen = match self {
            Self::None => Vec::new(),
            _ if lines.is_empty() => Vec::from_iter(0..sets.len().min(1)),
            Self::ByOrder => by_order(&sets),
            Self::Diff => diff(&sets, lines),
            Self::Smallest => {
                let theirs = [by_order(&sets), diff(&sets, lines)].map(|it| prune(&sets, it));
                [smallest(&sets)].into_iter().chain(theirs).min_by_key(Vec::len).unwrap_or_default()
            }
        };
        chosen.into_iter().map(|it| firsts[it]).collect()
    }
}

fn by_order(sets: &[&Reached]) -> Vec<usize> {
    let mut reached = Reached::default();
    let adds =
        |at: &usize| (sets[*at].beyond(&reached) > 0).then(|| reached.add(sets[*at])).is_some();
    (0..sets.len()).filter(adds).collect()
}

fn diff(sets: &[&Reached], lines: &[u32]) -> Vec<usize> {
    let (mut reached, mut chosen) = (Reached::default(), Vec::new());
    let mut take_best = |is_candidate: &dyn Fn(&Reached, &Reached) -> bool| {
        let candidates = (0..sets.len()).rev().filter(|it| is_candidate(sets[*it], &reached));
        let best = candidates.max_by_key(|it| sets[*it].beyond(&reached));
        best.inspect(|best| reached.add(sets[*best])).map(|best| chosen.push(best)).is_some()
    };
    take_best(&|_, _| true);
    let goals = Vec::from_iter(0..lines.len());
    for line in goals.chunk_by(|a, b| lines[*a] == lines[*b]) {
        while take_best(&|set, reached| {
            line.iter().any(|goal| set.has(*goal) && !reached.has(*goal))
        }) {}
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_keeps_the_coverage_and_the_smallest_is_never_larger() {
        let mut wins = 0;
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (goals, tests, density) =
                (random.u32(1..90), random.usize(..30), random.f32() / 2.0);
            let mut set = |_| {
                Reached::of(&Vec::from_iter((0..goals).map(|_| u64::from(random.f32() < density))))
            };
            let (sets, lines) = (
                Vec::from_iter((0..tests).map(&mut set)),
                Vec::from_iter((0..goals).map(|it| it / 3)),
            );
            let count = |chosen: &[usize]| {
                let mut all = Reached::default();
                chosen.iter().for_each(|it| all.add(&sets[*it]));
                all.count()
            };
            let [by_order, diff, smallest] =
                [Reduction::ByOrder, Reduction::Diff, Reduction::Smallest].map(|reduction| {
                    let chosen = reduction.apply(&Vec::from_iter(&sets), &lines);
                    assert_eq!(count(&chosen), count(&Vec::from_iter(0..tests)), "{seed}");
                    chosen.len()
                });
            assert!(smallest <= by_order.min(diff), "{seed}");
            wins += usize::from(smallest < by_order.min(diff));
        }
        assert!(wins > 50, "{wins}");
    }
}
