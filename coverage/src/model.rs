//! All the points of all the sources, numbered, and which of them each unit counts.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use rayon::prelude::*;

use crate::archive::Package;
use crate::paths::normal;
use crate::unit::{Point, Unit};

/// Stands for a point that is not measured.
const NOWHERE: u32 = u32::MAX;
/// A warning names so many files whose sources are missing.
const MISSING_SHOWN: usize = 3;
/// A part of a source's name is cut to so many bytes, since it names the files of the report.
const NAME_LIMIT: usize = 240;

#[derive(Default)]
pub(crate) struct Model {
    pub packages: Vec<String>,
    /// Sorted by name.
    pub sources: Vec<Source>,
    /// Those of each source are sorted.
    pub points: Vec<Point<String>>,
    pub units: Vec<Unit>,
    /// The notes of gcc's units, as they were written.
    pub originals: Vec<Option<Vec<u8>>>,
    /// For each unit, the number of each point that it visits.
    numbers: Vec<Vec<u32>>,
    pub warnings: Vec<String>,
    /// The warnings about code that is missing from the total.
    pub unmeasured: Vec<String>,
}

pub(crate) struct Source {
    /// A relative path, without `..` or control characters.
    pub name: String,
    /// Those that have compiled it; at least one.
    pub packages: Vec<usize>,
    /// `None` if the file was deleted, or if only a `#line` names it.
    pub text: Option<Vec<u8>>,
    pub points: Range<usize>,
}

/// The counters of some units, by their positions.
pub(crate) type Counters = HashMap<usize, Vec<i64>>;

impl Model {
    pub(crate) fn load(archives: &[PathBuf]) -> Self {
        let mut model = Self::default();
        let read = |path: &PathBuf| File::open(path).and_then(Package::read);
        let mut packages = Vec::new();
        for (path, package) in
            archives.iter().zip(archives.par_iter().map(read).collect::<Vec<_>>())
        {
            match package {
                Ok(package) => packages.push(package),
                Err(error) => {
                    model.unmeasured.push(format!("{} is left out: {error}", path.display()))
                }
            }
        }
        packages.sort_by(|a, b| a.name.cmp(&b.name));
        let (mut sources, mut places, mut ids) = (Vec::new(), Vec::new(), HashSet::new());
        let mut names = HashMap::new();
        for mut package in packages {
            if model.packages.last() != Some(&package.name) {
                model.packages.push(package.name.clone());
            }
            let (owner, notes) = (model.packages.len() - 1, std::mem::take(&mut package.units));
            let units: Vec<_> =
                notes.par_iter().map(|(name, _)| Unit::read(name, &notes)).collect();
            for ((name, bytes), unit) in notes.into_iter().zip(units) {
                let unit = unit.unwrap_or_else(|why| {
                    model.unmeasured.push(format!("{}: {name} is left out: {why}", package.name));
                    None
                });
                let Some(unit) = unit else { continue };
                let place = |path| place(&package, owner, path, &mut sources, &mut names);
                let own: Vec<_> = unit.files().iter().map(place).collect();
                // Its sources belong to this package too, even if another has the same unit.
                if !ids.insert(unit.id.clone()) {
                    continue;
                }
                places.push(own);
                model.originals.push(name.ends_with(".gcno").then_some(bytes));
                model.units.push(unit);
            }
        }
        model.number(sources, &places);
        for (at, name) in model.packages.iter().enumerate() {
            let own = Vec::from_iter(model.sources.iter().filter(|it| it.packages.contains(&at)));
            if own.is_empty() {
                model.unmeasured.push(format!("{name}: nothing of it is measured"));
            }
            let missing =
                Vec::from_iter(own.iter().filter(|it| it.text.is_none()).map(|it| &*it.name));
            if !missing.is_empty() {
                let mut list = missing[..missing.len().min(MISSING_SHOWN)].join(", ");
                if missing.len() > MISSING_SHOWN {
                    list += &format!(" and {} more", missing.len() - MISSING_SHOWN);
                }
                model
                    .warnings
                    .push(format!("{name}: counted without a source file to show: {list}"));
            }
        }
        model.warnings.extend_from_slice(&model.unmeasured);
        model
    }

    /// How often each point was reached.
    pub(crate) fn hits(&self, counters: &Counters) -> Vec<u64> {
        let mut hits = vec![0_u64; self.points.len()];
        for (unit, counters) in counters {
            let mut numbers = self.numbers[*unit].iter();
            self.units[*unit].visit(counters, &mut |_, _, count| {
                if let Some(sum) = numbers.next().and_then(|it| hits.get_mut(*it as usize)) {
                    *sum = sum.saturating_add(count.max(0) as u64);
                }
            });
        }
        hits
    }

