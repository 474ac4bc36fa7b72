//! Parses literals: numbers, URIs, strings, indented strings and paths.
//!
//! Literal text gathers in the parser's `scratch` buffer. At each `${…}`, that text becomes one
//! part of the string. The parts wait on the parser's stack `operands` until the string ends.

use bstr::ByteSlice;

use super::ast::{Expr, ExprKind};
use super::lexer::{Token, is_path_byte};
use super::parser::NixParser;
use crate::error::{Error, Result};
use crate::path;
use crate::runtime::files;
use crate::symbol::Symbol;
use crate::value::{NixString, RawValue};

/// A part of an indented string.
enum IndentedPiece<'a> {
    Text(&'a [u8]),
    /// The result of an escape sequence, which does not count as indentation.
    Escaped(&'a [u8]),
    Interpolation(Expr<'a>),
}

/// Returns what a byte stands for after a backslash.
fn unescape(byte: &u8) -> &[u8] {
    match byte {
        b'n' => b"\n",
        b'r' => b"\r",
        b't' => b"\t",
        _ => std::slice::from_ref(byte),
    }
}

impl<'a> NixParser<'a> {
    /// Parses a literal that is a single token: a number, a `<search path>` or a URI.
    pub(super) fn simple_literal(&mut self) -> Result<ExprKind<'a>> {
        let pos = self.pos();
        let spelling = self.lexer.spelling();
        let arena = &self.interp.arena;
        let text = spelling.to_str().expect("these tokens are ASCII");
        let out_of_range = |kind| Error::new(format!("the {kind} {text} is out of range")).at(pos);
        let kind = match self.lexer.token {
            Token::Integer => {
                let number = text.parse().map_err(|_| out_of_range("integer"))?;
                ExprKind::Literal(RawValue::constant_int(arena, number))
            }
            Token::Float => {
                let mut mantissa = spelling.iter().take_while(|byte| !byte.is_ascii_alphabetic());
                let is_zero = mantissa.all(|byte| matches!(byte, b'0' | b'.'));
                let number = text.parse().ok().filter(|number: &f64| number.is_normal() || is_zero);
                let number = number.ok_or_else(|| out_of_range("float"))?;
                ExprKind::Literal(RawValue::constant_float(arena, number))
            }
            // `<name>` means `__findFile __nixPath "name"`.
            Token::SearchPath => {
                let name = NixString::constant(arena, &spelling[1..spelling.len() - 1]);
                let find = ExprKind::Variable(Symbol::FIND_FILE);
                let entries = ExprKind::Variable(Symbol::NIX_PATH);
                let call = [find, entries, ExprKind::Literal(name.into())];
                ExprKind::Call(self.bump.alloc(call.map(|kind| Expr { pos, kind })))
            }
            _ => ExprKind::Literal(NixString::constant(arena, spelling).into()),
        };
        self.lexer.advance();
        Ok(kind)
    }

    /// Parses a string in double quotes.
    pub(super) fn string(&mut self) -> Result<ExprKind<'a>> {
        let pos = self.pos();
        let text = self.lexer.text;
        let first_part = self.operands.len();
        let mut offset = self.lexer.end;
        let mut interpolated = false;
        loop {
            let rest = &text[offset..];
            let plain = rest.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | b'$' | b'\r'));
            let (plain, rest) = rest.split_at(plain.count());
            self.scratch.extend_from_slice(plain);
            offset += plain.len();
            // The bytes that the special sequence stands for, and its length in the source.
            let (bytes, length): (&[u8], usize) = match rest {
                [b'"', ..] => break,
                [b'$', b'{', ..] => {
                    self.flush_text(offset)?;
                    let part = self.interpolation(&mut offset)?;
                    self.operands.push(part);
                    interpolated = true;
                    continue;
                }
                [b'$', b'$', ..] => (b"$$", 2),
                [b'$', ..] => (b"$", 1),
                [b'\\', escaped, ..] => (unescape(escaped), 2),
                [b'\r', b'\n', ..] => (b"\n", 2),
                [b'\r', ..] => (b"\n", 1),
                _ => return Err(self.unclosed("string", pos)),
            };
            self.scratch.extend_from_slice(bytes);
            offset += length;
        }
        self.flush_text(offset)?;
        self.lexer.resume_at(offset + 1);
        Ok(self.finish_string(first_part, interpolated))
    }

    /// Parses a `''` string, and strips the indentation that its lines have in common.
    pub(super) fn indented_string(&mut self) -> Result<ExprKind<'a>> {
        let (pieces, end) = self.indented_pieces()?;
        let indentation = common_indentation(&pieces);
        let first_part = self.operands.len();
        // How many spaces of this line's indentation are still to be dropped.
        let mut to_drop = indentation;
        for (index, piece) in pieces.iter().enumerate() {
            match *piece {
                IndentedPiece::Interpolation(part) => {
                    to_drop = 0;
                    self.flush_text(end)?;
                    self.operands.push(part);
                }
                IndentedPiece::Text(text) | IndentedPiece::Escaped(text) => {
                    let start = self.scratch.len();
                    for line in text.lines_with_terminator() {
                        let spaces =
                            line.iter().take(to_drop).take_while(|&&byte| byte == b' ').count();
                        self.scratch.extend_from_slice(&line[spaces..]);
                        to_drop = match line[spaces..].last() {
                            Some(b'\n') => indentation,
                            Some(_) => 0,
                            None => to_drop - spaces,
                        };
                    }
                    // If the last line has only spaces, they are dropped.
                    let kept = self.scratch[start..].trim_end_with(|character| character == ' ');
                    if index + 1 == pieces.len() && kept.ends_with(b"\n") {
                        self.scratch.truncate(start + kept.len());
                    }
                }
            }
        }
        self.flush_text(end)?;
        self.lexer.resume_at(end);
        Ok(self.finish_string(first_part, false))
    }

    /// Splits a `''` string into pieces. Also returns the offset after the closing quotes.
    fn indented_pieces(&mut self) -> Result<(Vec<IndentedPiece<'a>>, usize)> {
        let pos = self.pos();
        let text = self.lexer.text;
        let mut offset = self.lexer.end;
        let spaces = text[offset..].iter().take_while(|&&byte| byte == b' ').count();
        if self.lexer.byte(offset + spaces) == b'\n' {
            offset += spaces + 1;
        }
        let mut pieces = Vec::new();
        loop {
            let start = offset;
            loop {
                let special = memchr::memchr2(b'$', b'\'', &text[offset..]);
                offset += special.ok_or_else(|| self.unclosed("string", pos))?;
                match text[offset..] {
                    [b'$', b'{' | b'\'', ..] | [b'\'', b'\'' | b'$', ..] | [_] => break,
                    _ => offset += 2,
                }
            }
            if offset > start {
                pieces.push(IndentedPiece::Text(&text[start..offset]));
            }
            let (bytes, length): (&[u8], usize) = match &text[offset..] {
                [b'\'', b'\'', b'$', ..] => (b"$", 3),
                [b'\'', b'\'', b'\'', ..] => (b"''", 3),
                [b'\'', b'\'', b'\\', escaped, ..] => (unescape(escaped), 4),
                [b'\'', b'\'', ..] => return Ok((pieces, offset + 2)),
                [b'$', b'{', ..] => {
                    pieces.push(IndentedPiece::Interpolation(self.interpolation(&mut offset)?));
                    continue;
                }
                rest => (&rest[..1], 1),
            };
            pieces.push(IndentedPiece::Escaped(bytes));
            offset += length;
        }
    }

    /// Parses a path, which may contain `${…}`. Its first part is made absolute.
    pub(super) fn path(&mut self) -> Result<ExprKind<'a>> {
        let pos = self.pos();
        let text = self.lexer.text;
        let first_part = self.operands.len();
        let segment_end = |from: usize| {
            let bytes = text[from..].iter().take_while(|&&byte| is_path_byte(byte) || byte == b'/');
            from + bytes.count()
        };
        let start = self.lexer.start;
        let mut offset = segment_end(start + 1);
        let written = &text[start..offset];
        let mut first = match written.strip_prefix(b"~/") {
            Some(rest) => path::resolve(
                &files::home_directory(self.interp).map_err(|error| error.at(pos))?,
                rest,
            ),
            None => path::resolve(self.base, written),
        };
        if written.ends_with(b"/") && first != b"/" {
            first.push(b'/');
        }
        let first = ExprKind::Literal(RawValue::constant_path(&self.interp.arena, &first));
        self.operands.push(Expr { pos, kind: first });
        while text[offset..].starts_with(b"${") {
            let part = self.interpolation(&mut offset)?;
            self.operands.push(part);
            self.scratch.extend_from_slice(&text[offset..segment_end(offset)]);
            self.flush_text(offset)?;
            offset = segment_end(offset);
        }
        if text[offset - 1] == b'/' {
            return Err(Error::new("syntax error: a path cannot end with a slash").at(pos));
        }
        self.lexer.resume_at(offset);
        match self.take_operands(first_part) {
            [_] if written.contains_str("//") => {
                Err(Error::new("syntax error: a path cannot have two slashes in a row").at(pos))
            }
            [_] => Ok(first),
            parts => Ok(ExprKind::InterpolatedPath(parts)),
        }
    }

    /// Parses the `${…}` at `offset`, and moves the offset past it.
    fn interpolation(&mut self, offset: &mut usize) -> Result<Expr<'a>> {
        self.lexer.resume_at(*offset + 2);
        let part = self.expression()?;
        if self.lexer.token != Token::Char(b'}') {
            return Err(self.unexpected("'}'"));
        }
        *offset = self.lexer.end;
        Ok(part)
    }

    /// Moves the text in `scratch`, which ends at `offset` in the source, into a new part of the
    /// string.
    fn flush_text(&mut self, offset: usize) -> Result<()> {
        let pos = self.pos_at(offset);
        if self.scratch.contains(&0) {
            return Err(Error::new("a string cannot contain a NUL byte").at(pos));
        }
        if !self.scratch.is_empty() {
            let text = NixString::constant(&self.interp.arena, &self.scratch);
            self.operands.push(Expr { pos, kind: ExprKind::Literal(text.into()) });
            self.scratch.clear();
        }
        Ok(())
    }

    /// Builds a string expression from the operands from `first_part` on. A single literal part
    /// becomes a literal, unless `keep_dynamic` is set. The flag is needed because Nix treats the
    /// attribute name `"${"a"}"` as computed, although its value is constant.
    fn finish_string(&mut self, first_part: usize, keep_dynamic: bool) -> ExprKind<'a> {
        match self.operands[first_part..] {
            [] => ExprKind::Literal(self.interp.symbols.string(Symbol::EMPTY).into()),
            [Expr { kind: ExprKind::Literal(text), .. }]
                if !keep_dynamic && text.as_str().is_some() =>
            {
                self.operands.pop();
                ExprKind::Literal(text)
            }
            _ => ExprKind::InterpolatedString(self.take_operands(first_part)),
        }
    }
}

/// Returns the smallest indentation among the lines that contain more than spaces.
fn common_indentation(pieces: &[IndentedPiece]) -> usize {
    let mut least = usize::MAX;
    // The number of spaces on the current line, or `None` once the line has had anything else.
    let mut spaces = Some(0);
    for piece in pieces {
        let IndentedPiece::Text(text) = piece else {
            least = least.min(spaces.take().unwrap_or(usize::MAX));
            continue;
        };
        for line in text.lines_with_terminator() {
            let leading = line.iter().take_while(|&&byte| byte == b' ').count();
            spaces = spaces.map(|spaces| spaces + leading);
            if !matches!(line[leading..], [] | [b'\n']) {
                least = least.min(spaces.take().unwrap_or(usize::MAX));
            }
            if line.ends_with(b"\n") {
                spaces = Some(0);
            }
        }
    }
    least
}
