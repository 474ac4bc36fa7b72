//! Finds the instrumented packages in a closure, and reads their coverage archives.
//!
//! A build with coverage leaves an archive in its output. The archive holds the source files, and
//! the compiler's description of the counters (such as `.gcno` files).

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use object::{Object, ObjectSection};
use store_core::{Context, EntryKind, Result, Rootfs, Store, StorePath, Tree};

/// The path of the archive in a store object that is a directory.
const ARCHIVE_PATH: &str = "nix-support/coverage.tar.gz";
/// The ELF section that holds the archive in a store object that is a single executable.
const ARCHIVE_SECTION: &str = ".store.coverage";
/// The directory of a root file system that holds the archives of rebuilt Debian packages.
const ROOTFS_ARCHIVE_DIRECTORY: &str = "usr/share/store-coverage";

/// The kinds of instrumentation that a closure contains.
#[derive(Clone, Copy, Default)]
pub struct Instrumentation {
    has_coverage: bool,
    has_sanitizer: bool,
    /// Whether the closure has Debian packages that were rebuilt from source. Those may have
    /// coverage counters or a sanitizer, which shows only in the root file system.
    has_rebuilt_packages: bool,
}

impl Instrumentation {
    pub fn of(store: &Store, closure: &BTreeSet<StorePath>) -> Self {
        let any_object_has = |path| {
            closure
                .iter()
                .any(|object| store.real_path(object).join(path).symlink_metadata().is_ok())
        };
        let has_section = |object| read_archive_section(&store.real_path(object)).is_some();
        Self {
            has_coverage: any_object_has(ARCHIVE_PATH) || closure.iter().any(has_section),
            has_sanitizer: any_object_has("nix-support/sanitizer"),
            has_rebuilt_packages: any_object_has("nix-support/substitutes"),
        }
    }

    /// Whether any program in the closure may write coverage counters or sanitizer findings.
    pub fn is_any(self) -> bool {
        self.has_coverage || self.has_sanitizer || self.has_rebuilt_packages
    }
}

/// Returns the archives of the packages in `closure`, and in `rootfs`, the Debian root file system
/// that the closure runs on.
pub fn find_archives(
    store: &Store,
    closure: &BTreeSet<StorePath>,
    rootfs: &StorePath,
) -> Result<Vec<Vec<u8>>> {
    let mut archives = Vec::new();
    for object in closure {
        let real_path = store.real_path(object);
        archives.extend(read_archive_section(&real_path));
        if real_path.join(ARCHIVE_PATH).symlink_metadata().is_ok() {
            let tree = store.tree(object)?;
            if let Some(entry) = tree.find(Path::new(ARCHIVE_PATH)) {
                archives.extend(read_regular_file(store, &tree, entry)?);
            }
        }
    }
    if Instrumentation::of(store, closure).has_rebuilt_packages {
        let tree = Rootfs::load(store, rootfs)?.tree;
        if let Some(directory) = tree.find(Path::new(ROOTFS_ARCHIVE_DIRECTORY)) {
            for entry in tree.children(directory) {
                archives.extend(read_regular_file(store, &tree, entry)?);
            }
        }
    }
    Ok(archives)
}

/// Reads an entry of an object's tree, or returns `None` if it is not a regular file.
///
/// Opening the path instead could follow a symbolic link to the host's files.
fn read_regular_file(store: &Store, tree: &Tree, entry: u32) -> Result<Option<Vec<u8>>> {
    let EntryKind::File { digest, executable, .. } = &tree.entry(entry).kind else {
        return Ok(None);
    };
    let blob = store.blob_path(digest, *executable);
    fs::read(&blob).path_context("read", &blob).map(Some)
}

/// Returns the archive that is embedded in `path`, if that is an ELF file with such a section.
fn read_archive_section(path: &Path) -> Option<Vec<u8>> {
    if !path.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let mut file = File::open(path).ok()?;
    let mut magic = [0; 4];
    file.read_exact(&mut magic).ok()?;
    if magic != *b"\x7fELF" {
        return None;
    }
    let cache = object::ReadCache::new(file);
    let elf = object::File::parse(&cache).ok()?;
    Some(elf.section_by_name(ARCHIVE_SECTION)?.data().ok()?.to_vec())
}
