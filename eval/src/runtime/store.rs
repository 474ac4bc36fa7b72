//! The evaluator's operations on the store: copying sources into it, computing closures, and hashing
//! derivations. The host, which is the program that embeds the evaluator, does the actual work.

use std::collections::BTreeSet;
use std::path::Path;

use bstr::ByteSlice;
use store_core::{FileType, HashModulo, NixHash, StorePath};

use super::{ContextElement, LastLink, files};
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

/// Returns the path of an existing store object as a string with context, and lets pure mode
/// read the object.
pub(crate) fn path_string(interp: &Interpreter, object: StorePath) -> NixString {
    allow_reading(interp, &object);
    interp.string_with_dependency(&object.to_absolute_path(), ContextElement::Path(object))
}

pub(super) fn allow_reading(interp: &Interpreter, object: &StorePath) {
    if interp.options.pure {
        interp.files.readable.borrow_mut().insert(object.clone());
    }
}

/// Checks that `name` is a valid name for a store object.
pub(crate) fn check_name(name: &[u8]) -> Result<&str> {
    let checked = name.to_str().ok().filter(|name| StorePath::from_parts([0; 20], name).is_ok());
    checked.ok_or_else(|| {
        let hint =
            "a name must have 1 to 211 characters, each a letter, a digit or one of '+-._?='"
                .to_owned();
        Error::new(format!("'{}' cannot name a store object", name.as_bstr())).hint(hint)
    })
}

/// Copies a path to the store, as interpolating it into a string does, and returns the store
/// path. Each path is copied only once.
pub(crate) fn copy_path(interp: &Interpreter, source: &[u8]) -> Result<NixString> {
    if let Some(&copy) = interp.files.copies.borrow().get(source) {
        return Ok(copy);
    }
    if source.ends_with(b".drv") {
        bail!(
            "cannot copy '{}' to the store: only a derivation's name may end in '.drv'",
            source.as_bstr()
        );
    }
    let name = check_name(path::base_name(source)).map_err(|error| {
        error.hint("choose another name with 'builtins.path { path = …; name = …; }'".to_owned())
    })?;
    // Unlike `builtins.path`, interpolation copies a symbolic link itself, and not its target.
    let resolved = files::resolve_readable(interp, source, LastLink::Keep)?;
    let recursive = true;
    let copy = path_string(interp, add_source(interp, &resolved, name, recursive, None, None)?);
    // The garbage collector does not scan the cache, so the string must be pinned.
    RawValue::from(copy).pin(&interp.heap);
    interp.files.copies.borrow_mut().insert(source.to_vec(), copy);
    Ok(copy)
}

/// Adds a file or directory to the store, keeping only the entries that the Nix function
/// `filter` accepts. The path must come from [`files::resolve_readable`].
pub(crate) fn add_source(
    interp: &Interpreter,
    resolved: &[u8],
    name: &str,
    recursive: bool,
    expected: Option<&NixHash>,
    filter: Option<RawValue>,
) -> Result<StorePath> {
    if expected.is_none() {
        files::existing_type(interp, resolved)?;
    }
    let mut failure = None;
    let mut keep = |relative: &Path, kind: FileType| -> HostResult<bool> {
        let Some(filter) = filter else { return Ok(true) };
        let entry = interp.new_string(path::resolve(resolved, to_bytes(relative)));
        let should_keep = interp
            .call(filter, [entry, file_type_name(interp, kind)])
            .and_then(|keep| interp.force_bool(keep));
        should_keep.map_err(|error| failure.insert(error).message().into())
    };
    let request = SourceRequest { path: from_bytes(resolved), name, recursive, expected };
    let added =
        interp.host.add_path(&request, if filter.is_some() { Some(&mut keep) } else { None });
    // If the filter failed, the host has only the message. Return the original error instead.
    match failure {
        Some(error) => Err(error),
        None => added.map_err(Error::from_host),
    }
}

/// Returns the string that `readDir` uses for a file type.
pub(crate) fn file_type_name(interp: &Interpreter, kind: FileType) -> RawValue {
    let name = match kind {
        FileType::Regular => "regular",
        FileType::Directory => "directory",
        FileType::Symlink => "symlink",
        _ => "unknown",
    };
    interp.symbols.string(interp.intern(name)).into()
}

pub(crate) fn closure(interp: &Interpreter, root: &StorePath) -> Result<BTreeSet<StorePath>> {
    let mut closure = BTreeSet::new();
    let mut pending = vec![root.clone()];
    while let Some(object) = pending.pop() {
        if !closure.contains(&object) {
            pending.extend(interp.host.references(&object).map_err(Error::from_host)?);
            closure.insert(object);
        }
    }
    Ok(closure)
}

/// Returns the hash that represents a derivation in the hashes of its dependants. Nix calls
/// this `hashDerivationModulo`.
pub(crate) fn hash_modulo(interp: &Interpreter, path: &StorePath) -> Result<HashModulo> {
    if let Some(known) = interp.derivations.borrow().get(path) {
        return Ok(known.modulo);
    }
    interp.stack.check()?;
    let derivation = interp.host.read_derivation(path).map_err(Error::from_host)?;
    let modulo = with_hash_modulo(interp, |input| derivation.hash_modulo(input))?;
    interp
        .derivations
        .borrow_mut()
        .insert(path.clone(), KnownDerivation { modulo, positions: Box::default() });
    Ok(modulo)
}

/// Passes [`hash_modulo`] as a callback to a function of the store crate. If the callback
/// fails, its original error is returned.
pub(crate) fn with_hash_modulo<T>(
    interp: &Interpreter,
    work: impl FnOnce(
        &mut dyn FnMut(&StorePath) -> store_core::Result<HashModulo>,
    ) -> store_core::Result<T>,
) -> Result<T> {
    let mut failure = None;
    let result = work(&mut |input| {
        hash_modulo(interp, input)
            .map_err(|error| store_core::Error::input(failure.insert(error).message()))
    });
    match failure {
        Some(error) => Err(error),
        None => result.map_err(Error::from_store),
    }
}
