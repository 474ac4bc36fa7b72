//! Nix's derivations, and the hashes that name their outputs.
//!
//! Everything that Nix leaves unchecked is bytes here, which is why this is not the type of
//! `nix-derivation`.

mod aterm;

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use nix_derivation::store_path::{build_output_path, hash_placeholder};

use crate::{
    CAHash, ContentAddressMethod, Error, HashAlgorithm, NixHash, Result, StorePath, build_ca_path,
    build_text_path, hash_bytes, nixbase32, output_path_name,
};

/// The store path of each output of a derivation that was realised.
pub type Outputs = BTreeMap<String, StorePath>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Derivation {
    /// Without `.drv`. It is not part of the text.
    pub name: String,
    pub outputs: BTreeMap<String, Output>,
    /// The outputs wanted of each other derivation.
    pub input_derivations: BTreeMap<StorePath, BTreeSet<String>>,
    pub input_sources: BTreeSet<StorePath>,
    pub system: BString,
    pub builder: BString,
    pub args: Vec<BString>,
    pub env: BTreeMap<BString, BString>,
}

/// How an output gets its store path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// From the derivation.
    InputAddressed(StorePath),
    /// From the derivation, once its content-addressed inputs have paths.
    Deferred,
    /// From its contents, which are known beforehand.
    Fixed(CAHash),
    /// From whatever contents the build gives it.
    Floating(ContentAddressMethod, HashAlgorithm),
}

/// What stands for a derivation in the hashes of those that depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modulo {
    pub hash: [u8; 32],
    /// Output paths downstream are unknown until this derivation is realised.
    pub deferred: bool,
}

impl Derivation {
    /// The path of the `.drv` file, given this derivation's [`Self::to_aterm`].
    pub fn path(&self, aterm: &[u8]) -> Result<StorePath> {
        build_text_path(&format!("{}.drv", self.name), aterm, self.references())
            .map_err(Error::input)
    }

