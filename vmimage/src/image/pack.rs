//! Compresses a layer into a snapshot, and unpacks it again. A *layer* is a file with the pages of RAM
//! and disk that a VM had changed between two snapshots. Each *image*, which is one machine's part of a
//! snapshot, has one layer.
//!
//! An image's *pack* is a file with those pages of its layer that were not found in the packs of
//! earlier images, each distinct page once. The pack consists of *frames*, groups of pages that are
//! compressed together. A page's *slot* is its number in the pack, counted across all frames.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use store_core::{Context, Result, Store};

use super::{ImageReference, MachineImage, PAGE_SIZE};
use crate::SnapshotWriter;
use crate::snapshot::COMPRESSION_LEVEL;

const PACK_SUFFIX: &str = "pages";
const TABLE_SUFFIX: &str = "layer";
const HASHES_SUFFIX: &str = "hashes";

/// Larger frames would compress only a little better.
const PAGES_PER_FRAME: usize = 256;
/// This many frames are compressed in parallel, and held in memory until they are written.
const FRAMES_PER_BATCH: usize = 64;

/// The XXH3-128 of a page. The hash need not be cryptographic, because a guest that crafts a
/// collision can corrupt only its own pages.
pub(super) type PageHash = [u8; 16];

/// The contents of the file `IMAGE.layer`, which says where each page of the layer is stored.
#[derive(Serialize, Deserialize)]
struct LayerTable {
    page_count: u64,
    /// The offset in the image's own pack at which each frame ends.
    frame_ends: Vec<u64>,
    /// The images whose packs the layer uses besides its own pack.
    earlier_images: Vec<ImageReference>,
    /// Pages that are in no extent are zeros.
    extents: Vec<Extent>,
}

