//! Reads LLVM's source-based coverage mapping, which rustc and clang share, from LLVM 14 on.
//!
//! The mapping divides each function into regions of source code. The count of a region is zero, a
//! counter, or an expression that adds and subtracts counters. LLVM's document "Code Coverage Mapping
//! Format" describes the encoding. This module computes counts from the mapping as `llvm-cov` does.

mod lines;
mod profraw;
mod regions;
mod sections;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use self::lines::{SourceSpan, SpanKind};
pub(crate) use self::profraw::{PROFRAW_MAGIC, parse_profraw};
use self::regions::{CounterCode, FunctionMapping};
pub(crate) use self::sections::CoverageSections;
use crate::ParseResult;
use crate::point::{Point, PointVisitor};
use crate::reader::DAMAGED;

const UNKNOWN_VERSION: &str = "it is from an unknown version of LLVM";

/// An index into the list of values that [`LlvmMapping::visit_points`] computes. That list consists of the
/// counters, a zero, and then the result of each [`Operation`].
type ValueIndex = usize;

/// The mapping of one program, prepared so that counts can be computed quickly.
#[derive(Default)]
pub(crate) struct LlvmMapping {
    /// The paths of the source files. Each field named `file` is an index into this list.
    pub files: Vec<String>,
    pub counter_count: usize,
    /// The expressions of all functions, ordered so that operands come before their uses.
    operations: Vec<Operation>,
    functions: Vec<MappedFunction>,
    /// For each span of code, the values that add up to its count. A span has several values if it is in
    /// a generic function with several instances.
    span_values: Vec<Vec<ValueIndex>>,
    lines: Vec<MappedLine>,
    /// For each branch outcome, the values that add up to its count.
    branches: BTreeMap<BranchKey, Vec<ValueIndex>>,
}

enum Operation {
    Add(ValueIndex, ValueIndex),
    Subtract(ValueIndex, ValueIndex),
}

struct MappedFunction {
    file: usize,
    start_line: u32,
    end_line: u32,
    name: String,
    value: ValueIndex,
}

struct MappedLine {
    file: usize,
    line: u32,
    /// Indices into [`LlvmMapping::span_values`]. The line has the highest count of these spans.
    spans: Vec<usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BranchKey {
    file: usize,
    line: u32,
    column: u32,
    /// 0 if the condition is true, and 1 if it is false.
    outcome: u8,
}

/// For each file, its spans of code with the values that add up to their counts.
type SpansByFile = BTreeMap<usize, BTreeMap<SourceSpan, Vec<ValueIndex>>>;

impl LlvmMapping {
    pub(crate) fn parse(sections: &CoverageSections) -> ParseResult<Self> {
        let names = sections.function_names()?;
        let file_tables = sections.file_tables()?;
        let counter_ranges = sections.counter_ranges()?;
        let mut records = sections.function_records()?;
        // An object file that does not use a function has a placeholder record for it, without counters.
        // So of the records with one name, one that has counters is preferred.
        records.sort_by_key(|record| {
            (record.key.name_hash, !counter_ranges.contains_key(&record.key))
        });
        records.dedup_by_key(|record| record.key.name_hash);

        let mut mapping = Self { counter_count: sections.counter_count, ..Self::default() };
        let mut spans = SpansByFile::new();
        for record in records {
            let file_table = file_tables.get(&record.file_table_hash).ok_or(DAMAGED)?;
            let function = FunctionMapping::parse(record.mapping, file_table, &mut mapping.files)?;
            let counters = counter_ranges.get(&record.key).cloned().unwrap_or_default();
            mapping.add_function(
                names.get(&record.key.name_hash),
                &function,
                counters,
                &mut spans,
            )?;
        }
        mapping.remove_generic_placeholders();
        mapping.add_lines(spans);
        Ok(mapping)
    }

    /// Tells `visitor` how often each function, line and branch was reached.
    pub(crate) fn visit_points<'a>(&'a self, counters: &[i64], visitor: PointVisitor<'a, '_>) {
        let mut values = [counters, &[0]].concat();
        for operation in &self.operations {
            values.push(match *operation {
                Operation::Add(left, right) => values[left].wrapping_add(values[right]),
                Operation::Subtract(left, right) => values[left].wrapping_sub(values[right]),
            });
        }
        let sum = |indices: &Vec<ValueIndex>| {
            indices.iter().map(|index| values[*index].max(0)).fold(0, i64::saturating_add)
        };

        for MappedFunction { file, start_line, end_line, name, value } in &self.functions {
            let point =
                Point::Function { line: *start_line, name: name.as_str(), end_line: *end_line };
            visitor(*file, point, values[*value]);
        }

        let span_counts: Vec<_> = self.span_values.iter().map(sum).collect();
        for MappedLine { file, line, spans } in &self.lines {
            let count = spans.iter().map(|span| span_counts[*span]).max().unwrap_or(0);
            visitor(*file, Point::Line(*line), count);
        }

        let mut previous_line = (0, 0);
        let mut number = 0;
        for (&BranchKey { file, line, .. }, indices) in &self.branches {
            number = if previous_line == (file, line) { number + 1 } else { 0 };
            previous_line = (file, line);
            visitor(file, Point::Branch { line, number, is_exception: false }, sum(indices));
        }
    }

