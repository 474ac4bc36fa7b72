//! Tests that a store which an earlier release wrote can still be used.

use store_core::{GarbageCollector, GcOptions, Store, files};

use crate::assert_undamaged;

/// A store that commit b02a6fc wrote. It has a source, two derivations with their outputs, and the
/// SQLite index that is no longer used.
const FORMAT_1: &[u8] = include_bytes!("format-1.tar.zst");

#[test]
fn a_store_with_an_sqlite_index_opens_verifies_and_collects() {
    let directory = tempfile::tempdir().unwrap();
    let mut archive = tar::Archive::new(zstd::Decoder::new(FORMAT_1).unwrap());
    archive.unpack(directory.path()).unwrap();
    let store = Store::open(directory.path()).unwrap();
    let paths = store.paths().unwrap();
    let mut names: Vec<_> = paths.iter().map(|path| path.name()).collect();
    names.sort_unstable();
    assert_eq!(names, ["leaf", "leaf.drv", "top", "top.drv", "tree"]);
    assert_undamaged(&store);
    let top = paths.iter().find(|path| path.name() == "top.drv").unwrap();
    assert_eq!(store.closure([top]).unwrap().len(), 3);
    for entry in std::fs::read_dir(directory.path().join("realisations")).unwrap() {
        let key = format!("/nix/store/{}", entry.unwrap().file_name().display()).parse().unwrap();
        assert!(paths.contains(&store.cache().realisation(&key).unwrap().unwrap()["out"]));
    }
    // The lookups above have pinned objects that keep all the others alive.
    let summary = GarbageCollector::new(&store).collect(GcOptions::default()).unwrap();
    assert_eq!(summary.removed, []);
    assert!(!directory.path().join("index.sqlite").exists());
    drop(store);
    files::remove(directory.path()).unwrap();
}
