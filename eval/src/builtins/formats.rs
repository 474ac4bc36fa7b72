//! The builtins that convert values to and from JSON, to XML, and from TOML. The parsing is here,
//! and the `print` module does the writing.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use std::borrow::Cow;
use std::fmt;

use bstr::ByteSlice;
use serde::de::{self, DeserializeSeed};
use toml::de::{DeTable, DeValue};

use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::print::{json, xml};
use crate::value::Strictness::Strict;
use crate::value::{Attr, HeapBuffer, NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("toJSON", &[Strict], to_json),
    NixBuiltin::new("toXML", &[Strict], |interp, args| {
        interp.finish_string(xml::render(interp, args[0])?).map(RawValue::from)
    }),
    NixBuiltin::new("fromJSON", &[Strict], from_json),
    NixBuiltin::new("fromTOML", &[Strict], from_toml),
];

/// The deepest nesting that `fromJSON` accepts. serde_json rescans the text for each level that an
/// error passes through, so without a limit an error could take quadratic time.
const MAX_JSON_DEPTH: usize = 10_000;
const NUL_BYTE: &str = "a string cannot contain a NUL byte";

fn to_json(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let mut text = interp.string_builder();
    json::write_value(interp, &mut text, args[0])?;
    interp.finish_string(text).map(RawValue::from)
}

fn from_json(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let text = &*without_negative_zeros(interp.force_string_no_context(args[0])?.bytes());
    let mut reader =
        serde_json::Deserializer::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text));
    reader.disable_recursion_limit();
    let value = JsonVisitor { interp, depth: 0 }
        .deserialize(&mut reader)
        .and_then(|value| reader.end().map(|()| value));
    value.map_err(|error| Error::new(format!("invalid JSON: {error}")))
}

/// Replaces the sign of each number `-0` with a space. Nix reads `-0` as an integer, but serde_json
/// would read it as a float.
fn without_negative_zeros(json: &[u8]) -> Cow<'_, [u8]> {
    let mut text = Cow::Borrowed(json);
    let mut in_string = false;
    let mut scanned = 0;
    for sign in json.find_iter("-0") {
        let starts_value = json[..sign].last().is_none_or(|byte| b"[,: \t\r\n".contains(byte));
        if !starts_value || matches!(json.get(sign + 2), Some(b'.' | b'e' | b'E')) {
            continue;
        }
        while scanned < sign {
            in_string ^= json[scanned] == b'"';
            scanned += if json[scanned] == b'\\' { 2 } else { 1 };
        }
        if !in_string {
            text.to_mut()[sign] = b' ';
        }
    }
    text
}

/// Builds Nix values directly from the JSON parser's events.
#[derive(Clone, Copy)]
struct JsonVisitor<'a> {
    interp: &'a Interpreter,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for JsonVisitor<'_> {
    type Value = RawValue;

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<RawValue, D::Error> {
        if self.depth > MAX_JSON_DEPTH || self.interp.stack.check().is_err() {
            return Err(de::Error::custom("arrays and objects are nested too deeply"));
        }
        reader.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> de::Visitor<'de> for JsonVisitor<'_> {
    type Value = RawValue;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<RawValue, E> {
        Ok(RawValue::NULL)
    }

    fn visit_bool<E>(self, boolean: bool) -> Result<RawValue, E> {
        Ok(boolean.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<RawValue, E> {
        Ok(RawValue::int(&self.interp.heap, number))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<RawValue, E> {
        let number = i64::try_from(number)
            .map_err(|_| E::custom(format!("the integer {number} is out of range")))?;
        self.visit_i64(number)
    }

    fn visit_f64<E>(self, number: f64) -> Result<RawValue, E> {
        Ok(RawValue::float(&self.interp.heap, number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<RawValue, E> {
        if text.contains('\0') {
            Err(E::custom(NUL_BYTE))
        } else {
            Ok(self.interp.new_string(text))
        }
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<RawValue, A::Error> {
        let mut list = HeapBuffer::with_capacity(&self.interp.heap, 0);
        while let Some(item) = items.next_element_seed(self)? {
            list.push(item);
        }
        Ok(list.into_list().into())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut members: A) -> Result<RawValue, A::Error> {
        let mut set = HeapBuffer::with_capacity(&self.interp.heap, 0);
        while let Some((name, value)) = members.next_entry_seed(self, self)? {
            set.push(Attr::new(self.interp.force_symbol(name).map_err(de::Error::custom)?, value));
        }
        // If two members have the same name, the last one must win, but `into_attrs` keeps the
        // first.
        set.reverse();
        Ok(set.into_attrs().into())
    }
}

fn from_toml(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let Ok(text) = interp.force_string_no_context(args[0])?.bytes().to_str() else {
        bail!("invalid TOML: the text is not UTF-8")
    };
    let table = DeTable::parse(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        Error::new(format!(
            "invalid TOML: {} at line {}",
            error.message(),
            1 + before.find_iter("\n").count()
        ))
    })?;
    toml_value(interp, &DeValue::Table(table.into_inner()))
}

fn toml_value(interp: &Interpreter, value: &DeValue) -> Result<RawValue> {
    interp.stack.check()?;
    let reject_nul =
        |text: &str| if text.contains('\0') { Err(Error::new(NUL_BYTE)) } else { Ok(()) };
    Ok(match value {
        DeValue::Boolean(boolean) => (*boolean).into(),
        DeValue::String(text) => {
            reject_nul(text)?;
            interp.new_string(&**text)
        }
        DeValue::Integer(number) => match i64::from_str_radix(number.as_str(), number.radix()) {
            Ok(number) => RawValue::int(&interp.heap, number),
            Err(_) => bail!("invalid TOML: the integer {number} is out of range"),
        },
        DeValue::Float(number) => match number.as_str().parse() {
            Ok(number) => RawValue::float(&interp.heap, number),
            Err(_) => bail!("invalid TOML: '{number}' is not a float"),
        },
        DeValue::Datetime(time) => {
            bail!("cannot read the TOML date or time {time}: Nix has no such type")
        }
        DeValue::Array(items) => {
            let mut list = HeapBuffer::with_capacity(&interp.heap, items.len());
            for item in items.iter() {
                list.push(toml_value(interp, item.get_ref())?);
            }
            list.into_list().into()
        }
        DeValue::Table(table) => {
            let mut set = HeapBuffer::with_capacity(&interp.heap, table.len());
            for (name, member) in table {
                reject_nul(name.get_ref())?;
                set.push(Attr::new(
                    interp.intern(name.get_ref()),
                    toml_value(interp, member.get_ref())?,
                ));
            }
            set.into_attrs().into()
        }
    })
}
