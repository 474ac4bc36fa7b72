//! Recognises the format of a counter file, and matches its counters to the units that they belong to.
//!
//! A unit is a gcc translation unit, or a whole LLVM or Go program. Its *notes* are the compiler's
//! description of what each of its counters stands for.
//!
//! A counter file has the format of gcc, LLVM, Go or lcov, or a format of our own. A program that was
//! built in the store maps a file in our format into memory, and keeps its counters there. Our
//! format has this record for each unit:
//!
//! | Bytes | Contents |
//! |---|---|
//! | 15 | `store-counters:` |
//! | 41 | The unit's ID as 40 hexadecimal digits, and a zero byte |
//! | 8 | The number of counters |
//! | 8 each | The counters |
//!
//! In a file that a program maps, zero bytes pad each record to a whole page.

use std::collections::HashMap;

use crate::gcov::{self, FunctionIdentity, GcdaFile};
use crate::go::{self, GoCounters, GoMetadata};
use crate::reader::{ByteReader, DAMAGED};
use crate::unit::{CoverageUnit, UnitNotes};
use crate::{CounterFile, ParseResult, archive, llvm, tracefile};

const STORE_MAGIC: &[u8; 15] = b"store-counters:";
const UNKNOWN_UNIT: &str = "it is not from any program that is being measured";
const MISMATCH: &str = "it does not fit the compiler's notes";

/// Decodes counter files for a fixed list of units.
pub(crate) struct CounterDecoder<'a> {
    units: &'a [CoverageUnit],
    unit_by_id: HashMap<&'a str, usize>,
    /// A `.gcda` file does not name its unit, so the unit is found through one of its functions.
    units_by_gcov_function: HashMap<FunctionIdentity, Vec<usize>>,
}

/// The counters that a file has for one unit, in the order of the unit's notes.
pub(crate) struct DecodedCounters {
    /// The index of the unit.
    pub unit: usize,
    pub counters: Vec<i64>,
}

impl<'a> CounterDecoder<'a> {
    pub(crate) fn new(units: &'a [CoverageUnit]) -> Self {
        let mut unit_by_id = HashMap::new();
        let mut units_by_gcov_function: HashMap<_, Vec<_>> = HashMap::new();
        for (index, unit) in units.iter().enumerate() {
            unit_by_id.insert(unit.id.as_str(), index);
            if let UnitNotes::Gcov(notes) = &unit.notes {
                for identity in notes.function_identities() {
                    units_by_gcov_function.entry(identity).or_default().push(index);
                }
            }
        }
        Self { units, unit_by_id, units_by_gcov_function }
    }

    /// Returns the counts in `file`, minus the counts that were already collected from the same
    /// process earlier in the test. A fault in any part of the file rejects the whole file.
    pub(crate) fn decode(&self, file: &CounterFile) -> ParseResult<Vec<DecodedCounters>> {
        let mut decoded = self.decode_bytes(&file.bytes)?;
        if file.earlier.is_empty() {
            return Ok(decoded);
        }
        for earlier in self.decode_bytes(&file.earlier)? {
            let current =
                decoded.iter_mut().find(|current| current.unit == earlier.unit).ok_or(MISMATCH)?;
            // If a counter has decreased, the program has reset its counters, and all counts are new.
            let was_reset =
                current.counters.iter().zip(&earlier.counters).any(|(now, before)| now < before);
            if !was_reset {
                for (now, before) in current.counters.iter_mut().zip(earlier.counters) {
                    *now -= before;
                }
            }
        }
        Ok(decoded)
    }

