//! Ed25519 keys and signatures in Nix's text format, which is the key's name, a colon, and base 64.

use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs};

use data_encoding::{BASE64, HEXLOWER};
use ring::rand::{self, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use store_core::{Context, Error, ErrorCategory, Result, files};

const PUBLIC_KEY_LENGTH: usize = 32;
/// A secret key consists of a seed of 32 bytes, followed by the public key.
const SECRET_KEY_LENGTH: usize = 64;
const SIGNATURE_LENGTH: usize = 64;

/// A key with which to verify signatures.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    name: String,
    bytes: [u8; PUBLIC_KEY_LENGTH],
}

/// A key with which to sign what is uploaded to a binary cache.
pub struct SecretKey {
    pair: Ed25519KeyPair,
    public: PublicKey,
}

impl PublicKey {
    /// Returns whether any of `signatures` is a valid signature of `text` by this key.
    pub(crate) fn has_signed<'a>(
        &self,
        text: &str,
        signatures: impl IntoIterator<Item = &'a String>,
    ) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.bytes);
        signatures.into_iter().filter_map(|signature| decode::<SIGNATURE_LENGTH>(signature)).any(
            |(name, signature)| {
                name == self.name && key.verify(text.as_bytes(), &signature).is_ok()
            },
        )
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    /// The error does not quote the text, because the user may have given a secret key by mistake.
    fn from_str(text: &str) -> Result<Self> {
        if let Some((name, bytes)) = decode(text) {
            return Ok(Self { name: name.to_owned(), bytes });
        }
        let problem = if decode::<SECRET_KEY_LENGTH>(text).is_some() {
            "a secret key was given as a trusted key"
        } else {
            "a trusted key is not a name, a colon and 44 characters of base 64"
        };
        Err(Error::input(problem).hint("`store key` prints the public key, on the host that signs"))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, BASE64.encode(&self.bytes))
    }
}

impl SecretKey {
    pub fn read(file: &Path) -> Result<Self> {
        let bytes = fs::read(file).path_context("read the secret key", file).map_err(|error| {
            error
                .with_category(ErrorCategory::Input)
                .hint("`store key --secret-key FILE` creates a key")
        })?;
        Self::parse(&String::from_utf8_lossy(&bytes)).ok_or_else(|| {
            Error::input(format!("{} does not hold a secret key", file.display()))
                .hint("a key file has one line: a name, a colon and 88 characters of base 64")
        })
    }

    /// Reads the key in `file`. If the file does not exist, first creates it with a new key, readable only
    /// by its owner.
    pub fn read_or_create(file: &Path) -> Result<Self> {
        if file.symlink_metadata().is_err() {
            let seed: [u8; 32] =
                rand::generate(&SystemRandom::new()).context("make a key")?.expose();
            let pair = Ed25519KeyPair::from_seed_unchecked(&seed).context("make a key")?;
            let public = pair.public_key().as_ref();
            let name = format!("store-{}", HEXLOWER.encode(&public[..4]));
            let text = format!("{name}:{}\n", BASE64.encode(&[&seed, public].concat()));
            files::create_private_file(file, text.as_bytes())?;
        }
        Self::read(file)
    }

    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    pub(crate) fn sign(&self, text: &str) -> String {
        format!("{}:{}", self.public.name, BASE64.encode(self.pair.sign(text.as_bytes()).as_ref()))
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (name, bytes) = decode::<SECRET_KEY_LENGTH>(text)?;
        let (seed, public) = bytes.split_last_chunk::<PUBLIC_KEY_LENGTH>()?;
        let pair = Ed25519KeyPair::from_seed_and_public_key(seed, public).ok()?;
        Some(Self { pair, public: PublicKey { name: name.to_owned(), bytes: *public } })
    }
}

/// Returns the name of the key that claims to have made a signature.
pub(crate) fn signer_name(signature: &str) -> &str {
    signature.split(':').next().unwrap_or_default()
}

/// Returns 40 hexadecimal digits that nobody can guess.
pub(crate) fn random_token() -> Result<String> {
    let bytes: [u8; 20] =
        rand::generate(&SystemRandom::new()).context("get random bytes")?.expose();
    Ok(HEXLOWER.encode(&bytes))
}

/// Parses `NAME:BASE64`, where the data must be `N` bytes long. Tolerates the byte order mark and the
/// surrounding white space that an editor may add.
fn decode<const N: usize>(text: &str) -> Option<(&str, [u8; N])> {
    let (name, encoded) = text.trim_start_matches('\u{feff}').trim().split_once(':')?;
    if name.is_empty() || name.contains(char::is_whitespace) {
        return None;
    }
    Some((name, BASE64.decode(encoded.as_bytes()).ok()?.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::test_support::secret_key;

    #[test]
    fn a_signature_is_valid_only_for_its_own_text_key_and_name() {
        let key = secret_key("one");
        let signature = key.sign("text");
        assert!(key.public().has_signed("text", [&"garbage".to_owned(), &signature]));
        assert!(!key.public().has_signed("other text", [&signature]));
        assert!(!key.public().has_signed("text", [&signature.replacen("one", "two", 1)]));
        let forged = secret_key("two").sign("text").replacen("two", "one", 1);
        assert!(!key.public().has_signed("text", [&forged]));
    }

    #[test]
    fn a_public_key_can_be_parsed_from_its_text() {
        let public = secret_key("one").public().clone();
        assert_eq!(format!("\u{feff}{public}\r\n").parse::<PublicKey>().unwrap(), public);
        for invalid in ["", "name", "name:AAAA", &public.to_string().replacen("one", "", 1)] {
            assert!(invalid.parse::<PublicKey>().is_err(), "{invalid}");
        }
    }

    #[test]
    fn a_new_key_is_private_and_is_not_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("key");
        let key = SecretKey::read_or_create(&file).unwrap();
        assert_eq!(file.metadata().unwrap().mode() & 0o077, 0);
        assert_eq!(SecretKey::read_or_create(&file).unwrap().public(), key.public());
    }

    #[test]
    fn a_secret_key_given_as_a_public_key_is_not_quoted() {
        let secret = BASE64.encode(&[7; SECRET_KEY_LENGTH]);
        let error = format!("name:{secret}").parse::<PublicKey>().unwrap_err().to_string();
        assert!(error.contains("a secret key was given") && !error.contains(&secret), "{error}");
    }
}
