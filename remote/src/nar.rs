//! Creates the compressed NAR of a store object, for a binary cache or for a remote worker.

use std::fs::File;
use std::thread;

use memmap2::Mmap;
use store_core::{Context, Result, Store, StorePath, transfer};

const ZSTD_LEVEL: i32 = 3;
/// A NAR of more bytes than this is compressed on several cores.
const MULTITHREADING_THRESHOLD: u64 = 64 << 20;
const MAX_THREADS: usize = 8;

/// Returns the object's NAR compressed with zstd. The bytes are the same on every host. The result is
/// mapped from a temporary file, because it may not fit in memory.
pub(crate) fn compressed_nar(store: &Store, object: &StorePath, nar_size: u64) -> Result<Mmap> {
    let scratch = store.scratch()?;
    let path = scratch.join("archive");
    let file = File::create_new(&path).path_context("create", &path)?;
    let mut encoder = zstd::Encoder::new(&file, ZSTD_LEVEL).path_context("write", &path)?;
    if nar_size > MULTITHREADING_THRESHOLD {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        encoder.multithread(cores.min(MAX_THREADS) as u32).path_context("write", &path)?;
    }
    encoder.set_pledged_src_size(Some(nar_size)).path_context("write", &path)?;
    transfer::write_nar(store, object, &mut encoder)?;
    encoder.finish().path_context("write", &path)?;
    // SAFETY: nothing else can change the file. Only we have it open, and it is unlinked when this returns.
    unsafe { Mmap::map(&file) }.path_context("read", &path)
}
