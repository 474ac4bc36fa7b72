//! Restores a VM's *volumes*, which are its RAM and its disks, from their *image* in a snapshot.
//!
//! An image's pages are stored in files called *packs*. A pack consists of *frames*, groups of
//! pages that are compressed together. An *extent* is a run of pages that are consecutive both in a
//! volume and in a frame.
//!
//! Machines that are restored at the same time mostly need the same frames, because they come from
//! the same snapshots. So each restore registers its requests in one table for the whole process,
//! and the thread that decompresses a frame writes its pages for every restore that waits for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;

use parking_lot::Mutex;
use store_core::{Context, Error, Result, Store};

use super::{Extent, FrameId, ImageIndex, MachineImage, PAGE_SIZE, PAGES_PER_FRAME, pack_file};

/// The number of threads that one restore starts. Writes to one file are serialised by the kernel,
/// and each thread spends a third of its time writing, so more threads would only wait.
const MAX_THREADS_PER_RESTORE: usize = 3;

/// The requests for each frame that no thread has started to decompress.
static PENDING_REQUESTS: Mutex<BTreeMap<FrameRange, Vec<FrameRequest>>> =
    Mutex::new(BTreeMap::new());

/// The bytes of a pack file that contain one compressed frame.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct FrameRange {
    pack_path: Arc<Path>,
    start: u64,
    end: u64,
}

/// The pages that one restore needs from one frame.
struct FrameRequest {
    /// Each extent, with the volume to write it to.
    extents: Vec<(Arc<File>, Extent)>,
    result_sender: Sender<Result<()>>,
}

/// Decompresses frames, and reuses its buffers between them.
#[derive(Default)]
struct FrameReader {
    decompressor: zstd::bulk::Decompressor<'static>,
    compressed: Vec<u8>,
    pages: Vec<u8>,
}

impl MachineImage {
    /// Restores consecutive volumes, starting with number `first_volume`, into the empty `files`.
    pub fn unpack(&self, store: &Store, first_volume: usize, files: &[&File]) -> Result<()> {
        let ImageIndex { packs, volumes } = self.read_index()?;
        let Some(volumes) = volumes.get(first_volume..first_volume + files.len()) else {
            return Err(Error::failure("it has fewer disks than the machine"));
        };
        let mut extents_by_frame: BTreeMap<FrameId, Vec<_>> = BTreeMap::new();
        for (volume, file) in volumes.iter().zip(files) {
            file.set_len(volume.size).context("restore a machine")?;
            let file = Arc::new(file.try_clone().context("restore a machine")?);
            for extent in &volume.extents {
                let frame = extent.location.frame();
                extents_by_frame.entry(frame).or_default().push((file.clone(), *extent));
            }
        }
        let mut pack_files: Vec<(File, Arc<Path>)> = Vec::new();
        for pack in &packs {
            let snapshot = self.snapshot_containing(store, pack)?;
            let path = snapshot.directory.join(pack_file(&pack.image_name));
            pack_files.push((File::open(&path).path_context("read", &path)?, path.into()));
        }

        let (result_sender, result_receiver) = mpsc::channel();
        let mut frames = Vec::new();
        for (FrameId { pack, frame }, extents) in extents_by_frame {
            let (file, pack_path) = &pack_files[pack];
            let frame_ends = &packs[pack].frame_ends;
            let start = if frame == 0 { 0 } else { frame_ends[frame - 1] };
            let range = FrameRange { pack_path: pack_path.clone(), start, end: frame_ends[frame] };
            let request = FrameRequest { extents, result_sender: result_sender.clone() };
            PENDING_REQUESTS.lock().entry(range.clone()).or_default().push(request);
            frames.push((file, range));
        }
        drop(result_sender);
        serve_pending_requests(&frames);
        // This also waits for the frames that the threads of other restores have taken.
        let results = Vec::from_iter(result_receiver);
        assert_eq!(results.len(), frames.len(), "unpacking does not panic");
        results.into_iter().collect()
    }
}

/// Decompresses those of `frames` that are still pending, and serves all requests for them. Each
/// frame comes with its open pack file.
fn serve_pending_requests(frames: &[(&File, FrameRange)]) {
    let remaining = Mutex::new(frames.iter());
    let take_next = || {
        remaining.lock().find_map(|(file, range)| {
            let requests = PENDING_REQUESTS.lock().remove(range)?;
            Some((*file, range, requests))
        })
    };
    let work = || {
        let mut reader = FrameReader::default();
        while let Some((file, range, requests)) = take_next() {
            let pages = reader.read(file, range).path_context("read", &range.pack_path);
            for request in requests {
                let result = pages.clone().and_then(|pages| request.write_pages(range, pages));
                let _ = request.result_sender.send(result);
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for _ in 0..cores.min(MAX_THREADS_PER_RESTORE) {
            scope.spawn(work);
        }
    });
}

impl FrameReader {
    /// Returns the decompressed pages of a frame.
    fn read(&mut self, pack: &File, range: &FrameRange) -> io::Result<&[u8]> {
        self.compressed.resize((range.end - range.start) as usize, 0);
        pack.read_exact_at(&mut self.compressed, range.start)?;
        self.pages.clear();
        self.pages.reserve_exact(PAGES_PER_FRAME * PAGE_SIZE);
        self.decompressor.decompress_to_buffer(&self.compressed, &mut self.pages)?;
        Ok(&self.pages)
    }
}

impl FrameRequest {
    /// Writes the requested extents to their volumes. `pages` is the decompressed frame at `range`.
    fn write_pages(&self, range: &FrameRange, pages: &[u8]) -> Result<()> {
        for (volume, extent) in &self.extents {
            let start = extent.location.slot as usize % PAGES_PER_FRAME * PAGE_SIZE;
            let Some(bytes) = pages.get(start..start + extent.page_count as usize * PAGE_SIZE)
            else {
                let cause = io::Error::from(io::ErrorKind::UnexpectedEof);
                return Err(cause).path_context("read", &range.pack_path);
            };
            let offset = extent.first_page * PAGE_SIZE as u64;
            volume.write_all_at(bytes, offset).context("restore a machine")?;
        }
        Ok(())
    }
}
