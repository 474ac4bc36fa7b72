//! Supports derivations with `__structuredAttrs`. Such a derivation stores all its attributes as
//! JSON in one variable, and its builder reads them from the files `.attrs.json` and `.attrs.sh`.

use nix_derivation::StructuredAttrsFiles;

use crate::{Derivation, DerivationOutput, Error, Outputs, Result};

const JSON_VARIABLE: &str = "__json";

impl Derivation {
    /// Returns the contents of `.attrs.json` and `.attrs.sh` for a build with the given output
    /// paths, or `None` if the derivation does not use structured attributes.
    pub fn structured_files(&self, outputs: &Outputs) -> Result<Option<StructuredAttrsFiles>> {
        let Some(json) = self.variable(JSON_VARIABLE) else { return Ok(None) };
        // The files depend only on the output names and on the JSON variable. The other fields are
        // left out, because they may contain bytes that `nix-derivation` refuses.
        let minimal = Self {
            outputs: outputs
                .keys()
                .map(|name| (name.clone(), DerivationOutput::Deferred))
                .collect(),
            env: [(JSON_VARIABLE.into(), json.into())].into(),
            ..Self::default()
        };
        nix_derivation::Derivation::from_aterm_bytes(&minimal.to_aterm(), &self.name)
            .and_then(|derivation| derivation.structured_attrs_files_with_output_paths(outputs))
            .map_err(Error::input)
    }

    /// Returns a Boolean attribute, whether or not the derivation uses structured attributes.
    pub fn flag(&self, name: &str) -> Option<bool> {
        match self.variable(JSON_VARIABLE) {
            Some(json) => {
                serde_json::from_slice::<serde_json::Value>(json).ok()?.get(name)?.as_bool()
            }
            None => self.variable(name).map(|value| value == b"1"),
        }
    }
}
