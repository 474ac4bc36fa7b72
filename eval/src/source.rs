//! Keeps the source texts that were parsed, and turns compact positions into file, line and column.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;

/// A position in the source code. It is a byte offset into all sources, as if they were one long
/// text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Pos(pub(crate) u32);

impl Pos {
    /// Stands for an unknown position. No source starts at offset 0.
    pub(crate) const NONE: Pos = Pos(0);
}

/// A position in a source text, in the form that users see. It displays as `file:line:column`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLocation {
    /// The file's path as Nix code sees it, or `None` for an expression that was given as text.
    pub path: Option<PathBuf>,
    /// The name that error messages use for the file.
    pub file: String,
    /// The line, counted from 1.
    pub line: usize,
    /// The column in bytes, counted from 1.
    pub column: usize,
    /// Whether the file is part of the Nix library that is built into `store`.
    pub in_library: bool,
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}

/// One file or expression that was parsed.
pub(crate) struct SourceText {
    /// The [`Pos`] of the first byte of `text`.
    pub(crate) start: u32,
    pub(crate) text: Vec<u8>,
    pub(crate) path: Option<PathBuf>,
    /// The name that error messages use for the source.
    label: String,
    pub(crate) in_library: bool,
    /// The offset of each line in `text`, computed on first use.
    line_starts: OnceCell<Vec<u32>>,
}

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// All sources of one evaluation, in the order of their positions.
#[derive(Default)]
pub(crate) struct Sources(RefCell<Vec<Rc<SourceText>>>);

impl Sources {
    /// Adds a source and assigns it a range of positions. A leading byte order mark is removed.
    /// Fails with a message if the positions are used up.
    pub(crate) fn add(
        &self,
        mut text: Vec<u8>,
        path: Option<PathBuf>,
        label: String,
        in_library: bool,
    ) -> Result<Rc<SourceText>, String> {
        if text.starts_with(BYTE_ORDER_MARK) {
            text.drain(..BYTE_ORDER_MARK.len());
        }
        let mut sources = self.0.borrow_mut();
        let start = sources.last().map_or(1, |last| last.start + last.text.len() as u32 + 1);
        if start as usize + text.len() >= u32::MAX as usize {
            return Err(format!(
                "cannot parse {label}: one evaluation reads at most 4 GiB of Nix code"
            ));
        }
        let line_starts = OnceCell::new();
        let source = Rc::new(SourceText { start, text, path, label, in_library, line_starts });
        sources.push(source.clone());
        Ok(source)
    }

    /// Returns the source that `pos` lies in.
    pub(crate) fn containing(&self, pos: Pos) -> Option<Rc<SourceText>> {
        let sources = self.0.borrow();
        let index = sources.partition_point(|source| source.start <= pos.0).checked_sub(1)?;
        Some(sources[index].clone())
    }

    pub(crate) fn locate(&self, pos: Pos) -> Option<SourceLocation> {
        Some(self.containing(pos)?.locate(pos))
    }
}

impl SourceText {
    pub(crate) fn locate(&self, pos: Pos) -> SourceLocation {
        let offset = pos.0 - self.start;
        let line = self.line_starts().partition_point(|&start| start <= offset);
        SourceLocation {
            path: self.path.clone(),
            file: self.label.clone(),
            line,
            column: (offset - self.line_starts()[line - 1]) as usize + 1,
            in_library: self.in_library,
        }
    }

    /// Returns the text of a line without its line ending. Lines are counted from 1.
    pub(crate) fn line(&self, number: usize) -> &[u8] {
        let rest = &self.text[self.line_starts()[number - 1] as usize..];
        &rest[..memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len())]
    }

    fn line_starts(&self) -> &[u32] {
        self.line_starts.get_or_init(|| {
            let ends = memchr::memchr2_iter(b'\n', b'\r', &self.text)
                .filter(|&index| !self.text[index..].starts_with(b"\r\n"));
            std::iter::once(0).chain(ends.map(|index| index as u32 + 1)).collect()
        })
    }
}
