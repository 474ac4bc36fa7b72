//! Splits Nix source text into tokens. For a string or a path, the lexer reports only the start.
//! The parser reads the rest itself, because it may contain interpolated expressions.

/// The kind of a token. The lexer holds the token's text and position.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Token {
    Identifier,
    Integer,
    Float,
    Uri,
    /// A path in angle brackets, such as `<nixpkgs>`.
    SearchPath,
    /// The start of a path. The token is empty.
    Path,
    /// `"`
    Quote,
    /// `''`
    IndentedQuote,
    If,
    Then,
    Else,
    Assert,
    With,
    Let,
    In,
    Rec,
    Inherit,
    /// The keyword `or`.
    Or,
    Ellipsis,
    Equal,
    NotEqual,
    LessOrEqual,
    GreaterOrEqual,
    /// `&&`
    AndAlso,
    /// `||`
    OrElse,
    Implies,
    /// `//`
    Update,
    /// `++`
    Concatenate,
    /// `|>` or `<|`. These experimental operators are recognised only to give a clear error.
    Pipe,
    /// `${`
    Interpolation,
    UnclosedComment,
    /// Any other single byte.
    Char(u8),
    End,
}

// Byte classes, as bits. A byte has the class of each kind of token that it may appear in.
const IDENTIFIER: u8 = 1;
const PATH: u8 = 2;
const URI: u8 = 4;
const DIGIT: u8 = 8;
const SPACE: u8 = 16;

/// The classes of each byte.
const BYTE_CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        classes[byte] = match byte as u8 {
            b'0'..=b'9' => IDENTIFIER | PATH | URI | DIGIT,
            b'a'..=b'z' | b'A'..=b'Z' | b'_' | b'-' => IDENTIFIER | PATH | URI,
            b'\'' => IDENTIFIER | URI,
            b'.' | b'+' => PATH | URI,
            b'%' | b'/' | b'?' | b':' | b'@' | b'&' | b'=' | b'$' | b',' | b'!' | b'~' | b'*' => {
                URI
            }
            b' ' | b'\t' | b'\r' | b'\n' => SPACE,
            _ => 0,
        };
        byte += 1;
    }
    classes
};

fn has_class(byte: u8, class: u8) -> bool {
    BYTE_CLASSES[byte as usize] & class != 0
}

pub(super) fn is_path_byte(byte: u8) -> bool {
    has_class(byte, PATH)
}

/// Whether an attribute name can be written without quotes.
pub(crate) fn is_identifier(name: &[u8]) -> bool {
    name.first().is_some_and(|&byte| byte.is_ascii_alphabetic() || byte == b'_')
        && name.iter().all(|&byte| has_class(byte, IDENTIFIER))
        && matches!(keyword(name), Token::Identifier | Token::Or)
}

fn keyword(word: &[u8]) -> Token {
    match word {
        b"if" => Token::If,
        b"then" => Token::Then,
        b"else" => Token::Else,
        b"assert" => Token::Assert,
        b"with" => Token::With,
        b"let" => Token::Let,
        b"in" => Token::In,
        b"rec" => Token::Rec,
        b"inherit" => Token::Inherit,
        b"or" => Token::Or,
        _ => Token::Identifier,
    }
}

