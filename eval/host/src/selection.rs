//! Chooses the tests and cases to run. A *case* is one named scenario of a test. First `--case`
//! filters the cases by name, and then `--shard` takes one part of what is left, so that several CI
//! jobs can divide a run.
//!
//! For sharding, each case is one unit of work, and so is each test that has no cases.

use std::collections::HashMap;
use std::ops::Range;
use std::str::FromStr;

use store_core::{Error, Result};
use store_driver::{TestSelection, glob_matches};

use crate::spec_tests::SpecTest;

/// Applies `--case` and `--shard` to the tests of one run.
pub struct CaseSelector<'a> {
    /// The glob patterns of `--case`. If there are none, everything matches.
    patterns: &'a [String],
    /// The indices of the units of work that belong to this shard.
    shard_range: Range<usize>,
    /// The index of the next unit of work that [`select`](Self::select) will see.
    next_index: usize,
    /// The number of tests that match the patterns, in all shards together.
    pub matching_tests: usize,
}

/// One of several equal parts of a run.
#[derive(Clone, Copy)]
pub struct Shard {
    /// The number of this part, counted from 0.
    index: usize,
    count: usize,
}

impl<'a> CaseSelector<'a> {
    /// Prepares a selection among `tests`, which are all the tests of the run. Fails if a pattern
    /// matches no case.
    pub fn new(tests: &[&SpecTest], patterns: &'a [String], shard: Option<Shard>) -> Result<Self> {
        let case_names: Vec<_> =
            tests.iter().flat_map(|test| &test.case_names).map(String::as_str).collect();
        check_patterns(&case_names, patterns)?;
        let mut selector = Self { patterns, shard_range: 0..0, next_index: 0, matching_tests: 0 };
        let mut total_units = 0;
        for test in tests {
            let units = if test.case_names.is_empty() {
                usize::from(patterns.is_empty())
            } else {
                test.case_names.iter().filter(|name| selector.matches(name)).count()
            };
            total_units += units;
            selector.matching_tests += usize::from(units > 0);
        }
        selector.shard_range = shard.unwrap_or(Shard { index: 0, count: 1 }).range(total_units);
        Ok(selector)
    }

    /// Removes the tests that are not to run from each of `test_lists`, and returns the cases to
    /// run in those that remain. The method may be called several times. Taken together, the calls
    /// must pass the tests in the same order as `new` received them.
    pub fn select<'t>(
        &mut self,
        test_lists: impl IntoIterator<Item = &'t mut Vec<SpecTest>>,
    ) -> TestSelection {
        let mut selection = TestSelection::default();
        let mut case_counts = HashMap::new();
        for tests in test_lists {
            tests.retain(|test| {
                if test.case_names.is_empty() {
                    return self.patterns.is_empty() && self.next_unit_is_in_shard();
                }
                let mut selected = Vec::new();
                for name in &test.case_names {
                    if self.matches(name) && self.next_unit_is_in_shard() {
                        selected.push(name.clone());
                    }
                }
                if selected.is_empty() {
                    return false;
                }
                // The user may have named the same test twice, so its entry may exist already.
                selection.cases.entry(test.derivation.clone()).or_default().extend(selected);
                case_counts.insert(test.derivation.clone(), test.case_names.len());
                true
            });
        }
        // A test with all its cases selected needs no entry. Without an entry, the test runs and is
        // cached as if nothing had been selected.
        selection.cases.retain(|test, cases| cases.len() < case_counts[test]);
        selection
    }

    fn matches(&self, case: &str) -> bool {
        self.patterns.is_empty() || self.patterns.iter().any(|pattern| glob_matches(pattern, case))
    }

    fn next_unit_is_in_shard(&mut self) -> bool {
        let index = self.next_index;
        self.next_index += 1;
        self.shard_range.contains(&index)
    }
}

fn check_patterns(case_names: &[&str], patterns: &[String]) -> Result<()> {
    for pattern in patterns {
        if !case_names.iter().any(|name| glob_matches(pattern, name)) {
            let hint = if case_names.is_empty() {
                "the spec has no `cases`".into()
            } else {
                format!("the cases are: {}", case_names.join(", "))
            };
            return Err(Error::input(format!("no case matches '{pattern}'")).hint(hint));
        }
    }
    Ok(())
}

impl Shard {
    /// Returns the indices of this shard's units of work, out of `total`. The range is contiguous, so
    /// that as few shards as possible have to boot the machines of any one test.
    fn range(self, total: usize) -> Range<usize> {
        (self.index * total).div_ceil(self.count)..((self.index + 1) * total).div_ceil(self.count)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    /// Parses `K/N`, where K counts from 1.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |text: &str| text.trim().parse::<u32>().ok().map(|number| number as usize);
        match text.split_once('/').and_then(|(number, count)| parse(number).zip(parse(count))) {
            Some((number @ 1.., count)) if number <= count => Ok(Self { index: number - 1, count }),
            _ => Err("expected K/N with K from 1 to N, such as 2/4"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_cover_every_unit_once_and_differ_in_size_by_at_most_one() {
        for total in 0..20 {
            for count in 1..8 {
                let ranges: Vec<_> =
                    (0..count).map(|index| Shard { index, count }.range(total)).collect();
                assert!(ranges.iter().cloned().flatten().eq(0..total));
                assert!(ranges.iter().all(|range| range.len().abs_diff(total / count) <= 1));
            }
        }
    }

    #[test]
    fn a_shard_is_numbered_from_one() {
        assert_eq!("2/4".parse::<Shard>().unwrap().range(8), 2..4);
        for invalid in ["0/4", "5/4", "1/0", "1", "a/b"] {
            assert!(invalid.parse::<Shard>().is_err(), "{invalid}");
        }
    }
}
