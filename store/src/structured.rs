//! The files through which a derivation with `__structuredAttrs` gives its builder its attributes.

use nix_derivation::StructuredAttrsFiles;

use crate::{Derivation, Error, Output, Outputs, Result};

const VARIABLE: &str = "__json";

impl Derivation {
    /// `.attrs.json` and `.attrs.sh` for a build at `outputs`, if the attributes are structured.
    pub fn structured_files(&self, outputs: &Outputs) -> Result<Option<StructuredAttrsFiles>> {
        let Some(json) = self.variable(VARIABLE) else { return Ok(None) };
        // The rest may hold bytes that `nix-derivation` refuses, and does not enter the files.
        let bare = Self {
            outputs: outputs.keys().map(|name| (name.clone(), Output::Deferred)).collect(),
            env: [(VARIABLE.into(), json.into())].into(),
            ..Self::default()
        };
        nix_derivation::Derivation::from_aterm_bytes(&bare.to_aterm(), &self.name)
            .and_then(|derivation| derivation.structured_attrs_files_with_output_paths(outputs))
            .map_err(Error::input)
    }

    /// An attribute that is true or false, whether or not the attributes are structured.
    pub fn flag(&self, name: &str) -> Option<bool> {
        match self.variable(VARIABLE) {
            Some(json) => {
                serde_json::from_slice::<serde_json::Value>(json).ok()?.get(name)?.as_bool()
            }
            None => self.variable(name).map(|value| value == b"1"),
        }
    }
}
