//! File access for the evaluator: `import`, resolving symbolic links, and the restrictions of pure
//! mode. The host does the actual reading.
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
use crate::value::Strictness::Strict;
use crate::value::{Attr, Builtin, NixString, RawValue};

/// The most symbolic links that are followed in one path.
const MAX_LINKS: usize = 1024;

/// Says whether to follow a symbolic link in the last component of a path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LastLink {
    Follow,
    Keep,
}

/// What the evaluator has learnt about files. The garbage collector does not scan these maps, so
/// every value in them is pinned.
#[derive(Default)]
pub(crate) struct FileCaches {
    /// The paths that are known to be directories, and not symbolic links.
    directories: RefCell<HashSet<Vec<u8>>>,
    /// The value or thunk of each imported path.
    imports: RefCell<HashMap<Vec<u8>, RawValue>>,
    /// The store path of each source path that was copied to the store.
    pub(super) copies: RefCell<HashMap<Vec<u8>, NixString>>,
    /// The store objects that pure mode may read.
    pub(super) readable: RefCell<HashSet<StorePath>>,
}

/// The builtin that an import's thunk calls. Using a thunk makes a cyclic import an ordinary
/// infinite recursion error.
static EVALUATE_FILE: Builtin = Builtin::new("import", &[Strict], |interp, args| {
    interp.evaluate_file(interp.force_string(args[0])?.bytes(), &[])
});

impl Interpreter {
    /// Evaluates a file, or the `default.nix` of a directory. Each file is evaluated only once.
    pub(crate) fn import(&self, path: &[u8]) -> Result<RawValue> {
        let cached = |path: &[u8]| self.files.imports.borrow().get(path).copied();
        if let Some(thunk) = cached(path) {
            return self.force(thunk);
        }
        let file = self.expression_file(path)?;
        let thunk = cached(&file).unwrap_or_else(|| {
            RawValue::call_thunk(&self.heap, (&EVALUATE_FILE).into(), self.new_string(&file))
        });
        thunk.pin(&self.heap);
        self.files.imports.borrow_mut().extend([(file, thunk), (path.to_vec(), thunk)]);
        self.force(thunk)
    }

    /// Imports a file whose text is compiled into this program. It counts as part of the library.
    pub(crate) fn import_embedded(
        &self,
        path: &[u8],
        label: &str,
        text: &[u8],
    ) -> Result<RawValue> {
        if let Some(&value) = self.files.imports.borrow().get(path) {
            return Ok(value);
        }
        let source = self
            .sources
            .add(text.to_vec(), Some(from_bytes(path).into()), label.into(), true)
            .map_err(Error::new)?;
        let value = crate::compile::evaluate_source(self, &source, path::parent(path), &[])?;
        value.pin(&self.heap);
        self.files.imports.borrow_mut().insert(path.to_vec(), value);
        Ok(value)
    }

    /// Reads and evaluates a file with extra variables in scope, without using the import cache.
    pub(crate) fn evaluate_file(&self, file: &[u8], variables: &[Attr]) -> Result<RawValue> {
        let text = self.read_file(file)?;
        let location = from_bytes(file);
        let path_in_library =
            self.options.library.as_ref().and_then(|library| location.strip_prefix(library).ok());
        let label = match path_in_library {
            Some(relative) => format!("<store>/{}", relative.display()),
            None => location.display().to_string(),
        };
        let source = self
            .sources
            .add(text, Some(location.to_owned()), label, path_in_library.is_some())
            .map_err(Error::new)?;
        crate::compile::evaluate_source(self, &source, path::parent(file), variables)
    }

    /// Returns the file that importing `path` reads. Only symbolic links in the last component are
    /// followed, because the result is also the base of the file's relative paths.
    pub(crate) fn expression_file(&self, path: &[u8]) -> Result<Vec<u8>> {
        let mut path = path.to_vec();
        for _ in 0..MAX_LINKS {
            let resolved = self.resolve_readable(&path, LastLink::Keep)?;
            match self.file_type(&resolved)? {
                Some(FileType::Symlink) => {
                    path = path::resolve(path::parent(&path), &self.read_link(&resolved)?);
                }
                Some(FileType::Directory) => return Ok(path::resolve(&path, b"default.nix")),
                _ => return Ok(path),
            }
        }
        Err(too_many_links(&path))
    }

