//! Values as text: in Nix's syntax here, and as JSON and XML in the modules beside it.

mod grisu;
mod json;
mod shallow;
mod xml;

use hashbrown::HashSet;

use crate::error::Result;
use crate::runtime::Machine;
use crate::syntax::is_identifier;
use crate::value::{Val, View};

impl Machine {
    pub(crate) fn print_strict(&self, value: Val) -> Result<Vec<u8>> {
        self.force_deeply(value)?;
        let mut out = Vec::new();
        self.write_strict(&mut out, value, &mut HashSet::new())?;
        Ok(out)
    }

    fn write_strict(&self, out: &mut Vec<u8>, member: Val, seen: &mut HashSet<Val>) -> Result<()> {
        self.stack.check()?;
        let value = self.force(member)?;
        match value.view() {
            View::Attrs(_) | View::List(_) if is_repeated(member, value, seen) => {
                out.extend("«repeated»".bytes())
            }
            View::Attrs(set) => {
                out.extend(b"{ ");
                for attr in set.alphabetical(&self.symbols) {
                    out.extend(attribute_name(self.name(attr.name)));
                    out.extend(b" = ");
                    self.write_strict(out, attr.value, seen).map_err(|error| error.at(attr.pos))?;
                    out.extend(b"; ");
                }
                out.push(b'}');
            }
            View::List(list) => {
                out.extend(b"[ ");
                for &item in list.items() {
                    self.write_strict(out, item, seen)?;
                    out.push(b' ');
                }
                out.push(b']');
            }
            View::Builtin(builtin) if builtin.name != "derivation" => out.extend(b"<PRIMOP>"),
            View::Partial(partial) if partial.function().as_closure().is_none() => {
                out.extend(b"<PRIMOP-APP>")
            }
            View::Closure(_) | View::Builtin(_) | View::Partial(_) => out.extend(b"<LAMBDA>"),
            _ => write_scalar(out, value),
        }
        Ok(())
    }
}

/// Whether Nix would see this set or list as one that it has printed. It keeps a list of up to two
/// elements inside the member that holds it, so there the member is what counts.
fn is_repeated(member: Val, value: Val, seen: &mut HashSet<Val>) -> bool {
    match value.view() {
        View::Attrs(set) => set.len() > 0 && !seen.insert(value),
        View::List(list) => match list.items().len() {
            0 => false,
            1 | 2 => !seen.insert(member),
            _ => !seen.insert(value),
        },
        _ => false,
    }
}

fn write_scalar(out: &mut Vec<u8>, value: Val) {
    match value.view() {
        View::Bool(true) => out.extend(b"true"),
        View::Bool(false) => out.extend(b"false"),
        View::Int(number) => out.extend(itoa::Buffer::new().format(number).bytes()),
        View::Float(number) => out.extend(float(number).bytes()),
        View::Str(string) => write_quoted(out, string.bytes()),
        View::Path(path) => out.extend(path.bytes()),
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

/// A name, in quotes if it needs them.
pub(crate) fn attribute_name(name: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(name.len() + 2);
    if is_identifier(name) {
        out.extend(name)
    } else {
        write_quoted(&mut out, name)
    }
    out
}

/// A float as C's `%g` writes it: six significant digits, without trailing zeros.
pub(crate) fn float(number: f64) -> String {
    if !number.is_finite() {
        let sign = if number.is_sign_negative() { "-" } else { "" };
        return format!("{sign}{}", if number.is_nan() { "nan" } else { "inf" });
    }
    let trim = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let scientific = format!("{number:.5e}");
    match split_exponent(&scientific) {
        (_, exponent @ -4..6) => trim(&format!("{number:.*}", (5 - exponent) as usize)),
        (mantissa, exponent) => format!("{}e{exponent:+03}", trim(mantissa)),
    }
}

fn split_exponent(scientific: &str) -> (&str, i32) {
    let parts = scientific
        .split_once('e')
        .and_then(|(mantissa, exponent)| Some((mantissa, exponent.parse().ok()?)));
    parts.expect("Rust writes a finite number with an exponent")
}
