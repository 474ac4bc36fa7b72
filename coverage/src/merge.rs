//! Adds up shares: for each machine, for each case, and in total.
//!
//! One of those is in memory at a time. Of the others, one bit for each point stays.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use store_core::Result;

use crate::counters::Decoder;
use crate::model::{Counters, Model};
use crate::reduce::Reached;
use crate::{Share, Summary, Test, render, share};

/// A machine, or a case.
pub(crate) struct Scope {
    pub name: String,
    /// That of its files in a report, without an ending.
    pub file: String,
    pub reached: Reached,
}

pub(crate) struct Merged<'a> {
    pub model: &'a Model,
    pub total: Vec<u64>,
    pub machines: Vec<Scope>,
    pub cases: Vec<Scope>,
}

struct Adder<'a> {
    decoder: Decoder<'a>,
    /// With how often each was given.
    warnings: BTreeMap<String, usize>,
    files: HashSet<String>,
}

/// Each test comes with the folder of its shares.
pub(crate) fn report(
    archives: &[PathBuf],
    tests: &[(&Test, PathBuf)],
    out: &Path,
) -> Result<Summary> {
    let model = &Model::load(archives);
    let (warnings, files, machines, cases) = Default::default();
    let mut adder = Adder { decoder: Decoder::new(&model.units), warnings, files };
    let mut merged = Merged { model, total: vec![0; model.points.len()], machines, cases };
    for (test, folder) in tests {
        let full = |name: &str| {
            if tests.len() > 1 { format!("{}/{name}", test.name) } else { name.into() }
        };
        let steps = test.all_steps();
        for machine in &test.machines {
            let (name, mut counters) = (full(machine), Counters::new());
            for step in &steps {
                adder.add(&mut counters, &folder.join(share::name(step, machine)), Some(&name));
            }
            let hits = model.hits(&counters);
            merged.total.iter_mut().zip(&hits).for_each(|(sum, it)| *sum = sum.saturating_add(*it));
            let scope = adder.scope("machines", name, &hits);
            render::machine(model, &scope, &hits, &counters, out)?;
            merged.machines.push(scope);
        }
        let cases = test.cases.iter().map(|case| (full(&case.name), &case.steps[..]));
        let whole = test.cases.is_empty().then(|| (test.name.clone(), &[][..]));
        for (name, steps) in cases.chain(whole) {
            let mut hits = vec![0_u64; model.points.len()];
            for machine in &test.machines {
                let mut counters = Counters::new();
                for step in test.steps.iter().chain(steps) {
                    adder.add(&mut counters, &folder.join(share::name(step, machine)), None);
                }
                let own = model.hits(&counters);
                hits.iter_mut().zip(own).for_each(|(sum, it)| *sum = sum.saturating_add(it));
            }
            let scope = adder.scope("cases", name, &hits);
            render::case(model, &scope, &hits, out)?;
            merged.cases.push(scope);
        }
    }
    let warnings = adder.warnings.into_iter().map(|(warning, count)| match count {
        1 => warning,
        _ => format!("{warning} ({count} times)"),
    });
    let summary = Summary::new(&merged, model.warnings.iter().cloned().chain(warnings).collect());
    render::whole(&merged, &summary, out).map(|()| summary)
}

impl Adder<'_> {
    /// It warns only if the `machine` is named, since each share is read for its cases too.
    fn add(&mut self, sums: &mut Counters, path: &Path, machine: Option<&str>) {
        if !path.exists() {
            return;
        }
        let mut warn = |text: String| {
            machine.inspect(|it| *self.warnings.entry(format!("{it}: {text}")).or_default() += 1);
        };
        let Share { files, losses } = Share::read(path).unwrap_or_else(|why| {
            warn(format!("{} is left out: {why}", path.file_name().unwrap_or_default().display()));
            Share::default()
        });
        losses.into_iter().for_each(&mut warn);
        for file in files {
            let found = self.decoder.decode(&file);
            let found = found.inspect_err(|why| warn(format!("{} is left out: {why}", file.name)));
            for (unit, counters) in found.unwrap_or_default() {
                let own = sums.entry(unit).or_insert_with(|| vec![0; counters.len()]);
                own.iter_mut().zip(counters).for_each(|(sum, it)| *sum = sum.saturating_add(it));
            }
        }
    }

    fn scope(&mut self, folder: &str, name: String, hits: &[u64]) -> Scope {
        let is_plain = |it: char| it.is_alphanumeric() || "-_+".contains(it);
        let plain = name.chars().take(60).map(|it| if is_plain(it) { it } else { '-' });
        let plain = format!("{folder}/{}", String::from_iter(plain));
        let mut files =
            (1..).map(|count| if count == 1 { plain.clone() } else { format!("{plain}-{count}") });
        let file =
            files.find(|it| self.files.insert(it.clone())).expect("there are numbers enough");
        Scope { name, file, reached: Reached::of(hits) }
    }
}
