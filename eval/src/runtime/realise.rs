//! Builds the derivation outputs that a string refers to, so that the evaluator can read them. Nix
//! calls this "import from derivation". The host, which is the program that embeds the evaluator,
//! runs the builds.

use bstr::ByteSlice;
use store_core::upstream_placeholder;

use super::{ContextElement, coerce, store};
use crate::Interpreter;
use crate::error::{Error, Result};
use crate::value::{NixString, RawValue};

/// Coerces a value to a normalised path, and builds the outputs in its context.
pub(crate) fn to_built_path(interp: &Interpreter, value: RawValue) -> Result<Vec<u8>> {
    build_context(interp, coerce::to_path(interp, value)?)
}

/// Builds the outputs in a string's context. Returns the string's text, with each output's
/// placeholder replaced by its store path.
pub(crate) fn build_context(interp: &Interpreter, string: NixString) -> Result<Vec<u8>> {
    let mut text = string.bytes().to_vec();
    let mut outputs = Vec::new();
    for dependency in interp.contexts.elements_of(string) {
        match &*dependency {
            ContextElement::Output(derivation, output) => {
                outputs.push((derivation.clone(), output.clone()));
            }
            ContextElement::Path(object) | ContextElement::Derivation(object) => {
                interp.host.ensure_valid(object).map_err(Error::from_host)?;
                store::allow_reading(interp, object);
            }
        }
    }
    if outputs.is_empty() {
        return Ok(text);
    }
    let built = interp.host.realise(&outputs).map_err(Error::from_host)?;
    for ((derivation, output), object) in outputs.iter().zip(built) {
        text = text.replace(upstream_placeholder(derivation, output), object.to_absolute_path());
        if interp.options.pure {
            for member in &store::closure(interp, &object)? {
                store::allow_reading(interp, member);
            }
        }
    }
    Ok(text)
}
