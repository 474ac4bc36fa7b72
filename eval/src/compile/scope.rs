//! Which variables are in scope, and the code that reads one.

use std::cell::Cell;

use hashbrown::HashMap;

use super::code::Variable;
use super::{Compiler, Op};
use crate::error::{Error, Result};
use crate::runtime::Machine;
use crate::source::Pos;
use crate::suggest::did_you_mean;
use crate::symbol::Sym;
use crate::value::{Env, Val};

/// The depth of an environment, and a slot in it.
type Place = (u32, u32);

#[derive(Default)]
pub(super) struct Scope {
    /// How many environments enclose the code being compiled.
    depth: u32,
    visible: HashMap<Sym, Place>,
    /// Each declaration, with what it hides.
    declared: Vec<(Sym, Option<Place>)>,
    innermost_with: Option<&'static With>,
    /// A `with` that is entered, and gets its place in the arena when a variable first needs it.
    pending_withs: Vec<(u32, Pos)>,
}

/// A `with`, whose set is the one slot of the environment at `depth`.
struct With {
    depth: u32,
    pos: Pos,
    outer: Option<&'static With>,
}

/// The state to return to when an environment is left.
pub(super) struct Mark {
    declared: usize,
    depth: u32,
}

impl Scope {
    /// Opens an environment whose first slots have these names.
    pub(super) fn enter(&mut self, names: impl IntoIterator<Item = Sym>) -> Mark {
        let mark = Mark { declared: self.declared.len(), depth: self.depth };
        self.depth += 1;
        self.declare(names);
        mark
    }

    /// Names the first slots of the innermost environment.
    pub(super) fn declare(&mut self, names: impl IntoIterator<Item = Sym>) {
        for (slot, name) in (0..).zip(names) {
            self.declared.push((name, self.visible.insert(name, (self.depth, slot))));
        }
    }

    pub(super) fn enter_with(&mut self, pos: Pos) -> Mark {
        let mark = self.enter([]);
        self.pending_withs.push((self.depth, pos));
        mark
    }

    pub(super) fn leave(&mut self, mark: Mark) {
        for (name, hidden) in self.declared.drain(mark.declared..).rev() {
            match hidden {
                Some(place) => self.visible.insert(name, place),
                None => self.visible.remove(&name),
            };
        }
        self.depth = mark.depth;
        self.pending_withs.pop_if(|(depth, _)| *depth > mark.depth);
        if let Some(with) = self.innermost_with.filter(|with| with.depth > mark.depth) {
            self.innermost_with = with.outer;
        }
    }

    pub(super) fn lookup(&self, name: Sym, pos: Pos) -> Option<Variable> {
        let &(depth, slot) = self.visible.get(&name)?;
        Some(Variable { up: self.depth - depth, slot, pos })
    }
}

impl Compiler<'_> {
    pub(super) fn variable(&mut self, name: Sym, pos: Pos) -> Result<Op> {
        if let Some(variable) = self.scope.lookup(name, pos) {
            return Ok(Op::Variable(variable));
        }
        if let Some(value) = self.m.global(name, self.in_library) {
            return Ok(Op::Constant(value));
        }
        for (depth, pos) in self.scope.pending_withs.drain(..) {
            let with = With { depth, pos, outer: self.scope.innermost_with };
            self.scope.innermost_with = Some(self.m.arena.keep(with));
        }
        let Some(with) = self.scope.innermost_with else {
            let names = self.scope.visible.keys().copied().chain(self.m.global_names());
            return Err(undefined(self.m, name, names).at(pos));
        };
        let (depth, last) = (self.scope.depth, Cell::new(0));
        Ok(self.op(move |m, env| {
            for (with, set) in with.sets(env, depth) {
                let set = m.force_at(set, &with.pos)?;
                let set = set.as_attrs().ok_or_else(|| m.mismatch("a set", set).at(with.pos))?;
                if let Some(attr) = set.find_near(name, &last) {
                    return m.force_at(attr.value, &pos);
                }
            }
            Err(with.undefined(m, env, depth, name).at(pos))
        }))
    }
}

impl With {
    /// This `with` and those around it, with their sets, as seen from an environment at `depth`.
    #[inline(always)]
    fn sets(&self, mut env: Env, mut depth: u32) -> impl Iterator<Item = (&With, Val)> {
        std::iter::successors(Some(self), |with| with.outer).map(move |with| {
            (env, depth) = (env.outer(depth - with.depth), with.depth);
            (with, env.get(0))
        })
    }

    #[cold]
    #[inline(never)]
    fn undefined(&self, m: &Machine, env: Env, depth: u32, name: Sym) -> Error {
        let sets = self.sets(env, depth).filter_map(|(_, set)| set.ready()?.as_attrs());
        undefined(m, name, sets.flat_map(|set| set.entries()).map(|attr| attr.name))
    }
}

fn undefined(m: &Machine, name: Sym, candidates: impl Iterator<Item = Sym>) -> Error {
    let hint = did_you_mean(m.name(name), candidates.map(|name| m.name(name)));
    let builtin =
        m.builtins().get(name).map(|_| format!("did you mean 'builtins.{}'?", m.name(name)));
    Error::new(format!("undefined variable '{}'", m.name(name))).hint(builtin.or(hint))
}
