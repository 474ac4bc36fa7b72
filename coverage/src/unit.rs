//! One interface to the notes of gcc, LLVM and Go, and to the records of tracefiles.
//!
//! A unit is code that has one array of counters: a translation unit for gcc, and a whole program for
//! LLVM and Go. Its notes are the compiler's description of what those counters stand for.

use std::collections::BTreeMap;

use crate::ParseResult;
use crate::gcov::GcovNotes;
use crate::go::GoMetadata;
use crate::llvm::{CoverageSections, LlvmMapping};
use crate::point::PointVisitor;
use crate::reader::DAMAGED;
use crate::tracefile::TraceRecord;

/// A piece of instrumented code, with its parsed notes.
pub(crate) struct CoverageUnit {
    /// The identifier by which counter files refer to this unit.
    pub id: String,
    pub notes: UnitNotes,
}

pub(crate) enum UnitNotes {
    Gcov(GcovNotes),
    Llvm(LlvmMapping),
    Go(GoMetadata),
    Trace(TraceRecord),
}

impl CoverageUnit {
    /// Parses the file `name`, which is among `note_files`, the notes of one package by file name. Its
    /// extension gives its format. An `.unstarted` file stands for a Go program that wrote no notes.
    ///
    /// Returns `None` for a file that only accompanies another, such as the `.map` that gives the order
    /// of a `.gcno`'s counters in memory.
    pub(crate) fn parse(
        name: &str,
        note_files: &BTreeMap<String, Vec<u8>>,
    ) -> ParseResult<Option<Self>> {
        let (stem, extension) = name.rsplit_once('.').unwrap_or_default();
        let bytes = &note_files[name];
        let unit = match extension {
            "gcno" => {
                let counter_map = note_files.get(&format!("{stem}.map")).map(Vec::as_slice);
                let notes = GcovNotes::parse(bytes, counter_map)?;
                Self { id: stem.to_owned(), notes: UnitNotes::Gcov(notes) }
            }
            "elf" => Self::from_llvm(&CoverageSections::from_elf(bytes)?)?,
            "llvm" => Self::from_llvm(&postcard::from_bytes(bytes).or(Err(DAMAGED))?)?,
            "covmeta" => {
                let metadata = GoMetadata::parse(bytes)?;
                Self { id: metadata.id.clone(), notes: UnitNotes::Go(metadata) }
            }
            "unstarted" => return Err("a Go program lists its code only when it starts"),
            _ => return Ok(None),
        };
        Ok(Some(unit))
    }

    pub(crate) fn from_trace(record: TraceRecord) -> Self {
        Self { id: record.unit_id(), notes: UnitNotes::Trace(record) }
    }

    fn from_llvm(sections: &CoverageSections) -> ParseResult<Self> {
        Ok(Self { id: sections.id(), notes: UnitNotes::Llvm(LlvmMapping::parse(sections)?) })
    }

    /// Returns the paths of the unit's source files, as the compiler saw them.
    pub(crate) fn files(&self) -> &[String] {
        match &self.notes {
            UnitNotes::Gcov(notes) => &notes.files,
            UnitNotes::Llvm(mapping) => &mapping.files,
            UnitNotes::Go(metadata) => &metadata.files,
            UnitNotes::Trace(record) => &record.files,
        }
    }

    pub(crate) fn counter_count(&self) -> usize {
        match &self.notes {
            UnitNotes::Gcov(notes) => notes.counter_count,
            UnitNotes::Llvm(mapping) => mapping.counter_count,
            UnitNotes::Go(metadata) => metadata.counter_count,
            UnitNotes::Trace(record) => record.counts.len(),
        }
    }

    /// Computes from `counters` how often each line, function and branch was reached, and tells `visitor`.
    ///
    /// Those lines, functions and branches (the *points*) and their order do not depend on the counters. A
    /// count can be negative if the counters were read while the program was in the middle of a function.
    pub(crate) fn visit_points<'a>(&'a self, counters: &[i64], visitor: PointVisitor<'a, '_>) {
        match &self.notes {
            UnitNotes::Gcov(notes) => notes.visit_points(counters, visitor),
            UnitNotes::Llvm(mapping) => mapping.visit_points(counters, visitor),
            UnitNotes::Go(metadata) => metadata.visit_points(counters, visitor),
            UnitNotes::Trace(record) => record.visit_points(counters, visitor),
        }
    }
}
