//! Coverage points: the lines, functions and branches of a source file that a program can reach.
//!
//! The readers for gcc, LLVM and Go all describe their code as points, so that the rest of the
//! crate does not depend on the compiler. A *unit* is code with one array of counters: a gcc
//! translation unit, or a whole LLVM or Go program.

/// No real source file has this many lines, so a compiler's file that names a higher line is
/// damaged.
pub(crate) const MAX_LINE: u32 = 1 << 22;

/// One thing in a source file that can be reached. `Name` is `&str` or `String`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Point<Name> {
    Line(u32),
    Function {
        line: u32,
        /// The symbol, which may be mangled.
        name: Name,
        end_line: u32,
    },
    /// One outcome of a conditional jump.
    Branch {
        line: u32,
        /// The position among the branches of the same line, from 0.
        number: u32,
        /// Whether this outcome is a call that throws an exception.
        is_exception: bool,
    },
}

/// A callback that receives an index into a unit's list of files, a point in that file, and how often
/// the point was reached.
pub(crate) type PointVisitor<'unit, 'callback> =
    &'callback mut dyn FnMut(usize, Point<&'unit str>, i64);

impl<Name> Point<Name> {
    pub(crate) fn line(&self) -> u32 {
        match self {
            Self::Line(line) | Self::Function { line, .. } | Self::Branch { line, .. } => *line,
        }
    }
}

impl Point<&str> {
    pub(crate) fn into_owned(self) -> Point<String> {
        match self {
            Self::Line(line) => Point::Line(line),
            Self::Function { line, name, end_line } => {
                Point::Function { line, name: name.into(), end_line }
            }
            Self::Branch { line, number, is_exception } => {
                Point::Branch { line, number, is_exception }
            }
        }
    }

    /// Whether two units mean the same point. Units may disagree on where a function ends, and on
    /// whether a branch is an exception.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        if self.line() != other.line() {
            return false;
        }
        match (self, other) {
            (Self::Line(_), Self::Line(_)) => true,
            (Self::Function { name, .. }, Self::Function { name: other, .. }) => name == other,
            (Self::Branch { number, .. }, Self::Branch { number: other, .. }) => number == other,
            _ => false,
        }
    }
}
