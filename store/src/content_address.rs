//! Computes and checks Nix's content addresses: the hashes from which the store paths of sources
//! and of content-addressed outputs are derived.

use std::collections::BTreeSet;

use bstr::ByteSlice;

use crate::references::{HASH_LENGTH, hash_part};
use crate::rewrite::Rewriter;
use crate::{
    CAHash, ContentAddressMethod, EntryKind, Error, HashAlgorithm, HashedFiles, Hasher, NixHash,
    ObjectInfo, Result, StorePath, Tree, build_ca_path, files, hash_file, nar,
};

/// Hashes `contents` for a content address.
///
/// An object's path cannot depend on itself. If the object refers to itself, pass its current path
/// as `self_reference`. As in Nix, every occurrence of that path's hash part is then replaced by
/// zeros before hashing.
pub(crate) fn content_hash(
    contents: &HashedFiles,
    method: ContentAddressMethod,
    algorithm: HashAlgorithm,
    self_reference: Option<&StorePath>,
) -> Result<NixHash> {
    let is_plain_file =
        matches!(contents.tree.entry(Tree::TOP).kind, EntryKind::File { executable: false, .. });
    match method {
        ContentAddressMethod::Nar => nar_hash(contents, algorithm, self_reference),
        ContentAddressMethod::Git => Err(Error::input("outputHashMode \"git\" is not supported")),
        _ if is_plain_file => hash_file(&contents.location, algorithm),
        _ => {
            let message = "with a flat hash, the output must be a file that is not executable";
            Err(Error::failure(message).hint("set outputHashMode = \"recursive\""))
        }
    }
}

fn nar_hash(
    contents: &HashedFiles,
    algorithm: HashAlgorithm,
    self_reference: Option<&StorePath>,
) -> Result<NixHash> {
    if algorithm == HashAlgorithm::Sha256 && self_reference.is_none() {
        return Ok(contents.nar_hash.clone());
    }
    let HashedFiles { tree, location, .. } = contents;
    let zeros = [0; HASH_LENGTH];
    let own_hash = self_reference.map_or(zeros, hash_part);
    let mut rewriter = Rewriter::new(&own_hash, &zeros);
    let mut hasher = Hasher::new(algorithm);
    // A file name may contain the object's own hash too, which must not affect the order of
    // entries.
    let sorted_children = |directory| {
        let mut children: Vec<_> = tree.children(directory).collect();
        children.sort_by_cached_key(|child| tree.entry(*child).name.replace(own_hash, zeros));
        children.into_iter()
    };
    let mut sink = |bytes: &[u8]| {
        rewriter.feed(bytes, |rewritten| hasher.update(rewritten));
    };
    nar::write_in_order(tree, sorted_children, &mut sink, |position, sink| {
        files::read_chunks(&tree.locate(location, position)?, |chunk| {
            sink(chunk);
            Ok(())
        })
    })?;
    hasher.update(&rewriter.finish());
    Ok(hasher.finalize())
}

/// Returns whether an object with this content address and these references has the store path
/// `path`.
pub(crate) fn address_matches_path(
    address: &CAHash,
    references: &BTreeSet<StorePath>,
    path: &StorePath,
) -> bool {
    let other_references = references.iter().filter(|reference| *reference != path);
    build_ca_path(path.name(), address, other_references, references.contains(path))
        .is_ok_and(|computed| computed == *path)
}

/// Returns whether `info` has the hashes and the size of `contents`. If `info` has a content
/// address, that must match both the contents and the store path.
pub(crate) fn info_matches_contents(info: &ObjectInfo, contents: &HashedFiles) -> bool {
    if info.digest != contents.tree.digest().to_string()
        || info.nar_hash != contents.nar_hash.to_nix_nixbase32_string()
        || info.nar_size != contents.nar_size
    {
        return false;
    }
    let Some(address) = &info.content_address else { return true };
    let Ok(address) = CAHash::parse(address) else { return false };
    let self_reference = info.references.get(&info.path);
    address_matches_path(&address, &info.references, &info.path)
        && content_hash(contents, address.method(), address.hash().algorithm(), self_reference)
            .is_ok_and(|hash| hash == address.hash())
}