/// Pages that are consecutive both in a layer and within one frame.
#[derive(Serialize, Deserialize)]
struct Extent {
    /// The number that the extent's first page has in the layer.
    first_page: u64,
    /// Where the first page is stored.
    location: PageLocation,
    page_count: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct PageLocation {
    /// A position in [`LayerTable::earlier_images`], or `None` for the image's own pack.
    earlier_image: Option<usize>,
    slot: usize,
}

impl PageLocation {
    /// Returns the pack, as in [`Self::earlier_image`], and the number of the frame in that pack.
    fn frame(self) -> (Option<usize>, usize) {
        (self.earlier_image, self.slot / PAGES_PER_FRAME)
    }
}

/// Adds the compressed form of `layer` to a snapshot, as part of the image `name`. `hashes` has the
/// hash of each page of the layer, or `None` for a page of zeros. Pages that the packs of
/// `searched_images` contain are not stored again.
pub(super) fn pack(
    writer: &SnapshotWriter<'_>,
    name: &str,
    layer: &File,
    hashes: &[Option<PageHash>],
    searched_images: &[&MachineImage],
) -> Result<()> {
    let page_count = hashes.len() as u64;
    let mut locations: HashMap<_, _> = hashes.iter().flatten().map(|hash| (*hash, None)).collect();
    let mut earlier_images = Vec::new();
    for image in searched_images {
        if reuse_pages(image, earlier_images.len(), &mut locations) {
            earlier_images.push(ImageReference::new(writer, image));
        }
    }

    let mut extents = Vec::new();
    let mut new_pages = Vec::new();
    let mut new_hashes = Vec::new();
    for (page, hash) in (0..).zip(hashes) {
        let Some(hash) = hash else { continue };
        let location = *locations.entry(*hash).or_default().get_or_insert_with(|| {
            new_pages.push(page);
            new_hashes.push(*hash);
            PageLocation { earlier_image: None, slot: new_pages.len() - 1 }
        });
        add_page(&mut extents, page, location);
    }

    let file = writer.create_file(&format!("{name}.{PACK_SUFFIX}"))?;
    let frame_ends = write_frames(file, layer, &new_pages).context("save a machine")?;
    writer.add_file(&format!("{name}.{HASHES_SUFFIX}"), new_hashes.as_flattened())?;
    let table = LayerTable { page_count, frame_ends, earlier_images, extents };
    writer.add(&format!("{name}.{TABLE_SUFFIX}"), &table)
}

/// Creates the file `path` with the layer of `image`.
pub(super) fn unpack(store: &Store, image: &MachineImage, path: &Path) -> Result<()> {
    let table: LayerTable = image.read(TABLE_SUFFIX)?;
    let layer = File::create_new(path).path_context("create", path)?;
    layer.set_len(table.page_count * PAGE_SIZE).path_context("write", path)?;
    let mut extents_by_pack: BTreeMap<_, BTreeMap<_, Vec<_>>> = BTreeMap::new();
    for extent in &table.extents {
        let (pack, frame) = extent.location.frame();
        extents_by_pack.entry(pack).or_default().entry(frame).or_default().push(extent);
    }
    for (pack, extents_by_frame) in extents_by_pack {
        let owner = match pack {
            Some(position) => table.earlier_images[position].resolve(store)?,
            None => image.clone(),
        };
        let LayerTable { frame_ends, .. } = owner.read(TABLE_SUFFIX)?;
        let pack_path = owner.snapshot.directory.join(owner.file_name(PACK_SUFFIX));
        let pack = File::open(&pack_path).path_context("read", &pack_path)?;
        extents_by_frame.into_par_iter().try_for_each(|(frame, extents)| -> Result<()> {
            let pages = read_frame(&pack, &frame_ends, frame).path_context("read", &pack_path)?;
            for extent in extents {
                let start = extent.location.slot % PAGES_PER_FRAME * PAGE_SIZE as usize;
                let bytes = pages.get(start..start + extent.page_count * PAGE_SIZE as usize);
                let bytes = bytes.ok_or("a frame is too short").path_context("read", &pack_path)?;
                layer
                    .write_all_at(bytes, extent.first_page * PAGE_SIZE)
                    .path_context("write", path)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Searches the pack of `image` for the pages that are still `None` in `locations`, and records where it
/// finds them. `position` is the index that the image would get in [`LayerTable::earlier_images`].
/// Returns whether any page was found.
fn reuse_pages(
    image: &MachineImage,
    position: usize,
    locations: &mut HashMap<PageHash, Option<PageLocation>>,
) -> bool {
    let mut bytes = Vec::new();
    // If the hashes cannot be read, the new pack is larger but still correct.
    if image.snapshot.extract(&image.file_name(HASHES_SUFFIX), &mut bytes).is_err() {
        return false;
    }
    let (hashes, _): (&[PageHash], _) = bytes.as_chunks();
    let mut has_found_page = false;
    for (slot, hash) in hashes.iter().enumerate() {
        if let Some(location @ None) = locations.get_mut(hash) {
            *location = Some(PageLocation { earlier_image: Some(position), slot });
            has_found_page = true;
        }
    }
    has_found_page
}

/// Records the location of a page, by extending the last extent if possible.
fn add_page(extents: &mut Vec<Extent>, page: u64, location: PageLocation) {
    if let Some(last) = extents.last_mut()
        && last.first_page + last.page_count as u64 == page
        && last.location.frame() == location.frame()
        && last.location.slot + last.page_count == location.slot
    {
        last.page_count += 1;
    } else {
        extents.push(Extent { first_page: page, location, page_count: 1 });
    }
}

/// Compresses these pages of `layer` into `pack`, and returns the offset at which each frame ends.
fn write_frames(mut pack: File, layer: &File, pages: &[u64]) -> io::Result<Vec<u64>> {
    let mut frame_ends = Vec::new();
    let mut offset = 0;
    for batch in pages.chunks(FRAMES_PER_BATCH * PAGES_PER_FRAME) {
        let frames = batch.par_chunks(PAGES_PER_FRAME).map_init(
            || (zstd::bulk::Compressor::default(), Vec::new()),
            |(compressor, buffer), frame_pages| {
                read_pages(layer, frame_pages, buffer)?;
                compressor.set_compression_level(COMPRESSION_LEVEL)?;
                compressor.include_checksum(true)?;
                compressor.compress(buffer)
            },
        );
        for frame in frames.collect::<io::Result<Vec<_>>>()? {
            pack.write_all(&frame)?;
            offset += frame.len() as u64;
            frame_ends.push(offset);
        }
    }
    Ok(frame_ends)
}

/// Replaces the contents of `buffer` with `pages`, using one read for each run of adjacent pages.
fn read_pages(layer: &File, pages: &[u64], buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.resize(pages.len() * PAGE_SIZE as usize, 0);
    let mut rest = &mut buffer[..];
    for run in pages.chunk_by(|page, next| page + 1 == *next) {
        let bytes;
        (bytes, rest) = rest.split_at_mut(run.len() * PAGE_SIZE as usize);
        layer.read_exact_at(bytes, run[0] * PAGE_SIZE)?;
    }
    Ok(())
}

/// Returns the decompressed pages of a frame.
fn read_frame(pack: &File, frame_ends: &[u64], frame: usize) -> io::Result<Vec<u8>> {
    let start = if frame == 0 { 0 } else { frame_ends[frame - 1] };
    let mut compressed = vec![0; (frame_ends[frame] - start) as usize];
    pack.read_exact_at(&mut compressed, start)?;
    zstd::bulk::decompress(&compressed, PAGES_PER_FRAME * PAGE_SIZE as usize)
}
