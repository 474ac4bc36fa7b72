//! The table from source lines to addresses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use gimli::{AttributeValue, LineRow, UnitRef};

use crate::dwarf::{Die, Instance, Reader, text};
use crate::{Binary, Result, names};

/// For each file, the addresses at which the statements of each line start.
pub(crate) type Lines = BTreeMap<String, BTreeMap<u64, BTreeSet<u64>>>;

impl Binary {
    pub(crate) fn lines_of(&self, is_wanted: impl Fn(&str) -> bool) -> Lines {
        let mut lines = Lines::new();
        for unit in (0..self.dwarf.units.len()).map(|number| self.dwarf.unit(number)) {
            let count = unit.line_program.as_ref().map_or(0, |it| it.header().file_names().len());
            let files = (0..=count as u64).filter_map(|index| Some((index, file(unit, index)?)));
            let files: HashMap<_, _> = files.filter(|(_, path)| is_wanted(path)).collect();
            for row in (!files.is_empty()).then(|| self.rows(unit)).into_iter().flatten() {
                if let Some((path, line)) = files.get(&row.file_index()).zip(row.line()) {
                    lines
                        .entry(path.clone())
                        .or_default()
                        .entry(line.get())
                        .or_default()
                        .insert(row.address());
                }
            }
        }
        lines
    }

    /// The whole path of the one file that `wanted` is the end of, and the addresses of its line.
    pub(crate) fn find_line(&self, wanted: &str, line: u64) -> Result<(String, BTreeSet<u64>)> {
        self.need_dwarf("a watch on a line")?;
        let (name, end) = (&self.name, normal(Path::new(wanted)));
        let mut files = self.lines_of(|path| Path::new(path).ends_with(&end));
        if files.len() > 1 {
            let paths = names::some(files.keys());
            return Err(format!("'{wanted}' may be any of these: {paths}; give more of its path"));
        }
        let Some((path, mut lines)) = files.pop_first() else {
            let all = self.lines_of(|_| true);
            let last = |path| str::rsplit(path, '/').next().unwrap_or_default();
            let suggestion = names::suggestion(last(wanted), all.keys().map(|it| last(it)));
            return Err(format!(
                "{name} has no code from a file '{wanted}'{suggestion}\nlines() lists its files"
            ));
        };
        lines.remove(&line).map(|addresses| (path, addresses)).ok_or_else(|| {
            let near =
                lines.range(..line).next_back().into_iter().chain(lines.range(line..).next());
            let near: Vec<_> = near.map(|(line, _)| line.to_string()).collect();
            format!(
                "{name} has no code for line {line} of {wanted}; the nearest with some: {}\n\
                 if the compiler has removed it, {}",
                near.join(" and "),
                self.remedy
            )
        })
    }

    /// Where a function has put its parameters in their places.
    pub(crate) fn body(&self, instance: &Instance) -> u64 {
        let range = instance.ranges.iter().find(|range| range.contains(&instance.entry));
        let range = instance.entry..range.map_or(0, |range| range.end);
        let rows = self.rows(self.dwarf.unit(instance.id.0));
        let rows: Vec<_> = rows.filter(|row| range.contains(&row.address())).collect();
        // gcc marks no end of a prologue, and gives that a row of its own.
        let marked = rows.iter().find(|row| row.prologue_end());
        marked.or(rows.get(1)).map_or(instance.entry, LineRow::address)
    }

    /// Those that start a statement.
    fn rows(&self, unit: UnitRef<'_, Reader>) -> impl Iterator<Item = LineRow> {
        let mut rows = unit.line_program.clone().map(|program| program.rows());
        let (mut is_first, mut is_kept) = (true, false);
        std::iter::from_fn(move || Some(*rows.as_mut()?.next_row().ok()??.1)).filter(move |row| {
            // A sequence that the linker has dropped starts at zero.
            if std::mem::replace(&mut is_first, row.end_sequence()) {
                is_kept = self.elf.offset(row.address()).is_some();
            }
            is_kept && !row.end_sequence() && (row.is_stmt() || row.prologue_end())
        })
    }
}

impl Die<'_> {
    /// The file and the line of its declaration.
    pub(crate) fn source(&self) -> (Option<String>, Option<u64>) {
        let path = self.with(gimli::DW_AT_decl_file).and_then(|die| {
            match die.entry.attr_value(gimli::DW_AT_decl_file)? {
                AttributeValue::FileIndex(index) => file(die.unit(), index),
                _ => None,
            }
        });
        (path, self.number(gimli::DW_AT_decl_line))
    }
}

fn file(unit: UnitRef<'_, Reader>, index: u64) -> Option<String> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index)?;
    let top = unit.comp_dir.clone().map(AttributeValue::String);
    let folder = file.directory(header).filter(|_| file.directory_index() != 0);
    let parts = [top, folder, Some(file.path_name())].into_iter().flatten();
    let path: PathBuf = parts.filter_map(|part| text(unit, part)).collect();
    Some(normal(&path).to_string_lossy().into())
}

/// Without `.` and `..`.
fn normal(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, part| {
        match part {
            Component::CurDir => {}
            Component::ParentDir => drop(path.pop()),
            part => path.push(part),
        }
        path
    })
}
