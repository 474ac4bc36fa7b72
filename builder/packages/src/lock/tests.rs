//! Tests of reading, validating and writing lock files.

use std::fs;

use super::*;
use crate::debian::control::ControlFile;

/// A lock file of each format version, starting at 1. Each uses the keys that its version introduced:
/// local packages in 2, third-party repositories in 3, source packages in 4, Python in 5, and dates in 6.
const SAMPLES: [&str; 6] = [
    include_str!("samples/version-1.toml"),
    include_str!("samples/version-2.toml"),
    include_str!("samples/version-3.toml"),
    include_str!("samples/version-4.toml"),
    include_str!("samples/version-5.toml"),
    include_str!("samples/version-6.toml"),
];

fn request(names: &[&str]) -> InstallRequest {
    InstallRequest {
        names: names.iter().map(|name| name.to_string()).collect(),
        ..InstallRequest::default()
    }
}

/// Returns the names of the packages that are pinned for `request`, separated by spaces.
fn pinned_names(lock_file: &LockFile, request: &InstallRequest) -> Option<String> {
    Some(Vec::from_iter(lock_file.pinned_packages(request)?.into_keys()).join(" "))
}

#[test]
fn every_format_version_is_read_without_loss() {
    for (version, text) in (OLDEST_VERSION..=CURRENT_VERSION).zip(SAMPLES) {
        let lock_file = LockFile::parse(text.as_bytes()).unwrap();
        assert_eq!(lock_file.version, version);
        assert_eq!(lock_file.to_toml(), text);
        assert_eq!(pinned_names(&lock_file, &request(&["curl"])).unwrap(), "apt curl dash");
    }
}

#[test]
fn a_file_is_rewritten_only_if_a_pin_changes_and_then_in_the_current_version() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store.lock");
    for sample in SAMPLES {
        let original = format!("# A rewrite would lose this comment.\n{sample}");
        fs::write(&path, &original).unwrap();
        let on_disk = LockFile::read(&path).unwrap();

        // `store lock --update` collects the same pins in a new value, which has another version.
        let mut updated = LockFile { version: LockFile::default().version, ..on_disk.clone() };
        updated.write_if_changed(&on_disk, &path).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), original);
        assert_eq!(updated, on_disk);

        updated.packages.get_mut("curl").unwrap().version = "4".into();
        updated.write_if_changed(&on_disk, &path).unwrap();
        assert_eq!(updated.version, CURRENT_VERSION);
        assert_eq!(LockFile::read(&path).unwrap(), updated);
        assert_eq!(changes::LockChanges::between(&on_disk, &updated).lines(), ["curl 1:2~3 -> 4"]);
    }
}

#[test]
fn only_a_changed_or_undated_package_gets_a_new_date() {
    let old_text = SAMPLES[5];
    let old = LockFile::parse(old_text.as_bytes()).unwrap();
    let new_text = old_text.replace("20260131T", "20260606T").replace("dash.deb", "dash2.deb");
    let mut new = LockFile::parse(new_text.as_bytes()).unwrap();
    new.keep_dates_of(&old);
    let date_of = |lock_file: &LockFile, name| lock_file.packages[name].date.unwrap().to_string();
    assert_eq!(date_of(&new, "curl"), "20260131T084500Z");
    assert_eq!(date_of(&new, "dash"), "20260606T084500Z");
    assert_eq!(new.sources, old.sources);

    let mut undated = LockFile::parse(SAMPLES[4].as_bytes()).unwrap();
    undated.add_missing_dates(|name, _| old.packages.get(name).cloned());
    assert_eq!(undated.packages, old.packages);
}

#[test]
fn a_pin_is_marked_own_keyring_until_debians_keys_have_vouched_for_it() {
    let parse = |text: &str| LockFile::parse(text.as_bytes()).unwrap();
    let unmarked = parse(SAMPLES[5]);
    let marked = parse(&SAMPLES[5].replace("\ndate = ", "\nown-keyring = true\ndate = "));
    assert!(marked.packages["curl"].own_keyring && marked.sources["curl"].own_keyring);
    assert_eq!(parse(&marked.to_toml()), marked);
    assert!(!unmarked.to_toml().contains("own-keyring"));

    for (old, new, expected) in [
        (&marked, &marked, &marked),
        (&marked, &unmarked, &unmarked),
        (&unmarked, &marked, &unmarked),
    ] {
        let mut updated = new.clone();
        updated.keep_dates_of(old);
        assert_eq!(&updated, expected);
    }

    let mut undated = parse(SAMPLES[4]);
    undated.add_missing_dates(|name, _| marked.packages.get(name).cloned());
    assert_eq!(undated.packages, marked.packages);
}

#[test]
fn a_date_needs_its_archive_and_the_exact_format() {
    for (from, to, expected) in [
        ("archive = \"debian\"\n", "", "has an invalid 'date'"),
        ("20260131T084500Z", "../x", "'../x' is not a time"),
        ("\"debian\"", "\"https://host\"", "expected `debian` or `debian-security`"),
    ] {
        let error = LockFile::parse(SAMPLES[5].replace(from, to).as_bytes()).unwrap_err();
        assert!(error.message.contains(expected), "{error}");
    }
}

#[test]
fn a_set_is_found_whatever_the_line_endings_or_byte_order_mark() {
    let sample = SAMPLES[0];
    for text in [sample.to_owned(), sample.replace('\n', "\r\n"), format!("\u{feff}{sample}")] {
        let lock_file = LockFile::parse(text.as_bytes()).unwrap();
        assert_eq!(pinned_names(&lock_file, &request(&["dash"])).unwrap(), "apt dash");
        assert_eq!(pinned_names(&lock_file, &request(&["curl", "dash"])).unwrap(), "apt curl dash");
        assert_eq!(pinned_names(&lock_file, &request(&["curl", "jq"])), None);
    }
}

#[test]
fn a_local_package_matches_its_set_at_any_version_with_the_same_dependencies() {
    let lock_file = LockFile::parse(SAMPLES[1].as_bytes()).unwrap();
    let pinned_with_dependencies = |depends: &str| {
        let text = format!("Package: mine\nVersion: 2\nArchitecture: all\nDepends: {depends}");
        let local = [ControlFile::parse(&text).unwrap()].into();
        pinned_names(&lock_file, &InstallRequest { local, ..request(&["mine"]) })
    };
    assert_eq!(pinned_with_dependencies("curl").unwrap(), "apt curl dash");
    assert_eq!(pinned_with_dependencies("curl, jq"), None);
}

#[test]
fn the_error_for_a_damaged_file_says_what_is_wrong() {
    let cases = [
        ("version = 1", "version = 99\nnovelty = 1", "it has version 99"),
        ("trixie", "forky", "it is for Debian 'forky'"),
        ("[[sets]]\nwanted = []", "<<<<<<< HEAD\n[[sets]]\nwanted = []", "line 5"),
        ("pool/main/c/curl", "../curl", "'curl' has an invalid 'file'"),
        ("x | y", "x\\nPackage: y", "'curl' has an invalid 'depends'"),
        ("[packages.dash]", "[packages.bash]", "a set has 'dash'"),
    ];
    for (from, to, expected) in cases {
        let error = LockFile::parse(SAMPLES[0].replace(from, to).as_bytes()).unwrap_err();
        assert!(error.message.contains(expected), "{error}");
        assert_eq!(error.category, ErrorCategory::Input);
    }
}
