//! Finds what is instrumented among store objects.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use object::{Object, ObjectSection};
use store_core::{Context, Kind, Result, Root, Store, StorePath, Tree};

const ARCHIVE: &str = "nix-support/coverage.tar.gz";
/// Where an object that is one file has its archive.
const SECTION: &str = ".store.coverage";
/// Where Debian's packages have theirs.
const IN_ROOT: &str = "usr/share/store-coverage";

/// What a closure holds.
#[derive(Clone, Copy, Default)]
pub struct Instrumented {
    counts: bool,
    sanitizes: bool,
    /// Debian packages that were built from source, which may be either.
    is_rebuilt: bool,
}

impl Instrumented {
    pub fn of(store: &Store, objects: &BTreeSet<StorePath>) -> Self {
        let any = |name| {
            objects.iter().any(|it| store.real_path(it).join(name).symlink_metadata().is_ok())
        };
        Self {
            counts: any(ARCHIVE)
                || objects.iter().any(|it| section(&store.real_path(it)).is_some()),
            sanitizes: any("nix-support/sanitizer"),
            is_rebuilt: any("nix-support/substitutes"),
        }
    }

    /// Whether any program in it may leave counters or findings.
    pub fn is_any(self) -> bool {
        self.counts || self.sanitizes || self.is_rebuilt
    }
}

/// The archives of the packages in a closure, and in the Debian root that goes with that.
pub fn archives(
    store: &Store,
    objects: &BTreeSet<StorePath>,
    root: &StorePath,
) -> Result<Vec<Vec<u8>>> {
    // Through the tree, since a link would lead to the host's files.
    let read = |tree: &Tree, at: u32| match &tree.entry(at).kind {
        Kind::File { digest, executable, .. } => {
            let blob = store.blob_path(digest, *executable);
            Some(fs::read(&blob).path_context("read", &blob))
        }
        _ => None,
    };
    let mut found = Vec::new();
    for object in objects {
        let real = store.real_path(object);
        found.extend(section(&real).map(Ok));
        if real.join(ARCHIVE).symlink_metadata().is_ok() {
            let tree = store.tree(object)?;
            found.extend(tree.find(Path::new(ARCHIVE)).and_then(|at| read(&tree, at)));
        }
    }
    if Instrumented::of(store, objects).is_rebuilt {
        let tree = Root::load(store, root)?.tree;
        let all = tree.find(Path::new(IN_ROOT)).into_iter().flat_map(|at| tree.children(at));
        found.extend(all.filter_map(|at| read(&tree, at)));
    }
    found.into_iter().collect()
}

fn section(file: &Path) -> Option<Vec<u8>> {
    file.symlink_metadata().ok().filter(|it| it.is_file())?;
    let (mut file, mut magic) = (File::open(file).ok()?, [0; 4]);
    file.read_exact(&mut magic).ok().filter(|()| magic == *b"\x7fELF")?;
    let cache = object::ReadCache::new(file);
    Some(object::File::parse(&cache).ok()?.section_by_name(SECTION)?.data().ok()?.to_vec())
}
