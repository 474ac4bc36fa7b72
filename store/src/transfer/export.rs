//! Writes the archive of `store export`: a version, then records, then blobs, then realisations.
//!
//! A *record* has one object's metadata and its list of files. A *blob* is one distinct file
//! content. A *realisation* is a cached result: it maps a piece of work, such as a derivation, to
//! the objects that the work produced.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};

use super::{EXPORT_VERSION, VERSION_MEMBER};
use crate::blobs::StoreBlob;
use crate::cache::encode_realisation;
use crate::layout::{BLOBS, REALISATIONS, RECORDS};
use crate::store::damaged_object_error;
use crate::{Context, Digest, Result, Store, StorePath, record};

const COMPRESSION_LEVEL: i32 = 3;
/// Each compression thread needs about 20 MiB of memory.
const MAX_COMPRESSION_THREADS: usize = 32;

/// Writes the closure of `paths` to `output`, together with the realisations whose outputs are all
/// in that closure. Returns the number of objects. The archive is reproducible.
pub fn export(store: &Store, paths: &[StorePath], output: impl Write) -> Result<usize> {
    let closure = store.closure(paths)?;
    let mut archive = tar::Builder::new(compressor(output).context("write the archive")?);
    append_bytes(&mut archive, VERSION_MEMBER, EXPORT_VERSION.as_bytes())?;

    let mut seen_digests = HashSet::new();
    let mut blobs = Vec::new();
    for path in sort_references_first(store, &closure)? {
        let (info, tree) = store.record(path)?;
        let name = format!("{RECORDS}/{}", path.to_basename());
        append_bytes(&mut archive, &name, &record::encode(&info, &tree))?;
        for entry in tree.entries() {
            if let Some(blob) = StoreBlob::of(&entry.kind)
                && seen_digests.insert(blob.digest)
            {
                blobs.push((blob, path));
            }
        }
    }
    for (blob, object) in blobs {
        append_blob(&mut archive, store, &blob, object)?;
    }
    for (key, outputs) in store.cache().realisations()? {
        if outputs.values().all(|path| closure.contains(path)) {
            let name = format!("{REALISATIONS}/{}", key.to_basename());
            append_bytes(&mut archive, &name, &encode_realisation(&outputs))?;
        }
    }

    let compressor = archive.into_inner().context("write the archive")?;
    let mut output = compressor.finish().context("write the archive")?;
    output.flush().context("write the archive")?;
    Ok(closure.len())
}

/// Sorts a closure so that each object comes after the objects that it refers to.
fn sort_references_first<'a>(
    store: &Store,
    closure: &'a BTreeSet<StorePath>,
) -> Result<Vec<&'a StorePath>> {
    enum SortStep<'a> {
        Enter(&'a StorePath),
        Leave(&'a StorePath),
    }
    let mut visited = HashSet::new();
    let mut order = Vec::new();
    let mut stack: Vec<_> = closure.iter().rev().map(SortStep::Enter).collect();
    while let Some(step) = stack.pop() {
        match step {
            SortStep::Enter(path) if visited.insert(path) => {
                stack.push(SortStep::Leave(path));
                let references = store.info(path)?.references;
                let references = references.iter().filter_map(|reference| closure.get(reference));
                stack.extend(references.map(SortStep::Enter));
            }
            SortStep::Enter(_) => {}
            SortStep::Leave(path) => order.push(path),
        }
    }
    Ok(order)
}

fn compressor<W: Write>(output: W) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(output, COMPRESSION_LEVEL)?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    encoder.multithread(cores.min(MAX_COMPRESSION_THREADS) as u32)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

/// Appends a blob, and checks its hash on the way. If the blob is damaged, the error names
/// `object`.
fn append_blob(
    archive: &mut tar::Builder<impl Write>,
    store: &Store,
    blob: &StoreBlob,
    object: &StorePath,
) -> Result<()> {
    let file = File::open(store.blobs.path(blob)).map_err(|cause| {
        damaged_object_error(object, format!("a blob cannot be read: {cause}")).with_source(cause)
    })?;
    let mut reader = HashingReader { file, hasher: blake3::Hasher::new() };
    let name = format!("{BLOBS}/{}", blob.digest);
    append(archive, &name, blob.size, (&mut reader).take(blob.size))?;
    if Digest::from(reader.hasher.finalize()) != blob.digest {
        return Err(damaged_object_error(object, "one of its files has changed"));
    }
    Ok(())
}

fn append_bytes(archive: &mut tar::Builder<impl Write>, name: &str, bytes: &[u8]) -> Result<()> {
    append(archive, name, bytes.len() as u64, bytes)
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &str,
    size: u64,
    contents: impl Read,
) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_mtime(1);
    header.set_uid(0);
    header.set_gid(0);
    let contents = io::BufReader::with_capacity(size.clamp(1, 256 << 10) as usize, contents);
    archive.append_data(&mut header, name, contents).context("write the archive")
}

/// Hashes a file while it is read.
struct HashingReader {
    file: File,
    hasher: blake3::Hasher,
}

impl Read for HashingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        Ok(length)
    }
}
