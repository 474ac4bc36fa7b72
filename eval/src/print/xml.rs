//! Values as the XML of `builtins.toXML`.

use hashbrown::HashSet;

use super::write_scalar;
use crate::error::{Result, Step, bail};
use crate::runtime::{Machine, Text};
use crate::symbol::Sym;
use crate::value::{Attrs, Lambda, Val, View};

/// Indentation makes the text grow with the square of the depth.
const MAX_DEPTH: usize = 5000;

type Properties<'a> = [(&'a str, &'a [u8])];

struct Writer<'a> {
    m: &'a Machine,
    text: Text,
    depth: usize,
    derivations: HashSet<&'static [u8]>,
}

impl Machine {
    pub(crate) fn xml(&self, value: Val) -> Result<Text> {
        let mut writer =
            Writer { m: self, text: self.text(), depth: 0, derivations: HashSet::new() };
        writer.text.bytes.extend(b"<?xml version='1.0' encoding='utf-8'?>\n");
        writer.element("expr", &[], |writer| writer.value(value))?;
        Ok(writer.text)
    }
}

impl Writer<'_> {
    fn value(&mut self, value: Val) -> Result<()> {
        self.m.stack.check()?;
        self.text.check_room(0)?;
        if self.depth > MAX_DEPTH {
            bail!("cannot convert the value to XML: it is endless, or nested too deeply");
        }
        let value = self.m.force(value)?;
        match value.view() {
            View::Null => self.empty("null", &[]),
            View::Bool(_) => self.scalar("bool", value),
            View::Int(_) => self.scalar("int", value),
            View::Float(_) => self.scalar("float", value),
            View::Path(_) => self.scalar("path", value),
            View::Str(string) => {
                self.text.context.extend_from_slice(string.context_ids());
                self.empty("string", &[("value", string.bytes())])
            }
            View::List(list) => self.element("list", &[], |writer| {
                list.items().iter().try_for_each(|&item| writer.value(item))
            }),
            View::Attrs(set) if self.m.is_derivation(set)? => self.derivation(set),
            View::Attrs(set) => self.element("attrs", &[], |writer| writer.attributes(set)),
            View::Closure(closure) => self.function(closure.lambda(), 0),
            View::Partial(partial) => match partial.function().as_closure() {
                Some(closure) => self.function(closure.lambda(), partial.arguments().len()),
                None => self.empty("unevaluated", &[]),
            },
            View::Builtin(_) | View::Thunk => self.empty("unevaluated", &[]),
        }
    }

    fn scalar(&mut self, tag: &str, value: Val) -> Result<()> {
        let mut text = Vec::new();
        write_scalar(&mut text, value);
        self.empty(tag, &[("value", &text)])
    }

    fn attributes(&mut self, set: Attrs) -> Result<()> {
        set.alphabetical(&self.m.symbols).try_for_each(|attr| {
            self.element("attr", &[("name", self.m.name(attr.name))], |writer| {
                writer.value(attr.value)
            })
            .map_err(|error| error.below(Step::Name(attr.name), attr.pos))
        })
    }

    fn derivation(&mut self, set: Attrs) -> Result<()> {
        let mut properties = Vec::new();
        for (key, name) in [("drvPath", Sym::DRV_PATH), ("outPath", Sym::OUT_PATH)] {
            let value = set.get(name).map(|value| self.m.force(value)).transpose()?;
            properties.extend(value.and_then(Val::as_str).map(|path| (key, path.bytes())));
        }
        let is_new = matches!(properties[..], [("drvPath", path), ..] if !path.is_empty() && self.derivations.insert(path));
        self.element("derivation", &properties, |writer| match is_new {
            true => writer.attributes(set),
            false => writer.empty("repeated", &[]),
        })
    }

    fn function(&mut self, lambda: &Lambda, given: usize) -> Result<()> {
        let m = self.m;
        self.element("function", &[], |writer| {
            let Some(pattern) = lambda.pattern else {
                return writer.empty("varpat", &[("name", m.name(lambda.parameters[given]))]);
            };
            let mut properties: Vec<(&str, &[u8])> = Vec::new();
            properties.extend(pattern.ellipsis.then_some(("ellipsis", &b"1"[..])));
            properties.extend(pattern.whole.map(|name| ("name", &**m.name(name))));
            let mut names: Vec<_> =
                pattern.formals.iter().map(|formal| m.name(formal.name)).collect();
            names.sort();
            writer.element("attrspat", &properties, |writer| {
                names.iter().try_for_each(|name| writer.empty("attr", &[("name", name)]))
            })
        })
    }

    fn element(
        &mut self,
        tag: &str,
        properties: &Properties,
        inside: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.tag("<", tag, properties, ">\n");
        self.depth += 1;
        inside(self)?;
        self.depth -= 1;
        self.tag("</", tag, &[], ">\n");
        Ok(())
    }

    fn empty(&mut self, tag: &str, properties: &Properties) -> Result<()> {
        self.tag("<", tag, properties, " />\n");
        Ok(())
    }

    fn tag(&mut self, opening: &str, tag: &str, properties: &Properties, closing: &str) {
        let out = &mut self.text.bytes;
        out.resize(out.len() + 2 * self.depth, b' ');
        out.extend(opening.bytes().chain(tag.bytes()));
        for (key, value) in properties {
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
