//! Code for sets, recursive sets and `let`.

use hashbrown::HashMap;

use super::code::Variable;
use super::{Compiler, Op, Tail};
use crate::error::Result;
use crate::runtime::Machine;
use crate::source::Pos;
use crate::symbol::Sym;
use crate::syntax::ast::{Binding, Bindings, Definition, Expr};
use crate::value::{Attr, Attrs, Buffer, Env, Val};

struct Field {
    name: Sym,
    pos: Pos,
    value: Op,
}

struct DynamicField {
    pos: Pos,
    name: Op,
    value: Op,
}

/// Creates an environment whose slots may refer to each other.
#[inline(always)]
fn recursive_env(m: &Machine, outer: Env, slots: &[Op]) -> Env {
    let env = outer.child(&m.heap, slots.len());
    for (slot, op) in slots.iter().enumerate() {
        env.set(slot, op.delay(m, env));
    }
    env
}

#[inline(always)]
fn build(m: &Machine, env: Env, fields: &[Field]) -> Attrs {
    let mut set = Buffer::with_capacity(&m.heap, fields.len());
    for field in fields {
        set.push(Attr { name: field.name, pos: field.pos, value: field.value.delay(m, env) });
    }
    set.into_sorted_attrs()
}

fn add_dynamic(m: &Machine, env: Env, set: Attrs, fields: &[DynamicField]) -> Result<Attrs> {
    let mut added = Buffer::<Attr>::with_capacity(&m.heap, fields.len());
    let mut seen = HashMap::new();
    for field in fields {
        let name = field.name.eval(m, env)?;
        if name == Val::NULL {
            continue;
        }
        let name = m.name_of(name).map_err(|error| error.at(field.pos))?;
        let repeated = if fields.len() > 1 { seen.insert(name, field.pos) } else { None };
        if let Some(earlier) = repeated.or(set.find(name).map(|attr| attr.pos)) {
            return Err(m.already_defined(&m.name(name).to_string(), earlier).at(field.pos));
        }
        added.push(Attr { name, pos: field.pos, value: field.value.delay(m, env) });
    }
    Ok(set.update(&m.heap, added.into_attrs()))
}

/// Applies `__overrides`, which replaces attributes of a recursive set even for their siblings.
fn apply_overrides(m: &Machine, env: Env, set: Attrs) -> Result<Attrs> {
    let Some(attr) = set.find(Sym::OVERRIDES) else { return Ok(set) };
    let overrides = m.attrs(attr.value).map_err(|error| error.at(attr.pos))?;
    for attr in overrides.entries() {
        if let Some(slot) = set.index_of(attr.name) {
            env.set(slot, attr.value);
        }
    }
    Ok(set.update(&m.heap, overrides))
}