    pub(crate) fn read_file(&self, path: &[u8]) -> Result<Vec<u8>> {
        let resolved = self.resolve_readable(path, LastLink::Follow)?;
        match self.existing_type(&resolved)? {
            FileType::Directory => bail!("cannot read '{}': it is a folder", path.as_bstr()),
            _ => self.host.read_file(from_bytes(&resolved)).map_err(Error::from_host),
        }
    }

    /// Returns the type of a resolved path, without following a link in its last component.
    pub(crate) fn file_type(&self, resolved: &[u8]) -> Result<Option<FileType>> {
        if self.files.directories.borrow().contains(resolved) {
            return Ok(Some(FileType::Directory));
        }
        let kind = self.host.file_type(from_bytes(resolved)).map_err(Error::from_host)?;
        if kind == Some(FileType::Directory) {
            self.files.directories.borrow_mut().insert(resolved.to_vec());
        }
        Ok(kind)
    }

    /// Like [`Self::file_type`], but a missing path is an error.
    pub(crate) fn existing_type(&self, resolved: &[u8]) -> Result<FileType> {
        self.file_type(resolved)?
            .ok_or_else(|| Error::new(format!("the path '{}' does not exist", resolved.as_bstr())))
    }

    /// Follows the symbolic links in a normalised path, and checks that the result may be read.
    pub(crate) fn resolve_readable(&self, path: &[u8], last_link: LastLink) -> Result<Vec<u8>> {
        let resolved = self.follow_links(path, last_link)?;
        if !self.may_read(&resolved) {
            bail!("'{}' cannot be read in pure mode", resolved.as_bstr());
        }
        Ok(resolved)
    }

    /// Follows the symbolic links in a normalised path, one component at a time. The kernel cannot
    /// do this for us, because a link may point into `/nix/store` while the store is really
    /// elsewhere.
    pub(crate) fn follow_links(&self, path: &[u8], last_link: LastLink) -> Result<Vec<u8>> {
        // The components are in reverse order, so that `pop` returns the next one.
        let components = |path: &[u8]| -> Vec<Vec<u8>> {
            path.rsplit(|&byte| byte == b'/')
                .filter(|name| !name.is_empty())
                .map(Vec::from)
                .collect()
        };
        let mut resolved = b"/".to_vec();
        let mut pending = components(path);
        let mut links = 0;
        while let Some(component) = pending.pop() {
            let next = path::resolve(&resolved, &component);
            if (pending.is_empty() && last_link == LastLink::Keep)
                || self.file_type(&next)? != Some(FileType::Symlink)
            {
                resolved = next;
                continue;
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(too_many_links(path));
            }
            let target = self.read_link(&next)?;
            if target.starts_with(b"/") {
                resolved.truncate(1);
            }
            pending.extend(components(&target));
        }
        Ok(resolved)
    }

    /// Whether a resolved path may be read. Only pure mode forbids anything.
    pub(crate) fn may_read(&self, resolved: &[u8]) -> bool {
        let mut directories = self.options.allowed_paths.iter().chain(&self.options.library);
        !self.options.pure
            || directories.any(|directory| from_bytes(resolved).starts_with(directory))
            || containing_store_path(resolved)
                .is_some_and(|object| self.files.readable.borrow().contains(&object))
    }

    fn read_link(&self, resolved: &[u8]) -> Result<Vec<u8>> {
        let target = self.host.read_link(from_bytes(resolved)).map_err(Error::from_host)?;
        Ok(target.into_os_string().into_vec())
    }

    /// Returns the directory that `~` stands for.
    pub(crate) fn home_directory(&self) -> Result<Vec<u8>> {
        if self.options.pure {
            bail!("a path in the home folder cannot be used in pure mode");
        }
        let home = std::env::home_dir()
            .ok_or_else(|| Error::new("cannot find the home folder; set HOME"))?;
        Ok(path::normalize(to_bytes(&home)))
    }
}

fn too_many_links(path: &[u8]) -> Error {
    Error::new(format!("too many symbolic links in the path '{}'", path.as_bstr()))
}

/// Returns the store object that contains a normalised path, if the path is in the store.
pub(crate) fn containing_store_path(path: &[u8]) -> Option<StorePath> {
    let rest = path.strip_prefix(STORE_DIR.as_bytes())?.strip_prefix(b"/")?;
    StorePath::from_basename(rest.split(|&byte| byte == b'/').next()?).ok()
}
