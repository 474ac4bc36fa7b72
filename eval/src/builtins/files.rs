//! The builtins that import and read files, read environment variables, and add files to the store.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use store_core::{CAHash, FileType, StorePath, build_ca_path, nixbase32};

use super::{derivation, fetch, hashes};
use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::path::{self, from_bytes};
use crate::runtime::{Coercion, ContextElement, LastLink, containing_store_path};
use crate::symbol::Symbol;
use crate::value::Strictness::Strict;
use crate::value::{Attr, Attrs, Builtin, HeapBuffer, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the result must be evaluated too.
pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("import", &[Strict], |interp, args| import(interp, args[0], None)),
    Builtin::new("scopedImport", &[Strict, Strict], |interp, args| {
        import(interp, args[1], Some(interp.force_attrs(args[0])?))
    }),
    Builtin::new("readFile", &[Strict], read_file),
    Builtin::new("readDir", &[Strict], read_dir),
    Builtin::new("readFileType", &[Strict], |interp, args| {
        let resolved = interp.resolve_readable(&interp.realised_path(args[0])?, LastLink::Keep)?;
        Ok(interp.file_type_name(interp.existing_type(&resolved)?))
    }),
    Builtin::new("pathExists", &[Strict], path_exists),
    Builtin::new("findFile", &[Strict, Strict], find_file),
    Builtin::new("getEnv", &[Strict], get_env),
    Builtin::new("toPath", &[Strict], |interp, args| {
        interp.coerce_to_path(args[0]).map(RawValue::from)
    }),
    Builtin::new("storePath", &[Strict], store_path),
    Builtin::new("toFile", &[Strict, Strict], to_file),
    Builtin::new("path", &[Strict], add_path),
    Builtin::new("filterSource", &[Strict, Strict], filter_source),
];

/// The path of `<nix/fetchurl.nix>`. Nix uses the same path, although no such file exists.
const FETCHURL_PATH: &[u8] = b"/fetchurl.nix";

/// Implements `import`, or `scopedImport` if `scope` is given.
fn import(interp: &Interpreter, file: RawValue, scope: Option<Attrs>) -> Result<RawValue> {
    let file = interp.realised_path(file)?;
    if let Some(path) = StorePath::from_absolute_path(&file).ok().filter(StorePath::is_derivation) {
        interp.resolve_readable(&file, LastLink::Keep)?;
        return derivation::import(interp, &path);
    }
    if file == FETCHURL_PATH {
        return interp.import_embedded(
            FETCHURL_PATH,
            "<nix/fetchurl.nix>",
            include_bytes!("fetchurl.nix"),
        );
    }
    match scope {
        Some(scope) => interp.evaluate_file(&interp.expression_file(&file)?, scope.entries()),
        None => interp.import(&file),
    }
}

fn read_file(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let file = interp.follow_links(&interp.realised_path(args[0])?, LastLink::Follow)?;
    let mut text = interp.string_builder();
    text.bytes = interp.read_file(&file)?;
    if text.bytes.contains(&0) {
        bail!("cannot read '{}' as a string: it contains a NUL byte", file.as_bstr());
    }
    // For a file in the store, the string's context has those references of the store object that
    // the text mentions.
    let references =
        containing_store_path(&file).and_then(|object| interp.host.references(&object).ok());
    for reference in references.unwrap_or_default() {
        if text.bytes.contains_str(nixbase32::encode(reference.digest())) {
            text.context.push(interp.context_id(ContextElement::Path(reference)));
        }
    }
    interp.finish_string(text).map(RawValue::from)
}

fn read_dir(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let directory = interp.resolve_readable(&interp.realised_path(args[0])?, LastLink::Follow)?;
    if interp.existing_type(&directory)? != FileType::Directory {
        bail!("cannot list '{}': it is not a folder", directory.as_bstr());
    }
    let entries = interp.host.read_dir(from_bytes(&directory)).map_err(Error::from_host)?;
    let mut set = HeapBuffer::with_capacity(&interp.heap, entries.len());
    for (name, kind) in entries {
        set.push(Attr::new(interp.symbols.intern(name.as_bytes()), interp.file_type_name(kind)));
    }
    Ok(set.into_attrs().into())
}

/// Implements `pathExists`. A string that ends in `/` or `/.` must name a directory.
fn path_exists(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let spelling = args[0].as_str().map_or(&[][..], |text| text.bytes());
    let must_be_directory = spelling.ends_with(b"/") || spelling.ends_with(b"/.");
    let last_link = if must_be_directory { LastLink::Follow } else { LastLink::Keep };
    let resolved = interp.follow_links(&interp.realised_path(args[0])?, last_link)?;
    let kind = if interp.may_read(&resolved) { interp.file_type(&resolved)? } else { None };
    Ok(kind.is_some_and(|kind| !must_be_directory || kind == FileType::Directory).into())
}

