//! A shallow analysis of preprocessed C: which functions it defines, and which expressions are constant.
//!
//! The analysis looks only at keywords and brackets. It knows no types, so it works for any dialect of C.
//! Every position in this module is an index into the list of tokens. A token's `partner` is the position
//! of the matching bracket, or the token's own position if it is not a bracket.

use std::collections::HashSet;

use crate::c_tokens::{self, CToken};

/// The compiler evaluates the brackets after these keywords itself, so no code in them ever runs.
pub(super) const COMPILE_TIME_KEYWORDS: [&[u8]; 9] = [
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
/// In a declaration, these keywords are also followed by brackets, although they are not a function's name.
const ANNOTATION_KEYWORDS: [&[u8]; 3] = [b"__attribute", b"__asm", b"__asm__"];
/// The keywords that may occur in a constant expression.
const CONSTANT_EXPRESSION_KEYWORDS: [&[u8]; 8] =
    [b"char", b"short", b"int", b"long", b"signed", b"unsigned", b"sizeof", b"_Alignof"];

/// One preprocessed translation unit.
pub(super) struct CSource<'a> {
    pub text: &'a [u8],
    pub tokens: Vec<CToken<'a>>,
    pub functions: Vec<CFunction<'a>>,
    /// The names of the constants of all enums.
    enumerators: HashSet<&'a [u8]>,
}

pub(super) struct CFunction<'a> {
    pub name: &'a [u8],
    /// The position of the `{` that opens the function's body.
    pub body: usize,
}

impl<'a> CSource<'a> {
    /// Returns `None` if the text's brackets or quotes do not match.
    pub(super) fn parse(text: &'a [u8]) -> Option<Self> {
        let tokens = c_tokens::tokenise(text)?;
        let mut source = Self { text, tokens, functions: Vec::new(), enumerators: HashSet::new() };
        source.functions = source.find_functions();
        source.enumerators = source.find_enumerators();
        Some(source)
    }

    pub(super) fn defines_function(&self, name: &[u8]) -> bool {
        self.functions.iter().any(|function| function.name == name)
    }

    /// Returns every identifier and keyword, as often as it occurs.
    pub(super) fn words(&self) -> impl Iterator<Item = &'a [u8]> {
        self.tokens.iter().filter(|token| token.is_word()).map(|token| token.text)
    }

    /// Returns the text of a token, or an empty text if there is no such token.
    pub(super) fn text_at(&self, position: usize) -> &'a [u8] {
        self.tokens.get(position).map_or(b"", |token| token.text)
    }

    /// Returns the text of the token before `position`, or an empty text if there is none.
    pub(super) fn text_before(&self, position: usize) -> &'a [u8] {
        position.checked_sub(1).map_or(b"", |previous| self.text_at(previous))
    }

    /// Returns the position after a token. For an opening bracket, that is the position after its partner.
    pub(super) fn skip_token(&self, position: usize) -> Option<usize> {
        Some(self.tokens.get(position)?.partner.max(position) + 1)
    }

    /// Whether the `{` at `position` opens the members of a type, as in `struct __attribute__((packed)) s {`.
    pub(super) fn opens_type_body(&self, mut position: usize) -> bool {
        // Step back over the type's name, and then over any attributes.
        if position > 1
            && self.tokens[position - 1].is_word()
            && !COMPILE_TIME_KEYWORDS.contains(&self.text_before(position))
        {
            position -= 1;
        }
        while self.text_before(position) == b")" {
            let opening = self.tokens[position - 1].partner;
            if self.text_before(opening) != b"__attribute__" {
                break;
            }
            position = opening - 1;
        }
        matches!(self.text_before(position), b"struct" | b"union" | b"enum")
    }

    /// Whether the tokens from `position` up to `end` name no variable, as far as that shows without types.
    pub(super) fn is_constant_expression(&self, mut position: usize, end: usize) -> bool {
        while position < end {
            let token = &self.tokens[position];
            if token.is_word()
                && !CONSTANT_EXPRESSION_KEYWORDS.contains(&token.text)
                && !self.enumerators.contains(token.text)
            {
                return false;
            }
            if token.text == b"sizeof" {
                // The operand may be a variable, whose size is still constant.
                position = self.tokens[position + 1].partner.max(position);
            }
            position += 1;
        }
        true
    }

    /// Scans the tokens outside all brackets for a name, followed by parameters and a body.
    fn find_functions(&self) -> Vec<CFunction<'a>> {
        let mut functions = Vec::new();
        let mut last_name = None;
        let mut is_in_initialiser = false;
        let mut position = 0;
        while let Some(token) = self.tokens.get(position) {
            match token.text {
                b"{" => {
                    // In an old-style definition, the declarations of the parameters precede the body.
                    let follows_declarator =
                        matches!(self.text_before(position), b")" | b";" | b"]");
                    if follows_declarator
                        && !is_in_initialiser
                        && !self.opens_type_body(position)
                        && let Some(name) = last_name.take()
                    {
                        functions.push(CFunction { name, body: position });
                    }
                }
                b"(" => last_name = self.declared_function_name(position).or(last_name),
                b"=" => is_in_initialiser = true,
                b";" => is_in_initialiser = false,
                _ => {}
            }
            position = token.partner + 1;
        }
        functions
    }

    /// Returns the name of the function whose declarator contains the `(` at `bracket`.
    fn declared_function_name(&self, bracket: usize) -> Option<&'a [u8]> {
        let is_name = |position: usize| {
            let token = &self.tokens[position];
            token.is_word()
                && !ANNOTATION_KEYWORDS.contains(&token.text)
                && !COMPILE_TIME_KEYWORDS.contains(&token.text)
        };
        let name = if self.text_at(bracket + 1) == b"*" {
            // The function returns a pointer to a function or to an array: `(*name(…))`.
            let mut inside = bracket..self.tokens[bracket].partner;
            inside.find(|position| is_name(*position) && self.text_at(position + 1) == b"(")?
        } else if self.text_at(bracket + 2) == b")" && self.text_at(bracket + 3) == b"(" {
            // The name has brackets of its own: `(name)(…)`.
            bracket + 1
        } else {
            bracket.checked_sub(1).filter(|position| is_name(*position))?
        };
        Some(self.text_at(name))
    }

    fn find_enumerators(&self) -> HashSet<&'a [u8]> {
        let mut enumerators = HashSet::new();
        for keyword in (0..self.tokens.len()).filter(|position| self.text_at(*position) == b"enum")
        {
            // The enum may have a name between the keyword and its body.
            let body = [keyword + 1, keyword + 2]
                .into_iter()
                .find(|position| self.text_at(*position) == b"{");
            let Some(body) = body else { continue };
            for position in body..self.tokens[body].partner {
                if matches!(self.text_at(position), b"{" | b",") {
                    enumerators.insert(self.text_at(position + 1));
                }
            }
        }
        enumerators
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_named_by_its_declarator_and_not_by_an_annotation() {
        let text = b"int next(void) __asm__(\"other\"); int __add(int a) { return a; }
            int __alloc(void) {} int old(a) int a __attribute((unused)); {}
            struct __attribute__((packed)) { int i; } value;";
        let source = CSource::parse(text).unwrap();
        let names: Vec<_> = source.functions.iter().map(|function| function.name).collect();
        assert_eq!(names, [&b"__add"[..], b"__alloc", b"old"]);
    }
}
