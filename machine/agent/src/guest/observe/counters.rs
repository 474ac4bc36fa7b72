//! Takes the counts out of the files in which running programs keep them.
//!
//! For each unit, a file has 8 words of header, of which the last is the number of counters, and then
//! those. Each unit starts a page. coverage/src/counters.rs reads the same.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags};
use store_agent::{COUNTERS, Harvest};

use super::{counted, files, folder};

const HEADER: usize = 8;
const PAGE: usize = 512;
const MAGIC: u64 = u64::from_le_bytes(*b"store-co");

pub(super) fn take(harvest: &mut Harvest) {
    if !folder(COUNTERS).is_dir() {
        harvest
            .losses
            .push(format!("{} has been removed, and counts with it", folder(COUNTERS).display()));
    }
    for path in files(&folder(COUNTERS)) {
        match with_words(&path, drain) {
            Ok(words) if words.is_empty() => {}
            Ok(words) => harvest
                .files
                .push(counted(&path, words.iter().flat_map(|it| it.to_le_bytes()).collect())),
            Err(error) => harvest.losses.push(format!("{} is left out: {error}", path.display())),
        }
    }
}

/// The units that have counted anything. At nonsense it stops, and passes that on for the host to name.
fn drain(mut words: &[AtomicU64]) -> Vec<u64> {
    let (mut taken, load) = (Vec::new(), |word: &AtomicU64| word.load(Ordering::Relaxed));
    // A program that is just starting may not have written all headers, and then has no counts yet.
    while words.iter().any(|word| load(word) != 0) {
        let count = words.get(HEADER - 1).map(load).filter(|_| load(&words[0]) == MAGIC);
        let Some(unit) = count.and_then(|count| words.get(..HEADER.checked_add(count as usize)?))
        else {
            taken.extend([u64::MAX].into_iter().chain(words.iter().take(HEADER).map(load)));
            break;
        };
        let (header, counters) = unit.split_at(HEADER);
        if counters.iter().any(|word| load(word) != 0) {
            taken.extend(header.iter().map(load));
            taken.extend(
                counters
                    .iter()
                    .map(|it| if load(it) == 0 { 0 } else { it.swap(0, Ordering::Relaxed) }),
            );
        }
        words = words.get(unit.len().next_multiple_of(PAGE)..).unwrap_or_default();
    }
    taken
}

fn with_words<T>(path: &Path, work: impl FnOnce(&[AtomicU64]) -> T) -> io::Result<T> {
    let file = File::options().read(true).write(true).open(path)?;
    let (length, access) = (file.metadata()?.len() as usize, ProtFlags::READ | ProtFlags::WRITE);
    if length < 8 * HEADER {
        return Err(io::Error::other("it ends too soon"));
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
