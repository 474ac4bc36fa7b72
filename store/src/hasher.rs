//! Hashes a stream with any of Nix's algorithms.

use ring::digest::{Context, SHA256};

use crate::{HashAlgorithm, NixHash};

pub struct Hasher(State);

enum State {
    /// On a processor without instructions for SHA, `ring` still has vector code.
    Sha256(Context),
    Other(nix_derivation::NixHasher),
}

impl Hasher {
    pub fn new(algorithm: HashAlgorithm) -> Self {
        Self(match algorithm {
            HashAlgorithm::Sha256 => State::Sha256(Context::new(&SHA256)),
            other => State::Other(nix_derivation::NixHasher::new(other)),
        })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            State::Sha256(state) => state.update(bytes),
            State::Other(state) => state.update(bytes),
        }
    }

    pub fn finalize(self) -> NixHash {
        match self.0 {
            State::Sha256(state) => {
                NixHash::Sha256(state.finish().as_ref().try_into().expect("it has 32 bytes"))
            }
            State::Other(state) => state.finalize(),
        }
    }
}
