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

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_core::{Context, Result, Store, files};

use super::{MachineImage, pack};
use crate::Snapshot;

const BOOT_ID_FILE: &str = "/proc/sys/kernel/random/boot_id";

/// The unpacked layer of one image, which is one machine's part of a snapshot.
pub(super) struct Layer {
    pub image: MachineImage,
    pub path: PathBuf,
    pub file: File,
}

/// The unpacked layer of a snapshot that is still being written.
pub(crate) struct NewLayer {
    pub(super) image_name: String,
    pub(super) temporary_path: PathBuf,
}

impl Layer {
    /// Opens the layer of `image`, and first unpacks it if the cache does not have it.
    pub(super) fn open(store: &Store, image: MachineImage) -> Result<Self> {
        let path = cached_path(store, &image)?;
        if !path.exists() {
            // Several VMs often start from one snapshot at once, and only one needs to unpack it.
            let _lock = store.lock(&format!("unpack {} {}", image.snapshot.path, image.name))?;
            if !path.exists() {
                let scratch = store.scratch()?;
                pack::unpack(store, &image, &scratch.join("layer"))?;
                add_to_cache(store, &scratch.join("layer"), &path)?;
            }
        }
        let file = File::open(&path).path_context("read", &path)?;
        Ok(Self { image, path, file })
    }
}

impl NewLayer {
    /// Adds the file to the cache, now that `snapshot` has been finished and has a name.
    pub(crate) fn add_to_cache(&self, store: &Store, snapshot: &Snapshot) -> Result<()> {
        let path = cached_path(store, &snapshot.image(&self.image_name))?;
        add_to_cache(store, &self.temporary_path, &path)
    }
}

/// Returns `cache/snapshots/SNAPSHOT/BOOT_ID/IMAGE` in the store's directory.
fn cached_path(store: &Store, image: &MachineImage) -> Result<PathBuf> {
    let boot_id = fs::read_to_string(BOOT_ID_FILE).path_context("read", Path::new(BOOT_ID_FILE))?;
    Ok(store.unpacked_snapshot_path(&image.snapshot.path).join(boot_id.trim()).join(&image.name))
}

/// Gives a finished layer its [`cached_path`], and removes what earlier boots of the host have
/// unpacked from the same snapshot.
fn add_to_cache(store: &Store, temporary_path: &Path, path: &Path) -> Result<()> {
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
            store.count_added_bytes(path.metadata().path_context("read", path)?.blocks() * 512)
        }
    }
}
