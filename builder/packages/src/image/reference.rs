//! Parses the names of container images, such as `postgres:16`, and their digests, by Docker's rules.

use std::fmt::{self, Display};
use std::str::FromStr;

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use store_core::{Error, HashAlgorithm, Hasher, NixHash, Result};

/// The registry of an image whose name has none.
pub(super) const DOCKER_HUB: &str = "docker.io";
const MAX_TAG_LENGTH: usize = 128;

/// The name of an image in a registry: `[REGISTRY/]PATH[:TAG][@DIGEST]`.
#[derive(Debug, PartialEq)]
pub(super) struct Reference {
    /// A host name, perhaps with a port.
    pub registry: String,
    /// The repository's path inside the registry, such as `library/postgres`.
    pub path: String,
    pub tag: String,
    /// If this is set, it decides which image is meant, and the tag has no effect.
    pub digest: Option<Sha256>,
}

/// A SHA-256 digest. Its text is `sha256:` and 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Sha256([u8; 32]);

impl Reference {
    pub(super) fn parse(text: &str) -> Result<Self> {
        // The text is not quoted here, because it may hold a password.
        if text.contains("://") {
            return Err(Error::input("the name of an image is not a URL")
                .hint("write it as for `docker pull`, such as \"example.org/team/api:1.2\""));
        }
        let invalid = |problem: &str| {
            let error = Error::input(format!("'{text}' is not the name of an image: {problem}"));
            error.hint("a name looks like \"postgres:16\"; write a file as a path without quotes, such as ./api.tar")
        };
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => {
                (name, Some(digest.parse().map_err(|problem: String| invalid(&problem))?))
            }
            None => (text, None),
        };
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (name, "latest"),
        };
        let (registry, path) = match name.split_once('/') {
            Some((first, path)) if first.contains(['.', ':']) || first == "localhost" => {
                (first, path)
            }
            _ => (DOCKER_HUB, name),
        };
        let registry = if registry == "index.docker.io" { DOCKER_HUB } else { registry };
        let has_only = |text: &str, others: &str| {
            text.chars()
                .all(|character| character.is_ascii_alphanumeric() || others.contains(character))
        };
        if !has_only(registry, ".-:[]") || registry.starts_with(['.', '-', ':']) {
            return Err(invalid("its registry is not a host name"));
        }
        let is_valid_component = |component: &str| {
            component.starts_with(char::is_alphanumeric)
                && component.ends_with(char::is_alphanumeric)
                && has_only(component, "._-")
                && !component.contains(char::is_uppercase)
        };
        if !path.split('/').all(is_valid_component) {
            return Err(invalid(
                "a repository has only lower-case letters, digits, '.', '_', '-' and '/'",
            ));
        }
        if !(1..=MAX_TAG_LENGTH).contains(&tag.len())
            || !has_only(tag, "._-")
            || tag.starts_with(['.', '-'])
        {
            return Err(invalid("a tag is up to 128 letters, digits, '.', '_' and '-'"));
        }
        let is_official = registry == DOCKER_HUB && !path.contains('/');
        let path = if is_official { format!("library/{path}") } else { path.to_owned() };
        Ok(Self { registry: registry.to_owned(), path, tag: tag.to_owned(), digest })
    }

    /// Returns `REGISTRY/PATH`.
    pub(super) fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.path)
    }

    /// Returns `REGISTRY/PATH:TAG`, under which the lock file has the image's digest.
    pub(super) fn tagged_name(&self) -> String {
        format!("{}:{}", self.repository(), self.tag)
    }
}

impl Sha256 {
    pub(super) fn of(bytes: &[u8]) -> Self {
        let mut hasher = Self::hasher();
        hasher.update(bytes);
        Self::from_hasher(hasher)
    }

    pub(super) fn hasher() -> Hasher {
        Hasher::new(HashAlgorithm::Sha256)
    }

    /// Finishes a hasher from [`Self::hasher`].
    pub(super) fn from_hasher(hasher: Hasher) -> Self {
        Self(hasher.finalize().digest_as_bytes().try_into().expect("the hasher computes SHA-256"))
    }

    pub(super) fn to_nix_hash(self) -> NixHash {
        NixHash::Sha256(self.0)
    }

    pub(crate) fn to_hex(self) -> String {
        HEXLOWER.encode(&self.0)
    }

    /// Fails unless `actual`, the digest of some data, is this digest.
    pub(super) fn verify(&self, actual: &Self) -> Result<()> {
        if self == actual {
            return Ok(());
        }
        Err(Error::failure(format!("the digest is wrong: it should be {self}, and is {actual}")))
    }
}

impl FromStr for Sha256 {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes =
            text.strip_prefix("sha256:").and_then(|hex| HEXLOWER.decode(hex.as_bytes()).ok());
        let digest = bytes.and_then(|bytes| bytes.try_into().ok());
        digest.map(Self).ok_or("a digest must be `sha256:` and 64 hexadecimal digits".into())
    }
}

impl TryFrom<String> for Sha256 {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Sha256> for String {
    fn from(digest: Sha256) -> Self {
        digest.to_string()
    }
}

impl Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.to_hex())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_gets_dockers_defaults() {
        for (text, full) in [
            ("postgres", "docker.io/library/postgres:latest"),
            ("postgres:16", "docker.io/library/postgres:16"),
            ("index.docker.io/postgres:16", "docker.io/library/postgres:16"),
            ("team/api", "docker.io/team/api:latest"),
            ("localhost/api", "localhost/api:latest"),
            ("example.org:5000/a/b_c:V1.2-x", "example.org:5000/a/b_c:V1.2-x"),
            ("[::1]:5000/api", "[::1]:5000/api:latest"),
        ] {
            assert_eq!(Reference::parse(text).unwrap().tagged_name(), full);
        }
        let digest = Sha256::of(b"");
        assert_eq!(Reference::parse(&format!("a:1@{digest}")).unwrap().digest, Some(digest));
    }

    #[test]
    fn a_name_cannot_change_the_url_that_it_becomes_a_part_of() {
        for text in [
            "",
            "./api.tar",
            "a/../b",
            "Api",
            "a:",
            "a:b?c",
            "a#b.org/c",
            "a@sha256:0",
            "https://a/b",
            "a//b",
        ] {
            assert!(Reference::parse(text).is_err(), "{text}");
        }
    }
}
