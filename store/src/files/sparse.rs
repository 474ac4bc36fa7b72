//! Writes a new file sequentially and hashes it, leaving holes in place of long runs of zeros.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{Context, Digest, Result};

/// A shorter run of zeros is not worth a hole.
const MIN_HOLE_SIZE: usize = 64 << 10;
/// Writeback is started whenever this many new bytes have been written, so that the disk works
/// while the caller reads more.
const WRITEBACK_INTERVAL: u64 = 1 << 20;

pub(crate) struct SparseWriter<'a> {
    path: &'a Path,
    file: File,
    /// The hasher's byte count is also the offset of the next chunk.
    hasher: blake3::Hasher,
    /// The end of the last chunk that did not become a hole.
    end_of_data: u64,
    /// The offset up to which writeback has been started.
    end_of_writeback: u64,
}

impl<'a> SparseWriter<'a> {
    pub(crate) fn create(path: &'a Path) -> Result<Self> {
        let file = File::create(path).path_context("create", path)?;
        Ok(Self { path, file, hasher: blake3::Hasher::new(), end_of_data: 0, end_of_writeback: 0 })
    }

    /// Appends a chunk. The chunk becomes a hole if it is large and contains only zeros.
    pub(crate) fn write(&mut self, chunk: &[u8]) -> Result<()> {
        static ZEROS: [u8; MIN_HOLE_SIZE] = [0; MIN_HOLE_SIZE];
        let offset = self.hasher.count();
        self.hasher.update(chunk);
        if chunk.len() >= MIN_HOLE_SIZE
            && chunk.chunks(MIN_HOLE_SIZE).all(|part| ZEROS.starts_with(part))
        {
            return Ok(());
        }
        self.file.write_all_at(chunk, offset).path_context("write", self.path)?;
        self.end_of_data = self.hasher.count();
        if self.end_of_data - self.end_of_writeback >= WRITEBACK_INTERVAL {
            super::start_writeback(&self.file);
            self.end_of_writeback = self.end_of_data;
        }
        Ok(())
    }

    /// Extends the file over any final hole, and returns the hash of its contents.
    pub(crate) fn finish(self) -> Result<Digest> {
        if self.end_of_data < self.hasher.count() {
            self.file.set_len(self.hasher.count()).path_context("write", self.path)?;
        }
        Ok(self.hasher.finalize().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_read_back_as_zeros_even_at_the_end() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let zeros = vec![0; MIN_HOLE_SIZE];
        let chunks = [&zeros[..], b"data", &zeros[..]];
        let mut writer = SparseWriter::create(file.path()).unwrap();
        for chunk in chunks {
            writer.write(chunk).unwrap();
        }
        assert_eq!(writer.finish().unwrap(), blake3::hash(&chunks.concat()).into());
        assert!(std::fs::read(file.path()).unwrap() == chunks.concat());
    }
}
