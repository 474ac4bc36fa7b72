//! Entry points through which `tests/fuzz` fuzzes this crate's archive readers.
//!
//! Each target panics if an invariant is broken, and returns whether the input was accepted.

use std::fs;
use std::path::Path;

use store_core::{HashedFiles, files};

use crate::fetch::tree_writer::TreeWriter;
use crate::fetch::{archive, nar};

/// Unpacks a NAR, and checks that the result can be added to a store.
pub fn nar(bytes: &[u8]) -> bool {
    check_confined(bytes, |_, target| {
        let is_accepted = nar::unpack(bytes, &mut TreeWriter::new(target, 1 << 20)).is_ok();
        assert!(!is_accepted || HashedFiles::read(target, None).is_ok());
        is_accepted
    })
}

/// Unpacks a zip archive, or a tar archive with any compression.
pub fn archive(bytes: &[u8]) -> bool {
    check_confined(bytes, |file, target| archive::unpack(file, target).is_ok())
}

/// Calls `unpack` with a file that holds `bytes` and with a target path, and returns its result. Panics
/// if `unpack` has created anything in the directories above the target.
pub fn check_confined(bytes: &[u8], unpack: impl FnOnce(&Path, &Path) -> bool) -> bool {
    let directory = tempfile::tempdir().expect("a temporary directory can be created");
    let file = directory.path().join("input");
    let parent = directory.path().join("a/b/c");
    let target = parent.join("target");
    fs::create_dir_all(&parent).expect("the temporary directory is writable");
    fs::write(&file, bytes).expect("the temporary directory is writable");
    let is_accepted = unpack(&file, &target);
    files::remove(&target).expect("the target can be removed");
    files::remove(&file).expect("the input can be removed");
    // `remove_dir` fails unless the directory is empty.
    for ancestor in parent.ancestors().take(4) {
        fs::remove_dir(ancestor).expect("nothing was written outside the target");
    }
    is_accepted
}
