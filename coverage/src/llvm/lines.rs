//! Which regions decide the count of a line, as `llvm-cov` has it.

use std::cmp::{Ordering, Reverse};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Code,
    /// The preprocessor has left it out.
    Skipped,
    /// It lies between two statements, and counts only for a line on which none starts.
    Gap,
    Branch,
}

/// Its ends are lines and columns. An outer one is ordered before those within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub start: (u32, u32),
    pub end: (u32, u32),
    pub kind: Kind,
}

impl Ord for Span {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |it: &Self| (it.start, Reverse(it.end), it.kind);
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Span {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// For each line that has code, the positions of the spans that start on it, and of the innermost
/// that reaches it from above. `spans` are sorted.
pub(super) fn cover(spans: &[Span]) -> Vec<(u32, Vec<usize>)> {
    let (mut lines, mut open) = (Vec::new(), Vec::<usize>::new());
    let (mut next, mut line) = (0, 0);
    loop {
        while open.pop_if(|it| spans[*it].end.0 < line).is_some() {}
        let above = open.last().copied();
        match spans.get(next) {
            Some(span) if above.is_none() => line = span.start.0,
            None if above.is_none() => return lines,
            _ => {}
        }
        let first = next;
        next += spans[first..].iter().take_while(|it| it.start.0 == line).count();
        open.extend(first..next);
        // Of those that start at one place, only the innermost shows.
        let shows = |at: &usize| spans.get(at + 1).is_none_or(|it| it.start != spans[*at].start);
        let starting: Vec<_> = (first..next).filter(shows).collect();
        let is = |kind| move |at: &usize| spans[*at].kind == kind;
        let mut own: Vec<_> = starting.iter().copied().filter(is(Kind::Code)).collect();
        if !own.is_empty() || !starting.first().is_some_and(is(Kind::Skipped)) {
            own.extend(above.filter(|it| !is(Kind::Skipped)(it)));
        }
        if !own.is_empty() {
            lines.push((line, own));
        }
        line += 1;
    }
}
