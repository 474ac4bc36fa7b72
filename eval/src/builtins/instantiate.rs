//! Instantiation: turns the attributes that were passed to `derivation` into a store derivation,
//! and gives that derivation to the host, which is the program that embeds the evaluator.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};
use store_core::{
    CAHash, ContentAddressMethod, Derivation, DerivationOutput, HashAlgorithm, StorePath,
    own_placeholder, upstream_placeholder,
};

use super::hashes;
use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::print::json;
use crate::runtime::{Coercion, ContextElement, KnownDerivation, StringBuilder, coerce, store};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::{Attr, Attrs, HeapBuffer, RawValue};

/// Instantiates a derivation, and returns a set with `drvPath` and the path of each output.
pub(super) fn instantiate(interp: &Interpreter, attrs: Attrs) -> Result<Attrs> {
    let Some(name) = attrs.find(Symbol::NAME) else {
        let pos = attrs.entries().iter().map(|attr| attr.pos).find(|&pos| pos != Pos::NONE);
        return Err(
            Error::new("a derivation needs the attribute 'name'").at(pos.unwrap_or(Pos::NONE))
        );
    };
    let pos = name.pos;
    let name =
        interp.force_string_no_context(name.value).and_then(|name| store::check_name(name.bytes()));
    let name = name.map_err(|error| error.in_attribute(pos, Symbol::NAME))?;
    // Instantiation recurses through a derivation's inputs, so keep this large struct off the
    // stack. It holds no heap values, so the garbage collector need not see it.
    let mut builder = Box::new(DerivationBuilder::new(interp, name));
    builder
        .read_attributes(attrs)
        .and_then(|()| builder.register(attrs))
        .map_err(|error| error.at(pos))
}

/// A derivation whose attributes are being read.
struct DerivationBuilder<'a> {
    interp: &'a Interpreter,
    derivation: Derivation,
    /// Gathers the string contexts of all attributes. With `__structuredAttrs`, its bytes are the
    /// attributes' JSON.
    text: StringBuilder,
    outputs: BTreeSet<String>,
    /// Whether `__contentAddressed` is set.
    is_content_addressed: bool,
    /// The attribute `outputHash`.
    hash: Option<String>,
    /// The attribute `outputHashAlgo`.
    algorithm: Option<HashAlgorithm>,
    /// The attribute `outputHashMode`.
    method: Option<ContentAddressMethod>,
}

impl<'a> DerivationBuilder<'a> {
    fn new(interp: &'a Interpreter, name: &str) -> Self {
        Self {
            interp,
            derivation: Derivation { name: name.to_owned(), ..Derivation::default() },
            text: StringBuilder::default(),
            outputs: BTreeSet::from(["out".to_owned()]),
            is_content_addressed: false,
            hash: None,
            algorithm: None,
            method: None,
        }
    }

