//! Writes a closure, with each content once.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};

use super::{MARK, VERSION};
use crate::blobs::Blob;
use crate::store::{BLOBS, REALISATIONS, RECORDS, damaged};
use crate::{Context, Digest, Result, Store, StorePath, realisations, record};

const LEVEL: i32 = 3;
/// Each takes about 20 MiB.
const MOST_THREADS: usize = 32;

struct Hashing(File, blake3::Hasher);

impl Store {
    /// Writes these objects, all that they refer to, and the realisations that gave them. Returns
    /// how many objects that is. The same closure always gives the same archive.
    pub fn export(&self, paths: &[StorePath], output: impl Write) -> Result<usize> {
        let closure = self.closure(paths)?;
        let mut archive = tar::Builder::new(compressed(output).context("write the archive")?);
        append(&mut archive, MARK, VERSION.len() as u64, VERSION.as_bytes())?;
        let (mut seen, mut blobs) = (HashSet::new(), Vec::new());
        for path in self.references_first(&closure)? {
            let (info, tree) = self.record(path)?;
            let bytes = record::encode(&info, &tree);
            let name = format!("{RECORDS}/{}", path.to_basename());
            append(&mut archive, &name, bytes.len() as u64, &bytes[..])?;
            let own = tree.entries().iter().filter_map(|entry| Blob::of(&entry.kind));
            blobs.extend(own.filter(|blob| seen.insert(blob.digest)).map(|blob| (blob, path)));
        }
        for (blob, path) in blobs {
            let file = File::open(self.path_of(&blob));
            let file =
                file.map_err(|cause| damaged(path, format!("a blob cannot be read: {cause}")))?;
            let mut file = Hashing(file, blake3::Hasher::new());
            let name = format!("{BLOBS}/{}", blob.digest);
            append(&mut archive, &name, blob.size, (&mut file).take(blob.size))?;
            if Digest::from(file.1.finalize()) != blob.digest {
                return Err(damaged(path, "one of its files has changed"));
            }
        }
        for (derivation, outputs) in self.realisations()? {
            if outputs.values().all(|path| closure.contains(path)) {
                let bytes = realisations::encode(&outputs);
                let name = format!("{REALISATIONS}/{}", derivation.to_basename());
                append(&mut archive, &name, bytes.len() as u64, &bytes[..])?;
            }
        }
        let end = archive.into_inner().and_then(zstd::Encoder::finish);
        end.and_then(|mut output| output.flush()).context("write the archive")?;
        Ok(closure.len())
    }

    fn references_first<'a>(&self, closure: &'a BTreeSet<StorePath>) -> Result<Vec<&'a StorePath>> {
        let (mut seen, mut order) = (HashSet::new(), Vec::new());
        let mut pending: Vec<_> = closure.iter().rev().map(|path| (path, false)).collect();
        while let Some((path, is_done)) = pending.pop() {
            if is_done {
                order.push(path);
            } else if seen.insert(path) {
                pending.push((path, true));
                let references = self.info(path)?.references;
                pending.extend(references.iter().filter_map(|to| Some((closure.get(to)?, false))));
            }
        }
        Ok(order)
    }
}

fn compressed<W: Write>(output: W) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(output, LEVEL)?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    encoder.multithread(cores.min(MOST_THREADS) as u32)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &str,
    size: u64,
    bytes: impl Read,
) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_mtime(1);
    header.set_uid(0);
    header.set_gid(0);
    let bytes = io::BufReader::with_capacity(size.clamp(1, 256 << 10) as usize, bytes);
    archive.append_data(&mut header, name, bytes).context("write the archive")
}

impl Read for Hashing {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| _ = self.1.update(&buffer[..*length]))
    }
}
