//! Prints values in Nix's syntax, exactly as `nix-instantiate --eval --strict` does. The submodules
//! print JSON, XML and an abbreviated form for people.

mod grisu;
pub(crate) mod json;
pub(crate) mod shallow;
pub(crate) mod xml;

use hashbrown::HashSet;

use crate::Interpreter;
use crate::error::Result;
use crate::syntax::is_identifier;
use crate::value::{RawValue, ValueView};

/// Evaluates a value deeply, and prints it.
pub(crate) fn to_nix_syntax(interp: &Interpreter, value: RawValue) -> Result<Vec<u8>> {
    interp.force_deeply(value)?;
    let mut out = Vec::new();
    write_strict(interp, &mut out, value, &mut HashSet::new())?;
    Ok(out)
}

/// Prints `member`, which may be a finished thunk. `seen` holds the sets and lists that were
/// already printed.
fn write_strict(
    interp: &Interpreter,
    out: &mut Vec<u8>,
    member: RawValue,
    seen: &mut HashSet<RawValue>,
) -> Result<()> {
    interp.stack.check()?;
    let value = interp.force(member)?;
    match value.view() {
        ValueView::Attrs(_) | ValueView::List(_) if is_repeated(member, value, seen) => {
            out.extend("«repeated»".bytes());
        }
        ValueView::Attrs(set) => {
            out.extend(b"{ ");
            for attr in set.alphabetical(&interp.symbols) {
                out.extend(attribute_name(interp.symbol_text(attr.name)));
                out.extend(b" = ");
                write_strict(interp, out, attr.value, seen).map_err(|error| error.at(attr.pos))?;
                out.extend(b"; ");
            }
            out.push(b'}');
        }
        ValueView::List(list) => {
            out.extend(b"[ ");
            for &item in list.items() {
                write_strict(interp, out, item, seen)?;
                out.push(b' ');
            }
            out.push(b']');
        }
        // Nix implements `derivation` in the Nix language, so it prints as a lambda.
        ValueView::Builtin(builtin) if builtin.name != "derivation" => out.extend(b"<PRIMOP>"),
        ValueView::PartialCall(partial) if partial.function().as_closure().is_none() => {
            out.extend(b"<PRIMOP-APP>");
        }
        ValueView::Closure(_) | ValueView::Builtin(_) | ValueView::PartialCall(_) => {
            out.extend(b"<LAMBDA>");
        }
        _ => write_scalar(out, value),
    }
    Ok(())
}

/// Records a set or list in `seen`, and returns whether Nix would print it as `«repeated»`.
///
/// `value` is the result of forcing `member`. Nix detects a repeat by the address of the list's
/// items. It stores up to two items inline, in the attribute or list element that holds the list,
/// so a short list is identified by `member` and not by `value`.
fn is_repeated(member: RawValue, value: RawValue, seen: &mut HashSet<RawValue>) -> bool {
    match value.view() {
        ValueView::Attrs(set) => set.len() > 0 && !seen.insert(value),
        ValueView::List(list) => match list.items().len() {
            0 => false,
            1 | 2 => !seen.insert(member),
            _ => !seen.insert(value),
        },
        _ => false,
    }
}

/// Prints an evaluated value that is not a set, a list or a function.
fn write_scalar(out: &mut Vec<u8>, value: RawValue) {
    match value.view() {
        ValueView::Bool(true) => out.extend(b"true"),
        ValueView::Bool(false) => out.extend(b"false"),
        ValueView::Int(number) => out.extend(itoa::Buffer::new().format(number).bytes()),
        ValueView::Float(number) => out.extend(format_float(number).bytes()),
        ValueView::NixString(string) => write_quoted(out, string.bytes()),
        ValueView::Path(path) => out.extend(path.bytes()),
        _ => out.extend(b"null"),
    }
}

fn write_quoted(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    for (index, &byte) in text.iter().enumerate() {
        match byte {
            b'"' | b'\\' => out.extend([b'\\', byte]),
            b'\n' => out.extend(b"\\n"),
            b'\r' => out.extend(b"\\r"),
            b'\t' => out.extend(b"\\t"),
            b'$' if text.get(index + 1) == Some(&b'{') => out.extend(b"\\$"),
            _ => out.push(byte),
        }
    }
    out.push(b'"');
}

/// Returns an attribute name as Nix source text, in quotes if it needs them.
pub(crate) fn attribute_name(name: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(name.len() + 2);
    if is_identifier(name) {
        out.extend(name);
    } else {
        write_quoted(&mut out, name);
    }
    out
}

/// Formats a float as C's `%g` does: six significant digits, without trailing zeros.
pub(crate) fn format_float(number: f64) -> String {
    if !number.is_finite() {
        let sign = if number.is_sign_negative() { "-" } else { "" };
        return format!("{sign}{}", if number.is_nan() { "nan" } else { "inf" });
    }
    let trim = |digits: &str| {
        if digits.contains('.') {
            digits.trim_end_matches('0').trim_end_matches('.').to_owned()
        } else {
            digits.to_owned()
        }
    };
    let scientific = format!("{number:.5e}");
    match split_exponent(&scientific) {
        (_, exponent @ -4..6) => trim(&format!("{number:.*}", (5 - exponent) as usize)),
        (mantissa, exponent) => format!("{}e{exponent:+03}", trim(mantissa)),
    }
}

/// Splits a number in scientific notation into its mantissa and its exponent.
fn split_exponent(scientific: &str) -> (&str, i32) {
    let parts = scientific
        .split_once('e')
        .and_then(|(mantissa, exponent)| Some((mantissa, exponent.parse().ok()?)));
    parts.expect("Rust writes a finite number with an exponent")
}
