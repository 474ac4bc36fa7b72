//! The definitions in a set or a `let`, and how `a.b = 1; a.c = 2;` merge into one set.

use bumpalo::collections::Vec as BumpVec;

use super::ast::{Binding, Bindings, Definition, Expr, Key, Kind};
use super::lexer::Token;
use super::parser::Parser;
use crate::error::{Error, Result};
use crate::source::Pos;
use crate::symbol::Sym;

/// From this size on, a set's names are looked up in a table.
const LARGE_SET: usize = 16;

impl<'a> Parser<'a> {
    /// Parses definitions up to and including `closer`, and returns the index of their set.
    pub(super) fn bindings(&mut self, recursive: bool, closer: Token) -> Result<usize> {
        let set = self.new_set(recursive);
        while !self.accept(closer) {
            match self.lexer.token {
                Token::Inherit => self.inherit(set)?,
                Token::Identifier | Token::Or | Token::Quote | Token::Interpolation => {
                    let (pos, first) = (self.pos(), [self.key("a name")?]);
                    let is_nested = self.lexer.token == Token::Char(b'.');
                    let path = if is_nested { self.attribute_path_from(first[0])? } else { &first };
                    self.expect(Token::Char(b'='), "'='")?;
                    let value = self.expression()?;
                    if self.lexer.token == Token::Char(b'=') {
                        let hint = "is the ';' missing before this name, or is '==' meant?";
                        return Err(self.unexpected("';'").hint(hint.to_owned()));
                    }
                    self.expect(Token::Char(b';'), "';'")?;
                    self.define_path(set, path, pos, value)?;
                }
                _ if closer == Token::In => return Err(self.unexpected("a definition or 'in'")),
                _ => return Err(self.unexpected("a definition or '}'")),
            }
        }
        Ok(set)
    }

    pub(super) fn key(&mut self, expected: &str) -> Result<Key<'a>> {
        let pos = self.pos();
        let name = match self.lexer.token {
            Token::Quote => Expr { pos, kind: self.string()? },
            Token::Interpolation => {
                self.lexer.advance();
                let name = self.expression()?;
                self.expect(Token::Char(b'}'), "'}'")?;
                name
            }
            Token::Or => {
                self.lexer.advance();
                return Ok(Key::Static(Sym::OR, pos));
            }
            _ => return Ok(Key::Static(self.identifier(expected)?, pos)),
        };
        if let Kind::Literal(literal) = name.kind
            && let Some(text) = literal.as_str()
        {
            return Ok(Key::Static(self.machine.symbols.of(text), pos));
        }
        Ok(Key::Dynamic(self.bump.alloc(name)))
    }

    fn inherit(&mut self, set: usize) -> Result<()> {
        self.lexer.advance();
        let mut definition = Definition::Inherited;
        if self.accept(Token::Char(b'(')) {
            let source = self.expression()?;
            self.expect(Token::Char(b')'), "')'")?;
            definition = Definition::InheritedFrom(self.sets[set].sources.len());
            self.sets[set].sources.push(source);
        }
        while !self.accept(Token::Char(b';')) {
            match self.key("a name or ';'")? {
                Key::Static(name, pos) => {
                    self.define(set, Binding { name, pos, definition }, &[])?
                }
                Key::Dynamic(name) => {
                    return Err(
                        Error::new("'inherit' cannot take a name that is computed").at(name.pos)
                    );
                }
            }
        }
        Ok(())
    }

    fn new_set(&mut self, recursive: bool) -> usize {
        self.sets.push(self.empty_bindings(recursive));
        self.sets.len() - 1
    }

    fn empty_bindings(&self, recursive: bool) -> Bindings<'a> {
        Bindings {
            recursive,
            named: BumpVec::new_in(self.bump),
            dynamic: BumpVec::new_in(self.bump),
            sources: BumpVec::new_in(self.bump),
        }
    }

    fn define_path(
        &mut self,
        mut set: usize,
        path: &[Key<'a>],
        pos: Pos,
        value: Expr<'a>,
    ) -> Result<()> {
        for (depth, &key) in path.iter().enumerate() {
            let is_last = depth + 1 == path.len();
            if !is_last
                && let Key::Static(name, _) = key
                && let Some(existing) = self.find(set, name).and_then(nested_set)
            {
                set = existing;
                continue;
            }
            let inner = if is_last { set } else { self.new_set(false) };
            let value = if is_last { value } else { Expr { pos, kind: Kind::Set(inner) } };
            match key {
                Key::Static(name, _) => {
                    let definition = Definition::Plain(value);
                    self.define(set, Binding { name, pos, definition }, &path[..depth])?;
                }
                Key::Dynamic(name) => self.sets[set].dynamic.push((pos, *name, value)),
            }
            set = inner;
        }
        Ok(())
    }

    fn define(&mut self, set: usize, binding: Binding<'a>, parents: &[Key<'a>]) -> Result<()> {
        let Some(earlier) = self.find(set, binding.name) else {
            let named = &mut self.sets[set].named;
            named.push(binding);
            if named.len() >= LARGE_SET {
                let first = if named.len() == LARGE_SET { 0 } else { named.len() - 1 };
                for (index, binding) in named.iter().enumerate().skip(first) {
                    self.large_sets.insert((set as u32, binding.name), index as u32);
                }
            }
            return Ok(());
        };
        match nested_set(earlier).zip(nested_set(binding)) {
            Some((target, addition)) => self.merge(target, addition, binding.name, binding.pos),
            None => Err(self.defined_twice(parents, binding, earlier.pos)),
        }
    }

    /// Moves one set's definitions to another. As in Nix, only the first one's `rec` counts.
    fn merge(&mut self, target: usize, addition: usize, name: Sym, pos: Pos) -> Result<()> {
        self.descend()?;
        let empty = self.empty_bindings(false);
        let addition = std::mem::replace(&mut self.sets[addition], empty);
        let earlier_sources = self.sets[target].sources.len();
        self.sets[target].sources.extend(addition.sources);
        self.sets[target].dynamic.extend(addition.dynamic);
        for mut binding in addition.named {
            if let Definition::InheritedFrom(source) = &mut binding.definition {
                *source += earlier_sources;
            }
            self.define(target, binding, &[Key::Static(name, pos)])?;
        }
        Ok(())
    }

    fn find(&self, set: usize, name: Sym) -> Option<Binding<'a>> {
        let named = &self.sets[set].named;
        if named.len() < LARGE_SET {
            return named.iter().find(|binding| binding.name == name).copied();
        }
        self.large_sets.get(&(set as u32, name)).map(|&index| named[index as usize])
    }

    #[cold]
    fn defined_twice(&self, parents: &[Key<'a>], binding: Binding<'a>, earlier: Pos) -> Error {
        let spell = |key: &Key| match *key {
            Key::Static(name, _) => format!("{}.", self.machine.name(name)),
            Key::Dynamic(_) => "${…}.".to_owned(),
        };
        let parents: String = parents.iter().map(spell).collect();
        let name = format!("{parents}{}", self.machine.name(binding.name));
        self.machine.already_defined(&name, earlier).at(binding.pos)
    }
}

fn nested_set(binding: Binding) -> Option<usize> {
    match binding.definition {
        Definition::Plain(Expr { kind: Kind::Set(set), .. }) => Some(set),
        _ => None,
    }
}
