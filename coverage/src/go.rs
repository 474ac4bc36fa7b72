//! Reads the coverage data of programs that were built with `go build -cover`.
//!
//! Such a program writes a metadata file (`covmeta.*`) when it starts, which lists the basic blocks of its
//! functions. When it exits, it writes a counter file (`covcounters.*`) with one counter for each block.
//! Go's package `internal/coverage` defines both formats.

use std::collections::BTreeMap;

use crate::ParseResult;
use crate::paths::intern_path;
use crate::point::{MAX_LINE, Point, PointVisitor};
use crate::reader::{ByteReader, DAMAGED, TRUNCATED, hex};

pub(crate) const METADATA_MAGIC: &[u8; 4] = b"\0cvm";
pub(crate) const COUNTERS_MAGIC: &[u8; 4] = b"\0cwm";
/// Starts the file that the agent (the program that `store` runs in each test machine) makes from
/// the memory of a running Go program. The hash of the metadata follows, and then the program's
/// counter section.
pub(crate) const MEMORY_DUMP_MAGIC: &[u8; 8] = b"store-go";

/// The size of the footer that ends each segment of a counter file.
const FOOTER_SIZE: usize = 16;
/// The flavour of a counter file whose numbers have four bytes. The other flavour uses LEB128.
const RAW_FLAVOUR: u8 = 1;

/// A parsed metadata file.
pub(crate) struct GoMetadata {
    /// The hash of the metadata in hexadecimal, by which counter files refer to it.
    pub id: String,
    /// The source files, each named by its package's import path and its file name.
    pub files: Vec<String>,
    pub counter_count: usize,
    /// The hash of each package's metadata. The executable contains these hashes too.
    pub package_hashes: Vec<[u8; 16]>,
    functions_by_package: Vec<Vec<GoFunction>>,
}

struct GoFunction {
    name: String,
    /// An index into [`GoMetadata::files`].
    file: usize,
    /// The index of the first block's counter among all counters of the program.
    first_counter: usize,
    blocks: Vec<GoBlock>,
}

/// The lines of a basic block. `last_line` is 0 if the block has no statements, so it then covers no line.
struct GoBlock {
    first_line: u32,
    last_line: u32,
}

/// The counters of the functions that have run.
pub(crate) struct GoCounters {
    /// The [`GoMetadata::id`] of the program.
    pub metadata_id: String,
    functions: Vec<GoFunctionCounters>,
}

struct GoFunctionCounters {
    /// The index of the package in the metadata.
    package: u32,
    /// The index of the function in that package.
    function: u32,
    counters: Vec<u32>,
}

impl GoMetadata {
    pub(crate) fn parse(bytes: &[u8]) -> ParseResult<Self> {
        let mut reader = ByteReader::new(bytes);
        let _magic_and_version = reader.u64()?;
        let total_length = reader.u64()?;
        let package_count = reader.u64()?;
        if total_length != bytes.len() as u64 {
            return Err(TRUNCATED);
        }
        let mut metadata = Self {
            id: hex(reader.bytes(16)?),
            files: Vec::new(),
            counter_count: 0,
            package_hashes: Vec::new(),
            functions_by_package: Vec::new(),
        };
        let _rest_of_header = reader.bytes(16)?;
        for _ in 0..package_count {
            let offset = reader.u64()? as usize;
            metadata.parse_package(bytes.get(offset..).ok_or(TRUNCATED)?)?;
        }
        Ok(metadata)
    }

    fn parse_package(&mut self, bytes: &[u8]) -> ParseResult<()> {
        let mut reader = ByteReader::new(bytes);
        let _length_and_names = reader.bytes(16)?;
        let hash = reader.array()?;
        let _padding_and_file_count = reader.u64()?;
        let function_count = reader.u32()?;
        let mut function_offsets = reader.sub_reader(4 * function_count as usize)?;
        let mut strings = Vec::new();
        for _ in 0..reader.list_length()? {
            strings.push(reader.string()?);
        }
        let mut functions = Vec::new();
        while !function_offsets.is_empty() {
            let record = bytes.get(function_offsets.u32()? as usize..).ok_or(TRUNCATED)?;
            functions.push(self.parse_function(ByteReader::new(record), &strings)?);
        }
        self.package_hashes.push(hash);
        self.functions_by_package.push(functions);
        Ok(())
    }

    fn parse_function(
        &mut self,
        mut reader: ByteReader<'_>,
        strings: &[String],
    ) -> ParseResult<GoFunction> {
        let block_count = reader.list_length()?;
        let name = strings.get(reader.leb128_u32()? as usize).ok_or(DAMAGED)?.clone();
        let path = strings.get(reader.leb128_u32()? as usize).ok_or(DAMAGED)?;
        let file = intern_path(&mut self.files, path);
        let mut blocks = Vec::new();
        for _ in 0..block_count {
            let first_line = reader.leb128_u32()?;
            let _first_column = reader.leb128_u32()?;
            let end_line = reader.leb128_u32()?;
            let _end_column = reader.leb128_u32()?;
            let statement_count = reader.leb128_u32()?;
            let last_line = if statement_count == 0 { 0 } else { end_line };
            if last_line >= MAX_LINE {
                return Err(DAMAGED);
            }
            blocks.push(GoBlock { first_line, last_line });
        }
        let first_counter = self.counter_count;
        self.counter_count += block_count;
        Ok(GoFunction { name, file, first_counter, blocks })
    }

