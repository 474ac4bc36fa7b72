//! The tokens of preprocessed C, with each bracket's partner.

pub(super) struct Token<'a> {
    pub text: &'a [u8],
    /// In bytes.
    pub start: usize,
    /// For a bracket, the position of the one that opens or closes it.
    pub partner: usize,
}

/// Those that hold a character which means something else alone: `=`, `?`, `:` or a bracket.
const OPERATORS: [&[u8]; 6] = [b"<<=", b">>=", b"==", b"!=", b"<=", b">="];

impl Token<'_> {
    pub(super) fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub(super) fn is_word(&self) -> bool {
        is_letter(self.text[0]) && !self.text[0].is_ascii_digit()
    }
}

/// `None` if its brackets or quotes do not match, which the compiler can explain better.
pub(super) fn split(source: &[u8]) -> Option<Vec<Token<'_>>> {
    let (mut tokens, mut open, mut start) = (Vec::<Token<'_>>::new(), Vec::new(), 0);
    while let Some(&first) = source.get(start) {
        let rest = &source[start..];
        let run = |is_part: &dyn Fn(u8) -> bool| {
            rest.iter().position(|it| !is_part(*it)).unwrap_or(rest.len())
        };
        let length = match first {
            // Line markers and pragmas are all that the preprocessor leaves.
            b'#' => run(&|it| it != b'\n'),
            b'"' | b'\'' => quoted(rest)?,
            _ if is_letter(first) => run(&is_letter),
            _ => OPERATORS.iter().find(|it| rest.starts_with(it)).map_or(1, |it| it.len()),
        };
        let mut partner = tokens.len();
        match first {
            b'(' | b'[' | b'{' => open.push(tokens.len()),
            b')' | b']' | b'}' => {
                let is_pair =
                    |it: &usize| matches!(&[tokens[*it].text[0], first], b"()" | b"[]" | b"{}");
                partner = open.pop().filter(is_pair)?;
                tokens[partner].partner = tokens.len();
            }
            _ => {}
        }
        if first != b'#' && !first.is_ascii_whitespace() {
            tokens.push(Token { text: &rest[..length], start, partner });
        }
        start += length;
    }
    open.is_empty().then_some(tokens)
}

fn is_letter(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

fn quoted(text: &[u8]) -> Option<usize> {
    let mut at = 1;
    while *text.get(at)? != text[0] {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    Some(at + 1)
}
