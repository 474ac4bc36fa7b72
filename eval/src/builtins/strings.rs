//! The builtins that convert, slice, join and rewrite strings.

use crate::Interpreter;
use crate::error::{Result, bail};
use crate::path;
use crate::runtime::{Coercion, coerce};
use crate::value::Strictness::Strict;
use crate::value::{NixBuiltin, NixString, RawValue, ValueView};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("toString", &[Strict], |interp, args| {
        coerce::to_string(interp, args[0], Coercion::TO_STRING).map(RawValue::from)
    }),
    NixBuiltin::new("stringLength", &[Strict], |interp, args| {
        Ok(RawValue::from_usize(
            coerce::to_string(interp, args[0], Coercion::INTERPOLATE)?.bytes().len(),
        ))
    }),
    NixBuiltin::new("substring", &[Strict, Strict, Strict], substring),
    NixBuiltin::new("concatStringsSep", &[Strict, Strict], concat_strings_sep),
    NixBuiltin::new("replaceStrings", &[Strict, Strict, Strict], replace_strings),
    NixBuiltin::new("baseNameOf", &[Strict], |interp, args| {
        Ok(slice_with_context(
            interp,
            coerce::to_string(interp, args[0], Coercion::KEEP_PATHS)?,
            path::base_name,
        ))
    }),
    NixBuiltin::new("dirOf", &[Strict], dir_of),
];

/// Returns the part of a string that `choose` selects, with the string's whole context.
#[inline(always)]
fn slice_with_context(
    interp: &Interpreter,
    string: NixString,
    choose: impl FnOnce(&[u8]) -> &[u8],
) -> RawValue {
    NixString::new(&interp.heap, choose(string.bytes()))
        .with_context(&interp.heap, string.context())
        .into()
}

/// Implements `substring start length string`.
fn substring(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let Ok(start) = usize::try_from(interp.force_int(args[0])?) else {
        bail!("'substring' cannot start at a negative position")
    };
    // A negative length means the rest of the string.
    let length = usize::try_from(interp.force_int(args[1])?).unwrap_or(usize::MAX);
    let string = coerce::to_string(interp, args[2], Coercion::INTERPOLATE)?;
    Ok(slice_with_context(interp, string, |text| {
        let rest = text.get(start..).unwrap_or_default();
        &rest[..length.min(rest.len())]
    }))
}

fn dir_of(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    match args[0].view() {
        ValueView::Path(file) => Ok(RawValue::path(&interp.heap, path::parent(file.bytes()))),
        _ => Ok(slice_with_context(
            interp,
            coerce::to_string(interp, args[0], Coercion::KEEP_PATHS)?,
            path::parent,
        )),
    }
}

/// Implements `concatStringsSep separator list`.
fn concat_strings_sep(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let separator = interp.force_string(args[0])?;
    let mut text = interp.string_builder();
    text.context.extend_from_slice(separator.context_ids());
    for (index, &item) in interp.force_list_items(args[1])?.iter().enumerate() {
        if index > 0 {
            text.bytes.extend_from_slice(separator.bytes());
        }
        coerce::append(interp, &mut text, item, Coercion::INTERPOLATE)?;
    }
    interp.finish_string(text).map(RawValue::from)
}

/// Implements `replaceStrings`. A replacement is evaluated only if its pattern matches. An empty
/// pattern matches at every position.
fn replace_strings(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let patterns = interp.force_list_items(args[0])?;
    let replacements = interp.force_list_items(args[1])?;
    if patterns.len() != replacements.len() {
        bail!(
            "'replaceStrings' was given {} patterns but {} replacements",
            patterns.len(),
            replacements.len()
        );
    }
    let patterns = patterns
        .iter()
        .map(|&pattern| interp.force_string(pattern).map(NixString::bytes))
        .collect::<Result<Vec<_>>>()?;
    // For each byte, whether some pattern can match at that byte.
    let mut can_start_pattern = [patterns.iter().any(|pattern| pattern.is_empty()); 256];
    for &first in patterns.iter().filter_map(|pattern| pattern.first()) {
        can_start_pattern[first as usize] = true;
    }
    let subject = interp.force_string(args[2])?;
    let mut rest = subject.bytes();
    let mut text = interp.string_builder();
    text.context.extend_from_slice(subject.context_ids());
    loop {
        let (unmatched, others) = rest
            .split_at(rest.iter().take_while(|&&byte| !can_start_pattern[byte as usize]).count());
        text.bytes.extend_from_slice(unmatched);
        rest = others;
        if let Some(index) = patterns.iter().position(|pattern| rest.starts_with(pattern)) {
            text.push(interp.force_string(replacements[index])?)?;
            if !patterns[index].is_empty() {
                rest = &rest[patterns[index].len()..];
                continue;
            }
        }
        let Some(&byte) = rest.split_off_first() else {
            return interp.finish_string(text).map(RawValue::from);
        };
        text.bytes.push(byte);
    }
}
