//! Reads an image back into volumes.
//!
//! Machines that are restored at one time mostly stem from the same snapshots. So whoever unpacks a
//! frame writes its pages for all who wait for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use store_core::{Context, Error, Result, Store};

use super::{FRAME, Image, Index, PAGE, Run, index_file, pack_file};
use crate::held;

/// For one image. Each spends a third of its time in writing.
const WRITERS: usize = 3;

/// The frames that nobody has begun to unpack.
static WANTED: Mutex<BTreeMap<Frame, Vec<Order>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Frame {
    pack: Arc<Path>,
    start: u64,
    end: u64,
}

/// What one image wants of a frame.
struct Order {
    runs: Vec<(Arc<File>, Run)>,
    outcome: Sender<Result<()>>,
}

#[derive(Default)]
struct Unpacker {
    decoder: zstd::bulk::Decompressor<'static>,
    compressed: Vec<u8>,
    pages: Vec<u8>,
}

impl Image {
    /// Fills empty files with the volumes from number `first` on.
    pub fn unpack(&self, store: &Store, first: usize, files: &[&File]) -> Result<()> {
        let Index { packs, volumes } = self.snapshot.read(&index_file(&self.name))?;
        let volumes = volumes.get(first..first + files.len());
        let volumes = volumes.ok_or_else(|| Error::failure("it has other disks"))?;
        let mut runs: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (volume, file) in volumes.iter().zip(files) {
            let file = file.set_len(volume.size).and_then(|()| file.try_clone());
            let file = Arc::new(file.context("restore a machine")?);
            for run in &volume.runs {
                runs.entry(run.place.frame()).or_default().push((file.clone(), *run));
            }
        }
        let sources = packs.iter().map(|pack| {
            let path = self.home_of(store, pack)?.folder.join(pack_file(&pack.name));
            Ok((File::open(&path).path_context("read", &path)?, Arc::from(path)))
        });
        let sources: Vec<(File, Arc<Path>)> = sources.collect::<Result<_>>()?;

        let (sender, outcomes) = mpsc::channel();
        let frames = runs.into_iter().map(|((pack, number), runs)| {
            let ((source, path), ends) = (&sources[pack], &packs[pack].ends);
            let start = number.checked_sub(1).map_or(0, |before| ends[before]);
            let frame = Frame { pack: path.clone(), start, end: ends[number] };
            let order = Order { runs, outcome: sender.clone() };
            held(&WANTED).entry(frame.clone()).or_default().push(order);
            (source, frame)
        });
        let frames: Vec<_> = frames.collect();
        drop(sender);
        unpack_those_left(&frames);
        let outcomes = Vec::from_iter(outcomes);
        assert_eq!(outcomes.len(), frames.len(), "unpacking does not panic");
        outcomes.into_iter().collect()
    }
}

fn unpack_those_left(frames: &[(&File, Frame)]) {
    let frames = Mutex::new(frames.iter());
    let next = || held(&frames).find_map(|it| Some((it, held(&WANTED).remove(&it.1)?)));
    let work = || {
        let mut unpacker = Unpacker::default();
        while let Some(((source, frame), orders)) = next() {
            let pages = unpacker.unpack(source, frame).path_context("read", &frame.pack);
            for order in orders {
                let _ = order.outcome.send(pages.clone().and_then(|it| order.fill(frame, it)));
            }
        }
    };
    // Writers of one file wait for each other, so each machine brings threads of its own, and few.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..cores.min(WRITERS)).for_each(|_| drop(scope.spawn(work))));
}

impl Unpacker {
    fn unpack(&mut self, source: &File, frame: &Frame) -> io::Result<&[u8]> {
        self.compressed.resize((frame.end - frame.start) as usize, 0);
        source.read_exact_at(&mut self.compressed, frame.start)?;
        self.pages.clear();
        self.pages.reserve_exact(FRAME * PAGE);
        self.decoder.decompress_to_buffer(&self.compressed, &mut self.pages)?;
        Ok(&self.pages)
    }
}

impl Order {
    fn fill(&self, frame: &Frame, pages: &[u8]) -> Result<()> {
        self.runs.iter().try_for_each(|(file, run)| {
            let start = run.place.slot as usize % FRAME * PAGE;
            let bytes = pages.get(start..start + run.length as usize * PAGE);
            let bytes = bytes.ok_or(io::Error::from(ErrorKind::UnexpectedEof));
            file.write_all_at(bytes.path_context("read", &frame.pack)?, run.page * PAGE as u64)
                .context("restore a machine")
        })
    }
}
