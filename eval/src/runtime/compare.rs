//! Nix's operators `==` and `<`. The other comparison operators are built from these two.

use crate::Interpreter;
use crate::error::{Result, bail};
use crate::symbol::Symbol;
use crate::value::{Attrs, RawValue, ValueView};

/// Implements `==` on evaluated values.
#[inline(always)]
pub(crate) fn equal(interp: &Interpreter, left: RawValue, right: RawValue) -> Result<bool> {
    if left.is_immediate() && right.is_immediate() {
        return Ok(left == right);
    }
    equal_slow_path(interp, left, right)
}

/// Forces and compares two members of lists or sets. As in Nix, two members that are the same
/// object are always equal, even if they are functions.
#[inline]
pub(crate) fn equal_members(interp: &Interpreter, left: RawValue, right: RawValue) -> Result<bool> {
    let a = interp.force(left)?;
    let b = interp.force(right)?;
    Ok(left == right || equal(interp, a, b)?)
}

#[inline(never)]
fn equal_slow_path(interp: &Interpreter, left: RawValue, right: RawValue) -> Result<bool> {
    if let (Some(a), Some(b)) = (left.as_str(), right.as_str()) {
        return Ok(a.same_text(b));
    }
    Ok(match (left.view(), right.view()) {
        (ValueView::Int(a), ValueView::Int(b)) => a == b,
        (ValueView::Float(a), ValueView::Float(b)) => a == b,
        (ValueView::Int(a), ValueView::Float(b)) | (ValueView::Float(b), ValueView::Int(a)) => {
            a as f64 == b
        }
        (ValueView::Path(a), ValueView::Path(b)) => a.same_text(b),
        (ValueView::List(a), ValueView::List(b)) => {
            a.items().len() == b.items().len() && equal_lists(interp, a.items(), b.items())?
        }
        (ValueView::Attrs(a), ValueView::Attrs(b)) => equal_sets(interp, a, b)?,
        _ => false,
    })
}

/// Compares the items of two lists that have the same length.
#[inline(never)]
fn equal_lists(interp: &Interpreter, left: &[RawValue], right: &[RawValue]) -> Result<bool> {
    interp.stack.check()?;
    for (&a, &b) in left.iter().zip(right) {
        if !equal_members(interp, a, b)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Compares two sets. As in Nix, two derivations are compared only by their `outPath`.
#[inline(never)]
fn equal_sets(interp: &Interpreter, left: Attrs, right: Attrs) -> Result<bool> {
    interp.stack.check()?;
    if interp.is_derivation(left)?
        && interp.is_derivation(right)?
        && let (Some(a), Some(b)) = (left.get(Symbol::OUT_PATH), right.get(Symbol::OUT_PATH))
    {
        return equal_members(interp, a, b);
    }
    if left.len() != right.len() {
        return Ok(false);
    }
    for (a, b) in left.entries().iter().zip(right.entries()) {
        if a.name != b.name || !equal_members(interp, a.value, b.value)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Implements `<` on evaluated values. Lists are compared lexicographically.
#[inline(always)]
pub(crate) fn less_than(interp: &Interpreter, left: RawValue, right: RawValue) -> Result<bool> {
    match (left.as_small_int(), right.as_small_int()) {
        (Some(a), Some(b)) => Ok(a < b),
        _ => less_than_slow_path(interp, left, right),
    }
}

#[inline(never)]
fn less_than_slow_path(interp: &Interpreter, left: RawValue, right: RawValue) -> Result<bool> {
    Ok(match (left.view(), right.view()) {
        (ValueView::Int(a), ValueView::Int(b)) => a < b,
        (ValueView::Float(a), ValueView::Float(b)) => a < b,
        (ValueView::Int(a), ValueView::Float(b)) => (a as f64) < b,
        (ValueView::Float(a), ValueView::Int(b)) => a < b as f64,
        (ValueView::NixString(a), ValueView::NixString(b))
        | (ValueView::Path(a), ValueView::Path(b)) => a.bytes() < b.bytes(),
        (ValueView::List(a), ValueView::List(b)) => {
            interp.stack.check()?;
            for (&a, &b) in a.items().iter().zip(b.items()) {
                if !equal_members(interp, a, b)? {
                    return less_than(interp, interp.force(a)?, interp.force(b)?);
                }
            }
            a.items().len() < b.items().len()
        }
        _ => bail!("cannot compare {} with {}", left.type_description(), right.type_description()),
    })
}
