//! A root that an earlier release wrote opens whole.

use store_core::{Collection, Store, files};

/// Written by commit b02a6fc: a tree, and two derivations that were realised from it.
const FORMAT_1: &[u8] = include_bytes!("format-1.tar.zst");

#[test]
fn format_1_with_its_first_index() {
    let folder = tempfile::tempdir().unwrap();
    let mut archive = tar::Archive::new(zstd::Decoder::new(FORMAT_1).unwrap());
    archive.unpack(folder.path()).unwrap();
    let store = Store::open(folder.path()).unwrap();
    let paths = store.paths().unwrap();
    let mut names: Vec<_> = paths.iter().map(|path| path.name()).collect();
    names.sort_unstable();
    assert_eq!(names, ["leaf", "leaf.drv", "top", "top.drv", "tree"]);
    assert_eq!(store.verify(&paths, || ()).unwrap(), []);
    let top = paths.iter().find(|path| path.name() == "top.drv").unwrap();
    assert_eq!(store.closure([top]).unwrap().len(), 3);
    for entry in std::fs::read_dir(folder.path().join("realisations")).unwrap() {
        let key = format!("/nix/store/{}", entry.unwrap().file_name().display()).parse().unwrap();
        assert!(paths.contains(&store.realisation(&key).unwrap().unwrap()["out"]));
    }
    assert_eq!(store.collect_garbage(Collection::default()).unwrap().removed, []);
    drop(store);
    files::remove(folder.path()).unwrap();
}