    /// `places` has, for each file of each unit, its position among `sources`.
    fn number(&mut self, sources: Vec<Source>, places: &[Vec<Option<usize>>]) {
        // Each point with the units that visit it, and when they do.
        let mut visits: Vec<Vec<(Point<&str>, u32, u32)>> = vec![Vec::new(); sources.len()];
        for ((at, unit), places) in (0..).zip(&self.units).zip(places) {
            let mut count = 0;
            unit.visit(&vec![0; unit.size()], &mut |file, point, _| {
                places[file].inspect(|source| visits[*source].push((point, at, count)));
                count += 1;
            });
            self.numbers.push(vec![NOWHERE; count as usize]);
        }
        let named: BTreeMap<_, _> =
            sources.into_iter().zip(visits).map(|it| (it.0.name.clone(), it)).collect();
        for (source, mut visits) in named.into_values() {
            let (first, excluded) =
                (self.points.len(), Exclusions::of(source.text.as_deref().unwrap_or_default()));
            visits.retain(|(point, ..)| !excluded.has(point));
            visits.sort_unstable();
            for same in visits.chunk_by(|a, b| is_same(&a.0, &b.0)) {
                for (_, unit, visit) in same {
                    self.numbers[*unit as usize][*visit as usize] = self.points.len() as u32;
                }
                self.points.push(same[0].0.owned());
            }
            if first < self.points.len() {
                self.sources.push(Source { points: first..self.points.len(), ..source });
            }
        }
    }
}

/// Two units may not agree on the end of a function, or on the kind of a branch.
fn is_same(a: &Point<&str>, b: &Point<&str>) -> bool {
    a.line() == b.line()
        && match (a, b) {
            (Point::Function { name, .. }, Point::Function { name: other, .. }) => name == other,
            (Point::Branch { number, .. }, Point::Branch { number: other, .. }) => number == other,
            _ => a == b,
        }
}

/// Two files are one source if they have the same name and the same text.
fn place(
    package: &Package,
    owner: usize,
    path: &String,
    sources: &mut Vec<Source>,
    names: &mut HashMap<String, usize>,
) -> Option<usize> {
    let (name, text) = match package.names.get(path) {
        Some((key, name)) => (name.clone(), package.sources.get(key)),
        None => (package.name_of_missing(path)?, None),
    };
    let plain = |name: &str| {
        let name = normal(&name.replace(char::is_control, "?"));
        let parts = name.trim_start_matches('/').split('/');
        Vec::from_iter(parts.map(|it| &it[..it.floor_char_boundary(NAME_LIMIT)])).join("/")
    };
    let others = (1..).map(|count| match count {
        1 => format!("{}/{name}", package.name),
        _ => format!("{}-{count}/{name}", package.name),
    });
    let mut candidates = [name.clone()].into_iter().chain(others).map(|it| plain(&it));
    let name =
        candidates.find(|it| names.get(it).is_none_or(|at| sources[*at].text.as_ref() == text))?;
    let at = *names.entry(name.clone()).or_insert_with(|| {
        sources.push(Source { name, packages: Vec::new(), text: text.cloned(), points: 0..0 });
        sources.len() - 1
    });
    if sources[at].packages.last() != Some(&owner) {
        sources[at].packages.push(owner);
    }
    Some(at)
}

/// The lines that lcov's markers in comments leave out: altogether, and as to their branches.
#[derive(Default)]
struct Exclusions([HashSet<u32>; 2]);

impl Exclusions {
    fn of(text: &[u8]) -> Self {
        let mut all = Self::default();
        let has = |text, word: &str| memchr::memmem::find(text, word.as_bytes()).is_some();
        for (lines, marker) in all.0.iter_mut().zip(["LCOV_EXCL_", "LCOV_EXCL_BR_"]) {
            let (mut is_within, is_marked) = (false, has(text, marker));
            for (number, line) in (1..).zip(text.split(|it| *it == b'\n')).filter(|_| is_marked) {
                let marks = |what| has(line, &format!("{marker}{what}"));
                is_within |= marks("START");
                lines.extend((is_within || marks("LINE")).then_some(number));
                is_within &= !marks("STOP");
            }
        }
        all
    }

    fn has(&self, point: &Point<&str>) -> bool {
        let sets = if matches!(point, Point::Branch { .. }) { 2 } else { 1 };
        self.0[..sets].iter().any(|lines| lines.contains(&point.line()))
    }
}
