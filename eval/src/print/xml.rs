//! Writes values as XML, in the format of `builtins.toXML`.

use hashbrown::HashSet;

use super::write_scalar;
use crate::Interpreter;
use crate::error::{Result, ValuePathStep, bail};
use crate::runtime::StringBuilder;
use crate::symbol::Symbol;
use crate::value::{Attrs, Lambda, RawValue, ValueView};

/// The deepest nesting that is written. Indentation makes the text grow with the square of the
/// depth.
const MAX_DEPTH: usize = 5000;

/// The names and values of an XML element's attributes.
type XmlAttributes<'a> = [(&'a str, &'a [u8])];

/// The state of writing one XML document.
struct XmlWriter<'a> {
    interp: &'a Interpreter,
    text: StringBuilder,
    depth: usize,
    /// The `drvPath` of each derivation that was already written.
    derivations: HashSet<&'static [u8]>,
}

/// Evaluates a value deeply, and returns its XML with the context of its strings.
pub(crate) fn render(interp: &Interpreter, value: RawValue) -> Result<StringBuilder> {
    let mut writer =
        XmlWriter { interp, text: interp.string_builder(), depth: 0, derivations: HashSet::new() };
    writer.text.bytes.extend(b"<?xml version='1.0' encoding='utf-8'?>\n");
    writer.element("expr", &[], |writer| writer.value(value))?;
    Ok(writer.text)
}

impl XmlWriter<'_> {
    fn value(&mut self, value: RawValue) -> Result<()> {
        self.interp.stack.check()?;
        self.text.check_room(0)?;
        if self.depth > MAX_DEPTH {
            bail!("cannot convert the value to XML: it is endless, or nested too deeply");
        }
        let value = self.interp.force(value)?;
        match value.view() {
            ValueView::Null => self.empty_element("null", &[]),
            ValueView::Bool(_) => self.scalar("bool", value),
            ValueView::Int(_) => self.scalar("int", value),
            ValueView::Float(_) => self.scalar("float", value),
            ValueView::Path(_) => self.scalar("path", value),
            ValueView::NixString(string) => {
                self.text.context.extend_from_slice(string.context_ids());
                self.empty_element("string", &[("value", string.bytes())])
            }
            ValueView::List(list) => self.element("list", &[], |writer| {
                for &item in list.items() {
                    writer.value(item)?;
                }
                Ok(())
            }),
            ValueView::Attrs(set) if self.interp.is_derivation(set)? => self.derivation(set),
            ValueView::Attrs(set) => self.element("attrs", &[], |writer| writer.attributes(set)),
            ValueView::Closure(closure) => self.function(closure.lambda(), 0),
            ValueView::PartialCall(partial) => match partial.function().as_closure() {
                Some(closure) => self.function(closure.lambda(), partial.arguments().len()),
                None => self.empty_element("unevaluated", &[]),
            },
            ValueView::Builtin(_) | ValueView::Thunk => self.empty_element("unevaluated", &[]),
        }
    }

    fn scalar(&mut self, tag: &str, value: RawValue) -> Result<()> {
        let mut text = Vec::new();
        write_scalar(&mut text, value);
        self.empty_element(tag, &[("value", &text)])
    }

    /// Writes one `<attr>` element for each attribute of a set.
    fn attributes(&mut self, set: Attrs) -> Result<()> {
        for attr in set.alphabetical(&self.interp.symbols) {
            let name: &[u8] = self.interp.symbol_text(attr.name);
            self.element("attr", &[("name", name)], |writer| writer.value(attr.value))
                .map_err(|error| error.in_member(ValuePathStep::Name(attr.name), attr.pos))?;
        }
        Ok(())
    }

    /// Writes a derivation. Its attributes are written only the first time that it appears.
    fn derivation(&mut self, set: Attrs) -> Result<()> {
        let mut xml_attributes = Vec::new();
        for (key, name) in [("drvPath", Symbol::DRV_PATH), ("outPath", Symbol::OUT_PATH)] {
            let value = set.get(name).map(|value| self.interp.force(value)).transpose()?;
            if let Some(path) = value.and_then(RawValue::as_str) {
                xml_attributes.push((key, path.bytes()));
            }
        }
        let is_new = match xml_attributes[..] {
            [("drvPath", path), ..] if !path.is_empty() => self.derivations.insert(path),
            _ => false,
        };
        self.element("derivation", &xml_attributes, |writer| {
            if is_new { writer.attributes(set) } else { writer.empty_element("repeated", &[]) }
        })
    }

    /// Writes a function's parameter. For a partial application, that is the first parameter that
    /// has no argument yet.
    fn function(&mut self, lambda: &Lambda, applied_arguments: usize) -> Result<()> {
        let interp = self.interp;
        self.element("function", &[], |writer| {
            let Some(pattern) = lambda.pattern else {
                return writer.empty_element(
                    "varpat",
                    &[("name", interp.symbol_text(lambda.parameters[applied_arguments]))],
                );
            };
            let mut xml_attributes: Vec<(&str, &[u8])> = Vec::new();
            if pattern.ellipsis {
                xml_attributes.push(("ellipsis", b"1"));
            }
            if let Some(name) = pattern.whole {
                xml_attributes.push(("name", interp.symbol_text(name)));
            }
            let mut names: Vec<_> =
                pattern.formals.iter().map(|formal| interp.symbol_text(formal.name)).collect();
            names.sort();
            writer.element("attrspat", &xml_attributes, |writer| {
                for name in &names {
                    writer.empty_element("attr", &[("name", name)])?;
                }
                Ok(())
            })
        })
    }

    fn element(
        &mut self,
        tag: &str,
        xml_attributes: &XmlAttributes,
        write_children: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.tag("<", tag, xml_attributes, ">\n");
        self.depth += 1;
        write_children(self)?;
        self.depth -= 1;
        self.tag("</", tag, &[], ">\n");
        Ok(())
    }

    fn empty_element(&mut self, tag: &str, xml_attributes: &XmlAttributes) -> Result<()> {
        self.tag("<", tag, xml_attributes, " />\n");
        Ok(())
    }

    /// Writes one indented tag between the delimiters `opening` and `closing`.
    fn tag(&mut self, opening: &str, tag: &str, xml_attributes: &XmlAttributes, closing: &str) {
        let out = &mut self.text.bytes;
        out.resize(out.len() + 2 * self.depth, b' ');
        out.extend(opening.bytes().chain(tag.bytes()));
        for (key, value) in xml_attributes {
            out.extend(format!(" {key}=\"").bytes());
            for &byte in *value {
                match byte {
                    b'"' => out.extend(b"&quot;"),
                    b'<' => out.extend(b"&lt;"),
                    b'>' => out.extend(b"&gt;"),
                    b'&' => out.extend(b"&amp;"),
                    b'\n' => out.extend(b"&#xA;"),
                    _ => out.push(byte),
                }
            }
            out.push(b'"');
        }
        out.extend(closing.bytes());
    }
}
