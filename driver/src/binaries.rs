//! Keeps track of where the host has the programs and libraries of a test's machines.
//!
//! A test script can set breakpoints in a machine's programs (*watches*), and examine a stopped
//! process with gdb (*probes*). Both features read the machine's binaries on the host. Most
//! binaries are in the store already, and only those that a machine has written itself have to be
//! copied out of the machine.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use store_core::{EntryKind, Result, Rootfs, ScratchDirectory, Store, StorePath, Tree};
use store_vmimage::Manifest;
use store_watch::Binary;

/// The ctime, as "SECONDS.NANOSECONDS", that a machine sees for a file of its root file system
/// which it has not changed.
const STORE_CHANGE_TIME: &str = "1.0";

/// The binaries that one test has looked at so far. The whole test shares this value, even if it
/// runs several networks of machines.
#[derive(Default)]
pub(crate) struct MachineBinaries {
    /// The list of the files in each root file system that the machines use.
    rootfs_tables: Mutex<HashMap<StorePath, Arc<Rootfs>>>,
    /// The scratch directories that hold the files which were copied out of machines.
    pub copies: Mutex<HashMap<CopiedFileKey, ScratchDirectory>>,
    pub parsed: Mutex<HashMap<ParsedBinaryKey, Arc<Binary>>>,
}

/// Identifies one version of a file that a machine has written.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct CopiedFileKey {
    pub machine: String,
    pub path: String,
    pub change_time: String,
}

/// Identifies the files from which a binary was parsed.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct ParsedBinaryKey {
    pub machine_path: String,
    pub host_path: PathBuf,
    /// The host's path of the file with the separate debug information.
    pub debug_path: Option<PathBuf>,
}

impl MachineBinaries {
    /// Returns the host's path of the machine's file at `path`, if the store has that file.
    /// `change_time` is the time of the file's last change, as the machine has reported it.
    pub(crate) fn find_in_store(
        &self,
        store: &Store,
        machine: &Manifest,
        path: &str,
        change_time: &str,
    ) -> Result<Option<PathBuf>> {
        if let Some((object, relative_path)) = store.split_path(Path::new(path))
            && machine.objects.contains(&object)
        {
            return Ok(blob_path(store, &store.tree(&object)?, relative_path));
        }
        if change_time != STORE_CHANGE_TIME {
            return Ok(None);
        }
        let rootfs = self.rootfs_table(store, machine)?;
        Ok(blob_path(store, &rootfs.tree, Path::new(path.trim_start_matches('/'))))
    }

    /// Returns the name by which the option `--variant`, which rebuilds a package in another way,
    /// selects the package that has the machine's file at `path`.
    pub(crate) fn package_of(
        &self,
        store: &Store,
        machine: &Manifest,
        path: &str,
    ) -> Option<String> {
        if let Some((object, relative_path)) = store.split_path(Path::new(path)) {
            let is_installed = ["bin", "sbin", "lib", "libexec"]
                .iter()
                .any(|directory| relative_path.starts_with(directory));
            return if is_installed { Some(object.name().to_owned()) } else { None };
        }
        // dpkg lists the files of each package in `PACKAGE.list` or `PACKAGE:ARCHITECTURE.list`.
        let tree = &self.rootfs_table(store, machine).ok()?.tree;
        tree.children(tree.find(Path::new("var/lib/dpkg/info"))?).find_map(|index| {
            let file_name = tree.entry(index).name.to_string();
            let package = file_name.strip_suffix(".list")?.split(':').next()?;
            let list = fs::read_to_string(blob_path(store, tree, &tree.path(index))?).ok()?;
            if list.lines().any(|line| line == path) { Some(package.to_owned()) } else { None }
        })
    }

    fn rootfs_table(&self, store: &Store, machine: &Manifest) -> Result<Arc<Rootfs>> {
        let mut tables = self.rootfs_tables.lock();
        if !tables.contains_key(&machine.rootfs) {
            tables.insert(machine.rootfs.clone(), Rootfs::load(store, &machine.rootfs)?.into());
        }
        Ok(tables[&machine.rootfs].clone())
    }
}

/// Returns where the store keeps the contents of the file at `path` in `tree`. Returns `None`
/// unless that is a regular file which is not empty.
fn blob_path(store: &Store, tree: &Tree, path: &Path) -> Option<PathBuf> {
    match &tree.entry(tree.find(path)?).kind {
        EntryKind::File { size: 1.., executable, digest } => {
            Some(store.blob_path(digest, *executable))
        }
        _ => None,
    }
}
