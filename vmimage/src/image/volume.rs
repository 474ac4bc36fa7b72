//! The saved contents of a VM's RAM or of one of its disks, as a map from pages to *layers*. A layer
//! is a read-only file with the pages that a machine had changed between two snapshots.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rangemap::RangeMap;

use super::PAGE_SIZE;
use super::layer::Layer;

/// The contents of a machine's RAM or of one disk. Pages that are in no layer are zeros.
#[derive(Clone)]
pub struct Volume {
    pub(super) page_count: u64,
    pub(super) runs: RangeMap<u64, PageSource>,
}

/// Says where the pages of a *run* are stored. A run is a range of pages that are consecutive both in
/// a volume and in a layer. If a run is split, the same value is valid for each part.
#[derive(Clone)]
pub(super) struct PageSource {
    pub layer: Arc<Layer>,
    /// Adding this to a page's number in the volume, with wrap-around, gives its number in the layer.
    shift: u64,
}

/// Bytes that are consecutive both in a volume and in the file of a layer.
pub struct LayerRun<'a> {
    /// The position of the bytes in the volume.
    pub bytes: Range<u64>,
    pub layer_path: &'a Path,
    pub layer_offset: u64,
}

impl Volume {
    /// Returns a volume of `size` bytes, all of which are zero.
    pub fn zeros(size: u64) -> Self {
        Self { page_count: size / PAGE_SIZE, runs: RangeMap::new() }
    }

    /// Returns the size in bytes.
    pub fn size(&self) -> u64 {
        self.page_count * PAGE_SIZE
    }

    /// Fills `buffer` with the bytes at `offset`.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        buffer.fill(0);
        let end = offset + buffer.len() as u64;
        for (pages, source) in self.runs.overlapping(offset / PAGE_SIZE..end.div_ceil(PAGE_SIZE)) {
            let start = offset.max(pages.start * PAGE_SIZE);
            let part =
                (start - offset) as usize..(end.min(pages.end * PAGE_SIZE) - offset) as usize;
            let layer_offset = source.layer_page(start / PAGE_SIZE) * PAGE_SIZE + start % PAGE_SIZE;
            source.layer.file.read_exact_at(&mut buffer[part], layer_offset)?;
        }
        Ok(())
    }

    /// Makes these pages zeros. `pages` must not be empty.
    pub fn discard(&mut self, pages: Range<u64>) {
        self.runs.remove(pages);
    }

    /// Returns where the volume's pages are in the files of its layers.
    pub fn layer_runs(&self) -> impl Iterator<Item = LayerRun<'_>> {
        self.runs.iter().map(|(pages, source)| LayerRun {
            bytes: pages.start * PAGE_SIZE..pages.end * PAGE_SIZE,
            layer_path: &source.layer.path,
            layer_offset: source.layer_page(pages.start) * PAGE_SIZE,
        })
    }

    /// Records that `pages` are in `layer`, from its page `layer_page` on.
    pub(super) fn insert(&mut self, pages: Range<u64>, layer: &Arc<Layer>, layer_page: u64) {
        let shift = layer_page.wrapping_sub(pages.start);
        self.runs.insert(pages, PageSource { layer: layer.clone(), shift });
    }
}

impl PageSource {
    /// Converts the number of a page in the volume to its number in the layer.
    pub(super) fn layer_page(&self, page: u64) -> u64 {
        page.wrapping_add(self.shift)
    }
}

impl PartialEq for PageSource {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.layer, &other.layer) && self.shift == other.shift
    }
}

impl Eq for PageSource {}
