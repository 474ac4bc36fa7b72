//! Code for `set.a.b`, `set.a or default` and `set ? a`.

use std::cell::Cell;

use super::{Code, Compiler, Op};
use crate::error::{Error, Result};
use crate::runtime::Machine;
use crate::source::Pos;
use crate::symbol::Sym;
use crate::syntax::ast::{self, Kind, Select};
use crate::value::{Attr, Env, Val};

struct Key {
    name: Sym,
    /// Where in its set the name was found last time.
    last: Cell<u32>,
    pos: Pos,
    /// Computes the name, in place of `name`.
    dynamic: Option<Code>,
}

impl Key {
    #[inline(always)]
    fn find(&self, m: &Machine, env: Env, set: Val) -> Result<Option<&'static Attr>> {
        match self.dynamic {
            None => Ok(set.as_attrs().and_then(|set| set.find_near(self.name, &self.last))),
            Some(code) => self.find_dynamic(m, code.run(m, env)?, set),
        }
    }

    #[inline(never)]
    fn find_dynamic(&self, m: &Machine, name: Val, set: Val) -> Result<Option<&'static Attr>> {
        let name = m.plain_string(name).map_err(|error| error.at(self.pos))?;
        Ok(m.symbols.existing(name).and_then(|name| set.as_attrs()?.find(name)))
    }

    #[cold]
    #[inline(never)]
    fn missing(&self, m: &Machine, env: Env, set: Val) -> Error {
        let name = match self.dynamic.map(|code| m.name_of(code.run(m, env)?)) {
            None => self.name,
            Some(Ok(name)) => name,
            Some(Err(error)) => return error,
        };
        not_found(m, set, name, self.pos)
    }
}

#[cold]
#[inline(never)]
fn not_found(m: &Machine, set: Val, name: Sym, pos: Pos) -> Error {
    match set.as_attrs() {
        Some(set) => m.missing_attribute(set, name).at(pos),
        None => m.mismatch(&format!("a set with an attribute '{}'", m.name(name)), set).at(pos),
    }
}

#[inline(always)]
fn force_attribute(m: &Machine, attr: &Attr, pos: &Pos) -> Result<Val> {
    m.force(attr.value).map_err(|error| error.in_attribute(*pos, attr.name))
}

impl Compiler<'_> {
    pub(super) fn select(&mut self, pos: Pos, select: &Select) -> Result<Op> {
        let subject = self.strict(&select.subject)?;
        let default = select.default.map(|default| self.strict(default)).transpose()?;
        if let (&[ast::Key::Static(name, key_pos)], None) = (select.path, default) {
            if let Op::Constant(set) = subject
                && let Some(value) = set.as_attrs().and_then(|set| set.get(name))
                && value.as_builtin().is_some()
            {
                return Ok(Op::Constant(value));
            }
            let last = Cell::new(0);
            return Ok(self.op(move |m, env| {
                let set = subject.eval(m, env)?;
                match set.as_attrs().and_then(|set| set.find_near(name, &last)) {
                    Some(attr) => force_attribute(m, attr, &pos),
                    None => Err(not_found(m, set, name, key_pos)),
                }
            }));
        }
        let (path, default) = (self.path(select.path)?, default.map(|op| self.m.arena.keep(op)));
        Ok(self.op(move |m, env| {
            let mut value = subject.eval(m, env)?;
            for key in path {
                value = match (key.find(m, env, value)?, default) {
                    (Some(attr), _) => force_attribute(m, attr, &pos)?,
                    (None, Some(default)) => return default.eval(m, env),
                    (None, None) => return Err(key.missing(m, env, value)),
                };
            }
            Ok(value)
        }))
    }

    pub(super) fn has(&mut self, select: &Select) -> Result<Op> {
        let (subject, path) = (self.strict(&select.subject)?, self.path(select.path)?);
        Ok(self.op(move |m, env| {
            let mut value = subject.eval(m, env)?;
            for key in path {
                match key.find(m, env, m.force_at(value, &key.pos)?)? {
                    Some(attr) => value = attr.value,
                    None => return Ok(Val::FALSE),
                }
            }
            Ok(Val::TRUE)
        }))
    }

    /// Lets a delayed `variable.name` skip its thunk when the answer is at hand.
    pub(super) fn speculate_selection(&self, op: Op, select: &Select) -> Op {
        let (Op::Code(code), Kind::Variable(set), &[ast::Key::Static(name, pos)]) =
            (op, select.subject.kind, select.path)
        else {
            return op;
        };
        let Some(set) = self.scope.lookup(set, pos) else { return op };
        let last = Cell::new(0);
        Op::Cheap(self.code(move |m, env| {
            let attr = set.ready(env).and_then(|set| set.as_attrs()?.find_near(name, &last));
            // Functions compare equal by identity, and a selected one must get a new identity.
            let value =
                attr.and_then(|attr| attr.value.ready()).filter(|value| !value.is_function());
            Ok(value.unwrap_or_else(|| Val::delayed(&m.heap, code, env)))
        }))
    }

    /// Code for one name of `inherit (set) …`.
    pub(super) fn inherited(&self, set: super::code::Variable, name: Sym) -> Op {
        self.op(move |m, env| {
            let value = m.force_at(set.get(env), &set.pos)?;
            match value.as_attrs().and_then(|set| set.find(name)) {
                Some(attr) => force_attribute(m, attr, &set.pos),
                None => Err(not_found(m, value, name, set.pos)),
            }
        })
    }

    fn path(&mut self, path: &[ast::Key]) -> Result<&'static [Key]> {
        let keys = path.iter().map(|key| {
            let (name, pos, dynamic) = match *key {
                ast::Key::Static(name, pos) => (name, pos, None),
                ast::Key::Dynamic(expr) => (Sym::EMPTY, expr.pos, Some(self.strict(expr)?)),
            };
            Ok(Key { name, last: Cell::new(0), pos, dynamic: dynamic.map(|op| self.as_code(op)) })
        });
        let keys = keys.collect::<Result<_>>()?;
        Ok(self.keep(keys))
    }
}
