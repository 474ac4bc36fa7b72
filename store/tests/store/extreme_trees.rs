//! Tests that trees at the limits of the file system can be added, exported, imported, verified and
//! garbage collected.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{Mode, OFlags, mkdirat, openat};
use store_core::{GarbageCollector, GcOptions, HashedFiles, Store, StorePath, Tree, transfer};

use crate::{TemporaryStore, assert_undamaged};

/// Creates `depth` nested directories in `top`, with a file and a symlink in the deepest.
fn create_nested_directories(top: &Path, depth: usize) {
    let mut directory = File::open(top).unwrap().into();
    for _ in 0..depth {
        mkdirat(&directory, "deep", Mode::RWXU).unwrap();
        directory =
            openat::<_, &std::os::fd::OwnedFd>(&directory, "deep", OFlags::RDONLY, Mode::empty())
                .unwrap();
    }
    let file = openat(&directory, "file", OFlags::CREATE | OFlags::WRONLY, Mode::RUSR).unwrap();
    rustix::io::write(file, b"bottom").unwrap();
    rustix::fs::symlinkat("nowhere", &directory, "link").unwrap();
}

/// Adds the tree that `fill` creates to one store, and imports it into a second. Returns the second
/// store and the object's path.
fn export_and_import(fill: impl FnOnce(&Path)) -> (TemporaryStore, StorePath) {
    let first = TemporaryStore::new();
    let second = TemporaryStore::new();
    let tree = first.scratch().unwrap();
    fill(tree.path());
    let path = first.add_source("odd", HashedFiles::read(tree.path(), None).unwrap()).unwrap();
    let mut archive = Vec::new();
    transfer::export(&first, std::slice::from_ref(&path), &mut archive).unwrap();
    transfer::import(&Store::open(second.directory()).unwrap(), &archive[..]).unwrap();
    (second, path)
}

fn verify_and_collect(store: &Store) {
    let store = Store::open_unpinned(store.directory()).unwrap();
    assert_undamaged(&store);
    assert_eq!(
        GarbageCollector::new(&store).collect(GcOptions::default()).unwrap().removed.len(),
        1
    );
    for directory in ["store", "blobs"] {
        assert_eq!(fs::read_dir(store.directory().join(directory)).unwrap().count(), 0);
    }
}

#[test]
fn paths_may_be_longer_than_path_max() {
    let (store, _) = export_and_import(|top| create_nested_directories(top, 1500));
    verify_and_collect(&store);
}

#[test]
fn nesting_past_the_limit_is_refused() {
    let store = TemporaryStore::new();
    let tree = store.scratch().unwrap();
    create_nested_directories(tree.path(), Tree::DEPTH_LIMIT + 1);
    let error = HashedFiles::read(tree.path(), None).err().unwrap();
    assert_eq!(error.message, "directories nest more than 4096 deep");
}

/// ext4 allows 65,000 hard links to an inode.
#[test]
fn equal_files_may_exceed_the_hard_link_limit() {
    let (store, path) = export_and_import(|top| {
        for number in 0..66_000 {
            // Creating most files as hard links makes the test faster.
            let file = top.join(number.to_string());
            let original = top.join((number / 1000 * 1000).to_string());
            if file == original {
                fs::write(file, "same").unwrap();
            } else {
                fs::hard_link(original, file).unwrap();
            }
        }
    });
    let inodes = fs::read_dir(store.real_path(&path))
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().ino());
    assert!(inodes.collect::<std::collections::BTreeSet<_>>().len() <= 3);
    verify_and_collect(&store);
}

#[test]
fn a_file_may_be_larger_than_4_gib() {
    const SIZE: u64 = 5_000_000_000;
    let store = TemporaryStore::new();
    let tree = store.scratch().unwrap();
    File::create(tree.join("large")).unwrap().write_all_at(b"end", SIZE - 3).unwrap();
    let path =
        store.add_source("large", HashedFiles::read(&tree.join("large"), None).unwrap()).unwrap();
    let file = File::open(store.real_path(&path)).unwrap();
    let mut end = [0; 4];
    file.read_exact_at(&mut end, SIZE - 4).unwrap();
    assert_eq!((&end, file.metadata().unwrap().len()), (b"\0end", SIZE));
    assert_eq!(store.info(&path).unwrap().nar_size, SIZE + 112);
}
