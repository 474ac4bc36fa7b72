//! Entry points through which `tests/fuzz/` feeds arbitrary bytes to this crate's parsers.
//!
//! Each function panics if an invariant is broken, and returns whether the input was accepted.

use crate::cache::decode_realisation;
use crate::{Derivation, RootfsLayer, Store, StorePath, Tree, Verifier, files, record, transfer};

/// Parses a `.drv` file, and checks that it survives being written and parsed again.
pub fn derivation(bytes: &[u8]) -> bool {
    let path = StorePath::from_parts([0; 20], "a.drv").expect("the name is valid");
    let Ok(derivation) = Derivation::from_aterm(&path, bytes) else { return false };
    assert_eq!(Derivation::from_aterm(&path, &derivation.to_aterm()).ok(), Some(derivation));
    true
}

/// Parses an object's record, the file with its metadata and its list of files. The bytes are also
/// parsed as a realisation, the file that lists a derivation's outputs.
pub fn record(bytes: &[u8]) -> bool {
    // A mutated list of files (a `Tree`) almost never matches the digest in its record, so the list
    // is also tested alone.
    if let Some(end_of_line) = bytes.iter().position(|byte| *byte == b'\n')
        && let Some(tree) = Tree::decode(&bytes[end_of_line + 1..])
    {
        assert_eq!(tree.differences(&tree), []);
        for position in 0..tree.count() {
            assert_eq!(tree.find(&tree.path(position)), Some(position));
        }
    }
    decode_realisation(bytes);
    let Some((info, tree)) = record::decode(bytes) else { return false };
    assert_eq!(record::decode(&record::encode(&info, &tree)), Some((info, tree)));
    true
}

/// Parses and applies the file `table` of a root file system's layer, which lists owners, modes and
/// deletions.
pub fn root_table(bytes: &[u8]) -> bool {
    let Some(layer) = RootfsLayer::decode(bytes) else { return false };
    let Ok(rootfs) = layer.apply_to_sample() else { return false };
    assert_eq!(rootfs.attributes.len(), rootfs.tree.entries().len());
    true
}

/// Imports an archive of `store export` into a new store. The input is the tar archive, without its
/// compression.
pub fn export(bytes: &[u8]) -> bool {
    let directory = tempfile::tempdir().expect("a temporary directory can be created");
    let store = Store::open(&directory.path().join("store")).expect("the directory is empty");
    let compressed = zstd::encode_all(bytes, 1).expect("compressing in memory cannot fail");
    let result = transfer::import(&store, &compressed[..]);
    let paths = store.paths().expect("the store is readable");
    assert_eq!(paths.len(), result.as_ref().map_or(0, |summary| summary.added));
    assert_eq!(Verifier::new(&store).verify(&paths, || ()).ok(), Some(Vec::new()));
    files::remove(store.directory()).expect("the store can be removed");
    std::fs::remove_dir(directory.path()).expect("nothing was written outside the store");
    result.is_ok()
}
