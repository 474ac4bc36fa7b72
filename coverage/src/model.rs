//! Combines the archives of all packages into one numbered list of coverage points.
//!
//! An *archive* holds a package's source files, and the compiler's description of its counters. A
//! *point* is a line, a function or a branch. A *unit* is code with one array of counters: a gcc
//! translation unit, or a whole LLVM or Go program.
//!
//! Several units may count the same point, as when several C files include one header. The model
//! gives such a point one number, and adds up the units' counts.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use rayon::prelude::*;

use crate::archive::PackageArchive;
use crate::exclusions::Exclusions;
use crate::paths::normalise;
use crate::point::Point;
use crate::tracefile::{self, TraceRecord};
use crate::unit::CoverageUnit;

/// The number for a point that the report leaves out.
const NOT_MEASURED: u32 = u32::MAX;
/// A warning about missing source files names at most this many.
const MISSING_FILES_SHOWN: usize = 3;
/// Each component of a source's name is cut to this many bytes, so that it is a valid file name even
/// with an extension added.
const MAX_COMPONENT_LENGTH: usize = 240;

/// The source files and points of all measured packages, and the units that count those points.
#[derive(Default)]
pub(crate) struct CoverageModel {
    /// The sorted names of the packages.
    pub packages: Vec<String>,
    /// The source files that have points, sorted by name.
    pub sources: Vec<MeasuredSource>,
    /// The points of all sources, sorted within each source. A point's number is its index here.
    pub points: Vec<Point<String>>,
    pub units: Vec<CoverageUnit>,
    /// For each unit, its original `.gcno` file if gcc compiled it.
    pub gcno_files: Vec<Option<Vec<u8>>>,
    /// For each unit, the numbers of its points in the order in which the unit visits them.
    point_numbers: Vec<Vec<u32>>,
    /// All warnings about the archives, including those in `unmeasured`.
    pub warnings: Vec<String>,
    /// The warnings about code that is missing from the total.
    pub unmeasured: Vec<String>,
}

/// A source file in the report.
pub(crate) struct MeasuredSource {
    /// A relative path, without `..` or control characters.
    pub name: String,
    /// The indices of the packages that compiled the file. There is at least one.
    pub packages: Vec<usize>,
    /// This is `None` if the build deleted the file, or if only a `#line` directive names it.
    pub text: Option<Vec<u8>>,
    /// The numbers of the file's points.
    pub points: Range<usize>,
}

/// Maps the index of a unit to its counters.
pub(crate) type CountersByUnit = HashMap<usize, Vec<i64>>;

/// The distinct records of tracefiles, by the path of their source file and then by their unit ID.
pub(crate) type RecordsByFile = HashMap<String, BTreeMap<String, TraceRecord>>;

impl CoverageModel {
    /// Reads the archives. A damaged archive or unit is left out with a warning.
    ///
    /// A tracefile brings its own notes, so if any package is measured with tracefiles, this calls
    /// `collect_records` for the records that the tests have collected.
    pub(crate) fn load(
        archive_paths: &[PathBuf],
        collect_records: impl FnOnce() -> RecordsByFile,
    ) -> Self {
        let read = |path: &PathBuf| File::open(path).and_then(PackageArchive::read);
        let results: Vec<_> = archive_paths.par_iter().map(read).collect();
        let mut builder = ModelBuilder::default();
        let mut archives = Vec::new();
        for (path, result) in archive_paths.iter().zip(results) {
            match result {
                Ok(archive) => archives.push(archive),
                Err(error) => {
                    builder
                        .model
                        .unmeasured
                        .push(format!("{} is left out: {error}", path.display()));
                }
            }
        }
        archives.sort_by(|a, b| a.name.cmp(&b.name));
        let mut note_names = archives.iter().flat_map(|archive| archive.note_files.keys());
        if note_names.any(|name| name.ends_with(tracefile::NOTES_EXTENSION)) {
            builder.collected_records = collect_records();
        }
        for archive in archives {
            builder.add_package(archive);
        }
        let mut model = builder.number_points();
        model.warn_of_missing_sources();
        model
    }

