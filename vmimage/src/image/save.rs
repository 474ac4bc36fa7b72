//! Saves a VM's *volumes*, which are its RAM and its disks, as an *image* in a snapshot.
//!
//! Only the pages that the machine has changed are read. They become the image's *layer*. The image's
//! *index* points to that layer for those pages, and to the layers of earlier images for the others. A
//! *run* is a range of pages that are consecutive both in a volume and in a layer.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rangemap::RangeSet;
use rayon::prelude::*;
use store_core::{Context, Result};
use twox_hash::XxHash3_128;

use super::layer::Layer;
use super::pack::{self, PageHash};
use super::{INDEX_SUFFIX, ImageIndex, ImageReference, IndexRun, PAGE_SIZE, Volume, VolumeIndex};
use crate::SnapshotWriter;

/// The limit on the number of runs in a machine's RAM. A restore needs one `mmap` for each run, which takes
/// about 10 µs, and Linux allows a process only 65,530 mappings.
pub(super) const MAX_RAM_RUNS: usize = 2048;
/// An earlier layer is not searched for equal pages if it is more than this many times as large as the
/// new layer. Reading its hashes would take longer than storing all the new pages.
const MAX_SEARCHED_SIZE_RATIO: u64 = 256;
/// This many pages are copied at once. They are then still in the CPU's cache when they are hashed.
const PAGES_PER_COPY: u64 = 64;

/// The RAM or a disk of a machine, described by how it differs from an earlier image.
pub struct ChangedVolume<'a> {
    /// The contents of all pages that are not in `changed`.
    pub base: Volume,
    /// The numbers of the pages that the machine has written to.
    pub changed: RangeSet<u64>,
    /// A file that has each changed page at `offset` plus the page's position in the volume. For the
    /// RAM, it must have all pages, because some unchanged pages may be saved too.
    pub file: &'a File,
    /// The position of page 0 in `file`.
    pub offset: u64,
}

/// Up to [`PAGES_PER_COPY`] pages of one volume, which become consecutive pages of the layer.
struct CopyTask<'a> {
    volume: &'a ChangedVolume<'a>,
    ranges: Vec<Range<u64>>,
    page_count: u64,
    first_layer_page: u64,
}

/// Builds the index of a new image.
#[derive(Default)]
struct IndexBuilder {
    /// The layers of earlier images that the index uses so far.
    earlier_layers: Vec<Arc<Layer>>,
    /// The number of pages in the new layer so far.
    new_page_count: u64,
}

impl SnapshotWriter<'_> {
    /// Saves a machine's disks and RAM as the image `name`. Nothing may write to them during the call.
    pub fn add_image(
        &self,
        name: &str,
        mut disks: Vec<ChangedVolume<'_>>,
        mut ram: Option<ChangedVolume<'_>>,
    ) -> Result<()> {
        if let Some(ram) = &mut ram {
            ram.limit_runs(MAX_RAM_RUNS);
        }
        let mut builder = IndexBuilder::default();
        let disk_indices = disks.iter_mut().map(|disk| builder.add_volume(disk)).collect();
        let ram_index = ram.as_mut().map(|ram| builder.add_volume(ram));
        let IndexBuilder { earlier_layers, new_page_count } = builder;

        let temporary_path = self.temporary_path(&format!("{name}.unpacked"));
        let layer = File::create_new(&temporary_path).path_context("create", &temporary_path)?;
        layer.set_len(new_page_count * PAGE_SIZE).context("save a machine")?;
        let tasks = copy_tasks(disks.iter().chain(&ram));
        let hashes: io::Result<Vec<_>> =
            tasks.par_iter().map(|task| task.copy_to(&layer)).collect();
        let hashes = hashes.context("save a machine")?.concat();
        let mut searched_images = Vec::new();
        for earlier in &earlier_layers {
            let size = earlier.file.metadata().path_context("read", &earlier.path)?.len();
            if size <= MAX_SEARCHED_SIZE_RATIO * new_page_count * PAGE_SIZE {
                searched_images.push(&earlier.image);
            }
        }
        pack::pack(self, name, &layer, &hashes, &searched_images)?;
        self.add_new_layer(name, temporary_path);

        let earlier_images =
            earlier_layers.iter().map(|layer| ImageReference::new(self, &layer.image)).collect();
        let index = ImageIndex { earlier_images, disks: disk_indices, ram: ram_index };
        self.add(&format!("{name}.{INDEX_SUFFIX}"), &index)
    }
}

