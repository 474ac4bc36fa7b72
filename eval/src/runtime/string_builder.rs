//! The buffer in which Nix strings are concatenated. It gathers their bytes and their context, which
//! is the set of store paths and derivation outputs that a string refers to.

use crate::error::{Error, Result};
use crate::value::{ContextId, MAX_STRING_LENGTH, NixString};

/// Accumulates the bytes and the context of a new string. It holds no heap values, so the garbage
/// collector need not see it.
#[derive(Default)]
pub(crate) struct StringBuilder {
    pub(crate) bytes: Vec<u8>,
    pub(crate) context: Vec<ContextId>,
}

impl StringBuilder {
    /// Appends a string's bytes and context.
    #[inline]
    pub(crate) fn push(&mut self, string: NixString) -> Result<()> {
        self.check_room(string.bytes().len())?;
        self.bytes.extend_from_slice(string.bytes());
        // Substrings of one string each carry its whole context, so skip an immediate repeat.
        if string.context().is_some() && !self.context.ends_with(string.context_ids()) {
            self.context.extend_from_slice(string.context_ids());
        }
        Ok(())
    }

    /// Fails if `more` further bytes would make the string too long.
    #[inline]
    pub(crate) fn check_room(&self, more: usize) -> Result<()> {
        if self.bytes.len() + more > MAX_STRING_LENGTH { Err(too_long()) } else { Ok(()) }
    }
}

#[cold]
fn too_long() -> Error {
    Error::new("cannot make a string of more than 1 GiB")
}
