//! Compiles attribute sets, recursive sets and `let`.
//!
//! A recursive set or a `let` has an environment with one slot for each name, followed by one slot
//! for the source of each `inherit (source)`. A non-recursive set needs an environment only for
//! those sources.
//!
//! An environment is a run-time array of variables. To *delay* an expression is to get its value or
//! a thunk for it, without evaluating anything. A *symbol* is the number of an interned name.

use hashbrown::HashMap;

use super::{NixCompiler, TailContext};
use crate::Interpreter;
use crate::error::Result;
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::syntax::ast::{Binding, Bindings, Definition, DynamicBinding, Expr};
use crate::value::{Attr, Attrs, CompiledExpr, Env, HeapBuffer, RawValue, Variable};

/// An attribute whose name is known at compile time.
struct CompiledAttr {
    name: Symbol,
    pos: Pos,
    value: CompiledExpr,
}

/// An attribute whose name is computed, as in `{ ${name} = value; }`.
struct CompiledDynamicAttr {
    pos: Pos,
    name: CompiledExpr,
    value: CompiledExpr,
}

impl NixCompiler<'_> {
    /// Compiles a set literal. Outside functions, a set of constants is built at compile time.
    pub(super) fn set(&mut self, set: &Bindings) -> Result<CompiledExpr> {
        if set.recursive || !set.inherit_sources.is_empty() {
            return self.set_with_env(set);
        }
        let fields = self.fields(set)?;
        let constant = |field: &CompiledAttr| {
            Some(Attr {
                name: field.name,
                pos: field.pos,
                value: self.as_shared_constant(&field.value)?,
            })
        };
        if set.dynamic.is_empty()
            && let Some(entries) = fields.iter().map(constant).collect::<Option<Vec<_>>>()
        {
            return Ok(CompiledExpr::Constant(
                Attrs::constant(&self.interp.arena, &entries).into(),
            ));
        }
        let fields = self.alloc_slice(fields);
        let dynamic = self.dynamic_fields(set)?;
        Ok(match dynamic {
            [] => self.emit(move |interp, env| Ok(build_set(interp, env, fields).into())),
            _ => self.emit(move |interp, env| {
                add_dynamic(interp, env, build_set(interp, env, fields), dynamic)
                    .map(RawValue::from)
            }),
        })
    }

    /// Compiles a set that needs an environment, because it is recursive or has `inherit (source)`.
    fn set_with_env(&mut self, set: &Bindings) -> Result<CompiledExpr> {
        let saved_scope = self.scope.enter([]);
        let (slots, fields) = if set.recursive {
            let fields =
                (0..).zip(&set.named).map(|(slot, &Binding { name, pos, .. })| CompiledAttr {
                    name,
                    pos,
                    value: CompiledExpr::Variable(Variable { levels_up: 0, slot, pos }),
                });
            (self.recursive_slots(set)?, fields.collect())
        } else {
            let inherit_sources =
                set.inherit_sources.iter().map(|source| self.compile_lazy(source, Symbol::EMPTY));
            let inherit_sources = inherit_sources.collect::<Result<_>>()?;
            (self.alloc_slice(inherit_sources), self.fields(set)?)
        };
        let fields = self.alloc_slice(fields);
        let dynamic = self.dynamic_fields(set)?;
        self.scope.leave(saved_scope);
        let overridden = set.recursive && has_overrides(set);
        Ok(self.emit(move |interp, outer| {
            let env = recursive_env(interp, outer, slots);
            let mut set = build_set(interp, env, fields);
            if overridden {
                set = apply_overrides(interp, env, set)?;
            }
            if !dynamic.is_empty() {
                set = add_dynamic(interp, env, set, dynamic)?;
            }
            Ok(set.into())
        }))
    }

    pub(super) fn let_in(
        &mut self,
        set: &Bindings,
        body: &Expr,
        tail: Option<&TailContext>,
    ) -> Result<CompiledExpr> {
        let saved_scope = self.scope.enter([]);
        let slots = self.recursive_slots(set)?;
        let body = self.compile_tail(body, tail)?;
        self.scope.leave(saved_scope);
        Ok(self.emit(move |interp, env| body.eval(interp, recursive_env(interp, env, slots))))
    }

    /// Declares the bindings' names in the innermost environment, and compiles the contents of that
    /// environment's slots.
    fn recursive_slots(&mut self, set: &Bindings) -> Result<&'static [CompiledExpr]> {
        let mut slots = vec![
            CompiledExpr::Constant(RawValue::NULL);
            set.named.len() + set.inherit_sources.len()
        ];
        let is_inherited = |binding: &Binding| matches!(binding.definition, Definition::Inherited);
        // `inherit x` refers to the `x` of the outer scope, so compile it before declaring the
        // names.
        for (slot, binding) in set.named.iter().enumerate() {
            if is_inherited(binding) {
                slots[slot] = self.definition(binding, 0)?;
            }
        }
        self.scope.declare(set.named.iter().map(|binding| binding.name));
        let overridable = has_overrides(set);
        for (slot, binding) in set.named.iter().enumerate() {
            if is_inherited(binding) {
                continue;
            }
            let compiled = match binding.definition {
                // `__overrides` may replace any slot later, so nothing may be computed early.
                Definition::Plain(value) if overridable => self
                    .compile_strict(&value)
                    .map(|compiled| CompiledExpr::Code(self.as_code(compiled)))?,
                _ => self.definition(binding, set.named.len())?,
            };
            slots[slot] = self.guard_sibling_reference(compiled);
        }
        for (slot, source) in (set.named.len()..).zip(&set.inherit_sources) {
            let compiled = self.compile_lazy(source, Symbol::EMPTY)?;
            slots[slot] = self.guard_sibling_reference(compiled);
        }
        Ok(self.alloc_slice(slots))
    }

    /// Makes an expression safe to delay while its own environment is still being filled. A
    /// reference to a slot of that environment becomes a thunk if the slot is still empty.
    pub(super) fn guard_sibling_reference(&self, compiled: CompiledExpr) -> CompiledExpr {
        let CompiledExpr::Variable(Variable { levels_up: 0, slot, .. }) = compiled else {
            return compiled;
        };
        let code = self.as_code(compiled);
        CompiledExpr::Cheap(self.emit_code(move |interp, env| {
            Ok(env
                .get_if_set(slot)
                .unwrap_or_else(|| RawValue::code_thunk(&interp.heap, code, env)))
        }))
    }

    fn fields(&mut self, set: &Bindings) -> Result<Vec<CompiledAttr>> {
        let mut fields = Vec::with_capacity(set.named.len());
        for binding in &set.named {
            fields.push(CompiledAttr {
                name: binding.name,
                pos: binding.pos,
                value: self.definition(binding, 0)?,
            });
        }
        Ok(fields)
    }

    /// Compiles the value of one binding. The sources of `inherit (source)` are in consecutive
    /// slots, starting at `first_source`.
    fn definition(&mut self, binding: &Binding, first_source: usize) -> Result<CompiledExpr> {
        let &Binding { name, pos, .. } = binding;
        match &binding.definition {
            Definition::Plain(value) => self.compile_lazy(value, name),
            Definition::Inherited => self.variable(name, pos),
            Definition::InheritedFrom(source) => {
                let slot = (first_source + source) as u32;
                Ok(self.inherited(Variable { levels_up: 0, slot, pos }, name))
            }
        }
    }

    fn dynamic_fields(&mut self, set: &Bindings) -> Result<&'static [CompiledDynamicAttr]> {
        let fields = set.dynamic.iter().map(|DynamicBinding { pos, name, value }| {
            Ok(CompiledDynamicAttr {
                pos: *pos,
                name: self.compile_strict(name)?,
                value: self.compile_lazy(value, Symbol::EMPTY)?,
            })
        });
        let fields = fields.collect::<Result<_>>()?;
        Ok(self.alloc_slice(fields))
    }
}

