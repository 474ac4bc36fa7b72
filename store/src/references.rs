//! Finds the store paths that a stream of bytes mentions.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use crate::{Kind, Result, Store, StorePath, files, nixbase32};

/// The length of the hash in a store path.
pub(crate) const HASH_LENGTH: usize = 32;

pub(crate) type HashPart = [u8; HASH_LENGTH];

pub(crate) fn hash_part(path: &StorePath) -> HashPart {
    let text = nixbase32::encode(path.digest());
    text.as_bytes().try_into().expect("20 bytes are 32 digits")
}

impl Store {
    /// The entries of `object` whose name, target or bytes mention `reference`.
    pub fn mentions(&self, object: &StorePath, reference: &StorePath) -> Result<Vec<PathBuf>> {
        let (tree, mut found) = (self.tree(object)?, Vec::new());
        for (position, entry) in (0..).zip(tree.entries()) {
            let mut scanner = Scanner::new([reference]);
            scanner.feed(&[&entry.name[..], b"/"].concat());
            match &entry.kind {
                Kind::Symlink(target) => scanner.feed(target),
                Kind::File { .. } => {
                    let file = tree.locate(&self.real_path(object), position)?;
                    files::read_chunks(&file, |chunk| {
                        scanner.feed(chunk);
                        Ok(())
                    })?;
                }
                Kind::Directory(_) => {}
            }
            found.extend(scanner.finish().first().map(|_| tree.path(position)));
        }
        Ok(found)
    }
}

/// Searches a stream for the hashes of some store paths.
pub struct Scanner<'a> {
    unseen: HashMap<HashPart, &'a StorePath>,
    seen: BTreeSet<StorePath>,
    /// The end of what was fed, where a hash may have begun.
    tail: Vec<u8>,
}

impl<'a> Scanner<'a> {
    pub fn new(candidates: impl IntoIterator<Item = &'a StorePath>) -> Self {
        let unseen = candidates.into_iter().map(|path| (hash_part(path), path)).collect();
        Self { unseen, seen: BTreeSet::new(), tail: Vec::new() }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        const OVERLAP: usize = HASH_LENGTH - 1;
        let mut seam = std::mem::take(&mut self.tail);
        seam.extend_from_slice(&bytes[..bytes.len().min(OVERLAP)]);
        self.search(&seam);
        self.search(bytes);
        if bytes.len() > OVERLAP {
            seam.extend_from_slice(&bytes[bytes.len() - OVERLAP..]);
        }
        seam.drain(..seam.len().saturating_sub(OVERLAP));
        self.tail = seam;
    }

    pub fn finish(self) -> BTreeSet<StorePath> {
        self.seen
    }

    /// Checks each window from its end, so that most bytes of most files are skipped.
    fn search(&mut self, mut bytes: &[u8]) {
        let is_digit = |byte: &u8| {
            matches!(byte, b'0'..=b'9' | b'a'..=b'z') && !matches!(byte, b'e' | b'o' | b't' | b'u')
        };
        while let Some(window) = bytes.first_chunk().filter(|_| !self.unseen.is_empty()) {
            let last_stray = window.iter().rposition(|byte| !is_digit(byte));
            if last_stray.is_none() {
                self.seen.extend(self.unseen.remove(window).cloned());
            }
            bytes = &bytes[last_stray.unwrap_or(0) + 1..];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_found_wherever_the_stream_is_cut() {
        let path = |byte| StorePath::from_parts([byte; 20], "name").unwrap();
        let (mentioned, absent) = (path(1), path(2));
        let text = [b"\0aaaa".as_slice(), &hash_part(&mentioned), b"aa", &hash_part(&absent)[1..]];
        for size in 1..80 {
            let mut scanner = Scanner::new([&mentioned, &absent]);
            text.concat().chunks(size).for_each(|chunk| scanner.feed(chunk));
            assert_eq!(scanner.finish(), BTreeSet::from([mentioned.clone()]), "chunks of {size}");
        }
    }
}
