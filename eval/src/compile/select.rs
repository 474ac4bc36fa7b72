//! Compiles attribute selection: `set.a.b`, `set.a or default`, `set ? a` and `inherit (set) a`.
//!
//! Each static name has an inline cache, which holds the index at which the name was found last
//! time.

use std::cell::Cell;

use super::NixCompiler;
use crate::Interpreter;
use crate::error::{Error, Result};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::syntax::ast::{self, ExprKind, Select};
use crate::value::{Attr, CompiledCode, CompiledExpr, Env, RawValue, Variable};

impl NixCompiler<'_> {
    /// Compiles `subject.path`, with or without `or default`.
    pub(super) fn select(&mut self, pos: Pos, select: &Select) -> Result<CompiledExpr> {
        let subject = self.compile_strict(&select.subject)?;
        let default = select.default.map(|default| self.compile_strict(default)).transpose()?;
        // A single static name without a default is the common case, and gets its own code.
        if let &[ast::AttrKey::Static(name, key_pos)] = select.path
            && default.is_none()
        {
            // Resolve `builtins.name` now, so that a call of the builtin can skip the thunks for
            // its strict arguments.
            if let CompiledExpr::Constant(set) = subject
                && let Some(value) = set.as_attrs().and_then(|set| set.get(name))
                && value.as_builtin().is_some()
            {
                return Ok(CompiledExpr::Constant(value));
            }
            let cached_index = Cell::new(0);
            return Ok(self.emit(move |interp, env| {
                let set = subject.eval(interp, env)?;
                match set.as_attrs().and_then(|set| set.find_cached(name, &cached_index)) {
                    Some(attr) => force_attribute(interp, attr, &pos),
                    None => Err(not_found(interp, set, name, key_pos)),
                }
            }));
        }
        let path = self.path(select.path)?;
        let default = default.map(|compiled| self.interp.arena.alloc(compiled));
        Ok(self.emit(move |interp, env| {
            let mut value = subject.eval(interp, env)?;
            for key in path {
                value = match (key.find(interp, env, value)?, default) {
                    (Some(attr), _) => force_attribute(interp, attr, &pos)?,
                    (None, Some(default)) => return default.eval(interp, env),
                    (None, None) => return Err(key.missing(interp, env, value)),
                };
            }
            Ok(value)
        }))
    }

    /// Compiles `subject ? path`. The last attribute of the path is not forced.
    pub(super) fn has_attr(&mut self, select: &Select) -> Result<CompiledExpr> {
        let subject = self.compile_strict(&select.subject)?;
        let path = self.path(select.path)?;
        Ok(self.emit(move |interp, env| {
            let mut value = subject.eval(interp, env)?;
            for key in path {
                match key.find(interp, env, interp.force_at(value, &key.pos)?)? {
                    Some(attr) => value = attr.value,
                    None => return Ok(RawValue::FALSE),
                }
            }
            Ok(RawValue::TRUE)
        }))
    }

    /// Optimises a lazy `variable.name`, whose compiled form is passed in. If the set and the
    /// attribute are already evaluated at run time, the attribute is returned at once instead of
    /// creating a thunk.
    pub(super) fn speculate_selection(
        &self,
        compiled: CompiledExpr,
        select: &Select,
    ) -> CompiledExpr {
        let CompiledExpr::Code(code) = compiled else { return compiled };
        let ExprKind::Variable(set) = select.subject.kind else { return compiled };
        let &[ast::AttrKey::Static(name, pos)] = select.path else { return compiled };
        let Some(set) = self.scope.lookup(set, pos) else { return compiled };
        let cached_index = Cell::new(0);
        CompiledExpr::Cheap(self.emit_code(move |interp, env| {
            let attr = set
                .if_evaluated(env)
                .and_then(|set| set.as_attrs()?.find_cached(name, &cached_index));
            // In Nix, two functions inside lists or sets are equal only if they are the same
            // object, and each selection creates a new thunk. So `[ s.f ] == [ s.f ]` is false, and
            // a function still needs a thunk here.
            let value = attr
                .and_then(|attr| attr.value.if_evaluated())
                .filter(|value| !value.is_function());
            Ok(value.unwrap_or_else(|| RawValue::code_thunk(&interp.heap, code, env)))
        }))
    }

    /// Compiles one name of `inherit (set) …`. The variable `set` holds the source set.
    pub(super) fn inherited(&self, set: Variable, name: Symbol) -> CompiledExpr {
        self.emit(move |interp, env| {
            let value = interp.force_at(set.get(env), &set.pos)?;
            match value.as_attrs().and_then(|set| set.find(name)) {
                Some(attr) => force_attribute(interp, attr, &set.pos),
                None => Err(not_found(interp, value, name, set.pos)),
            }
        })
    }

    fn path(&mut self, path: &[ast::AttrKey]) -> Result<&'static [CompiledKey]> {
        let keys = path.iter().map(|key| {
            let (name, pos, dynamic) = match *key {
                ast::AttrKey::Static(name, pos) => (name, pos, None),
                ast::AttrKey::Dynamic(expr) => {
                    (Symbol::EMPTY, expr.pos, Some(self.compile_strict(expr)?))
                }
            };
            Ok(CompiledKey {
                name,
                cached_index: Cell::new(0),
                pos,
                dynamic: dynamic.map(|compiled| self.as_code(compiled)),
            })
        });
        let keys = keys.collect::<Result<_>>()?;
        Ok(self.alloc_slice(keys))
    }
}

