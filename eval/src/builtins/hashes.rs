//! Hashing, and the ways to write a hash.

use data_encoding::{BASE64, HEXLOWER, HEXLOWER_PERMISSIVE};
use store_core::{HashAlgorithm, NixHash, hash_bytes, nixbase32};

use crate::error::{Error, Result, bail};
use crate::runtime::Machine;
use crate::value::{Builtin, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("hashString", "!!", |m, args| {
        Ok(hex_hash(m, algorithm(m.utf8(args[0])?)?, m.string(args[1])?.bytes()))
    }),
    Builtin::new("hashFile", "!!", |m, args| {
        Ok(hex_hash(m, algorithm(m.utf8(args[0])?)?, &m.read_file(&m.realised_path(args[1])?)?))
    }),
    Builtin::new("convertHash", "!", convert_hash),
];

fn hex_hash(m: &Machine, algorithm: HashAlgorithm, bytes: &[u8]) -> Val {
    m.new_string(HEXLOWER.encode(hash_bytes(algorithm, bytes).digest_as_bytes()))
}

pub(super) fn algorithm(name: &str) -> Result<HashAlgorithm> {
    match name.parse() {
        Ok(HashAlgorithm::Blake3) | Err(_) => {
            bail!("unknown hash algorithm '{name}': expected 'md5', 'sha1', 'sha256' or 'sha512'")
        }
        Ok(algorithm) => Ok(algorithm),
    }
}

fn digest_length(algorithm: HashAlgorithm) -> usize {
    match algorithm {
        HashAlgorithm::Md5 => 16,
        HashAlgorithm::Sha1 => 20,
        HashAlgorithm::Sha256 | HashAlgorithm::Blake3 => 32,
        HashAlgorithm::Sha512 => 64,
    }
}

/// Reads a hash in any of Nix's notations. The algorithm is needed if the text does not name one.
fn parse(text: &str, expected: Option<HashAlgorithm>) -> Result<NixHash> {
    let (prefixed, sri) = (text.split_once(':'), text.split_once('-'));
    let (algorithm, digits) = match (prefixed.or(sri), expected) {
        (Some((name, digits)), _) => (algorithm(name)?, digits),
        (None, Some(algorithm)) => (algorithm, text),
        (None, None) => bail!("the hash '{text}' does not name its algorithm, and none is given"),
    };
    if let Some(expected) = expected.filter(|&expected| expected != algorithm) {
        bail!("the hash '{text}' should be of type {expected}");
    }
    let (length, is_sri) = (digest_length(algorithm), prefixed.is_none() && sri.is_some());
    let digest = match digits.len() {
        size if is_sri || size == BASE64.encode_len(length) => decode_base64(digits),
        size if size == 2 * length => HEXLOWER_PERMISSIVE.decode(digits.as_bytes()).ok(),
        size if size == nixbase32::encoded_len(length) => nixbase32::decode(digits.as_bytes()).ok(),
        _ => bail!("the hash '{text}' has the wrong length for {algorithm}"),
    };
    let hash =
        digest.and_then(|digest| NixHash::from_algorithm_and_digest(algorithm, &digest).ok());
    hash.ok_or_else(|| Error::new(format!("'{text}' is not a valid {algorithm} hash")))
}

/// As lax as Nix, on which published hashes rely: padding and the last bits go unchecked.
fn decode_base64(digits: &str) -> Option<Vec<u8>> {
    let mut lax = data_encoding::BASE64_NOPAD.specification();
    lax.check_trailing_bits = false;
    lax.ignore.push('\n');
    lax.encoding().ok()?.decode(digits.split('=').next()?.as_bytes()).ok()
}

/// Like [`parse`], but an empty text stands for a hash that is still to be found out.
pub(super) fn parse_or_zero(
    m: &Machine,
    text: &str,
    expected: Option<HashAlgorithm>,
) -> Result<NixHash> {
    let Some(algorithm) = expected.filter(|_| text.is_empty()) else {
        return parse(text, expected);
    };
    let zero = parse(&"00".repeat(digest_length(algorithm)), expected)?;
    m.host.warn(format!("found an empty hash, and assumed '{}'", zero.to_sri_string()).as_bytes());
    Ok(zero)
}

/// The SHA-256 that an optional argument of a builtin gives.
pub(super) fn expected_sha256(m: &Machine, argument: Option<Val>) -> Result<Option<NixHash>> {
    argument.map(|hash| parse_or_zero(m, m.utf8(hash)?, Some(HashAlgorithm::Sha256))).transpose()
}

fn convert_hash(m: &Machine, args: &[Val]) -> Result<Val> {
    let set = m.attrs(args[0])?;
    let text = |name| m.utf8(m.required(set, m.intern(name))?);
    let expected =
        set.get(m.intern("hashAlgo")).map(|name| algorithm(m.utf8(name)?)).transpose()?;
    let hash = parse(text("hash")?, expected)?;
    Ok(m.new_string(match text("toHashFormat")? {
        "base16" => HEXLOWER.encode(hash.digest_as_bytes()),
        "nix32" | "base32" => nixbase32::encode(hash.digest_as_bytes()),
        "base64" => BASE64.encode(hash.digest_as_bytes()),
        "sri" => hash.to_sri_string(),
        other => {
            bail!("unknown hash format '{other}': expected 'base16', 'nix32', 'base64' or 'sri'")
        }
    }))
}