impl Compiler<'_> {
    pub(super) fn set(&mut self, set: &Bindings) -> Result<Op> {
        if set.recursive || !set.sources.is_empty() {
            return self.set_with_env(set);
        }
        let fields = self.fields(set)?;
        let constant =
            |f: &Field| Some(Attr { name: f.name, pos: f.pos, value: self.prebuilt(&f.value)? });
        if set.dynamic.is_empty()
            && let Some(entries) = fields.iter().map(constant).collect::<Option<Vec<_>>>()
        {
            return Ok(Op::Constant(Attrs::constant(&self.m.arena, &entries).into()));
        }
        let (fields, dynamic) = (self.keep(fields), self.dynamic_fields(set)?);
        Ok(match dynamic {
            [] => self.op(move |m, env| Ok(build(m, env, fields).into())),
            _ => self.op(move |m, env| {
                add_dynamic(m, env, build(m, env, fields), dynamic).map(Val::from)
            }),
        })
    }

    fn set_with_env(&mut self, set: &Bindings) -> Result<Op> {
        let mark = self.scope.enter([]);
        let (slots, fields) =
            if set.recursive {
                let fields = (0..).zip(&set.named).map(|(slot, &Binding { name, pos, .. })| {
                    Field { name, pos, value: Op::Variable(Variable { up: 0, slot, pos }) }
                });
                (self.recursive_slots(set)?, fields.collect())
            } else {
                let sources = set.sources.iter().map(|source| self.lazy(source, Sym::EMPTY));
                let sources = sources.collect::<Result<_>>()?;
                (self.keep(sources), self.fields(set)?)
            };
        let (fields, dynamic) = (self.keep(fields), self.dynamic_fields(set)?);
        self.scope.leave(mark);
        let overridden = set.recursive && has_overrides(set);
        Ok(self.op(move |m, outer| {
            let env = recursive_env(m, outer, slots);
            let mut set = build(m, env, fields);
            if overridden {
                set = apply_overrides(m, env, set)?;
            }
            if !dynamic.is_empty() {
                set = add_dynamic(m, env, set, dynamic)?;
            }
            Ok(set.into())
        }))
    }

    pub(super) fn let_in(
        &mut self,
        set: &Bindings,
        body: &Expr,
        tail: Option<&Tail>,
    ) -> Result<Op> {
        let mark = self.scope.enter([]);
        let (slots, body) = (self.recursive_slots(set)?, self.tail(body, tail)?);
        self.scope.leave(mark);
        Ok(self.op(move |m, env| body.eval(m, recursive_env(m, env, slots))))
    }

    /// Declares the names in the innermost environment, and compiles them and their sources.
    fn recursive_slots(&mut self, set: &Bindings) -> Result<&'static [Op]> {
        let mut slots = vec![Op::Constant(Val::NULL); set.named.len() + set.sources.len()];
        let is_inherited = |binding: &Binding| matches!(binding.definition, Definition::Inherited);
        // `inherit x` means the `x` outside.
        for (slot, binding) in set.named.iter().enumerate().filter(|(_, b)| is_inherited(b)) {
            slots[slot] = self.definition(binding, 0)?;
        }
        self.scope.declare(set.named.iter().map(|binding| binding.name));
        let overridable = has_overrides(set);
        for (slot, binding) in set.named.iter().enumerate().filter(|(_, b)| !is_inherited(b)) {
            let op = match binding.definition {
                Definition::Plain(value) if overridable => {
                    self.strict(&value).map(|op| Op::Code(self.as_code(op)))?
                }
                _ => self.definition(binding, set.named.len())?,
            };
            slots[slot] = self.among_siblings(op);
        }
        for (slot, source) in (set.named.len()..).zip(&set.sources) {
            let op = self.lazy(source, Sym::EMPTY)?;
            slots[slot] = self.among_siblings(op);
        }
        Ok(self.keep(slots))
    }

    /// Makes an expression safe to delay while its own environment is still being filled.
    pub(super) fn among_siblings(&self, op: Op) -> Op {
        let Op::Variable(Variable { up: 0, slot, .. }) = op else { return op };
        let code = self.as_code(op);
        Op::Cheap(self.code(move |m, env| {
            Ok(env.peek(slot).unwrap_or_else(|| Val::delayed(&m.heap, code, env)))
        }))
    }

    fn fields(&mut self, set: &Bindings) -> Result<Vec<Field>> {
        let mut fields = Vec::with_capacity(set.named.len());
        for binding in &set.named {
            fields.push(Field {
                name: binding.name,
                pos: binding.pos,
                value: self.definition(binding, 0)?,
            });
        }
        Ok(fields)
    }

    fn definition(&mut self, binding: &Binding, first_source: usize) -> Result<Op> {
        let &Binding { name, pos, .. } = binding;
        match &binding.definition {
            Definition::Plain(value) => self.lazy(value, name),
            Definition::Inherited => self.variable(name, pos),
            Definition::InheritedFrom(source) => {
                Ok(self
                    .inherited(Variable { up: 0, slot: (first_source + source) as u32, pos }, name))
            }
        }
    }

    fn dynamic_fields(&mut self, set: &Bindings) -> Result<&'static [DynamicField]> {
        let fields = set.dynamic.iter().map(|(pos, name, value)| {
            Ok(DynamicField {
                pos: *pos,
                name: self.strict(name)?,
                value: self.lazy(value, Sym::EMPTY)?,
            })
        });
        let fields = fields.collect::<Result<_>>()?;
        Ok(self.keep(fields))
    }
}

fn has_overrides(set: &Bindings) -> bool {
    set.named.binary_search_by_key(&Sym::OVERRIDES, |binding| binding.name).is_ok()
}
