//! Reads the ELF sections in which a program with LLVM's coverage instrumentation describes itself.
//!
//! | Section | Holds |
//! |---|---|
//! | `__llvm_prf_cnts` | The counters |
//! | `__llvm_prf_data` | For each function, where its counters are |
//! | `__llvm_prf_names` | The names of the functions |
//! | `__llvm_covmap` | For each translation unit, a table of its source files |
//! | `__llvm_covfun` | For each function, its regions of source code |
//!
//! The sections refer to a name or to a file table by the first 8 bytes of its MD5 hash.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;

use md5::{Digest, Md5};
use object::{Object, ObjectSection};
use serde::{Deserialize, Serialize};

use super::UNKNOWN_VERSION;
use crate::ParseResult;
use crate::paths::normalise;
use crate::reader::{ByteReader, DAMAGED, hex};

/// Compressed names are inflated up to this size, which is more than any real program needs.
const MAX_INFLATED_SIZE: u64 = 1 << 30;
/// The lowest value of the version field in `__llvm_covmap` that can be read.
const MIN_MAPPING_VERSION: u32 = 5;
/// The byte between two names in `__llvm_prf_names`.
const NAME_SEPARATOR: u8 = 1;

/// The layout of an entry in `__llvm_prf_data`. The section does not say which layout it uses.
struct DataLayout {
    entry_size: usize,
    counter_count_offset: usize,
}

/// The layout from LLVM 18 on, and the layout before that.
const DATA_LAYOUTS: [DataLayout; 2] = [
    DataLayout { entry_size: 64, counter_count_offset: 48 },
    DataLayout { entry_size: 48, counter_count_offset: 40 },
];

/// A copy of the sections. It is saved with the crate `postcard`, so the order of the fields is fixed.
#[derive(Serialize, Deserialize)]
pub(crate) struct CoverageSections {
    build_id: Vec<u8>,
    pub counter_count: usize,
    /// The address of `__llvm_prf_cnts`.
    pub counters_address: u64,
    /// The address of `__llvm_prf_data`.
    data_address: u64,
    #[serde(with = "serde_bytes")]
    prf_data: Vec<u8>,
    #[serde(with = "serde_bytes")]
    prf_names: Vec<u8>,
    #[serde(with = "serde_bytes")]
    covmap: Vec<u8>,
    #[serde(with = "serde_bytes")]
    covfun: Vec<u8>,
}

/// Identifies one compiled version of a function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FunctionKey {
    pub name_hash: u64,
    body_hash: u64,
}

/// An entry of `__llvm_covfun`.
pub(super) struct FunctionRecord<'a> {
    pub key: FunctionKey,
    pub file_table_hash: u64,
    /// The function's encoded regions.
    pub mapping: &'a [u8],
}

impl CoverageSections {
    pub(crate) fn from_elf(bytes: &[u8]) -> ParseResult<Self> {
        let elf = object::File::parse(bytes).or(Err("it is not an ELF file"))?;
        let section = |name| elf.section_by_name(name).ok_or("it has no coverage mapping");
        let contents = |name| section(name)?.data().or(Err(DAMAGED));
        Ok(Self {
            build_id: elf.build_id().ok().flatten().unwrap_or_default().to_vec(),
            counter_count: contents("__llvm_prf_cnts")?.len() / 8,
            counters_address: section("__llvm_prf_cnts")?.address(),
            data_address: section("__llvm_prf_data")?.address(),
            prf_data: contents("__llvm_prf_data")?.to_vec(),
            prf_names: contents("__llvm_prf_names")?.to_vec(),
            covmap: contents("__llvm_covmap")?.to_vec(),
            covfun: contents("__llvm_covfun")?.to_vec(),
        })
    }

    /// Returns the identifier that matches this program with the counters that its runs have written.
    pub(crate) fn id(&self) -> String {
        unit_id(&self.build_id, &self.prf_data)
    }

    /// Returns the position of each function's counters among those of the program.
    pub(super) fn counter_ranges(&self) -> ParseResult<HashMap<FunctionKey, Range<usize>>> {
        DATA_LAYOUTS.iter().find_map(|layout| self.try_layout(layout)).ok_or(UNKNOWN_VERSION)
    }

    /// Parses `__llvm_prf_data`, or returns `None` if `layout` does not give valid ranges.
    fn try_layout(&self, layout: &DataLayout) -> Option<HashMap<FunctionKey, Range<usize>>> {
        let mut ranges = HashMap::new();
        for (index, entry) in self.prf_data.chunks(layout.entry_size).enumerate() {
            let mut reader = ByteReader::new(entry);
            let key = FunctionKey { name_hash: reader.u64().ok()?, body_hash: reader.u64().ok()? };
            // The pointer to the counters is relative to the entry.
            let entry_address = self.data_address.wrapping_add((index * layout.entry_size) as u64);
            let address = entry_address.wrapping_add(reader.u64().ok()?);
            let start = address.checked_sub(self.counters_address)? as usize / 8;
            let count = ByteReader::new(entry.get(layout.counter_count_offset..)?).u32().ok()?;
            let end = start + count as usize;
            if count == 0 || end > self.counter_count {
                return None;
            }
            ranges.insert(key, start..end);
        }
        Some(ranges)
    }

