//! Writes coverage as an lcov tracefile, in the form that both lcov 1 and lcov 2 read.
//!
//! The manual page geninfo(1) describes the format. Each source file has a section of `KEY:VALUE` records.

use std::collections::HashSet;
use std::fmt::{self, Write};

use crate::model::{CoverageModel, MeasuredSource};
use crate::point::Point;
use crate::summary::HitCount;

/// Returns the tracefile. `hits` says how often each of the model's points (its lines, functions
/// and branches) was reached.
pub(super) fn tracefile(model: &CoverageModel, hits: &[u64]) -> String {
    let mut text = String::new();
    for source in &model.sources {
        write_section(&mut text, model, source, hits).expect("writing to a string cannot fail");
    }
    text
}

/// The records for one kind of point, and their totals.
#[derive(Default)]
struct RecordGroup {
    records: String,
    count: HitCount,
}

fn write_section(
    text: &mut String,
    model: &CoverageModel,
    source: &MeasuredSource,
    hits: &[u64],
) -> fmt::Result {
    write!(text, "TN:\nSF:{}\n", source.name)?;
    let mut lines = RecordGroup::default();
    let mut functions = RecordGroup::default();
    let mut branches = RecordGroup::default();
    let mut function_names = HashSet::new();
    // A source's points are sorted with all lines first, so this set is complete before any branch.
    let mut reached_lines = HashSet::new();
    for point_number in source.points.clone() {
        let hits = hits[point_number];
        match &model.points[point_number] {
            Point::Line(line) => {
                lines.count.add(hits > 0);
                writeln!(lines.records, "DA:{line},{hits}")?;
                if hits > 0 {
                    reached_lines.insert(*line);
                }
            }
            Point::Function { line, name, .. } => {
                functions.count.add(hits > 0);
                // `FNDA` refers to a function by its name, so the names must be unique.
                let mut name = name.replace(char::is_control, "?");
                if !function_names.insert(name.clone()) {
                    write!(name, "@{line}")?;
                }
                writeln!(text, "FN:{line},{name}")?;
                writeln!(functions.records, "FNDA:{hits},{name}")?;
            }
            Point::Branch { line, number, .. } => {
                branches.count.add(hits > 0);
                if hits == 0 && !reached_lines.contains(line) {
                    // A dash says that the condition was never evaluated.
                    writeln!(branches.records, "BRDA:{line},0,{number},-")?;
                } else {
                    writeln!(branches.records, "BRDA:{line},0,{number},{hits}")?;
                }
            }
        }
    }
    for (key, RecordGroup { records, count }) in [("FN", functions), ("BR", branches), ("L", lines)]
    {
        write!(text, "{records}{key}F:{}\n{key}H:{}\n", count.found, count.hit)?;
    }
    writeln!(text, "end_of_record")
}
