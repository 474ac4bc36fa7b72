//! Opens a *layer*, the file with the pages of RAM and disk that a VM had changed between two snapshots.
//! The later snapshot stores the layer compressed, and the store's cache directory has an unpacked copy.

use std::fs::File;
use std::path::PathBuf;

use store_core::{Context, Result, Store};

use super::{MachineImage, pack};
use crate::layer_cache;

/// The unpacked layer of one image, which is one machine's part of a snapshot.
pub(super) struct Layer {
    pub image: MachineImage,
    pub path: PathBuf,
    pub file: File,
}

impl Layer {
    /// Opens the layer of `image`, and first unpacks it if the cache does not have it.
    pub(super) fn open(store: &Store, image: MachineImage) -> Result<Self> {
        let path = layer_cache::layer_path(store, &image.snapshot.path, &image.name)?;
        if !path.exists() {
            // Several VMs often start from one snapshot at once, and only one needs to unpack it.
            let _lock = store.lock(&format!("unpack {} {}", image.snapshot.path, image.name))?;
            if !path.exists() {
                let scratch = store.scratch()?;
                pack::unpack(store, &image, &scratch.join("layer"))?;
                layer_cache::add_layer(store, &scratch.join("layer"), &path)?;
            }
        }
        let file = File::open(&path).path_context("read", &path)?;
        Ok(Self { image, path, file })
    }
}
