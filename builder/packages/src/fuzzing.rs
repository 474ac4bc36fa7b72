//! Entry points through which `tests/fuzz` fuzzes this crate's parsers.
//!
//! Each target panics if an invariant is broken, and returns whether the input was accepted.

use store_builder::fuzzing::check_confined;

use crate::debian::control::ControlFile;
use crate::debian::deb_file;
use crate::debian::package::BinaryPackage;
use crate::lock::LockFile;

/// Reads a `.deb` file in three ways, and checks that unpacking it writes nothing outside the target.
pub fn deb(bytes: &[u8]) -> bool {
    check_confined(bytes, |file, target| {
        let is_valid = deb_file::validate(file).is_ok();
        let has_control_file = deb_file::read_control_file(file).is_ok();
        let is_extracted = deb_file::extract_all(&[file.to_owned()], target).is_ok();
        is_valid && has_control_file && is_extracted
    })
}

/// Parses a package's control file, and checks that the stanza written for apt says the same.
pub fn control(bytes: &[u8]) -> bool {
    let Ok((name, control)) = ControlFile::parse(&String::from_utf8_lossy(bytes)) else {
        return false;
    };
    assert_eq!(ControlFile::parse(&control.stanza(&name)), Ok((name, control)));
    true
}

/// Parses a list of packages, and checks that each valid package gives one stanza for apt.
pub fn apt(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let mut is_accepted = false;
    for (_, package) in BinaryPackage::parse_all(&text) {
        if package.invalid_field().is_none() {
            // An empty line would start a second stanza.
            assert!(!package.stanza("a").trim_end().contains("\n\n"));
            is_accepted = true;
        }
    }
    is_accepted
}

/// Parses a `store.lock`, looks up each set of Debian packages that it pins, and checks that the file
/// survives being written and read.
pub fn lock(bytes: &[u8]) -> bool {
    let Ok(lock_file) = LockFile::parse(bytes) else { return false };
    for request in lock_file.requests() {
        lock_file.pinned_packages(&request);
    }
    let written = lock_file.to_toml();
    let read_back = LockFile::parse(written.as_bytes()).expect("a written lock file can be read");
    assert_eq!(read_back.to_toml(), written);
    true
}

/// Applies a tar archive as the layer of a container image, twice, so that it also meets its own files.
pub fn image_layer(bytes: &[u8]) -> bool {
    let directory = tempfile::tempdir().expect("a temporary directory can be created");
    let store =
        store_core::Store::open(&directory.path().join("store")).expect("a store can be created");
    crate::image::apply_twice(&store, bytes).is_ok()
}