    fn decode_bytes(&self, bytes: &[u8]) -> ParseResult<Vec<DecodedCounters>> {
        if bytes.starts_with(STORE_MAGIC) {
            self.decode_store_format(ByteReader::new(bytes))
        } else if bytes.starts_with(gcov::GCDA_MAGIC) {
            self.decode_gcda(&GcdaFile::parse(bytes)?)
        } else if bytes.starts_with(llvm::PROFRAW_MAGIC) {
            let profiles = llvm::parse_profraw(bytes)?.into_iter();
            profiles.map(|profile| self.match_by_id(&profile.unit_id, profile.counters)).collect()
        } else if bytes.starts_with(go::COUNTERS_MAGIC) {
            self.decode_go(&GoCounters::parse_file(bytes)?)
        } else if bytes.starts_with(go::MEMORY_DUMP_MAGIC) {
            self.decode_go(&GoCounters::parse_memory_dump(bytes)?)
        } else if bytes.starts_with(go::METADATA_MAGIC) {
            // Go writes its notes beside its counters. They hold no counts.
            GoMetadata::parse(bytes)?;
            Ok(Vec::new())
        } else if tracefile::is_tracefile(bytes) {
            let records = tracefile::parse(bytes)?.into_iter();
            records.map(|record| self.match_by_id(&record.unit_id(), record.counts)).collect()
        } else if bytes.starts_with(archive::MAGIC) {
            // The sources of an imported tracefile are kept beside its counts.
            Ok(Vec::new())
        } else if bytes.is_empty() {
            Err("it is empty")
        } else {
            Err(DAMAGED)
        }
    }

    fn decode_store_format(&self, mut reader: ByteReader<'_>) -> ParseResult<Vec<DecodedCounters>> {
        let mut decoded = Vec::new();
        while !reader.is_empty() {
            let magic = reader.array()?;
            let id = reader.bytes(40)?;
            reader.skip(1)?;
            if magic != *STORE_MAGIC {
                return Err(DAMAGED);
            }
            let id = str::from_utf8(id).or(Err(DAMAGED))?;
            let count = reader.u64()? as usize;
            decoded.push(self.match_by_id(id, reader.counters(count)?)?);
            reader.skip_zeros();
        }
        Ok(decoded)
    }

    /// `counters` are in the order in which the running program has them in memory.
    fn match_by_id(&self, id: &str, counters: Vec<i64>) -> ParseResult<DecodedCounters> {
        let unit = *self.unit_by_id.get(id).ok_or(UNKNOWN_UNIT)?;
        let counters = match &self.units[unit].notes {
            UnitNotes::Gcov(notes) => notes.reorder_from_memory(&counters).ok_or(MISMATCH)?,
            UnitNotes::Llvm(mapping) if mapping.counter_count == counters.len() => counters,
            UnitNotes::Trace(record) if record.counts.len() == counters.len() => counters,
            UnitNotes::Trace(_) | UnitNotes::Llvm(_) | UnitNotes::Go(_) => return Err(MISMATCH),
        };
        Ok(DecodedCounters { unit, counters })
    }

    fn decode_gcda(&self, file: &GcdaFile) -> ParseResult<Vec<DecodedCounters>> {
        let Some(identity) = file.first_function() else {
            // A file without counters is still valid if it lists functions. The linker has then
            // taken all those functions from other units.
            return if file.lists_functions() { Ok(Vec::new()) } else { Err("it has no counters") };
        };
        for &unit in self.units_by_gcov_function.get(&identity).ok_or(UNKNOWN_UNIT)? {
            if let UnitNotes::Gcov(notes) = &self.units[unit].notes
                && let Some(counters) = file.counters_for(notes)
            {
                return Ok(vec![DecodedCounters { unit, counters }]);
            }
        }
        Err(MISMATCH)
    }

    fn decode_go(&self, file: &GoCounters) -> ParseResult<Vec<DecodedCounters>> {
        let unit = *self.unit_by_id.get(file.metadata_id.as_str()).ok_or(UNKNOWN_UNIT)?;
        let UnitNotes::Go(metadata) = &self.units[unit].notes else { return Err(MISMATCH) };
        let counters = metadata.flatten_counters(file).ok_or(MISMATCH)?;
        Ok(vec![DecodedCounters { unit, counters }])
    }
}

/// Returns the bytes that precede a unit's counters in our format.
pub(crate) fn record_header(unit_id: &str, counter_count: usize) -> Vec<u8> {
    [STORE_MAGIC, unit_id.as_bytes(), &[0], &(counter_count as u64).to_le_bytes()].concat()
}
