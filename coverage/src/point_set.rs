//! Sets of coverage points, and the choice of a few sets that together contain all points of many.
//!
//! A point is a line, a function or a branch, identified by its number. Each set holds the points that
//! one test reached, so choosing few sets reduces a test suite without losing coverage.

use serde::{Deserialize, Serialize};

/// A set of point numbers, stored as one bit for each point.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PointSet(Vec<u64>);

impl PointSet {
    /// Returns the set of the indices at which `hits` is not zero.
    pub fn from_hits(hits: &[u64]) -> Self {
        let to_word = |chunk: &[u64]| {
            chunk.iter().rev().fold(0, |word, count| word << 1 | u64::from(*count > 0))
        };
        Self(hits.chunks(64).map(to_word).collect())
    }

    pub fn contains(&self, point: usize) -> bool {
        self.0.get(point / 64).is_some_and(|word| word >> (point % 64) & 1 == 1)
    }

    /// Adds all points of `other` to this set.
    pub fn union_with(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (word, other_word) in self.0.iter_mut().zip(&other.0) {
            *word |= other_word;
        }
    }

    fn intersection(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(word, other_word)| word & other_word).collect())
    }

    /// Returns the number of points in the set.
    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// Returns the number of points in this set that `other` lacks.
    pub fn count_not_in(&self, other: &Self) -> u32 {
        let other_words = other.0.iter().chain(std::iter::repeat(&0));
        self.0.iter().zip(other_words).map(|(word, other)| (word & !other).count_ones()).sum()
    }
}

/// Chooses sets whose union equals the union of all `sets`, and returns their sorted indices.
///
/// Finding the fewest such sets is NP-hard, so a smaller choice may exist. But none of the chosen sets
/// is redundant.
pub fn small_cover(sets: &[&PointSet]) -> Vec<usize> {
    // Neither starting point is always better, so both are tried.
    let covers = [essential_sets(sets), Vec::new()]
        .map(|start| remove_redundant_sets(sets, extend_greedily(sets, start)));
    let mut best = covers.into_iter().min_by_key(Vec::len).unwrap_or_default();
    best.sort();
    best
}

/// Removes indices from `chosen`, last first, until each remaining set has a point that no other has.
pub fn remove_redundant_sets(sets: &[&PointSet], mut chosen: Vec<usize>) -> Vec<usize> {
    loop {
        let chosen_sets: Vec<_> = chosen.iter().map(|index| sets[*index]).collect();
        let essential = essential_sets(&chosen_sets);
        let is_redundant = |position: &usize| essential.binary_search(position).is_err();
        let Some(position) = (0..chosen.len()).rfind(is_redundant) else { return chosen };
        chosen.remove(position);
    }
}

/// Returns the sorted indices of the sets that have a point that no other set has.
fn essential_sets(sets: &[&PointSet]) -> Vec<usize> {
    let mut seen = PointSet::default();
    let mut seen_twice = PointSet::default();
    for set in sets {
        seen_twice.union_with(&set.intersection(&seen));
        seen.union_with(set);
    }
    (0..sets.len()).filter(|index| sets[*index].count_not_in(&seen_twice) > 0).collect()
}

/// Keeps adding the set with the most new points to `chosen`, until no set has a new point.
fn extend_greedily(sets: &[&PointSet], mut chosen: Vec<usize>) -> Vec<usize> {
    let mut covered = PointSet::default();
    for index in &chosen {
        covered.union_with(sets[*index]);
    }
    loop {
        // `max_by_key` returns the last of equal items, so the reversal prefers the earliest set.
        let gains = (0..sets.len()).rev().map(|index| (sets[index].count_not_in(&covered), index));
        let Some((1.., best)) = gains.max_by_key(|(gain, _)| *gain) else { return chosen };
        covered.union_with(sets[best]);
        chosen.push(best);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses a set in which each `x` marks a point.
    fn set(picture: &str) -> PointSet {
        let hits: Vec<_> = picture.bytes().map(|byte| u64::from(byte == b'x')).collect();
        PointSet::from_hits(&hits)
    }

    fn cover(pictures: &[&str]) -> Vec<usize> {
        let sets: Vec<_> = pictures.iter().map(|picture| set(picture)).collect();
        small_cover(&sets.iter().collect::<Vec<_>>())
    }

    #[test]
    fn sets_of_different_lengths_can_be_combined() {
        let long = set(&format!("x{}x", ".".repeat(70)));
        let mut short = set("xx");
        assert_eq!([long.count_not_in(&short), short.count_not_in(&long)], [1, 1]);
        assert!(!short.contains(71));
        short.union_with(&long);
        assert!(short.contains(71) && short.count() == 3);
    }

    #[test]
    fn the_largest_set_is_dropped_if_others_cover_it() {
        assert_eq!(cover(&[".xxxx.", "xxx...", "...xxx"]), [1, 2]);
    }

    #[test]
    fn the_first_of_equal_sets_is_chosen_and_no_empty_set() {
        assert_eq!(cover(&["x.", "xx", "xx", ".."]), [1]);
        assert!(cover(&["..", ".."]).is_empty());
    }
}