/// A cursor in the source text, with the current token. The parser looks ahead by copying it.
#[derive(Clone, Copy)]
pub(super) struct Lexer<'a> {
    pub(super) text: &'a [u8],
    pub(super) token: Token,
    /// The offset of the current token.
    pub(super) start: usize,
    /// The offset just after the current token.
    pub(super) end: usize,
    /// No path or URI starts before this offset. A dot may be part of a path, so without this
    /// offset the lexer would scan to the end of a long `a.b.c.…` once for each name.
    no_path_before: usize,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a [u8]) -> Self {
        let mut lexer = Self { text, token: Token::End, start: 0, end: 0, no_path_before: 0 };
        lexer.advance();
        lexer
    }

    /// Returns the byte at an offset, or 0 past the end.
    #[inline(always)]
    pub(super) fn byte(&self, offset: usize) -> u8 {
        self.text.get(offset).copied().unwrap_or(0)
    }

    /// Returns the source text of the current token.
    pub(super) fn spelling(&self) -> &'a [u8] {
        &self.text[self.start..self.end]
    }

    pub(super) fn advance(&mut self) {
        self.resume_at(self.end);
    }

    /// Moves to the first token at or after `offset`.
    pub(super) fn resume_at(&mut self, offset: usize) {
        self.start = self.skip_trivia(offset);
        (self.token, self.end) = self.scan(self.start);
    }

    /// Returns a copy of the lexer that is at the next token.
    pub(super) fn peek(mut self) -> Self {
        self.advance();
        self
    }

    /// Returns the first byte of the next token.
    pub(super) fn next_byte(&self) -> u8 {
        self.byte(self.skip_trivia(self.end))
    }

    /// Returns the offset of the first byte from `offset` on that does not have the class.
    #[inline(always)]
    fn skip(&self, mut offset: usize, class: u8) -> usize {
        while self.text.get(offset).is_some_and(|&byte| has_class(byte, class)) {
            offset += 1;
        }
        offset
    }

    /// Skips white space and comments. It stops at a comment that is never closed.
    #[inline(always)]
    fn skip_trivia(&self, mut offset: usize) -> usize {
        loop {
            offset = self.skip(offset, SPACE);
            let rest = &self.text[offset..];
            match rest {
                [b'#', ..] => offset += memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len()),
                [b'/', b'*', body @ ..] => match memchr::memmem::find(body, b"*/") {
                    Some(length) => offset += length + 4,
                    None => return offset,
                },
                _ => return offset,
            }
        }
    }

    /// Returns the token at `start`, and the offset of its end.
    #[inline(always)]
    fn scan(&mut self, start: usize) -> (Token, usize) {
        let Some(&first) = self.text.get(start) else { return (Token::End, start) };
        if start >= self.no_path_before
            && has_class(first, PATH)
            && let Some(token) = self.path_or_uri(start)
        {
            return token;
        }
        let two_byte_token = match (first, self.byte(start + 1)) {
            (b'a'..=b'z' | b'A'..=b'Z' | b'_', _) => {
                let end = self.skip(start, IDENTIFIER);
                return (keyword(&self.text[start..end]), end);
            }
            (b'0'..=b'9', _) | (b'.', b'0'..=b'9') => return self.number(start),
            (b'.', b'.') if self.byte(start + 2) == b'.' => return (Token::Ellipsis, start + 3),
            (b'/', _) if self.continues_path(start) => return (Token::Path, start),
            (b'~', _) if self.continues_path(start + 1) => return (Token::Path, start),
            (b'"', _) => return (Token::Quote, start + 1),
            (b'\'', b'\'') => Token::IndentedQuote,
            (b'=', b'=') => Token::Equal,
            (b'!', b'=') => Token::NotEqual,
            (b'<', b'=') => Token::LessOrEqual,
            (b'>', b'=') => Token::GreaterOrEqual,
            (b'&', b'&') => Token::AndAlso,
            (b'|', b'|') => Token::OrElse,
            (b'-', b'>') => Token::Implies,
            (b'/', b'/') => Token::Update,
            (b'/', b'*') => Token::UnclosedComment,
            (b'+', b'+') => Token::Concatenate,
            (b'<', b'|') | (b'|', b'>') => Token::Pipe,
            (b'$', b'{') => Token::Interpolation,
            (b'<', _) => return self.search_path(start).unwrap_or((Token::Char(first), start + 1)),
            _ => return (Token::Char(first), start + 1),
        };
        (two_byte_token, start + 2)
    }

    /// Checks for a path or a URI at `start`. The longest match wins, so `a/b` is a path and `x:x`
    /// is a URI.
    #[inline(always)]
    fn path_or_uri(&mut self, start: usize) -> Option<(Token, usize)> {
        let end = self.skip(start, PATH);
        if self.continues_path(end) {
            return Some((Token::Path, start));
        }
        if self.byte(end) != b':' || !has_class(self.byte(end + 1), URI) {
            self.no_path_before = end;
            return None;
        }
        if !self.text[start].is_ascii_alphabetic() {
            return None;
        }
        // A URI's scheme cannot contain an underscore.
        if let Some(underscore) = memchr::memrchr(b'_', &self.text[start..end]) {
            self.no_path_before = start + underscore;
            return None;
        }
        Some((Token::Uri, self.skip(end, URI)))
    }

    /// Whether `offset` has a slash that is followed by more of a path.
    #[inline(always)]
    fn continues_path(&self, offset: usize) -> bool {
        self.byte(offset) == b'/'
            && (has_class(self.byte(offset + 1), PATH)
                || self.text[offset + 1..].starts_with(b"${"))
    }

    /// Scans `<a/b>`, or returns `None` if the `<` at `start` is an operator.
    fn search_path(&self, start: usize) -> Option<(Token, usize)> {
        let mut separator = start;
        loop {
            let end = self.skip(separator + 1, PATH);
            match self.byte(end) {
                _ if end == separator + 1 => return None,
                b'>' => return Some((Token::SearchPath, end + 1)),
                b'/' => separator = end,
                _ => return None,
            }
        }
    }

    /// Scans an integer or a float.
    fn number(&self, start: usize) -> (Token, usize) {
        let point = self.skip(start, DIGIT);
        let is_float = self.byte(point) == b'.'
            && match self.text[start..point] {
                [] | [b'0'] => has_class(self.byte(point + 1), DIGIT),
                [first, ..] => first != b'0',
            };
        if !is_float {
            return (Token::Integer, point);
        }
        let end = self.skip(point + 1, DIGIT);
        let exponent = end + 1 + usize::from(matches!(self.byte(end + 1), b'+' | b'-'));
        if matches!(self.byte(end), b'e' | b'E') && has_class(self.byte(exponent), DIGIT) {
            return (Token::Float, self.skip(exponent, DIGIT));
        }
        (Token::Float, end)
    }
}
