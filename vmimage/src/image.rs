//! The RAM and the disks of one machine, in a snapshot.
//!
//! Each is a volume: a sparse file, seen as pages. An image stores only the pages that are not zero
//! and that the image before it lacks, each once, in a pack of compressed frames. Its index says where
//! every page is, there or in the pack of an earlier snapshot.

mod save;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::thread;

use serde::{Deserialize, Serialize};
use store_core::{Context, Error, Result, Store, StorePath};

use crate::Snapshot;

const PAGE: usize = 4096;
/// The pages in a frame. Larger ones compress little better, and are less often still in use whole.
const FRAME: usize = 256;
/// Of one image. Each spends a third of its time in writing.
const WRITERS: usize = 3;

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
    /// Fills empty files with the volumes from number `first` on.
    pub fn unpack(&self, store: &Store, first: usize, files: &[&File]) -> Result<()> {
        let Index { packs, volumes } = self.snapshot.read(&index_file(&self.name))?;
        let volumes = volumes.get(first..first + files.len());
        let volumes = volumes.ok_or_else(|| Error::work("it has other disks"))?;
        let mut frames: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (volume, file) in volumes.iter().zip(files) {
            file.set_len(volume.size).to("restore a machine")?;
            for run in &volume.runs {
                frames.entry(run.place.frame()).or_default().push((*file, run));
            }
        }
        let sources = packs.iter().map(|pack| {
            let path = self.home_of(store, pack)?.folder.join(pack_file(&pack.name));
            Ok((File::open(&path).at("read", &path)?, path))
        });
        let sources: Vec<(File, PathBuf)> = sources.collect::<Result<_>>()?;
        let frames = Mutex::new(frames.into_iter());
        let next = || frames.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            let (mut decoder, mut compressed) = (zstd::bulk::Decompressor::default(), Vec::new());
            let mut pages = Vec::with_capacity(FRAME * PAGE);
            while let Some(((pack, frame), runs)) = next() {
                let ((source, path), ends) = (&sources[pack], &packs[pack].ends);
                let start = frame.checked_sub(1).map_or(0, |before| ends[before]);
                compressed.resize((ends[frame] - start) as usize, 0);
                source.read_exact_at(&mut compressed, start).at("read", path)?;
                decoder.decompress_to_buffer(&compressed, &mut pages).at("read", path)?;
                for (file, run) in runs {
                    let start = run.place.slot as usize % FRAME * PAGE;
                    let bytes = pages.get(start..start + run.length as usize * PAGE);
                    let bytes = bytes.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof));
                    file.write_all_at(bytes.at("read", path)?, run.page * PAGE as u64)
                        .to("restore a machine")?;
                }
            }
            Ok(())
        };
        // Writers of one file wait for each other, so each machine has threads of its own, and few.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            let threads: Vec<_> = (0..cores.min(WRITERS)).map(|_| scope.spawn(work)).collect();
            threads.into_iter().try_for_each(|it| it.join().expect("unpacking does not panic"))
        })
    }

    /// Something else that was saved with it, under this suffix.
    pub fn read<T: serde::de::DeserializeOwned>(&self, suffix: &str) -> Result<T> {
        self.snapshot.read(&format!("{}.{suffix}", self.name))
    }

    fn home_of(&self, store: &Store, pack: &Pack) -> Result<Snapshot> {
        let Some(name) = &pack.snapshot else { return Ok(self.snapshot.clone()) };
        let path = StorePath::from_basename(name.as_bytes()).map_err(Error::work)?;
        match store.contains(&path)? {
            true => Ok(Snapshot::at(store, path)),
            false => Err(Error::work(format!("{path}, which has some of its pages, is gone"))),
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
