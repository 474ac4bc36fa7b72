//! Functions and their patterns.

use super::ast::{Formal, Function, Kind};
use super::lexer::Token;
use super::parser::Parser;
use crate::error::{Error, Result};

impl<'a> Parser<'a> {
    /// Whether the `{` here opens a function's pattern, and not a set.
    pub(super) fn at_pattern(&self) -> bool {
        let inside = self.lexer.next();
        match inside.token {
            Token::Ellipsis => true,
            Token::Char(b'}') => matches!(inside.next_byte(), b':' | b'@'),
            Token::Identifier => matches!(inside.next_byte(), b',' | b'?' | b'}'),
            _ => false,
        }
    }

    pub(super) fn function(&mut self) -> Result<Kind<'a>> {
        let pos = self.pos();
        let (mut parameter, mut pattern) = (None, None);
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
        let (formals, ellipsis) = pattern.unzip();
        let all = formals.unwrap_or_default();
        let repeated = all.windows(2).find(|pair| pair[0].name == pair[1].name);
        let repeated = repeated.map(|pair| (pair[1].name, pair[1].pos));
        let whole = parameter.filter(|&name| all.iter().any(|formal| formal.name == name));
        if let Some((name, pos)) = repeated.or(whole.map(|name| (name, pos))) {
            let name = self.machine.name(name);
            return Err(
                Error::new(format!("the function has two arguments named '{name}'")).at(pos)
            );
        }
        let (ellipsis, body) = (ellipsis == Some(true), self.expression()?);
        Ok(Kind::Function(self.bump.alloc(Function { parameter, formals, ellipsis, body })))
    }

    fn pattern(&mut self) -> Result<(&'a [Formal<'a>], bool)> {
        self.expect(Token::Char(b'{'), "'{'")?;
        let mut formals = Vec::new();
        let ellipsis = loop {
            if self.accept(Token::Ellipsis) {
                break true;
            }
            if self.lexer.token == Token::Char(b'}') {
                break false;
            }
            let (pos, name) = (self.pos(), self.identifier("a name, '...' or '}'")?);
            let default = match self.accept(Token::Char(b'?')) {
                true => Some(&*self.bump.alloc(self.expression()?)),
                false => None,
            };
            formals.push(Formal { name, pos, default });
            if !self.accept(Token::Char(b',')) {
                break false;
            }
        };
        self.expect(Token::Char(b'}'), if ellipsis { "'}'" } else { "',' or '}'" })?;
        formals.sort_unstable_by_key(|formal| (formal.name, formal.pos));
        Ok((self.bump.alloc_slice_copy(&formals), ellipsis))
    }
}
