//! Reading through the host: following links, what pure mode allows, and `import`.

use std::cell::RefCell;
use std::os::unix::ffi::OsStringExt;

use bstr::ByteSlice;
use hashbrown::{HashMap, HashSet};
use store_core::{FileType, StorePath};

use super::Machine;
use crate::error::{Error, Result, bail};
use crate::path::{self, from_bytes, to_bytes};
use crate::value::{Attr, Builtin, Str, Val};

const MAX_LINKS: usize = 1024;

#[derive(Default)]
pub(super) struct Caches {
    /// Paths that are known to be folders, and not links.
    folders: RefCell<HashSet<Vec<u8>>>,
    /// The pinned thunk of each imported path.
    imports: RefCell<HashMap<Vec<u8>, Val>>,
    /// The pinned store path of each source that was copied.
    pub(super) copies: RefCell<HashMap<Vec<u8>, Str>>,
    /// The store objects that pure mode may read.
    pub(super) readable: RefCell<HashSet<StorePath>>,
}

static LOAD: Builtin =
    Builtin::new("import", "!", |m, args| m.load(m.string(args[0])?.bytes(), &[]));

impl Machine {
    /// Evaluates a file, or the `default.nix` of a folder, once.
    pub(crate) fn import(&self, path: &[u8]) -> Result<Val> {
        let known = |path: &[u8]| self.files.imports.borrow().get(path).copied();
        if let Some(thunk) = known(path) {
            return self.force(thunk);
        }
        let file = self.expression_file(path)?;
        let thunk = known(&file)
            .unwrap_or_else(|| Val::applied(&self.heap, (&LOAD).into(), self.new_string(&file)));
        thunk.pin(&self.heap);
        self.files.imports.borrow_mut().extend([(file, thunk), (path.to_vec(), thunk)]);
        self.force(thunk)
    }

    /// Evaluates, once, a file that is part of this program and counts as part of the library.
    pub(crate) fn import_embedded(&self, path: &[u8], label: &str, text: &[u8]) -> Result<Val> {
        if let Some(&value) = self.files.imports.borrow().get(path) {
            return Ok(value);
        }
        let source =
            self.sources.add(text.to_vec(), Some(from_bytes(path).into()), label.into(), true)?;
        let value = crate::compile::evaluate(self, &source, path::parent(path), &[])?;
        value.pin(&self.heap);
        self.files.imports.borrow_mut().insert(path.to_vec(), value);
        Ok(value)
    }

    /// Evaluates a file with more variables in scope.
    pub(crate) fn load(&self, file: &[u8], variables: &[Attr]) -> Result<Val> {
        let text = self.read_file(file)?;
        let location = from_bytes(file);
        let inside =
            self.options.library.as_ref().and_then(|library| location.strip_prefix(library).ok());
        let label = inside.map_or_else(
            || location.display().to_string(),
            |rest| format!("<store>/{}", rest.display()),
        );
        let source = self.sources.add(text, Some(location.to_owned()), label, inside.is_some())?;
        crate::compile::evaluate(self, &source, path::parent(file), variables)
    }

    /// The file that importing `path` reads. Only links in the last component are followed, since
    /// the result is also the base of the file's relative paths.
    pub(crate) fn expression_file(&self, path: &[u8]) -> Result<Vec<u8>> {
        let mut path = path.to_vec();
        for _ in 0..MAX_LINKS {
            let real = self.locate(&path, false)?;
            match self.file_type(&real)? {
                Some(FileType::Symlink) => {
                    path = path::resolve(path::parent(&path), &self.read_link(&real)?)
                }
                Some(FileType::Directory) => return Ok(path::resolve(&path, b"default.nix")),
                _ => return Ok(path),
            }
        }
        Err(too_many_links(&path))
    }

    pub(crate) fn read_file(&self, path: &[u8]) -> Result<Vec<u8>> {
        let real = self.locate(path, true)?;
        match self.existing_type(&real)? {
            FileType::Directory => bail!("cannot read '{}': it is a folder", path.as_bstr()),
            _ => self.host.read_file(from_bytes(&real)).map_err(Error::from_host),
        }
    }

    /// The type of a located path, without following a link.
    pub(crate) fn file_type(&self, real: &[u8]) -> Result<Option<FileType>> {
        if self.files.folders.borrow().contains(real) {
            return Ok(Some(FileType::Directory));
        }
        let kind = self.host.file_type(from_bytes(real)).map_err(Error::from_host)?;
        if kind == Some(FileType::Directory) {
            self.files.folders.borrow_mut().insert(real.to_vec());
        }
        Ok(kind)
    }

    pub(crate) fn existing_type(&self, real: &[u8]) -> Result<FileType> {
        self.file_type(real)?
            .ok_or_else(|| Error::new(format!("the path '{}' does not exist", real.as_bstr())))
    }

    /// Follows the links in a normal path, and checks that the result may be read.
    pub(crate) fn locate(&self, path: &[u8], follow_last: bool) -> Result<Vec<u8>> {
        let real = self.follow_links(path, follow_last)?;
        if !self.may_read(&real) {
            bail!("'{}' cannot be read in pure mode", real.as_bstr());
        }
        Ok(real)
    }

    /// The host cannot leave this to the system, since a link may lead into the logical store.
    pub(crate) fn follow_links(&self, path: &[u8], follow_last: bool) -> Result<Vec<u8>> {
        let components = |path: &[u8]| -> Vec<Vec<u8>> {
            path.rsplit(|&byte| byte == b'/')
                .filter(|name| !name.is_empty())
                .map(Vec::from)
                .collect()
        };
        let (mut real, mut pending, mut links) = (b"/".to_vec(), components(path), 0);
        while let Some(component) = pending.pop() {
            let next = path::resolve(&real, &component);
            if (pending.is_empty() && !follow_last)
                || self.file_type(&next)? != Some(FileType::Symlink)
            {
                real = next;
                continue;
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(too_many_links(path));
            }
            let target = self.read_link(&next)?;
            if target.starts_with(b"/") {
                real.truncate(1);
            }
            pending.extend(components(&target));
        }
        Ok(real)
    }

    pub(crate) fn may_read(&self, real: &[u8]) -> bool {
        let mut folders = self.options.allowed_paths.iter().chain(&self.options.library);
        !self.options.pure
            || folders.any(|folder| from_bytes(real).starts_with(folder))
            || super::store::containing_object(real)
                .is_some_and(|object| self.files.readable.borrow().contains(&object))
    }

    fn read_link(&self, real: &[u8]) -> Result<Vec<u8>> {
        let target = self.host.read_link(from_bytes(real)).map_err(Error::from_host)?;
        Ok(target.into_os_string().into_vec())
    }

    /// What `~` stands for.
    pub(crate) fn home(&self) -> Result<Vec<u8>> {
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
