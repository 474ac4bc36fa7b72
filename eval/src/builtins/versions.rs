//! The builtins that split package names and compare version numbers.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use std::cmp::Ordering;

use bstr::ByteSlice;

use crate::Interpreter;
use crate::error::Result;
use crate::symbol::Symbol;
use crate::value::Strictness::Strict;
use crate::value::{Attr, HeapBuffer, NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("parseDrvName", &[Strict], parse_drv_name),
    NixBuiltin::new("splitVersion", &[Strict], split_version),
    NixBuiltin::new("compareVersions", &[Strict, Strict], compare_versions),
];

/// Splits a name at the first dash that is followed by something other than a letter.
fn parse_drv_name(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let full = interp.force_string_no_context(args[0])?.bytes();
    let dash = full.windows(2).position(|pair| pair[0] == b'-' && !pair[1].is_ascii_alphabetic());
    let (name, version) = dash.map_or((full, &[][..]), |dash| (&full[..dash], &full[dash + 1..]));
    Ok(interp.new_set(&[
        Attr::new(Symbol::NAME, interp.new_string(name)),
        Attr::new(interp.intern("version"), interp.new_string(version)),
    ]))
}

/// Splits a version at dots and dashes, and wherever digits meet other characters.
fn components(version: &[u8]) -> impl Iterator<Item = &[u8]> {
    let parts = version.split(|byte| matches!(byte, b'.' | b'-'));
    parts.flat_map(|part| part.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()))
}

fn split_version(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let mut list = HeapBuffer::with_capacity(&interp.heap, 0);
    for component in components(interp.force_string_no_context(args[0])?.bytes()) {
        list.push(interp.new_string(component));
    }
    Ok(list.into_list().into())
}

/// Returns the sort key of a version's component. `pre` sorts first, then the empty component, then
/// other words, and then numbers. As in Nix, digits that overflow 32 bits count as a word.
fn sort_key(component: &[u8]) -> (bool, Option<i32>, &[u8]) {
    let number = component.to_str().ok().and_then(|digits| digits.parse().ok());
    (component != b"pre", number, if number.is_some() { b"" } else { component })
}

fn compare_versions(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let mut left = components(interp.force_string_no_context(args[0])?.bytes());
    let mut right = components(interp.force_string_no_context(args[1])?.bytes());
    let order = loop {
        let (a, b) = match (left.next(), right.next()) {
            (None, None) => break Ordering::Equal,
            pair => pair,
        };
        // The shorter version is padded with empty components.
        let order = sort_key(a.unwrap_or_default()).cmp(&sort_key(b.unwrap_or_default()));
        if order.is_ne() {
            break order;
        }
    };
    Ok(RawValue::int(&interp.heap, order as i64))
}
