//! Splits preprocessed C into tokens, and pairs up its brackets.
//!
//! The tokens are only as exact as finding statements and conditions requires. For example, `+=` is two
//! tokens, and `1.5` is three.

/// The operators that must stay whole, because their `=` would otherwise look like that of an assignment.
/// The two shifts are assignments, but would otherwise look like comparisons.
const MULTI_CHARACTER_OPERATORS: [&[u8]; 6] = [b"<<=", b">>=", b"==", b"!=", b"<=", b">="];

pub(super) struct CToken<'a> {
    pub text: &'a [u8],
    /// The byte offset of the token in the source.
    pub start: usize,
    /// For a bracket, the index of the token that matches it. For any other token, its own index.
    pub partner: usize,
}

impl CToken<'_> {
    /// Returns the byte offset just after the token.
    pub(super) fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether the token is an identifier or a keyword.
    pub(super) fn is_word(&self) -> bool {
        is_word_byte(self.text[0]) && !self.text[0].is_ascii_digit()
    }
}

/// Returns the tokens, or `None` if brackets or quotes do not match. The caller leaves the error
/// message to the compiler.
pub(super) fn tokenise(source: &[u8]) -> Option<Vec<CToken<'_>>> {
    let mut tokens: Vec<CToken<'_>> = Vec::new();
    let mut open_brackets = Vec::new();
    let mut start = 0;
    while let Some(&first) = source.get(start) {
        let text = &source[start..][..token_length(&source[start..])?];
        let index = tokens.len();
        let mut partner = index;
        match first {
            b'(' | b'[' | b'{' => open_brackets.push(index),
            b')' | b']' | b'}' => {
                partner = open_brackets.pop()?;
                if !matches!(&[tokens[partner].text[0], first], b"()" | b"[]" | b"{}") {
                    return None;
                }
                tokens[partner].partner = index;
            }
            _ => {}
        }
        if first != b'#' && !first.is_ascii_whitespace() {
            tokens.push(CToken { text, start, partner });
        }
        start += text.len();
    }
    open_brackets.is_empty().then_some(tokens)
}

/// Returns the length of the token, directive or white space character at the start of `text`.
fn token_length(text: &[u8]) -> Option<usize> {
    Some(match text[0] {
        // The only directives that the preprocessor leaves are line markers and pragmas.
        b'#' => text.iter().take_while(|byte| **byte != b'\n').count(),
        b'"' | b'\'' => quoted_length(text)?,
        first if is_word_byte(first) => text.iter().take_while(|byte| is_word_byte(**byte)).count(),
        _ => {
            let operator =
                MULTI_CHARACTER_OPERATORS.iter().find(|operator| text.starts_with(operator));
            operator.map_or(1, |operator| operator.len())
        }
    })
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

/// Returns the length of the string or character literal at the start of `text`, with its quotes.
fn quoted_length(text: &[u8]) -> Option<usize> {
    let mut offset = 1;
    while *text.get(offset)? != text[0] {
        offset += if text[offset] == b'\\' { 2 } else { 1 };
    }
    Some(offset + 1)
}
