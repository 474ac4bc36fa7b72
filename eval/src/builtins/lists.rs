//! The builtins that work on lists.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use hashbrown::HashMap;

use crate::Interpreter;
use crate::error::{Result, bail};
use crate::runtime::{compare, operators};
use crate::symbol::Symbol;
use crate::value::Strictness::{Lazy, Strict};
use crate::value::{Attr, HeapBuffer, List, NixBuiltin, RawValue, ValueView};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("length", &[Strict], |interp, args| {
        Ok(RawValue::from_usize(interp.force_list_items(args[0])?.len()))
    }),
    NixBuiltin::new("head", &[Strict], head),
    NixBuiltin::new("tail", &[Strict], tail),
    NixBuiltin::new("elemAt", &[Strict, Strict], elem_at),
    NixBuiltin::new("elem", &[Lazy, Strict], elem),
    NixBuiltin::new("map", &[Lazy, Strict], map),
    NixBuiltin::new("genList", &[Lazy, Strict], gen_list),
    NixBuiltin::new("filter", &[Lazy, Strict], filter),
    NixBuiltin::new("partition", &[Strict, Strict], partition),
    NixBuiltin::new("all", &[Strict, Strict], |interp, args| {
        Ok((!any_result_is(interp, args, false)?).into())
    }),
    NixBuiltin::new("any", &[Strict, Strict], |interp, args| {
        Ok(any_result_is(interp, args, true)?.into())
    }),
    NixBuiltin::new("foldl'", &[Strict, Lazy, Strict], foldl_strict),
    NixBuiltin::new("concatLists", &[Strict], |interp, args| concatenate(interp, args[0], Ok)),
    NixBuiltin::new("concatMap", &[Strict, Strict], concat_map),
    NixBuiltin::new("sort", &[Lazy, Strict], sort),
    NixBuiltin::new("genericClosure", &[Strict], generic_closure),
];

fn head(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let Some(&first) = interp.force_list_items(args[0])?.first() else {
        bail!("'head' was called on an empty list")
    };
    interp.force(first)
}

fn tail(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let [_, rest @ ..] = interp.force_list_items(args[0])? else {
        bail!("'tail' was called on an empty list")
    };
    Ok(List::new(&interp.heap, rest).into())
}

/// Implements `elemAt list index`.
fn elem_at(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let items = interp.force_list_items(args[0])?;
    let index = interp.force_int(args[1])?;
    match usize::try_from(index).ok().and_then(|index| items.get(index)) {
        Some(&item) => interp.force(item),
        None => bail!("index {index} is out of range for a list of {}", items.len()),
    }
}

/// Implements `elem value list`.
fn elem(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    for &item in interp.force_list_items(args[1])? {
        if compare::equal_members(interp, args[0], item)? {
            return Ok(RawValue::TRUE);
        }
    }
    Ok(RawValue::FALSE)
}

/// Implements `map function list`. Each item of the result is a thunk.
fn map(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let items = interp.force_list_items(args[1])?;
    if items.is_empty() {
        return Ok(args[1]);
    }
    let function = interp.force_function(args[0])?;
    let mut mapped = HeapBuffer::with_capacity(&interp.heap, items.len());
    for &item in items {
        mapped.push(RawValue::call_thunk(&interp.heap, function, item));
    }
    Ok(mapped.into_list().into())
}

/// Implements `genList function length`. Each item of the result is a thunk.
fn gen_list(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let length = interp.force_int(args[1])?;
    let Ok(length) = usize::try_from(length) else {
        bail!("cannot make a list of {length} elements")
    };
    let function = interp.force_function(args[0])?;
    let mut list = interp.list_buffer(length)?;
    for index in 0..length {
        list.push(RawValue::call_thunk(&interp.heap, function, RawValue::from_usize(index)));
    }
    Ok(list.into_list().into())
}

fn filter(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let items = interp.force_list_items(args[1])?;
    if items.is_empty() {
        return Ok(args[1]);
    }
    let function = interp.force_function(args[0])?;
    let mut kept = HeapBuffer::with_capacity(&interp.heap, items.len());
    for &item in items {
        if interp.force_bool(interp.call(function, [item])?)? {
            kept.push(item);
        }
    }
    Ok(if kept.len() == items.len() { args[1] } else { kept.into_list().into() })
}

fn partition(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let function = interp.force_function(args[0])?;
    let mut right = HeapBuffer::with_capacity(&interp.heap, 0);
    let mut wrong = HeapBuffer::with_capacity(&interp.heap, 0);
    for &item in interp.force_list_items(args[1])? {
        interp.force(item)?;
        if interp.force_bool(interp.call(function, [item])?)? {
            right.push(item);
        } else {
            wrong.push(item);
        }
    }
    Ok(interp.new_set(&[
        Attr::new(Symbol::RIGHT, right.into_list()),
        Attr::new(Symbol::WRONG, wrong.into_list()),
    ]))
}