    /// Returns how often each point was reached, given the counters of some units.
    pub(crate) fn hits(&self, counters: &CountersByUnit) -> Vec<u64> {
        let mut hits = vec![0_u64; self.points.len()];
        for (unit, counters) in counters {
            let mut numbers = self.point_numbers[*unit].iter();
            self.units[*unit].visit_points(counters, &mut |_, _, count| {
                // `NOT_MEASURED` is out of bounds, so such a point is skipped.
                if let Some(sum) = numbers.next().and_then(|number| hits.get_mut(*number as usize))
                {
                    *sum = sum.saturating_add(count.max(0) as u64);
                }
            });
        }
        hits
    }

    fn warn_of_missing_sources(&mut self) {
        for (index, package) in self.packages.iter().enumerate() {
            let sources = || self.sources.iter().filter(|source| source.packages.contains(&index));
            if sources().next().is_none() {
                self.unmeasured.push(format!("{package}: nothing of it is measured"));
            }
            let missing: Vec<_> = sources()
                .filter(|source| source.text.is_none())
                .map(|source| &*source.name)
                .collect();
            if missing.is_empty() {
                continue;
            }
            let mut list = missing[..missing.len().min(MISSING_FILES_SHOWN)].join(", ");
            if missing.len() > MISSING_FILES_SHOWN {
                list += &format!(" and {} more", missing.len() - MISSING_FILES_SHOWN);
            }
            self.warnings.push(format!("{package}: counted without a source file to show: {list}"));
        }
        self.warnings.extend_from_slice(&self.unmeasured);
    }
}

/// A model whose points have no numbers yet.
#[derive(Default)]
struct ModelBuilder {
    model: CoverageModel,
    sources: Vec<MeasuredSource>,
    source_by_name: HashMap<String, usize>,
    /// For each file of each unit, its index in `sources`, or `None` if the file is not measured.
    sources_by_unit: Vec<Vec<Option<usize>>>,
    unit_ids: HashSet<String>,
    collected_records: RecordsByFile,
}

/// Records that a unit counts a point.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PointUse<'a> {
    point: Point<&'a str>,
    unit: u32,
    /// The position of the point in the order in which the unit visits its points.
    position: u32,
}

impl ModelBuilder {
    /// Archives with the same name must be added one after the other, and count as one package.
    fn add_package(&mut self, mut archive: PackageArchive) {
        if self.model.packages.last() != Some(&archive.name) {
            self.model.packages.push(archive.name.clone());
        }
        let note_files = std::mem::take(&mut archive.note_files);
        let parsed: Vec<_> =
            note_files.par_iter().map(|(name, _)| CoverageUnit::parse(name, &note_files)).collect();
        for ((name, bytes), unit) in note_files.into_iter().zip(parsed) {
            let added = if name.ends_with(tracefile::NOTES_EXTENSION) {
                self.add_tracefile_notes(&archive, &bytes)
            } else {
                let gcno_file = name.ends_with(".gcno").then_some(bytes);
                unit.map(|unit| {
                    if let Some(unit) = unit {
                        self.add_unit(&archive, unit, gcno_file);
                    }
                })
            };
            if let Err(reason) = added {
                self.model
                    .unmeasured
                    .push(format!("{}: {name} is left out: {reason}", archive.name));
            }
        }
    }

