//! What a binary cache says of an object: Nix's `.narinfo`.

use std::collections::BTreeSet;
use std::fmt::Write;

use store_core::{CAHash, Claim, NixHash, StorePath, nixbase32};

use crate::PublicKey;

/// No document of a cache is larger. It has room for 15,000 references of the longest name.
pub(crate) const DOCUMENT_LIMIT: u64 = 4 << 20;
/// More are not looked at, since each takes time to check.
pub(crate) const MOST_SIGNATURES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NarInfo {
    pub claim: Claim,
    /// Of its archive, from the top of the cache.
    pub url: String,
    pub compression: String,
    /// Of the archive as it is compressed. Nothing depends on them.
    pub file_hash: Option<NixHash>,
    pub file_size: Option<u64>,
    pub signatures: BTreeSet<String>,
}

impl NarInfo {
    pub(crate) fn name_of(path: &StorePath) -> String {
        format!("{}.narinfo", nixbase32::encode(path.digest()))
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|_| "it is not text")?;
        if !text.ends_with('\n') {
            return Err("it is cut off".into());
        }
        let all = |name: &'static str| {
            text.lines()
                .filter_map(move |line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
        };
        let optional = |name| all(name).next().filter(|value| !value.is_empty());
        let wrong = |name| format!("its {name} is missing or wrong");
        let required = |name| optional(name).ok_or_else(|| wrong(name));
        let base_name = |name: &str| StorePath::from_basename(name.as_bytes());
        let references = optional("References").unwrap_or("").split_whitespace().map(base_name);
        let claim = Claim {
            path: required("StorePath")?.parse().map_err(|_| wrong("StorePath"))?,
            nar_hash: NixHash::parse(required("NarHash")?).map_err(|_| wrong("NarHash"))?,
            nar_size: required("NarSize")?.parse().map_err(|_| wrong("NarSize"))?,
            references: references.collect::<Result<_, _>>().map_err(|_| wrong("References"))?,
            // One that cannot be checked vouches for nothing, and a signature may still do.
            content_address: optional("CA").and_then(|it| CAHash::parse(it).ok()),
            deriver: optional("Deriver").and_then(|it| base_name(it).ok()),
        };
        let url = required("URL")?;
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['%', '\\']);
        if !url.split('/').all(is_plain) || !url.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("its URL leads out of the cache".into());
        }
        Ok(Self {
            claim,
            url: url.to_owned(),
            compression: optional("Compression").unwrap_or("bzip2").to_owned(),
            file_hash: optional("FileHash").and_then(|it| NixHash::parse(it).ok()),
            file_size: optional("FileSize").and_then(|it| it.parse().ok()),
            signatures: all("Sig").take(MOST_SIGNATURES).map(str::to_owned).collect(),
        })
    }

    pub(crate) fn text(&self) -> String {
        let Claim { path, nar_hash, nar_size, references, content_address, deriver } = &self.claim;
        let references = Vec::from_iter(references.iter().map(StorePath::to_basename));
        let fields = [
            ("StorePath", Some(path.to_string())),
            ("URL", Some(self.url.clone())),
            ("Compression", Some(self.compression.clone())),
            ("FileHash", self.file_hash.as_ref().map(NixHash::to_nix_nixbase32_string)),
            ("FileSize", self.file_size.map(|size| size.to_string())),
            ("NarHash", Some(nar_hash.to_nix_nixbase32_string())),
            ("NarSize", Some(nar_size.to_string())),
            ("References", Some(references.join(" "))),
            ("Deriver", deriver.as_ref().map(StorePath::to_basename)),
            ("CA", content_address.as_ref().map(CAHash::to_nix_string)),
        ];
        let signatures = self.signatures.iter().map(|it| ("Sig", Some(it.clone())));
        let mut text = String::new();
        for (name, value) in fields.into_iter().chain(signatures) {
            value.map(|value| writeln!(text, "{name}: {value}"));
        }
        text
    }

    /// What is signed.
    pub(crate) fn fingerprint(&self) -> String {
        let Claim { path, nar_hash, nar_size, references, .. } = &self.claim;
        let mut references = Vec::from_iter(references.iter().map(StorePath::to_string));
        references.sort_unstable();
        let (hash, references) = (nar_hash.to_nix_nixbase32_string(), references.join(","));
        format!("1;{path};{hash};{nar_size};{references}")
    }

    /// Whether an archive that fits the claim may be taken for the object.
    pub(crate) fn is_vouched_for(&self, keys: &[PublicKey]) -> bool {
        let text = self.fingerprint();
        self.claim.is_self_evident()
            || keys.iter().any(|key| key.has_signed(&text, &self.signatures))
    }
}
