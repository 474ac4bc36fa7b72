//! Finds references: the store paths whose hash parts occur in an object's bytes.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use crate::{EntryKind, Result, Store, StorePath, files, nixbase32};

/// The length of the hash part of a store path.
pub(crate) const HASH_LENGTH: usize = 32;

/// The `HASH` of `/nix/store/HASH-NAME`, in Nix's base 32.
pub(crate) type HashPart = [u8; HASH_LENGTH];

/// Searches a stream of bytes for the hash parts of a set of store paths.
pub struct ReferenceScanner<'a> {
    not_found: HashMap<HashPart, &'a StorePath>,
    found: BTreeSet<StorePath>,
    /// The last bytes of the stream so far. A hash may start here and end in the next chunk.
    tail: Vec<u8>,
}

impl<'a> ReferenceScanner<'a> {
    pub fn new(candidates: impl IntoIterator<Item = &'a StorePath>) -> Self {
        let not_found = candidates.into_iter().map(|path| (hash_part(path), path)).collect();
        Self { not_found, found: BTreeSet::new(), tail: Vec::new() }
    }

    /// Searches the next chunk of the stream.
    pub fn feed(&mut self, chunk: &[u8]) {
        const OVERLAP: usize = HASH_LENGTH - 1;
        let mut boundary = std::mem::take(&mut self.tail);
        boundary.extend_from_slice(&chunk[..chunk.len().min(OVERLAP)]);
        self.search(&boundary);
        self.search(chunk);
        if chunk.len() > OVERLAP {
            boundary.extend_from_slice(&chunk[chunk.len() - OVERLAP..]);
        }
        boundary.drain(..boundary.len().saturating_sub(OVERLAP));
        self.tail = boundary;
    }

    /// Returns the candidates that occurred in the stream.
    pub fn finish(self) -> BTreeSet<StorePath> {
        self.found
    }

    fn search(&mut self, mut bytes: &[u8]) {
        while !self.not_found.is_empty()
            && let Some(window) = bytes.first_chunk::<HASH_LENGTH>()
        {
            // A hash consists only of base-32 digits, so the search continues after the window's
            // last byte that is not a base-32 digit. Looking from the end of the window skips most
            // bytes of most files.
            if let Some(last_invalid) = window.iter().rposition(|byte| !is_base32_digit(*byte)) {
                bytes = &bytes[last_invalid + 1..];
                continue;
            }
            if let Some(path) = self.not_found.remove(window) {
                self.found.insert(path.clone());
            }
            bytes = &bytes[1..];
        }
    }
}

fn is_base32_digit(byte: u8) -> bool {
    matches!(byte, b'0'..=b'9' | b'a'..=b'z') && !matches!(byte, b'e' | b'o' | b't' | b'u')
}

pub(crate) fn hash_part(path: &StorePath) -> HashPart {
    let text = nixbase32::encode(path.digest());
    text.as_bytes().try_into().expect("20 bytes are 32 digits")
}

/// Returns the paths inside `object` whose name, symlink target or contents mention `reference`.
pub fn find_mentions(
    store: &Store,
    object: &StorePath,
    reference: &StorePath,
) -> Result<Vec<PathBuf>> {
    let tree = store.tree(object)?;
    let location = store.real_path(object);
    let mut mentions = Vec::new();
    for (position, entry) in (0..).zip(tree.entries()) {
        let mut scanner = ReferenceScanner::new([reference]);
        scanner.feed(&entry.name);
        // The slash keeps a match from spanning the name and what follows it.
        scanner.feed(b"/");
        match &entry.kind {
            EntryKind::Symlink(target) => scanner.feed(target),
            EntryKind::File { .. } => {
                files::read_chunks(&tree.locate(&location, position)?, |chunk| {
                    scanner.feed(chunk);
                    Ok(())
                })?;
            }
            EntryKind::Directory(_) => {}
        }
        if !scanner.finish().is_empty() {
            mentions.push(tree.path(position));
        }
    }
    Ok(mentions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_found_across_any_chunk_boundary() {
        let [mentioned, absent] =
            [1, 2].map(|byte| StorePath::from_parts([byte; 20], "a").unwrap());
        let text = [b"\0aaaa".as_slice(), &hash_part(&mentioned), b"aa", &hash_part(&absent)[1..]];
        for size in 1..80 {
            let mut scanner = ReferenceScanner::new([&mentioned, &absent]);
            for chunk in text.concat().chunks(size) {
                scanner.feed(chunk);
            }
            assert_eq!(scanner.finish(), BTreeSet::from([mentioned.clone()]), "chunks of {size}");
        }
    }
}
