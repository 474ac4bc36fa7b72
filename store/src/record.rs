//! The durable record of a store object. The SQLite file is only an index of these.

use std::collections::BTreeSet;
use std::time::SystemTime;

use bstr::ByteSlice;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{CAHash, Source, StorePath, Tree};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectInfo {
    #[serde(deserialize_with = "one_path")]
    pub path: StorePath,
    /// The hash of its Merkle tree, in hexadecimal.
    pub digest: String,
    /// As `sha256:` and Nix's base 32.
    pub nar_hash: String,
    pub nar_size: u64,
    #[serde(deserialize_with = "path_set")]
    pub references: BTreeSet<StorePath>,
    /// Nix's content address, if the path follows from the contents.
    pub content_address: Option<String>,
    /// The derivation that first gave it.
    #[serde(deserialize_with = "optional_path")]
    pub deriver: Option<StorePath>,
    /// Seconds since the epoch.
    pub registered: u64,
}

impl ObjectInfo {
    pub(crate) fn new(path: StorePath, contents: &Source, address: Option<&CAHash>) -> Self {
        Self {
            path,
            digest: contents.tree.digest().to_string(),
            nar_hash: contents.nar_hash.to_nix_nixbase32_string(),
            nar_size: contents.nar_size,
            references: BTreeSet::new(),
            content_address: address.map(CAHash::to_nix_string),
            deriver: None,
            registered: now(),
        }
    }
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// One line of JSON, then the tree.
pub(crate) fn encode(info: &ObjectInfo, tree: &Tree) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(info).expect("a record holds only plain data");
    bytes.push(b'\n');
    bytes.extend(tree.encode());
    bytes
}

/// `None` if the record is damaged.
pub(crate) fn decode(bytes: &[u8]) -> Option<(ObjectInfo, Tree)> {
    let (info, tree) = bytes.split_once_str("\n")?;
    let (info, tree): (ObjectInfo, _) = (serde_json::from_slice(info).ok()?, Tree::decode(tree)?);
    (tree.digest().to_string() == info.digest).then_some((info, tree))
}

/// Reads back what [`StorePath`] serializes to, which its own crate does not do.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct BaseName(pub StorePath);

impl TryFrom<String> for BaseName {
    type Error = nix_derivation::store_path::Error;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        StorePath::from_basename(name.as_bytes()).map(Self)
    }
}

fn one_path<'de, D: Deserializer<'de>>(from: D) -> Result<StorePath, D::Error> {
    Ok(BaseName::deserialize(from)?.0)
}

fn path_set<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeSet<StorePath>, D::Error> {
    Ok(Vec::<BaseName>::deserialize(from)?.into_iter().map(|name| name.0).collect())
}

pub(crate) fn optional_path<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<StorePath>, D::Error> {
    Ok(Option::<BaseName>::deserialize(from)?.map(|name| name.0))
}
