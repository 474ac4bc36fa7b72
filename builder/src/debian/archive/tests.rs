use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use tar::EntryType::{Directory, GNUSparse, Link, Regular, Symlink};
use tempfile::TempDir;

use super::*;

const CONTROL_FILE: &str = "Package: a\nVersion: 1\nArchitecture: all\n";

/// A kind, a name, and contents or the target of a link.
type Entry<'a> = (tar::EntryType, &'a str, &'a str);

/// Names go in as they are: the crate's own setters refuse the bad ones.
fn tar(entries: &[Entry]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        let (contents, target) = if kind == Regular { (text, "") } else { ("", text) };
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o555);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        archive.append(&header, contents.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn package(name: &str, data: &[u8]) -> Vec<u8> {
    let control = tar(&[(Regular, "./control", CONTROL_FILE)]);
    let mut archive = ar::Builder::new(Vec::new());
    for (name, bytes) in [(VERSION, &b"2.0\n"[..]), (CONTROL, &control), ("_x", b"x"), (name, data)]
    {
        archive.append(&ar::Header::new(name.into(), bytes.len() as u64), bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

fn saved(bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let deb = folder.path().join("a.deb");
    fs::write(&deb, bytes).unwrap();
    (folder, deb)
}

#[test]
fn a_repacked_package_has_the_same_files() {
    let data = tar(&[(Directory, "./d/", ""), (Regular, "./d/f", "text"), (Link, "./g", "./d/f")]);
    let (folder, deb) = saved(&package("data.tar.zst", &zstd::encode_all(&*data, 1).unwrap()));
    let [again, top] = ["again.deb", "top"].map(|name| folder.path().join(name));
    check(&deb).unwrap();
    repack(&deb, &again).unwrap();
    assert_eq!(control(&again).unwrap(), CONTROL_FILE);
    extract_all(&[again], &top).unwrap();
    assert_eq!(fs::read_to_string(top.join("g")).unwrap(), "text");
}

#[test]
fn nothing_outside_the_target_is_touched() {
    let outside = TempDir::new().unwrap();
    let (away, file) = (outside.path().to_str().unwrap(), outside.path().join("file"));
    let absolute = file.to_str().unwrap();
    let climbing = format!("../../{}/file", outside.path().file_name().unwrap().display());
    fs::write(&file, "mine").unwrap();
    let state = || {
        let modes = [outside.path(), &file].map(|path| path.metadata().unwrap().mode());
        let count = fs::read_dir(away).unwrap().count();
        (modes, count, fs::read(&file).unwrap(), file.metadata().unwrap().nlink())
    };
    let before = state();
    let cases: [&[Entry]; 8] = [
        &[(Regular, &climbing, "x")],
        &[(Regular, absolute, "x")],
        &[(Symlink, "a", away), (Regular, "a/file", "x")],
        &[(Symlink, "a", away), (Regular, "a/new/file", "x")],
        &[(Symlink, "a", absolute), (Regular, "a", "x")],
        &[(Symlink, "a", away), (Directory, "a/.", ""), (Directory, "./a/", "")],
        &[(Link, "a", absolute)],
        &[(Symlink, "a", away), (Link, "b", "a/file")],
    ];
    for entries in cases {
        let (folder, deb) = saved(&package(DATA, &tar(entries)));
        let _ = extract_all(&[deb], &folder.path().join("top"));
        assert_eq!(state(), before, "{entries:?}");
    }
}

#[test]
fn what_is_wrong_is_named() {
    let good = package(DATA, &tar(&[(Regular, "a", "x")]));
    let mut flipped = zstd::Encoder::new(Vec::new(), 1).unwrap();
    flipped.include_checksum(true).unwrap();
    flipped.write_all(&tar(&[(Regular, "a", "x")])).unwrap();
    let mut flipped = flipped.finish().unwrap();
    *flipped.last_mut().unwrap() ^= 1;
    let cases = [
        (b"<html>".to_vec(), "it does not start like one"),
        (good[..good.len() - 1].to_vec(), "it is cut short"),
        (good[..72].to_vec(), "it has no control.tar"),
        (package("other.tar", b""), "it has 'other.tar' in the place of data.tar"),
        (package("data.tar.rar", b""), "its compression (.rar) is not supported"),
        (package("data.tar.zst", &flipped), "checksum"),
        (package(DATA, &tar(&[(Regular, "a/../../b", "")])), "'a/../../b' leads out of it"),
        (package(DATA, &tar(&[(GNUSparse, "a", "")])), "it holds a sparse file"),
    ];
    for (bytes, expected) in cases {
        let error = check(&saved(&bytes).1).unwrap_err();
        assert!(error.message.contains(expected), "{error}");
    }
}

#[test]
fn a_bomb_is_stopped() {
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(4 << 30);
    header.set_cksum();
    let [start, zeros] = [&header.as_bytes()[..], &vec![0; 16 << 20]]
        .map(|bytes| zstd::encode_all(bytes, 1).unwrap());
    let (_folder, deb) = saved(&package("data.tar.zst", &[start, zeros.repeat(256)].concat()));
    let error = check(&deb).unwrap_err();
    assert!(error.message.contains("it expands past its limit"), "{error}");

    let (_folder, deb) = saved(&package(DATA, &tar(&[(Regular, "empty", ""); 300])));
    let error = check_within(&deb, &Budget { limit: 1 << 20, used: Cell::new(0) }).unwrap_err();
    assert_eq!(error.to_string(), "it expands past its limit of 1 MiB");
}

proptest! {
    #[test]
    fn what_passes_the_check_can_be_repacked(changes: [(prop::sample::Index, u8); 3]) {
        let mut bytes = package(DATA, &tar(&[(Directory, "d", ""), (Regular, "d/f", "text")]));
        for (index, byte) in changes {
            *index.get_mut(&mut bytes) = byte;
        }
        let (folder, deb) = saved(&bytes);
        let repacked = repack(&deb, &folder.path().join("again.deb"));
        prop_assert!(check(&deb).is_err() || repacked.is_ok());
    }
}
