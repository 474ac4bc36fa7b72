//! The fixture for this crate's tests: a store with one object and one root file system, which
//! together have every kind of entry.
//!
//! A *view* is a read-only file system that shows a chosen set of store objects. A *blob* is the
//! store's single copy of one file content, named by its hash.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use store_core::{FileAttributes, HashedFiles, Rootfs, RootfsLayer, Store, StorePath, files};
use tempfile::TempDir;

use crate::{Exporter, FileSystemView};

/// The value of `security.capability` for `cap_net_raw=ep`.
pub(super) const CAPABILITY: [u8; 20] =
    [1, 0, 0, 2, 0, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// The number of files in the object's directory `many`, which is more than fit in one reply.
pub(super) const MANY_FILES: usize = 300;

pub(super) struct StoreFixture {
    pub(super) store: Arc<Store>,
    /// An object that contains `bin/run`, `empty`, `large`, `link` and `many`.
    pub(super) object: StorePath,
    /// A root file system that contains `etc/shadow`, `usr/ping` and `usr/su`, and one file with
    /// the three names `usr/a`, `usr/b` and `usr/c`.
    pub(super) rootfs: StorePath,
    directory: TempDir,
}

impl StoreFixture {
    pub(super) fn new() -> Self {
        let directory = TempDir::with_prefix("a store ").unwrap();
        let store = Arc::new(Store::open(&directory.path().join("store")).unwrap());
        let source = directory.path().join("object");
        write(&source.join("bin/run"), b"#!/bin/sh\necho ran\n");
        fs::set_permissions(source.join("bin/run"), Permissions::from_mode(0o755)).unwrap();
        write(&source.join("empty"), b"");
        write(&source.join("large"), &large_contents());
        symlink("bin/run", source.join("link")).unwrap();
        for name in many_names() {
            write(&source.join("many").join(name), b"same");
        }
        let object = add(&store, "object", &source);
        let rootfs = add_rootfs(&store, Some(&CAPABILITY));
        Self { store, object, rootfs, directory }
    }

    /// Returns a temporary path outside the store.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(super) fn exporter(&self) -> Exporter {
        Exporter::new(self.store.clone())
    }

    /// Returns a guest's view from a new exporter. It shows the fixture's object and
    /// `extra_objects`.
    pub(super) fn guest_view(&self, extra_objects: &[&StorePath]) -> FileSystemView {
        let objects = extra_objects.iter().copied().chain([&self.object]).cloned().collect();
        self.exporter().guest_view(&self.rootfs, objects).unwrap()
    }

    /// Adds an object that is one file.
    pub(super) fn add_file(&self, name: &str, contents: &[u8]) -> StorePath {
        write(&self.path(name), contents);
        add(&self.store, name, &self.path(name))
    }

    pub(super) fn add_rootfs_without_capabilities(&self) -> StorePath {
        add_rootfs(&self.store, None)
    }

    /// Returns the path of the blob of the object's file `large`.
    pub(super) fn large_blob(&self) -> PathBuf {
        self.store.blob_path(&blake3::hash(&large_contents()).into(), false)
    }
}

impl Drop for StoreFixture {
    fn drop(&mut self) {
        // Objects are read-only, so `TempDir` can remove them only when it runs as the root user.
        let _ = files::remove(&self.directory.path().join("store/store"));
    }
}

/// Returns the contents of the file `large`. The file is larger than the largest FUSE read, and its
/// size is not a multiple of the page size.
pub(super) fn large_contents() -> Vec<u8> {
    let mut bytes = vec![0; 2_500_001];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

/// Returns the names in the directory `many`, in sorted order.
pub(super) fn many_names() -> Vec<String> {
    (0..MANY_FILES).map(|index| format!("file-{index:03}{}", "x".repeat(index % 9))).collect()
}

/// Polls `done`, for conditions in shared memory or in `/proc`, which offer no event to wait for.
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
    store.add_source(name, HashedFiles::read(location, None).unwrap()).unwrap()
}

fn add_rootfs(store: &Store, capability: Option<&[u8]>) -> StorePath {
    let scratch = store.scratch().unwrap();
    let location = scratch.join("root");
    let layer = scratch.join("layer");
    write(&location.join("etc/shadow"), b"root:*\n");
    for name in ["a", "b", "c", "ping", "su"] {
        write(&location.join("usr").join(name), b"equal");
    }
    let tree = HashedFiles::read(&location, None).unwrap().tree;
    let attributes = (0..tree.count()).map(|position| {
        let defaults = FileAttributes::default_for(&tree.entry(position).kind);
        match tree.path(position).to_str().unwrap() {
            "etc/shadow" => FileAttributes { mode: 0o640, uid: 7, gid: 42, ..defaults },
            "usr/b" | "usr/c" => FileAttributes { hard_link: Some("usr/a".into()), ..defaults },
            "usr/ping" => FileAttributes { capability: capability.map(Into::into), ..defaults },
            "usr/su" => FileAttributes { mode: 0o4755, hard_link: Some("etc".into()), ..defaults },
            _ => defaults,
        }
    });
    let rootfs = Rootfs { attributes: attributes.collect(), tree };
    RootfsLayer::write(&layer, None, &rootfs, &location).unwrap();
    add(store, "root", &layer)
}
