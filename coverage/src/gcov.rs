//! Reads gcc's coverage notes (`.gcno` files, from gcc 12 on), and computes counts as `gcov` does.
//!
//! The notes hold each function's control flow graph, and the source lines of each basic block. The
//! program has counters for only some arcs of a graph. `graph` derives the counts of the other arcs,
//! `lines` turns those into counts of lines and branches, and `gcda` handles gcc's counter files.

mod gcda;
mod graph;
mod lines;

use std::collections::HashMap;
use std::ops::Range;

pub(crate) use self::gcda::{GCDA_MAGIC, GcdaFile, write_gcda};
use self::graph::{FlowArc, FlowGraph, SourceLines};
use self::lines::LineBlocks;
use crate::ParseResult;
use crate::paths::intern_path;
use crate::point::{Point, PointVisitor};
use crate::reader::{ByteReader, DAMAGED};

const GCNO_MAGIC: &[u8; 4] = b"oncg";

// The tags of records, as in gcc's `gcov-io.h`.
const TAG_FUNCTION: u32 = 0x0100_0000;
const TAG_BLOCKS: u32 = 0x0141_0000;
const TAG_ARCS: u32 = 0x0143_0000;
const TAG_LINES: u32 = 0x0145_0000;

// The flags of an arc. An arc on the spanning tree has no counter.
const ARC_ON_TREE: u32 = 1;
const ARC_FAKE: u32 = 2;
const ARC_FALLTHROUGH: u32 = 4;

/// The size of the smallest possible record of arcs.
const MIN_ARCS_RECORD_SIZE: usize = 12;

/// A function's number in its unit, the checksum of its location, and the checksum of its graph.
pub(crate) type FunctionIdentity = [u32; 3];

/// The notes of one translation unit.
pub(crate) struct GcovNotes {
    header: GcovHeader,
    /// The absolute paths of the source files.
    pub files: Vec<String>,
    pub counter_count: usize,
    functions: Vec<GcovFunction>,
    /// The `counters` of each function, in the order in which a running program has the functions.
    memory_layout: Vec<Range<usize>>,
    lines: Vec<LineBlocks>,
}

/// The start of both a `.gcno` file and the `.gcda` files that belong to it.
#[derive(Clone, Copy, PartialEq)]
struct GcovHeader {
    version: u32,
    /// Identifies the compilation.
    stamp: u32,
    checksum: u32,
}

struct GcovFunction {
    identity: FunctionIdentity,
    name: String,
    /// Whether the compiler generated the function, which is then not reported.
    is_artificial: bool,
    /// An index into [`GcovNotes::files`].
    file: usize,
    start_line: u32,
    end_line: u32,
    /// The position of the function's counters among those of the unit.
    counters: Range<usize>,
    graph: FlowGraph,
}

/// Collects the paths of a unit's source files while its notes are parsed.
struct FileTable {
    /// The compiler's working directory, against which relative paths are resolved.
    working_directory: String,
    paths: Vec<String>,
}

impl GcovNotes {
    /// Parses a `.gcno` file.
    ///
    /// `counter_map` is given for code that `store` itself has built, whose counters are read from
    /// the program's memory and not from a `.gcda` file. It has a line "NAME COUNT" for each
    /// function, in the order in which the running program has the functions' counters.
    pub(crate) fn parse(bytes: &[u8], counter_map: Option<&[u8]>) -> ParseResult<Self> {
        let mut reader = ByteReader::new(bytes);
        let header = GcovHeader::parse(&mut reader, GCNO_MAGIC)?;
        let mut files =
            FileTable { working_directory: read_string(&mut reader)?, paths: Vec::new() };
        let _supports_unexecuted_blocks = reader.u32()?;

        let mut functions: Vec<GcovFunction> = Vec::new();
        while !reader.is_empty() {
            let tag = reader.u32()?;
            let length = reader.u32()?;
            let mut record = reader.sub_reader(length as usize)?;
            if tag == TAG_FUNCTION {
                functions.push(GcovFunction::parse(record, &mut files)?);
                continue;
            }
            let Some(GcovFunction { graph, .. }) = functions.last_mut() else { continue };
            match tag {
                TAG_BLOCKS if graph.blocks.is_empty() => {
                    let count = record.u32()? as usize;
                    // Every block but the exit has a record of arcs further on. That bounds the allocation.
                    if !(2..=2 + reader.rest.len() / MIN_ARCS_RECORD_SIZE).contains(&count) {
                        return Err(DAMAGED);
                    }
                    *graph = FlowGraph::with_blocks(count);
                }
                TAG_ARCS => parse_arcs(record, graph)?,
                TAG_LINES => parse_lines(record, graph, &mut files)?,
                _ => {}
            }
        }

        let mut counter_count = 0;
        for function in &mut functions {
            function.counters = counter_count..counter_count + function.graph.counter_count();
            counter_count = function.counters.end;
            function.graph.plan_derivations()?;
        }
        let counter_map = String::from_utf8_lossy(counter_map.unwrap_or_default());
        let memory_layout = parse_counter_map(&counter_map, &functions)
            .ok_or("it does not fit the counters that were compiled")?;
        let lines = lines::group_blocks_by_line(&functions);
        Ok(Self { header, files: files.paths, counter_count, functions, memory_layout, lines })
    }

