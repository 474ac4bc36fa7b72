//! Nix's derivations, and the hashes from which the paths of their outputs are computed.
//!
//! The crate `nix-derivation` has a derivation type too. It is not used, because this type must
//! accept arbitrary bytes wherever Nix does.

mod aterm;
mod structured_attrs;

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use nix_derivation::store_path::{build_output_path, hash_placeholder};

use crate::{
    CAHash, ContentAddressMethod, Error, HashAlgorithm, NixHash, Result, StorePath, build_ca_path,
    build_text_path, hash_bytes, nixbase32, output_path_name,
};

/// The store path of each output of a realised derivation, by output name.
pub type Outputs = BTreeMap<String, StorePath>;

/// The contents of a `.drv` file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Derivation {
    /// The name, without `.drv`. It is part of the file's store path, and not of its contents.
    pub name: String,
    pub outputs: BTreeMap<String, DerivationOutput>,
    /// The derivations that this one depends on, each with the names of the outputs that it needs.
    pub input_derivations: BTreeMap<StorePath, BTreeSet<String>>,
    pub input_sources: BTreeSet<StorePath>,
    pub system: BString,
    pub builder: BString,
    pub args: Vec<BString>,
    pub env: BTreeMap<BString, BString>,
}

/// How an output gets its store path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DerivationOutput {
    /// The path is computed from the derivation.
    InputAddressed(StorePath),
    /// The path is computed from the derivation, but only once its content-addressed inputs have
    /// been built.
    Deferred,
    /// The path is computed from the output's hash, which the derivation declares.
    Fixed(CAHash),
    /// The path is computed from the output's contents after the build.
    Floating(ContentAddressMethod, HashAlgorithm),
}

/// The result of Nix's `hashDerivationModulo`. It replaces a derivation's path when the derivations
/// that depend on it are hashed, so that changing how a fixed output is fetched rebuilds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HashModulo {
    pub hash: [u8; 32],
    /// Whether the output paths of dependent derivations are unknown until this one is realised.
    pub deferred: bool,
}

impl Derivation {
    /// Returns the store path of the `.drv` file. `aterm` must be the result of [`Self::to_aterm`].
    pub fn path(&self, aterm: &[u8]) -> Result<StorePath> {
        build_text_path(&format!("{}.drv", self.name), aterm, self.references())
            .map_err(Error::input)
    }

    /// Returns the references of the `.drv` file: its input sources and input derivations.
    pub fn references(&self) -> impl Iterator<Item = &StorePath> {
        self.input_sources.iter().chain(self.input_derivations.keys())
    }

