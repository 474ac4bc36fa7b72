//! Sets of points, and a small choice of such sets that has all the points of them all.

#[derive(Clone, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Reached(Vec<u64>);

impl Reached {
    pub fn of(hits: &[u64]) -> Self {
        let word =
            |hits: &[u64]| hits.iter().rev().fold(0, |word, it| word << 1 | u64::from(*it > 0));
        Self(hits.chunks(64).map(word).collect())
    }

    pub fn has(&self, point: usize) -> bool {
        self.0.get(point / 64).is_some_and(|word| word >> (point % 64) & 1 == 1)
    }

    pub fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }

    pub fn count(&self) -> u32 {
        self.beyond(&Self::default())
    }

    /// How many points it has that `other` lacks.
    pub fn beyond(&self, other: &Self) -> u32 {
        let others = other.0.iter().chain(std::iter::repeat(&0));
        self.0.iter().zip(others).map(|(word, other)| (word & !other).count_ones()).sum()
    }
}

/// The sorted positions of the chosen. Finding the fewest is NP-hard; none of these can be spared.
pub fn smallest(sets: &[&Reached]) -> Vec<usize> {
    let needed = Vec::from_iter(indispensable(sets));
    let choices = [needed, Vec::new()].map(|start| prune(sets, complete(sets, start)));
    let mut best = choices.into_iter().min_by_key(Vec::len).unwrap_or_default();
    best.sort();
    best
}

/// Those that alone have some point.
fn indispensable(sets: &[&Reached]) -> impl Iterator<Item = usize> {
    let (mut once, mut twice) = (Reached::default(), Reached::default());
    for set in sets {
        twice.add(&Reached(set.0.iter().zip(&once.0).map(|(a, b)| a & b).collect()));
        once.add(set);
    }
    (0..sets.len()).filter(move |at| sets[*at].beyond(&twice) > 0)
}

/// Adds the one that brings most, until none brings anything.
fn complete(sets: &[&Reached], mut chosen: Vec<usize>) -> Vec<usize> {
    let mut all = Reached::default();
    chosen.iter().for_each(|at| all.add(sets[*at]));
    let gains = |all: &Reached| {
        (0..sets.len()).rev().map(|at| (sets[at].beyond(all), at)).max_by_key(|it| it.0)
    };
    while let Some((1.., at)) = gains(&all) {
        all.add(sets[at]);
        chosen.push(at);
    }
    chosen
}

/// Leaves out those that the others make up for.
pub fn prune(sets: &[&Reached], mut chosen: Vec<usize>) -> Vec<usize> {
    loop {
        let own: Vec<_> = chosen.iter().map(|at| sets[*at]).collect();
        let needed: Vec<_> = indispensable(&own).collect();
        match (0..chosen.len()).rfind(|at| needed.binary_search(at).is_err()) {
            Some(spare) => drop(chosen.remove(spare)),
            None => return chosen,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(sets: &[&str]) -> Vec<usize> {
        let set = |text: &&str| {
            Reached::of(&Vec::from_iter(text.bytes().map(|it| u64::from(it == b'x'))))
        };
        smallest(&Vec::from_iter(&Vec::from_iter(sets.iter().map(set))))
    }

    #[test]
    fn the_largest_is_not_kept_if_others_make_up_for_it() {
        assert_eq!(choose(&[".xxxx.", "xxx...", "...xxx"]), [1, 2]);
        assert_eq!(choose(&["x.", "xx", "xx", ".."]), [1]);
        assert_eq!(choose(&["..", ".."]), [0; 0]);
    }
}