    /// Tells `visitor` how often each function, line and branch was reached.
    pub(crate) fn visit_points<'a>(&'a self, counters: &[i64], visitor: PointVisitor<'a, '_>) {
        let arc_counts: Vec<_> = self
            .functions
            .iter()
            .map(|function| function.graph.arc_counts(&counters[function.counters.clone()]))
            .collect();
        for (function, arc_counts) in self.functions.iter().zip(&arc_counts) {
            if !function.is_artificial {
                let point = Point::Function {
                    line: function.start_line,
                    name: function.name.as_str(),
                    end_line: function.end_line,
                };
                visitor(function.file, point, function.graph.block_count(graph::ENTRY, arc_counts));
            }
        }
        for line in &self.lines {
            line.visit_points(&self.functions, &arc_counts, visitor);
        }
    }

    /// Reorders the counters of a running program into the order of the notes. Returns `None` if their
    /// number is wrong.
    pub(crate) fn reorder_from_memory(&self, mut memory: &[i64]) -> Option<Vec<i64>> {
        let mut counters = vec![0; self.counter_count];
        for range in &self.memory_layout {
            counters[range.clone()].copy_from_slice(memory.split_off(..range.len())?);
        }
        memory.is_empty().then_some(counters)
    }

    pub(crate) fn function_identities(&self) -> impl Iterator<Item = FunctionIdentity> {
        self.functions.iter().map(|function| function.identity)
    }

    /// Guesses which file was compiled: the first whose extension is not that of a header.
    pub(crate) fn main_file(&self) -> Option<&str> {
        let is_header = |path: &str| {
            path.rsplit('.').next().is_some_and(|extension| extension.starts_with('h'))
        };
        let first_non_header = self.files.iter().find(|path| !is_header(path));
        first_non_header.or(self.files.first()).map(String::as_str)
    }
}

impl GcovHeader {
    fn parse(reader: &mut ByteReader<'_>, magic: &[u8; 4]) -> ParseResult<Self> {
        if reader.array()? != *magic {
            return Err(DAMAGED);
        }
        let version = reader.u32()?;
        // The version is four characters, of which the first two give the major number. gcc 12 writes
        // "B2", and gcc 14.2 writes "B42*".
        if version.to_be_bytes()[..2] < b"B2"[..] {
            return Err("it is from a gcc older than 12");
        }
        Ok(Self { version, stamp: reader.u32()?, checksum: reader.u32()? })
    }
}

impl GcovFunction {
    fn parse(mut record: ByteReader<'_>, files: &mut FileTable) -> ParseResult<Self> {
        let identity = read_identity(&mut record)?;
        let name = read_string(&mut record)?;
        let is_artificial = record.u32()? != 0;
        let file = files.index_of(&read_string(&mut record)?);
        let start_line = record.u32()?;
        let _start_column = record.u32()?;
        let end_line = record.u32()?;
        let graph = FlowGraph::default();
        Ok(Self {
            identity,
            name,
            is_artificial,
            file,
            start_line,
            end_line,
            counters: 0..0,
            graph,
        })
    }
}

impl FileTable {
    fn index_of(&mut self, path: &str) -> usize {
        if path.starts_with('/') {
            intern_path(&mut self.paths, path)
        } else {
            intern_path(&mut self.paths, &format!("{}/{path}", self.working_directory))
        }
    }
}

/// Parses the record of the arcs that leave one block.
fn parse_arcs(mut record: ByteReader<'_>, graph: &mut FlowGraph) -> ParseResult<()> {
    let from = read_block_index(&mut record, graph)?;
    while !record.is_empty() {
        let to = read_block_index(&mut record, graph)?;
        let flags = record.u32()?;
        graph.add_arc(FlowArc {
            from,
            to,
            has_counter: flags & ARC_ON_TREE == 0,
            is_fake: flags & ARC_FAKE != 0,
            falls_through: flags & ARC_FALLTHROUGH != 0,
        });
    }
    Ok(())
}

/// Parses the record of one block's line numbers. A zero introduces the path of the file that the
/// following numbers refer to, and an empty path ends the record.
fn parse_lines(
    mut record: ByteReader<'_>,
    graph: &mut FlowGraph,
    files: &mut FileTable,
) -> ParseResult<()> {
    let block = read_block_index(&mut record, graph)?;
    let source_lines = &mut graph.blocks[block].source_lines;
    loop {
        let line = record.u32()?;
        if line != 0 {
            source_lines.last_mut().ok_or(DAMAGED)?.lines.push(line);
            continue;
        }
        let path = read_string(&mut record)?;
        if path.is_empty() {
            return Ok(());
        }
        source_lines.push(SourceLines { file: files.index_of(&path), lines: Vec::new() });
    }
}

/// Returns the counter range of each function that the map names, or `None` if the map is wrong.
fn parse_counter_map(map: &str, functions: &[GcovFunction]) -> Option<Vec<Range<usize>>> {
    // gcc puts a star before a name that the source has set with `asm("NAME")`.
    let ranges_by_name: HashMap<_, _> = functions
        .iter()
        .map(|function| (function.name.trim_start_matches('*'), &function.counters))
        .collect();
    let mut layout = Vec::new();
    for line in map.lines() {
        let (name, count) = line.rsplit_once(' ')?;
        let range = *ranges_by_name.get(name)?;
        if count.parse() != Ok(range.len()) {
            return None;
        }
        layout.push(range.clone());
    }
    Some(layout)
}

fn read_identity(record: &mut ByteReader<'_>) -> ParseResult<FunctionIdentity> {
    Ok([record.u32()?, record.u32()?, record.u32()?])
}

fn read_block_index(record: &mut ByteReader<'_>, graph: &FlowGraph) -> ParseResult<usize> {
    let index = record.u32()? as usize;
    if index < graph.blocks.len() { Ok(index) } else { Err(DAMAGED) }
}

/// Reads a length, and then a string of that many bytes that ends at its first zero byte.
fn read_string(reader: &mut ByteReader<'_>) -> ParseResult<String> {
    let length = reader.u32()? as usize;
    let bytes = reader.bytes(length)?.split(|byte| *byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(bytes).into_owned())
}
