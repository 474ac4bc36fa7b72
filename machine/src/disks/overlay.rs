//! One copy-on-write disk of a guest.
//!
//! The disk starts with the contents that a snapshot has saved, its *base*, which it shares with all
//! other machines from that snapshot. The pages that the guest writes to go into the *overlay*, a sparse
//! file in which each page has the same offset as on the disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;
use store_vmimage::{ChangedVolume, PAGE_SIZE, Volume};

pub(crate) struct OverlayDisk {
    overlay: File,
    pages: Mutex<DiskPages>,
}

/// Says where each page is. A page that is in neither the base nor the overlay is all zeros.
struct DiskPages {
    base: Volume,
    /// The numbers of the pages that the overlay has. They have been removed from `base`.
    changed: RangeSet<u64>,
}

impl OverlayDisk {
    /// Creates a disk with the contents of `base`. `overlay` must be an empty file.
    pub(crate) fn new(base: Volume, overlay: File) -> Self {
        Self { overlay, pages: Mutex::new(DiskPages { base, changed: RangeSet::new() }) }
    }

    /// Creates a disk with the contents of a sparse file, which becomes its overlay.
    pub(crate) fn from_file(file: File) -> io::Result<Self> {
        let mut changed = RangeSet::new();
        let mut end = 0;
        loop {
            let start = match rustix::fs::seek(&file, SeekFrom::Data(end)) {
                // The rest of the file is a hole.
                Err(Errno::NXIO) => break,
                start => start?,
            };
            end = rustix::fs::seek(&file, SeekFrom::Hole(start))?;
            changed.insert(touched_pages(start..end));
        }
        let base = Volume::zeros(file.metadata()?.len());
        Ok(Self { overlay: file, pages: Mutex::new(DiskPages { base, changed }) })
    }

    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let DiskPages { base, changed } = &*self.pages.lock();
        base.read_at(buffer, offset)?;
        let end = offset + buffer.len() as u64;
        for pages in changed.overlapping(touched_pages(offset..end)) {
            let start = offset.max(pages.start * PAGE_SIZE);
            let part =
                (start - offset) as usize..(end.min(pages.end * PAGE_SIZE) - offset) as usize;
            self.overlay.read_exact_at(&mut buffer[part], start)?;
        }
        Ok(())
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let DiskPages { base, changed } = &mut *self.pages.lock();
        let end = offset + bytes.len() as u64;
        // The overlay holds only whole pages, so a page that is written in part is copied there first.
        for edge in [offset, end] {
            let page = edge / PAGE_SIZE;
            if !edge.is_multiple_of(PAGE_SIZE) && !changed.contains(&page) {
                let mut contents = [0; PAGE_SIZE as usize];
                base.read_at(&mut contents, page * PAGE_SIZE)?;
                self.overlay.write_all_at(&contents, page * PAGE_SIZE)?;
            }
        }
        self.overlay.write_all_at(bytes, offset)?;
        base.discard(touched_pages(offset..end));
        changed.insert(touched_pages(offset..end));
        Ok(())
    }

    /// Makes these bytes zeros. Whole pages then take no space, in the overlay or in later snapshots.
    pub(crate) fn write_zeros(&self, bytes: Range<u64>) -> io::Result<()> {
        let start = bytes.start.next_multiple_of(PAGE_SIZE).min(bytes.end);
        let end = (bytes.end / PAGE_SIZE * PAGE_SIZE).max(start);
        for edge in [bytes.start..start, end..bytes.end] {
            self.write_at(&vec![0; (edge.end - edge.start) as usize], edge.start)?;
        }
        if start < end {
            let DiskPages { base, changed } = &mut *self.pages.lock();
            base.discard(touched_pages(start..end));
            changed.remove(touched_pages(start..end));
            // This only frees space, so the host's file system need not support it.
            let punch_hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.overlay, punch_hole, start, end - start);
        }
        Ok(())
    }

    /// Returns the disk's contents for a snapshot, as the base plus the changed pages.
    pub(crate) fn changes(&self) -> ChangedVolume<'_> {
        let DiskPages { base, changed } = &*self.pages.lock();
        ChangedVolume {
            base: base.clone(),
            changed: changed.clone(),
            file: &self.overlay,
            offset: 0,
        }
    }

    /// Makes `base`, which must have the disk's current contents, the new base, and empties the overlay.
    pub(crate) fn rebase(&self, base: Volume) {
        let mut pages = self.pages.lock();
        *pages = DiskPages { base, changed: RangeSet::new() };
        // This only frees space.
        let _ = self.overlay.set_len(0);
    }
}

/// Returns the numbers of the pages that have at least one of these bytes.
fn touched_pages(bytes: Range<u64>) -> Range<u64> {
    bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE)
}

#[cfg(test)]
mod tests {
    use store_core::Store;
    use store_vmimage::SnapshotWriter;

    use super::*;

    const SIZE: u64 = 24 * PAGE_SIZE;

    #[test]
    fn every_disk_in_a_tree_of_forks_behaves_like_a_plain_array() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let new_disk = |base| OverlayDisk::new(base, tempfile::tempfile().unwrap());
        let mut disks = vec![(new_disk(Volume::zeros(SIZE)), vec![0; SIZE as usize])];
        for _ in 0..1500 {
            let chosen = rng.usize(..disks.len());
            let (disk, model) = &mut disks[chosen];
            let unit = [1, 512, PAGE_SIZE][rng.usize(..3)];
            let start = rng.u64(..SIZE) / unit * unit;
            let end = SIZE.min(start + rng.u64(..4 * PAGE_SIZE) / unit * unit);
            let part = &mut model[start as usize..end as usize];
            match rng.u8(..100) {
                0 => {
                    let writer = SnapshotWriter::new(&store).unwrap();
                    writer.add_image("m", vec![disk.changes()], None).unwrap();
                    let image = writer.finish("test").unwrap().image("m");
                    let base = image.open_disks(&store).unwrap().remove(0);
                    if rng.bool() {
                        disk.rebase(base.clone());
                    }
                    let fork = (new_disk(base), model.clone());
                    disks.push(fork);
                }
                1..40 => {
                    rng.fill(part);
                    disk.write_at(part, start).unwrap();
                }
                40..55 => {
                    part.fill(0);
                    disk.write_zeros(start..end).unwrap();
                }
                _ => {
                    let mut bytes = vec![1; part.len()];
                    disk.read_at(&mut bytes, start).unwrap();
                    assert!(bytes == part);
                }
            }
        }
        assert!(disks.len() > 5);
        for (disk, model) in disks {
            let mut bytes = vec![1; SIZE as usize];
            disk.read_at(&mut bytes, 0).unwrap();
            assert!(bytes == model);
        }
    }
}
