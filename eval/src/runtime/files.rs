//! File access for the evaluator: resolving symbolic links, and the restrictions of pure mode. The
//! host, which is the program that embeds the evaluator, does the actual reading.
//!
//! A variable named `resolved` holds a path whose symbolic links have been followed, except perhaps
//! in its last component.

use std::cell::RefCell;
use std::os::unix::ffi::OsStringExt;

use bstr::ByteSlice;
use hashbrown::{HashMap, HashSet};
use store_core::{FileType, STORE_DIR, StorePath};

use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::path::{self, from_bytes, to_bytes};
use crate::value::{NixString, RawValue};

/// The most symbolic links that are followed in one path.
pub(super) const MAX_LINKS: usize = 1024;

/// Says whether to follow a symbolic link in the last component of a path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LastLink {
    Follow,
    Keep,
}

/// What the evaluator has learnt about files. The garbage collector does not scan these maps, so
/// every value in them must be kept alive with `RawValue::pin`.
#[derive(Default)]
pub(crate) struct FileCaches {
    /// The paths that are known to be directories, and not symbolic links.
    directories: RefCell<HashSet<Vec<u8>>>,
    /// The value or thunk of each imported path.
    pub(super) imports: RefCell<HashMap<Vec<u8>, RawValue>>,
    /// The store path of each source path that was copied to the store.
    pub(super) copies: RefCell<HashMap<Vec<u8>, NixString>>,
    /// The store objects that pure mode may read, because this evaluation has added, fetched or
    /// built them.
    pub(super) readable: RefCell<HashSet<StorePath>>,
}

pub(crate) fn read_file(interp: &Interpreter, path: &[u8]) -> Result<Vec<u8>> {
    let resolved = resolve_readable(interp, path, LastLink::Follow)?;
    match existing_type(interp, &resolved)? {
        FileType::Directory => bail!("cannot read '{}': it is a directory", path.as_bstr()),
        _ => interp.host.read_file(from_bytes(&resolved)).map_err(Error::from_host),
    }
}

/// Returns the type of a resolved path, without following a link in its last component.
pub(crate) fn file_type(interp: &Interpreter, resolved: &[u8]) -> Result<Option<FileType>> {
    if interp.files.directories.borrow().contains(resolved) {
        return Ok(Some(FileType::Directory));
    }
    let kind = interp.host.file_type(from_bytes(resolved)).map_err(Error::from_host)?;
    if kind == Some(FileType::Directory) {
        interp.files.directories.borrow_mut().insert(resolved.to_vec());
    }
    Ok(kind)
}

/// Like [`file_type`], but a missing path is an error.
pub(crate) fn existing_type(interp: &Interpreter, resolved: &[u8]) -> Result<FileType> {
    file_type(interp, resolved)?
        .ok_or_else(|| Error::new(format!("the path '{}' does not exist", resolved.as_bstr())))
}

/// Follows the symbolic links in a normalised path, and checks that the result may be read.
pub(crate) fn resolve_readable(
    interp: &Interpreter,
    path: &[u8],
    last_link: LastLink,
) -> Result<Vec<u8>> {
    let resolved = follow_links(interp, path, last_link)?;
    if !may_read(interp, &resolved) {
        bail!("'{}' cannot be read in pure mode", resolved.as_bstr());
    }
    Ok(resolved)
}

/// Follows the symbolic links in a normalised path, one component at a time. The kernel cannot
/// do this for us, because a link may point into `/nix/store` while the store is really
/// elsewhere.
pub(crate) fn follow_links(
    interp: &Interpreter,
    path: &[u8],
    last_link: LastLink,
) -> Result<Vec<u8>> {
    // The components are in reverse order, so that `pop` returns the next one.
    let components = |path: &[u8]| -> Vec<Vec<u8>> {
        path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(Vec::from).collect()
    };
    let mut resolved = b"/".to_vec();
    let mut pending = components(path);
    let mut links = 0;
    while let Some(component) = pending.pop() {
        let next = path::resolve(&resolved, &component);
        if (pending.is_empty() && last_link == LastLink::Keep)
            || file_type(interp, &next)? != Some(FileType::Symlink)
        {
            resolved = next;
            continue;
        }
        links += 1;
        if links > MAX_LINKS {
            return Err(too_many_links(path));
        }
        let target = read_link(interp, &next)?;
        if target.starts_with(b"/") {
            resolved.truncate(1);
        }
        pending.extend(components(&target));
    }
    Ok(resolved)
}

/// Whether a resolved path may be read. Only pure mode forbids anything.
pub(crate) fn may_read(interp: &Interpreter, resolved: &[u8]) -> bool {
    let mut directories = interp.options.allowed_paths.iter().chain(&interp.options.library);
    !interp.options.pure
        || directories.any(|directory| from_bytes(resolved).starts_with(directory))
        || containing_store_path(resolved)
            .is_some_and(|object| interp.files.readable.borrow().contains(&object))
}

pub(super) fn read_link(interp: &Interpreter, resolved: &[u8]) -> Result<Vec<u8>> {
    let target = interp.host.read_link(from_bytes(resolved)).map_err(Error::from_host)?;
    Ok(target.into_os_string().into_vec())
}

/// Returns the directory that `~` stands for.
pub(crate) fn home_directory(interp: &Interpreter) -> Result<Vec<u8>> {
    if interp.options.pure {
        bail!("a path in the home directory cannot be used in pure mode");
    }
    let home = std::env::home_dir()
        .ok_or_else(|| Error::new("cannot find the home directory; set HOME"))?;
    Ok(path::normalize(to_bytes(&home)))
}

pub(super) fn too_many_links(path: &[u8]) -> Error {
    Error::new(format!("too many symbolic links in the path '{}'", path.as_bstr()))
}

/// Returns the store object that contains a normalised path, if the path is in the store.
pub(crate) fn containing_store_path(path: &[u8]) -> Option<StorePath> {
    let rest = path.strip_prefix(STORE_DIR.as_bytes())?.strip_prefix(b"/")?;
    StorePath::from_basename(rest.split(|&byte| byte == b'/').next()?).ok()
}
