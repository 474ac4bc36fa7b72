//! Compresses an object, for a cache or for a worker.

use std::fs::File;

use memmap2::Mmap;
use store_core::{Context, Result, Store, StorePath};

const LEVEL: i32 = 3;
/// An archive of this size is compressed on several cores.
const LARGE: u64 = 64 << 20;

/// An object's archive, which is the same on every host.
pub(crate) fn compress(store: &Store, object: &StorePath, nar_size: u64) -> Result<Mmap> {
    let scratch = store.scratch()?;
    let path = scratch.join("archive");
    let file = File::create_new(&path).path_context("create", &path)?;
    let mut encoder = zstd::Encoder::new(&file, LEVEL).path_context("write", &path)?;
    if nar_size > LARGE {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        encoder.multithread(cores.min(8) as u32).path_context("write", &path)?;
    }
    encoder.set_pledged_src_size(Some(nar_size)).path_context("write", &path)?;
    store.write_nar(object, &mut encoder)?;
    encoder.finish().path_context("write", &path)?;
    // SAFETY: the file is ours alone, and loses its name when this returns.
    unsafe { Mmap::map(&file) }.path_context("read", &path)
}
