//! Tells counter files apart, and finds the unit that each is for.
//!
//! Beside the compilers' formats there is ours, in which a running program counts: for each unit
//! "store-counters:", 40 digits of its ID and a zero, the number of counters, and those. All numbers
//! have 8 bytes. In a program's own file, zeros fill each unit up to a page.

use std::collections::HashMap;

use crate::reader::{NONSENSE, Reader};
use crate::unit::{Code, Unit};
use crate::{CounterFile, Parsed, gcov, go, llvm};

const MAGIC: &[u8; 15] = b"store-counters:";
const UNKNOWN: &str = "it is not from any program that is being measured";
const MISMATCH: &str = "it does not fit the compiler's notes";

/// The counters of some units, each with its position.
pub(crate) type Found = Vec<(usize, Vec<i64>)>;

pub(crate) struct Decoder<'a> {
    units: &'a [Unit],
    by_id: HashMap<&'a str, usize>,
    /// gcc's files name no unit, only their functions.
    by_function: HashMap<[u32; 3], Vec<usize>>,
}

/// What comes before the counters of a unit.
pub(crate) fn header(id: &str, count: usize) -> Vec<u8> {
    [MAGIC, id.as_bytes(), &[0], &(count as u64).to_le_bytes()].concat()
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(units: &'a [Unit]) -> Self {
        let mut by_function: HashMap<_, Vec<_>> = HashMap::new();
        for (at, unit) in units.iter().enumerate() {
            if let Code::Gcov(notes) = &unit.code {
                notes.identities().for_each(|it| by_function.entry(it).or_default().push(at));
            }
        }
        let by_id = units.iter().enumerate().map(|(at, unit)| (&*unit.id, at)).collect();
        Self { units, by_id, by_function }
    }

    /// All of a file counts, or nothing does.
    pub(crate) fn decode(&self, file: &CounterFile) -> Parsed<Found> {
        let mut found = self.read(&file.bytes)?;
        if !file.earlier.is_empty() {
            for (unit, earlier) in self.read(&file.earlier)? {
                let (_, now) = found.iter_mut().find(|it| it.0 == unit).ok_or(MISMATCH)?;
                // A program may have cleared its counters itself.
                if now.iter().zip(&earlier).all(|(now, earlier)| now >= earlier) {
                    now.iter_mut().zip(earlier).for_each(|(now, earlier)| *now -= earlier);
                }
            }
        }
        Ok(found)
    }

    fn read(&self, bytes: &[u8]) -> Parsed<Found> {
        if bytes.starts_with(MAGIC) {
            self.read_ours(Reader(bytes))
        } else if bytes.starts_with(gcov::DATA_MAGIC) {
            self.read_gcov(&gcov::Data::read(bytes)?)
        } else if bytes.starts_with(llvm::PROFILE_MAGIC) {
            llvm::read_profile(bytes)?.into_iter().map(|(id, own)| self.place(&id, own)).collect()
        } else if bytes.starts_with(go::COUNTERS_MAGIC) {
            self.read_go(&go::Counters::read(bytes)?)
        } else if bytes.starts_with(go::MEMORY_MAGIC) {
            self.read_go(&go::Counters::read_memory(bytes)?)
        } else if bytes.starts_with(go::META_MAGIC) {
            go::Meta::read(bytes).map(|_| Found::new())
        } else {
            Err(if bytes.is_empty() { "it is empty" } else { NONSENSE })
        }
    }

    fn read_ours(&self, mut reader: Reader<'_>) -> Parsed<Found> {
        let mut found = Found::new();
        while !reader.is_empty() {
            let (magic, id, _end) = (reader.array()?, reader.bytes(40)?, reader.bytes(1)?);
            let id = str::from_utf8(id).ok().filter(|_| magic == *MAGIC).ok_or(NONSENSE)?;
            let count = reader.u64()? as usize;
            found.push(self.place(id, reader.counters(count)?)?);
            reader.bytes(reader.0.iter().take_while(|byte| **byte == 0).count())?;
        }
        Ok(found)
    }

    fn place(&self, id: &str, counters: Vec<i64>) -> Parsed<(usize, Vec<i64>)> {
        let unit = *self.by_id.get(id).ok_or(UNKNOWN)?;
        let arranged = match &self.units[unit].code {
            Code::Gcov(notes) => notes.arrange(&counters),
            Code::Llvm(module) => (module.size == counters.len()).then_some(counters),
            Code::Go(_) => None,
        };
        Ok((unit, arranged.ok_or(MISMATCH)?))
    }

    fn read_gcov(&self, data: &gcov::Data) -> Parsed<Found> {
        let Some(identity) = data.identity() else {
            return if data.is_empty() { Err("it has no counters") } else { Ok(Found::new()) };
        };
        let found = self.by_function.get(&identity).ok_or(UNKNOWN)?.iter().find_map(|unit| {
            let Code::Gcov(notes) = &self.units[*unit].code else { return None };
            Some(vec![(*unit, notes.counters_in(data)?)])
        });
        found.ok_or(MISMATCH)
    }

    fn read_go(&self, counters: &go::Counters) -> Parsed<Found> {
        let unit = *self.by_id.get(&*counters.id).ok_or(UNKNOWN)?;
        let Code::Go(meta) = &self.units[unit].code else { return Err(MISMATCH) };
        Ok(vec![(unit, meta.arrange(counters).ok_or(MISMATCH)?)])
    }
}
