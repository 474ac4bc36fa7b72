//! Tests that save random changes to volumes, which stand for a VM's RAM and disks, as images in
//! snapshots, and open those images again. An image's *layer* holds the pages that had changed, and
//! has an unpacked copy in the store's cache.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::thread;

use rangemap::RangeSet;
use store_core::{GarbageCollector, GcOptions, files};

use super::save::MAX_RAM_RUNS;
use super::*;
use crate::SnapshotWriter;

const PAGES_PER_VOLUME: u64 = 2000;

/// A volume of a running machine. `file` has all of its pages.
struct LiveVolume {
    base: Volume,
    changed: RangeSet<u64>,
    file: File,
}

impl LiveVolume {
    fn new(page_count: u64) -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(page_count * PAGE_SIZE).unwrap();
        Self { base: Volume::zeros(page_count * PAGE_SIZE), changed: RangeSet::new(), file }
    }

    fn write(&mut self, page: u64, bytes: &[u8]) {
        self.file.write_all_at(bytes, page * PAGE_SIZE).unwrap();
        self.changed.insert(page..page + (bytes.len() as u64).div_ceil(PAGE_SIZE));
    }

    /// Overwrites `runs` random runs of pages, with random bytes, zeros or one repeated byte.
    fn write_random_runs(&mut self, rng: &mut fastrand::Rng, runs: usize) {
        for _ in 0..runs {
            let mut bytes = vec![0; rng.usize(1..40) * PAGE_SIZE as usize];
            match rng.u8(..4) {
                0 => bytes.fill(rng.u8(..3)),
                _ => rng.fill(&mut bytes),
            }
            self.write(rng.u64(..PAGES_PER_VOLUME - 40), &bytes);
        }
    }

    fn changes(&self) -> ChangedVolume<'_> {
        let Self { base, changed, file } = self;
        ChangedVolume { base: base.clone(), changed: changed.clone(), file, offset: 0 }
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.base.size() as usize];
        self.file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }
}

/// Saves a disk and a RAM, and makes the new image their base.
fn save(store: &Store, [disk, ram]: &mut [LiveVolume; 2]) -> MachineImage {
    let writer = SnapshotWriter::new(store).unwrap();
    writer.add_image("m", vec![disk.changes()], Some(ram.changes())).unwrap();
    let image = writer.finish("test").unwrap().image("m");
    disk.base = image.open_disks(store).unwrap().remove(0);
    ram.base = image.open_ram(store).unwrap();
    disk.changed.clear();
    ram.changed.clear();
    image
}

/// Returns the contents of an image's disk and RAM.
fn contents(store: &Store, image: &MachineImage) -> Result<[Vec<u8>; 2]> {
    Ok([image.open_disks(store)?.remove(0), image.open_ram(store)?].map(|volume| {
        let mut bytes = vec![1; volume.size() as usize];
        for (offset, part) in (0..).step_by(100_001).zip(bytes.chunks_mut(100_001)) {
            volume.read_at(part, offset).unwrap();
        }
        bytes
    }))
}

fn stored_size(store: &Store, image: &MachineImage) -> u64 {
    store.info(&image.snapshot.path).unwrap().nar_size
}

fn remove_unpacked_layers(store: &Store) {
    files::remove(&store.cache_path("snapshots")).unwrap();
}

#[test]
fn each_image_in_a_chain_opens_exactly_and_stores_only_what_changed() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut volumes = [PAGES_PER_VOLUME; 2].map(LiveVolume::new);
    let mut states = Vec::new();
    for runs in [75, 0, 1, 30, 100, 1] {
        for volume in &mut volumes {
            volume.write_random_runs(&mut rng, runs);
        }
        let changed: u64 = volumes.iter().map(|volume| volume.changes().changed_bytes()).sum();
        let image = save(&store, &mut volumes);
        assert!(stored_size(&store, &image) < changed + 20_000);
        states.push((image, volumes.each_ref().map(LiveVolume::contents)));
    }
    // The first round uses the layers that were written while saving, and the second unpacks them.
    for _ in 0..2 {
        thread::scope(|scope| {
            for (image, expected) in states.iter().chain(&states) {
                scope.spawn(|| assert!(contents(&store, image).unwrap() == *expected));
            }
        });
        remove_unpacked_layers(&store);
    }
}

