//! Saves a VM's *volumes*, which are its RAM and its disks, as an *image* in a snapshot.
//!
//! This hashes the 4 KiB pages, finds those that earlier snapshots already contain, and writes the
//! rest to a new file, the image's *pack*. A pack consists of *frames*, groups of pages that are
//! compressed together. The image's *index* says where each page is stored, in *extents*: runs of
//! pages that are consecutive both in a volume and in a frame.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rayon::prelude::*;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use store_core::{Context, Result, Store};
use twox_hash::XxHash3_128;

use super::{
    Extent, ImageIndex, MachineImage, PAGE_SIZE, PAGES_PER_FRAME, Pack, PageLocation, VolumeIndex,
    hashes_file, index_file, pack_file,
};
use crate::snapshot::COMPRESSION_LEVEL;
use crate::{Snapshot, SnapshotWriter};

/// This many frames are compressed in parallel, and held in memory until they are written.
const FRAMES_PER_BATCH: usize = 64;
/// This many pages are read at once. They are then still in the CPU's cache when they are hashed.
const PAGES_PER_READ: usize = 32;

/// The XXH3-128 of a page. The hash need not be cryptographic, because a guest that crafts a
/// collision can corrupt only its own pages.
type PageHash = [u8; 16];

/// The location of each distinct page of the image, or `None` while it has not been given one.
type PageLocations = HashMap<PageHash, Option<PageLocation>>;

/// A page of a volume that is not all zeros.
struct Page {
    volume: usize,
    number: u64,
    hash: PageHash,
}

/// Consecutive pages of a volume that are read together.
struct PageRange {
    volume: usize,
    first_page: u64,
    page_count: usize,
}

/// A pack that the previous image of the same VM uses.
struct BasePack {
    snapshot: Snapshot,
    pack: Pack,
    /// The hash of each page in the pack.
    hashes: Vec<PageHash>,
}

impl SnapshotWriter<'_> {
    /// Saves `volumes` as the image `name`. Nothing may write to the volumes during the call.
    ///
    /// `base` is the image that the volumes were last restored from or saved to. Its pages are
    /// reused.
    pub fn add_image(
        &self,
        name: &str,
        volumes: &[File],
        base: Option<&MachineImage>,
    ) -> Result<()> {
        let pages = hash_pages(volumes).context("save a machine")?;
        // If the base cannot be read, the new image is larger but still correct.
        let base_packs =
            base.and_then(|base| read_packs(self.store, base).ok()).unwrap_or_default();
        let mut locations: PageLocations = pages.iter().map(|page| (page.hash, None)).collect();
        let mut index = ImageIndex::default();
        for BasePack { snapshot, pack, hashes } in base_packs {
            if reuse_pages(index.packs.len() as u32, &hashes, &mut locations) {
                self.add_reference(&snapshot);
                index.packs.push(Pack { snapshot: Some(snapshot.path.to_basename()), ..pack });
            }
        }

        for volume in volumes {
            let size = volume.metadata().context("save a machine")?.len();
            index.volumes.push(VolumeIndex { size, extents: Vec::new() });
        }
        let own_pack = index.packs.len() as u32;
        let mut new_pages = Vec::new();
        for page in &pages {
            let location = *locations.entry(page.hash).or_default().get_or_insert_with(|| {
                new_pages.push(page);
                PageLocation { pack: own_pack, slot: new_pages.len() as u32 - 1 }
            });
            index.volumes[page.volume].add_page(page.number, location);
        }

        let file = self.create_file(&pack_file(name))?;
        let frame_ends = write_pack(file, volumes, &new_pages).context("save a machine")?;
        index.packs.push(Pack { snapshot: None, image_name: name.to_owned(), frame_ends });
        let new_hashes: Vec<_> = new_pages.iter().map(|page| page.hash).collect();
        self.add(&hashes_file(name), &new_hashes)?;
        self.add(&index_file(name), &index)
    }
}

impl VolumeIndex {
    /// Records the location of a page, by extending the last extent if possible.
    fn add_page(&mut self, number: u64, location: PageLocation) {
        if let Some(last) = self.extents.last_mut()
            && last.first_page + u64::from(last.page_count) == number
            && last.location.frame() == location.frame()
            && last.location.slot + last.page_count == location.slot
        {
            last.page_count += 1;
        } else {
            self.extents.push(Extent { first_page: number, location, page_count: 1 });
        }
    }
}

fn read_packs(store: &Store, base: &MachineImage) -> Result<Vec<BasePack>> {
    let mut packs = Vec::new();
    for pack in base.read_index()?.packs {
        let snapshot = base.snapshot_containing(store, &pack)?;
        let hashes = snapshot.read(&hashes_file(&pack.image_name))?;
        packs.push(BasePack { snapshot, pack, hashes });
    }
    Ok(packs)
}

