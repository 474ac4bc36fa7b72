//! Decides which regions of an LLVM coverage mapping give a source line its count, as `llvm-cov` does.
//!
//! Regions are nested spans of source code. A line gets the highest count among the regions that start on
//! it and the innermost region that extends into it from an earlier line.

use std::cmp::{Ordering, Reverse};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SpanKind {
    Code,
    /// Code that the preprocessor has left out.
    Skipped,
    /// The space between two statements. It counts only for the later lines that it extends into.
    Gap,
    /// A condition. It has a count for each outcome, and plays no part in the count of a line.
    Branch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LineColumn {
    pub line: u32,
    pub column: u32,
}

/// The extent and the kind of a region. Spans sort by their start, and an outer span before an inner one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SourceSpan {
    pub start: LineColumn,
    pub end: LineColumn,
    pub kind: SpanKind,
}

/// Returns each line that has code, with the indices of the spans that count for it. `spans` is sorted.
pub(super) fn spans_by_line(spans: &[SourceSpan]) -> Vec<(u32, Vec<usize>)> {
    let has_kind = |index: usize, kind| spans[index].kind == kind;
    // Of several spans that start at the same column, only the innermost counts.
    let is_innermost =
        |index: &usize| spans.get(index + 1).is_none_or(|next| next.start != spans[*index].start);

    let mut lines = Vec::new();
    // The spans that started on earlier lines, with the innermost last.
    let mut open: Vec<usize> = Vec::new();
    let mut next_span = 0;
    let mut line = 0;
    loop {
        while open.last().is_some_and(|index| spans[*index].end.line < line) {
            open.pop();
        }
        let enclosing = open.last().copied();
        if enclosing.is_none() {
            let Some(span) = spans.get(next_span) else { return lines };
            line = span.start.line;
        }

        let first_span = next_span;
        next_span += spans[first_span..].iter().take_while(|span| span.start.line == line).count();
        open.extend(first_span..next_span);
        let starting: Vec<_> = (first_span..next_span).filter(is_innermost).collect();

        let mut counting: Vec<_> =
            starting.iter().copied().filter(|index| has_kind(*index, SpanKind::Code)).collect();
        let is_skipped = counting.is_empty()
            && starting.first().is_some_and(|index| has_kind(*index, SpanKind::Skipped));
        if !is_skipped
            && let Some(index) = enclosing
            && !has_kind(index, SpanKind::Skipped)
        {
            counting.push(index);
        }
        if !counting.is_empty() {
            lines.push((line, counting));
        }
        line += 1;
    }
}

impl Ord for SourceSpan {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |span: &Self| (span.start, Reverse(span.end), span.kind);
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for SourceSpan {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(first_line: u32, last_line: u32, kind: SpanKind) -> SourceSpan {
        let start = LineColumn { line: first_line, column: 1 };
        SourceSpan { start, end: LineColumn { line: last_line, column: 80 }, kind }
    }

    #[test]
    fn a_line_counts_the_spans_that_start_on_it_and_the_innermost_from_above() {
        let spans =
            [span(1, 4, SpanKind::Code), span(2, 3, SpanKind::Code), span(9, 9, SpanKind::Code)];
        let expected = [(1, vec![0]), (2, vec![1, 0]), (3, vec![1]), (4, vec![0]), (9, vec![2])];
        assert_eq!(spans_by_line(&spans), expected);
    }

    #[test]
    fn skipped_lines_have_no_count_and_a_gap_counts_only_on_later_lines() {
        let spans =
            [span(1, 6, SpanKind::Code), span(2, 3, SpanKind::Skipped), span(4, 5, SpanKind::Gap)];
        assert_eq!(spans_by_line(&spans), [(1, vec![0]), (4, vec![0]), (5, vec![2]), (6, vec![0])]);
    }
}
