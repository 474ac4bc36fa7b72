//! Reads a `.profraw` file, in which LLVM's runtime saves a program's counters when the program exits.
//!
//! The file has one profile for the executable, and one for each instrumented shared library.

use super::UNKNOWN_VERSION;
use super::sections::unit_id;
use crate::ParseResult;
use crate::reader::{ByteReader, DAMAGED};

pub(crate) const PROFRAW_MAGIC: &[u8; 8] = b"\x81rforpl\xff";

/// The counters of one executable or library.
pub(crate) struct RawProfile {
    /// Identifies the executable or library, so that the counters can be matched to its coverage
    /// mapping.
    pub unit_id: String,
    pub counters: Vec<i64>,
}

pub(crate) fn parse_profraw(bytes: &[u8]) -> ParseResult<Vec<RawProfile>> {
    let mut reader = ByteReader::new(bytes);
    let mut profiles = Vec::new();
    loop {
        profiles.push(parse_profile(&mut reader)?);
        // The sections after the counters are not needed, so this skips to the next profile.
        let Some(offset) = memchr::memmem::find(reader.rest, PROFRAW_MAGIC) else {
            return Ok(profiles);
        };
        reader.skip(offset)?;
    }
}

/// Parses a profile up to the end of its counters.
fn parse_profile(reader: &mut ByteReader<'_>) -> ParseResult<RawProfile> {
    let _magic = reader.u64()?;
    // The upper half of the version holds flags.
    let (header_field_count, data_entry_size) = match reader.u64()? as u32 {
        8 => (9, 48),
        9 => (12, 64),
        10 => (14, 64),
        _ => return Err(UNKNOWN_VERSION),
    };
    let mut header = reader.sub_reader(8 * header_field_count)?;
    let build_ids_size = header.u64()? as usize;
    let data_entry_count = header.u64()? as usize;
    let padding_before_counters = header.u64()? as usize;
    let counter_count = header.u64()? as usize;

    let mut build_ids = reader.sub_reader(build_ids_size)?;
    let mut build_id: &[u8] = &[];
    if !build_ids.is_empty() {
        let length = build_ids.u64()? as usize;
        build_id = build_ids.bytes(length)?;
    }
    let data = reader.bytes(data_entry_count.checked_mul(data_entry_size).ok_or(DAMAGED)?)?;
    reader.skip(padding_before_counters)?;
    Ok(RawProfile { unit_id: unit_id(build_id, data), counters: reader.counters(counter_count)? })
}
