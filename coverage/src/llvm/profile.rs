//! The file that LLVM's own runtime writes when a program ends (`.profraw`).

use super::UNKNOWN;
use super::sections::identify;
use crate::Parsed;
use crate::reader::{NONSENSE, Reader};

pub(crate) const MAGIC: &[u8; 8] = b"\x81rforpl\xff";

/// The ID and the counters of a program, and of each library that has added its own.
pub(crate) fn read(bytes: &[u8]) -> Parsed<Vec<(String, Vec<i64>)>> {
    let (mut all, mut reader) = (Vec::new(), Reader(bytes));
    loop {
        let (_magic, version) = (reader.u64()?, reader.u64()?);
        let (fields, entry) = match version as u32 {
            8 => (9, 48),
            9 => (12, 64),
            10 => (14, 64),
            _ => return Err(UNKNOWN),
        };
        let header = (0..fields).map(|_| reader.u64().map(|it| it as usize));
        let [ids, entries, padding, count, ..] = header.collect::<Parsed<Vec<_>>>()?[..] else {
            unreachable!("it has more fields")
        };
        let mut ids = Reader(reader.bytes(ids)?);
        let build_id =
            if ids.is_empty() { &[] } else { ids.u64().and_then(|it| ids.bytes(it as usize))? };
        let data = reader.bytes(entries.checked_mul(entry).ok_or(NONSENSE)?)?;
        reader.bytes(padding)?;
        all.push((identify(build_id, data), reader.counters(count)?));
        match memchr::memmem::find(reader.0, MAGIC) {
            Some(next) => reader.0 = &reader.0[next..],
            None => return Ok(all),
        }
    }
}
