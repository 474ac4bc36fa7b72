//! Package names and version numbers.

use std::cmp::Ordering;

use bstr::ByteSlice;

use crate::error::Result;
use crate::runtime::Machine;
use crate::symbol::Sym;
use crate::value::{Attr, Buffer, Builtin, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("parseDrvName", "!", parse_drv_name),
    Builtin::new("splitVersion", "!", split_version),
    Builtin::new("compareVersions", "!!", compare_versions),
];

fn parse_drv_name(m: &Machine, args: &[Val]) -> Result<Val> {
    let full = m.plain_string(args[0])?.bytes();
    let dash = full.windows(2).position(|pair| pair[0] == b'-' && !pair[1].is_ascii_alphabetic());
    let (name, version) = dash.map_or((full, &[][..]), |dash| (&full[..dash], &full[dash + 1..]));
    Ok(m.new_set(&[
        Attr::new(Sym::NAME, m.new_string(name)),
        Attr::new(m.intern("version"), m.new_string(version)),
    ]))
}

fn components(version: &[u8]) -> impl Iterator<Item = &[u8]> {
    let parts = version.split(|byte| matches!(byte, b'.' | b'-'));
    parts.flat_map(|part| part.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()))
}

fn split_version(m: &Machine, args: &[Val]) -> Result<Val> {
    let mut list = Buffer::with_capacity(&m.heap, 0);
    components(m.plain_string(args[0])?.bytes())
        .for_each(|component| list.push(m.new_string(component)));
    Ok(list.into_list().into())
}

/// `pre` comes first, then words (the empty one first), then numbers. Digits that overflow 32 bits
/// count as a word, as in Nix.
fn rank(component: &[u8]) -> (bool, Option<i32>, &[u8]) {
    let number = component.to_str().ok().and_then(|digits| digits.parse().ok());
    (component != b"pre", number, if number.is_some() { b"" } else { component })
}

fn compare_versions(m: &Machine, args: &[Val]) -> Result<Val> {
    let mut left = components(m.plain_string(args[0])?.bytes());
    let mut right = components(m.plain_string(args[1])?.bytes());
    let order = std::iter::from_fn(|| match (left.next(), right.next()) {
        (None, None) => None,
        (a, b) => Some(rank(a.unwrap_or_default()).cmp(&rank(b.unwrap_or_default()))),
    })
    .find(|order| order.is_ne());
    Ok(Val::int(&m.heap, order.unwrap_or(Ordering::Equal) as i64))
}