    /// What the `.drv` file refers to.
    pub fn references(&self) -> impl Iterator<Item = &StorePath> {
        self.input_sources.iter().chain(self.input_derivations.keys())
    }

    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        self.env.get(name.as_bytes().as_bstr()).map(|value| value.as_slice())
    }

    /// The path of an output, if it is known before the build.
    pub fn output_path(&self, output: &str) -> Result<Option<StorePath>> {
        match self.outputs.get(output) {
            Some(Output::InputAddressed(path)) => Ok(Some(path.clone())),
            Some(Output::Fixed(hash)) => {
                let name = output_path_name(&self.name, output).map_err(Error::input)?;
                build_ca_path(&name, hash, [], false).map(Some).map_err(Error::input)
            }
            Some(Output::Deferred | Output::Floating(..)) => Ok(None),
            None => Err(Error::input(format!("'{}' has no output '{output}'", self.name))),
        }
    }

    /// The hash that stands for this derivation downstream. `input` gives those of its inputs.
    pub fn modulo(&self, input: impl FnMut(&StorePath) -> Result<Modulo>) -> Result<Modulo> {
        if let (Some(Output::Fixed(content)), Some(path)) =
            (self.outputs.get("out"), self.output_path("out").ok().flatten())
        {
            let hash = content.hash();
            let kind = aterm::method_and_algorithm(content.method(), hash.algorithm());
            let text = format!("fixed:out:{kind}:{}:{path}", aterm::hex(hash.digest_as_bytes()));
            return Ok(Modulo { hash: sha256(text.as_bytes()), deferred: false });
        }
        self.hash_with_inputs(input)
    }

    /// Gives paths to the [`Output::Deferred`] outputs, in `outputs` and in `env`, unless an input
    /// is deferred too. As in Nix, their variables are first set to be empty.
    pub fn assign_paths(&mut self, input: impl FnMut(&StorePath) -> Result<Modulo>) -> Result<()> {
        let deferred = self.outputs.iter().filter(|(_, output)| **output == Output::Deferred);
        let names: Vec<String> = deferred.map(|(name, _)| name.clone()).collect();
        if names.is_empty() {
            return Ok(());
        }
        for name in &names {
            self.env.insert(name.as_str().into(), BString::default());
        }
        let modulo = self.hash_with_inputs(input)?;
        if !modulo.deferred {
            for name in names {
                let path = build_output_path(modulo.hash.into(), &name, &self.name)
                    .map_err(Error::input)?;
                self.env.insert(name.as_str().into(), path.to_absolute_path().into());
                self.outputs.insert(name, Output::InputAddressed(path));
            }
        }
        Ok(())
    }

    /// Replaces each input derivation by the outputs it was realised to, and their placeholders by
    /// their paths.
    pub fn resolve(
        &self,
        mut realised: impl FnMut(&StorePath, &str) -> Result<StorePath>,
    ) -> Result<Self> {
        let mut resolved = self.clone();
        let mut paths = BTreeMap::new();
        for (input, outputs) in std::mem::take(&mut resolved.input_derivations) {
            for output in outputs {
                let path = realised(&input, &output)?;
                paths.insert(upstream_placeholder(&input, &output), path.to_absolute_path());
                resolved.input_sources.insert(path);
            }
        }
        resolved.fill_placeholders(&paths);
        Ok(resolved)
    }

    /// Replaces placeholders wherever the builder would see them.
    pub fn fill_placeholders(&mut self, values: &BTreeMap<String, String>) {
        if values.is_empty() {
            return;
        }
        fill(&mut self.builder, values);
        self.args.iter_mut().for_each(|arg| fill(arg, values));
        for (mut name, mut value) in std::mem::take(&mut self.env) {
            fill(&mut name, values);
            fill(&mut value, values);
            self.env.insert(name, value);
        }
    }

    fn hash_with_inputs(
        &self,
        mut input: impl FnMut(&StorePath) -> Result<Modulo>,
    ) -> Result<Modulo> {
        let mut deferred = self.outputs.values().any(|o| matches!(o, Output::Floating(..)));
        let mut wanted = Vec::with_capacity(self.input_derivations.len());
        for (path, outputs) in &self.input_derivations {
            let modulo = input(path)?;
            deferred |= modulo.deferred;
            wanted.extend(outputs.iter().map(|output| (modulo.hash, output)));
        }
        // Inputs with one hash count as one input.
        wanted.sort_unstable();
        wanted.dedup();
        let text = self.write(wanted.chunk_by(|a, b| a.0 == b.0).map(|input| {
            (aterm::Input::Modulo(&input[0].0), input.iter().map(|&(_, output)| output))
        }));
        Ok(Modulo { hash: sha256(&text), deferred })
    }
}

/// What `builtins.placeholder` gives: it stands for one of a derivation's own outputs.
pub fn own_placeholder(output: &str) -> String {
    hash_placeholder(output)
}

/// Stands for an output of another derivation until that is realised.
pub fn upstream_placeholder(derivation: &StorePath, output: &str) -> String {
    let name = derivation.name().strip_suffix(".drv").unwrap_or(derivation.name());
    let suffix = if output == "out" { String::new() } else { format!("-{output}") };
    let text =
        format!("nix-upstream-output:{}:{name}{suffix}", nixbase32::encode(derivation.digest()));
    format!("/{}", nixbase32::encode(&sha256(text.as_bytes())))
}

/// Every placeholder is a slash and 52 digits, so one pass finds them all.
fn fill(text: &mut BString, values: &BTreeMap<String, String>) {
    const LENGTH: usize = 53;
    let mut filled = Vec::new();
    let mut done = 0;
    for start in memchr::memchr_iter(b'/', text) {
        let candidate = text.get(start..start + LENGTH).and_then(|bytes| bytes.to_str().ok());
        if let Some(value) = candidate.and_then(|candidate| values.get(candidate)) {
            filled.extend_from_slice(&text[done..start]);
            filled.extend_from_slice(value.as_bytes());
            done = start + LENGTH;
        }
    }
    if done > 0 {
        filled.extend_from_slice(&text[done..]);
        *text = filled.into();
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    match hash_bytes(HashAlgorithm::Sha256, bytes) {
        NixHash::Sha256(digest) => digest,
        _ => unreachable!("SHA-256 was asked for"),
    }
}
