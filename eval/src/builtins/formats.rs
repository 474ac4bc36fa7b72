//! JSON, TOML and XML.

use std::borrow::Cow;
use std::fmt;

use bstr::ByteSlice;
use serde::de::{self, DeserializeSeed};
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result, bail};
use crate::runtime::Machine;
use crate::value::{Attr, Buffer, Builtin, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("toJSON", "!", to_json),
    Builtin::new("toXML", "!", |m, args| m.finish(m.xml(args[0])?).map(Val::from)),
    Builtin::new("fromJSON", "!", from_json),
    Builtin::new("fromTOML", "!", from_toml),
];

/// The parser rescans the text for each level that an error leaves, so depth must be bounded.
const MAX_JSON_DEPTH: usize = 10_000;
const NUL_BYTE: &str = "a string cannot contain a NUL byte";

fn to_json(m: &Machine, args: &[Val]) -> Result<Val> {
    let mut text = m.text();
    m.write_json(&mut text, args[0])?;
    m.finish(text).map(Val::from)
}

fn from_json(m: &Machine, args: &[Val]) -> Result<Val> {
    let text = &*without_negative_zeros(m.plain_string(args[0])?.bytes());
    let mut reader =
        serde_json::Deserializer::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text));
    reader.disable_recursion_limit();
    let value = Json { m, depth: 0 }
        .deserialize(&mut reader)
        .and_then(|value| reader.end().map(|()| value));
    value.map_err(|error| Error::new(format!("invalid JSON: {error}")))
}

/// Nix reads `-0` as an integer, and the parser here as a float, so this blanks the sign.
fn without_negative_zeros(json: &[u8]) -> Cow<'_, [u8]> {
    let (mut text, mut in_string, mut scanned) = (Cow::Borrowed(json), false, 0);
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

/// Builds values straight from the JSON parser's events.
#[derive(Clone, Copy)]
struct Json<'a> {
    m: &'a Machine,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for Json<'_> {
    type Value = Val;

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<Val, D::Error> {
        if self.depth > MAX_JSON_DEPTH || self.m.stack.check().is_err() {
            return Err(de::Error::custom("it is nested too deeply"));
        }
        reader.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> de::Visitor<'de> for Json<'_> {
    type Value = Val;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Val, E> {
        Ok(Val::NULL)
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Val, E> {
        Ok(truth.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Val, E> {
        Ok(Val::int(&self.m.heap, number))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Val, E> {
        self.visit_i64(
            number
                .try_into()
                .map_err(|_| E::custom(format!("the integer {number} is out of range")))?,
        )
    }

    fn visit_f64<E>(self, number: f64) -> Result<Val, E> {
        Ok(Val::float(&self.m.heap, number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Val, E> {
        if text.contains('\0') { Err(E::custom(NUL_BYTE)) } else { Ok(self.m.new_string(text)) }
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Val, A::Error> {
        let mut list = Buffer::with_capacity(&self.m.heap, 0);
        while let Some(item) = items.next_element_seed(self)? {
            list.push(item);
        }
        Ok(list.into_list().into())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut members: A) -> Result<Val, A::Error> {
        let mut set = Buffer::with_capacity(&self.m.heap, 0);
        while let Some((name, value)) = members.next_entry_seed(self, self)? {
            set.push(Attr::new(self.m.name_of(name).map_err(de::Error::custom)?, value));
        }
        // Of two members with one name, the last wins.
        set.reverse();
        Ok(set.into_attrs().into())
    }
}

fn from_toml(m: &Machine, args: &[Val]) -> Result<Val> {
    let Ok(text) = m.plain_string(args[0])?.bytes().to_str() else {
        bail!("invalid TOML: it is not UTF-8")
    };
    let table = DeTable::parse(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        Error::new(format!(
            "invalid TOML: {} at line {}",
            error.message(),
            1 + before.find_iter("\n").count()
        ))
    })?;
    toml_value(m, &DeValue::Table(table.into_inner()))
}

fn toml_value(m: &Machine, value: &DeValue) -> Result<Val> {
    m.stack.check()?;
    let checked = |text: &str| if text.contains('\0') { Err(Error::new(NUL_BYTE)) } else { Ok(()) };
    Ok(match value {
        DeValue::Boolean(truth) => (*truth).into(),
        DeValue::String(text) => checked(text).map(|()| m.new_string(&**text))?,
        DeValue::Integer(number) => match i64::from_str_radix(number.as_str(), number.radix()) {
            Ok(number) => Val::int(&m.heap, number),
            Err(_) => bail!("invalid TOML: the integer {number} is out of range"),
        },
        DeValue::Float(number) => match number.as_str().parse() {
            Ok(number) => Val::float(&m.heap, number),
            Err(_) => bail!("invalid TOML: '{number}' is not a float"),
        },
        DeValue::Datetime(time) => {
            bail!("cannot read the TOML date or time {time}: Nix has no such type")
        }
        DeValue::Array(items) => {
            let mut list = Buffer::with_capacity(&m.heap, items.len());
            for item in items.iter() {
                list.push(toml_value(m, item.get_ref())?);
            }
            list.into_list().into()
        }
        DeValue::Table(table) => {
            let mut set = Buffer::with_capacity(&m.heap, table.len());
            for (name, member) in table {
                checked(name.get_ref())?;
                set.push(Attr::new(m.intern(name.get_ref()), toml_value(m, member.get_ref())?));
            }
            set.into_attrs().into()
        }
    })
}