#[test]
fn a_page_that_moves_from_the_disk_to_the_ram_is_not_stored_again() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let mut volumes = [PAGES_PER_VOLUME; 2].map(LiveVolume::new);
    let mut bytes = vec![0; 1 << 20];
    fastrand::Rng::with_seed(2).fill(&mut bytes);
    volumes[0].write(3, &bytes);
    save(&store, &mut volumes);
    volumes[1].write(700, &bytes);
    let image = save(&store, &mut volumes);
    assert!(stored_size(&store, &image) < 5000);
    remove_unpacked_layers(&store);
    assert!(contents(&store, &image).unwrap() == volumes.each_ref().map(LiveVolume::contents));
}

#[test]
fn scattered_changes_leave_the_ram_with_few_runs() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let page_count = 3 * MAX_RAM_RUNS as u64;
    let mut volumes = [1, page_count].map(LiveVolume::new);
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..4 {
        for _ in 0..MAX_RAM_RUNS / 2 {
            volumes[1].write(rng.u64(..page_count), &rng.u64(..).to_le_bytes());
        }
        let image = save(&store, &mut volumes);
        assert!(volumes[1].base.layer_runs().count() <= MAX_RAM_RUNS);
        assert!(contents(&store, &image).unwrap()[1] == volumes[1].contents());
    }
}

#[test]
fn a_layer_from_an_earlier_boot_of_the_host_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let mut volumes = [1, 1].map(LiveVolume::new);
    volumes[1].write(0, b"page");
    let image = save(&store, &mut volumes);
    let layer = volumes[1].base.layer_runs().next().unwrap().layer_path.to_owned();
    let inode = layer.metadata().unwrap().ino();
    let earlier_boot = store.unpacked_snapshot_path(&image.snapshot.path).join("earlier");
    fs::rename(layer.parent().unwrap(), &earlier_boot).unwrap();
    assert!(contents(&store, &image).unwrap()[1].starts_with(b"page"));
    assert_ne!(layer.metadata().unwrap().ino(), inode);
    assert!(!earlier_boot.exists());
}

#[test]
fn the_garbage_collector_removes_an_unused_unpacked_layer_before_any_object() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let mut volumes = [1, 256].map(LiveVolume::new);
    volumes[1].write(0, &vec![7; 1 << 20]);
    let image = save(&store, &mut volumes);
    let unpacked = store.unpacked_snapshot_path(&image.snapshot.path);
    let collect = || {
        let store = Store::open_unpinned(directory.path()).unwrap();
        let options = GcOptions { max_size: Some(1 << 19), dry_run: false };
        GarbageCollector::new(&store).collect(options).unwrap()
    };
    assert!(collect().bytes_left > 1 << 20 && unpacked.exists());
    drop(store);
    let summary = collect();
    assert!(summary.freed >= 1 << 20 && summary.removed.is_empty() && !unpacked.exists());
}

#[test]
fn a_damaged_file_of_a_snapshot_fails_the_unpacking() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let mut volumes = [PAGES_PER_VOLUME; 2].map(LiveVolume::new);
    volumes[1].write_random_runs(&mut fastrand::Rng::with_seed(4), 20);
    let base = save(&store, &mut volumes);
    let image = save(&store, &mut volumes);
    for (owner, name) in [(&base, "m.pages"), (&base, "m.layer"), (&image, "m.index")] {
        let path = owner.snapshot.directory.join(name);
        fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
        let intact = fs::read(&path).unwrap();
        let mut flipped = intact.clone();
        flipped[intact.len() / 2] ^= 1;
        for bytes in [&flipped, &intact[..intact.len() - 1], &[], &intact] {
            fs::write(&path, bytes).unwrap();
            remove_unpacked_layers(&store);
            assert_eq!(contents(&store, &image).is_ok(), bytes == intact);
        }
    }
}
