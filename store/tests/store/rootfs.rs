//! A property test that any sequence of root file systems, each stored as a layer on the previous
//! one, is read back exactly as it was written.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use store_core::{FileAttributes, HashedFiles, Rootfs, RootfsLayer, files};

use crate::TemporaryStore;

/// Generates paths, each with a number for its kind: 0 is a directory, 1 a symlink, and any other a
/// file. There are few names, so that a path often changes its kind between layers.
fn entries() -> impl Strategy<Value = Vec<(String, u8)>> {
    prop::collection::vec(("(a|a-|b)(/[ab]){0,2}", 0..4_u8), 0..8)
}

/// Creates `entries` in `top`. `salt` decides which of them belong to another group.
fn create(top: &Path, entries: &[(String, u8)], salt: u32) -> Rootfs {
    for (name, kind) in entries {
        let path = top.join(name);
        // An entry is skipped if it conflicts with an earlier one.
        let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| match kind {
            0 => fs::create_dir(&path),
            1 => std::os::unix::fs::symlink("/dev/null/none", &path),
            _ => fs::write(&path, [*kind]),
        });
    }
    let tree = HashedFiles::read(top, None).unwrap().tree;
    let attributes = (0..).zip(tree.entries()).map(|(position, entry)| FileAttributes {
        gid: u32::from((position + salt).is_multiple_of(3)),
        ..FileAttributes::default_for(&entry.kind)
    });
    Rootfs { attributes: attributes.collect(), tree }
}

proptest! {
    #![proptest_config(crate::fixed_seed(24))]

    #[test]
    fn each_layer_loads_as_the_rootfs_that_it_was_written_from(versions in prop::collection::vec((entries(), 0..3_u32), 3)) {
        let store = TemporaryStore::new();
        let mut parent = None;
        for (entries, salt) in versions {
            let scratch = store.scratch().unwrap();
            let top = scratch.join("top");
            let layer = scratch.join("layer");
            files::create_directory(&top).unwrap();
            let rootfs = create(&top, &entries, salt);
            RootfsLayer::write(&layer, parent.as_ref().map(|(path, rootfs)| (path, rootfs)), &rootfs, &top).unwrap();
            let path = store.add_source("layer", HashedFiles::read(&layer, None).unwrap()).unwrap();
            prop_assert_eq!(&Rootfs::load(&store, &path).unwrap(), &rootfs);
            parent = Some((path, rootfs));
        }
    }
}
