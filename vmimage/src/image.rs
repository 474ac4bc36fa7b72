//! The RAM and the disks of one machine, in a snapshot.
//!
//! Each is a volume: a sparse file, seen as pages. An image stores only the pages that are not zero
//! and that the image before it lacks, each once, in a pack of compressed frames. Its index says where
//! every page is, there or in the pack of an earlier snapshot.

mod save;
#[cfg(test)]
mod tests;
mod unpack;

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};
use store_core::{Error, Result, Store, StorePath};

use crate::Snapshot;

const PAGE: usize = 4096;
/// The pages in a frame. Larger ones compress little better, and are less often still in use whole.
const FRAME: usize = 256;

/// An image that is in the store.
#[derive(Clone, Debug)]
pub struct Image {
    snapshot: Snapshot,
    name: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Index {
    packs: Vec<Pack>,
    volumes: Vec<Volume>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Pack {
    /// The base name of the snapshot that has it, unless that is this one.
    snapshot: Option<String>,
    /// Of its image.
    name: String,
    /// Where each frame ends in its file.
    ends: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct Volume {
    size: u64,
    runs: Vec<Run>,
}

/// Pages that follow each other both in a volume and in one frame.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Run {
    page: u64,
    place: Place,
    length: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Place {
    pack: u32,
    /// Counted through all its frames.
    slot: u32,
}

/// How many bytes of these volumes are not holes.
pub fn footprint(volumes: &[File]) -> u64 {
    volumes.iter().flat_map(File::metadata).map(|it| it.blocks() * 512).sum()
}

impl Snapshot {
    pub fn image(&self, name: &str) -> Image {
        Image { snapshot: self.clone(), name: name.to_owned() }
    }
}

impl Image {
    /// Something else that was saved with it, under this suffix.
    pub fn read<T: serde::de::DeserializeOwned>(&self, suffix: &str) -> Result<T> {
        self.snapshot.read(&format!("{}.{suffix}", self.name))
    }

    fn home_of(&self, store: &Store, pack: &Pack) -> Result<Snapshot> {
        let Some(name) = &pack.snapshot else { return Ok(self.snapshot.clone()) };
        let path = StorePath::from_basename(name.as_bytes()).map_err(Error::failure)?;
        match store.contains(&path)? {
            true => Ok(Snapshot::at(store, path)),
            false => Err(Error::failure(format!("{path}, which has some of its pages, is gone"))),
        }
    }
}

impl Place {
    /// The number of its pack, and that of its frame there.
    fn frame(self) -> (usize, usize) {
        (self.pack as usize, self.slot as usize / FRAME)
    }
}

fn index_file(image: &str) -> String {
    format!("{image}.index")
}

fn pack_file(image: &str) -> String {
    format!("{image}.pages")
}

/// It has the hash of each page in the pack.
fn hashes_file(image: &str) -> String {
    format!("{image}.hashes")
}