    /// Returns one counter for each block of the program, or `None` if `file` does not fit the metadata.
    pub(crate) fn flatten_counters(&self, file: &GoCounters) -> Option<Vec<i64>> {
        let mut sums = vec![0; self.counter_count];
        for GoFunctionCounters { package, function, counters } in &file.functions {
            let function =
                self.functions_by_package.get(*package as usize)?.get(*function as usize)?;
            if counters.len() != function.blocks.len() {
                return None;
            }
            for (sum, count) in sums[function.first_counter..].iter_mut().zip(counters) {
                *sum += i64::from(*count);
            }
        }
        Some(sums)
    }

    /// Tells `visitor` how often each function and line was reached. Go does not count branches.
    ///
    /// A function has the count of its first block, and a line has the highest count of its blocks.
    pub(crate) fn visit_points<'a>(&'a self, counters: &[i64], visitor: PointVisitor<'a, '_>) {
        let mut line_counts = BTreeMap::new();
        for function in self.functions_by_package.iter().flatten() {
            let GoFunction { name, file, first_counter, blocks } = function;
            let Some(line) = blocks.iter().map(|block| block.first_line).min() else { continue };
            let end_line = blocks.iter().map(|block| block.last_line).fold(line, u32::max);
            visitor(*file, Point::Function { line, name, end_line }, counters[*first_counter]);
            for (block, count) in blocks.iter().zip(&counters[*first_counter..]) {
                for line in block.first_line..=block.last_line {
                    let highest = line_counts.entry((*file, line)).or_insert(0);
                    *highest = *count.max(highest);
                }
            }
        }
        for ((file, line), count) in line_counts {
            visitor(file, Point::Line(line), count);
        }
    }
}

impl GoCounters {
    /// Parses the counter file that a program writes when it exits.
    pub(crate) fn parse_file(bytes: &[u8]) -> ParseResult<Self> {
        let mut footer = ByteReader::new(&bytes[bytes.len().saturating_sub(FOOTER_SIZE)..]);
        if footer.array()? != *COUNTERS_MAGIC {
            return Err(TRUNCATED);
        }
        let _padding = footer.u32()?;
        let segment_count = footer.u32()?;

        let mut reader = ByteReader::new(bytes);
        let _magic_and_version = reader.u64()?;
        let metadata_id = hex(reader.bytes(16)?);
        let [flavour, ..] = reader.array::<8>()?;
        let mut functions = Vec::new();
        for _ in 0..segment_count {
            let function_count = reader.u64()?;
            let string_table_length = reader.u32()? as usize;
            let arguments_length = reader.u32()? as usize;
            reader.skip(string_table_length + arguments_length)?;
            let position = bytes.len() - reader.rest.len();
            reader.skip(position.next_multiple_of(4) - position)?;

            let mut read_number =
                || if flavour == RAW_FLAVOUR { reader.u32() } else { reader.leb128_u32() };
            for _ in 0..function_count {
                let counter_count = read_number()?;
                functions.push(GoFunctionCounters {
                    package: read_number()?,
                    function: read_number()?,
                    counters: (0..counter_count)
                        .map(|_| read_number())
                        .collect::<ParseResult<_>>()?,
                });
            }
            reader.skip(FOOTER_SIZE)?;
        }
        Ok(Self { metadata_id, functions })
    }

    /// Parses a copy of a running program's counter section.
    ///
    /// In memory, a function that has not run is all zeros, and the packages are numbered from 1.
    pub(crate) fn parse_memory_dump(bytes: &[u8]) -> ParseResult<Self> {
        let mut reader = ByteReader::new(bytes);
        reader.skip(MEMORY_DUMP_MAGIC.len())?;
        let metadata_id = hex(reader.bytes(16)?);
        let mut functions = Vec::new();
        while let Ok(counter_count) = reader.u32() {
            if counter_count == 0 {
                continue;
            }
            let package_number = reader.u32()? as i32;
            let function = reader.u32()?;
            let counters = (0..counter_count).map(|_| reader.u32()).collect::<ParseResult<_>>()?;
            // A negative number stands for a package of Go's runtime. Zero means that the function has
            // only just been entered, and has not stored its package yet.
            if package_number > 0 {
                let package = package_number as u32 - 1;
                functions.push(GoFunctionCounters { package, function, counters });
            }
        }
        Ok(Self { metadata_id, functions })
    }
}
