//! Replaces the hash of one store path by another. A content-addressed output is built under a
//! provisional path, and mentions of that have to follow it to its final one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bstr::ByteSlice;
use memchr::memmem;

use crate::files::read_chunks;
use crate::references::{HASH_LENGTH, HashPart};
use crate::{Context, Kind, Result, Tree};

/// Rewrites a stream as it passes.
pub(crate) struct Rewriter {
    from: memmem::Finder<'static>,
    to: HashPart,
    pending: Vec<u8>,
}

impl Rewriter {
    pub(crate) fn new(from: &HashPart, to: &HashPart) -> Self {
        Self { from: memmem::Finder::new(from).into_owned(), to: *to, pending: Vec::new() }
    }

    /// Passes on all but the last few bytes, and says whether it replaced any.
    pub(crate) fn feed(&mut self, bytes: &[u8], sink: impl FnOnce(&[u8])) -> bool {
        self.pending.extend_from_slice(bytes);
        let mut done = 0;
        while let Some(offset) = self.from.find(&self.pending[done..]) {
            self.pending[done + offset..][..HASH_LENGTH].copy_from_slice(&self.to);
            done += offset + HASH_LENGTH;
        }
        let settled = self.pending.len().saturating_sub(HASH_LENGTH - 1).max(done);
        sink(&self.pending[..settled]);
        self.pending.drain(..settled);
        done > 0
    }

    /// The bytes that were held back.
    pub(crate) fn finish(self) -> Vec<u8> {
        self.pending
    }
}

/// Rewrites the contents, link targets and names of the writable `tree` at `top`.
pub(crate) fn rewrite_tree(top: &Path, tree: &Tree, from: &HashPart, to: &HashPart) -> Result<()> {
    // Children come first, so that a rename does not move what is still to be done.
    for position in (0..tree.count()).rev() {
        let (entry, path) = (tree.entry(position), tree.locate(top, position)?);
        match &entry.kind {
            Kind::File { .. } => rewrite_file(&path, Rewriter::new(from, to))?,
            Kind::Symlink(target) if target.contains_str(from) => {
                let target = target.replace(from, to);
                fs::remove_file(&*path)
                    .and_then(|()| std::os::unix::fs::symlink(OsStr::from_bytes(&target), &*path))
                    .path_context("rewrite", &path)?;
            }
            _ => {}
        }
        if entry.name.contains_str(from) {
            let renamed = path.with_file_name(OsStr::from_bytes(&entry.name.replace(from, to)));
            fs::rename(&*path, renamed).path_context("rename", &path)?;
        }
    }
    Ok(())
}

fn rewrite_file(path: &Path, mut rewriter: Rewriter) -> Result<()> {
    let file = File::options().write(true).open(path).path_context("rewrite", path)?;
    let (mut offset, mut settled) = (0, Vec::new());
    read_chunks(path, |chunk| {
        if rewriter.feed(chunk, |bytes| bytes.clone_into(&mut settled)) {
            file.write_all_at(&settled, offset).path_context("rewrite", path)?;
        }
        offset += settled.len() as u64;
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_hash_is_replaced_wherever_the_stream_is_cut() {
        let (from, to) = (b"0123456789abcdfghijklmnpqrsvwxyz", &[b'z'; 32]);
        let text = [b"a".as_slice(), from, from, b"/bin", &from[..31], b"-", from].concat();
        for size in 1..140 {
            let (mut rewriter, mut result) = (Rewriter::new(from, to), Vec::new());
            for chunk in text.chunks(size) {
                rewriter.feed(chunk, |bytes| result.extend_from_slice(bytes));
            }
            result.extend(rewriter.finish());
            assert_eq!(result.as_bstr(), text.replace(from, to).as_bstr(), "chunks of {size}");
        }
    }
}
