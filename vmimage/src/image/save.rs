//! Writes an image: finds which pages are new, and packs those.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rayon::prelude::*;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use store_core::{Context, Result};
use twox_hash::XxHash3_128;

use super::{FRAME, Image, Index, PAGE, Pack, Place, Run, Volume};
use super::{hashes_file, index_file, pack_file};
use crate::snapshot::LEVEL;
use crate::{Draft, Snapshot};

/// So many frames are compressed side by side, and held in memory.
const BATCH: usize = 64;
/// So many pages are read at once, and are still in the processor's cache when they are hashed.
const PIECE: usize = 32;

/// It need not withstand a guest that looks for collisions: that could spoil only its own pages.
type Hash = [u8; 16];

/// A page that is not zero.
struct Page {
    volume: usize,
    number: u64,
    hash: Hash,
}

/// A pack of an earlier image.
struct Inherited {
    home: Snapshot,
    pack: Pack,
    hashes: Vec<Hash>,
}

impl Draft<'_> {
    /// Nothing may write to the volumes meanwhile. `base` is the image that they were last
    /// restored from or saved to.
    pub fn add_image(&self, name: &str, volumes: &[File], base: Option<&Image>) -> Result<()> {
        let pages = scan(volumes).context("save a machine")?;
        // Without its base, the image is only larger.
        let inherited = base.and_then(|base| self.inherit(base).ok()).unwrap_or_default();
        let mut places: HashMap<Hash, Option<Place>> =
            pages.iter().map(|page| (page.hash, None)).collect();
        let mut index = Index::default();
        for Inherited { home, pack, hashes } in inherited {
            if reuse(index.packs.len() as u32, &hashes, &mut places) {
                self.refer_to(&home);
                index.packs.push(Pack { snapshot: Some(home.path.to_basename()), ..pack });
            }
        }

        let (own, mut new) = (index.packs.len() as u32, Vec::new());
        for volume in volumes {
            let size = volume.metadata().context("save a machine")?.len();
            index.volumes.push(Volume { size, runs: Vec::new() });
        }
        for page in &pages {
            let place = *places.entry(page.hash).or_default().get_or_insert_with(|| {
                new.push(page);
                Place { pack: own, slot: new.len() as u32 - 1 }
            });
            index.volumes[page.volume].add(page.number, place);
        }
        let file = self.create(&pack_file(name))?;
        let ends = write_pack(file, volumes, &new).context("save a machine")?;
        index.packs.push(Pack { snapshot: None, name: name.to_owned(), ends });
        self.add(&hashes_file(name), &new.iter().map(|page| page.hash).collect::<Vec<_>>())?;
        self.add(&index_file(name), &index)
    }

    fn inherit(&self, base: &Image) -> Result<Vec<Inherited>> {
        let index: Index = base.snapshot.read(&index_file(&base.name))?;
        let packs = index.packs.into_iter().map(|pack| {
            let home = base.home_of(self.store, &pack)?;
            Ok(Inherited { hashes: home.read(&hashes_file(&pack.name))?, home, pack })
        });
        packs.collect()
    }
}

impl Volume {
    fn add(&mut self, page: u64, place: Place) {
        match self.runs.last_mut() {
            Some(run)
                if run.page + u64::from(run.length) == page
                    && run.place.frame() == place.frame()
                    && run.place.slot + run.length == place.slot =>
            {
                run.length += 1;
            }
            _ => self.runs.push(Run { page, place, length: 1 }),
        }
    }
}

/// Gives pages their places in an earlier pack, and says whether any got one. A frame is passed
/// over if little of it is still wanted, since a restore has to unpack all of it.
fn reuse(pack: u32, hashes: &[Hash], places: &mut HashMap<Hash, Option<Place>>) -> bool {
    let mut is_used = false;
    for (first, frame) in (0..).step_by(FRAME).zip(hashes.chunks(FRAME)) {
        let wanted = frame.iter().filter(|hash| places.get(*hash) == Some(&None)).count();
        if 3 * wanted >= frame.len() {
            is_used = true;
            for (slot, hash) in (first..).zip(frame) {
                if let Entry::Occupied(place) = places.entry(*hash) {
                    place.into_mut().get_or_insert(Place { pack, slot });
                }
            }
        }
    }
    is_used
}

fn scan(volumes: &[File]) -> io::Result<Vec<Page>> {
    static ZEROS: [u8; PAGE] = [0; PAGE];
    let mut pieces = Vec::new();
    for (volume, file) in volumes.iter().enumerate() {
        let mut end = 0;
        loop {
            let start = match rustix::fs::seek(file, SeekFrom::Data(end * PAGE as u64)) {
                Err(Errno::NXIO) => break,
                start => start?,
            };
            end = rustix::fs::seek(file, SeekFrom::Hole(start))?.div_ceil(PAGE as u64);
            let firsts = (start / PAGE as u64..end).step_by(PIECE);
            pieces.extend(firsts.map(|first| (volume, first, PIECE.min((end - first) as usize))));
        }
    }
    let found = pieces.into_par_iter().map_init(
        || vec![0; PIECE * PAGE],
        |bytes, (volume, first, count)| {
            let bytes = &mut bytes[..count * PAGE];
            volumes[volume].read_exact_at(bytes, first * PAGE as u64)?;
            let pages = (first..).zip(bytes.chunks(PAGE)).filter(|(_, page)| *page != ZEROS);
            let hash = |page| XxHash3_128::oneshot(page).to_le_bytes();
            Ok(pages.map(|(number, page)| Page { volume, number, hash: hash(page) }).collect())
        },
    );
    Ok(found.collect::<io::Result<Vec<Vec<_>>>>()?.into_iter().flatten().collect())
}

/// Returns where each frame ends.
fn write_pack(mut file: File, volumes: &[File], pages: &[&Page]) -> io::Result<Vec<u64>> {
    let (mut ends, mut end) = (Vec::new(), 0);
    for batch in pages.chunks(BATCH * FRAME) {
        let frames = batch.par_chunks(FRAME).map_init(
            || (zstd::bulk::Compressor::default(), Vec::new()),
            |(encoder, bytes), frame| {
                bytes.clear();
                for run in frame.chunk_by(|a, b| (a.volume, a.number + 1) == (b.volume, b.number)) {
                    let (start, Page { volume, number, .. }) = (bytes.len(), run[0]);
                    bytes.resize(start + run.len() * PAGE, 0);
                    volumes[*volume].read_exact_at(&mut bytes[start..], number * PAGE as u64)?;
                }
                encoder.set_compression_level(LEVEL)?;
                encoder.include_checksum(true)?;
                encoder.compress(bytes)
            },
        );
        for frame in frames.collect::<io::Result<Vec<_>>>()? {
            file.write_all(&frame)?;
            end += frame.len() as u64;
            ends.push(end);
        }
    }
    Ok(ends)
}
