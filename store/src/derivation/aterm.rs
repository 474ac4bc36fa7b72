//! Writes and parses ATerm, the text format of `.drv` files:
//!
//! ```text
//! Derive([OUTPUTS],[INPUT DERIVATIONS],[INPUT SOURCES],SYSTEM,BUILDER,[ARGS],[ENV])
//! ```
//!
//! The text is hashed, so it must be byte for byte what Nix writes.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};

use super::{Derivation, DerivationOutput};
use crate::{
    CAHash, ContentAddressMethod, Error, HashAlgorithm, NixHash, Result, STORE_DIR, StorePath,
    nixbase32,
};

/// How an input derivation is identified in the text: by its path in a `.drv` file, and by its
/// `hashDerivationModulo` in the text from which output paths are computed.
pub(super) enum InputName<'a> {
    Path(&'a StorePath),
    HashModulo(&'a [u8; 32]),
}

impl Derivation {
    /// Returns the contents of the derivation's `.drv` file.
    pub fn to_aterm(&self) -> Vec<u8> {
        let inputs = self.input_derivations.iter();
        self.to_aterm_with_inputs(inputs.map(|(path, outputs)| (InputName::Path(path), outputs)))
    }

    /// Parses the contents of a `.drv` file. The derivation's name is taken from `path`.
    pub fn from_aterm(path: &StorePath, text: &[u8]) -> Result<Self> {
        let mut parser = AtermParser { rest: text };
        let name = path.name().strip_suffix(".drv");
        name.and_then(|name| parser.derivation(name)).ok_or_else(|| {
            let offset = text.len() - parser.rest.len();
            Error::input(format!("{path} is not a valid derivation (at byte {offset})"))
        })
    }

    /// Like [`Self::to_aterm`], but writes `inputs` instead of the derivation's input derivations.
    pub(super) fn to_aterm_with_inputs<'a>(
        &self,
        inputs: impl Iterator<Item = (InputName<'a>, impl IntoIterator<Item = &'a String>)>,
    ) -> Vec<u8> {
        let size: usize = self.env.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        let mut out = AtermWriter(Vec::with_capacity(size + 1024));
        out.raw("Derive(").list(&self.outputs, |out, (name, output)| {
            out.raw("(").quoted(name).raw(",");
            match self.output_path(name) {
                Ok(Some(path)) => out.path(&path).raw(","),
                _ => out.quoted("").raw(","),
            };
            let (kind, digest) = match output {
                DerivationOutput::InputAddressed(_) | DerivationOutput::Deferred => {
                    (String::new(), String::new())
                }
                DerivationOutput::Fixed(content) => {
                    let hash = content.hash();
                    let kind = method_and_algorithm(content.method(), hash.algorithm());
                    (kind, hex(hash.digest_as_bytes()))
                }
                DerivationOutput::Floating(method, algorithm) => {
                    (method_and_algorithm(*method, *algorithm), String::new())
                }
            };
            out.quoted(kind).raw(",").quoted(digest).raw(")")
        });
        out.raw(",").list(inputs, |out, (input, outputs)| {
            match input {
                InputName::Path(path) => out.raw("(").path(path),
                InputName::HashModulo(hash) => {
                    out.raw("(").quoted(hash.map(hex_pair).as_flattened())
                }
            };
            out.raw(",").list(outputs, AtermWriter::quoted).raw(")")
        });
        out.raw(",").list(&self.input_sources, AtermWriter::path);
        out.raw(",").quoted(&self.system).raw(",").escaped(&self.builder);
        out.raw(",").list(&self.args, |out, arg| out.escaped(arg));
        out.raw(",").list(&self.env, |out, (name, value)| {
            out.raw("(").escaped(name).raw(",").escaped(value).raw(")")
        });
        out.raw(")");
        out.0
    }
}

/// The prefix with which each content address method is written before a hash algorithm. The empty
/// prefix matches everything, so it must come last.
const METHOD_PREFIXES: [(&str, ContentAddressMethod); 4] = [
    ("r:", ContentAddressMethod::Nar),
    ("text:", ContentAddressMethod::Text),
    ("git:", ContentAddressMethod::Git),
    ("", ContentAddressMethod::Flat),
];

/// Returns a string such as `r:sha256`.
pub(super) fn method_and_algorithm(method: ContentAddressMethod, hash: HashAlgorithm) -> String {
    let prefix = METHOD_PREFIXES
        .iter()
        .find(|(_, known)| *known == method)
        .map_or("", |&(prefix, _)| prefix);
    format!("{prefix}{hash}")
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().flat_map(|&byte| hex_pair(byte)).map(char::from).collect()
}

fn hex_pair(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15].map(|nibble| b"0123456789abcdef"[usize::from(nibble)])
}

struct AtermWriter(Vec<u8>);

