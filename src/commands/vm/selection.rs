//! Which tests and cases a run is for: `--case`, and then `--shard`.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::str::FromStr;

use store_core::Error;
use store_driver::matches;

use super::Group;
use crate::failure::Result;

#[derive(Clone, Copy)]
pub(super) struct Shard {
    /// From 0.
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| text.trim().parse::<u32>().ok().map(|it| it as usize);
        match text.split_once('/').and_then(|(index, count)| number(index).zip(number(count))) {
            Some((index @ 1.., count)) if index <= count => Ok(Self { index: index - 1, count }),
            _ => Err("give K/N with K from 1 to N, such as 2/4"),
        }
    }
}

impl Shard {
    /// Neighbours stay together, so that few shards pay for the set-up of any one test.
    fn part_of(self, total: usize) -> Range<usize> {
        (self.index * total).div_ceil(self.count)..((self.index + 1) * total).div_ceil(self.count)
    }
}

/// Leaves out the other tests, and tells the driver of the other cases. Returns how many tests there
/// are in all shards together.
pub(super) fn apply(
    groups: &mut [Group],
    patterns: &[String],
    shard: Option<Shard>,
) -> Result<usize> {
    let tests = groups.iter().flat_map(|group| &group.specs).flat_map(|(_, tests)| tests);
    check(
        &Vec::from_iter(tests.clone().flat_map(|test| &test.cases).map(String::as_str)),
        patterns,
    )?;
    let is_wanted =
        |name: &&String| patterns.is_empty() || patterns.iter().any(|it| matches(it, name));
    // A test without cases counts as one.
    let weight = |cases: &[String]| match cases {
        [] => usize::from(patterns.is_empty()),
        _ => cases.iter().filter(is_wanted).count(),
    };
    let weights: Vec<_> = tests.map(|test| weight(&test.cases)).filter(|it| *it > 0).collect();
    let part = shard.unwrap_or(Shard { index: 0, count: 1 }).part_of(weights.iter().sum());
    let mut are_ours = (0..).map(|place| part.contains(&place));
    for Group { session, specs } in groups {
        let mut parts = session.tests.parts.lock().expect("nothing has run yet");
        let mut counts = HashMap::new();
        for (_, tests) in specs {
            tests.retain(|test| {
                if test.cases.is_empty() {
                    return patterns.is_empty() && are_ours.next() == Some(true);
                }
                let chosen =
                    test.cases.iter().filter(is_wanted).filter(|_| are_ours.next() == Some(true));
                let chosen: HashSet<_> = chosen.cloned().collect();
                let is_run = !chosen.is_empty();
                if is_run {
                    // A test may have been named twice.
                    parts.entry(test.derivation.clone()).or_default().extend(chosen);
                    counts.insert(test.derivation.clone(), test.cases.len());
                }
                is_run
            });
        }
        parts.retain(|test, cases| cases.len() < counts[test]);
    }
    Ok(weights.len())
}

fn check(names: &[&str], patterns: &[String]) -> Result {
    let Some(pattern) = patterns.iter().find(|it| !names.iter().any(|name| matches(it, name)))
    else {
        return Ok(());
    };
    let error = Error::input(format!("no case matches '{pattern}'"));
    Err(match names {
        [] => error.hint("the spec has no `cases`"),
        _ => error.hint(format!("there are: {}", names.join(", "))),
    }
    .into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_have_each_place_once_and_differ_by_one_at_most() {
        for (total, count) in (0..20).flat_map(|total| (1..8).map(move |count| (total, count))) {
            let parts =
                Vec::from_iter((0..count).map(|index| Shard { index, count }.part_of(total)));
            assert!(parts.iter().cloned().flatten().eq(0..total));
            assert!(parts.iter().all(|part| part.len().abs_diff(total / count) <= 1));
        }
    }
}
