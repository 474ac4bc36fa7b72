//! The Nix library that the binary carries.

use std::path::Path;

use include_dir::{Dir, DirEntry, include_dir};

/// Where the library's files seem to be. Messages call it `<store>`.
pub(crate) const FOLDER: &str = "/<store>";

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/lib");
static TOP: DirEntry<'_> = DirEntry::Dir(Dir::new("", FILES.entries()));

/// `None` for a path outside the library, and `Some(None)` for one inside that does not exist.
pub(crate) fn entry(path: &Path) -> Option<Option<&'static DirEntry<'static>>> {
    let inside = path.strip_prefix(FOLDER).ok()?;
    Some(if inside == Path::new("") { Some(&TOP) } else { FILES.get_entry(inside) })
}

/// The spec that `store init` writes.
pub(crate) fn template() -> &'static [u8] {
    FILES.get_file("templates/default.nix").expect("the library has it").contents()
}