impl AtermWriter {
    fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(text.as_ref());
        self
    }

    /// Writes a string in quotes without escaping it. Nix does not escape output names, paths or
    /// the system either.
    fn quoted(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.raw("\"").raw(text).raw("\"")
    }

    fn path(&mut self, path: &StorePath) -> &mut Self {
        self.raw("\"").raw(STORE_DIR).raw("/").raw(nixbase32::encode(path.digest()));
        self.raw("-").raw(path.name()).raw("\"")
    }

    /// Writes a string in quotes, with backslash escapes.
    fn escaped(&mut self, text: &[u8]) -> &mut Self {
        self.raw("\"");
        for chunk in text.chunks(32) {
            // Because nothing here short-circuits, the test compiles to a few vector instructions.
            let may_need_escape = |byte: u8| (byte < b' ') | (byte == b'"') | (byte == b'\\');
            if !chunk.iter().fold(false, |any, &byte| any | may_need_escape(byte)) {
                self.raw(chunk);
                continue;
            }
            for &byte in chunk {
                match byte {
                    b'"' | b'\\' => self.0.extend([b'\\', byte]),
                    b'\n' => self.0.extend(b"\\n"),
                    b'\r' => self.0.extend(b"\\r"),
                    b'\t' => self.0.extend(b"\\t"),
                    _ => self.0.push(byte),
                }
            }
        }
        self.raw("\"")
    }

    fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.raw("[");
        for (index, item) in items.into_iter().enumerate() {
            if index > 0 {
                self.raw(",");
            }
            write(self, item);
        }
        self.raw("]")
    }
}

/// A recursive-descent parser. Each method returns `None` on a syntax error.
struct AtermParser<'a> {
    /// The text that has not been parsed yet.
    rest: &'a [u8],
}

impl AtermParser<'_> {
    fn derivation(&mut self, name: &str) -> Option<Derivation> {
        let derivation = Derivation {
            name: name.to_owned(),
            outputs: self.expect("Derive(")?.list(Self::output)?,
            input_derivations: self.expect(",")?.list(Self::input_derivation)?,
            input_sources: self.expect(",")?.list(Self::path)?,
            system: self.expect(",")?.bytes()?,
            builder: self.expect(",")?.bytes()?,
            args: self.expect(",")?.list(Self::bytes)?,
            env: self.expect(",")?.list(Self::variable)?,
        };
        self.expect(")")?;
        self.rest.is_empty().then_some(derivation)
    }

    fn input_derivation(&mut self) -> Option<(StorePath, BTreeSet<String>)> {
        let path = self.expect("(")?.path()?;
        let outputs = self.expect(",")?.list(Self::text)?;
        self.expect(")")?;
        Some((path, outputs))
    }

    fn variable(&mut self) -> Option<(BString, BString)> {
        let name = self.expect("(")?.bytes()?;
        let value = self.expect(",")?.bytes()?;
        self.expect(")")?;
        Some((name, value))
    }

    /// Parses `(NAME,PATH,METHOD AND ALGORITHM,HASH)`. The fields that are empty decide the kind of
    /// output.
    fn output(&mut self) -> Option<(String, DerivationOutput)> {
        let name = self.expect("(")?.text()?;
        let path = self.expect(",")?.text()?;
        let kind = self.expect(",")?.text()?;
        let digest = self.expect(",")?.text()?;
        self.expect(")")?;
        if kind.is_empty() {
            if path.is_empty() {
                return Some((name, DerivationOutput::Deferred));
            }
            return Some((name, DerivationOutput::InputAddressed(path.parse().ok()?)));
        }
        let (algorithm, method) = METHOD_PREFIXES
            .iter()
            .find_map(|(prefix, method)| Some((kind.strip_prefix(prefix)?, *method)))?;
        let algorithm = algorithm.parse().ok()?;
        if digest.is_empty() {
            return Some((name, DerivationOutput::Floating(method, algorithm)));
        }
        let hash = NixHash::parse(&format!("{algorithm}:{digest}")).ok()?;
        let content = CAHash::from_parts(method, algorithm, hash.digest_as_bytes()).ok()?;
        Some((name, DerivationOutput::Fixed(content)))
    }

    /// Consumes `expected`. If the text continues with anything else, nothing is consumed.
    fn expect(&mut self, expected: &str) -> Option<&mut Self> {
        self.rest = self.rest.strip_prefix(expected.as_bytes())?;
        Some(self)
    }

    fn list<T, C: FromIterator<T>>(
        &mut self,
        mut parse_item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        self.expect("[")?;
        let mut items = Vec::new();
        while self.expect("]").is_none() {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(parse_item(self)?);
        }
        Some(items.into_iter().collect())
    }

    /// Parses a quoted string, and undoes its escapes.
    fn bytes(&mut self) -> Option<BString> {
        self.expect("\"")?;
        let mut bytes = Vec::new();
        loop {
            let (plain, rest) = self.rest.split_at(self.rest.find_byteset(b"\"\\")?);
            bytes.extend_from_slice(plain);
            if rest[0] == b'"' {
                self.rest = &rest[1..];
                return Some(bytes.into());
            }
            bytes.push(match *rest.get(1)? {
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                other => other,
            });
            self.rest = &rest[2..];
        }
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?.into()).ok()
    }

    fn path(&mut self) -> Option<StorePath> {
        StorePath::from_absolute_path(&self.bytes()?).ok()
    }
}
