//! Store objects as the language meets them: copied sources, closures, and built outputs.

use std::collections::BTreeSet;
use std::path::Path;

use bstr::ByteSlice;
use store_core::{FileType, Modulo, NixHash, STORE_DIR, StorePath, upstream_placeholder};

use super::{Dependency, Machine};
use crate::error::{Error, Result, bail};
use crate::host::{HostResult, SourceRequest};
use crate::path::{self, from_bytes, to_bytes};
use crate::source::Pos;
use crate::symbol::Sym;
use crate::value::{Str, Val};

/// What is remembered of a derivation that this evaluation made or read.
pub(crate) struct Instantiated {
    pub(crate) modulo: Modulo,
    /// Where each attribute that was passed to `derivation` is written.
    pub(crate) positions: Box<[(Sym, Pos)]>,
}

/// The store object in which a normal path lies.
pub(crate) fn containing_object(path: &[u8]) -> Option<StorePath> {
    let rest = path.strip_prefix(STORE_DIR.as_bytes())?.strip_prefix(b"/")?;
    StorePath::from_basename(rest.split(|&byte| byte == b'/').next()?).ok()
}

impl Machine {
    /// The string of a store object that exists, which may be read from now on.
    pub(crate) fn object_string(&self, object: StorePath) -> Str {
        self.allow(&object);
        self.dependent_string(&object.to_absolute_path(), Dependency::Path(object))
    }

    fn allow(&self, object: &StorePath) {
        if self.options.pure {
            self.files.readable.borrow_mut().insert(object.clone());
        }
    }

    /// Checks that a store object can have this name.
    pub(crate) fn object_name<'a>(&self, name: &'a [u8]) -> Result<&'a str> {
        let checked =
            name.to_str().ok().filter(|name| StorePath::from_parts([0; 20], name).is_ok());
        checked.ok_or_else(|| {
            let hint =
                "a name has 1 to 211 letters, digits and characters among '+-._?='".to_owned();
            Error::new(format!("'{}' cannot name a store object", name.as_bstr())).hint(hint)
        })
    }

    /// What a path becomes in a string.
    pub(crate) fn copy_to_store(&self, source: &[u8]) -> Result<Str> {
        if let Some(&copy) = self.files.copies.borrow().get(source) {
            return Ok(copy);
        }
        if source.ends_with(b".drv") {
            bail!(
                "cannot copy '{}' to the store: only a derivation's name may end in '.drv'",
                source.as_bstr()
            );
        }
        let name = self.object_name(path::base_name(source)).map_err(|error| {
            error.hint("give it another with 'builtins.path { path = …; name = …; }'".to_owned())
        })?;
        // Unlike `builtins.path`, this copies a link as a link.
        let real = self.locate(source, false)?;
        let copy = self.object_string(self.add_source(&real, name, true, None, None)?);
        Val::from(copy).pin(&self.heap);
        self.files.copies.borrow_mut().insert(source.to_vec(), copy);
        Ok(copy)
    }

    /// Adds a file or folder to the store, keeping what the function `filter` accepts. The path
    /// comes from [`Self::locate`].
    pub(crate) fn add_source(
        &self,
        real: &[u8],
        name: &str,
        recursive: bool,
        expected: Option<&NixHash>,
        filter: Option<Val>,
    ) -> Result<StorePath> {
        if expected.is_none() {
            self.existing_type(real)?;
        }
        let mut failure = None;
        let mut keep = |relative: &Path, kind: FileType| -> HostResult<bool> {
            let Some(filter) = filter else { return Ok(true) };
            let entry = self.new_string(path::resolve(real, to_bytes(relative)));
            let verdict = self
                .call(filter, [entry, self.file_type_name(kind)])
                .and_then(|keep| self.bool(keep));
            verdict.map_err(|error| failure.insert(error).message().into())
        };
        let request = SourceRequest { path: from_bytes(real), name, recursive, expected };
        let added =
            self.host.add_path(&request, if filter.is_some() { Some(&mut keep) } else { None });
        failure.map_or_else(|| added.map_err(Error::from_host), Err)
    }

    pub(crate) fn file_type_name(&self, kind: FileType) -> Val {
        let name = match kind {
            FileType::Regular => "regular",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "unknown",
        };
        self.symbols.string(self.intern(name)).into()
    }

    pub(crate) fn closure(&self, root: &StorePath) -> Result<BTreeSet<StorePath>> {
        let (mut closure, mut pending) = (BTreeSet::new(), vec![root.clone()]);
        while let Some(object) = pending.pop() {
            if !closure.contains(&object) {
                pending.extend(self.host.references(&object).map_err(Error::from_host)?);
                closure.insert(object);
            }
        }
        Ok(closure)
    }

    /// The normal path that a value names, after building what it depends on.
    pub(crate) fn realised_path(&self, value: Val) -> Result<Vec<u8>> {
        self.realise(self.coerce_to_path(value)?)
    }

    /// Builds what a string depends on, and returns it with real paths in place of placeholders.
    pub(crate) fn realise(&self, string: Str) -> Result<Vec<u8>> {
        let mut text = string.bytes().to_vec();
        let mut outputs = Vec::new();
        for dependency in self.dependencies(string) {
            match &*dependency {
                Dependency::Output(derivation, output) => {
                    outputs.push((derivation.clone(), output.clone()))
                }
                Dependency::Path(object) | Dependency::Derivation(object) => {
                    self.host.ensure_valid(object).map_err(Error::from_host)?;
                    self.allow(object);
                }
            }
        }
        if outputs.is_empty() {
            return Ok(text);
        }
        let built = self.host.realise(&outputs).map_err(Error::from_host)?;
        for ((derivation, output), object) in outputs.iter().zip(built) {
            text =
                text.replace(upstream_placeholder(derivation, output), object.to_absolute_path());
            if self.options.pure {
                self.closure(&object)?.iter().for_each(|object| self.allow(object));
            }
        }
        Ok(text)
    }

    /// The hash that stands for a derivation in those that depend on it.
    pub(crate) fn modulo(&self, path: &StorePath) -> Result<Modulo> {
        if let Some(known) = self.derivations.borrow().get(path) {
            return Ok(known.modulo);
        }
        self.stack.check()?;
        let derivation = self.host.read_derivation(path).map_err(Error::from_host)?;
        let modulo = self.with_moduli(|input| derivation.modulo(input))?;
        self.derivations
            .borrow_mut()
            .insert(path.clone(), Instantiated { modulo, positions: Box::default() });
        Ok(modulo)
    }

    /// Lends [`Self::modulo`] to a function of the store crate, and keeps our errors as they are.
    pub(crate) fn with_moduli<T>(
        &self,
        work: impl FnOnce(
            &mut dyn FnMut(&StorePath) -> store_core::Result<Modulo>,
        ) -> store_core::Result<T>,
    ) -> Result<T> {
        let mut failure = None;
        let result = work(&mut |input| {
            self.modulo(input)
                .map_err(|error| store_core::Error::input(failure.insert(error).message()))
        });
        failure.map_or_else(|| result.map_err(Error::from_store), Err)
    }
}
