//! Preprocessed C, with the functions that it defines and what in it is constant.

use std::collections::HashSet;

use super::tokens::{self, Token};

/// What is in the brackets after one of these is worked out by the compiler.
pub(super) const NOT_RUN: [&[u8]; 9] = [
    b"__attribute__",
    b"_Alignas",
    b"sizeof",
    b"typeof",
    b"__typeof__",
    b"__builtin_constant_p",
    b"enum",
    b"struct",
    b"union",
];
/// In a declaration, these too have brackets after them, and name no function.
const ANNOTATIONS: [&[u8]; 3] = [b"__attribute", b"__asm", b"__asm__"];
const TYPES: [&[u8]; 8] =
    [b"char", b"short", b"int", b"long", b"signed", b"unsigned", b"sizeof", b"_Alignof"];

pub(super) struct Source<'a> {
    pub text: &'a [u8],
    pub tokens: Vec<Token<'a>>,
    /// The name of each, and the position of its `{`.
    pub functions: Vec<(&'a [u8], usize)>,
    enumerators: HashSet<&'a [u8]>,
}

impl<'a> Source<'a> {
    /// `None` if its brackets or quotes do not match.
    pub(super) fn new(text: &'a [u8]) -> Option<Self> {
        let mut source = Self {
            text,
            tokens: tokens::split(text)?,
            functions: Vec::new(),
            enumerators: HashSet::new(),
        };
        let (mut at, mut name, mut is_value) = (0, None, false);
        while let Some(token) = source.tokens.get(at) {
            match (token.text, source.word(at.wrapping_sub(1))) {
                // In the old style, the parameters' declarations come between the name and the body.
                (b"{", b")" | b";" | b"]") if !is_value && !source.is_body_of_type(at) => {
                    source.functions.extend(name.take().map(|name| (name, at)));
                }
                (b"(", _) => name = source.declared(at).or(name),
                (b"=", _) => is_value = true,
                (b";", _) => is_value = false,
                _ => {}
            }
            at = token.partner + 1;
        }
        for body in
            (0..source.tokens.len()).filter(|it| source.word(*it) == b"enum").collect::<Vec<_>>()
        {
            let Some(body) = (body + 1..body + 3).find(|it| source.word(*it) == b"{") else {
                continue;
            };
            let names = (body..source.tokens[body].partner)
                .filter(|it| matches!(source.word(*it), b"{" | b","));
            let names = Vec::from_iter(names.map(|it| source.word(it + 1)));
            source.enumerators.extend(names);
        }
        Some(source)
    }

    pub(super) fn defines(&self, name: &[u8]) -> bool {
        self.functions.iter().any(|it| it.0 == name)
    }

    pub(super) fn words(&self) -> impl Iterator<Item = &'a [u8]> {
        self.tokens.iter().filter(|it| it.is_word()).map(|it| it.text)
    }

    pub(super) fn word(&self, at: usize) -> &'a [u8] {
        self.tokens.get(at).map_or(b"", |it| it.text)
    }

    /// The name of the function whose declarator has the bracket at `at`, as in `f(`, `(f)(` or `(*f(`.
    fn declared(&self, at: usize) -> Option<&'a [u8]> {
        let is_name = |at: usize| {
            self.tokens.get(at).is_some_and(|it| {
                it.is_word() && !ANNOTATIONS.contains(&it.text) && !NOT_RUN.contains(&it.text)
            })
        };
        match self.word(at + 1) {
            b"*" => {
                (at..self.tokens[at].partner).find(|it| is_name(*it) && self.word(it + 1) == b"(")
            }
            _ if self.word(at + 2) == b")" && self.word(at + 3) == b"(" => Some(at + 1),
            _ => Some(at.wrapping_sub(1)).filter(|it| is_name(*it)),
        }
        .map(|it| self.word(it))
    }

    /// For a `{`, as in `struct __attribute__((packed)) name {`.
    pub(super) fn is_body_of_type(&self, at: usize) -> bool {
        let mut before = at.wrapping_sub(1);
        before -= usize::from(
            self.tokens.get(before).is_some_and(Token::is_word)
                && !NOT_RUN.contains(&self.word(before))
                && before > 0,
        );
        while self.word(before) == b")"
            && self.word(self.tokens[before].partner.wrapping_sub(1)) == b"__attribute__"
        {
            before = self.tokens[before].partner.wrapping_sub(2);
        }
        matches!(self.word(before), b"struct" | b"union" | b"enum")
    }

    /// Whether it has no variable, as far as that shows without knowing types.
    pub(super) fn is_constant(&self, mut at: usize, end: usize) -> bool {
        while at < end {
            let token = &self.tokens[at];
            if token.is_word()
                && !TYPES.contains(&token.text)
                && !self.enumerators.contains(token.text)
            {
                return false;
            }
            at = if token.text == b"sizeof" { self.tokens[at + 1].partner.max(at) } else { at } + 1;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_belongs_to_the_name_before_it_and_to_no_annotation() {
        let text = b"int next(void) __asm__(\"other\"); int __add(int a) { return a; }
            int __alloc(void) {} int old(a) int a __attribute((unused)); {}";
        let names = Vec::from_iter(Source::new(text).unwrap().functions.iter().map(|it| it.0));
        assert_eq!(names, [&b"__add"[..], b"__alloc", b"old"]);
    }
}
