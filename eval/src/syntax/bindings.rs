//! Parses the definitions in a set or a `let`. Nested definitions such as `a.b = 1; a.c = 2;` are
//! merged into one set. Sets are referred to by their index in the parser's list of sets.

use bumpalo::collections::Vec as BumpVec;

use super::ast::{AttrKey, Binding, Bindings, Definition, DynamicBinding, Expr, ExprKind};
use super::lexer::Token;
use super::parser::NixParser;
use crate::error::{Error, Result};
use crate::source::Pos;
use crate::symbol::Symbol;

/// From this size on, a set's names are found through a hash table instead of a linear search.
const LARGE_SET: usize = 16;

impl<'a> NixParser<'a> {
    /// Parses definitions up to and including the token `closer`, and returns the index of their
    /// set.
    pub(super) fn bindings(&mut self, recursive: bool, closer: Token) -> Result<usize> {
        let set = self.new_set(recursive);
        while !self.accept(closer) {
            match self.lexer.token {
                Token::Inherit => self.inherit(set)?,
                Token::Identifier | Token::Or | Token::Quote | Token::Interpolation => {
                    let pos = self.pos();
                    let first = [self.key("a name")?];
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

    /// Parses one attribute name. A quoted name without interpolation counts as static. `expected`
    /// describes the name for a syntax error.
    pub(super) fn key(&mut self, expected: &str) -> Result<AttrKey<'a>> {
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
                return Ok(AttrKey::Static(Symbol::OR, pos));
            }
            _ => return Ok(AttrKey::Static(self.identifier(expected)?, pos)),
        };
        if let ExprKind::Literal(literal) = name.kind
            && let Some(text) = literal.as_str()
        {
            return Ok(AttrKey::Static(self.interp.symbols.intern_string(text), pos));
        }
        Ok(AttrKey::Dynamic(self.bump.alloc(name)))
    }

    /// Parses `inherit …;` or `inherit (source) …;`, and adds its names to the set.
    fn inherit(&mut self, set: usize) -> Result<()> {
        self.lexer.advance();
        let mut definition = Definition::Inherited;
        if self.accept(Token::Char(b'(')) {
            let source = self.expression()?;
            self.expect(Token::Char(b')'), "')'")?;
            definition = Definition::InheritedFrom(self.sets[set].inherit_sources.len());
            self.sets[set].inherit_sources.push(source);
        }
        while !self.accept(Token::Char(b';')) {
            match self.key("a name or ';'")? {
                AttrKey::Static(name, pos) => {
                    self.define(set, Binding { name, pos, definition }, &[])?;
                }
                AttrKey::Dynamic(name) => {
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
            inherit_sources: BumpVec::new_in(self.bump),
        }
    }

    /// Adds `path = value;` to a set, creating the nested sets along the path where they are
    /// missing.
    fn define_path(
        &mut self,
        mut set: usize,
        path: &[AttrKey<'a>],
        pos: Pos,
        value: Expr<'a>,
    ) -> Result<()> {
        for (depth, &key) in path.iter().enumerate() {
            let is_last = depth + 1 == path.len();
            if !is_last
                && let AttrKey::Static(name, _) = key
                && let Some(existing) = self.find(set, name).and_then(nested_set)
            {
                set = existing;
                continue;
            }
            let inner = if is_last { set } else { self.new_set(false) };
            let value = if is_last { value } else { Expr { pos, kind: ExprKind::Set(inner) } };
            match key {
                AttrKey::Static(name, _) => {
                    let definition = Definition::Plain(value);
                    self.define(set, Binding { name, pos, definition }, &path[..depth])?;
                }
                AttrKey::Dynamic(name) => {
                    self.sets[set].dynamic.push(DynamicBinding { pos, name: *name, value });
                }
            }
            set = inner;
        }
        Ok(())
    }

    /// Adds a binding to a set. If the name exists and both values are set literals, they are
    /// merged. `parents` is the path to the set, for the error message.
    fn define(&mut self, set: usize, binding: Binding<'a>, parents: &[AttrKey<'a>]) -> Result<()> {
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

    /// Moves the definitions of the set `addition` into `target`. As in Nix, the merged set is
    /// recursive only if `target` is.
    fn merge(&mut self, target: usize, addition: usize, name: Symbol, pos: Pos) -> Result<()> {
        self.check_depth()?;
        let empty = self.empty_bindings(false);
        let addition = std::mem::replace(&mut self.sets[addition], empty);
        let earlier_sources = self.sets[target].inherit_sources.len();
        self.sets[target].inherit_sources.extend(addition.inherit_sources);
        self.sets[target].dynamic.extend(addition.dynamic);
        for mut binding in addition.named {
            if let Definition::InheritedFrom(source) = &mut binding.definition {
                *source += earlier_sources;
            }
            self.define(target, binding, &[AttrKey::Static(name, pos)])?;
        }
        Ok(())
    }

    fn find(&self, set: usize, name: Symbol) -> Option<Binding<'a>> {
        let named = &self.sets[set].named;
        if named.len() < LARGE_SET {
            return named.iter().find(|binding| binding.name == name).copied();
        }
        self.large_sets.get(&(set as u32, name)).map(|&index| named[index as usize])
    }

    #[cold]
    fn defined_twice(&self, parents: &[AttrKey<'a>], binding: Binding<'a>, earlier: Pos) -> Error {
        let key_prefix = |key: &AttrKey| match *key {
            AttrKey::Static(name, _) => format!("{}.", self.interp.symbol_text(name)),
            AttrKey::Dynamic(_) => "${…}.".to_owned(),
        };
        let parents: String = parents.iter().map(key_prefix).collect();
        let name = format!("{parents}{}", self.interp.symbol_text(binding.name));
        self.interp.already_defined(&name, earlier).at(binding.pos)
    }
}

/// Returns the index of the set, if the binding's value is a set literal.
fn nested_set(binding: Binding) -> Option<usize> {
    match binding.definition {
        Definition::Plain(Expr { kind: ExprKind::Set(set), .. }) => Some(set),
        _ => None,
    }
}
