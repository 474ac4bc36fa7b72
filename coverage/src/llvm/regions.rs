//! Decodes one function's part of an LLVM coverage mapping: its files, expressions and regions.
//!
//! A region is a span of source code together with the way to compute its count. LLVM's document "Code
//! Coverage Mapping Format" describes the encoding.

use super::lines::{LineColumn, SourceSpan, SpanKind};
use crate::ParseResult;
use crate::paths::intern_path;
use crate::point::MAX_LINE;
use crate::reader::{ByteReader, DAMAGED};

/// Says how to compute a count. The two low bits are a tag, and the other bits are the index of a counter
/// or of an expression. The fourth tag, 3, stands for the sum of an expression's operands.
pub(super) type CounterCode = u64;
pub(super) const TAG_ZERO: u64 = 0;
pub(super) const TAG_COUNTER: u64 = 1;
pub(super) const TAG_SUBTRACT: u64 = 2;

/// A region's header is usually a counter code. If its three low bits are 4, the other bits are instead
/// the file ID of an expanded macro. If they are 0, the other bits are one of the kinds below.
const HEADER_EXPANSION: u64 = 4;
const KIND_SKIPPED: u64 = 2;
const KIND_BRANCH: u64 = 4;
/// These two kinds belong to modified condition/decision coverage (MC/DC).
const KIND_MCDC_DECISION: u64 = 5;
const KIND_MCDC_BRANCH: u64 = 6;
/// This bit of a region's end column marks a gap region.
const GAP_BIT: u32 = 1 << 31;

/// The decoded mapping of one function.
pub(super) struct FunctionMapping {
    /// For each of the function's file IDs, an index into the program's list of files. The function's
    /// body and each macro that it expands have file IDs of their own.
    pub files: Vec<usize>,
    /// The two operands of each expression.
    pub expressions: Vec<[CounterCode; 2]>,
    /// The regions, sorted by file ID.
    pub regions: Vec<MappingRegion>,
}

pub(super) struct MappingRegion {
    pub file_id: usize,
    pub span: SourceSpan,
    /// A branch has two codes, a skipped region or a use of a macro has none, and other regions have one.
    codes: Vec<CounterCode>,
    /// If the region is a use of a macro, the file ID of the macro's body.
    expanded_file_id: Option<usize>,
}

impl FunctionMapping {
    /// `file_table` has the paths of the function's translation unit. Those that the function uses are
    /// added to `program_files`.
    pub(super) fn parse(
        bytes: &[u8],
        file_table: &[String],
        program_files: &mut Vec<String>,
    ) -> ParseResult<Self> {
        let mut reader = ByteReader::new(bytes);
        let mut files = Vec::new();
        for _ in 0..reader.list_length()? {
            let path = file_table.get(reader.leb128_u32()? as usize).ok_or(DAMAGED)?;
            files.push(intern_path(program_files, path));
        }
        let mut expressions = Vec::new();
        for _ in 0..reader.list_length()? {
            expressions.push([reader.leb128()?, reader.leb128()?]);
        }
        let mut regions = Vec::new();
        for file_id in 0..files.len() {
            let mut previous_line = 0;
            for _ in 0..reader.list_length()? {
                let region = MappingRegion::parse(&mut reader, file_id, previous_line)?;
                previous_line = region.span.start.line;
                regions.push(region);
            }
        }
        Ok(Self { files, expressions, regions })
    }

    /// Returns the codes that count `region`. A use of a macro has the count of the macro's first region.
    pub(super) fn counter_codes<'a>(&'a self, mut region: &'a MappingRegion) -> &'a [CounterCode] {
        // The bound ends a cycle of expansions in a damaged file.
        for _ in 0..self.regions.len() {
            let Some(file_id) = region.expanded_file_id else { return &region.codes };
            let first = self.regions.partition_point(|other| other.file_id < file_id);
            let Some(first_of_macro) = self.regions.get(first) else { break };
            region = first_of_macro;
        }
        &[]
    }
}

impl MappingRegion {
    /// A region's first line is stored as the difference from `previous_line`.
    fn parse(reader: &mut ByteReader<'_>, file_id: usize, previous_line: u32) -> ParseResult<Self> {
        let header = reader.leb128()?;
        let mut read_numbers =
            |count| (0..count).map(|_| reader.leb128()).collect::<ParseResult<Vec<_>>>();
        let mut expanded_file_id = None;
        let (mut kind, codes) = match (header & 7, header >> 3) {
            (HEADER_EXPANSION, macro_file_id) => {
                expanded_file_id = Some(macro_file_id as usize);
                (SpanKind::Code, Vec::new())
            }
            (0, KIND_SKIPPED) => (SpanKind::Skipped, Vec::new()),
            (0, KIND_BRANCH) => (SpanKind::Branch, read_numbers(2)?),
            (0, KIND_MCDC_DECISION) => {
                let _bitmap_index_and_condition_count = read_numbers(2)?;
                (SpanKind::Branch, vec![TAG_ZERO; 2])
            }
            // Three condition IDs follow the two codes.
            (0, KIND_MCDC_BRANCH) => (SpanKind::Branch, read_numbers(5)?[..2].to_vec()),
            _ => (SpanKind::Code, vec![header]),
        };

        let start_line = previous_line.saturating_add(reader.leb128_u32()?);
        let mut start_column = reader.leb128_u32()?;
        let end_line = start_line.saturating_add(reader.leb128_u32()?);
        let mut end_column = reader.leb128_u32()?;
        if end_line >= MAX_LINE {
            return Err(DAMAGED);
        }
        if end_column & GAP_BIT != 0 {
            kind = SpanKind::Gap;
            end_column &= !GAP_BIT;
        } else if start_column == 0 && end_column == 0 {
            // The region consists of whole lines.
            start_column = 1;
            end_column = !GAP_BIT;
        }
        let span = SourceSpan {
            start: LineColumn { line: start_line, column: start_column },
            end: LineColumn { line: end_line, column: end_column },
            kind,
        };
        Ok(Self { file_id, span, codes, expanded_file_id })
    }

    /// Whether both outcomes are constantly zero, as for a condition that the compiler has folded away.
    pub(super) fn is_uncounted_branch(&self) -> bool {
        self.codes == [TAG_ZERO; 2]
    }
}