    /// Returns the names of the functions, by their hashes.
    pub(super) fn function_names(&self) -> ParseResult<HashMap<u64, String>> {
        let mut reader = ByteReader::new(&self.prf_names);
        let mut names = HashMap::new();
        // Each translation unit contributes a block of names, and the linker may pad between blocks.
        reader.skip_zeros();
        while !reader.is_empty() {
            let block = read_compressed(&mut reader)?;
            for name in block.split(|byte| *byte == NAME_SEPARATOR) {
                // The name of a static function has the name of its file as a prefix.
                let qualified = String::from_utf8_lossy(name);
                let unqualified = qualified.rsplit([':', ';']).next().unwrap_or_default();
                names.insert(md5_prefix(name), unqualified.to_owned());
            }
            reader.skip_zeros();
        }
        Ok(names)
    }

    /// Returns the file tables by their hashes. Relative paths in them are made absolute.
    pub(super) fn file_tables(&self) -> ParseResult<HashMap<u64, Vec<String>>> {
        let mut reader = ByteReader::new(&self.covmap);
        let mut tables = HashMap::new();
        while !reader.is_empty() {
            let _unused_record_count = reader.u32()?;
            let length = reader.u32()?;
            let _unused_mapping_length = reader.u32()?;
            if reader.u32()? < MIN_MAPPING_VERSION {
                return Err("it is from an LLVM older than 14");
            }
            let encoded = reader.bytes(length as usize)?;
            tables.insert(md5_prefix(encoded), parse_file_table(encoded)?);
            skip_padding(&mut reader, &self.covmap);
        }
        Ok(tables)
    }

    pub(super) fn function_records(&self) -> ParseResult<Vec<FunctionRecord<'_>>> {
        let mut reader = ByteReader::new(&self.covfun);
        let mut records = Vec::new();
        while !reader.is_empty() {
            let name_hash = reader.u64()?;
            let mapping_length = reader.u32()?;
            records.push(FunctionRecord {
                key: FunctionKey { name_hash, body_hash: reader.u64()? },
                file_table_hash: reader.u64()?,
                mapping: reader.bytes(mapping_length as usize)?,
            });
            skip_padding(&mut reader, &self.covfun);
        }
        Ok(records)
    }
}

/// Returns 40 hexadecimal digits that identify a program, given its build ID and its `__llvm_prf_data`.
///
/// A build ID of 20 bytes is used as it is. Otherwise the size and the start of the data are hashed with it.
pub(super) fn unit_id(build_id: &[u8], prf_data: &[u8]) -> String {
    if build_id.len() == 20 {
        return hex(build_id);
    }
    let mut hasher = blake3::Hasher::new();
    hasher.update(build_id);
    hasher.update(&prf_data.len().to_le_bytes());
    hasher.update(&prf_data[..prf_data.len().min(24)]);
    hex(&hasher.finalize().as_bytes()[..20])
}

/// The first path of a table is the compiler's working directory, which the others may be relative to.
fn parse_file_table(encoded: &[u8]) -> ParseResult<Vec<String>> {
    let mut reader = ByteReader::new(encoded);
    let count = reader.leb128_u32()?;
    let strings = read_compressed(&mut reader)?;
    let mut strings = ByteReader::new(&strings);
    let mut paths: Vec<String> = Vec::new();
    for _ in 0..count {
        let mut path = strings.string()?;
        if let Some(working_directory) = paths.first()
            && !path.starts_with('/')
        {
            path = normalise(&format!("{working_directory}/{path}"));
        }
        paths.push(path);
    }
    Ok(paths)
}

fn md5_prefix(bytes: &[u8]) -> u64 {
    ByteReader::new(&Md5::digest(bytes)).u64().unwrap_or_default()
}

/// Reads a plain length, a compressed length, and zlib data. If the compressed length is zero, the data
/// is not compressed.
fn read_compressed(reader: &mut ByteReader<'_>) -> ParseResult<Vec<u8>> {
    let plain_length = reader.leb128()?;
    let compressed_length = reader.list_length()?;
    if compressed_length == 0 {
        return reader.bytes(plain_length as usize).map(Vec::from);
    }
    let decoder = flate2::read::ZlibDecoder::new(reader.bytes(compressed_length)?);
    let mut plain = Vec::new();
    decoder.take(plain_length.min(MAX_INFLATED_SIZE)).read_to_end(&mut plain).or(Err(DAMAGED))?;
    Ok(plain)
}

/// Advances `reader` to the next multiple of 8 bytes from the start of `section`.
fn skip_padding<'a>(reader: &mut ByteReader<'a>, section: &'a [u8]) {
    let position = section.len() - reader.rest.len();
    reader.rest = section.get(position.next_multiple_of(8)..).unwrap_or_default();
}
