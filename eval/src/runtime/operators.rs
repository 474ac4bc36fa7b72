//! The slow paths of the arithmetic operators, `+` on strings and paths, and list concatenation.
//! Compiled code handles small integers itself, and calls these functions for everything else.

use super::{Coercion, coerce};
use crate::Interpreter;
use crate::error::{Result, bail};
use crate::value::{List, MAX_STRING_LENGTH, NixString, RawValue, ValueView};

/// One of the operators `+`, `-`, `*` and `/`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Arithmetic {
    /// Returns `None` on overflow or on division by zero.
    #[inline(always)]
    pub(crate) fn on_integers(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b),
        }
    }

    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
        }
    }

    fn operator_character(self) -> char {
        ['+', '-', '*', '/'][self as usize]
    }
}

/// Applies `+`, `-`, `*` or `/` to evaluated values. `+` also concatenates strings and paths.
#[inline(never)]
pub(crate) fn infix_arithmetic(
    interp: &Interpreter,
    operator: Arithmetic,
    left: RawValue,
    right: RawValue,
) -> Result<RawValue> {
    if operator != Arithmetic::Add {
        return arithmetic(interp, operator, left, right);
    }
    // Two strings need no `string_builder` unless their contexts must be merged.
    if let (Some(a), Some(b)) = (left.as_str(), right.as_str())
        && (a.context().is_none() || b.context().is_none())
        && a.bytes().len() + b.bytes().len() <= MAX_STRING_LENGTH
    {
        let joined = NixString::joined(&interp.heap, &[a.bytes(), b.bytes()]);
        return Ok(joined.with_context(&interp.heap, a.context().or(b.context())).into());
    }
    add(interp, left, right)
}

/// Implements `+` in general. The type of the left operand decides the type of the result.
#[inline(never)]
fn add(interp: &Interpreter, left: RawValue, right: RawValue) -> Result<RawValue> {
    let is_number =
        |value: RawValue| matches!(value.view(), ValueView::Int(_) | ValueView::Float(_));
    if is_number(left) {
        if !is_number(right) {
            bail!("cannot add {} to {}", right.type_description(), left.type_description());
        }
        return arithmetic(interp, Arithmetic::Add, left, right);
    }
    let coercion =
        if left.as_str().is_some() { Coercion::INTERPOLATE } else { Coercion::KEEP_PATHS };
    let mut text = interp.string_builder();
    coerce::append(interp, &mut text, left, coercion)?;
    coerce::append(interp, &mut text, right, coercion)?;
    match left.view() {
        ValueView::Path(_) => interp.finish_path(text),
        _ => interp.finish_string(text).map(RawValue::from),
    }
}

/// Applies an operator to evaluated values, which must be numbers.
pub(crate) fn arithmetic(
    interp: &Interpreter,
    operator: Arithmetic,
    left: RawValue,
    right: RawValue,
) -> Result<RawValue> {
    let a = interp.force_number(left)?;
    let b = interp.force_number(right)?;
    if operator == Arithmetic::Divide && b == 0.0 {
        bail!("division by zero");
    }
    let (ValueView::Int(a), ValueView::Int(b)) = (left.view(), right.view()) else {
        return Ok(RawValue::float(&interp.heap, operator.on_floats(a, b)));
    };
    match operator.on_integers(a, b) {
        Some(result) => Ok(RawValue::int(&interp.heap, result)),
        None => bail!("integer overflow in {a} {} {b}", operator.operator_character()),
    }
}

/// Concatenates lists. If all items are in one of them, that list is returned without a copy.
pub(crate) fn concatenate(interp: &Interpreter, lists: &[List]) -> Result<RawValue> {
    let length: usize = lists.iter().map(|list| list.items().len()).sum();
    if let Some(&only) = lists.iter().find(|list| list.items().len() == length) {
        return Ok(only.into());
    }
    let mut joined = interp.list_buffer(length)?;
    for list in lists {
        joined.extend(list.items());
    }
    Ok(joined.into_list().into())
}
