//! A store with one object and one root, which between them have every kind of entry.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use store_core::{Attributes, Layer, Root, Source, Store, StorePath, files};
use tempfile::TempDir;

use crate::{Exporter, View};

/// `cap_net_raw=ep`
pub(super) const CAPABILITY: [u8; 20] =
    [1, 0, 0, 2, 0, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// Files in the object's folder `many`: more than fit in one reply.
pub(super) const MANY: usize = 300;

pub(super) struct Fixture {
    pub(super) store: Arc<Store>,
    /// Holds `bin/run`, `empty`, `large`, `link` and `many`.
    pub(super) object: StorePath,
    /// Holds `etc/shadow`, and in `usr`: `ping`, `su`, and one file named `a`, `b` and `c`.
    pub(super) root: StorePath,
    folder: TempDir,
}

impl Fixture {
    pub(super) fn new() -> Self {
        let folder = TempDir::with_prefix("a store ").unwrap();
        let store = Arc::new(Store::open(&folder.path().join("store")).unwrap());
        let source = folder.path().join("object");
        write(&source.join("bin/run"), b"#!/bin/sh\necho ran\n");
        fs::set_permissions(source.join("bin/run"), Permissions::from_mode(0o755)).unwrap();
        write(&source.join("empty"), b"");
        write(&source.join("large"), &large());
        symlink("bin/run", source.join("link")).unwrap();
        many().iter().for_each(|name| write(&source.join("many").join(name), b"same"));
        let object = add(&store, "object", &source);
        let root = add_root(&store, Some(&CAPABILITY));
        Self { store, object, root, folder }
    }

    /// A place outside the store.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(super) fn exporter(&self) -> Exporter {
        Exporter::new(self.store.clone())
    }

    /// A machine's view, from a new exporter, with the fixture's object and these.
    pub(super) fn machine(&self, more: &[&StorePath]) -> View {
        let objects = more.iter().copied().chain([&self.object]).cloned().collect();
        self.exporter().machine(&self.root, objects).unwrap()
    }

    /// Adds an object that is one file.
    pub(super) fn add_file(&self, name: &str, contents: &[u8]) -> StorePath {
        write(&self.path(name), contents);
        add(&self.store, name, &self.path(name))
    }

    pub(super) fn add_root_without_capabilities(&self) -> StorePath {
        add_root(&self.store, None)
    }

    /// The blob behind the object's file `large`.
    pub(super) fn large_blob(&self) -> PathBuf {
        self.store.blob_path(&blake3::hash(&large()).into(), false)
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        // Objects are read-only, which stops `TempDir` unless we are root.
        _ = files::remove(&self.folder.path().join("store/store"));
    }
}

/// Longer than the largest read, and not a whole number of pages.
pub(super) fn large() -> Vec<u8> {
    let mut bytes = vec![0; 2_500_001];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

pub(super) fn many() -> Vec<String> {
    (0..MANY).map(|index| format!("file-{index:03}{}", "x".repeat(index % 9))).collect()
}

#[track_caller]
pub(super) fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(20), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn write(path: &Path, contents: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

fn add(store: &Store, name: &str, location: &Path) -> StorePath {
    store.add_source(name, Source::read(location, None).unwrap()).unwrap()
}

fn add_root(store: &Store, capability: Option<&[u8]>) -> StorePath {
    let scratch = store.scratch().unwrap();
    let (location, layer) = (scratch.join("root"), scratch.join("layer"));
    write(&location.join("etc/shadow"), b"root:*\n");
    for name in ["a", "b", "c", "ping", "su"] {
        write(&location.join("usr").join(name), b"equal");
    }
    let tree = Source::read(&location, None).unwrap().tree;
    let attributes = (0..tree.count()).map(|position| {
        let usual = Attributes::usual(&tree.entry(position).kind);
        match tree.path(position).to_str().unwrap() {
            "etc/shadow" => Attributes { mode: 0o640, uid: 7, gid: 42, ..usual },
            "usr/b" | "usr/c" => Attributes { hard_link: Some("usr/a".into()), ..usual },
            "usr/ping" => Attributes { capability: capability.map(Into::into), ..usual },
            "usr/su" => Attributes { mode: 0o4755, hard_link: Some("etc".into()), ..usual },
            _ => usual,
        }
    });
    let root = Root { attributes: attributes.collect(), tree };
    Layer::write(&layer, None, &root, &location).unwrap();
    add(store, "root", &layer)
}
