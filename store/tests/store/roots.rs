//! Whatever roots follow each other, each reads back from its chain of layers as it was written.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use store_core::{Attributes, Layer, Root, Source, files};

use crate::Temporary;

/// A path, and what to put there. Few names, so that one is often a folder first and a file later.
fn entries() -> impl Strategy<Value = Vec<(String, u8)>> {
    prop::collection::vec(("(a|a-|b)(/[ab]){0,2}", 0..4_u8), 0..8)
}

fn create(top: &Path, entries: &[(String, u8)], salt: u32) -> Root {
    for (name, what) in entries {
        let path = top.join(name);
        // An entry below a file, or in the place of another, is left out.
        let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| match what {
            0 => fs::create_dir(&path),
            1 => std::os::unix::fs::symlink("/dev/null/none", &path),
            _ => fs::write(&path, [*what]),
        });
    }
    let tree = Source::read(top, None).unwrap().tree;
    let attributes = (0..).zip(tree.entries()).map(|(position, entry)| Attributes {
        gid: u32::from((position + salt).is_multiple_of(3)),
        ..Attributes::usual(&entry.kind)
    });
    Root { attributes: attributes.collect(), tree }
}

proptest! {
    #![proptest_config(crate::seeded(24))]

    #[test]
    fn layers_give_back_their_roots(roots in prop::collection::vec((entries(), 0..3_u32), 3)) {
        let store = Temporary::new();
        let mut below = None;
        for (entries, salt) in roots {
            let scratch = store.scratch().unwrap();
            let (top, layer) = (scratch.join("top"), scratch.join("layer"));
            files::create_folder(&top).unwrap();
            let root = create(&top, &entries, salt);
            Layer::write(&layer, below.as_ref().map(|(path, root)| (path, root)), &root, &top).unwrap();
            let path = store.add_source("layer", Source::read(&layer, None).unwrap()).unwrap();
            prop_assert_eq!(&Root::load(&store, &path).unwrap(), &root);
            below = Some((path, root));
        }
    }
}