    /// Returns the value of one of the builder's environment variables.
    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        self.env.get(name.as_bytes().as_bstr()).map(|value| value.as_slice())
    }

    /// Returns the path of an output, if it is known before the build.
    pub fn output_path(&self, output: &str) -> Result<Option<StorePath>> {
        match self.outputs.get(output) {
            Some(DerivationOutput::InputAddressed(path)) => Ok(Some(path.clone())),
            Some(DerivationOutput::Fixed(hash)) => {
                let name = output_path_name(&self.name, output).map_err(Error::input)?;
                build_ca_path(&name, hash, [], false).map(Some).map_err(Error::input)
            }
            Some(DerivationOutput::Deferred | DerivationOutput::Floating(..)) => Ok(None),
            None => Err(Error::input(format!("'{}' has no output '{output}'", self.name))),
        }
    }

    /// Computes Nix's `hashDerivationModulo`. `hash_input` must return that hash for the input
    /// derivation at a given path.
    pub fn hash_modulo(
        &self,
        hash_input: impl FnMut(&StorePath) -> Result<HashModulo>,
    ) -> Result<HashModulo> {
        if let Some(DerivationOutput::Fixed(address)) = self.outputs.get("out")
            && let Ok(Some(path)) = self.output_path("out")
        {
            let hash = address.hash();
            let kind = aterm::method_and_algorithm(address.method(), hash.algorithm());
            let text = format!("fixed:out:{kind}:{}:{path}", aterm::hex(hash.digest_as_bytes()));
            return Ok(HashModulo { hash: sha256(text.as_bytes()), deferred: false });
        }
        self.hash_with_inputs(hash_input)
    }

    /// Computes the paths of the deferred outputs, and stores them in `outputs` and in `env`. If an
    /// input's paths are unknown, the outputs stay deferred, and as in Nix their variables are
    /// empty.
    pub fn assign_paths(
        &mut self,
        hash_input: impl FnMut(&StorePath) -> Result<HashModulo>,
    ) -> Result<()> {
        let deferred =
            self.outputs.iter().filter(|(_, output)| **output == DerivationOutput::Deferred);
        let names: Vec<String> = deferred.map(|(name, _)| name.clone()).collect();
        if names.is_empty() {
            return Ok(());
        }
        for name in &names {
            self.env.insert(name.as_str().into(), BString::default());
        }
        let modulo = self.hash_with_inputs(hash_input)?;
        if !modulo.deferred {
            for name in names {
                let path = build_output_path(modulo.hash.into(), &name, &self.name)
                    .map_err(Error::input)?;
                self.env.insert(name.as_str().into(), path.to_absolute_path().into());
                self.outputs.insert(name, DerivationOutput::InputAddressed(path));
            }
        }
        Ok(())
    }

    /// Returns the resolved derivation, in which each input derivation is replaced by the paths of
    /// its outputs. `realised_path` returns the path of one output of an input derivation.
    pub fn resolve(
        &self,
        mut realised_path: impl FnMut(&StorePath, &str) -> Result<StorePath>,
    ) -> Result<Self> {
        let mut resolved = self.clone();
        let mut paths = BTreeMap::new();
        for (input, outputs) in std::mem::take(&mut resolved.input_derivations) {
            for output in outputs {
                let path = realised_path(&input, &output)?;
                paths.insert(upstream_placeholder(&input, &output), path.to_absolute_path());
                resolved.input_sources.insert(path);
            }
        }
        resolved.fill_placeholders(&paths);
        Ok(resolved)
    }

    /// Replaces placeholders in the builder, its arguments and its environment. `values` maps each
    /// placeholder to its replacement.
    pub fn fill_placeholders(&mut self, values: &BTreeMap<String, String>) {
        if values.is_empty() {
            return;
        }
        replace_placeholders(&mut self.builder, values);
        for arg in &mut self.args {
            replace_placeholders(arg, values);
        }
        for (mut name, mut value) in std::mem::take(&mut self.env) {
            replace_placeholders(&mut name, values);
            replace_placeholders(&mut value, values);
            self.env.insert(name, value);
        }
    }

    /// Hashes the ATerm text, with the path of each input derivation replaced by its hash modulo.
    fn hash_with_inputs(
        &self,
        mut hash_input: impl FnMut(&StorePath) -> Result<HashModulo>,
    ) -> Result<HashModulo> {
        let mut deferred =
            self.outputs.values().any(|output| matches!(output, DerivationOutput::Floating(..)));
        let mut inputs = Vec::with_capacity(self.input_derivations.len());
        for (path, outputs) in &self.input_derivations {
            let modulo = hash_input(path)?;
            deferred |= modulo.deferred;
            inputs.extend(outputs.iter().map(|output| (modulo.hash, output)));
        }
        // Input derivations that have the same hash are merged into one input.
        inputs.sort_unstable();
        inputs.dedup();
        let merged = inputs.chunk_by(|(left, _), (right, _)| left == right).map(|group| {
            let (hash, _) = &group[0];
            (aterm::InputName::HashModulo(hash), group.iter().map(|&(_, output)| output))
        });
        let text = self.to_aterm_with_inputs(merged);
        Ok(HashModulo { hash: sha256(&text), deferred })
    }
}

/// Returns the result of `builtins.placeholder`, which stands for one of a derivation's own
/// outputs.
pub fn own_placeholder(output: &str) -> String {
    hash_placeholder(output)
}

/// Returns the placeholder that stands for an output of an input derivation until its path is
/// known.
pub fn upstream_placeholder(derivation: &StorePath, output: &str) -> String {
    let name = derivation.name().strip_suffix(".drv").unwrap_or(derivation.name());
    let suffix = if output == "out" { String::new() } else { format!("-{output}") };
    let text =
        format!("nix-upstream-output:{}:{name}{suffix}", nixbase32::encode(derivation.digest()));
    format!("/{}", nixbase32::encode(&sha256(text.as_bytes())))
}

/// Replaces all placeholders in one pass. Every placeholder is a slash and 52 base-32 digits.
fn replace_placeholders(text: &mut BString, values: &BTreeMap<String, String>) {
    const PLACEHOLDER_LENGTH: usize = 53;
    let mut filled = Vec::new();
    let mut copied_up_to = 0;
    for start in memchr::memchr_iter(b'/', text) {
        let candidate =
            text.get(start..start + PLACEHOLDER_LENGTH).and_then(|bytes| bytes.to_str().ok());
        if let Some(value) = candidate.and_then(|candidate| values.get(candidate)) {
            filled.extend_from_slice(&text[copied_up_to..start]);
            filled.extend_from_slice(value.as_bytes());
            copied_up_to = start + PLACEHOLDER_LENGTH;
        }
    }
    if copied_up_to > 0 {
        filled.extend_from_slice(&text[copied_up_to..]);
        *text = filled.into();
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    match hash_bytes(HashAlgorithm::Sha256, bytes) {
        NixHash::Sha256(digest) => digest,
        _ => unreachable!("SHA-256 was asked for"),
    }
}
