//! The format in which a snapshot stores the RAM and the disks of one VM. A *snapshot* is a store
//! object that contains the saved state of one or more VMs.
//!
//! | Term | Meaning |
//! |---|---|
//! | volume | The RAM or one disk: a sparse file that is treated as a sequence of 4 KiB pages |
//! | image | The saved volumes of one machine. A snapshot has an image for each of its machines |
//! | pack | A file that contains an image's new pages, each distinct page once |
//! | frame | A group of pages in a pack that are compressed together |
//! | index | A file that gives the location of every page of an image that is not zero |
//!
//! Images are incremental. The image that the machine was last restored from or saved to may
//! already have a page. Such a page is not stored again: the index points into the pack of an
//! earlier snapshot instead.

mod save;
#[cfg(test)]
mod tests;
mod unpack;

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store_core::{Error, Result, Store, StorePath};

use crate::Snapshot;

const PAGE_SIZE: usize = 4096;
/// Larger frames would compress only a little better. Later images could reuse them less often,
/// because a frame is reused only if at least a third of its pages are still needed.
const PAGES_PER_FRAME: usize = 256;

/// One machine's image in a snapshot that is in the store.
#[derive(Clone, Debug)]
pub struct MachineImage {
    snapshot: Snapshot,
    /// The prefix of the image's files in the snapshot.
    name: String,
}

#[derive(Default, Serialize, Deserialize)]
struct ImageIndex {
    /// The packs that contain the image's pages. The image's own pack comes last.
    packs: Vec<Pack>,
    volumes: Vec<VolumeIndex>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Pack {
    /// The `HASH-NAME` of the snapshot that contains the pack, or `None` for the index's own
    /// snapshot.
    snapshot: Option<String>,
    /// The name of the image that wrote the pack.
    image_name: String,
    /// The offset in the pack's file at which each frame ends.
    frame_ends: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct VolumeIndex {
    /// The size of the volume in bytes.
    size: u64,
    extents: Vec<Extent>,
}

/// Pages that are consecutive both in a volume and within one frame.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Extent {
    /// The number of the first page in the volume.
    first_page: u64,
    /// Where the first page is stored.
    location: PageLocation,
    page_count: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct PageLocation {
    /// An index into [`ImageIndex::packs`].
    pack: u32,
    /// The number of the page in the pack, counted across all frames.
    slot: u32,
}

/// Identifies a frame among the packs of one index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FrameId {
    pack: usize,
    frame: usize,
}

/// Returns the number of bytes in `volumes` that are not holes.
pub fn allocated_bytes(volumes: &[File]) -> u64 {
    volumes.iter().flat_map(File::metadata).map(|metadata| metadata.blocks() * 512).sum()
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
        self.snapshot.read(&format!("{}.{suffix}", self.name))
    }

    fn read_index(&self) -> Result<ImageIndex> {
        self.snapshot.read(&index_file(&self.name))
    }

    /// Returns the snapshot that contains one of the packs in this image's index.
    fn snapshot_containing(&self, store: &Store, pack: &Pack) -> Result<Snapshot> {
        let Some(name) = &pack.snapshot else { return Ok(self.snapshot.clone()) };
        let path = StorePath::from_basename(name.as_bytes()).map_err(Error::failure)?;
        if !store.contains(&path)? {
            return Err(Error::failure(format!(
                "some of its pages are in {path}, which is no longer in the store"
            )));
        }
        Ok(Snapshot::at(store, path))
    }
}

impl PageLocation {
    fn frame(self) -> FrameId {
        FrameId { pack: self.pack as usize, frame: self.slot as usize / PAGES_PER_FRAME }
    }
}

fn index_file(image_name: &str) -> String {
    format!("{image_name}.index")
}

fn pack_file(image_name: &str) -> String {
    format!("{image_name}.pages")
}

/// Returns the name of the file that lists the hash of each page in an image's pack.
fn hashes_file(image_name: &str) -> String {
    format!("{image_name}.hashes")
}
