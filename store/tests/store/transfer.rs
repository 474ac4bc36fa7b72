//! An archive that was tampered with adds nothing, and writes nowhere else.

use std::fs;
use std::io::Read;

use proptest::prelude::*;
use proptest::sample::Index;
use store_core::{Source, Store, Text};

use crate::Temporary;

type Members = Vec<(String, Vec<u8>)>;

/// The mark, the records of `tree` and of `user`, and their two blobs.
fn members() -> Members {
    let store = Temporary::new();
    let folder = store.scratch().unwrap();
    fs::create_dir(folder.join("sub")).unwrap();
    fs::write(folder.join("sub/AAAA"), "contents").unwrap();
    let tree = store.add_source("tree", Source::read(folder.path(), None).unwrap()).unwrap();
    let user = Text::new(&"u".repeat(150), b"text".into(), [tree].into()).unwrap();
    store.add_texts([&user]).unwrap();
    let mut bytes = Vec::new();
    store.export(&[user.path().clone()], &mut bytes).unwrap();
    let mut archive = tar::Archive::new(zstd::Decoder::new(&bytes[..]).unwrap());
    let members = archive.entries().unwrap().map(|member| {
        let (mut member, mut bytes) = (member.unwrap(), Vec::new());
        member.read_to_end(&mut bytes).unwrap();
        (member.path().unwrap().display().to_string(), bytes)
    });
    members.collect()
}

fn import(store: &Store, members: &Members) -> store_core::Result<usize> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        // The library refuses to write some names, which have to be tried all the same.
        let name = &name.as_bytes()[..name.len().min(100)];
        header.as_old_mut().name[..name.len()].copy_from_slice(name);
        header.set_cksum();
        archive.append(&header, &bytes[..]).unwrap();
    }
    let bytes = zstd::encode_all(&archive.into_inner().unwrap()[..], 1).unwrap();
    store.import(&bytes[..]).map(|imported| imported.added)
}

fn replace(bytes: &mut Vec<u8>, from: &[u8], to: &[u8]) {
    let start = bytes.windows(from.len()).position(|window| window == from).unwrap();
    bytes.splice(start..start + from.len(), to.iter().copied());
}

#[test]
fn each_kind_of_lie_is_named() {
    type Lie = fn(&mut Members);
    let lies: [(Lie, &str); 10] = [
        (|all| all[0].1 = b"2\n".into(), "a newer format"),
        (|all| replace(&mut all[1].1, b"AAAA", b"../x"), "a record is invalid"),
        (|all| replace(&mut all[1].1, b"-tree\"", b"-else\""), "it lacks"),
        (|all| replace(&mut all[2].1, b"-uuuu", b"-vvvv"), "does not match its record"),
        (|all| all[3].1[0] ^= 1, "a file does not match its hash"),
        (|all| all[3].1.resize(1 << 20, 0), "a file that no record lists"),
        (|all| drop(all.pop()), "files are missing"),
        (|all| all.push(("../outside".into(), b"x".into())), "unexpected member '../outside'"),
        (|all| all[3].0 = "blobs/../../outside".into(), "it is damaged"),
        // The size of the file, which follows its name, its parent and its kind, becomes 2^42.
        (
            |all| {
                replace(
                    &mut all[1].1,
                    b"AAAA\x01\x01\x08",
                    b"AAAA\x01\x01\x80\x80\x80\x80\x80\x80\x01",
                )
            },
            "past the limit",
        ),
    ];
    let (store, honest) = (Temporary::new(), members());
    for (lie, said) in lies {
        let mut members = honest.clone();
        lie(&mut members);
        let error = import(&store, &members).expect_err(said);
        assert!(error.message.contains(said), "{said}: {error}");
        assert_eq!(store.paths().unwrap(), []);
    }
    assert_eq!(import(&store, &honest).unwrap(), 2);
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn whatever_is_accepted_verifies(member: Index, offset: Index, byte: u8) {
        static MEMBERS: std::sync::LazyLock<Members> = std::sync::LazyLock::new(members);
        let (store, mut members) = (Temporary::new(), MEMBERS.clone());
        *offset.get_mut(&mut member.get_mut(&mut members).1) = byte;
        let added = import(&store, &members).unwrap_or(0);
        let paths = store.paths().unwrap();
        prop_assert_eq!((paths.len(), store.verify(&paths, || ()).unwrap()), (added, Vec::new()));
    }
}

#[test]
fn it_does_not_vouch_for_what_has_failed_here() {
    let (store, mut bytes) = (Temporary::new(), Vec::new());
    let result = Text::new("result", b"passed".into(), [].into()).unwrap();
    let key = Text::new("test.drv", b"".into(), [].into()).unwrap();
    store.add_texts([&result]).unwrap();
    store.add_realisation(key.path(), &[("out".into(), result.path().clone())].into()).unwrap();
    store.export(&[result.path().clone()], &mut bytes).unwrap();
    for has_failed in [false, true] {
        let other = Temporary::new();
        has_failed.then(|| other.revoke(key.path()).unwrap());
        other.import(&bytes[..]).unwrap();
        assert_eq!(other.realisation(key.path()).unwrap().is_some(), !has_failed);
    }
}
