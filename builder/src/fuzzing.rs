//! This crate's parsers, for `tests/fuzz/`. Each checks what must hold, and says whether it took the input.

use std::fs;
use std::path::Path;

use store_core::{Source, files};

use crate::debian::{archive as deb, control::Control, lock::Lock, mirrors, package::Package};
use crate::fetch::layout::Layout;
use crate::fetch::{archive, nar};

pub fn nar(bytes: &[u8]) -> bool {
    contained(bytes, |_, target| {
        let is_taken = nar::unpack(bytes, &mut Layout::new(target, 1 << 20)).is_ok();
        assert!(!is_taken || Source::read(target, None).is_ok());
        is_taken
    })
}

/// Tar, with any compression, and zip.
pub fn archive(bytes: &[u8]) -> bool {
    contained(bytes, |file, target| archive::unpack(file, target).is_ok())
}

pub fn deb(bytes: &[u8]) -> bool {
    contained(bytes, |file, target| {
        let is_taken = deb::check(file).is_ok() & deb::control(file).is_ok();
        is_taken & deb::extract_all(&[file.to_owned()], target).is_ok()
    })
}

pub fn control(bytes: &[u8]) -> bool {
    let Ok((name, control)) = Control::parse(&String::from_utf8_lossy(bytes)) else { return false };
    assert_eq!(Control::parse(&control.stanza(&name)), Ok((name, control)));
    true
}

/// Its index of packages, and its list of sources.
pub fn apt(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let valid = Package::parse_all(&text).filter(|(_, package)| package.invalid_field().is_none());
    let valid = valid.inspect(|(_, it)| assert!(!it.stanza("a").trim_end().contains("\n\n")));
    let mirrors = mirrors::from_sources(&text);
    mirrors.iter().for_each(|mirror| drop(mirror.redact(&text)));
    valid.count() + mirrors.len() > 0
}

pub fn lock(bytes: &[u8]) -> bool {
    let Ok(lock) = Lock::parse(bytes) else { return false };
    lock.requests().for_each(|request| drop(lock.installs(&request)));
    assert_eq!(
        Lock::parse(lock.text().as_bytes()).map(|again| again.text()).ok(),
        Some(lock.text())
    );
    true
}

/// Gives `unpack` a file with the bytes and a target, and checks that it wrote nowhere else nearby.
fn contained(bytes: &[u8], unpack: impl FnOnce(&Path, &Path) -> bool) -> bool {
    let top = tempfile::tempdir().expect("there is a folder for temporary files");
    let (file, inner) = (top.path().join("input"), top.path().join("a/b/c"));
    fs::create_dir_all(&inner).and_then(|()| fs::write(&file, bytes)).expect("the folder is ours");
    let is_taken = unpack(&file, &inner.join("target"));
    files::remove(&inner.join("target"))
        .and_then(|()| files::remove(&file))
        .expect("they are ours");
    inner
        .ancestors()
        .take(4)
        .for_each(|it| fs::remove_dir(it).expect("nothing was written outside"));
    is_taken
}
