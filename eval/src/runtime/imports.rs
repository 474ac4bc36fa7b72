//! Implements `import`: finds the file that a path stands for, evaluates it, and caches its value.
//!
//! The *library* is the Nix code that is built into `store`, which expressions import as `<store>`.

use store_core::FileType;

use super::files::{self, LastLink, MAX_LINKS, too_many_links};
use crate::Interpreter;
use crate::compile::evaluate_source;
use crate::error::{Error, Result};
use crate::path::{self, from_bytes};
use crate::value::Strictness::Strict;
use crate::value::{Attr, NixBuiltin, RawValue};

/// The builtin that an import's thunk calls. Using a thunk makes a cyclic import an ordinary
/// infinite recursion error.
static EVALUATE_FILE: NixBuiltin = NixBuiltin::new("import", &[Strict], |interp, args| {
    evaluate_file(interp, interp.force_string(args[0])?.bytes(), &[])
});

/// Evaluates a file, or the `default.nix` of a directory. Each file is evaluated only once.
pub(crate) fn import(interp: &Interpreter, path: &[u8]) -> Result<RawValue> {
    let cached = |path: &[u8]| interp.files.imports.borrow().get(path).copied();
    if let Some(thunk) = cached(path) {
        return interp.force(thunk);
    }
    let file = expression_file(interp, path)?;
    let thunk = cached(&file).unwrap_or_else(|| {
        RawValue::call_thunk(&interp.heap, (&EVALUATE_FILE).into(), interp.new_string(&file))
    });
    thunk.pin(&interp.heap);
    interp.files.imports.borrow_mut().extend([(file, thunk), (path.to_vec(), thunk)]);
    interp.force(thunk)
}

/// Imports a file whose text is compiled into this program. Errors treat the file as part of the
/// library, and name it `label`.
pub(crate) fn import_embedded(
    interp: &Interpreter,
    path: &[u8],
    label: &str,
    text: &[u8],
) -> Result<RawValue> {
    if let Some(&value) = interp.files.imports.borrow().get(path) {
        return Ok(value);
    }
    let source = interp
        .sources
        .add(text.to_vec(), Some(from_bytes(path).into()), label.into(), true)
        .map_err(Error::new)?;
    let value = evaluate_source(interp, &source, path::parent(path), &[])?;
    value.pin(&interp.heap);
    interp.files.imports.borrow_mut().insert(path.to_vec(), value);
    Ok(value)
}

/// Reads and evaluates a file with extra variables in scope, without using the import cache.
pub(crate) fn evaluate_file(
    interp: &Interpreter,
    file: &[u8],
    variables: &[Attr],
) -> Result<RawValue> {
    let text = files::read_file(interp, file)?;
    let location = from_bytes(file);
    let path_in_library =
        interp.options.library.as_ref().and_then(|library| location.strip_prefix(library).ok());
    let label = match path_in_library {
        Some(relative) => format!("<store>/{}", relative.display()),
        None => location.display().to_string(),
    };
    let source = interp
        .sources
        .add(text, Some(location.to_owned()), label, path_in_library.is_some())
        .map_err(Error::new)?;
    evaluate_source(interp, &source, path::parent(file), variables)
}

/// Returns the file that importing `path` reads. Only symbolic links in the last component are
/// followed, because the result is also the base of the file's relative paths.
pub(crate) fn expression_file(interp: &Interpreter, path: &[u8]) -> Result<Vec<u8>> {
    let mut path = path.to_vec();
    for _ in 0..MAX_LINKS {
        let resolved = files::resolve_readable(interp, &path, LastLink::Keep)?;
        match files::file_type(interp, &resolved)? {
            Some(FileType::Symlink) => {
                path = path::resolve(path::parent(&path), &files::read_link(interp, &resolved)?);
            }
            Some(FileType::Directory) => return Ok(path::resolve(&path, b"default.nix")),
            _ => return Ok(path),
        }
    }
    Err(too_many_links(&path))
}