/// Creates an environment whose slots may refer to each other.
#[inline(always)]
fn recursive_env(interp: &Interpreter, outer: Env, slots: &[CompiledExpr]) -> Env {
    let env = outer.child(&interp.heap, slots.len());
    for (slot, compiled) in slots.iter().enumerate() {
        env.set(slot, compiled.delay(interp, env));
    }
    env
}

/// Builds a set from fields that are sorted by symbol.
#[inline(always)]
fn build_set(interp: &Interpreter, env: Env, fields: &[CompiledAttr]) -> Attrs {
    let mut set = HeapBuffer::with_capacity(&interp.heap, fields.len());
    for field in fields {
        set.push(Attr { name: field.name, pos: field.pos, value: field.value.delay(interp, env) });
    }
    set.into_sorted_attrs()
}

/// Adds the attributes whose names are computed. An attribute whose name is null is skipped.
fn add_dynamic(
    interp: &Interpreter,
    env: Env,
    set: Attrs,
    fields: &[CompiledDynamicAttr],
) -> Result<Attrs> {
    let mut added = HeapBuffer::<Attr>::with_capacity(&interp.heap, fields.len());
    let mut seen = HashMap::new();
    for field in fields {
        let name = field.name.eval(interp, env)?;
        if name == RawValue::NULL {
            continue;
        }
        let name = interp.force_symbol(name).map_err(|error| error.at(field.pos))?;
        let repeated = if fields.len() > 1 { seen.insert(name, field.pos) } else { None };
        if let Some(earlier) = repeated.or(set.find(name).map(|attr| attr.pos)) {
            return Err(interp
                .already_defined(&interp.symbol_text(name).to_string(), earlier)
                .at(field.pos));
        }
        added.push(Attr { name, pos: field.pos, value: field.value.delay(interp, env) });
    }
    Ok(set.update(&interp.heap, added.into_attrs()))
}

/// Applies `__overrides`, which replaces attributes of a recursive set. The set's other attributes
/// see the replacements too.
fn apply_overrides(interp: &Interpreter, env: Env, set: Attrs) -> Result<Attrs> {
    let Some(attr) = set.find(Symbol::OVERRIDES) else { return Ok(set) };
    let overrides = interp.force_attrs(attr.value).map_err(|error| error.at(attr.pos))?;
    for attr in overrides.entries() {
        if let Some(slot) = set.index_of(attr.name) {
            env.set(slot, attr.value);
        }
    }
    Ok(set.update(&interp.heap, overrides))
}

fn has_overrides(set: &Bindings) -> bool {
    set.named.binary_search_by_key(&Symbol::OVERRIDES, |binding| binding.name).is_ok()
}
