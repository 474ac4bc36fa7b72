//! The text of a `.drv` file.

use bstr::{BString, ByteSlice};

use super::{Derivation, Output};
use crate::{
    CAHash, ContentAddressMethod, Error, HashAlgorithm, NixHash, Result, STORE_DIR, StorePath,
    nixbase32,
};

/// How the text names an input derivation.
pub(super) enum Input<'a> {
    Path(&'a StorePath),
    Modulo(&'a [u8; 32]),
}

impl Derivation {
    pub fn to_aterm(&self) -> Vec<u8> {
        let inputs = self.input_derivations.iter();
        self.write(inputs.map(|(path, outputs)| (Input::Path(path), outputs)))
    }

    /// Reads the text of the derivation at `path`.
    pub fn from_aterm(path: &StorePath, text: &[u8]) -> Result<Self> {
        let mut parser = Parser { rest: text };
        let name = path.name().strip_suffix(".drv");
        name.and_then(|name| parser.derivation(name)).ok_or_else(|| {
            let offset = text.len() - parser.rest.len();
            Error::input(format!("{path} is not a valid derivation (at byte {offset})"))
        })
    }

    /// Writes the text with `inputs` in the place of the input derivations.
    pub(super) fn write<'a>(
        &self,
        inputs: impl Iterator<Item = (Input<'a>, impl IntoIterator<Item = &'a String>)>,
    ) -> Vec<u8> {
        let size: usize = self.env.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        let mut out = Writer(Vec::with_capacity(size + 1024));
        out.raw("Derive(").list(&self.outputs, |out, (name, output)| {
            out.raw("(").verbatim(name).raw(",");
            match self.output_path(name) {
                Ok(Some(path)) => out.path(&path).raw(","),
                _ => out.verbatim("").raw(","),
            };
            let (kind, digest) = match output {
                Output::InputAddressed(_) | Output::Deferred => Default::default(),
                Output::Fixed(content) => {
                    let hash = content.hash();
                    let kind = method_and_algorithm(content.method(), hash.algorithm());
                    (kind, hex(hash.digest_as_bytes()))
                }
                Output::Floating(method, algorithm) => {
                    (method_and_algorithm(*method, *algorithm), String::new())
                }
            };
            out.verbatim(kind).raw(",").verbatim(digest).raw(")")
        });
        out.raw(",").list(inputs, |out, (input, outputs)| {
            match input {
                Input::Path(path) => out.raw("(").path(path),
                Input::Modulo(hash) => out.raw("(").verbatim(hash.map(hex_pair).as_flattened()),
            };
            out.raw(",").list(outputs, Writer::verbatim).raw(")")
        });
        out.raw(",").list(&self.input_sources, Writer::path);
        out.raw(",").verbatim(&self.system).raw(",").escaped(&self.builder);
        out.raw(",").list(&self.args, |out, arg| out.escaped(arg));
        out.raw(",").list(&self.env, |out, (name, value)| {
            out.raw("(").escaped(name).raw(",").escaped(value).raw(")")
        });
        out.raw(")");
        out.0
    }
}

const METHODS: [(&str, ContentAddressMethod); 4] = [
    ("r:", ContentAddressMethod::Nar),
    ("text:", ContentAddressMethod::Text),
    ("git:", ContentAddressMethod::Git),
    ("", ContentAddressMethod::Flat),
];

pub(super) fn method_and_algorithm(method: ContentAddressMethod, hash: HashAlgorithm) -> String {
    let prefix = METHODS.iter().find(|(_, known)| *known == method).map_or("", |found| found.0);
    format!("{prefix}{hash}")
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().flat_map(|&byte| hex_pair(byte)).map(char::from).collect()
}

fn hex_pair(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15].map(|nibble| b"0123456789abcdef"[usize::from(nibble)])
}

struct Writer(Vec<u8>);

impl Writer {
    fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(text.as_ref());
        self
    }

    /// Nix does not escape names, paths or the system.
    fn verbatim(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.raw("\"").raw(text).raw("\"")
    }

    fn path(&mut self, path: &StorePath) -> &mut Self {
        self.raw("\"").raw(STORE_DIR).raw("/").raw(nixbase32::encode(path.digest()));
        self.raw("-").raw(path.name()).raw("\"")
    }

    fn escaped(&mut self, text: &[u8]) -> &mut Self {
        self.raw("\"");
        for chunk in text.chunks(32) {
            // Without an early exit, this test compiles to a few vector instructions.
            let special = |byte: u8| (byte < b' ') | (byte == b'"') | (byte == b'\\');
            if !chunk.iter().fold(false, |any, &byte| any | special(byte)) {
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
            write(self.raw(if index > 0 { "," } else { "" }), item);
        }
        self.raw("]")
    }
}

struct Parser<'a> {
    rest: &'a [u8],
}

impl Parser<'_> {
    fn derivation(&mut self, name: &str) -> Option<Derivation> {
        let derivation = Derivation {
            name: name.to_owned(),
            outputs: self.skip("Derive(")?.list(Self::output)?,
            input_derivations: self.skip(",")?.list(|p| {
                let input = (p.skip("(")?.path()?, p.skip(",")?.list(Self::text)?);
                p.skip(")").map(|_| input)
            })?,
            input_sources: self.skip(",")?.list(Self::path)?,
            system: self.skip(",")?.bytes()?,
            builder: self.skip(",")?.bytes()?,
            args: self.skip(",")?.list(Self::bytes)?,
            env: self.skip(",")?.list(|p| {
                let variable = (p.skip("(")?.bytes()?, p.skip(",")?.bytes()?);
                p.skip(")").map(|_| variable)
            })?,
        };
        self.skip(")")?.rest.is_empty().then_some(derivation)
    }

    fn output(&mut self) -> Option<(String, Output)> {
        let (name, path) = (self.skip("(")?.text()?, self.skip(",")?.text()?);
        let (kind, digest) = (self.skip(",")?.text()?, self.skip(",")?.text()?);
        self.skip(")")?;
        if kind.is_empty() {
            let known = || path.parse().ok().map(Output::InputAddressed);
            return Some((name, if path.is_empty() { Output::Deferred } else { known()? }));
        }
        let (algorithm, method) = METHODS
            .iter()
            .find_map(|(prefix, method)| Some((kind.strip_prefix(prefix)?, *method)))?;
        let algorithm = algorithm.parse().ok()?;
        if digest.is_empty() {
            return Some((name, Output::Floating(method, algorithm)));
        }
        let hash = NixHash::parse(&format!("{algorithm}:{digest}")).ok()?;
        let content = CAHash::from_parts(method, algorithm, hash.digest_as_bytes()).ok()?;
        Some((name, Output::Fixed(content)))
    }

    fn skip(&mut self, expected: &str) -> Option<&mut Self> {
        self.rest = self.rest.strip_prefix(expected.as_bytes())?;
        Some(self)
    }

    fn list<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        self.skip("[")?;
        let mut items = Vec::new();
        while self.skip("]").is_none() {
            items.push(item(self.skip(if items.is_empty() { "" } else { "," })?)?);
        }
        Some(items.into_iter().collect())
    }

    fn bytes(&mut self) -> Option<BString> {
        self.skip("\"")?;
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