    /// Adds the records of a tracefile among a package's notes, and the collected records of the same source files.
    fn add_tracefile_notes(
        &mut self,
        archive: &PackageArchive,
        bytes: &[u8],
    ) -> crate::ParseResult<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        for record in tracefile::parse(bytes)? {
            let collected = self.collected_records.remove(&record.files[0]).unwrap_or_default();
            for record in collected.into_values().chain([record]) {
                self.add_unit(archive, CoverageUnit::from_trace(record), None);
            }
        }
        Ok(())
    }

    fn add_unit(
        &mut self,
        archive: &PackageArchive,
        unit: CoverageUnit,
        gcno_file: Option<Vec<u8>>,
    ) {
        // The sources belong to this package even if an earlier package has the same unit.
        let sources = unit.files().iter().map(|path| self.add_source(archive, path)).collect();
        if self.unit_ids.insert(unit.id.clone()) {
            self.sources_by_unit.push(sources);
            self.model.gcno_files.push(gcno_file);
            self.model.units.push(unit);
        }
    }

    /// Registers a file of the package that is being added, and returns its index in `sources`. Returns
    /// `None` if the file belongs to a dependency.
    ///
    /// Two files are one source if they have the same name and the same text. If only the names are equal,
    /// the later file gets the package's name as a prefix.
    fn add_source(&mut self, archive: &PackageArchive, compiler_path: &str) -> Option<usize> {
        let (wanted_name, text) = match archive.source_names.get(compiler_path) {
            Some(name) => (name.report_name.clone(), archive.sources.get(&name.archive_path)),
            None => (archive.name_missing_source(compiler_path)?, None),
        };
        let mut name = safe_relative_path(&wanted_name);
        let mut attempt = 0;
        while let Some(&index) = self.source_by_name.get(&name)
            && self.sources[index].text.as_ref() != text
        {
            attempt += 1;
            let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
            name = safe_relative_path(&format!("{}{suffix}/{wanted_name}", archive.name));
        }
        let index = *self.source_by_name.entry(name.clone()).or_insert_with(|| {
            let text = text.cloned();
            self.sources.push(MeasuredSource { name, packages: Vec::new(), text, points: 0..0 });
            self.sources.len() - 1
        });
        let package = self.model.packages.len() - 1;
        if self.sources[index].packages.last() != Some(&package) {
            self.sources[index].packages.push(package);
        }
        Some(index)
    }

    /// Numbers the points of all sources, and drops the sources that have none.
    fn number_points(self) -> CoverageModel {
        let Self { mut model, sources, sources_by_unit, .. } = self;
        let mut uses_by_source: Vec<Vec<PointUse<'_>>> = vec![Vec::new(); sources.len()];
        for (index, unit) in model.units.iter().enumerate() {
            let mut position = 0;
            unit.visit_points(&vec![0; unit.counter_count()], &mut |file, point, _| {
                if let Some(source) = sources_by_unit[index][file] {
                    uses_by_source[source].push(PointUse { point, unit: index as u32, position });
                }
                position += 1;
            });
            model.point_numbers.push(vec![NOT_MEASURED; position as usize]);
        }

        let mut sources: Vec<_> = sources.into_iter().zip(uses_by_source).collect();
        sources.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        for (mut source, mut uses) in sources {
            let exclusions = Exclusions::find(source.text.as_deref().unwrap_or_default());
            uses.retain(|point_use| !exclusions.excludes(&point_use.point));
            uses.sort_unstable();
            let first_number = model.points.len();
            for same_point in uses.chunk_by(|a, b| a.point.is_same_as(&b.point)) {
                for &PointUse { unit, position, .. } in same_point {
                    model.point_numbers[unit as usize][position as usize] =
                        model.points.len() as u32;
                }
                model.points.push(same_point[0].point.into_owned());
            }
            source.points = first_number..model.points.len();
            if !source.points.is_empty() {
                model.sources.push(source);
            }
        }
        model
    }
}

/// Turns a name from an archive into a path that stays inside the report's directory.
fn safe_relative_path(name: &str) -> String {
    let name = normalise(&name.replace(char::is_control, "?"));
    let components = name.trim_start_matches('/').split('/');
    let shortened: Vec<_> = components
        .map(|component| &component[..component.floor_char_boundary(MAX_COMPONENT_LENGTH)])
        .collect();
    shortened.join("/")
}
