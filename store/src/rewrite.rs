//! Replaces the hash part of one store path with that of another, in streams and in files.
//!
//! A floating content-addressed output is built under a provisional path. Once its final path is
//! known, every mention of the provisional path has to be rewritten.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bstr::ByteSlice;
use memchr::memmem;

use crate::files::read_chunks;
use crate::references::{HASH_LENGTH, HashPart};
use crate::{Context, EntryKind, Result, Tree};

/// Replaces a hash in a stream that arrives in chunks.
pub(crate) struct Rewriter {
    from: memmem::Finder<'static>,
    to: HashPart,
    /// The bytes that have not been passed on, because they may be the start of a hash.
    pending: Vec<u8>,
}

impl Rewriter {
    pub(crate) fn new(from: &HashPart, to: &HashPart) -> Self {
        Self { from: memmem::Finder::new(from).into_owned(), to: *to, pending: Vec::new() }
    }

    /// Rewrites the next chunk, and passes the result to `sink`, except for up to 31 bytes at the
    /// end, which may be the start of a hash. Returns whether a hash was replaced.
    pub(crate) fn feed(&mut self, bytes: &[u8], sink: impl FnOnce(&[u8])) -> bool {
        self.pending.extend_from_slice(bytes);
        let mut end_of_last_match = 0;
        while let Some(offset) = self.from.find(&self.pending[end_of_last_match..]) {
            self.pending[end_of_last_match + offset..][..HASH_LENGTH].copy_from_slice(&self.to);
            end_of_last_match += offset + HASH_LENGTH;
        }
        let ready = self.pending.len().saturating_sub(HASH_LENGTH - 1).max(end_of_last_match);
        sink(&self.pending[..ready]);
        self.pending.drain(..ready);
        end_of_last_match > 0
    }

    /// Returns the end of the stream, which [`Self::feed`] has held back.
    pub(crate) fn finish(self) -> Vec<u8> {
        self.pending
    }
}

/// Rewrites the file contents, symlink targets and names of `tree` in place. The tree is located at
/// `top`, and must be writable.
pub(crate) fn rewrite_tree(top: &Path, tree: &Tree, from: &HashPart, to: &HashPart) -> Result<()> {
    // Children are rewritten before their parents, so a rename never moves an unprocessed entry.
    for position in (0..tree.count()).rev() {
        let entry = tree.entry(position);
        let path = tree.locate(top, position)?;
        match &entry.kind {
            EntryKind::File { .. } => rewrite_file(&path, Rewriter::new(from, to))?,
            EntryKind::Symlink(target) if target.contains_str(from) => {
                let target = target.replace(from, to);
                fs::remove_file(&*path).path_context("rewrite", &path)?;
                std::os::unix::fs::symlink(OsStr::from_bytes(&target), &*path)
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
    let mut offset = 0;
    let mut rewritten = Vec::new();
    read_chunks(path, |chunk| {
        let has_changed = rewriter.feed(chunk, |bytes| bytes.clone_into(&mut rewritten));
        if has_changed {
            file.write_all_at(&rewritten, offset).path_context("rewrite", path)?;
        }
        offset += rewritten.len() as u64;
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_replaced_across_any_chunk_boundary() {
        let from = b"0123456789abcdfghijklmnpqrsvwxyz";
        let to = &[b'z'; 32];
        let text = [b"a".as_slice(), from, from, b"/bin", &from[..31], b"-", from].concat();
        for size in 1..140 {
            let mut rewriter = Rewriter::new(from, to);
            let mut result = Vec::new();
            for chunk in text.chunks(size) {
                rewriter.feed(chunk, |bytes| result.extend_from_slice(bytes));
            }
            result.extend(rewriter.finish());
            assert_eq!(result.as_bstr(), text.replace(from, to).as_bstr(), "chunks of {size}");
        }
    }
}
