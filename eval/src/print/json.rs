//! Writes values as JSON. The output matches Nix's byte for byte, because it can be part of a
//! derivation, and store paths then depend on it.

use std::io::Write;

use bstr::ByteSlice;

use super::{grisu, shallow, write_scalar};
use crate::Interpreter;
use crate::error::{Result, ValuePathStep, bail};
use crate::runtime::{Coercion, StringBuilder, coerce, store};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::{Attrs, NixString, RawValue, ValueView};

/// Evaluates a value deeply, and appends its JSON and the context of its strings to `text`.
/// Paths are copied to the store.
pub(crate) fn write_value(
    interp: &Interpreter,
    text: &mut StringBuilder,
    value: RawValue,
) -> Result<()> {
    interp.stack.check()?;
    let value = interp.force(value)?;
    match value.view() {
        ValueView::Null | ValueView::Bool(_) | ValueView::Int(_) => {
            write_scalar(&mut text.bytes, value);
        }
        ValueView::Float(number) => write_float(&mut text.bytes, number),
        ValueView::NixString(string) => write_string(text, string)?,
        ValueView::Path(path) => write_string(text, store::copy_path(interp, path.bytes())?)?,
        ValueView::Attrs(set) => write_set(interp, text, set)?,
        ValueView::List(list) => {
            text.bytes.push(b'[');
            for (index, &item) in list.items().iter().enumerate() {
                if index > 0 {
                    text.bytes.push(b',');
                }
                write_value(interp, text, item)
                    .map_err(|error| error.in_member(ValuePathStep::Index(index), Pos::NONE))?;
            }
            text.bytes.push(b']');
        }
        _ => bail!(
            "cannot convert {} to JSON{}",
            value.type_description(),
            shallow::value_suffix(interp, value)
        ),
    }
    Ok(())
}

/// Writes a set as an object. A set with `__toString` or `outPath` is written as that value
/// instead.
fn write_set(interp: &Interpreter, text: &mut StringBuilder, set: Attrs) -> Result<()> {
    if let Some(string) = coerce::call_to_string(interp, set)? {
        return write_string(text, coerce::to_string(interp, string, Coercion::KEEP_PATHS)?);
    }
    if let Some(attr) = set.find(Symbol::OUT_PATH) {
        return write_value(interp, text, attr.value).map_err(|error| error.at(attr.pos));
    }
    text.bytes.push(b'{');
    for (index, attr) in set.alphabetical(&interp.symbols).enumerate() {
        if index > 0 {
            text.bytes.push(b',');
        }
        write_member(interp, text, attr.name, attr.value)
            .map_err(|error| error.in_member(ValuePathStep::Name(attr.name), attr.pos))?;
    }
    text.bytes.push(b'}');
    Ok(())
}

/// Writes `"name":value`.
pub(crate) fn write_member(
    interp: &Interpreter,
    text: &mut StringBuilder,
    name: Symbol,
    value: RawValue,
) -> Result<()> {
    write_string(text, interp.symbols.string(name))?;
    text.bytes.push(b':');
    write_value(interp, text, value)
}

fn write_string(text: &mut StringBuilder, string: NixString) -> Result<()> {
    let bytes = string.bytes();
    let Ok(valid) = bytes.to_str() else {
        bail!(
            "cannot convert the string {:?} to JSON: it is not valid UTF-8",
            bytes[..bytes.len().min(80)].as_bstr()
        );
    };
    text.check_room(bytes.len())?;
    text.context.extend_from_slice(string.context_ids());
    serde_json::to_writer(&mut text.bytes, valid).expect("writing to memory cannot fail");
    Ok(())
}

/// Writes a float in decimal notation if it is between 1e-4 and 1e15, and otherwise with an
/// exponent. Infinities and NaN become `null`.
fn write_float(out: &mut Vec<u8>, number: f64) {
    if !number.is_finite() {
        out.extend(b"null");
        return;
    }
    if number.is_sign_negative() {
        out.push(b'-');
    }
    let (digits, last_digit_power) =
        if number == 0.0 { (vec![b'0'], 0) } else { grisu::digits(number.abs()) };
    let digits = digits.as_bstr();
    let zeros = |count: i32| "0".repeat(count as usize);
    // The matched number is the position of the decimal point, counted from the first digit.
    let _ = match digits.len() as i32 + last_digit_power {
        1..=15 if last_digit_power >= 0 => write!(out, "{digits}{}.0", zeros(last_digit_power)),
        point @ 1..=15 => {
            write!(out, "{}.{}", &digits[..point as usize], &digits[point as usize..])
        }
        point @ -3..=0 => write!(out, "0.{}{digits}", zeros(-point)),
        point if digits.len() == 1 => write!(out, "{digits}e{:+03}", point - 1),
        point => write!(out, "{}.{}e{:+03}", &digits[..1], &digits[1..], point - 1),
    };
}
