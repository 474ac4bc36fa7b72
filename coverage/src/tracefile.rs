//! Reads lcov's tracefiles, the text format in which nearly every coverage tool can write its results.
//!
//! A tracefile has one *record* for each source file. Unlike a compiler's counter file, a record says by itself
//! which lines, functions and branches its counts belong to. So each record is both a unit and that unit's
//! counters. Records that list the same points for the same file are the same unit.

use std::collections::BTreeMap;

use crate::ParseResult;
use crate::archive::{PackageArchive, SourceName};
use crate::point::{MAX_LINE, Point, PointVisitor};
use crate::sample::CounterFile;

const INVALID_LINE: &str = "it has a line that is not in lcov's format";
/// The extension of a tracefile among the notes of an archive.
pub(crate) const NOTES_EXTENSION: &str = "lcov";

/// The part of a tracefile that is about one source file.
pub(crate) struct TraceRecord {
    /// The path of the source file, as the only item.
    pub files: [String; 1],
    points: Vec<Point<String>>,
    /// One count for each of `points`.
    pub counts: Vec<i64>,
}

/// Whether `bytes` starts as a tracefile does.
pub(crate) fn is_tracefile(bytes: &[u8]) -> bool {
    let start = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).trim_ascii_start();
    [&b"TN:"[..], b"SF:", b"#"].iter().any(|prefix| start.starts_with(prefix))
}

/// Returns the records of a tracefile.
pub(crate) fn parse(bytes: &[u8]) -> ParseResult<Vec<TraceRecord>> {
    if !is_tracefile(bytes) {
        return Err("it is not an lcov tracefile");
    }
    let text = String::from_utf8_lossy(bytes);
    let mut records = Vec::new();
    let mut current: Option<RecordBuilder<'_>> = None;
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if line == "end_of_record" {
            records.extend(current.take().map(RecordBuilder::finish));
        } else if let Some(path) = line.strip_prefix("SF:") {
            if current.replace(RecordBuilder { path, ..RecordBuilder::default() }).is_some() {
                return Err("it has a record without an end");
            }
        } else if let Some((kind, fields)) = line.split_once(':')
            && let Some(record) = &mut current
        {
            record.add(kind, fields).ok_or(INVALID_LINE)?;
        }
    }
    if current.is_some() { Err("it ends in the middle of a record") } else { Ok(records) }
}

impl TraceRecord {
    /// Returns a hash of the file's path and of the points.
    pub(crate) fn unit_id(&self) -> String {
        blake3::hash(format!("{:?}{:?}", self.files, self.points).as_bytes()).to_string()
    }

    pub(crate) fn visit_points<'a>(&'a self, counters: &[i64], visitor: PointVisitor<'a, '_>) {
        for (point, count) in self.points.iter().zip(counters) {
            let point = match *point {
                Point::Line(line) => Point::Line(line),
                Point::Function { line, ref name, end_line } => {
                    Point::Function { line, name: name.as_str(), end_line }
                }
                Point::Branch { line, number, is_exception } => {
                    Point::Branch { line, number, is_exception }
                }
            };
            visitor(0, point, *count);
        }
    }
}

/// A record whose lines are still being read.
#[derive(Default)]
struct RecordBuilder<'a> {
    path: &'a str,
    lines: BTreeMap<u32, i64>,
    /// The first and the last line of each function, by its name.
    function_lines: BTreeMap<&'a str, (u32, u32)>,
    function_counts: BTreeMap<&'a str, i64>,
    /// The same as `function_lines` by number, which is how lcov 2.2 and later refer to a function.
    numbered_functions: BTreeMap<&'a str, (u32, u32)>,
    /// The count of each branch, by its line, its block and its name within the block.
    branches: BTreeMap<(u32, &'a str, &'a str), i64>,
}

impl<'a> RecordBuilder<'a> {
    /// Adds one line of the form `KIND:FIELDS`. Returns `None` if it is invalid. Totals are ignored.
    fn add(&mut self, kind: &str, fields: &'a str) -> Option<()> {
        if !["BRDA", "DA", "FN", "FNA", "FNDA", "FNL"].contains(&kind) {
            return Some(());
        }
        let (first, rest) = fields.split_once(',')?;
        match kind {
            "DA" => add_count(
                self.lines.entry(line_number(first)?).or_default(),
                rest.split(',').next()?,
            )?,
            "FNDA" => add_count(self.function_counts.entry(rest).or_default(), first)?,
            "FN" => {
                // The last line is optional, and a name may have commas.
                let start = line_number(first)?;
                let with_end =
                    rest.split_once(',').and_then(|(end, name)| Some((line_number(end)?, name)));
                let (end, name) = with_end.unwrap_or((start, rest));
                self.function_lines.insert(name, (start, end));
            }
            "FNL" => {
                let (start, end) = rest.split_once(',').unwrap_or((rest, rest));
                self.numbered_functions.insert(first, (line_number(start)?, line_number(end)?));
            }
            "FNA" => {
                let (count, name) = rest.split_once(',')?;
                self.function_lines.insert(name, *self.numbered_functions.get(first)?);
                add_count(self.function_counts.entry(name).or_default(), count)?;
            }
            _ => {
                let (block, rest) = rest.split_once(',')?;
                let (branch, count) = rest.rsplit_once(',')?;
                add_count(
                    self.branches.entry((line_number(first)?, block, branch)).or_default(),
                    count,
                )?;
            }
        }
        Some(())
    }

