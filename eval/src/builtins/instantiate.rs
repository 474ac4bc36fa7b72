//! Turns the attributes passed to `derivation` into a derivation, and hands it to the host.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};
use store_core::{
    CAHash, ContentAddressMethod, Derivation, HashAlgorithm, Output, own_placeholder,
};

use super::{derivation, hashes};
use crate::error::{Error, Result, bail};
use crate::runtime::{Coercion, Dependency, Instantiated, Machine, Text};
use crate::source::Pos;
use crate::symbol::Sym;
use crate::value::{Attr, Attrs, Val};

/// Returns the set of `drvPath` and the path of each output.
pub(super) fn instantiate(m: &Machine, attrs: Attrs) -> Result<Attrs> {
    let Some(name) = attrs.find(Sym::NAME) else {
        let pos = attrs.entries().iter().map(|attr| attr.pos).find(|&pos| pos != Pos::NONE);
        return Err(
            Error::new("a derivation needs the attribute 'name'").at(pos.unwrap_or(Pos::NONE))
        );
    };
    let pos = name.pos;
    let name = m.plain_string(name.value).and_then(|name| m.object_name(name.bytes()));
    let name = name.map_err(|error| error.in_attribute(pos, Sym::NAME))?;
    let mut draft = Box::new(Draft::new(m, name));
    draft.read(attrs).and_then(|()| draft.register(attrs)).map_err(|error| error.at(pos))
}

struct Draft<'a> {
    m: &'a Machine,
    derivation: Derivation,
    /// The context of all attributes, and the JSON of structured ones.
    text: Text,
    outputs: BTreeSet<String>,
    floating: bool,
    hash: Option<String>,
    algorithm: Option<HashAlgorithm>,
    method: Option<ContentAddressMethod>,
}

impl<'a> Draft<'a> {
    fn new(m: &'a Machine, name: &str) -> Self {
        Self {
            m,
            derivation: Derivation { name: name.to_owned(), ..Derivation::default() },
            text: Text::default(),
            outputs: BTreeSet::from(["out".to_owned()]),
            floating: false,
            hash: None,
            algorithm: None,
            method: None,
        }
    }

    fn read(&mut self, attrs: Attrs) -> Result<()> {
        let m = self.m;
        let flag = |name| {
            attrs
                .find(name)
                .map_or(Ok(false), |attr| m.bool(attr.value).map_err(|error| error.at(attr.pos)))
        };
        let (structured, ignore_nulls) = (flag(Sym::STRUCTURED_ATTRS)?, flag(Sym::IGNORE_NULLS)?);
        for attr in attrs.alphabetical(&m.symbols).filter(|attr| attr.name != Sym::IGNORE_NULLS) {
            self.attribute(attr, structured, ignore_nulls).map_err(|error| {
                let (attribute, name) = (m.name(attr.name), &self.derivation.name);
                error.note(
                    attr.pos,
                    format!(
                        "while evaluating the attribute '{attribute}' of the derivation '{name}'"
                    ),
                )
            })?;
        }
        if structured {
            self.text.bytes.push(b'}');
            self.derivation
                .env
                .insert("__json".into(), std::mem::take(&mut self.text.bytes).into());
        }
        Ok(())
    }

    fn attribute(&mut self, attr: Attr, structured: bool, ignore_nulls: bool) -> Result<()> {
        let (m, value) = (self.m, self.m.force(attr.value)?);
        match attr.name {
            _ if ignore_nulls && value == Val::NULL => {}
            Sym::CONTENT_ADDRESSED if m.bool(value)? => self.floating = true,
            Sym::IMPURE if m.bool(value)? => {
                bail!("impure derivations are an experimental feature that is left out")
            }
            Sym::ARGS => {
                for &argument in m.items(value)? {
                    let argument = self.coerce(argument)?;
                    self.derivation.args.push(argument);
                }
            }
            Sym::STRUCTURED_ATTRS if structured => {}
            name if structured => self.structured_attribute(name, value)?,
            name => {
                let text = self.coerce(value)?;
                match name {
                    Sym::OUTPUTS => self
                        .set_outputs(text.fields_with(|c| matches!(c, ' ' | '\t' | '\n' | '\r')))?,
                    _ => self.interpret(name, &text)?,
                }
                self.derivation.env.insert(m.name(name).into(), text);
            }
        }
        Ok(())
    }

    fn coerce(&mut self, value: Val) -> Result<BString> {
        let string = self.m.coerce(value, Coercion::ENVIRONMENT)?;
        self.text.context.extend_from_slice(string.context_ids());
        Ok(string.bytes().into())
    }

    fn structured_attribute(&mut self, name: Sym, value: Val) -> Result<()> {
        let m = self.m;
        self.text.bytes.push(if self.text.bytes.is_empty() { b'{' } else { b',' });
        m.write_json_member(&mut self.text, name, value)?;
        match name {
            Sym::BUILDER => self.interpret(name, m.string(value)?.bytes()),
            Sym::SYSTEM | Sym::OUTPUT_HASH | Sym::OUTPUT_HASH_ALGO | Sym::OUTPUT_HASH_MODE => {
                self.interpret(name, m.plain_string(value)?.bytes())
            }
            Sym::OUTPUTS => {
                let names = m.items(value)?.iter().map(|&name| Ok(m.plain_string(name)?.bytes()));
                self.set_outputs(names.collect::<Result<Vec<_>>>()?.into_iter())
            }
            _ => Ok(()),
        }
    }

