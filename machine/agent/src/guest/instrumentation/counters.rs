//! Collects and resets the coverage counters that running programs keep in shared, memory-mapped
//! files.
//!
//! A file has one record for each compilation unit, and each record starts on a new page. A record
//! is 8 words of header, the last of which is the number of counters, followed by the counters. The
//! crate `coverage` parses the same format. A word is 64 bits. The counts go into a *dump*, which
//! is sent to the host.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags};
use store_agent::{COUNTERS_DIR, CoverageDump};

use super::{counter_data, data_directory, list_files};

const HEADER_WORDS: usize = 8;
const PAGE_WORDS: usize = 512;
const MAGIC: u64 = u64::from_le_bytes(*b"store-co");

/// Moves the counts of all counter files into a dump.
pub(super) fn collect(dump: &mut CoverageDump) {
    let directory = data_directory(COUNTERS_DIR);
    if !directory.is_dir() {
        dump.losses.push(format!(
            "{} has been removed, so its coverage counts are lost",
            directory.display()
        ));
    }
    for path in list_files(&directory) {
        match with_mapped_words(&path, take_counts) {
            Ok(words) if words.is_empty() => {}
            Ok(words) => {
                let bytes = words.iter().flat_map(|word| word.to_le_bytes()).collect();
                dump.files.push(counter_data(&path, bytes));
            }
            Err(error) => dump.losses.push(format!("{} is left out: {error}", path.display())),
        }
    }
}

/// Returns the records that have a non-zero counter, and resets their counters. At a corrupt record
/// it stops, and appends an invalid header so that the host reports the corruption.
fn take_counts(mut words: &[AtomicU64]) -> Vec<u64> {
    let load = |word: &AtomicU64| word.load(Ordering::Relaxed);
    let mut taken = Vec::new();
    // A program that is just starting may not have written all headers. The rest of its file is
    // then zero.
    while words.iter().any(|word| load(word) != 0) {
        let count = words.get(HEADER_WORDS - 1).map(load).filter(|_| load(&words[0]) == MAGIC);
        let Some(unit) =
            count.and_then(|count| words.get(..HEADER_WORDS.checked_add(count as usize)?))
        else {
            taken.extend([u64::MAX].into_iter().chain(words.iter().take(HEADER_WORDS).map(load)));
            break;
        };
        let (header, counters) = unit.split_at(HEADER_WORDS);
        if counters.iter().any(|word| load(word) != 0) {
            taken.extend(header.iter().map(load));
            for counter in counters {
                // The atomic swap loses no count of a running program. Zeros are not written, to
                // avoid dirtying pages.
                taken.push(if load(counter) == 0 { 0 } else { counter.swap(0, Ordering::Relaxed) });
            }
        }
        words = words.get(unit.len().next_multiple_of(PAGE_WORDS)..).unwrap_or_default();
    }
    taken
}

/// Maps a file into memory, and passes its contents to `work`.
fn with_mapped_words<T>(path: &Path, work: impl FnOnce(&[AtomicU64]) -> T) -> io::Result<T> {
    let file = File::options().read(true).write(true).open(path)?;
    let length = file.metadata()?.len() as usize;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    if length < 8 * HEADER_WORDS {
        return Err(io::Error::other("the file is truncated"));
    }
    // SAFETY: the mapping is new, aligned and `length` long, is used only through atomics, and is
    // removed after `work`, which cannot keep it.
    unsafe {
        let start =
            rustix::mm::mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, file, 0)?;
        let result = work(std::slice::from_raw_parts(start.cast(), length / 8));
        rustix::mm::munmap(start, length)?;
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(counters: [u64; 2]) -> Vec<u64> {
        vec![MAGIC, 0, 0, 0, 0, 0, 0, 2, counters[0], counters[1]]
    }

    fn file(records: &[Vec<u64>]) -> Vec<AtomicU64> {
        let mut words = Vec::new();
        for record in records {
            words.extend(record);
            words.resize(words.len().next_multiple_of(PAGE_WORDS), 0);
        }
        words.into_iter().map(AtomicU64::new).collect()
    }

    #[test]
    fn only_records_with_counts_are_taken_and_only_once() {
        let words = file(&[record([0, 0]), record([0, 5])]);
        assert_eq!(take_counts(&words), record([0, 5]));
        assert!(take_counts(&words).is_empty());
    }

    #[test]
    fn a_record_that_is_longer_than_its_file_is_marked_as_corrupt() {
        let mut corrupt = record([1, 1]);
        corrupt[HEADER_WORDS - 1] = u64::MAX;
        assert_eq!(take_counts(&file(&[corrupt]))[0], u64::MAX);
    }
}
