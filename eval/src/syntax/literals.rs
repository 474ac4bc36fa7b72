//! Numbers, strings, indented strings and paths.

use bstr::ByteSlice;

use super::ast::{Expr, Kind};
use super::lexer::{Token, is_path_byte};
use super::parser::Parser;
use crate::error::{Error, Result};
use crate::path;
use crate::symbol::Sym;
use crate::value::{Str, Val};

/// A part of an indented string.
enum Piece<'a> {
    Text(&'a [u8]),
    /// Text that does not count as indentation.
    Escaped(&'a [u8]),
    Interpolation(Expr<'a>),
}

fn unescape(byte: &u8) -> &[u8] {
    match byte {
        b'n' => b"\n",
        b'r' => b"\r",
        b't' => b"\t",
        _ => std::slice::from_ref(byte),
    }
}

impl<'a> Parser<'a> {
    pub(super) fn simple_literal(&mut self) -> Result<Kind<'a>> {
        let (pos, spelling, arena) = (self.pos(), self.lexer.spelling(), &self.machine.arena);
        let text = spelling.to_str().expect("these tokens are ASCII");
        let out_of_range = |kind| Error::new(format!("the {kind} {text} is out of range")).at(pos);
        let kind = match self.lexer.token {
            Token::Integer => {
                let number = text.parse().map_err(|_| out_of_range("integer"))?;
                Kind::Literal(Val::constant_int(arena, number))
            }
            Token::Float => {
                let mut mantissa = spelling.iter().take_while(|byte| !byte.is_ascii_alphabetic());
                let is_zero = mantissa.all(|byte| matches!(byte, b'0' | b'.'));
                let number = text.parse().ok().filter(|number: &f64| number.is_normal() || is_zero);
                Kind::Literal(Val::constant_float(
                    arena,
                    number.ok_or_else(|| out_of_range("float"))?,
                ))
            }
            Token::SearchPath => {
                let name = Str::constant(arena, &spelling[1..spelling.len() - 1]);
                let (find, entries) =
                    (Kind::Variable(Sym::FIND_FILE), Kind::Variable(Sym::NIX_PATH));
                let call = [find, entries, Kind::Literal(name.into())];
                Kind::Call(self.bump.alloc(call.map(|kind| Expr { pos, kind })))
            }
            _ => Kind::Literal(Str::constant(arena, spelling).into()),
        };
        self.lexer.advance();
        Ok(kind)
    }

    pub(super) fn string(&mut self) -> Result<Kind<'a>> {
        let (pos, text, mark) = (self.pos(), self.lexer.text, self.operands.len());
        let (mut offset, mut interpolated) = (self.lexer.end, false);
        loop {
            let rest = &text[offset..];
            let plain = rest.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | b'$' | b'\r'));
            let (plain, rest) = rest.split_at(plain.count());
            self.scratch.extend_from_slice(plain);
            offset += plain.len();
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
        Ok(self.finish_string(mark, interpolated))
    }

    pub(super) fn indented_string(&mut self) -> Result<Kind<'a>> {
        let (pieces, end) = self.indented_pieces()?;
        let (indentation, mark) = (common_indentation(&pieces), self.operands.len());
        // How many spaces of this line's indentation are still to be dropped.
        let mut to_drop = indentation;
        for (index, piece) in pieces.iter().enumerate() {
            match *piece {
                Piece::Interpolation(part) => {
                    to_drop = 0;
                    self.flush_text(end)?;
                    self.operands.push(part);
                }
                Piece::Text(text) | Piece::Escaped(text) => {
                    let start = self.scratch.len();
                    for line in text.lines_with_terminator() {
                        let spaces = line.iter().take(to_drop).take_while(|&&b| b == b' ').count();
                        self.scratch.extend_from_slice(&line[spaces..]);
                        to_drop = match line[spaces..].last() {
                            Some(b'\n') => indentation,
                            Some(_) => 0,
                            None => to_drop - spaces,
                        };
                    }
                    let kept = self.scratch[start..].trim_end_with(|c| c == ' ');
                    if index + 1 == pieces.len() && kept.ends_with(b"\n") {
                        self.scratch.truncate(start + kept.len());
                    }
                }
            }
        }
        self.flush_text(end)?;
        self.lexer.resume_at(end);
        Ok(self.finish_string(mark, false))
    }

    /// Returns the pieces, and the offset after the closing quotes.
    fn indented_pieces(&mut self) -> Result<(Vec<Piece<'a>>, usize)> {
        let (pos, text, mut offset) = (self.pos(), self.lexer.text, self.lexer.end);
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
                pieces.push(Piece::Text(&text[start..offset]));
            }
            let (bytes, length): (&[u8], usize) = match &text[offset..] {
                [b'\'', b'\'', b'$', ..] => (b"$", 3),
                [b'\'', b'\'', b'\'', ..] => (b"''", 3),
                [b'\'', b'\'', b'\\', escaped, ..] => (unescape(escaped), 4),
                [b'\'', b'\'', ..] => return Ok((pieces, offset + 2)),
                [b'$', b'{', ..] => {
                    pieces.push(Piece::Interpolation(self.interpolation(&mut offset)?));
                    continue;
                }
                rest => (&rest[..1], 1),
            };
            pieces.push(Piece::Escaped(bytes));
            offset += length;
        }
    }

    pub(super) fn path(&mut self) -> Result<Kind<'a>> {
        let (pos, text, mark) = (self.pos(), self.lexer.text, self.operands.len());
        let segment = |from: usize| {
            let bytes = text[from..].iter().take_while(|&&byte| is_path_byte(byte) || byte == b'/');
            from + bytes.count()
        };
        let start = self.lexer.start;
        let mut offset = segment(start + 1);
        let written = &text[start..offset];
        let mut first = match written.strip_prefix(b"~/") {
            Some(rest) => path::resolve(&self.machine.home().map_err(|error| error.at(pos))?, rest),
            None => path::resolve(self.base, written),
        };
        if written.ends_with(b"/") && first != b"/" {
            first.push(b'/');
        }
        let first = Kind::Literal(Val::constant_path(&self.machine.arena, &first));
        self.operands.push(Expr { pos, kind: first });
        while text[offset..].starts_with(b"${") {
            let part = self.interpolation(&mut offset)?;
            self.operands.push(part);
            self.scratch.extend_from_slice(&text[offset..segment(offset)]);
            self.flush_text(offset)?;
            offset = segment(offset);
        }
        if text[offset - 1] == b'/' {
            return Err(Error::new("syntax error: a path cannot end with a slash").at(pos));
        }
        self.lexer.resume_at(offset);
        match self.take_operands(mark) {
            [_] if written.contains_str("//") => {
                Err(Error::new("syntax error: a path cannot have two slashes in a row").at(pos))
            }
            [_] => Ok(first),
            parts => Ok(Kind::InterpolatedPath(parts)),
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

    /// Turns the gathered text, which ends at `offset`, into a part of the string.
    fn flush_text(&mut self, offset: usize) -> Result<()> {
        let pos = self.pos_at(offset);
        if self.scratch.contains(&0) {
            return Err(Error::new("a string cannot contain a NUL byte").at(pos));
        }
        if !self.scratch.is_empty() {
            let text = Str::constant(&self.machine.arena, &self.scratch);
            self.operands.push(Expr { pos, kind: Kind::Literal(text.into()) });
            self.scratch.clear();
        }
        Ok(())
    }

    fn finish_string(&mut self, mark: usize, keep_dynamic: bool) -> Kind<'a> {
        match self.operands[mark..] {
            [] => Kind::Literal(self.machine.symbols.string(Sym::EMPTY).into()),
            [Expr { kind: Kind::Literal(text), .. }]
                if !keep_dynamic && text.as_str().is_some() =>
            {
                self.operands.pop();
                Kind::Literal(text)
            }
            _ => Kind::InterpolatedString(self.take_operands(mark)),
        }
    }
}

/// The fewest spaces before anything else on a line.
fn common_indentation(pieces: &[Piece]) -> usize {
    let mut least = usize::MAX;
    // The spaces on this line, as long as it has had nothing else.
    let mut spaces = Some(0);
    for piece in pieces {
        let Piece::Text(text) = piece else {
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
