//! Tests of moving objects between stores. An export that was tampered with must add nothing to the
//! store, and must write nothing outside it.

use std::fs;
use std::io::Read;

use proptest::prelude::*;
use proptest::sample::Index;
use store_core::{ClaimedInfo, HashedFiles, Store, TextObject, transfer};

use crate::{TemporaryStore, assert_undamaged};

/// The name and the contents of each member of a tar archive.
type Members = Vec<(String, Vec<u8>)>;

/// Returns the members of a valid export: the version, the records of a tree and of a text that
/// refers to the tree, and their two blobs.
fn members() -> Members {
    let store = TemporaryStore::new();
    let directory = store.scratch().unwrap();
    fs::create_dir(directory.join("sub")).unwrap();
    fs::write(directory.join("sub/AAAA"), "contents").unwrap();
    let tree =
        store.add_source("tree", HashedFiles::read(directory.path(), None).unwrap()).unwrap();
    let user = TextObject::new(&"u".repeat(150), b"text".into(), [tree].into()).unwrap();
    store.add_texts([&user]).unwrap();
    let mut bytes = Vec::new();
    transfer::export(&store, &[user.path().clone()], &mut bytes).unwrap();
    let mut archive = tar::Archive::new(zstd::Decoder::new(&bytes[..]).unwrap());
    let members = archive.entries().unwrap().map(|member| {
        let mut member = member.unwrap();
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes).unwrap();
        (member.path().unwrap().display().to_string(), bytes)
    });
    members.collect()
}

/// Imports an archive of `members`, and returns the number of objects that were added.
fn import(store: &Store, members: &Members) -> store_core::Result<usize> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        // The name is written directly, because the library refuses names that contain `..`.
        let name = &name.as_bytes()[..name.len().min(100)];
        header.as_old_mut().name[..name.len()].copy_from_slice(name);
        header.set_cksum();
        archive.append(&header, &bytes[..]).unwrap();
    }
    let bytes = zstd::encode_all(&archive.into_inner().unwrap()[..], 1).unwrap();
    transfer::import(store, &bytes[..]).map(|imported| imported.added)
}

fn replace(bytes: &mut Vec<u8>, from: &[u8], to: &[u8]) {
    let start = bytes.windows(from.len()).position(|window| window == from).unwrap();
    bytes.splice(start..start + from.len(), to.iter().copied());
}

#[test]
fn each_kind_of_corruption_has_its_own_error() {
    type Corruption = fn(&mut Members);
    let corruptions: [(Corruption, &str); 10] = [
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
                );
            },
            "past the limit",
        ),
    ];
    let store = TemporaryStore::new();
    let valid = members();
    for (corrupt, expected) in corruptions {
        let mut members = valid.clone();
        corrupt(&mut members);
        let error = import(&store, &members).expect_err(expected);
        assert!(error.message.contains(expected), "{expected}: {error}");
        assert_eq!(store.paths().unwrap(), []);
    }
    assert_eq!(import(&store, &valid).unwrap(), 2);
}

proptest! {
    #![proptest_config(crate::fixed_seed(100))]

    #[test]
    fn an_accepted_export_leaves_an_undamaged_store(member: Index, offset: Index, byte: u8) {
        static MEMBERS: std::sync::LazyLock<Members> = std::sync::LazyLock::new(members);
        let store = TemporaryStore::new();
        let mut members = MEMBERS.clone();
        let (_, contents) = member.get_mut(&mut members);
        *offset.get_mut(contents) = byte;
        let added = import(&store, &members).unwrap_or(0);
        prop_assert_eq!(store.paths().unwrap().len(), added);
        assert_undamaged(&store);
    }
}

#[test]
fn an_import_skips_the_realisation_of_a_revoked_key() {
    let store = TemporaryStore::new();
    let mut bytes = Vec::new();
    let result = TextObject::new("result", b"passed".into(), [].into()).unwrap();
    let key = TextObject::new("test.drv", b"".into(), [].into()).unwrap();
    store.add_texts([&result]).unwrap();
    store.cache().add_object(key.path(), result.path()).unwrap();
    transfer::export(&store, &[result.path().clone()], &mut bytes).unwrap();
    for is_revoked in [false, true] {
        let other = TemporaryStore::new();
        if is_revoked {
            other.cache().revoke(key.path()).unwrap();
        }
        transfer::import(&other, &bytes[..]).unwrap();
        assert_eq!(other.cache().realisation(key.path()).unwrap().is_some(), !is_revoked);
    }
}

#[test]
fn a_nar_is_accepted_only_if_it_matches_its_claimed_metadata() {
    let sender = TemporaryStore::new();
    let directory = sender.scratch().unwrap();
    fs::create_dir_all(directory.join("a/b")).unwrap();
    fs::write(directory.join("a/file"), "contents").unwrap();
    std::os::unix::fs::symlink("a/file", directory.join("link")).unwrap();
    let path =
        sender.add_source("tree", HashedFiles::read(directory.path(), None).unwrap()).unwrap();
    let claim = ClaimedInfo::of(sender.info(&path).unwrap()).unwrap();
    let mut nar = Vec::new();
    transfer::write_nar(&sender, &path, &mut nar).unwrap();

    let receiver = TemporaryStore::new();
    let mut modified = nar.clone();
    replace(&mut modified, b"link", b"mink");
    for (bytes, expected) in [
        (&nar[..nar.len() - 1], "cut off"),
        (&[&nar[..], b"x"].concat(), "longer than"),
        (&modified, "does not have the hash"),
    ] {
        let error = transfer::unpack_nar(&receiver, &claim, bytes).err().unwrap();
        assert!(error.message.contains(expected), "{error}");
    }
    let unpacked = transfer::unpack_nar(&receiver, &claim, &nar[..]).unwrap();
    transfer::register_unpacked(&receiver, vec![unpacked]).unwrap();
    assert_eq!(receiver.tree(&path).unwrap(), sender.tree(&path).unwrap());
    assert_undamaged(&receiver);
}
