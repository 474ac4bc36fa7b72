//! Applies small layers, and checks the root file system that results.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use store_core::Store;

use super::*;

/// Makes a tar archive. The entries are separated by commas. Each is `DIRECTORY/`, `FILE`, `LINK -> TARGET`
/// for a symbolic link, or `LINK == TARGET` for a hard link. A file's contents are its name.
fn archive(entries: &str) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for entry in entries.split(", ").filter(|entry| !entry.is_empty()) {
        let (name, kind, target) = match entry.split(' ').collect::<Vec<_>>()[..] {
            [name, "->", target] => (name, EntryType::Symlink, target),
            [name, "==", target] => (name, EntryType::Link, target),
            _ if entry.ends_with('/') => (entry, EntryType::Directory, ""),
            _ => (entry, EntryType::Regular, ""),
        };
        let contents = if kind == EntryType::Regular { name } else { "" };
        let mut header = header(kind, contents.len() as u64);
        // The library's own setters refuse the names that these tests need.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_cksum();
        builder.append(&header, contents.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn header(kind: EntryType, size: u64) -> tar::Header {
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o4750);
    header.set_uid(7);
    header.set_gid(8);
    header
}

/// Applies each of `layers` to the result of the previous one. `diff_id_of` gives a layer's expected hash.
fn apply_with(layers: &[Vec<u8>], diff_id_of: fn(&[u8]) -> Sha256) -> Result<RootfsEntries> {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory.path().join("store")).unwrap();
    let mut entries = RootfsEntries::new();
    for bytes in layers {
        let mut layer = NewLayer::new(None, entries, store.scratch()?);
        layer.apply_stored(
            Read::take(&bytes[..], bytes.len() as u64),
            None,
            &diff_id_of(bytes),
            || Ok(()),
        )?;
        entries = layer.tree.into_entries();
    }
    Ok(entries)
}

fn apply(layers: &[Vec<u8>]) -> Result<RootfsEntries> {
    apply_with(layers, Sha256::of)
}

/// Checks the entries that the layers leave, in the notation of [`archive`], or else the error message.
#[track_caller]
fn check(layers: &[&str], expected: &str) {
    let describe = |(path, (kind, attributes)): (BString, (EntryKind, FileAttributes))| match (
        kind,
        attributes.hard_link,
    ) {
        (_, Some(first_name)) => format!("{path} == {first_name}"),
        (EntryKind::Directory(_), _) => format!("{path}/"),
        (EntryKind::Symlink(target), _) => format!("{path} -> {target}"),
        (EntryKind::File { .. }, _) => path.to_string(),
    };
    let actual = match apply(&Vec::from_iter(layers.iter().copied().map(archive))) {
        Ok(entries) => Vec::from_iter(entries.into_iter().skip(1).map(describe)).join(", "),
        Err(error) => error.message,
    };
    assert_eq!(actual, expected);
}

#[test]
fn a_whiteout_removes_only_what_the_lower_layers_have() {
    check(&["a/b/c, a-b, d", ".wh.a"], "a-b, d");
    check(&["a/old", "a/new, .wh.a"], "a/, a/new");
    check(&["a", ".wh.a, a/b"], "a/, a/b");
    check(&["a", ".wh.absent, .wh."], "a");
}

#[test]
fn an_opaque_whiteout_applies_first_wherever_it_stands() {
    for upper in ["a/.wh..wh..opq, a/b/new", "a/b/new, a/.wh..wh..opq"] {
        check(&["a/b/old, a/old, other", upper], "a/, a/b/, a/b/new, other");
    }
    check(&["a/b", "c, .wh..wh..opq"], "c");
}

#[test]
fn an_entry_replaces_one_of_another_kind() {
    check(&["a/b, c, d -> a", "a, c/, d/"], "a, c/, d/");
    check(&["a/b", "a/"], "a/, a/b");
    check(&["a", "a/b"], "'a/b' is inside 'a', which is not a directory");
}

#[test]
fn hard_links_reach_into_lower_layers_and_outlast_their_first_name() {
    check(&["b", "a == b, c == ./b"], "a, b == a, c == a");
    check(&["a, b == a, c == a", ".wh.a"], "b, c == b");
    check(&["a, b == a, c == a", "a"], "a, b, c == b");
    check(&["a == b"], "'a' is a hard link to 'b', which is not an earlier file");
}

#[test]
fn no_name_and_no_link_leads_out_of_the_root() {
    check(&["usr/lib/, lib -> usr/lib", "lib/a"], "lib -> usr/lib, usr/, usr/lib/, usr/lib/a");
    check(&["up -> ../../etc, up/a"], "etc/, etc/a, up -> ../../etc");
    check(&["d/abs -> /etc, d/abs/a"], "d/, d/abs -> /etc, etc/, etc/a");
    check(&["a/../../b"], "'a/../../b' leads out of the root");
    check(&["a == ../b"], "'../b' leads out of the root");
    check(&["a -> a, a/b"], "'a/b' leads through too many symbolic links");
}

#[test]
fn owners_modes_and_a_capability_with_a_newline_are_kept() {
    let capability = b"\x01\0\0\x02\n\n\0\0";
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_pax_extensions([("SCHILY.xattr.security.capability", &capability[..])]).unwrap();
    builder.append_data(&mut header(EntryType::Regular, 0), "ping", io::empty()).unwrap();
    builder.append_data(&mut header(EntryType::Regular, 0), "plain", io::empty()).unwrap();
    let entries = apply(&[builder.into_inner().unwrap()]).unwrap();
    let expected = FileAttributes {
        mode: 0o4750,
        uid: 7,
        gid: 8,
        capability: Some(capability.into()),
        hard_link: None,
    };
    assert_eq!(entries[b"ping".as_bstr()].1, expected);
    assert_eq!(entries[b"plain".as_bstr()].1.capability, None);
}

#[test]
fn a_wrong_digest_a_short_file_and_a_huge_file_are_refused() {
    let message = |result: Result<RootfsEntries>| result.unwrap_err().message;
    assert!(
        message(apply_with(&[archive("a")], |_| Sha256::of(b"")))
            .starts_with("the digest is wrong")
    );
    assert!(message(apply(&[archive("abc")[..513].into()])).contains("damaged"));
    let mut huge = header(EntryType::Regular, 2 << 30);
    huge.set_path("huge").unwrap();
    huge.set_cksum();
    assert!(
        message(apply(&[huge.as_bytes().into()]))
            .starts_with("it expands past its limit of 1024 MiB")
    );
    let compressed = zstd::encode_all(&archive("a")[..], 1).unwrap();
    assert!(apply_with(std::slice::from_ref(&compressed), |_| Sha256::of(&archive("a"))).is_ok());
    assert!(message(apply(&[compressed[..compressed.len() - 4].into()])).contains("damaged"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 100, ..ProptestConfig::default()
    })]

    #[test]
    fn every_entry_ends_up_inside_a_directory_and_every_hard_link_has_its_file(
        layers in prop::collection::vec("(([ab]/){0,2}([ab]/?|\\.wh\\.[ab]|\\.wh\\.\\.wh\\.\\.opq|[ab] (->|==) (/|\\.\\./)?[ab]), ){0,5}", 1..4)
    ) {
        if let Ok(entries) = apply(&Vec::from_iter(layers.iter().map(|layer| archive(layer)))) {
            for (path, (kind, attributes)) in &entries {
                prop_assert!(entries[file_tree::parent(path.as_bstr())].0.is_directory());
                prop_assert!(attributes.hard_link.as_ref().is_none_or(|first| entries[first].0 == *kind));
            }
        }
    }
}
