//! What a command that inspects is asked about: objects, by any of their paths.

use std::path::{Path, PathBuf};

use store_core::{Error, Store, StorePath};

use crate::failure::Result;

pub(crate) fn objects(store: &Store, paths: &[PathBuf]) -> Result<Vec<StorePath>> {
    paths.iter().map(|path| object(store, path)).collect()
}

/// The object that a logical path, a real path or a link is in or leads to.
pub(crate) fn object(store: &Store, path: &Path) -> Result<StorePath> {
    let bare = || StorePath::from_basename(path.as_os_str().as_encoded_bytes()).ok();
    store.object_at(path).or_else(bare).ok_or_else(|| {
        Error::input(format!("{} is not in the store", path.display()))
            .hint("give a path in the store, or a link such as `result`")
            .into()
    })
}
