//! Writes a new file from start to end, leaving holes for long runs of zeros.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{Context, Digest, Result};

/// A shorter run of zeros is not worth a hole.
const HOLE: usize = 64 << 10;
/// So many bytes go to the disk while the next are read.
const WRITE_AHEAD: u64 = 1 << 20;

pub(crate) struct SparseWriter<'a> {
    path: &'a Path,
    file: File,
    hasher: blake3::Hasher,
    /// Where the last bytes that were really written end, and where those that the disk was given do.
    written: u64,
    started: u64,
}

impl<'a> SparseWriter<'a> {
    pub(crate) fn create(path: &'a Path) -> Result<Self> {
        let file = File::create(path).path_context("create", path)?;
        Ok(Self { path, file, hasher: blake3::Hasher::new(), written: 0, started: 0 })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        static ZEROS: [u8; HOLE] = [0; HOLE];
        let offset = self.hasher.count();
        self.hasher.update(bytes);
        if bytes.len() >= HOLE && bytes.chunks(HOLE).all(|chunk| ZEROS.starts_with(chunk)) {
            return Ok(());
        }
        self.file.write_all_at(bytes, offset).path_context("write", self.path)?;
        self.written = self.hasher.count();
        if self.written - self.started >= WRITE_AHEAD {
            super::start_writing(&self.file);
            self.started = self.written;
        }
        Ok(())
    }

    /// The hash of all that it was given.
    pub(crate) fn finish(self) -> Result<Digest> {
        if self.written < self.hasher.count() {
            self.file.set_len(self.hasher.count()).path_context("write", self.path)?;
        }
        Ok(self.hasher.finalize().into())
    }
}
