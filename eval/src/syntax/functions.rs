//! Parses function definitions: `x: body`, `{ a, b ? 1, ... }: body`, and the forms with `@`.

use super::ast::{ExprKind, FormalDefinition, LambdaDefinition};
use super::lexer::Token;
use super::parser::NixParser;
use crate::error::{Error, Result};

/// A parsed `{ a, b ? 1, ... }`.
#[derive(Clone, Copy)]
struct SetPattern<'a> {
    /// Sorted by symbol (the number of the interned name), and then by position in the source.
    formals: &'a [FormalDefinition<'a>],
    ellipsis: bool,
}

impl<'a> NixParser<'a> {
    /// Whether the current `{` opens a function's set pattern, and not a set literal.
    pub(super) fn at_pattern(&self) -> bool {
        let inside = self.lexer.peek();
        match inside.token {
            Token::Ellipsis => true,
            Token::Char(b'}') => matches!(inside.next_byte(), b':' | b'@'),
            Token::Identifier => matches!(inside.next_byte(), b',' | b'?' | b'}'),
            _ => false,
        }
    }

    pub(super) fn function(&mut self) -> Result<ExprKind<'a>> {
        let pos = self.pos();
        let mut parameter = None;
        let mut pattern = None;
        if self.lexer.token == Token::Identifier {
            parameter = Some(self.identifier("a name")?);
            if self.accept(Token::Char(b'@')) {
                pattern = Some(self.pattern()?);
            }
        } else {
            pattern = Some(self.pattern()?);
            if self.accept(Token::Char(b'@')) {
                parameter = Some(self.identifier("a name")?);
            }
        }
        self.expect(Token::Char(b':'), "':'")?;
        let formals = pattern.map(|pattern| pattern.formals);
        let ellipsis = pattern.is_some_and(|pattern| pattern.ellipsis);
        let all = formals.unwrap_or_default();
        let repeated_formal = all
            .windows(2)
            .find(|pair| pair[0].name == pair[1].name)
            .map(|pair| (pair[1].name, pair[1].pos));
        let clashing_parameter =
            parameter.filter(|&name| all.iter().any(|formal| formal.name == name));
        if let Some((name, pos)) = repeated_formal.or(clashing_parameter.map(|name| (name, pos))) {
            let name = self.interp.symbol_text(name);
            return Err(
                Error::new(format!("the function has two arguments named '{name}'")).at(pos)
            );
        }
        let body = self.expression()?;
        Ok(ExprKind::Function(self.bump.alloc(LambdaDefinition {
            parameter,
            formals,
            ellipsis,
            body,
        })))
    }

    fn pattern(&mut self) -> Result<SetPattern<'a>> {
        self.expect(Token::Char(b'{'), "'{'")?;
        let mut formals = Vec::new();
        let ellipsis = loop {
            if self.accept(Token::Ellipsis) {
                break true;
            }
            if self.lexer.token == Token::Char(b'}') {
                break false;
            }
            let pos = self.pos();
            let name = self.identifier("a name, '...' or '}'")?;
            let default = if self.accept(Token::Char(b'?')) {
                Some(&*self.bump.alloc(self.expression()?))
            } else {
                None
            };
            formals.push(FormalDefinition { name, pos, default });
            if !self.accept(Token::Char(b',')) {
                break false;
            }
        };
        self.expect(Token::Char(b'}'), if ellipsis { "'}'" } else { "',' or '}'" })?;
        formals.sort_unstable_by_key(|formal| (formal.name, formal.pos));
        Ok(SetPattern { formals: self.bump.alloc_slice_copy(&formals), ellipsis })
    }
}
