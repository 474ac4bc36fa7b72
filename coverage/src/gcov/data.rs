//! gcc's counter files (`.gcda`).

use std::collections::HashMap;

use super::{FUNCTION, Header, Notes};
use crate::Parsed;
use crate::reader::{NONSENSE, Reader};

pub(crate) const MAGIC: &[u8; 4] = b"adcg";
const SUMMARY: u32 = 0xa100_0000;
const COUNTERS: u32 = 0x01a1_0000;

pub(crate) struct Data {
    header: Header,
    /// How many functions it announces. Those that another unit has supplied are empty.
    announced: usize,
    /// Each function's identity, its number of counters, and those unless all are zero.
    functions: Vec<([u32; 3], usize, Vec<i64>)>,
}

impl Data {
    pub(crate) fn read(bytes: &[u8]) -> Parsed<Self> {
        let mut reader = Reader(bytes);
        let header = Header::read(&mut reader, MAGIC)?;
        let (mut functions, mut announced, mut open) = (Vec::new(), 0, None);
        while !reader.is_empty() && reader.0 != [0; 4] {
            let (tag, length) = (reader.u32()?, reader.u32()? as i32);
            // A negative length stands for so many bytes of zeros.
            let mut record = Reader(reader.bytes(length.max(0) as usize)?);
            match tag {
                FUNCTION if open.is_none() => {
                    announced += 1;
                    if length != 0 {
                        open = Some([record.u32()?, record.u32()?, record.u32()?]);
                    }
                }
                COUNTERS => {
                    let (count, stored) = (length.unsigned_abs() as usize / 8, record.0.len() / 8);
                    functions.push((open.take().ok_or(NONSENSE)?, count, record.counters(stored)?));
                }
                // The others are counters of other kinds.
                _ if tag == SUMMARY || tag & 0xff81_ffff == 0x0181_0000 => {}
                _ => return Err(NONSENSE),
            }
        }
        open.map_or(Ok(Self { header, announced, functions }), |_| Err(crate::reader::SHORT))
    }

    /// One that the notes of its unit have too.
    pub(crate) fn identity(&self) -> Option<[u32; 3]> {
        self.functions.first().map(|it| it.0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.announced == 0
    }
}

impl Notes {
    pub(crate) fn identities(&self) -> impl Iterator<Item = [u32; 3]> {
        self.functions.iter().map(|it| it.identity)
    }

    /// The counters in a file, if that is whole and was written by this very code.
    pub(crate) fn counters_in(&self, data: &Data) -> Option<Vec<i64>> {
        let Header { version, stamp, .. } = data.header;
        if (version, stamp, data.announced)
            != (self.header.version, self.header.stamp, self.functions.len())
        {
            return None;
        }
        let ranges = self.functions.iter().map(|it| (it.identity, &it.counters));
        let (ranges, mut all): (HashMap<_, _>, _) = (ranges.collect(), vec![0; self.size]);
        for (identity, count, counters) in &data.functions {
            let range = ranges.get(identity).filter(|range| range.len() == *count)?;
            all[range.start..][..counters.len()].copy_from_slice(counters);
        }
        Some(all)
    }

    /// The file that libgcov would have written.
    pub(crate) fn write_data(&self, counters: &[i64]) -> Vec<u8> {
        let Header { version, stamp, checksum } = self.header;
        let most = counters.iter().max().map_or(0, |it| *it as u32);
        let mut words =
            vec![u32::from_le_bytes(*MAGIC), version, stamp, checksum, SUMMARY, 8, 1, most];
        for function in &self.functions {
            words.extend([FUNCTION, 12].into_iter().chain(function.identity));
            words.extend([COUNTERS, 8 * function.counters.len() as u32]);
            let own = &counters[function.counters.clone()];
            words.extend(own.iter().flat_map(|count| [*count as u32, (count >> 32) as u32]));
        }
        words.into_iter().chain([0]).flat_map(u32::to_le_bytes).collect()
    }
}
