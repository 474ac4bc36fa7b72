//! The evaluator's operations on the store: copying sources into it, computing closures, building
//! the outputs that an expression reads (import from derivation), and hashing derivations. The host
//! does the actual work.

use std::collections::BTreeSet;
use std::path::Path;

use bstr::ByteSlice;
use store_core::{FileType, HashModulo, NixHash, StorePath, upstream_placeholder};

use super::{ContextElement, LastLink};
use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::host::{HostResult, SourceRequest};
use crate::path::{self, from_bytes, to_bytes};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::{NixString, RawValue};

/// What the evaluator keeps of a derivation that it has created or read.
pub(crate) struct KnownDerivation {
    /// The derivation's hash modulo fixed-output derivations.
    pub(crate) modulo: HashModulo,
    /// Where each attribute that was passed to `derivation` is defined.
    pub(crate) positions: Box<[(Symbol, Pos)]>,
}

impl Interpreter {
    /// Returns the path of an existing store object as a string with context, and lets pure mode
    /// read the object.
    pub(crate) fn store_path_string(&self, object: StorePath) -> NixString {
        self.allow_reading(&object);
        self.string_with_dependency(&object.to_absolute_path(), ContextElement::Path(object))
    }

    fn allow_reading(&self, object: &StorePath) {
        if self.options.pure {
            self.files.readable.borrow_mut().insert(object.clone());
        }
    }

    /// Checks that `name` is a valid name for a store object.
    pub(crate) fn check_store_name<'a>(&self, name: &'a [u8]) -> Result<&'a str> {
        let checked =
            name.to_str().ok().filter(|name| StorePath::from_parts([0; 20], name).is_ok());
        checked.ok_or_else(|| {
            let hint =
                "a name has 1 to 211 letters, digits and characters among '+-._?='".to_owned();
            Error::new(format!("'{}' cannot name a store object", name.as_bstr())).hint(hint)
        })
    }

    /// Copies a path to the store, as interpolating it into a string does, and returns the store
    /// path. Each path is copied only once.
    pub(crate) fn copy_to_store(&self, source: &[u8]) -> Result<NixString> {
        if let Some(&copy) = self.files.copies.borrow().get(source) {
            return Ok(copy);
        }
        if source.ends_with(b".drv") {
            bail!(
                "cannot copy '{}' to the store: only a derivation's name may end in '.drv'",
                source.as_bstr()
            );
        }
        let name = self.check_store_name(path::base_name(source)).map_err(|error| {
            error.hint("give it another with 'builtins.path { path = …; name = …; }'".to_owned())
        })?;
        // Unlike `builtins.path`, interpolation copies a symbolic link itself, and not its target.
        let resolved = self.resolve_readable(source, LastLink::Keep)?;
        let copy = self.store_path_string(self.add_source(&resolved, name, true, None, None)?);
        // The garbage collector does not scan the cache, so the string must be pinned.
        RawValue::from(copy).pin(&self.heap);
        self.files.copies.borrow_mut().insert(source.to_vec(), copy);
        Ok(copy)
    }

    /// Adds a file or directory to the store, keeping only the entries that the Nix function
    /// `filter` accepts. The path must come from [`Self::resolve_readable`].
    pub(crate) fn add_source(
        &self,
        resolved: &[u8],
        name: &str,
        recursive: bool,
        expected: Option<&NixHash>,
        filter: Option<RawValue>,
    ) -> Result<StorePath> {
        if expected.is_none() {
            self.existing_type(resolved)?;
        }
        let mut failure = None;
        let mut keep = |relative: &Path, kind: FileType| -> HostResult<bool> {
            let Some(filter) = filter else { return Ok(true) };
            let entry = self.new_string(path::resolve(resolved, to_bytes(relative)));
            let should_keep = self
                .call(filter, [entry, self.file_type_name(kind)])
                .and_then(|keep| self.force_bool(keep));
            should_keep.map_err(|error| failure.insert(error).message().into())
        };
        let request = SourceRequest { path: from_bytes(resolved), name, recursive, expected };
        let added =
            self.host.add_path(&request, if filter.is_some() { Some(&mut keep) } else { None });
        // If the filter failed, the host has only the message. Return the original error instead.
        match failure {
            Some(error) => Err(error),
            None => added.map_err(Error::from_host),
        }
    }

    /// Returns the string that `readDir` uses for a file type.
    pub(crate) fn file_type_name(&self, kind: FileType) -> RawValue {
        let name = match kind {
            FileType::Regular => "regular",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "unknown",
        };
        self.symbols.string(self.intern(name)).into()
    }

    pub(crate) fn store_closure(&self, root: &StorePath) -> Result<BTreeSet<StorePath>> {
        let mut closure = BTreeSet::new();
        let mut pending = vec![root.clone()];
        while let Some(object) = pending.pop() {
            if !closure.contains(&object) {
                pending.extend(self.host.references(&object).map_err(Error::from_host)?);
                closure.insert(object);
            }
        }
        Ok(closure)
    }

    /// Coerces a value to a normalised path, and builds the outputs in its context.
    pub(crate) fn realised_path(&self, value: RawValue) -> Result<Vec<u8>> {
        self.realise(self.coerce_to_path(value)?)
    }

    /// Builds the outputs in a string's context. Returns the string's text, with each output's
    /// placeholder replaced by its store path.
    pub(crate) fn realise(&self, string: NixString) -> Result<Vec<u8>> {
        let mut text = string.bytes().to_vec();
        let mut outputs = Vec::new();
        for dependency in self.dependencies(string) {
            match &*dependency {
                ContextElement::Output(derivation, output) => {
                    outputs.push((derivation.clone(), output.clone()));
                }
                ContextElement::Path(object) | ContextElement::Derivation(object) => {
                    self.host.ensure_valid(object).map_err(Error::from_host)?;
                    self.allow_reading(object);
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
                for member in &self.store_closure(&object)? {
                    self.allow_reading(member);
                }
            }
        }
        Ok(text)
    }

    /// Returns the hash that represents a derivation in the hashes of its dependants. Nix calls
    /// this `hashDerivationModulo`.
    pub(crate) fn hash_modulo(&self, path: &StorePath) -> Result<HashModulo> {
        if let Some(known) = self.derivations.borrow().get(path) {
            return Ok(known.modulo);
        }
        self.stack.check()?;
        let derivation = self.host.read_derivation(path).map_err(Error::from_host)?;
        let modulo = self.with_hash_modulo(|input| derivation.hash_modulo(input))?;
        self.derivations
            .borrow_mut()
            .insert(path.clone(), KnownDerivation { modulo, positions: Box::default() });
        Ok(modulo)
    }

    /// Passes [`Self::hash_modulo`] as a callback to a function of the store crate. If the callback
    /// fails, its original error is returned.
    pub(crate) fn with_hash_modulo<T>(
        &self,
        work: impl FnOnce(
            &mut dyn FnMut(&StorePath) -> store_core::Result<HashModulo>,
        ) -> store_core::Result<T>,
    ) -> Result<T> {
        let mut failure = None;
        let result = work(&mut |input| {
            self.hash_modulo(input)
                .map_err(|error| store_core::Error::input(failure.insert(error).message()))
        });
        match failure {
            Some(error) => Err(error),
            None => result.map_err(Error::from_store),
        }
    }
}
