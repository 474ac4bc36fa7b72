//! The builtins that work on attribute sets.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use hashbrown::HashSet;

use crate::Interpreter;
use crate::error::Result;
use crate::symbol::Symbol;
use crate::value::Strictness::{Lazy, Strict};
use crate::value::{Attr, HeapBuffer, NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("attrNames", &[Strict], |interp, args| {
        list_alphabetically(interp, args[0], |attr| interp.symbols.string(attr.name).into())
    }),
    NixBuiltin::new("attrValues", &[Strict], |interp, args| {
        list_alphabetically(interp, args[0], |attr| attr.value)
    }),
    NixBuiltin::new("getAttr", &[Strict, Strict], get_attr),
    NixBuiltin::new("hasAttr", &[Strict, Strict], |interp, args| {
        Ok(find(interp, args)?.is_some().into())
    }),
    NixBuiltin::new("unsafeGetAttrPos", &[Strict, Strict], |interp, args| {
        Ok(find(interp, args)?.map_or(RawValue::NULL, |attr| interp.position_value(attr.pos)))
    }),
    NixBuiltin::new("removeAttrs", &[Strict, Strict], remove_attrs),
    NixBuiltin::new("intersectAttrs", &[Strict, Strict], intersect_attrs),
    NixBuiltin::new("listToAttrs", &[Strict], list_to_attrs),
    NixBuiltin::new("catAttrs", &[Strict, Strict], cat_attrs),
    NixBuiltin::new("mapAttrs", &[Lazy, Strict], map_attrs),
    NixBuiltin::new("zipAttrsWith", &[Strict, Strict], zip_attrs_with),
    NixBuiltin::new("groupBy", &[Strict, Strict], group_by),
    NixBuiltin::new("functionArgs", &[Strict], function_args),
];

/// Calls `part` on each attribute, and returns a list of the results in the alphabetical order of
/// the names.
#[inline(always)]
fn list_alphabetically(
    interp: &Interpreter,
    set: RawValue,
    part: impl Fn(Attr) -> RawValue,
) -> Result<RawValue> {
    let set = interp.force_attrs(set)?;
    let mut list = HeapBuffer::with_capacity(&interp.heap, set.len());
    match set.entries() {
        [only] => list.push(part(*only)),
        _ => {
            for attr in set.alphabetical(&interp.symbols) {
                list.push(part(attr));
            }
        }
    }
    Ok(list.into_list().into())
}

/// Looks up the name `args[0]` in the set `args[1]`.
fn find(interp: &Interpreter, args: &[RawValue]) -> Result<Option<&'static Attr>> {
    let name = interp.force_string_no_context(args[0])?;
    let set = interp.force_attrs(args[1])?;
    Ok(interp.symbols.lookup_string(name).and_then(|name| set.find(name)))
}

/// Implements `getAttr name set`.
pub(super) fn get_attr(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    interp.force(interp.required_attr(interp.force_attrs(args[1])?, interp.force_symbol(args[0])?)?)
}

/// Implements `removeAttrs set names`.
fn remove_attrs(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let mut rest = interp.force_attrs(args[0])?.entries();
    let unwanted = interp.force_list_items(args[1])?;
    let mut names = Vec::with_capacity(unwanted.len());
    for &name in unwanted {
        names.extend(interp.symbols.lookup_string(interp.force_string_no_context(name)?));
    }
    names.sort_unstable();
    let mut kept = HeapBuffer::with_capacity(&interp.heap, rest.len());
    for name in names {
        kept.copy_before(&mut rest, name);
    }
    kept.extend(rest);
    Ok(kept.into_sorted_attrs().into())
}

/// Implements `intersectAttrs names values`, both of which are sets.
fn intersect_attrs(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let names = interp.force_attrs(args[0])?;
    let values = interp.force_attrs(args[1])?;
    let mut common = HeapBuffer::with_capacity(&interp.heap, names.len().min(values.len()));
    // Iterate over the smaller set, and search the larger one.
    if names.len() < values.len() {
        for attr in names.entries() {
            if let Some(found) = values.find(attr.name) {
                common.push(*found);
            }
        }
    } else {
        for attr in values.entries() {
            if names.find(attr.name).is_some() {
                common.push(*attr);
            }
        }
    }
    Ok(common.into_sorted_attrs().into())
}

