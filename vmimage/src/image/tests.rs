use std::os::unix::fs::{FileExt, PermissionsExt};
use std::thread;

use super::*;
use crate::Draft;

const PAGES: u64 = 2000;

fn empty() -> [File; 2] {
    [(); 2].map(|()| tempfile::tempfile().unwrap())
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
}

/// Runs of pages that are random, zero, or like many others.
fn scribble(volumes: &[File; 2], dice: &mut fastrand::Rng, runs: usize) {
    for _ in 0..runs {
        let (file, mut bytes) = (&volumes[dice.usize(..2)], vec![0; dice.usize(1..40) * PAGE]);
        match dice.u8(..4) {
            0 => bytes.fill(dice.u8(..3)),
            _ => dice.fill(&mut bytes),
        }
        file.set_len(PAGES * PAGE as u64).unwrap();
        file.write_all_at(&bytes, dice.u64(..PAGES - 40) * PAGE as u64).unwrap();
    }
}

fn save(store: &Store, volumes: &[File], base: Option<&Image>) -> Image {
    let draft = Draft::new(store).unwrap();
    draft.add_image("m", volumes, base).unwrap();
    draft.finish("test", None).unwrap().image("m")
}

fn side_by_side<T: Send>(items: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
    thread::scope(|scope| items.for_each(|item| drop(scope.spawn(|| work(item)))));
}

#[test]
fn a_chain_of_images_gives_back_each_state_and_stores_only_what_changed() {
    let (root, mut dice) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (store, volumes) = (Store::open(root.path()).unwrap(), empty());
    let mut states: Vec<(Image, _)> = Vec::new();
    for runs in [150, 0, 2, 60, 200, 1] {
        scribble(&volumes, &mut dice, runs);
        let image = save(&store, &volumes, states.last().map(|(image, _)| image));
        let size = store.info(&image.snapshot.path).unwrap().nar_size;
        assert!(runs > 2 || size < footprint(&volumes) / 10, "{runs} runs take {size} bytes");
        states.push((image, volumes.each_ref().map(contents)));
    }
    side_by_side(states.iter().chain(&states), |(image, expected)| {
        let copies = empty();
        image.unpack(&store, 0, &copies.each_ref()).unwrap();
        assert!(copies.each_ref().map(contents) == *expected);
    });
}

#[test]
fn damage_to_any_file_that_a_restore_reads_is_noticed() {
    let (root, mut dice) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let (store, volumes) = (Store::open(root.path()).unwrap(), empty());
    scribble(&volumes, &mut dice, 20);
    let base = save(&store, &volumes, None);
    let image = save(&store, &volumes, Some(&base));
    for path in [base.snapshot.folder.join("m.pages"), image.snapshot.folder.join("m.index")] {
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
        let sound = std::fs::read(&path).unwrap();
        let mut flipped = sound.clone();
        flipped[sound.len() / 2] ^= 1;
        for bytes in [&flipped, &sound[..sound.len() - 1], &[], &sound] {
            std::fs::write(&path, bytes).unwrap();
            side_by_side(0..4, |_| {
                assert_eq!(image.unpack(&store, 0, &empty().each_ref()).is_ok(), bytes == sound);
            });
        }
    }
}
