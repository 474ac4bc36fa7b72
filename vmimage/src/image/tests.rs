//! Tests that save random volumes, which stand for a VM's RAM and disks, as images in snapshots,
//! and restore them. An image keeps its pages in a *pack* file, and their locations in an *index*
//! file.

use std::os::unix::fs::{FileExt, PermissionsExt};
use std::thread;

use super::*;
use crate::SnapshotWriter;

const PAGES_PER_VOLUME: u64 = 2000;

fn empty_volumes() -> [File; 2] {
    [(); 2].map(|()| tempfile::tempfile().unwrap())
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

/// Overwrites `runs` random runs of pages, with random bytes, zeros or one repeated byte.
fn write_random_runs(volumes: &[File; 2], rng: &mut fastrand::Rng, runs: usize) {
    for _ in 0..runs {
        let file = &volumes[rng.usize(..2)];
        let mut bytes = vec![0; rng.usize(1..40) * PAGE_SIZE];
        match rng.u8(..4) {
            0 => bytes.fill(rng.u8(..3)),
            _ => rng.fill(&mut bytes),
        }
        file.set_len(PAGES_PER_VOLUME * PAGE_SIZE as u64).unwrap();
        file.write_all_at(&bytes, rng.u64(..PAGES_PER_VOLUME - 40) * PAGE_SIZE as u64).unwrap();
    }
}

fn save(store: &Store, volumes: &[File], base: Option<&MachineImage>) -> MachineImage {
    let writer = SnapshotWriter::new(store).unwrap();
    writer.add_image("m", volumes, base).unwrap();
    writer.finish("test", None).unwrap().image("m")
}

fn run_in_parallel<T: Send>(items: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for item in items {
            scope.spawn(|| work(item));
        }
    });
}

#[test]
fn each_image_in_a_chain_restores_exactly_and_stores_only_what_changed() {
    let directory = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let store = Store::open(directory.path()).unwrap();
    let volumes = empty_volumes();
    let mut states: Vec<(MachineImage, _)> = Vec::new();
    for runs in [150, 0, 2, 60, 200, 1] {
        write_random_runs(&volumes, &mut rng, runs);
        let image = save(&store, &volumes, states.last().map(|(image, _)| image));
        let size = store.info(&image.snapshot.path).unwrap().nar_size;
        assert!(runs > 2 || size < allocated_bytes(&volumes) / 10, "{runs} runs take {size} bytes");
        states.push((image, volumes.each_ref().map(contents)));
    }
    run_in_parallel(states.iter().chain(&states), |(image, expected)| {
        let copies = empty_volumes();
        image.unpack(&store, 0, &copies.each_ref()).unwrap();
        assert!(copies.each_ref().map(contents) == *expected);
    });
}

#[test]
fn a_damaged_pack_or_index_fails_the_restore() {
    let directory = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(2);
    let store = Store::open(directory.path()).unwrap();
    let volumes = empty_volumes();
    write_random_runs(&volumes, &mut rng, 20);
    let base = save(&store, &volumes, None);
    let image = save(&store, &volumes, Some(&base));
    for path in [base.snapshot.directory.join("m.pages"), image.snapshot.directory.join("m.index")]
    {
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
        let intact = std::fs::read(&path).unwrap();
        let mut flipped = intact.clone();
        flipped[intact.len() / 2] ^= 1;
        for bytes in [&flipped, &intact[..intact.len() - 1], &[], &intact] {
            std::fs::write(&path, bytes).unwrap();
            run_in_parallel(0..4, |_| {
                assert_eq!(
                    image.unpack(&store, 0, &empty_volumes().each_ref()).is_ok(),
                    bytes == intact
                );
            });
        }
    }
}
