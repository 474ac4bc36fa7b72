//! Adds up the counter samples of tests: for each machine, for each case, and in total.
//!
//! A *case* is a named scenario of a test, and consists of *steps*, which are pieces of Python. A
//! *sample* holds the counters of one machine for one step. A *point* is a line, a function or a
//! branch.
//!
//! To save memory, the exact sums exist for only one machine or case at a time. Afterwards, only
//! one bit for each point is kept, which says whether that machine or case reached the point.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use store_core::Result;

use crate::counters::CounterDecoder;
use crate::model::{CountersByUnit, CoverageModel};
use crate::sample::sample_file_name;
use crate::{CounterSample, MeasuredTest, PointSet};

/// The name of a machine or a case is cut to this many characters when it becomes a file name.
const MAX_FILE_NAME_LENGTH: usize = 60;

/// A test, and the directory that holds its samples.
pub(crate) struct TestSamples<'a> {
    pub test: &'a MeasuredTest,
    pub directory: PathBuf,
}

/// The sums of all samples.
pub(crate) struct MergedCoverage<'a> {
    pub model: &'a CoverageModel,
    /// How often each of the model's points was reached in total.
    pub total_hits: Vec<u64>,
    pub machines: Vec<CoverageScope>,
    pub cases: Vec<CoverageScope>,
    /// Warnings about counters that were lost or could not be read.
    pub warnings: Vec<String>,
}

/// A machine or a case, with the points that it reached.
pub(crate) struct CoverageScope {
    pub name: String,
    /// The path of its files in the report, without an extension, such as `machines/server`.
    pub file_stem: String,
    pub reached: PointSet,
}

/// Adds up the samples of `tests`.
///
/// `on_scope` is called for each machine and each case while its exact counts are available. It gets the
/// hits of each point and, for a machine, the raw counters.
pub(crate) fn merge_samples<'a>(
    model: &'a CoverageModel,
    tests: &[TestSamples<'_>],
    mut on_scope: impl FnMut(&CoverageScope, &[u64], Option<&CountersByUnit>) -> Result<()>,
) -> Result<MergedCoverage<'a>> {
    let decoder = CounterDecoder::new(&model.units);
    let mut total_hits = vec![0; model.points.len()];
    let mut machines = Vec::new();
    let mut cases = Vec::new();
    let mut used_file_stems = HashSet::new();
    let mut warning_counts: BTreeMap<String, usize> = BTreeMap::new();

    for TestSamples { test, directory } in tests {
        let qualify = |name: &str| {
            if tests.len() > 1 { format!("{}/{name}", test.name) } else { name.to_owned() }
        };

        let all_steps = test.all_steps();
        for machine in &test.machines {
            let name = qualify(machine);
            let sum = sum_steps(&decoder, directory, machine, all_steps.iter().copied());
            for warning in sum.warnings {
                *warning_counts.entry(format!("{name}: {warning}")).or_default() += 1;
            }
            let hits = model.hits(&sum.counters);
            add_hits(&mut total_hits, &hits);
            let scope = CoverageScope::new("machines", name, &hits, &mut used_file_stems);
            on_scope(&scope, &hits, Some(&sum.counters))?;
            machines.push(scope);
        }

        let mut steps_by_case: Vec<(String, &[String])> =
            test.cases.iter().map(|case| (qualify(&case.name), &case.steps[..])).collect();
        if steps_by_case.is_empty() {
            steps_by_case.push((test.name.clone(), &[]));
        }
        for (name, case_steps) in steps_by_case {
            let mut hits = vec![0; model.points.len()];
            for machine in &test.machines {
                // The loop over the machines has already collected the warnings of these samples.
                let sum =
                    sum_steps(&decoder, directory, machine, test.steps.iter().chain(case_steps));
                add_hits(&mut hits, &model.hits(&sum.counters));
            }
            let scope = CoverageScope::new("cases", name, &hits, &mut used_file_stems);
            on_scope(&scope, &hits, None)?;
            cases.push(scope);
        }
    }

    let warnings = warning_counts.into_iter().map(|(warning, count)| {
        if count == 1 { warning } else { format!("{warning} ({count} times)") }
    });
    Ok(MergedCoverage { model, total_hits, machines, cases, warnings: warnings.collect() })
}

/// The sum of some samples of one machine.
#[derive(Default)]
struct SampleSum {
    counters: CountersByUnit,
    warnings: Vec<String>,
}

/// Adds up the samples in `directory` that `machine` has for `steps`.
fn sum_steps<'a>(
    decoder: &CounterDecoder<'_>,
    directory: &Path,
    machine: &str,
    steps: impl Iterator<Item = &'a String>,
) -> SampleSum {
    let mut sum = SampleSum::default();
    for step in steps {
        let file_name = sample_file_name(step, machine);
        let path = directory.join(&file_name);
        if !path.exists() {
            continue;
        }
        match CounterSample::read(&path) {
            Ok(sample) => sum.add(decoder, sample),
            Err(reason) => sum.warnings.push(format!("{file_name} is left out: {reason}")),
        }
    }
    sum
}

impl SampleSum {
    fn add(&mut self, decoder: &CounterDecoder<'_>, sample: CounterSample) {
        self.warnings.extend(sample.losses);
        for file in sample.files {
            let units = match decoder.decode(&file) {
                Ok(units) => units,
                Err(reason) => {
                    self.warnings.push(format!("{} is left out: {reason}", file.name));
                    continue;
                }
            };
            for decoded in units {
                let sums = self
                    .counters
                    .entry(decoded.unit)
                    .or_insert_with(|| vec![0; decoded.counters.len()]);
                for (sum, count) in sums.iter_mut().zip(decoded.counters) {
                    *sum = sum.saturating_add(count);
                }
            }
        }
    }
}

fn add_hits(sums: &mut [u64], hits: &[u64]) {
    for (sum, count) in sums.iter_mut().zip(hits) {
        *sum = sum.saturating_add(*count);
    }
}

impl CoverageScope {
    /// Creates a scope whose files are in `directory`, under a safe name that is not in `used_file_stems`.
    fn new(
        directory: &str,
        name: String,
        hits: &[u64],
        used_file_stems: &mut HashSet<String>,
    ) -> Self {
        let is_safe = |character: char| character.is_alphanumeric() || "-_+".contains(character);
        let characters = name.chars().take(MAX_FILE_NAME_LENGTH);
        let safe_name: String =
            characters.map(|character| if is_safe(character) { character } else { '-' }).collect();
        let mut file_stem = format!("{directory}/{safe_name}");
        let mut number = 1;
        while !used_file_stems.insert(file_stem.clone()) {
            number += 1;
            file_stem = format!("{directory}/{safe_name}-{number}");
        }
        Self { name, file_stem, reached: PointSet::from_hits(hits) }
    }
}