    /// Evaluates all attributes in alphabetical order, as Nix does.
    fn read_attributes(&mut self, attrs: Attrs) -> Result<()> {
        let interp = self.interp;
        let flag = |name| {
            attrs.find(name).map_or(Ok(false), |attr| {
                interp.force_bool(attr.value).map_err(|error| error.at(attr.pos))
            })
        };
        let structured = flag(Symbol::STRUCTURED_ATTRS)?;
        let ignore_nulls = flag(Symbol::IGNORE_NULLS)?;
        for attr in
            attrs.alphabetical(&interp.symbols).filter(|attr| attr.name != Symbol::IGNORE_NULLS)
        {
            self.attribute(attr, structured, ignore_nulls).map_err(|error| {
                let attribute = interp.symbol_text(attr.name);
                let name = &self.derivation.name;
                error.with_note(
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

    /// Evaluates one attribute and adds it to the derivation.
    fn attribute(&mut self, attr: Attr, structured: bool, ignore_nulls: bool) -> Result<()> {
        let interp = self.interp;
        let value = self.interp.force(attr.value)?;
        match attr.name {
            _ if ignore_nulls && value == RawValue::NULL => {}
            Symbol::CONTENT_ADDRESSED if interp.force_bool(value)? => {
                self.is_content_addressed = true;
            }
            Symbol::IMPURE if interp.force_bool(value)? => {
                bail!("impure derivations, an experimental feature of Nix, are not supported")
            }
            Symbol::ARGS => {
                for &argument in interp.force_list_items(value)? {
                    let argument = self.coerce(argument)?;
                    self.derivation.args.push(argument);
                }
            }
            Symbol::STRUCTURED_ATTRS if structured => {}
            name if structured => self.structured_attribute(name, value)?,
            name => {
                let text = self.coerce(value)?;
                match name {
                    Symbol::OUTPUTS => {
                        let is_space = |character| matches!(character, ' ' | '\t' | '\n' | '\r');
                        self.set_outputs(text.fields_with(is_space))?;
                    }
                    _ => self.apply_special_attribute(name, &text)?,
                }
                self.derivation.env.insert(interp.symbol_text(name).into(), text);
            }
        }
        Ok(())
    }

    /// Coerces a value to the text of a variable or an argument, and records its context.
    fn coerce(&mut self, value: RawValue) -> Result<BString> {
        let string = coerce::to_string(self.interp, value, Coercion::ENVIRONMENT)?;
        self.text.context.extend_from_slice(string.context_ids());
        Ok(string.bytes().into())
    }

    /// Adds an attribute to the JSON object of `__structuredAttrs`.
    fn structured_attribute(&mut self, name: Symbol, value: RawValue) -> Result<()> {
        let interp = self.interp;
        self.text.bytes.push(if self.text.bytes.is_empty() { b'{' } else { b',' });
        json::write_member(interp, &mut self.text, name, value)?;
        match name {
            Symbol::BUILDER => {
                self.apply_special_attribute(name, interp.force_string(value)?.bytes())
            }
            Symbol::SYSTEM
            | Symbol::OUTPUT_HASH
            | Symbol::OUTPUT_HASH_ALGO
            | Symbol::OUTPUT_HASH_MODE => {
                self.apply_special_attribute(name, interp.force_string_no_context(value)?.bytes())
            }
            Symbol::OUTPUTS => {
                let names = interp
                    .force_list_items(value)?
                    .iter()
                    .map(|&name| Ok(interp.force_string_no_context(name)?.bytes()));
                self.set_outputs(names.collect::<Result<Vec<_>>>()?.into_iter())
            }
            _ => Ok(()),
        }
    }

    /// If the attribute also sets a field of the derivation, as `builder` does, sets that field.
    fn apply_special_attribute(&mut self, name: Symbol, text: &[u8]) -> Result<()> {
        match name {
            Symbol::BUILDER => self.derivation.builder = text.into(),
            Symbol::SYSTEM => self.derivation.system = text.into(),
            Symbol::OUTPUT_HASH => self.hash = Some(text.to_str_lossy().into_owned()),
            Symbol::OUTPUT_HASH_ALGO => {
                self.algorithm = hashes::algorithm(&text.to_str_lossy()).ok();
            }
            Symbol::OUTPUT_HASH_MODE => {
                self.method = Some(match text {
                    b"flat" => ContentAddressMethod::Flat,
                    b"recursive" | b"nar" => ContentAddressMethod::Nar,
                    b"text" | b"git" => bail!(
                        "the hash mode '{}', an experimental feature of Nix, is not supported",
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
            store::check_name(format!("{}-{name}", self.derivation.name).as_bytes())?;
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

    /// Completes the derivation, and passes it to the host unless the host already has it.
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
        let interp = self.interp;
        let derivation = self.derivation;
        let aterm = derivation.to_aterm();
        let path = derivation.path(&aterm).map_err(Error::from_store)?;
        let paths = path_attrs(interp, &path, &derivation)?;
        if !interp.derivations.borrow().contains_key(&path) {
            let modulo = store::with_hash_modulo(interp, |input| derivation.hash_modulo(input))?;
            interp.host.add_derivation(&path, derivation, aterm).map_err(Error::from_host)?;
            let positions = attrs.entries().iter().map(|attr| (attr.name, attr.pos)).collect();
            interp.derivations.borrow_mut().insert(path, KnownDerivation { modulo, positions });
        }
        Ok(paths)
    }

    /// Turns the attributes' context into input sources and input derivations.
    fn add_inputs(&mut self) -> Result<()> {
        let Derivation { input_derivations, input_sources, .. } = &mut self.derivation;
        self.text.context.sort_unstable();
        self.text.context.dedup();
        for &id in &self.text.context {
            match &*self.interp.contexts.element(id) {
                ContextElement::Path(path) => {
                    input_sources.insert(path.clone());
                }
                ContextElement::Output(path, name) => {
                    input_derivations.entry(path.clone()).or_default().insert(name.clone());
                }
                ContextElement::Derivation(root) => {
                    for path in store::closure(self.interp, root)? {
                        if path.is_derivation() {
                            let input = self
                                .interp
                                .host
                                .read_derivation(&path)
                                .map_err(Error::from_host)?;
                            let wanted = input_derivations.entry(path.clone()).or_default();
                            wanted.extend(input.outputs.into_keys());
                        }
                        input_sources.insert(path);
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the outputs, which are fixed-output, content-addressed or input-addressed.
    fn add_outputs(&mut self) -> Result<()> {
        let derivation = &mut self.derivation;
        let outputs = std::mem::take(&mut self.outputs);
        if let Some(hash) = &self.hash {
            if outputs.len() != 1 || !outputs.contains("out") {
                bail!("a derivation with an 'outputHash' must have only the output 'out'");
            }
            let hash = hashes::parse_or_zero(self.interp, hash, self.algorithm)?;
            let content = if self.method == Some(ContentAddressMethod::Nar) {
                CAHash::Nar(hash)
            } else {
                CAHash::Flat(hash)
            };
            derivation.outputs.insert("out".into(), DerivationOutput::Fixed(content));
            let path = derivation.output_path("out").map_err(Error::from_store)?;
            if let Some(path) = path {
                derivation.env.insert("out".into(), path.to_absolute_path().into());
            }
        } else if self.is_content_addressed {
            let method = self.method.unwrap_or(ContentAddressMethod::Nar);
            for name in outputs {
                derivation.env.insert(name.as_str().into(), own_placeholder(&name).into());
                derivation.outputs.insert(
                    name,
                    DerivationOutput::Floating(
                        method,
                        self.algorithm.unwrap_or(HashAlgorithm::Sha256),
                    ),
                );
            }
        } else {
            derivation
                .outputs
                .extend(outputs.into_iter().map(|name| (name, DerivationOutput::Deferred)));
            store::with_hash_modulo(self.interp, |input| derivation.assign_paths(input))?;
        }
        Ok(())
    }
}

/// Returns a set with `drvPath` and the path of each output. An output whose path is not known yet
/// gets a placeholder.
pub(super) fn path_attrs(
    interp: &Interpreter,
    path: &StorePath,
    derivation: &Derivation,
) -> Result<Attrs> {
    let mut set = HeapBuffer::with_capacity(&interp.heap, 1 + derivation.outputs.len());
    let dependency = ContextElement::Derivation(path.clone());
    let drv_path = interp.string_with_dependency(&path.to_absolute_path(), dependency);
    set.push(Attr::new(Symbol::DRV_PATH, drv_path));
    for name in derivation.outputs.keys() {
        let text = match derivation.output_path(name).map_err(Error::from_store)? {
            Some(output_path) => output_path.to_absolute_path(),
            None => upstream_placeholder(path, name),
        };
        set.push(Attr::new(
            interp.intern(name),
            interp
                .string_with_dependency(&text, ContextElement::Output(path.clone(), name.clone())),
        ));
    }
    Ok(set.into_attrs())
}
