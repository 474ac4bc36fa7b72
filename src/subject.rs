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

/// Fails if writing to `file` would change the store, or replace a link that keeps an object.
pub(crate) fn check_output(store: &Store, file: &Path) -> Result {
    let real = file.canonicalize().or_else(|_| file.with_file_name(".").canonicalize());
    if real.is_ok_and(|real| real.starts_with(store.root())) {
        let problem = Error::input(format!("{} leads into the store", file.display()));
        return Err(problem.hint("-o names a file to write").into());
    }
    Ok(())
}

/// Their real paths, or as JSON both those and the logical ones.
pub(crate) fn print(store: &Store, objects: &[StorePath], json: bool) -> Result {
    let mut all = objects.iter().map(|object| (object, store.real_path(object)));
    if !json {
        return Ok(
            all.try_for_each(|(_, real)| crate::ui::print(real.as_os_str().as_encoded_bytes()))?
        );
    }
    let all = all.map(|(path, real)| serde_json::json!({ "path": path.to_string(), "realPath": real.to_string_lossy() }));
    Ok(crate::ui::print(serde_json::Value::from_iter(all).to_string())?)
}
