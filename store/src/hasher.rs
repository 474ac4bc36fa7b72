//! Hashes a stream with any of the algorithms that Nix supports.

use ring::digest::{Context, SHA256};

use crate::{HashAlgorithm, NixHash};

/// An incremental hasher that produces a [`NixHash`].
pub struct Hasher(Implementation);

enum Implementation {
    /// SHA-256 uses `ring`, which has vectorised code for processors without SHA instructions.
    Sha256(Context),
    Other(nix_derivation::NixHasher),
}

impl Hasher {
    pub fn new(algorithm: HashAlgorithm) -> Self {
        Self(match algorithm {
            HashAlgorithm::Sha256 => Implementation::Sha256(Context::new(&SHA256)),
            other => Implementation::Other(nix_derivation::NixHasher::new(other)),
        })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            Implementation::Sha256(hasher) => hasher.update(bytes),
            Implementation::Other(hasher) => hasher.update(bytes),
        }
    }

    pub fn finalize(self) -> NixHash {
        match self.0 {
            Implementation::Sha256(hasher) => {
                NixHash::Sha256(hasher.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
            }
            Implementation::Other(hasher) => hasher.finalize(),
        }
    }
}
