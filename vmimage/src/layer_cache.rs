//! Keeps the unpacked copies of layers in the store's cache directory.
//!
//! A *layer* holds the pages of RAM and disk that a VM had changed between two snapshots. The later
//! snapshot stores the layer compressed, and the *unpacked copy* is a plain file with those pages one
//! after another. Every VM that is restored from a snapshot with that layer maps or reads the same file,
//! even from another process. So the host's page cache holds each page once.
//!
//! Syncing these files to disk would make snapshots much slower. They are not synced, so a crash of the
//! host could damage them unnoticed. A file's path therefore contains the host's boot ID, and after a
//! reboot the layer is unpacked again.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_core::{Context, Result, Store, StorePath, count_added_bytes, files};

const BOOT_ID_FILE: &str = "/proc/sys/kernel/random/boot_id";

/// Returns `cache/snapshots/SNAPSHOT/BOOT_ID/IMAGE` in the store's directory. An *image* is one machine's
/// part of a snapshot, and has one layer.
pub(crate) fn layer_path(store: &Store, snapshot: &StorePath, image_name: &str) -> Result<PathBuf> {
    let boot_id = fs::read_to_string(BOOT_ID_FILE).path_context("read", Path::new(BOOT_ID_FILE))?;
    Ok(store.unpacked_snapshot_path(snapshot).join(boot_id.trim()).join(image_name))
}

/// Gives a finished layer its [`layer_path`], and removes what earlier boots of the host have
/// unpacked from the same snapshot.
pub(crate) fn add_layer(store: &Store, temporary_path: &Path, path: &Path) -> Result<()> {
    let boot_directory = path.parent().expect("the path has the boot ID");
    let snapshot_directory = boot_directory.parent().expect("the path has the snapshot's name");
    files::create_directory(boot_directory)?;
    for entry in
        fs::read_dir(snapshot_directory).path_context("read", snapshot_directory)?.flatten()
    {
        if entry.path() != boot_directory {
            files::remove(&entry.path())?;
        }
    }
    files::set_mode(temporary_path, 0o444)?;
    // Unlike a rename, a link never replaces a file that other machines are already sharing.
    match fs::hard_link(temporary_path, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => {
            result.path_context("create", path)?;
            count_added_bytes(store, path.metadata().path_context("read", path)?.blocks() * 512)
        }
    }
}