fn list_to_attrs(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let items = interp.force_list_items(args[0])?;
    let mut set = HeapBuffer::<Attr>::with_capacity(&interp.heap, items.len());
    // `names` holds the names of the first `indexed` attributes. It is filled only when an item
    // lacks a `value`.
    let mut names = HashSet::new();
    let mut indexed = 0;
    for &item in items {
        let item = interp.force_attrs(item)?;
        let name = interp.force_symbol(interp.required_attr(item, Symbol::NAME)?)?;
        match item.find(Symbol::VALUE) {
            Some(value) => set.push(Attr { name, ..*value }),
            // As in Nix, an item that repeats a name is skipped, so it need not have a `value`.
            None => {
                names.extend(set[indexed..].iter().map(|attr| attr.name));
                indexed = set.len();
                if !names.contains(&name) {
                    return Err(interp.missing_attribute(item, Symbol::VALUE));
                }
            }
        }
    }
    Ok(set.into_attrs().into())
}

/// Implements `catAttrs name sets`.
fn cat_attrs(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let name = interp.force_symbol(args[0])?;
    let sets = interp.force_list_items(args[1])?;
    let mut values = HeapBuffer::with_capacity(&interp.heap, sets.len());
    for &set in sets {
        if let Some(value) = interp.force_attrs(set)?.get(name) {
            values.push(value);
        }
    }
    Ok(values.into_list().into())
}

/// Implements `mapAttrs function set`. The function is not forced until an attribute is.
fn map_attrs(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let function = args[0].if_evaluated().unwrap_or(args[0]);
    let set = interp.force_attrs(args[1])?;
    let mut mapped = HeapBuffer::with_capacity(&interp.heap, set.len());
    for attr in set.entries() {
        mapped.push(Attr::new(
            attr.name,
            RawValue::call_thunk_with_name_and_value(&interp.heap, function, attr.name, attr.value),
        ));
    }
    Ok(mapped.into_sorted_attrs().into())
}

/// Implements `zipAttrsWith function sets`.
fn zip_attrs_with(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let function = interp.force_function(args[0])?;
    let mut members = Vec::new();
    for &set in interp.force_list_items(args[1])? {
        members.extend_from_slice(interp.force_attrs(set)?.entries());
    }
    Ok(group_by_name(interp, members, |name, values| {
        RawValue::call_thunk_with_name_and_value(&interp.heap, function, name, values)
    }))
}

/// Implements `groupBy function list`.
fn group_by(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let function = interp.force_function(args[0])?;
    let label = |&item: &RawValue| {
        Ok(Attr::new(interp.force_symbol(interp.call(function, [item])?)?, item))
    };
    let members = interp.force_list_items(args[1])?.iter().map(label).collect::<Result<_>>()?;
    Ok(group_by_name(interp, members, |_, values| values))
}

/// Groups the members by name, and builds a set. `combine` gets each name and the list of its
/// values, and returns the attribute's value.
///
/// The garbage collector does not scan `members`, so its values must be reachable from the
/// builtin's arguments.
fn group_by_name(
    interp: &Interpreter,
    mut members: Vec<Attr>,
    combine: impl Fn(Symbol, RawValue) -> RawValue,
) -> RawValue {
    members.sort_by_key(|attr| attr.name);
    let groups = || members.chunk_by(|a, b| a.name == b.name);
    let mut set = HeapBuffer::with_capacity(&interp.heap, groups().count());
    for group in groups() {
        let mut values = HeapBuffer::with_capacity(&interp.heap, group.len());
        for attr in group {
            values.push(attr.value);
        }
        set.push(Attr::new(group[0].name, combine(group[0].name, values.into_list().into())));
    }
    set.into_sorted_attrs().into()
}

fn function_args(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    if !args[0].is_function() {
        return Err(interp.type_error("a function", args[0]));
    }
    // Nix implements `derivation` in the Nix language, as a function with a set pattern whose only
    // name is `outputs`, with a default.
    if args[0].as_builtin().is_some_and(|builtin| builtin.name == "derivation") {
        return Ok(interp.new_set(&[Attr::new(Symbol::OUTPUTS, true)]));
    }
    let pattern = args[0].as_closure().and_then(|closure| closure.lambda().pattern);
    let formals = pattern.map_or(&[][..], |pattern| pattern.formals);
    let mut set = HeapBuffer::with_capacity(&interp.heap, formals.len());
    for formal in formals {
        set.push(Attr {
            name: formal.name,
            pos: formal.pos,
            value: formal.default.is_some().into(),
        });
    }
    Ok(set.into_sorted_attrs().into())
}
