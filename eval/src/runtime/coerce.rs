//! Coerces values to strings and paths, for interpolation, `toString` and derivation attributes.

use std::io::Write;

use bstr::ByteSlice;

use super::{StringBuilder, store};
use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::path;
use crate::print::shallow;
use crate::symbol::Symbol;
use crate::value::{Attrs, NixString, RawValue, ValueView};

/// The rules for one kind of coercion to a string. Strings, paths and sets with `__toString` or
/// `outPath` are always accepted.
#[derive(Clone, Copy)]
pub(crate) struct Coercion {
    /// Whether numbers, Booleans, null and lists are accepted too.
    accepts_more_types: bool,
    /// Whether a path is copied to the store and replaced by its store path.
    copy_paths: bool,
}

impl Coercion {
    /// The coercion of `"${value}"`.
    pub(crate) const INTERPOLATE: Self = Self { accepts_more_types: false, copy_paths: true };
    /// Like [`Self::INTERPOLATE`], but a path is not copied to the store.
    pub(crate) const KEEP_PATHS: Self = Self { accepts_more_types: false, copy_paths: false };
    /// The coercion of `toString`.
    pub(crate) const TO_STRING: Self = Self { accepts_more_types: true, copy_paths: false };
    /// The coercion of a derivation's attributes to environment variables.
    pub(crate) const ENVIRONMENT: Self = Self { accepts_more_types: true, copy_paths: true };
}

/// Forces a value and coerces it to a string.
#[inline]
pub(crate) fn to_string(
    interp: &Interpreter,
    value: RawValue,
    coercion: Coercion,
) -> Result<NixString> {
    let value = interp.force(value)?;
    value.as_str().map_or_else(|| coerce_other(interp, value, coercion), Ok)
}

/// Forces a value, coerces it to a string, and appends the result to `text`.
#[inline]
pub(crate) fn append(
    interp: &Interpreter,
    text: &mut StringBuilder,
    value: RawValue,
    coercion: Coercion,
) -> Result<()> {
    let value = interp.force(value)?;
    match value.as_list() {
        Some(list) if coercion.accepts_more_types => {
            join_with_spaces(interp, text, list.items(), coercion)
        }
        _ => text.push(to_string(interp, value, coercion)?),
    }
}

/// Coerces an evaluated value that is not a string.
fn coerce_other(interp: &Interpreter, value: RawValue, coercion: Coercion) -> Result<NixString> {
    let empty = || interp.symbols.string(Symbol::EMPTY);
    match value.view() {
        ValueView::Path(path) if coercion.copy_paths => store::copy_path(interp, path.bytes()),
        ValueView::Path(path) => Ok(path),
        ValueView::Attrs(set) => {
            interp.stack.check()?;
            let inner = call_to_string(interp, set)?.or(set.get(Symbol::OUT_PATH));
            let string =
                to_string(interp, inner.ok_or_else(|| not_a_string(interp, value))?, coercion);
            // Without `black_box`, the recursion becomes a loop that uses no stack, so a cyclic
            // `outPath` would never fail the stack check.
            std::hint::black_box(string)
        }
        _ if !coercion.accepts_more_types => Err(not_a_string(interp, value)),
        ValueView::Null | ValueView::Bool(false) => Ok(empty()),
        ValueView::Bool(true) => Ok(NixString::new(&interp.heap, b"1")),
        ValueView::Int(number) => {
            Ok(NixString::new(&interp.heap, itoa::Buffer::new().format(number).as_bytes()))
        }
        ValueView::Float(number) => {
            let mut text = interp.string_builder();
            let _ = if number.is_nan() {
                write!(text.bytes, "{}", crate::print::format_float(number))
            } else {
                write!(text.bytes, "{number:.6}")
            };
            interp.finish_string(text)
        }
        ValueView::List(list) => {
            let mut text = interp.string_builder();
            join_with_spaces(interp, &mut text, list.items(), coercion)?;
            interp.finish_string(text)
        }
        _ => Err(not_a_string(interp, value)),
    }
}

fn join_with_spaces(
    interp: &Interpreter,
    text: &mut StringBuilder,
    items: &[RawValue],
    coercion: Coercion,
) -> Result<()> {
    interp.stack.check()?;
    for (index, &item) in items.iter().enumerate() {
        let item = interp.force(item)?;
        append(interp, text, item, coercion)?;
        // As in Nix, no space follows an empty list.
        if index + 1 < items.len() && item.as_list().is_none_or(|list| !list.items().is_empty()) {
            text.bytes.push(b' ');
        }
    }
    Ok(())
}

/// Calls the set's `__toString`, if it has one.
pub(crate) fn call_to_string(interp: &Interpreter, set: Attrs) -> Result<Option<RawValue>> {
    set.get(Symbol::TO_STRING).map(|function| interp.call(function, [set.into()])).transpose()
}

/// Coerces a value to a normalised absolute path. The result keeps the context of the string
/// that it came from.
pub(crate) fn to_path(interp: &Interpreter, value: RawValue) -> Result<NixString> {
    let string = to_string(interp, value, Coercion::KEEP_PATHS)?;
    if !string.bytes().starts_with(b"/") {
        bail!("the string '{}' is not an absolute path", string.bytes().as_bstr());
    }
    Ok(NixString::new(&interp.heap, &path::normalize(string.bytes()))
        .with_context(&interp.heap, string.context()))
}

#[cold]
fn not_a_string(interp: &Interpreter, value: RawValue) -> Error {
    let convertible = matches!(
        value.view(),
        ValueView::Int(_) | ValueView::Float(_) | ValueView::Bool(_) | ValueView::List(_)
    );
    let hint =
        if convertible { Some("convert the value with 'toString'".to_owned()) } else { None };
    Error::new(format!(
        "cannot coerce {} to a string{}",
        value.type_description(),
        shallow::value_suffix(interp, value)
    ))
    .hint(hint)
}