    /// Takes note of an attribute that means something to the store.
    fn interpret(&mut self, name: Sym, text: &[u8]) -> Result<()> {
        match name {
            Sym::BUILDER => self.derivation.builder = text.into(),
            Sym::SYSTEM => self.derivation.system = text.into(),
            Sym::OUTPUT_HASH => self.hash = Some(text.to_str_lossy().into_owned()),
            Sym::OUTPUT_HASH_ALGO => self.algorithm = hashes::algorithm(&text.to_str_lossy()).ok(),
            Sym::OUTPUT_HASH_MODE => {
                self.method = Some(match text {
                    b"flat" => ContentAddressMethod::Flat,
                    b"recursive" | b"nar" => ContentAddressMethod::Nar,
                    b"text" | b"git" => bail!(
                        "the hash mode '{}' is an experimental feature that is left out",
                        text.as_bstr()
                    ),
                    _ => bail!(
                        "unknown hash mode '{}': expected 'flat' or 'recursive'",
                        text.as_bstr()
                    ),
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn set_outputs<'n>(&mut self, names: impl Iterator<Item = &'n [u8]>) -> Result<()> {
        self.outputs.clear();
        for name in names {
            let name = name.to_str_lossy();
            self.m.object_name(format!("{}-{name}", self.derivation.name).as_bytes())?;
            if name == "drvPath" {
                bail!("an output cannot be named 'drvPath'");
            }
            if !self.outputs.insert(name.to_string()) {
                bail!("the output '{name}' is named twice");
            }
        }
        if self.outputs.is_empty() {
            bail!("a derivation must have at least one output");
        }
        Ok(())
    }

    #[inline(never)]
    fn register(mut self: Box<Self>, attrs: Attrs) -> Result<Attrs> {
        let name = &self.derivation.name;
        for (attribute, value) in
            [("builder", &self.derivation.builder), ("system", &self.derivation.system)]
        {
            if value.is_empty() {
                bail!("the derivation '{name}' needs the attribute '{attribute}'");
            }
        }
        if name.ends_with(".drv") {
            bail!("the name of the derivation '{name}' cannot end in '.drv'");
        }
        self.add_inputs()?;
        self.add_outputs()?;
        let (m, derivation) = (self.m, self.derivation);
        let aterm = derivation.to_aterm();
        let path = derivation.path(&aterm).map_err(Error::from_store)?;
        let paths = derivation::paths(m, &path, &derivation)?;
        if !m.derivations.borrow().contains_key(&path) {
            let modulo = m.with_moduli(|input| derivation.modulo(input))?;
            m.host.add_derivation(&path, derivation, aterm).map_err(Error::from_host)?;
            let positions = attrs.entries().iter().map(|attr| (attr.name, attr.pos)).collect();
            m.derivations.borrow_mut().insert(path, Instantiated { modulo, positions });
        }
        Ok(paths)
    }

    fn add_inputs(&mut self) -> Result<()> {
        let Derivation { input_derivations, input_sources, .. } = &mut self.derivation;
        self.text.context.sort_unstable();
        self.text.context.dedup();
        for &id in &self.text.context {
            match &*self.m.dependency(id) {
                Dependency::Path(path) => {
                    input_sources.insert(path.clone());
                }
                Dependency::Output(path, name) => {
                    input_derivations.entry(path.clone()).or_default().insert(name.clone());
                }
                Dependency::Derivation(root) => {
                    for path in self.m.closure(root)? {
                        if path.is_derivation() {
                            let outputs = self
                                .m
                                .host
                                .read_derivation(&path)
                                .map_err(Error::from_host)?
                                .outputs;
                            input_derivations
                                .entry(path.clone())
                                .or_default()
                                .extend(outputs.into_keys());
                        }
                        input_sources.insert(path);
                    }
                }
            }
        }
        Ok(())
    }

    fn add_outputs(&mut self) -> Result<()> {
        let (derivation, outputs) = (&mut self.derivation, std::mem::take(&mut self.outputs));
        if let Some(hash) = &self.hash {
            if outputs.len() != 1 || !outputs.contains("out") {
                bail!("a derivation with an 'outputHash' must have the one output 'out'");
            }
            let hash = hashes::parse_or_zero(self.m, hash, self.algorithm)?;
            let content = if self.method == Some(ContentAddressMethod::Nar) {
                CAHash::Nar(hash)
            } else {
                CAHash::Flat(hash)
            };
            derivation.outputs.insert("out".into(), Output::Fixed(content));
            let path = derivation.output_path("out").map_err(Error::from_store)?;
            derivation.env.extend(path.map(|path| ("out".into(), path.to_absolute_path().into())));
        } else if self.floating {
            let method = self.method.unwrap_or(ContentAddressMethod::Nar);
            for name in outputs {
                derivation.env.insert(name.as_str().into(), own_placeholder(&name).into());
                derivation.outputs.insert(
                    name,
                    Output::Floating(method, self.algorithm.unwrap_or(HashAlgorithm::Sha256)),
                );
            }
        } else {
            derivation.outputs.extend(outputs.into_iter().map(|name| (name, Output::Deferred)));
            self.m.with_moduli(|input| derivation.assign_paths(input))?;
        }
        Ok(())
    }
}
