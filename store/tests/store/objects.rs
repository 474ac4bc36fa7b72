use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use store_core::{Listing, Outputs, Scratch, Source, Store, StorePath, Text, files};

use crate::Temporary;

fn odd_tree(store: &Store) -> Scratch {
    let tree = store.scratch().unwrap();
    fs::create_dir_all(tree.join("empty/er")).unwrap();
    fs::write(tree.join(OsStr::from_bytes(b"not \xff utf-8")), "same").unwrap();
    fs::write(tree.join("nothing"), "").unwrap();
    fs::write(tree.join("program"), "same").unwrap();
    files::set_mode(&tree.join("program"), 0o4750).unwrap();
    symlink("/no/where", tree.join("dangling")).unwrap();
    tree
}

fn add(store: &Store, folder: &Path) -> StorePath {
    store.add_source("tree", Source::read(folder, None).unwrap()).unwrap()
}

#[test]
fn an_odd_tree_arrives_whole_read_only_and_timeless() {
    let store = Temporary::new();
    let tree = odd_tree(&store);
    let path = add(&store, tree.path());
    let real = store.real_path(&path);
    let stored = Source::read(&real, None).unwrap();
    assert_eq!(stored.tree, Source::read(tree.path(), None).unwrap().tree);
    assert_eq!(stored.tree, store.tree(&path).unwrap());
    assert_eq!(stored.store_path("tree").unwrap(), path);
    for (name, mode) in [("", 0o555), ("empty/er", 0o555), ("nothing", 0o444), ("program", 0o555)] {
        let metadata = real.join(name).metadata().unwrap();
        assert_eq!((metadata.mode() & 0o7777, metadata.mtime()), (mode, 1), "{name}");
    }
}

#[test]
fn a_source_that_changes_while_it_is_added_is_refused() {
    let store = Temporary::new();
    let tree = odd_tree(&store);
    let source = Source::read(tree.path(), None).unwrap();
    fs::write(tree.join("program"), "else").unwrap();
    let error = store.add_source("tree", source).unwrap_err();
    assert!(error.message.ends_with("program changed while it was being read"), "{error}");
    assert_eq!(store.paths().unwrap(), []);
}

#[test]
fn a_file_that_is_rewritten_after_it_was_listed_is_refused() {
    let store = Temporary::new();
    let harms: [&dyn Fn(&Path); 4] = [
        &|file| fs::write(file, "SAME").unwrap(),
        &|file| fs::write(file, "longer").unwrap(),
        &|file| fs::remove_file(file).unwrap(),
        &|file| {
            fs::remove_file(file).unwrap();
            rustix::fs::mkfifoat(rustix::fs::CWD, file, rustix::fs::Mode::RWXU).unwrap();
        },
    ];
    for harm in harms {
        let tree = odd_tree(&store);
        files::set_store_time(&tree.join("program")).unwrap();
        let listing = Listing::new(tree.path(), None).unwrap();
        harm(&tree.join("program"));
        let error = store.add_listed("tree", listing).unwrap_err();
        assert!(error.message.ends_with("program changed while it was being read"), "{error}");
    }
}

#[test]
fn many_may_add_one_thing_at_once() {
    let store = Temporary::new();
    let tree = odd_tree(&store);
    let paths: BTreeSet<_> = std::thread::scope(|scope| {
        let adder = || add(&Store::open(store.root()).unwrap(), tree.path());
        let adders: Vec<_> = (0..8).map(|_| scope.spawn(adder)).collect();
        adders.into_iter().map(|adder| adder.join().unwrap()).collect()
    });
    assert_eq!(store.paths().unwrap(), Vec::from_iter(paths));
}

#[test]
fn what_a_crash_left_without_a_record_is_replaced() {
    let store = Temporary::new();
    let tree = odd_tree(&store);
    let path = Source::read(tree.path(), None).unwrap().store_path("tree").unwrap();
    fs::create_dir_all(store.real_path(&path).join("half")).unwrap();
    assert!(!store.contains(&path).unwrap());
    assert_eq!(add(&store, tree.path()), path);
    assert!(!store.real_path(&path).join("half").exists());
}

#[test]
fn a_missing_or_damaged_index_is_made_again_from_the_records() {
    let folder = tempfile::tempdir().unwrap();
    let leaf = Text::new("leaf", b"1".into(), BTreeSet::new()).unwrap();
    let top = Text::new("top.drv", b"2".into(), [leaf.path().clone()].into()).unwrap();
    let outputs = Outputs::from([("out".into(), leaf.path().clone())]);
    let info = {
        let store = Store::open(folder.path()).unwrap();
        store.add_texts([&leaf, &top]).unwrap();
        store.add_realisation(top.path(), &outputs).unwrap();
        store.info(top.path()).unwrap()
    };
    let index = folder.path().join("index.sqlite");
    let harms: [&dyn Fn(); 2] =
        [&|| fs::remove_file(&index).unwrap(), &|| fs::write(&index, [7; 8192]).unwrap()];
    for harm in harms {
        harm();
        let store = Store::open(folder.path()).unwrap();
        assert_eq!(store.paths().unwrap().len(), 2);
        assert_eq!(store.info(top.path()).unwrap(), info);
        assert_eq!(store.closure([top.path()]).unwrap().len(), 2);
        assert_eq!(store.realisation(top.path()).unwrap().as_ref(), Some(&outputs));
    }
}

#[test]
fn only_the_scratch_of_the_dead_is_swept() {
    let store = Temporary::new();
    let (live, dead) = (store.scratch().unwrap(), store.root().join("tmp/dead/0"));
    fs::create_dir_all(&dead).unwrap();
    Store::open(store.root()).unwrap();
    assert!(live.path().exists() && !dead.exists());
}

#[test]
fn a_root_of_another_format_is_refused_untouched() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("format"), "2\n").unwrap();
    for open in [Store::open, Store::open_to_look] {
        let error = open(folder.path()).err().unwrap();
        assert!(error.message.contains("has format '2'"), "{error}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_link_replaces_nothing_but_a_link() {
    let store = Temporary::new();
    let tree = odd_tree(&store);
    let path = add(&store, tree.path());
    store.link(&tree.join("dangling"), &path).unwrap();
    assert_eq!(tree.join("dangling").read_link().unwrap(), store.real_path(&path));
    assert!(store.link(&tree.join("program"), &path).is_err());
    assert_eq!(fs::read(tree.join("program")).unwrap(), b"same");
}