/// Implements `findFile searchPath name`, which is what `<name>` expands to.
fn find_file(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let name = interp.force_string_no_context(args[1])?.bytes();
    // `<store>` is the built-in library. It is not an entry of the search path, so that
    // `builtins.nixPath` has the same value as in Nix.
    if let Some(library) = &interp.options.library
        && let Some(rest @ ([] | [b'/', ..])) = name.strip_prefix(b"store")
    {
        let candidate = path::normalize(&[path::to_bytes(library), rest].concat());
        if interp.may_read(&candidate) && interp.file_type(&candidate)?.is_some() {
            return Ok(RawValue::path(&interp.heap, &candidate));
        }
    }
    for &entry in interp.force_list_items(args[0])? {
        let entry = interp.force_attrs(entry)?;
        let prefix =
            entry.get(Symbol::PREFIX).map_or(Ok(""), |prefix| interp.force_utf8(prefix))?;
        let location =
            interp.coerce(interp.required_attr(entry, Symbol::PATH)?, Coercion::KEEP_PATHS)?;
        let rest = name.strip_prefix(prefix.as_bytes());
        let Some(rest) = rest.filter(|rest| prefix.is_empty() || matches!(rest, [] | [b'/', ..]))
        else {
            continue;
        };
        let directory = fetch::search_path_directory(interp, &interp.realise(location)?)?;
        // As in Nix, `..` cannot leave the entry's directory, and symbolic links in the result are
        // resolved.
        let inside = path::normalize(&[b"/", rest].concat());
        let resolved = interp
            .follow_links(&path::normalize(&[directory, inside].concat()), LastLink::Follow)?;
        if interp.may_read(&resolved) && interp.file_type(&resolved)?.is_some() {
            return Ok(RawValue::path(&interp.heap, &resolved));
        }
    }
    if name == b"nix/fetchurl.nix" {
        return Ok(RawValue::path(&interp.heap, FETCHURL_PATH));
    }
    let first = name.split(|&byte| byte == b'/').next().unwrap_or_default();
    let error = Error::new(format!("<{}> was not found in the search path", name.as_bstr()));
    Err(error.hint(format!("add it with '-I {}=FOLDER'", first.as_bstr())).catchable())
}

fn get_env(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let name = from_bytes(interp.force_string_no_context(args[0])?.bytes());
    let value = std::env::var_os(name).filter(|_| !interp.options.pure);
    Ok(interp.new_string(value.unwrap_or_default().as_bytes()))
}

fn store_path(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    if interp.options.pure {
        bail!("'storePath' cannot be used in pure mode");
    }
    let given = interp.coerce_to_path(args[0])?;
    let mut text = interp.string_builder();
    text.push(given)?;
    if StorePath::from_absolute_path(&text.bytes).is_err() {
        text.bytes = interp.follow_links(&text.bytes, LastLink::Follow)?;
    }
    let Some(object) = containing_store_path(&text.bytes) else {
        bail!("the path '{}' is not in the store", text.bytes.as_bstr())
    };
    interp.host.ensure_valid(&object).map_err(Error::from_host)?;
    text.context.push(interp.context_id(ContextElement::Path(object)));
    interp.finish_string(text).map(RawValue::from)
}

/// Implements `toFile name contents`.
fn to_file(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let name = interp.check_store_name(interp.force_string_no_context(args[0])?.bytes())?;
    let contents = interp.force_string(args[1])?;
    let mut references = BTreeSet::new();
    for dependency in interp.dependencies(contents) {
        match &*dependency {
            ContextElement::Path(path) => references.insert(path.clone()),
            ContextElement::Derivation(path) | ContextElement::Output(path, _) => {
                let error = Error::new(format!(
                    "the file '{name}' of 'toFile' cannot refer to the derivation '{path}'"
                ));
                return Err(error.hint(
                    "write the file with a derivation, such as 'pkgs.writeText'".to_owned(),
                ));
            }
        };
    }
    let path =
        interp.host.add_text(name, contents.bytes(), &references).map_err(Error::from_host)?;
    Ok(interp.store_path_string(path).into())
}

/// Implements `filterSource filter path`.
fn filter_source(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let filter = interp.force_function(args[0])?;
    let source = interp.realised_path(args[1])?;
    let name = interp.check_store_name(path::base_name(&source))?;
    let resolved = interp.resolve_readable(&source, LastLink::Follow)?;
    let recursive = true;
    let added = interp.add_source(&resolved, name, recursive, None, Some(filter))?;
    Ok(interp.store_path_string(added).into())
}

/// Implements `builtins.path`.
fn add_path(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let set = interp.force_attrs(args[0])?;
    let [_, name, filter, recursive, hash] =
        interp.named_arguments("path", set, ["path", "name", "filter", "recursive", "sha256"])?;
    let source = interp.realised_path(interp.required_attr(set, Symbol::PATH)?)?;
    let name =
        name.map(|name| interp.force_string_no_context(name)).transpose()?.map(|name| name.bytes());
    let name = interp.check_store_name(
        name.filter(|name| !name.is_empty()).unwrap_or(path::base_name(&source)),
    )?;
    let filter = filter.map(|filter| interp.force_function(filter)).transpose()?;
    let recursive = recursive.map_or(Ok(true), |recursive| interp.force_bool(recursive))?;
    let hash = hashes::expected_sha256(interp, hash)?;
    let resolved = interp.resolve_readable(&source, LastLink::Follow)?;
    let added = interp.add_source(&resolved, name, recursive, hash.as_ref(), filter)?;
    if let Some(hash) = hash {
        let content =
            if recursive { CAHash::Nar(hash.clone()) } else { CAHash::Flat(hash.clone()) };
        if build_ca_path(name, &content, [], false).is_ok_and(|expected| expected != added) {
            bail!(
                "hash mismatch: '{}' does not have the hash {}",
                source.as_bstr(),
                hash.to_sri_string()
            );
        }
    }
    Ok(interp.store_path_string(added).into())
}
