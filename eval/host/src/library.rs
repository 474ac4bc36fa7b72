//! The Nix library in `lib/`, which is embedded in the binary. It defines `pkgs`, `lib` and the
//! options with which a test configures its machines.

use std::path::Path;

use include_dir::{Dir, DirEntry, include_dir};

/// The virtual directory in which the evaluator sees the library. Error messages call it `<store>`.
pub const DIRECTORY: &str = "/<store>";

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../lib");
static TOP_DIRECTORY: DirEntry<'_> = DirEntry::Dir(Dir::new("", FILES.entries()));

/// Returns whether `path` is in the library's virtual directory. The file need not exist.
pub(crate) fn contains(path: &Path) -> bool {
    path.starts_with(DIRECTORY)
}

/// Returns the library's file or directory at `path`, which starts with [`DIRECTORY`].
pub(crate) fn entry(path: &Path) -> Option<&'static DirEntry<'static>> {
    let relative = path.strip_prefix(DIRECTORY).ok()?;
    if relative == Path::new("") { Some(&TOP_DIRECTORY) } else { FILES.get_entry(relative) }
}

/// Returns the example test that `store init` writes.
pub fn template() -> &'static [u8] {
    FILES.get_file("templates/default.nix").expect("the library has a template").contents()
}
