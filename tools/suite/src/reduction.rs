//! Reduces a test suite: chooses tests that together reach all goals that the whole suite reaches.
//! A goal is one thing to cover, such as a branch.

use std::collections::HashSet;

use store_coverage::{PointSet, remove_redundant_sets, small_cover};

/// How the tests are chosen. All but `Smallest` are named after strategies of TestCov, the tool
/// that `store suite` replaces.
#[derive(Clone, Copy, PartialEq)]
pub enum ReductionStrategy {
    /// Chooses no test, so no reduced suite is written.
    None,
    /// Chooses each test that reaches a goal that no earlier test reaches.
    ByOrder,
    /// Chooses the test that reaches the most goals. Then it goes through the source lines. While a line
    /// has a goal that some test would add, it chooses the test that adds the most goals among those tests.
    Diff,
    /// Tries the other strategies and a greedy search, removes redundant tests, and takes the smallest result.
    Smallest,
}

impl ReductionStrategy {
    /// Returns the indices of the chosen tests, in the order in which they were chosen.
    ///
    /// `tests` has the goals that each test reached, and `goal_lines` has the source line of each goal.
    pub(super) fn apply(self, tests: &[&PointSet], goal_lines: &[u32]) -> Vec<usize> {
        // Of tests with equal goals, every strategy would take the first, so the others are dropped at once.
        let mut seen = HashSet::new();
        let distinct: Vec<_> =
            (0..tests.len()).filter(|index| seen.insert(tests[*index])).collect();
        let sets: Vec<_> = distinct.iter().map(|index| tests[*index]).collect();
        let chosen = match self {
            Self::None => Vec::new(),
            // If there are no goals, the first test covers them all.
            _ if goal_lines.is_empty() => (0..sets.len().min(1)).collect(),
            Self::ByOrder => choose_by_order(&sets),
            Self::Diff => choose_by_difference(&sets, goal_lines),
            Self::Smallest => {
                let candidates = [
                    small_cover(&sets),
                    remove_redundant_sets(&sets, choose_by_order(&sets)),
                    remove_redundant_sets(&sets, choose_by_difference(&sets, goal_lines)),
                ];
                candidates.into_iter().min_by_key(Vec::len).unwrap_or_default()
            }
        };
        chosen.into_iter().map(|position| distinct[position]).collect()
    }
}

fn choose_by_order(sets: &[&PointSet]) -> Vec<usize> {
    let mut reached = PointSet::default();
    let mut chosen = Vec::new();
    for (index, set) in sets.iter().enumerate() {
        if set.count_not_in(&reached) > 0 {
            reached.union_with(set);
            chosen.push(index);
        }
    }
    chosen
}

fn choose_by_difference(sets: &[&PointSet], goal_lines: &[u32]) -> Vec<usize> {
    let mut reached = PointSet::default();
    let Some(first) = best_addition(sets, &reached, |_| true) else { return Vec::new() };
    reached.union_with(sets[first]);
    let mut chosen = vec![first];

    let goals: Vec<_> = (0..goal_lines.len()).collect();
    for goals_of_line in goals.chunk_by(|a, b| goal_lines[*a] == goal_lines[*b]) {
        loop {
            let adds_to_line = |set: &PointSet| {
                goals_of_line.iter().any(|goal| set.contains(*goal) && !reached.contains(*goal))
            };
            let Some(best) = best_addition(sets, &reached, adds_to_line) else { break };
            reached.union_with(sets[best]);
            chosen.push(best);
        }
    }
    chosen
}

/// Returns the index of the first candidate set among those that add the most to `reached`.
fn best_addition(
    sets: &[&PointSet],
    reached: &PointSet,
    is_candidate: impl Fn(&PointSet) -> bool,
) -> Option<usize> {
    // `max_by_key` returns the last of equal items, so the reversal prefers the earliest set.
    let candidates = (0..sets.len()).rev().filter(|index| is_candidate(sets[*index]));
    candidates.max_by_key(|index| sets[*index].count_not_in(reached))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_strategy_keeps_the_coverage_and_smallest_is_never_larger() {
        let mut smallest_wins = 0;
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let goal_count = random.u32(1..90);
            let test_count = random.usize(..30);
            let density = random.f32() / 2.0;
            let mut sets = Vec::new();
            for _ in 0..test_count {
                let hits: Vec<_> =
                    (0..goal_count).map(|_| u64::from(random.f32() < density)).collect();
                sets.push(PointSet::from_hits(&hits));
            }
            let goal_lines: Vec<_> = (0..goal_count).map(|goal| goal / 3).collect();
            let coverage_of = |tests: &[usize]| {
                let mut reached = PointSet::default();
                for test in tests {
                    reached.union_with(&sets[*test]);
                }
                reached.count()
            };
            let full_coverage = coverage_of(&(0..test_count).collect::<Vec<_>>());
            let reduced_size = |strategy: ReductionStrategy| {
                let chosen = strategy.apply(&sets.iter().collect::<Vec<_>>(), &goal_lines);
                assert_eq!(coverage_of(&chosen), full_coverage, "{seed}");
                chosen.len()
            };
            let best_of_testcov =
                reduced_size(ReductionStrategy::ByOrder).min(reduced_size(ReductionStrategy::Diff));
            let smallest = reduced_size(ReductionStrategy::Smallest);
            assert!(smallest <= best_of_testcov, "{seed}");
            smallest_wins += usize::from(smallest < best_of_testcov);
        }
        assert!(smallest_wins > 50, "{smallest_wins}");
    }
}
