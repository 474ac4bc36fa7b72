//! Reads DWARF's line tables, which map source lines to the addresses of instructions.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use gimli::{AttributeValue, LineRow, UnitRef};

use crate::dwarf::{Die, FunctionInstance, read_string};
use crate::elf::SectionReader;
use crate::{Binary, Result, names};

/// Maps a source file's path, and then a line number, to the addresses at which that line's
/// statements start.
pub(crate) type LineAddresses = BTreeMap<String, BTreeMap<u64, BTreeSet<u64>>>;

/// Where a function, a variable or a type is declared.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DeclarationSite {
    pub file: Option<String>,
    pub line: Option<u64>,
}

impl Binary {
    /// Finds the one source file whose path ends with `wanted`. Returns its full path, and the
    /// addresses of the statements on `line`.
    pub(crate) fn find_line(&self, wanted: &str, line: u64) -> Result<(String, BTreeSet<u64>)> {
        self.require_dwarf("a watch on a line")?;
        let Self { name, rebuild_hint, .. } = self;
        let suffix = normalise(Path::new(wanted));
        let mut files = self.line_addresses(|path| Path::new(path).ends_with(&suffix));
        if files.len() > 1 {
            let paths = names::short_list(files.keys());
            return Err(format!("'{wanted}' may be any of these: {paths}; give more of its path"));
        }
        let Some((path, mut lines)) = files.pop_first() else {
            let all_files = self.line_addresses(|_| true);
            let suggestion =
                names::suggestion(base_name(wanted), all_files.keys().map(|path| base_name(path)));
            return Err(format!(
                "{name} has no code from a file '{wanted}'{suggestion}\nlines() lists its files"
            ));
        };
        let Some(addresses) = lines.remove(&line) else {
            let neighbours = [lines.range(..line).next_back(), lines.range(line..).next()];
            let neighbours: Vec<_> =
                neighbours.into_iter().flatten().map(|(line, _)| line.to_string()).collect();
            return Err(format!(
                "{name} has no code for line {line} of {wanted}; nearest lines with code: {}\n\
                 if the compiler has removed it, {rebuild_hint}",
                neighbours.join(" and "),
            ));
        };
        Ok((path, addresses))
    }

    /// Collects the lines of the source files whose paths `is_wanted` accepts.
    pub(crate) fn line_addresses(&self, is_wanted: impl Fn(&str) -> bool) -> LineAddresses {
        let mut addresses = LineAddresses::new();
        for unit_index in 0..self.dwarf.units.len() {
            let unit = self.dwarf.unit(unit_index);
            let file_count =
                unit.line_program.as_ref().map_or(0, |program| program.header().file_names().len());
            // Files are numbered from 0 in DWARF 5, and from 1 before that.
            let files: HashMap<_, _> = (0..=file_count as u64)
                .filter_map(|index| Some((index, file_path(unit, index)?)))
                .filter(|(_, path)| is_wanted(path))
                .collect();
            if files.is_empty() {
                continue;
            }
            for row in self.statement_rows(unit) {
                if let Some(path) = files.get(&row.file_index())
                    && let Some(line) = row.line()
                {
                    let lines = addresses.entry(path.clone()).or_default();
                    lines.entry(line.get()).or_default().insert(row.address());
                }
            }
        }
        addresses
    }

    /// Returns the address at which a function's prologue has stored the parameters where the debug
    /// information says they are. Without a prologue, that is the function's entry.
    pub(crate) fn prologue_end(&self, instance: &FunctionInstance) -> u64 {
        let range = instance.ranges.iter().find(|range| range.contains(&instance.entry));
        let range = instance.entry..range.map_or(0, |range| range.end);
        let rows = self.statement_rows(self.dwarf.unit(instance.id.unit));
        let rows: Vec<_> = rows.filter(|row| range.contains(&row.address())).collect();
        // gcc does not mark the end of a prologue. It gives the prologue a row of its own, so the
        // body starts at the second row.
        let marked = rows.iter().find(|row| row.prologue_end());
        marked.or(rows.get(1)).map_or(instance.entry, LineRow::address)
    }

    /// Returns the rows of a unit's line table that start a statement or end a prologue.
    fn statement_rows(&self, unit: UnitRef<'_, SectionReader>) -> impl Iterator<Item = LineRow> {
        let mut rows = unit.line_program.clone().map(|program| program.rows());
        let mut starts_sequence = true;
        let mut sequence_has_code = false;
        std::iter::from_fn(move || {
            loop {
                let (_, &row) = rows.as_mut()?.next_row().ok()??;
                if starts_sequence {
                    // A sequence that the linker has discarded starts at address 0.
                    sequence_has_code = self.elf.file_offset(row.address()).is_some();
                }
                starts_sequence = row.end_sequence();
                if sequence_has_code && !row.end_sequence() && (row.is_stmt() || row.prologue_end())
                {
                    return Some(row);
                }
            }
        })
    }
}

impl Die<'_> {
    pub(crate) fn declaration_site(&self) -> DeclarationSite {
        let file = self.origin_with(gimli::DW_AT_decl_file).and_then(|die| {
            match die.entry.attr_value(gimli::DW_AT_decl_file)? {
                AttributeValue::FileIndex(index) => file_path(die.unit(), index),
                _ => None,
            }
        });
        DeclarationSite { file, line: self.number(gimli::DW_AT_decl_line) }
    }
}

/// Returns the full path of the file with this index in a unit's line table.
fn file_path(unit: UnitRef<'_, SectionReader>, index: u64) -> Option<String> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index)?;
    let compilation_directory = unit.comp_dir.clone().map(AttributeValue::String);
    // Directory 0 is the compilation directory itself.
    let directory = if file.directory_index() == 0 { None } else { file.directory(header) };
    let parts = [compilation_directory, directory, Some(file.path_name())].into_iter().flatten();
    let path: PathBuf = parts.filter_map(|part| read_string(unit, part)).collect();
    Some(normalise(&path).to_string_lossy().into())
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Removes `.` and `..` from a path, without touching the file system.
fn normalise(path: &Path) -> PathBuf {
    let mut normalised = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => {
                normalised.pop();
            }
            component => normalised.push(component),
        }
    }
    normalised
}
