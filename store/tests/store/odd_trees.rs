//! Trees at the file system's limits arrive whole, travel, verify and go again.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{Mode, OFlags, mkdirat, openat};
use store_core::{Collection, Source, Store, StorePath, Tree};

use crate::Temporary;

fn nest(top: &Path, depth: usize) {
    let mut folder = File::open(top).unwrap().into();
    for _ in 0..depth {
        mkdirat(&folder, "deep", Mode::RWXU).unwrap();
        folder = openat::<_, &std::os::fd::OwnedFd>(&folder, "deep", OFlags::RDONLY, Mode::empty())
            .unwrap();
    }
    let file = openat(&folder, "file", OFlags::CREATE | OFlags::WRONLY, Mode::RUSR).unwrap();
    rustix::io::write(file, b"bottom").unwrap();
    rustix::fs::symlinkat("nowhere", &folder, "link").unwrap();
}

/// Adds a tree, and carries it to a second store. Returns that.
fn carried(fill: impl FnOnce(&Path)) -> (Temporary, StorePath) {
    let (first, second) = (Temporary::new(), Temporary::new());
    let tree = first.scratch().unwrap();
    fill(tree.path());
    let path = first.add_source("odd", Source::read(tree.path(), None).unwrap()).unwrap();
    let mut archive = Vec::new();
    first.export(std::slice::from_ref(&path), &mut archive).unwrap();
    Store::open(second.root()).unwrap().import(&archive[..]).unwrap();
    (second, path)
}

fn verifies_and_goes(store: &Store) {
    let store = Store::open_to_look(store.root()).unwrap();
    assert_eq!(store.verify(&store.paths().unwrap(), || ()).unwrap(), []);
    assert_eq!(store.collect_garbage(Collection::default()).unwrap().removed.len(), 1);
    for folder in ["store", "blobs"] {
        assert_eq!(fs::read_dir(store.root().join(folder)).unwrap().count(), 0);
    }
}

#[test]
fn folders_nest_past_the_longest_path() {
    verifies_and_goes(&carried(|top| nest(top, 1500)).0);
}

#[test]
fn nesting_past_the_limit_is_refused() {
    let store = Temporary::new();
    let tree = store.scratch().unwrap();
    nest(tree.path(), Tree::DEPTH_LIMIT + 1);
    let error = Source::read(tree.path(), None).err().unwrap();
    assert_eq!(error.message, "folders nest more than 4096 deep");
}

/// ext4 allows 65,000.
#[test]
fn one_content_has_more_names_than_an_inode_can() {
    let (store, path) = carried(|top| {
        for number in 0..66_000 {
            let (file, first) =
                (top.join(number.to_string()), top.join((number / 1000 * 1000).to_string()));
            if file == first { fs::write(file, "same") } else { fs::hard_link(first, file) }
                .unwrap();
        }
    });
    let files = fs::read_dir(store.real_path(&path))
        .unwrap()
        .map(|it| it.unwrap().metadata().unwrap().ino());
    assert!(files.collect::<std::collections::BTreeSet<_>>().len() <= 3);
    verifies_and_goes(&store);
}

#[test]
fn a_file_may_be_larger_than_32_bits_can_count() {
    const SIZE: u64 = 5_000_000_000;
    let store = Temporary::new();
    let tree = store.scratch().unwrap();
    File::create(tree.join("large")).unwrap().write_all_at(b"end", SIZE - 3).unwrap();
    let path = store.add_source("large", Source::read(&tree.join("large"), None).unwrap()).unwrap();
    let (file, mut end) = (File::open(store.real_path(&path)).unwrap(), [0; 4]);
    file.read_exact_at(&mut end, SIZE - 4).unwrap();
    assert_eq!((&end, file.metadata().unwrap().len()), (b"\0end", SIZE));
    assert_eq!(store.info(&path).unwrap().nar_size, SIZE + 112);
}