/// Whether the predicate `args[0]` returns `wanted` for any item of the list `args[1]`.
#[inline(always)]
fn any_result_is(interp: &Interpreter, args: &[RawValue], wanted: bool) -> Result<bool> {
    let function = interp.force_function(args[0])?;
    for &item in interp.force_list_items(args[1])? {
        if interp.force_bool(interp.call(function, [item])?)? == wanted {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Implements `foldl' function initial list`.
fn foldl_strict(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let function = interp.force_function(args[0])?;
    let mut accumulator = args[1];
    for &item in interp.force_list_items(args[2])? {
        accumulator = interp.call(function, [accumulator, item])?;
    }
    interp.force(accumulator)
}

fn concat_map(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let function = interp.force_function(args[0])?;
    concatenate(interp, args[1], |item| interp.call(function, [item]))
}

/// Maps each item of `list` to a list with `to_list`, and concatenates the results.
#[inline(always)]
fn concatenate(
    interp: &Interpreter,
    list: RawValue,
    to_list: impl Fn(RawValue) -> Result<RawValue>,
) -> Result<RawValue> {
    let items = interp.force_list_items(list)?;
    let mut lists = HeapBuffer::with_capacity(&interp.heap, items.len());
    for &item in items {
        lists.push(interp.force_list(to_list(item)?)?);
    }
    operators::concatenate(interp, &lists)
}

/// Implements `sort comesBefore list`.
fn sort(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let items = interp.force_list_items(args[1])?;
    if items.is_empty() {
        return Ok(args[1]);
    }
    let function = interp.force_function(args[0])?;
    // The garbage collector does not scan these vectors, but every value in them is reachable from
    // the argument list.
    let mut sorted = Vec::with_capacity(items.len());
    let mut scratch = Vec::new();
    for &item in items {
        // Strings, small integers, Booleans and null replace their thunks, because going through a
        // thunk would cost each comparison a cache miss. Other types keep their thunk, because its
        // address matters: `==` and `«repeated»` in printed output both check whether two list
        // items are the same object.
        let value = interp.force(item)?;
        sorted.push(if value.is_immediate() || value.as_str().is_some() { value } else { item });
    }
    if function.as_builtin().is_some_and(|builtin| builtin.name == "lessThan") {
        merge_sort(&mut sorted, &mut scratch, &|a, b| {
            compare::less_than(interp, interp.force(a)?, interp.force(b)?)
        })?;
    } else {
        merge_sort(&mut sorted, &mut scratch, &|a, b| {
            interp.force_bool(interp.call(function, [a, b])?)
        })?;
    }
    Ok(List::new(&interp.heap, &sorted).into())
}

/// A stable sort. Unlike the standard library's, it accepts a comparison that fails or is
/// inconsistent.
fn merge_sort(
    items: &mut [RawValue],
    scratch: &mut Vec<RawValue>,
    comes_before: &impl Fn(RawValue, RawValue) -> Result<bool>,
) -> Result<()> {
    if items.len() < 2 {
        return Ok(());
    }
    let middle = items.len() / 2;
    merge_sort(&mut items[..middle], scratch, comes_before)?;
    merge_sort(&mut items[middle..], scratch, comes_before)?;
    scratch.clear();
    scratch.extend_from_slice(&items[..middle]);
    let mut right = middle;
    let mut next = 0;
    for &left in scratch.iter() {
        while right < items.len() && comes_before(items[right], left)? {
            items[next] = items[right];
            right += 1;
            next += 1;
        }
        items[next] = left;
        next += 1;
    }
    Ok(())
}

/// Implements `genericClosure` as a breadth-first search.
fn generic_closure(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let set = interp.force_attrs(args[0])?;
    let start = interp.force_list(interp.required_attr(set, interp.intern("startSet"))?)?;
    if start.items().is_empty() {
        return Ok(start.into());
    }
    let operator = interp.force_function(interp.required_attr(set, interp.intern("operator"))?)?;
    // The garbage collector does not scan `seen`, but each key in it belongs to a member of
    // `found`.
    let mut seen: HashMap<KeyDigest, Vec<RawValue>> = HashMap::new();
    let mut found = HeapBuffer::with_capacity(&interp.heap, 0);
    let mut level = start;
    let mut first_key = None;
    while !level.items().is_empty() {
        let mut next = HeapBuffer::with_capacity(&interp.heap, 0);
        for &member in level.items() {
            let key =
                interp.force(interp.required_attr(interp.force_attrs(member)?, Symbol::KEY)?)?;
            // Nix keeps the keys in an ordered set, and so fails on keys that cannot be compared.
            // This comparison reproduces that failure.
            if let Some(first) = first_key {
                compare::less_than(interp, key, first)?;
            } else {
                first_key = Some(key);
            }
            let same_digest = seen.entry(KeyDigest::of(interp, key)?).or_default();
            if contains_equal(interp, same_digest, key)? {
                continue;
            }
            same_digest.push(key);
            found.push(member);
            for &successor in interp.force_list_items(interp.call(operator, [member])?)? {
                interp.force(successor)?;
                next.push(successor);
            }
        }
        level = next.into_list();
    }
    Ok(found.into_list().into())
}

fn contains_equal(interp: &Interpreter, keys: &[RawValue], key: RawValue) -> Result<bool> {
    for &other in keys {
        if compare::equal(interp, key, other)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A hashable summary of a `genericClosure` key. Equal keys have equal digests.
#[derive(PartialEq, Eq, Hash)]
enum KeyDigest {
    Number(u64),
    Text(&'static [u8]),
    List(Vec<KeyDigest>),
    Other,
}

impl KeyDigest {
    fn of(interp: &Interpreter, key: RawValue) -> Result<Self> {
        interp.stack.check()?;
        Ok(match interp.force(key)?.view() {
            ValueView::Int(number) => Self::Number((number as f64).to_bits()),
            // Adding zero turns -0 into 0.
            ValueView::Float(number) => Self::Number((number + 0.0).to_bits()),
            ValueView::NixString(text) | ValueView::Path(text) => Self::Text(text.bytes()),
            ValueView::List(list) => Self::List(
                list.items().iter().map(|&item| Self::of(interp, item)).collect::<Result<_>>()?,
            ),
            _ => Self::Other,
        })
    }
}
