//! Resolves variables at compile time.
//!
//! A name is looked up among the lexical variables first, and then among the globals. Only if both
//! fail does the code search the sets of the enclosing `with` expressions at run time.
//!
//! An *environment* is the run-time array of variables that a function call, `let`, recursive set
//! or `with` creates. Each variable has one *slot* in it.

use std::cell::Cell;

use hashbrown::HashMap;

use super::NixCompiler;
use crate::error::{Error, Result};
use crate::source::Pos;
use crate::suggest::did_you_mean;
use crate::symbol::Symbol;
use crate::value::{CompiledExpr, Env, RawValue, Variable};
use crate::{Interpreter, builtins};

/// Where a variable is stored.
#[derive(Clone, Copy)]
struct SlotAddress {
    /// The nesting depth of the environment.
    depth: u32,
    slot: u32,
}

/// The variables and `with` expressions that are in scope at the expression being compiled.
#[derive(Default)]
pub(super) struct LexicalScope {
    /// How many environments enclose the code being compiled.
    depth: u32,
    visible: HashMap<Symbol, SlotAddress>,
    /// Each declaration in order, with the variable that it shadows.
    declared: Vec<(Symbol, Option<SlotAddress>)>,
    innermost_with: Option<&'static WithScope>,
    /// The depth and position of each `with` that has been entered but has no [`WithScope`] yet. A
    /// `WithScope` is never freed, so it is allocated only when a variable first needs the `with`.
    pending_withs: Vec<(u32, Pos)>,
}

/// An enclosing `with`. Its set is in the only slot of the environment at `depth`.
struct WithScope {
    depth: u32,
    pos: Pos,
    outer: Option<&'static WithScope>,
}

/// The state that [`LexicalScope::leave`] restores.
pub(super) struct SavedScope {
    declared: usize,
    depth: u32,
}

impl NixCompiler<'_> {
    /// Compiles a reference to a variable.
    pub(super) fn variable(&mut self, name: Symbol, pos: Pos) -> Result<CompiledExpr> {
        if let Some(variable) = self.scope.lookup(name, pos) {
            return Ok(CompiledExpr::Variable(variable));
        }
        if let Some(value) = builtins::lookup_global(self.interp, name, self.in_library) {
            return Ok(CompiledExpr::Constant(value));
        }
        for (depth, pos) in self.scope.pending_withs.drain(..) {
            let with = WithScope { depth, pos, outer: self.scope.innermost_with };
            self.scope.innermost_with = Some(self.interp.arena.alloc(with));
        }
        let Some(with) = self.scope.innermost_with else {
            let names =
                self.scope.visible.keys().copied().chain(builtins::global_names(self.interp));
            return Err(undefined(self.interp, name, names).at(pos));
        };
        let depth = self.scope.depth;
        let cached_index = Cell::new(0);
        Ok(self.emit(move |interp, env| {
            for (with, set) in with.sets(env, depth) {
                let set = interp.force_at(set, &with.pos)?;
                let set =
                    set.as_attrs().ok_or_else(|| interp.type_error("a set", set).at(with.pos))?;
                if let Some(attr) = set.find_cached(name, &cached_index) {
                    return interp.force_at(attr.value, &pos);
                }
            }
            Err(with.undefined(interp, env, depth, name).at(pos))
        }))
    }
}

impl LexicalScope {
    /// Enters an environment whose first slots have these names.
    pub(super) fn enter(&mut self, names: impl IntoIterator<Item = Symbol>) -> SavedScope {
        let saved = SavedScope { declared: self.declared.len(), depth: self.depth };
        self.depth += 1;
        self.declare(names);
        saved
    }

    /// Names the first slots of the innermost environment.
    pub(super) fn declare(&mut self, names: impl IntoIterator<Item = Symbol>) {
        for (slot, name) in (0..).zip(names) {
            let shadowed = self.visible.insert(name, SlotAddress { depth: self.depth, slot });
            self.declared.push((name, shadowed));
        }
    }

    /// Enters the environment of a `with` whose set is written at `pos`.
    pub(super) fn enter_with(&mut self, pos: Pos) -> SavedScope {
        let saved = self.enter([]);
        self.pending_withs.push((self.depth, pos));
        saved
    }

    pub(super) fn leave(&mut self, saved: SavedScope) {
        for (name, shadowed) in self.declared.drain(saved.declared..).rev() {
            match shadowed {
                Some(address) => self.visible.insert(name, address),
                None => self.visible.remove(&name),
            };
        }
        self.depth = saved.depth;
        self.pending_withs.pop_if(|(depth, _)| *depth > saved.depth);
        if let Some(with) = self.innermost_with.filter(|with| with.depth > saved.depth) {
            self.innermost_with = with.outer;
        }
    }

    /// Finds a lexical variable. `pos` is the position of the reference.
    pub(super) fn lookup(&self, name: Symbol, pos: Pos) -> Option<Variable> {
        let &SlotAddress { depth, slot } = self.visible.get(&name)?;
        Some(Variable { levels_up: self.depth - depth, slot, pos })
    }
}

impl WithScope {
    /// Returns this `with` and the enclosing ones, innermost first, each with its set. `env` is the
    /// current environment, and `depth` is its nesting depth.
    #[inline(always)]
    fn sets(&self, mut env: Env, mut depth: u32) -> impl Iterator<Item = (&WithScope, RawValue)> {
        std::iter::successors(Some(self), |with| with.outer).map(move |with| {
            env = env.outer(depth - with.depth);
            depth = with.depth;
            (with, env.get(0))
        })
    }

    /// Creates the error for a name that none of the sets has, with suggestions from those sets.
    #[cold]
    #[inline(never)]
    fn undefined(&self, interp: &Interpreter, env: Env, depth: u32, name: Symbol) -> Error {
        let sets = self.sets(env, depth).filter_map(|(_, set)| set.if_evaluated()?.as_attrs());
        undefined(interp, name, sets.flat_map(|set| set.entries()).map(|attr| attr.name))
    }
}

fn undefined(
    interp: &Interpreter,
    name: Symbol,
    candidates: impl Iterator<Item = Symbol>,
) -> Error {
    let hint =
        did_you_mean(interp.symbol_text(name), candidates.map(|name| interp.symbol_text(name)));
    let builtin = builtins::builtins_set(interp)
        .get(name)
        .map(|_| format!("did you mean 'builtins.{}'?", interp.symbol_text(name)));
    let message = format!("undefined variable '{}'", interp.symbol_text(name));
    let mut error = Error::new(message).hint(builtin.or(hint));
    error.details.undefined_variable = true;
    error
}
