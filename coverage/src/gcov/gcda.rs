//! Reads and writes `.gcda` files, in which gcc's runtime saves the counters of one translation unit.
//!
//! After its header, such a file is a sequence of tagged records. Each function has one record that
//! identifies it, followed by one with its counters.

use std::collections::HashMap;

use super::{FunctionIdentity, GcovHeader, GcovNotes, TAG_FUNCTION, read_identity};
use crate::ParseResult;
use crate::reader::{ByteReader, DAMAGED, TRUNCATED};

pub(crate) const GCDA_MAGIC: &[u8; 4] = b"adcg";
const TAG_OBJECT_SUMMARY: u32 = 0xa100_0000;
const TAG_ARC_COUNTERS: u32 = 0x01a1_0000;

/// A parsed `.gcda` file.
pub(crate) struct GcdaFile {
    header: GcovHeader,
    /// The number of function records. A record is empty if the linker took the function from another unit.
    function_record_count: usize,
    /// The functions whose records are not empty.
    functions: Vec<FunctionCounters>,
}

struct FunctionCounters {
    identity: FunctionIdentity,
    counter_count: usize,
    /// This is empty if all counters are zero.
    counters: Vec<i64>,
}

impl GcdaFile {
    pub(crate) fn parse(bytes: &[u8]) -> ParseResult<Self> {
        let mut reader = ByteReader::new(bytes);
        let header = GcovHeader::parse(&mut reader, GCDA_MAGIC)?;
        let mut file = Self { header, function_record_count: 0, functions: Vec::new() };
        let mut function_awaiting_counters = None;
        // The file may end with a zero tag.
        while !reader.is_empty() && reader.rest != [0; 4] {
            let tag = reader.u32()?;
            // A negative length stands for that many zero bytes, which are not stored.
            let length = reader.u32()? as i32;
            let mut record = reader.sub_reader(length.max(0) as usize)?;
            match tag {
                TAG_FUNCTION if function_awaiting_counters.is_none() => {
                    file.function_record_count += 1;
                    if length != 0 {
                        function_awaiting_counters = Some(read_identity(&mut record)?);
                    }
                }
                TAG_ARC_COUNTERS => file.functions.push(FunctionCounters {
                    identity: function_awaiting_counters.take().ok_or(DAMAGED)?,
                    counter_count: length.unsigned_abs() as usize / 8,
                    counters: record.counters(record.rest.len() / 8)?,
                }),
                _ if tag == TAG_OBJECT_SUMMARY || is_counter_tag(tag) => {}
                _ => return Err(DAMAGED),
            }
        }
        if function_awaiting_counters.is_some() { Err(TRUNCATED) } else { Ok(file) }
    }

    /// Returns the first function that has counters. The unit's `.gcno` file lists that function
    /// too, so it identifies the unit.
    pub(crate) fn first_function(&self) -> Option<FunctionIdentity> {
        self.functions.first().map(|function| function.identity)
    }

    pub(crate) fn lists_functions(&self) -> bool {
        self.function_record_count > 0
    }

    /// Returns the counters in the order of `notes`, which is the unit's parsed `.gcno` file.
    /// Returns `None` unless this file is complete and comes from the same compilation as `notes`.
    pub(crate) fn counters_for(&self, notes: &GcovNotes) -> Option<Vec<i64>> {
        if self.header.version != notes.header.version
            || self.header.stamp != notes.header.stamp
            || self.function_record_count != notes.functions.len()
        {
            return None;
        }
        let ranges: HashMap<_, _> = notes
            .functions
            .iter()
            .map(|function| (function.identity, &function.counters))
            .collect();
        let mut unit_counters = vec![0; notes.counter_count];
        for FunctionCounters { identity, counter_count, counters } in &self.functions {
            let range = ranges.get(identity).filter(|range| range.len() == *counter_count)?;
            unit_counters[range.start..][..counters.len()].copy_from_slice(counters);
        }
        Some(unit_counters)
    }
}

/// Whether a record holds any kind of counters. Kinds other than arcs serve profile-guided optimisation.
fn is_counter_tag(tag: u32) -> bool {
    tag & 0xff81_ffff == 0x0181_0000
}

/// Returns the `.gcda` file that gcc's runtime would have written for these counters.
pub(crate) fn write_gcda(notes: &GcovNotes, counters: &[i64]) -> Vec<u8> {
    let GcovHeader { version, stamp, checksum } = notes.header;
    let mut words = vec![u32::from_le_bytes(*GCDA_MAGIC), version, stamp, checksum];
    // Each record starts with its tag and its length in bytes.
    let run_count = 1;
    let highest_counter = counters.iter().max().map_or(0, |counter| *counter as u32);
    words.extend([TAG_OBJECT_SUMMARY, 8, run_count, highest_counter]);
    for function in &notes.functions {
        words.extend([TAG_FUNCTION, 12]);
        words.extend(function.identity);
        words.extend([TAG_ARC_COUNTERS, 8 * function.counters.len() as u32]);
        for counter in &counters[function.counters.clone()] {
            words.extend([*counter as u32, (counter >> 32) as u32]);
        }
    }
    words.push(0);
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
