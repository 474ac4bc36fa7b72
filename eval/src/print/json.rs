//! Values as JSON, byte for byte as Nix writes them, since the text enters store paths.

use std::io::Write;

use bstr::ByteSlice;

use super::{grisu, write_scalar};
use crate::error::{Result, Step, bail};
use crate::runtime::{Coercion, Machine, Text};
use crate::source::Pos;
use crate::symbol::Sym;
use crate::value::{Attrs, Str, Val, View};

impl Machine {
    pub(crate) fn write_json(&self, text: &mut Text, value: Val) -> Result<()> {
        self.stack.check()?;
        let value = self.force(value)?;
        match value.view() {
            View::Null | View::Bool(_) | View::Int(_) => write_scalar(&mut text.bytes, value),
            View::Float(number) => write_float(&mut text.bytes, number),
            View::Str(string) => write_string(text, string)?,
            View::Path(path) => write_string(text, self.copy_to_store(path.bytes())?)?,
            View::Attrs(set) => self.write_json_set(text, set)?,
            View::List(list) => {
                text.bytes.push(b'[');
                for (index, &item) in list.items().iter().enumerate() {
                    text.bytes.extend((index > 0).then_some(b','));
                    self.write_json(text, item)
                        .map_err(|error| error.below(Step::Index(index), Pos::NONE))?;
                }
                text.bytes.push(b']');
            }
            _ => bail!("cannot convert {} to JSON{}", value.type_phrase(), self.detail(value)),
        }
        Ok(())
    }

    fn write_json_set(&self, text: &mut Text, set: Attrs) -> Result<()> {
        if let Some(string) = self.call_to_string(set)? {
            return write_string(text, self.coerce(string, Coercion::KEEP_PATHS)?);
        }
        if let Some(attr) = set.find(Sym::OUT_PATH) {
            return self.write_json(text, attr.value).map_err(|error| error.at(attr.pos));
        }
        text.bytes.push(b'{');
        for (index, attr) in set.alphabetical(&self.symbols).enumerate() {
            text.bytes.extend((index > 0).then_some(b','));
            self.write_json_member(text, attr.name, attr.value)
                .map_err(|error| error.below(Step::Name(attr.name), attr.pos))?;
        }
        text.bytes.push(b'}');
        Ok(())
    }

    pub(crate) fn write_json_member(&self, text: &mut Text, name: Sym, value: Val) -> Result<()> {
        write_string(text, self.symbols.string(name))?;
        text.bytes.push(b':');
        self.write_json(text, value)
    }
}

fn write_string(text: &mut Text, string: Str) -> Result<()> {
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

/// Writes a float with a point, or with an exponent outside 1e-4 to 1e15.
fn write_float(out: &mut Vec<u8>, number: f64) {
    if !number.is_finite() {
        return out.extend(b"null");
    }
    out.extend(number.is_sign_negative().then_some(b'-'));
    let (digits, last) = if number == 0.0 { (vec![b'0'], 0) } else { grisu::digits(number.abs()) };
    let (digits, zeros) = (digits.as_bstr(), |count: i32| "0".repeat(count as usize));
    let _ = match digits.len() as i32 + last {
        1..=15 if last >= 0 => write!(out, "{digits}{}.0", zeros(last)),
        point @ 1..=15 => {
            write!(out, "{}.{}", &digits[..point as usize], &digits[point as usize..])
        }
        point @ -3..=0 => write!(out, "0.{}{digits}", zeros(-point)),
        point if digits.len() == 1 => write!(out, "{digits}e{:+03}", point - 1),
        point => write!(out, "{}.{}e{:+03}", &digits[..1], &digits[1..], point - 1),
    };
}