    /// Records a function and its branches, and adds its other regions to `spans`.
    fn add_function(
        &mut self,
        name: Option<&String>,
        function: &FunctionMapping,
        counters: Range<usize>,
        spans: &mut SpansByFile,
    ) -> ParseResult<()> {
        let mut resolver = ValueResolver {
            zero: self.counter_count,
            counters,
            expressions: &function.expressions,
            operations: &mut self.operations,
            resolved: HashMap::new(),
        };
        for (index, region) in function.regions.iter().enumerate() {
            let codes = function.counter_codes(region).iter();
            let values =
                codes.map(|code| resolver.resolve(*code)).collect::<ParseResult<Vec<_>>>()?;
            let file = function.files[region.file_id];
            let span = region.span;
            // A function's first region is its whole body.
            if index == 0
                && let Some(name) = name
                && let [value] = values[..]
            {
                self.functions.push(MappedFunction {
                    file,
                    start_line: span.start.line,
                    end_line: span.end.line,
                    name: name.clone(),
                    value,
                });
            }
            if span.kind != SpanKind::Branch {
                spans.entry(file).or_default().entry(span).or_default().extend(values);
            } else if !region.is_uncounted_branch() {
                for (outcome, value) in (0..).zip(values) {
                    let key = BranchKey {
                        file,
                        line: span.start.line,
                        column: span.start.column,
                        outcome,
                    };
                    self.branches.entry(key).or_default().push(value);
                }
            }
        }
        Ok(())
    }

    /// Removes the record that rustc leaves for a generic function that its own crate does not use, if
    /// another crate has a real instance of that function.
    fn remove_generic_placeholders(&mut self) {
        let zero = self.counter_count;
        let location =
            |function: &MappedFunction| (function.file, function.start_line, function.end_line);
        let counted: HashSet<_> =
            self.functions.iter().filter(|function| function.value != zero).map(location).collect();
        self.functions.retain(|function| {
            // "_RI" starts the mangled name of a generic Rust function.
            let is_placeholder = function.value == zero && function.name.starts_with("_RI");
            !(is_placeholder && counted.contains(&location(function)))
        });
    }

    fn add_lines(&mut self, spans_by_file: SpansByFile) {
        for (file, spans) in spans_by_file {
            let offset = self.span_values.len();
            let sorted: Vec<_> = spans.keys().copied().collect();
            for (line, indices) in lines::spans_by_line(&sorted) {
                let spans = indices.into_iter().map(|index| offset + index).collect();
                self.lines.push(MappedLine { file, line, spans });
            }
            self.span_values.extend(spans.into_values());
        }
    }
}

/// Translates the counter codes of one function into values of the whole program.
struct ValueResolver<'a> {
    /// The index of the value that is always zero.
    zero: ValueIndex,
    /// The position of the function's counters among those of the program.
    counters: Range<usize>,
    expressions: &'a [[CounterCode; 2]],
    operations: &'a mut Vec<Operation>,
    resolved: HashMap<CounterCode, ValueIndex>,
}

impl ValueResolver<'_> {
    /// Returns the value for `wanted`, and adds the operations that compute it.
    ///
    /// Expressions can be nested deeply, so this uses a stack of its own instead of recursion.
    fn resolve(&mut self, wanted: CounterCode) -> ParseResult<ValueIndex> {
        let mut pending = vec![wanted];
        while let Some(&code) = pending.last() {
            let index = (code >> 2) as usize;
            let value = match code & 3 {
                regions::TAG_ZERO => self.zero,
                regions::TAG_COUNTER => self.counters.clone().nth(index).unwrap_or(self.zero),
                tag => {
                    let operands = self.expressions.get(index).ok_or(DAMAGED)?;
                    let unresolved =
                        operands.iter().find(|operand| !self.resolved.contains_key(operand));
                    if let Some(operand) = unresolved {
                        // Only a cycle of expressions can make the stack this deep.
                        if pending.len() > 2 * self.expressions.len() {
                            return Err(DAMAGED);
                        }
                        pending.push(*operand);
                        continue;
                    }
                    let [left, right] = operands.map(|operand| self.resolved[&operand]);
                    self.operations.push(if tag == regions::TAG_SUBTRACT {
                        Operation::Subtract(left, right)
                    } else {
                        Operation::Add(left, right)
                    });
                    self.zero + self.operations.len()
                }
            };
            self.resolved.insert(code, value);
            pending.pop();
        }
        Ok(self.resolved[&wanted])
    }
}