/// One step of a compiled attribute path.
struct CompiledKey {
    name: Symbol,
    /// The index in its set at which the name was found last time.
    cached_index: Cell<u32>,
    pos: Pos,
    /// For `${expression}`, the code that computes the name. `name` is then unused.
    dynamic: Option<CompiledCode>,
}

impl CompiledKey {
    /// Looks the key up in an evaluated value. Returns `None` if the attribute is missing or the
    /// value is not a set.
    #[inline(always)]
    fn find(&self, interp: &Interpreter, env: Env, set: RawValue) -> Result<Option<&'static Attr>> {
        match self.dynamic {
            None => {
                Ok(set.as_attrs().and_then(|set| set.find_cached(self.name, &self.cached_index)))
            }
            Some(code) => self.find_dynamic(interp, code.run(interp, env)?, set),
        }
    }

    #[inline(never)]
    fn find_dynamic(
        &self,
        interp: &Interpreter,
        name: RawValue,
        set: RawValue,
    ) -> Result<Option<&'static Attr>> {
        let name = interp.force_string_no_context(name).map_err(|error| error.at(self.pos))?;
        Ok(interp.symbols.lookup_string(name).and_then(|name| set.as_attrs()?.find(name)))
    }

    /// Creates the error for a key that [`Self::find`] did not find.
    #[cold]
    #[inline(never)]
    fn missing(&self, interp: &Interpreter, env: Env, set: RawValue) -> Error {
        let name = match self.dynamic.map(|code| interp.force_symbol(code.run(interp, env)?)) {
            None => self.name,
            Some(Ok(name)) => name,
            Some(Err(error)) => return error,
        };
        not_found(interp, set, name, self.pos)
    }
}

#[cold]
#[inline(never)]
fn not_found(interp: &Interpreter, set: RawValue, name: Symbol, pos: Pos) -> Error {
    match set.as_attrs() {
        Some(set) => interp.missing_attribute(set, name).at(pos),
        None => interp
            .type_error(&format!("a set with an attribute '{}'", interp.symbol_text(name)), set)
            .at(pos),
    }
}

#[inline(always)]
fn force_attribute(interp: &Interpreter, attr: &Attr, pos: &Pos) -> Result<RawValue> {
    interp.force(attr.value).map_err(|error| error.in_attribute(*pos, attr.name))
}
