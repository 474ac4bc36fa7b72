//! The sections in which an instrumented program describes itself.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;

use md5::{Digest, Md5};
use object::{Object, ObjectSection};
use serde::{Deserialize, Serialize};

use super::UNKNOWN;
use crate::Parsed;
use crate::paths::normal;
use crate::reader::{NONSENSE, Reader, hex};

/// More than the names of any program take.
const INFLATED_LIMIT: u64 = 1 << 30;
/// The size of a function's entry in `__llvm_prf_data`, and where that has its number of counters:
/// from LLVM 18 on, and before.
const ENTRIES: [(usize, usize); 2] = [(64, 48), (48, 40)];

#[derive(Serialize, Deserialize)]
pub(crate) struct Sections {
    build_id: Vec<u8>,
    /// How many counters it has, and where the first is.
    pub size: usize,
    pub address: u64,
    data_address: u64,
    #[serde(with = "serde_bytes")]
    data: Vec<u8>,
    #[serde(with = "serde_bytes")]
    names: Vec<u8>,
    #[serde(with = "serde_bytes")]
    files: Vec<u8>,
    #[serde(with = "serde_bytes")]
    functions: Vec<u8>,
}

/// A function's name and its table of files are given by their hashes.
pub(super) struct Record<'a> {
    pub name: u64,
    pub hash: u64,
    pub files: u64,
    pub data: &'a [u8],
}

impl Sections {
    pub(crate) fn of_program(bytes: &[u8]) -> Parsed<Self> {
        let file = object::File::parse(bytes).or(Err("it is no ELF file"))?;
        let section = |name| {
            let section = file.section_by_name(name).ok_or("it has no coverage mapping")?;
            Ok((section.address(), section.data().or(Err(NONSENSE))?.to_vec()))
        };
        let ((address, counters), (data_address, data)) =
            (section("__llvm_prf_cnts")?, section("__llvm_prf_data")?);
        Ok(Self {
            build_id: file.build_id().ok().flatten().unwrap_or_default().to_vec(),
            size: counters.len() / 8,
            address,
            data_address,
            data,
            names: section("__llvm_prf_names")?.1,
            files: section("__llvm_covmap")?.1,
            functions: section("__llvm_covfun")?.1,
        })
    }

    pub(crate) fn id(&self) -> String {
        identify(&self.build_id, &self.data)
    }

    /// By the hashes of each function's name and of its body.
    pub(super) fn counters(&self) -> Parsed<HashMap<(u64, u64), Range<usize>>> {
        let read = |&(size, count_at): &(usize, usize)| {
            let entries = self.data.chunks(size).enumerate().map(|(at, entry)| {
                let mut reader = Reader(entry);
                let key = (reader.u64().ok()?, reader.u64().ok()?);
                // From the entry itself.
                let place = self
                    .data_address
                    .wrapping_add((at * size) as u64)
                    .wrapping_add(reader.u64().ok()?);
                let first = place.checked_sub(self.address)? as usize / 8;
                let end = first + Reader(entry.get(count_at..)?).u32().ok()? as usize;
                (first < end && end <= self.size).then_some((key, first..end))
            });
            entries.collect::<Option<_>>()
        };
        ENTRIES.iter().find_map(read).ok_or(UNKNOWN)
    }

    pub(super) fn names(&self) -> Parsed<HashMap<u64, String>> {
        let (mut reader, mut names) = (Reader(&self.names), HashMap::new());
        while !reader.is_empty() {
            if reader.0.strip_prefix(&[0]).map(|rest| reader.0 = rest).is_none() {
                let all = inflate(&mut reader)?;
                // A static function's name comes after that of its file.
                let short = |name| {
                    String::from_utf8_lossy(name)
                        .rsplit([':', ';'])
                        .next()
                        .unwrap_or_default()
                        .to_owned()
                };
                names.extend(all.split(|byte| *byte == 1).map(|name| (hash(name), short(name))));
            }
        }
        Ok(names)
    }

    /// The tables of files, with whole paths.
    pub(super) fn files(&self) -> Parsed<HashMap<u64, Vec<String>>> {
        let (mut reader, mut tables) = (Reader(&self.files), HashMap::new());
        while !reader.is_empty() {
            let [_, length, _, version] =
                [reader.u32()?, reader.u32()?, reader.u32()?, reader.u32()?];
            if version < 5 {
                return Err("it is from an LLVM older than 14");
            }
            let encoded = reader.bytes(length as usize)?;
            let mut table = Reader(encoded);
            let (count, text) = (table.small()?, inflate(&mut table)?);
            let mut text = Reader(&text);
            let mut paths = (0..count).map(|_| text.text()).collect::<Parsed<Vec<_>>>()?;
            let folder = paths.first().cloned().unwrap_or_default();
            for path in paths.iter_mut().skip(1).filter(|it| !it.starts_with('/')) {
                *path = normal(&format!("{folder}/{path}"));
            }
            tables.insert(hash(encoded), paths);
            align(&mut reader, &self.files);
        }
        Ok(tables)
    }

    pub(super) fn functions(&self) -> Parsed<Vec<Record<'_>>> {
        let (mut reader, mut records) = (Reader(&self.functions), Vec::new());
        while !reader.is_empty() {
            let (name, length) = (reader.u64()?, reader.u32()?);
            let (hash, files) = (reader.u64()?, reader.u64()?);
            records.push(Record { name, hash, files, data: reader.bytes(length as usize)? });
            align(&mut reader, &self.functions);
        }
        Ok(records)
    }
}

/// Forty digits for a program: its build ID, or else a hash of its first entry of data and their size.
pub(super) fn identify(build_id: &[u8], data: &[u8]) -> String {
    if build_id.len() == 20 {
        return hex(build_id);
    }
    let mut hasher = blake3::Hasher::new();
    hasher.update(build_id).update(&data.len().to_le_bytes()).update(&data[..data.len().min(24)]);
    hex(&hasher.finalize().as_bytes()[..20])
}

fn hash(bytes: &[u8]) -> u64 {
    Reader(&Md5::digest(bytes)).u64().unwrap_or_default()
}

/// Bytes after their length, and after their length in zlib's format unless they are plain.
fn inflate(reader: &mut Reader<'_>) -> Parsed<Vec<u8>> {
    let (length, compressed) = (reader.number()?, reader.count()?);
    if compressed == 0 {
        return reader.bytes(length as usize).map(Vec::from);
    }
    let (decoder, mut plain) =
        (flate2::read::ZlibDecoder::new(reader.bytes(compressed)?), Vec::new());
    decoder.take(length.min(INFLATED_LIMIT)).read_to_end(&mut plain).or(Err(NONSENSE))?;
    Ok(plain)
}

fn align<'a>(reader: &mut Reader<'a>, whole: &'a [u8]) {
    let read = whole.len() - reader.0.len();
    reader.0 = whole.get(read.next_multiple_of(8)..).unwrap_or_default();
}