    /// Some tools use the line 0 for code that has no place in the source. Those points are left out.
    fn finish(self) -> TraceRecord {
        let mut counted: Vec<_> =
            self.lines.into_iter().map(|(line, count)| (Point::Line(line), count)).collect();
        for (name, (line, end_line)) in self.function_lines {
            let count = self.function_counts.get(name).copied().unwrap_or(0);
            counted.push((
                Point::Function { line, name: name.to_owned(), end_line: end_line.max(line) },
                count,
            ));
        }
        let mut branches_so_far: BTreeMap<u32, u32> = BTreeMap::new();
        for ((line, block, _), count) in self.branches {
            let number = branches_so_far.entry(line).or_default();
            counted.push((
                Point::Branch { line, number: *number, is_exception: block.starts_with('e') },
                count,
            ));
            *number += 1;
        }
        let (points, counts) = counted.into_iter().filter(|(point, _)| point.line() > 0).unzip();
        TraceRecord { files: [self.path.to_owned()], points, counts }
    }
}

fn line_number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|number| *number < MAX_LINE)
}

/// Adds a count to `sum`. "-" stands for a branch whose condition was never evaluated.
fn add_count(sum: &mut i64, text: &str) -> Option<()> {
    // JavaScript's tools write a large count with an exponent. The limit keeps sums from overflowing.
    let count = if text == "-" { 0.0 } else { text.parse::<f64>().ok()? };
    *sum = (*sum + count.clamp(0.0, 1e14) as i64).min(1 << 48);
    Some(())
}

/// A tracefile that another tool has written, and that is to become a part of a report.
pub struct ImportedTracefile {
    text: String,
    source_paths: Vec<String>,
}

/// A source file that a tracefile names.
pub struct ImportedSource {
    /// The file's path in the report.
    pub name: String,
    /// This is `None` if the file cannot be found.
    pub text: Option<Vec<u8>>,
}

impl ImportedTracefile {
    /// The error is a clause about the file, such as "it has no records".
    pub fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let records = parse(bytes)?;
        if records.iter().all(|record| record.points.is_empty()) {
            return Err("it has no counts");
        }
        let source_paths =
            records.into_iter().map(|TraceRecord { files: [path], .. }| path).collect();
        Ok(Self { text: String::from_utf8_lossy(bytes).into_owned(), source_paths })
    }

    /// Returns the path of each record's source file, as the tracefile has it.
    pub fn source_paths(&self) -> &[String] {
        &self.source_paths
    }

    /// Returns two files for a sample: an archive of the source files, and the counts. `sources` has one item
    /// for each of [`Self::source_paths`]. The report lists the code as the package `package`.
    pub fn into_counter_files(
        self,
        package: &str,
        sources: Vec<ImportedSource>,
    ) -> [CounterFile; 2] {
        let mut archive = PackageArchive { name: package.to_owned(), ..PackageArchive::default() };
        let mut notes = String::new();
        let mut counts = String::new();
        let mut sources = sources.into_iter();
        for line in self.text.trim_start_matches('\u{feff}').lines().map(str::trim) {
            if !line.starts_with("SF:") {
                counts.extend([line, "\n"]);
                continue;
            }
            let ImportedSource { name, text } =
                sources.next().expect("there is a source for each record");
            // Two tracefiles may use one path for different files, so the path is replaced by a hash.
            let mut hasher = blake3::Hasher::new();
            hasher
                .update(blake3::hash(name.as_bytes()).as_bytes())
                .update(text.as_deref().unwrap_or_default());
            let path = format!("/{}", &hasher.finalize().to_hex()[..40]);
            counts += &format!("SF:{path}\n");
            notes += &format!("SF:{path}\nend_of_record\n");
            archive.sources.extend(text.map(|text| (path.clone(), text)));
            let report_name = name.replace(char::is_control, "?");
            archive
                .source_names
                .insert(path.clone(), SourceName { archive_path: path, report_name });
        }
        archive.note_files.insert(format!("imported.{NOTES_EXTENSION}"), notes.into());
        let archive = archive.to_bytes().expect("an archive can be written to memory");
        [archive, counts.into()].map(|bytes| CounterFile {
            name: package.to_owned(),
            bytes,
            earlier: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(text: &str) -> ParseResult<String> {
        let record = parse(text.as_bytes())?.remove(0);
        let points = record.points.iter().zip(&record.counts).map(|(point, count)| match point {
            Point::Line(line) => format!("{line}={count}"),
            Point::Function { line, name, end_line } => format!("{name}@{line}-{end_line}={count}"),
            Point::Branch { line, number, .. } => format!("{line}.{number}={count}"),
        });
        Ok(points.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_dialects_of_several_tools_are_read() {
        let check = |body: &str, expected: &str| {
            assert_eq!(
                describe(&format!("\u{feff}TN:\r\nSF:a\r\n{body}\r\nend_of_record\r\n")).unwrap(),
                expected
            );
        };
        check("DA:2,1,checksum\nDA:2,3\nDA:0,1\nDA:1,1e3\nLF:9", "1=1000 2=4");
        check("FNDA:2,f<a,b>\nFN:3,f<a,b>\nFN:5,9,g", "f<a,b>@3-3=2 g@5-9=0");
        check("FNL:0,4,6\nFNA:0,7,h", "h@4-6=7");
        check("BRDA:3,0,jump to line 9, or exit,1\nBRDA:3,0,exit,-", "3.0=0 3.1=1");
    }

    #[test]
    fn a_damaged_tracefile_is_refused() {
        assert_eq!(describe("SF:a\nDA:1,1\n"), Err("it ends in the middle of a record"));
        assert_eq!(describe("SF:a\nDA:1\nend_of_record"), Err(INVALID_LINE));
        assert_eq!(describe("<?xml"), Err("it is not an lcov tracefile"));
    }
}
