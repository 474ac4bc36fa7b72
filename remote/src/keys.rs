//! Ed25519 keys and signatures, written as Nix writes them: a name, a colon, and base 64.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use data_encoding::{BASE64, HEXLOWER};
use ring::rand::{self, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use store_core::{Context, Error, ErrorCategory, Result, files};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    name: String,
    bytes: [u8; 32],
}

pub struct SecretKey {
    pair: Ed25519KeyPair,
    public: PublicKey,
}

impl PublicKey {
    /// Whether any of `signatures` is this key's, for `text`.
    pub(crate) fn has_signed<'a>(
        &self,
        text: &str,
        signatures: impl IntoIterator<Item = &'a String>,
    ) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.bytes);
        let mut signatures = signatures.into_iter().filter_map(|it| split::<64>(it));
        signatures.any(|(name, it)| name == self.name && key.verify(text.as_bytes(), &it).is_ok())
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    /// No error quotes the text, which may be a secret key.
    fn from_str(text: &str) -> Result<Self> {
        let problem = match split(text) {
            Some((name, bytes)) => return Ok(Self { name: name.to_owned(), bytes }),
            None if split::<64>(text).is_some() => "a secret key was given as a trusted key",
            None => "a trusted key is not a name, a colon and 44 characters of base 64",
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
        let text =
            std::fs::read(file).path_context("read the secret key", file).map_err(|error| {
                error
                    .with_category(ErrorCategory::Input)
                    .hint("`store key --secret-key FILE` makes one")
            })?;
        Self::parse(&String::from_utf8_lossy(&text)).ok_or_else(|| {
            Error::input(format!("{} does not hold a secret key", file.display()))
                .hint("it takes one line: a name, a colon and 88 characters of base 64")
        })
    }

    /// Makes a key at `file`, for its owner alone, unless there is one.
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

    fn parse(text: &str) -> Option<Self> {
        let (name, bytes) = split::<64>(text)?;
        let (seed, public) = bytes.split_last_chunk::<32>()?;
        let pair = Ed25519KeyPair::from_seed_and_public_key(seed, public).ok()?;
        Some(Self { pair, public: PublicKey { name: name.to_owned(), bytes: *public } })
    }
}

/// Returns 40 hexadecimal digits that nobody can guess.
pub fn random_token() -> Result<String> {
    let bytes: [u8; 20] =
        rand::generate(&SystemRandom::new()).context("get random bytes")?.expose();
    Ok(HEXLOWER.encode(&bytes))
}

fn split<const N: usize>(text: &str) -> Option<(&str, [u8; N])> {
    let (name, encoded) = text.trim_start_matches('\u{feff}').trim().split_once(':')?;
    let bytes = BASE64.decode(encoded.as_bytes()).ok()?.try_into().ok()?;
    (!name.is_empty() && !name.contains(char::is_whitespace)).then_some((name, bytes))
}
