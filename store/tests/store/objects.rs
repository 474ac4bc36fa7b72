//! Tests of opening a store, adding objects to it, and looking them up.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use store_core::{
    FileListing, GcRoots, HashedFiles, ScratchDirectory, Store, StorePath, TextObject, files,
    nixbase32,
};

use crate::TemporaryStore;

/// Creates a tree with empty entries, a name that is not UTF-8, a setuid file and a dangling
/// symlink.
fn unusual_tree(store: &Store) -> ScratchDirectory {
    let tree = store.scratch().unwrap();
    fs::create_dir_all(tree.join("empty/er")).unwrap();
    fs::write(tree.join(OsStr::from_bytes(b"not \xff utf-8")), "same").unwrap();
    fs::write(tree.join("nothing"), "").unwrap();
    fs::write(tree.join("program"), "same").unwrap();
    files::set_mode(&tree.join("program"), 0o4750).unwrap();
    symlink("/no/where", tree.join("dangling")).unwrap();
    tree
}

fn add(store: &Store, directory: &Path) -> StorePath {
    store.add_source("tree", HashedFiles::read(directory, None).unwrap()).unwrap()
}

#[test]
fn an_added_tree_is_identical_but_read_only_with_a_fixed_time() {
    let store = TemporaryStore::new();
    let tree = unusual_tree(&store);
    let path = add(&store, tree.path());
    let real = store.real_path(&path);
    let stored = HashedFiles::read(&real, None).unwrap();
    assert_eq!(stored.tree, HashedFiles::read(tree.path(), None).unwrap().tree);
    assert_eq!(stored.tree, store.tree(&path).unwrap());
    assert_eq!(stored.store_path("tree").unwrap(), path);
    for (name, mode) in [("", 0o555), ("empty/er", 0o555), ("nothing", 0o444), ("program", 0o555)] {
        let metadata = real.join(name).metadata().unwrap();
        assert_eq!((metadata.mode() & 0o7777, metadata.mtime()), (mode, 1), "{name}");
    }
}

#[test]
fn a_source_that_changes_while_it_is_added_is_refused() {
    let store = TemporaryStore::new();
    let tree = unusual_tree(&store);
    let source = HashedFiles::read(tree.path(), None).unwrap();
    fs::write(tree.join("program"), "else").unwrap();
    let error = store.add_source("tree", source).unwrap_err();
    assert!(error.message.ends_with("program changed while it was being read"), "{error}");
    assert_eq!(store.paths().unwrap(), []);
}

#[test]
fn a_file_that_is_rewritten_after_it_was_listed_is_refused() {
    let store = TemporaryStore::new();
    let modifications: [&dyn Fn(&Path); 4] = [
        &|file| fs::write(file, "SAME").unwrap(),
        &|file| fs::write(file, "longer").unwrap(),
        &|file| fs::remove_file(file).unwrap(),
        &|file| {
            fs::remove_file(file).unwrap();
            rustix::fs::mkfifoat(rustix::fs::CWD, file, rustix::fs::Mode::RWXU).unwrap();
        },
    ];
    for modify in modifications {
        let tree = unusual_tree(&store);
        files::set_store_time(&tree.join("program")).unwrap();
        let listing = FileListing::new(tree.path(), None).unwrap();
        modify(&tree.join("program"));
        let error = store.add_listed("tree", listing).unwrap_err();
        assert!(error.message.ends_with("program changed while it was being read"), "{error}");
    }
}

#[test]
fn several_commands_can_add_the_same_object_at_once() {
    let store = TemporaryStore::new();
    let tree = unusual_tree(&store);
    let paths: BTreeSet<_> = std::thread::scope(|scope| {
        let adder = || add(&Store::open(store.directory()).unwrap(), tree.path());
        let adders: Vec<_> = (0..8).map(|_| scope.spawn(adder)).collect();
        adders.into_iter().map(|adder| adder.join().unwrap()).collect()
    });
    assert_eq!(store.paths().unwrap(), Vec::from_iter(paths));
}

#[test]
fn files_without_a_record_are_replaced() {
    let store = TemporaryStore::new();
    let tree = unusual_tree(&store);
    let path = HashedFiles::read(tree.path(), None).unwrap().store_path("tree").unwrap();
    fs::create_dir_all(store.real_path(&path).join("half")).unwrap();
    assert!(!store.contains(&path).unwrap());
    assert_eq!(add(&store, tree.path()), path);
    assert!(!store.real_path(&path).join("half").exists());
}

#[test]
fn a_lookup_by_hash_finds_an_object_that_another_command_adds_later() {
    let store = TemporaryStore::new();
    let server = Store::open_unpinned(store.directory()).unwrap();
    let text = TextObject::new("late", b"1".into(), BTreeSet::new()).unwrap();
    let hash_part = nixbase32::encode(text.path().digest());
    assert_eq!(server.info_by_hash(&hash_part), None);
    store.add_texts([&text]).unwrap();
    assert_eq!(server.info_by_hash(&hash_part), Some(store.info(text.path()).unwrap()));
}

#[test]
fn opening_removes_only_the_scratch_directories_of_dead_processes() {
    let store = TemporaryStore::new();
    let live = store.scratch().unwrap();
    let dead = store.directory().join("tmp/dead/0");
    fs::create_dir_all(&dead).unwrap();
    Store::open(store.directory()).unwrap();
    assert!(live.path().exists() && !dead.exists());
}

#[test]
fn a_store_of_another_format_is_refused_and_left_unchanged() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("format"), "2\n").unwrap();
    for open in [Store::open, Store::open_unpinned] {
        let error = open(directory.path()).err().unwrap();
        assert!(error.message.contains("has format '2'"), "{error}");
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn a_gc_root_replaces_a_symlink_but_no_other_file() {
    let store = TemporaryStore::new();
    let tree = unusual_tree(&store);
    let path = add(&store, tree.path());
    GcRoots::new(&store).add_link(&tree.join("dangling"), &path).unwrap();
    assert_eq!(tree.join("dangling").read_link().unwrap(), store.real_path(&path));
    assert!(GcRoots::new(&store).add_link(&tree.join("program"), &path).is_err());
    assert_eq!(fs::read(tree.join("program")).unwrap(), b"same");
}
