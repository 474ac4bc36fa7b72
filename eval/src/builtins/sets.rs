//! Attribute sets.

use hashbrown::HashSet;

use crate::error::Result;
use crate::runtime::Machine;
use crate::symbol::Sym;
use crate::value::{Attr, Buffer, Builtin, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("attrNames", "!", |m, args| {
        listing(m, args[0], |attr| m.symbols.string(attr.name).into())
    }),
    Builtin::new("attrValues", "!", |m, args| listing(m, args[0], |attr| attr.value)),
    Builtin::new("getAttr", "!!", get_attr),
    Builtin::new("hasAttr", "!!", |m, args| Ok(find(m, args)?.is_some().into())),
    Builtin::new("unsafeGetAttrPos", "!!", |m, args| {
        Ok(find(m, args)?.map_or(Val::NULL, |attr| m.position_value(attr.pos)))
    }),
    Builtin::new("removeAttrs", "!!", remove_attrs),
    Builtin::new("intersectAttrs", "!!", intersect_attrs),
    Builtin::new("listToAttrs", "!", list_to_attrs),
    Builtin::new("catAttrs", "!!", cat_attrs),
    Builtin::new("mapAttrs", "~!", map_attrs),
    Builtin::new("zipAttrsWith", "!!", zip_attrs_with),
    Builtin::new("groupBy", "!!", group_by),
    Builtin::new("functionArgs", "!", function_args),
];

#[inline(always)]
fn listing(m: &Machine, set: Val, part: impl Fn(Attr) -> Val) -> Result<Val> {
    let set = m.attrs(set)?;
    let mut list = Buffer::with_capacity(&m.heap, set.len());
    match set.entries() {
        [only] => list.push(part(*only)),
        _ => set.alphabetical(&m.symbols).for_each(|attr| list.push(part(attr))),
    }
    Ok(list.into_list().into())
}

fn find(m: &Machine, args: &[Val]) -> Result<Option<&'static Attr>> {
    let (name, set) = (m.plain_string(args[0])?, m.attrs(args[1])?);
    Ok(m.symbols.existing(name).and_then(|name| set.find(name)))
}

pub(super) fn get_attr(m: &Machine, args: &[Val]) -> Result<Val> {
    m.force(m.required(m.attrs(args[1])?, m.name_of(args[0])?)?)
}

fn remove_attrs(m: &Machine, args: &[Val]) -> Result<Val> {
    let (mut rest, unwanted) = (m.attrs(args[0])?.entries(), m.items(args[1])?);
    let mut names = Vec::with_capacity(unwanted.len());
    for &name in unwanted {
        names.extend(m.symbols.existing(m.plain_string(name)?));
    }
    names.sort_unstable();
    let mut kept = Buffer::with_capacity(&m.heap, rest.len());
    for name in names {
        kept.copy_until(&mut rest, name);
    }
    kept.extend(rest);
    Ok(kept.into_sorted_attrs().into())
}

fn intersect_attrs(m: &Machine, args: &[Val]) -> Result<Val> {
    let (names, values) = (m.attrs(args[0])?, m.attrs(args[1])?);
    let mut common = Buffer::with_capacity(&m.heap, names.len().min(values.len()));
    if names.len() < values.len() {
        names
            .entries()
            .iter()
            .filter_map(|attr| values.find(attr.name))
            .for_each(|attr| common.push(*attr));
    } else {
        values
            .entries()
            .iter()
            .filter(|attr| names.find(attr.name).is_some())
            .for_each(|attr| common.push(*attr));
    }
    Ok(common.into_sorted_attrs().into())
}

fn list_to_attrs(m: &Machine, args: &[Val]) -> Result<Val> {
    let items = m.items(args[0])?;
    let mut set = Buffer::<Attr>::with_capacity(&m.heap, items.len());
    // The names among the first `indexed` of the set, gathered only when a value is missing.
    let (mut names, mut indexed) = (HashSet::new(), 0);
    for &item in items {
        let item = m.attrs(item)?;
        let name = m.name_of(m.required(item, Sym::NAME)?)?;
        match item.find(Sym::VALUE) {
            Some(value) => set.push(Attr { name, ..*value }),
            // A repeated name is skipped before its value is looked for.
            None => {
                names.extend(set[indexed..].iter().map(|attr| attr.name));
                indexed = set.len();
                if !names.contains(&name) {
                    return Err(m.missing_attribute(item, Sym::VALUE));
                }
            }
        }
    }
    Ok(set.into_attrs().into())
}

fn cat_attrs(m: &Machine, args: &[Val]) -> Result<Val> {
    let (name, sets) = (m.name_of(args[0])?, m.items(args[1])?);
    let mut values = Buffer::with_capacity(&m.heap, sets.len());
    for &set in sets {
        if let Some(value) = m.attrs(set)?.get(name) {
            values.push(value);
        }
    }
    Ok(values.into_list().into())
}

fn map_attrs(m: &Machine, args: &[Val]) -> Result<Val> {
    let (function, set) = (args[0].ready().unwrap_or(args[0]), m.attrs(args[1])?);
    let mut mapped = Buffer::with_capacity(&m.heap, set.len());
    for attr in set.entries() {
        mapped.push(Attr::new(
            attr.name,
            Val::applied_named(&m.heap, function, attr.name, attr.value),
        ));
    }
    Ok(mapped.into_sorted_attrs().into())
}

fn zip_attrs_with(m: &Machine, args: &[Val]) -> Result<Val> {
    let (function, mut members) = (m.function(args[0])?, Vec::new());
    for &set in m.items(args[1])? {
        members.extend_from_slice(m.attrs(set)?.entries());
    }
    Ok(gather(m, members, |name, values| Val::applied_named(&m.heap, function, name, values)))
}

fn group_by(m: &Machine, args: &[Val]) -> Result<Val> {
    let function = m.function(args[0])?;
    let label = |&item: &Val| Ok(Attr::new(m.name_of(m.call(function, [item])?)?, item));
    let members = m.items(args[1])?.iter().map(label).collect::<Result<_>>()?;
    Ok(gather(m, members, |_, values| values))
}

/// Makes a set from the list of each name's values.
fn gather(m: &Machine, mut members: Vec<Attr>, combine: impl Fn(Sym, Val) -> Val) -> Val {
    members.sort_by_key(|attr| attr.name);
    let groups = || members.chunk_by(|a, b| a.name == b.name);
    let mut set = Buffer::with_capacity(&m.heap, groups().count());
    for group in groups() {
        let mut values = Buffer::with_capacity(&m.heap, group.len());
        group.iter().for_each(|attr| values.push(attr.value));
        set.push(Attr::new(group[0].name, combine(group[0].name, values.into_list().into())));
    }
    set.into_sorted_attrs().into()
}

fn function_args(m: &Machine, args: &[Val]) -> Result<Val> {
    if !args[0].is_function() {
        return Err(m.mismatch("a function", args[0]));
    }
    // In Nix this one is written in the language, with a pattern.
    if args[0].as_builtin().is_some_and(|builtin| builtin.name == "derivation") {
        return Ok(m.new_set(&[Attr::new(Sym::OUTPUTS, true)]));
    }
    let pattern = args[0].as_closure().and_then(|closure| closure.lambda().pattern);
    let formals = pattern.map_or(&[][..], |pattern| pattern.formals);
    let mut set = Buffer::with_capacity(&m.heap, formals.len());
    for formal in formals {
        set.push(Attr {
            name: formal.name,
            pos: formal.pos,
            value: formal.default.is_some().into(),
        });
    }
    Ok(set.into_sorted_attrs().into())
}
