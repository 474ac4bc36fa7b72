//! Resolves the arguments that name store objects.
//!
//! A user can name an object by its logical path (`/nix/store/HASH-NAME`), by its real path in the store
//! directory, by `HASH-NAME` alone, or by a symbolic link such as `result`.

use std::path::{Path, PathBuf};

use store_core::{Error, Result, Store, StorePath};

/// Returns the object that `path` names, lies in or leads to. The object need not be in the store.
pub(crate) fn resolve_object(store: &Store, path: &Path) -> Result<StorePath> {
    let from_basename = || StorePath::from_basename(path.as_os_str().as_encoded_bytes()).ok();
    store.object_at(path).or_else(from_basename).ok_or_else(|| {
        Error::input(format!("{} is not in the store", path.display()))
            .hint("give a path in the store, or a link such as `result`")
    })
}

pub(crate) fn resolve_objects(store: &Store, paths: &[PathBuf]) -> Result<Vec<StorePath>> {
    paths.iter().map(|path| resolve_object(store, path)).collect()
}

/// Fails if writing to `file` would change the store, or would replace a link into the store, such
/// as `result`.
pub(crate) fn check_output_file(store: &Store, file: &Path) -> Result<()> {
    let real_path = file.canonicalize().or_else(|_| file.with_file_name(".").canonicalize());
    if real_path.is_ok_and(|real_path| real_path.starts_with(store.directory())) {
        return Err(Error::input(format!("{} leads into the store", file.display()))
            .hint("-o is the file to write; give a path outside the store"));
    }
    Ok(())
}