/// Assigns locations in an earlier pack to the pages that have none yet. `hashes` lists the pages
/// of that pack. Returns whether any page was assigned a location.
///
/// A frame is used only if at least a third of its pages are needed, because a restore has to
/// decompress the whole frame.
fn reuse_pages(pack: u32, hashes: &[PageHash], locations: &mut PageLocations) -> bool {
    let mut is_pack_used = false;
    for (first_slot, frame) in (0..).step_by(PAGES_PER_FRAME).zip(hashes.chunks(PAGES_PER_FRAME)) {
        let needed = frame.iter().filter(|hash| locations.get(*hash) == Some(&None)).count();
        if 3 * needed < frame.len() {
            continue;
        }
        is_pack_used = true;
        for (slot, hash) in (first_slot..).zip(frame) {
            if let Some(location) = locations.get_mut(hash) {
                location.get_or_insert(PageLocation { pack, slot });
            }
        }
    }
    is_pack_used
}

/// Hashes the pages that are not all zeros, and returns them in order.
fn hash_pages(volumes: &[File]) -> io::Result<Vec<Page>> {
    static ZERO_PAGE: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    let pages_by_range = data_ranges(volumes)?.into_par_iter().map_init(
        || vec![0; PAGES_PER_READ * PAGE_SIZE],
        |buffer, PageRange { volume, first_page, page_count }| {
            let buffer = &mut buffer[..page_count * PAGE_SIZE];
            volumes[volume].read_exact_at(buffer, first_page * PAGE_SIZE as u64)?;
            let mut pages = Vec::new();
            for (number, bytes) in (first_page..).zip(buffer.chunks(PAGE_SIZE)) {
                if bytes != ZERO_PAGE {
                    let hash = XxHash3_128::oneshot(bytes).to_le_bytes();
                    pages.push(Page { volume, number, hash });
                }
            }
            Ok(pages)
        },
    );
    let pages_by_range: Vec<_> = pages_by_range.collect::<io::Result<_>>()?;
    Ok(pages_by_range.into_iter().flatten().collect())
}

/// Returns the parts of `volumes` that are not holes, in ranges of up to [`PAGES_PER_READ`] pages.
fn data_ranges(volumes: &[File]) -> io::Result<Vec<PageRange>> {
    let mut ranges = Vec::new();
    for (volume, file) in volumes.iter().enumerate() {
        let mut end_page = 0;
        loop {
            let start = match rustix::fs::seek(file, SeekFrom::Data(end_page * PAGE_SIZE as u64)) {
                // The rest of the file is a hole.
                Err(Errno::NXIO) => break,
                start => start?,
            };
            end_page = rustix::fs::seek(file, SeekFrom::Hole(start))?.div_ceil(PAGE_SIZE as u64);
            for first_page in (start / PAGE_SIZE as u64..end_page).step_by(PAGES_PER_READ) {
                let page_count = PAGES_PER_READ.min((end_page - first_page) as usize);
                ranges.push(PageRange { volume, first_page, page_count });
            }
        }
    }
    Ok(ranges)
}

/// Compresses `pages` into `file`, and returns the offset at which each frame ends.
fn write_pack(mut file: File, volumes: &[File], pages: &[&Page]) -> io::Result<Vec<u64>> {
    let mut frame_ends = Vec::new();
    let mut offset = 0;
    for batch in pages.chunks(FRAMES_PER_BATCH * PAGES_PER_FRAME) {
        let frames = batch.par_chunks(PAGES_PER_FRAME).map_init(
            || (zstd::bulk::Compressor::default(), Vec::new()),
            |(compressor, buffer), frame_pages| {
                read_pages(volumes, frame_pages, buffer)?;
                compressor.set_compression_level(COMPRESSION_LEVEL)?;
                compressor.include_checksum(true)?;
                compressor.compress(buffer)
            },
        );
        for frame in frames.collect::<io::Result<Vec<_>>>()? {
            file.write_all(&frame)?;
            offset += frame.len() as u64;
            frame_ends.push(offset);
        }
    }
    Ok(frame_ends)
}

/// Replaces the contents of `buffer` with `pages`, using one read for each run of adjacent pages.
fn read_pages(volumes: &[File], pages: &[&Page], buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.clear();
    for run in
        pages.chunk_by(|page, next| page.volume == next.volume && page.number + 1 == next.number)
    {
        let start = buffer.len();
        buffer.resize(start + run.len() * PAGE_SIZE, 0);
        let first = run[0];
        volumes[first.volume]
            .read_exact_at(&mut buffer[start..], first.number * PAGE_SIZE as u64)?;
    }
    Ok(())
}
