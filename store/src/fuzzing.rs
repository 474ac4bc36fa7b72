//! This crate's parsers, for `tests/fuzz/`. Each checks what must hold, and says whether it took the input.

use crate::{Derivation, Layer, Store, StorePath, files, record};

pub fn derivation(bytes: &[u8]) -> bool {
    let path = StorePath::from_parts([0; 20], "a.drv").expect("the name is valid");
    let Ok(derivation) = Derivation::from_aterm(&path, bytes) else { return false };
    assert_eq!(Derivation::from_aterm(&path, &derivation.to_aterm()).ok(), Some(derivation));
    true
}

/// A changed tree would fail its record's digest at once, so the tree is also read alone.
pub fn record(bytes: &[u8]) -> bool {
    let line = bytes.iter().position(|byte| *byte == b'\n');
    if let Some(tree) = line.and_then(|end| crate::Tree::decode(&bytes[end + 1..])) {
        assert_eq!(tree.differences(&tree), []);
        (0..tree.count()).for_each(|at| assert_eq!(tree.find(&tree.path(at)), Some(at)));
    }
    crate::cache::decode_realisation(bytes);
    let Some((info, tree)) = record::decode(bytes) else { return false };
    assert_eq!(record::decode(&record::encode(&info, &tree)), Some((info, tree)));
    true
}

pub fn root_table(bytes: &[u8]) -> bool {
    let Some(root) = Layer::decode(bytes).and_then(|layer| layer.alone().ok()) else {
        return false;
    };
    assert_eq!(root.attributes.len(), root.tree.entries().len());
    true
}

/// It takes the archive without its compression.
pub fn export(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().expect("there is a folder for temporary files");
    let store = Store::open(&folder.path().join("root")).expect("the folder is empty");
    let added =
        crate::transfer::import(&store, &zstd::encode_all(bytes, 1).expect("it is in memory")[..])
            .map(|it| it.added);
    let paths = store.paths().expect("the store is new");
    assert_eq!(paths.len(), *added.as_ref().unwrap_or(&0));
    assert_eq!(crate::Verifier::new(&store).verify(&paths, || ()).ok(), Some(Vec::new()));
    files::remove(store.root()).expect("it is ours");
    std::fs::remove_dir(folder.path()).expect("nothing was written beside the root");
    added.is_ok()
}
