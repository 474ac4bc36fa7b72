//! The format in which a snapshot stores the RAM and the disks of one VM. A *snapshot* is a store
//! object that contains the saved state of one or more VMs.
//!
//! | Term | Meaning |
//! |---|---|
//! | volume | The RAM or one disk, treated as a sequence of 4 KiB pages |
//! | image | The saved volumes of one machine. A snapshot has an image for each of its machines |
//! | layer | The pages that a machine had changed since its previous image. Each image adds one layer |
//! | index | A file that says which layer holds each page of an image. Pages in no layer are zeros |
//!
//! A snapshot holds its layers in compressed form (see `pack.rs`). Running machines use an unpacked
//! copy of each layer in the store's cache directory, which they all share (see `layer_cache.rs`).

mod layer;
mod pack;
mod save;
#[cfg(test)]
mod tests;
mod volume;

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store_core::{Error, Result, Store, StorePath};

use self::layer::Layer;
pub use self::save::ChangedVolume;
pub use self::volume::{LayerRun, Volume};
use crate::{Snapshot, SnapshotWriter};

/// The unit in which RAM and disks are shared and saved.
pub const PAGE_SIZE: u64 = 4096;
const INDEX_SUFFIX: &str = "index";

/// One machine's image in a snapshot that is in the store.
#[derive(Clone, Debug, PartialEq)]
pub struct MachineImage {
    snapshot: Snapshot,
    /// The prefix of the image's files in the snapshot.
    name: String,
}

/// Names an image in an earlier snapshot.
#[derive(Serialize, Deserialize)]
struct ImageReference {
    /// The last component of the snapshot's store path, `HASH-NAME`.
    snapshot: String,
    image_name: String,
}

/// The contents of the file `IMAGE.index`, where `IMAGE` is the image's name.
#[derive(Serialize, Deserialize)]
struct ImageIndex {
    /// The images whose layers this image uses besides its own layer.
    earlier_images: Vec<ImageReference>,
    disks: Vec<VolumeIndex>,
    /// `None` if the machine was off.
    ram: Option<VolumeIndex>,
}

#[derive(Serialize, Deserialize)]
struct VolumeIndex {
    page_count: u64,
    runs: Vec<IndexRun>,
}

/// Pages that are consecutive both in a volume and in a layer.
#[derive(Serialize, Deserialize)]
struct IndexRun {
    /// The number that the run's first page has in the volume.
    first_page: u64,
    page_count: u64,
    /// A position in [`ImageIndex::earlier_images`], or `None` for the image's own layer.
    earlier_image: Option<usize>,
    /// The number that the run's first page has in the layer.
    layer_page: u64,
}

impl Snapshot {
    /// Returns the image called `name`. Nothing is read or checked.
    pub fn image(&self, name: &str) -> MachineImage {
        MachineImage { snapshot: self.clone(), name: name.to_owned() }
    }
}

impl MachineImage {
    /// Reads the snapshot's file `IMAGE.SUFFIX`, such as the state of the machine's devices.
    pub fn read<T: DeserializeOwned>(&self, suffix: &str) -> Result<T> {
        self.snapshot.read(&self.file_name(suffix))
    }

    /// Returns the contents of the machine's disks. No page is read, unless a layer has yet to be
    /// unpacked.
    pub fn open_disks(&self, store: &Store) -> Result<Vec<Volume>> {
        let index: ImageIndex = self.read(INDEX_SUFFIX)?;
        index.disks.iter().map(|disk| self.open_volume(store, &index, disk)).collect()
    }

    /// Like [`Self::open_disks`], for the machine's RAM.
    pub fn open_ram(&self, store: &Store) -> Result<Volume> {
        let index: ImageIndex = self.read(INDEX_SUFFIX)?;
        let ram = index.ram.as_ref().ok_or_else(|| Error::failure("it has no RAM"))?;
        self.open_volume(store, &index, ram)
    }

    fn open_volume(
        &self,
        store: &Store,
        index: &ImageIndex,
        saved: &VolumeIndex,
    ) -> Result<Volume> {
        let mut volume = Volume::zeros(saved.page_count * PAGE_SIZE);
        let mut runs: Vec<_> = saved.runs.iter().collect();
        runs.sort_by_key(|run| run.earlier_image);
        for runs in runs.chunk_by(|run, next| run.earlier_image == next.earlier_image) {
            let image = match runs[0].earlier_image {
                Some(position) => index.earlier_images[position].resolve(store)?,
                None => self.clone(),
            };
            let layer = Arc::new(Layer::open(store, image)?);
            for run in runs {
                volume.insert(
                    run.first_page..run.first_page + run.page_count,
                    &layer,
                    run.layer_page,
                );
            }
        }
        Ok(volume)
    }

    fn file_name(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name)
    }
}

impl ImageReference {
    /// Returns the image, and keeps the garbage collector from removing its snapshot.
    fn resolve(&self, store: &Store) -> Result<MachineImage> {
        let path = StorePath::from_basename(self.snapshot.as_bytes()).map_err(Error::failure)?;
        if !store.contains(&path)? {
            return Err(Error::failure(format!(
                "some of its pages are in {path}, which is no longer in the store"
            )));
        }
        Ok(Snapshot::at(store, path).image(&self.image_name))
    }

    /// Makes the snapshot that `writer` is writing refer to the snapshot of `image`, which is then not
    /// garbage collected before the new snapshot.
    fn new(writer: &SnapshotWriter<'_>, image: &MachineImage) -> Self {
        writer.add_reference(&image.snapshot);
        Self { snapshot: image.snapshot.path.to_basename(), image_name: image.name.clone() }
    }
}
