//! The builtins that compute and convert hashes, and the parser for Nix's hash notations.

use data_encoding::{BASE64, HEXLOWER, HEXLOWER_PERMISSIVE};
use store_core::{HashAlgorithm, NixHash, hash_bytes, nixbase32};

use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::runtime::{files, realise};
use crate::value::Strictness::Strict;
use crate::value::{NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("hashString", &[Strict, Strict], |interp, args| {
        Ok(hex_hash(
            interp,
            algorithm(interp.force_utf8(args[0])?)?,
            interp.force_string(args[1])?.bytes(),
        ))
    }),
    NixBuiltin::new("hashFile", &[Strict, Strict], |interp, args| {
        let algorithm = algorithm(interp.force_utf8(args[0])?)?;
        let contents = files::read_file(interp, &realise::to_built_path(interp, args[1])?)?;
        Ok(hex_hash(interp, algorithm, &contents))
    }),
    NixBuiltin::new("convertHash", &[Strict], convert_hash),
];

fn hex_hash(interp: &Interpreter, algorithm: HashAlgorithm, bytes: &[u8]) -> RawValue {
    interp.new_string(HEXLOWER.encode(hash_bytes(algorithm, bytes).digest_as_bytes()))
}

/// Parses the name of a hash algorithm. BLAKE3 is rejected, because Nix 2.26 does not have it.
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

/// Parses a hash in SRI form, or in hexadecimal, Nix's base 32 or base 64 with an optional
/// `algorithm:` prefix. `expected` is required if the text does not name its algorithm.
fn parse(text: &str, expected: Option<HashAlgorithm>) -> Result<NixHash> {
    let prefixed = text.split_once(':');
    let sri = text.split_once('-');
    let (algorithm, digits) = match (prefixed.or(sri), expected) {
        (Some((name, digits)), _) => (algorithm(name)?, digits),
        (None, Some(algorithm)) => (algorithm, text),
        (None, None) => bail!("the hash '{text}' does not name its algorithm, and none is given"),
    };
    if let Some(expected) = expected.filter(|&expected| expected != algorithm) {
        bail!("the hash '{text}' should be of type {expected}");
    }
    let length = digest_length(algorithm);
    let is_sri = prefixed.is_none() && sri.is_some();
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

/// Decodes base 64 as leniently as Nix does, because some hashes in published Nix code are not
/// strictly valid. Neither the padding nor the trailing bits are checked.
fn decode_base64(digits: &str) -> Option<Vec<u8>> {
    let mut specification = data_encoding::BASE64_NOPAD.specification();
    specification.check_trailing_bits = false;
    specification.ignore.push('\n');
    specification.encoding().ok()?.decode(digits.split('=').next()?.as_bytes()).ok()
}

/// Like [`parse`], but an empty text gives a hash of zeros and a warning. Users write an empty hash
/// in order to learn the real one from the mismatch error.
pub(super) fn parse_or_zero(
    interp: &Interpreter,
    text: &str,
    expected: Option<HashAlgorithm>,
) -> Result<NixHash> {
    let Some(algorithm) = expected.filter(|_| text.is_empty()) else {
        return parse(text, expected);
    };
    let zero = parse(&"00".repeat(digest_length(algorithm)), expected)?;
    interp
        .host
        .warn(format!("found an empty hash, and assumed '{}'", zero.to_sri_string()).as_bytes());
    Ok(zero)
}

/// Parses the optional argument of a builtin that holds a SHA-256 hash.
pub(super) fn expected_sha256(
    interp: &Interpreter,
    argument: Option<RawValue>,
) -> Result<Option<NixHash>> {
    argument
        .map(|hash| parse_or_zero(interp, interp.force_utf8(hash)?, Some(HashAlgorithm::Sha256)))
        .transpose()
}

fn convert_hash(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let set = interp.force_attrs(args[0])?;
    let text = |name| interp.force_utf8(interp.required_attr(set, interp.intern(name))?);
    let expected = set
        .get(interp.intern("hashAlgo"))
        .map(|name| algorithm(interp.force_utf8(name)?))
        .transpose()?;
    let hash = parse(text("hash")?, expected)?;
    Ok(interp.new_string(match text("toHashFormat")? {
        "base16" => HEXLOWER.encode(hash.digest_as_bytes()),
        "nix32" | "base32" => nixbase32::encode(hash.digest_as_bytes()),
        "base64" => BASE64.encode(hash.digest_as_bytes()),
        "sri" => hash.to_sri_string(),
        other => {
            bail!("unknown hash format '{other}': expected 'base16', 'nix32', 'base64' or 'sri'")
        }
    }))
}