impl ChangedVolume<'_> {
    /// Returns the number of bytes that have changed.
    pub fn changed_bytes(&self) -> u64 {
        self.changed.iter().map(|pages| (pages.end - pages.start) * PAGE_SIZE).sum()
    }

    /// Makes sure that the new image has at most `limit` runs, by treating short unchanged ranges as
    /// changed. Such a range then joins the changed ranges on both of its sides into one run.
    fn limit_runs(&mut self, limit: usize) {
        if self.count_runs() <= limit {
            return;
        }
        // Going well below the limit means that the next few images need not join any runs.
        let mut short_length = 1;
        while self.count_runs() > limit / 2 {
            let whole_volume = 0..self.base.page_count;
            let runs = self.base.runs.iter().map(|(pages, _)| pages.clone());
            let mut unchanged: Vec<_> = runs.collect();
            for gap in self.base.runs.gaps(&whole_volume) {
                unchanged.extend(self.changed.gaps(&gap));
            }
            self.changed.extend(
                unchanged.into_iter().filter(|pages| pages.end - pages.start <= short_length),
            );
            short_length *= 2;
        }
    }

    /// Removes the changed pages from `base`, and returns how many runs the new image would have.
    fn count_runs(&mut self) -> usize {
        self.remove_changed_pages_from_base();
        self.changed.len() + self.base.runs.len()
    }

    fn remove_changed_pages_from_base(&mut self) {
        for pages in self.changed.iter() {
            self.base.discard(pages.clone());
        }
    }
}

impl IndexBuilder {
    /// Returns the index of a volume, whose changed pages go to the end of the new layer.
    fn add_volume(&mut self, volume: &mut ChangedVolume<'_>) -> VolumeIndex {
        volume.remove_changed_pages_from_base();
        let mut runs = Vec::new();
        let mut add_run = |pages: &Range<u64>, earlier_image, layer_page| {
            let page_count = pages.end - pages.start;
            runs.push(IndexRun { first_page: pages.start, page_count, earlier_image, layer_page });
        };
        for (pages, source) in volume.base.runs.iter() {
            add_run(pages, Some(self.position_of(&source.layer)), source.layer_page(pages.start));
        }
        for pages in volume.changed.iter() {
            add_run(pages, None, self.new_page_count);
            self.new_page_count += pages.end - pages.start;
        }
        VolumeIndex { page_count: volume.base.page_count, runs }
    }

    /// Returns the position of `layer` in `earlier_layers`, and adds it if it is not there.
    fn position_of(&mut self, layer: &Arc<Layer>) -> usize {
        let position = self.earlier_layers.iter().position(|known| known.image == layer.image);
        position.unwrap_or_else(|| {
            self.earlier_layers.push(layer.clone());
            self.earlier_layers.len() - 1
        })
    }
}

/// Divides the changed pages of `volumes` into tasks, in the order in which the layer holds them.
fn copy_tasks<'a>(volumes: impl Iterator<Item = &'a ChangedVolume<'a>>) -> Vec<CopyTask<'a>> {
    let mut tasks = Vec::new();
    let mut layer_page = 0;
    for volume in volumes {
        let mut pages = volume.changed.iter().flat_map(Range::clone).peekable();
        while pages.peek().is_some() {
            let batch: Vec<_> = pages.by_ref().take(PAGES_PER_COPY as usize).collect();
            let adjacent = batch.chunk_by(|page, next| page + 1 == *next);
            let ranges = adjacent.map(|run| run[0]..run[0] + run.len() as u64).collect();
            let page_count = batch.len() as u64;
            tasks.push(CopyTask { volume, ranges, page_count, first_layer_page: layer_page });
            layer_page += page_count;
        }
    }
    tasks
}

impl CopyTask<'_> {
    /// Copies the pages into `layer`, and returns their hashes. A page of zeros has no hash, and stays a
    /// hole in the file.
    fn copy_to(&self, layer: &File) -> io::Result<Vec<Option<PageHash>>> {
        const ZERO_PAGE: [u8; PAGE_SIZE as usize] = [0; PAGE_SIZE as usize];
        let mut pages = vec![ZERO_PAGE; self.page_count as usize];
        let mut rest = &mut pages[..];
        for range in &self.ranges {
            let part;
            (part, rest) = rest.split_at_mut((range.end - range.start) as usize);
            let offset = self.volume.offset + range.start * PAGE_SIZE;
            self.volume.file.read_exact_at(part.as_flattened_mut(), offset)?;
        }
        let hash = |page: &[u8; PAGE_SIZE as usize]| {
            if *page == ZERO_PAGE { None } else { Some(XxHash3_128::oneshot(page).to_le_bytes()) }
        };
        let hashes: Vec<_> = pages.iter().map(hash).collect();
        let mut start = 0;
        for run in hashes.chunk_by(|hash, next| hash.is_some() == next.is_some()) {
            if run[0].is_some() {
                let offset = (self.first_layer_page + start as u64) * PAGE_SIZE;
                layer.write_all_at(pages[start..start + run.len()].as_flattened(), offset)?;
            }
            start += run.len();
        }
        Ok(hashes)
    }
}
