//! Tests of reading `.deb` files, including malformed and malicious ones.

use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use tar::EntryType::{Directory, GNUSparse, Link, Regular, Symlink};
use tempfile::TempDir;

use super::*;

const CONTROL_FILE: &str = "Package: a\nVersion: 1\nArchitecture: all\n";

/// An entry of a tar archive: its type, its name, and its contents or the target of its link.
type TarEntry<'a> = (tar::EntryType, &'a str, &'a str);

/// Creates a tar archive. The names are written directly, because the crate's setters refuse unsafe ones.
fn tar(entries: &[TarEntry]) -> Vec<u8> {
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

/// Creates a `.deb` file whose last member is called `name` and holds `data`.
fn package(name: &str, data: &[u8]) -> Vec<u8> {
    let control = tar(&[(Regular, "./control", CONTROL_FILE)]);
    let mut archive = ar::Builder::new(Vec::new());
    for (name, bytes) in
        [(VERSION_MEMBER, &b"2.0\n"[..]), (CONTROL_MEMBER, &control), ("_x", b"x"), (name, data)]
    {
        archive.append(&ar::Header::new(name.into(), bytes.len() as u64), bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Writes a package to a new temporary directory, and returns that directory and the package's path.
fn write_temporary(bytes: &[u8]) -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let deb = directory.path().join("a.deb");
    fs::write(&deb, bytes).unwrap();
    (directory, deb)
}

#[test]
fn a_repacked_package_has_the_same_files() {
    let data = tar(&[(Directory, "./d/", ""), (Regular, "./d/f", "text"), (Link, "./g", "./d/f")]);
    let (directory, deb) =
        write_temporary(&package("data.tar.zst", &zstd::encode_all(&*data, 1).unwrap()));
    let [again, top] = ["again.deb", "top"].map(|name| directory.path().join(name));
    validate(&deb).unwrap();
    repack(&deb, &again).unwrap();
    assert_eq!(read_control_file(&again).unwrap(), CONTROL_FILE);
    extract_all(&[again], &top).unwrap();
    assert_eq!(fs::read_to_string(top.join("g")).unwrap(), "text");
}

#[test]
fn nothing_outside_the_target_is_touched() {
    let outside = TempDir::new().unwrap();
    let outside_path = outside.path().to_str().unwrap();
    let file = outside.path().join("file");
    let absolute = file.to_str().unwrap();
    let climbing = format!("../../{}/file", outside.path().file_name().unwrap().display());
    fs::write(&file, "mine").unwrap();
    let state = || {
        let modes = [outside.path(), &file].map(|path| path.metadata().unwrap().mode());
        let count = fs::read_dir(outside_path).unwrap().count();
        (modes, count, fs::read(&file).unwrap(), file.metadata().unwrap().nlink())
    };
    let before = state();
    let cases: [&[TarEntry]; 8] = [
        &[(Regular, &climbing, "x")],
        &[(Regular, absolute, "x")],
        &[(Symlink, "a", outside_path), (Regular, "a/file", "x")],
        &[(Symlink, "a", outside_path), (Regular, "a/new/file", "x")],
        &[(Symlink, "a", absolute), (Regular, "a", "x")],
        &[(Symlink, "a", outside_path), (Directory, "a/.", ""), (Directory, "./a/", "")],
        &[(Link, "a", absolute)],
        &[(Symlink, "a", outside_path), (Link, "b", "a/file")],
    ];
    for entries in cases {
        let (directory, deb) = write_temporary(&package(DATA_MEMBER, &tar(entries)));
        let _ = extract_all(&[deb], &directory.path().join("top"));
        assert_eq!(state(), before, "{entries:?}");
    }
}

#[test]
fn the_error_for_a_malformed_package_says_what_is_wrong() {
    let good = package(DATA_MEMBER, &tar(&[(Regular, "a", "x")]));
    let mut wrong_checksum = zstd::Encoder::new(Vec::new(), 1).unwrap();
    wrong_checksum.include_checksum(true).unwrap();
    wrong_checksum.write_all(&tar(&[(Regular, "a", "x")])).unwrap();
    let mut wrong_checksum = wrong_checksum.finish().unwrap();
    *wrong_checksum.last_mut().unwrap() ^= 1;
    let cases = [
        (b"<html>".to_vec(), "it does not start like one"),
        (good[..good.len() - 1].to_vec(), "it is cut short"),
        (good[..72].to_vec(), "it has no control.tar"),
        (package("other.tar", b""), "it has 'other.tar' in the place of data.tar"),
        (package("data.tar.rar", b""), "its compression (.rar) is not supported"),
        (package("data.tar.zst", &wrong_checksum), "checksum"),
        (package(DATA_MEMBER, &tar(&[(Regular, "a/../../b", "")])), "'a/../../b' leads out of it"),
        (package(DATA_MEMBER, &tar(&[(GNUSparse, "a", "")])), "it holds a sparse file"),
    ];
    for (bytes, expected) in cases {
        let error = validate(&write_temporary(&bytes).1).unwrap_err();
        assert!(error.message.contains(expected), "{error}");
    }
}

#[test]
fn a_decompression_bomb_is_rejected() {
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(4 << 30);
    header.set_cksum();
    let [start, zeros] = [&header.as_bytes()[..], &vec![0; 16 << 20]]
        .map(|bytes| zstd::encode_all(bytes, 1).unwrap());
    let (_directory, deb) =
        write_temporary(&package("data.tar.zst", &[start, zeros.repeat(256)].concat()));
    let error = validate(&deb).unwrap_err();
    assert!(error.message.contains("it expands past its limit"), "{error}");

    let (_directory, deb) =
        write_temporary(&package(DATA_MEMBER, &tar(&[(Regular, "empty", ""); 300])));
    let error =
        validate_within(&deb, &ExpansionBudget { limit: 1 << 20, used: Cell::new(0) }).unwrap_err();
    assert_eq!(error.to_string(), "it expands past its limit of 1 MiB");
}

proptest! {
    #[test]
    fn every_valid_package_can_be_repacked(changes: [(prop::sample::Index, u8); 3]) {
        let mut bytes = package(DATA_MEMBER, &tar(&[(Directory, "d", ""), (Regular, "d/f", "text")]));
        for (index, byte) in changes {
            *index.get_mut(&mut bytes) = byte;
        }
        let (directory, deb) = write_temporary(&bytes);
        let repacked = repack(&deb, &directory.path().join("again.deb"));
        prop_assert!(validate(&deb).is_err() || repacked.is_ok());
    }
}
