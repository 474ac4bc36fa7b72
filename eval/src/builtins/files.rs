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
use crate::runtime::{Coercion, ContextElement, LastLink, coerce, files, imports, realise, store};
use crate::symbol::Symbol;
use crate::value::Strictness::Strict;
use crate::value::{Attr, Attrs, HeapBuffer, NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("import", &[Strict], |interp, args| import(interp, args[0], None)),
    NixBuiltin::new("scopedImport", &[Strict, Strict], |interp, args| {
        import(interp, args[1], Some(interp.force_attrs(args[0])?))
    }),
    NixBuiltin::new("readFile", &[Strict], read_file),
    NixBuiltin::new("readDir", &[Strict], read_dir),
    NixBuiltin::new("readFileType", &[Strict], |interp, args| {
        let file = realise::to_built_path(interp, args[0])?;
        let resolved = files::resolve_readable(interp, &file, LastLink::Keep)?;
        Ok(store::file_type_name(interp, files::existing_type(interp, &resolved)?))
    }),
    NixBuiltin::new("pathExists", &[Strict], path_exists),
    NixBuiltin::new("findFile", &[Strict, Strict], find_file),
    NixBuiltin::new("getEnv", &[Strict], get_env),
    NixBuiltin::new("toPath", &[Strict], |interp, args| {
        coerce::to_path(interp, args[0]).map(RawValue::from)
    }),
    NixBuiltin::new("storePath", &[Strict], store_path),
    NixBuiltin::new("toFile", &[Strict, Strict], to_file),
    NixBuiltin::new("path", &[Strict], add_path),
    NixBuiltin::new("filterSource", &[Strict, Strict], filter_source),
];

/// The path of `<nix/fetchurl.nix>`. Nix uses the same path, although no such file exists.
const FETCHURL_PATH: &[u8] = b"/fetchurl.nix";

/// Implements `import`, or `scopedImport` if `scope` is given.
fn import(interp: &Interpreter, file: RawValue, scope: Option<Attrs>) -> Result<RawValue> {
    let file = realise::to_built_path(interp, file)?;
    if let Some(path) = StorePath::from_absolute_path(&file).ok().filter(StorePath::is_derivation) {
        files::resolve_readable(interp, &file, LastLink::Keep)?;
        return derivation::import(interp, &path);
    }
    if file == FETCHURL_PATH {
        return imports::import_embedded(
            interp,
            FETCHURL_PATH,
            "<nix/fetchurl.nix>",
            include_bytes!("fetchurl.nix"),
        );
    }
    match scope {
        Some(scope) => imports::evaluate_file(
            interp,
            &imports::expression_file(interp, &file)?,
            scope.entries(),
        ),
        None => imports::import(interp, &file),
    }
}

fn read_file(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let file =
        files::follow_links(interp, &realise::to_built_path(interp, args[0])?, LastLink::Follow)?;
    let mut text = interp.string_builder();
    text.bytes = files::read_file(interp, &file)?;
    if text.bytes.contains(&0) {
        bail!("cannot read '{}' as a string: it contains a NUL byte", file.as_bstr());
    }
    // For a file in the store, the string's context has those references of the store object that
    // the text mentions.
    let references =
        files::containing_store_path(&file).and_then(|object| interp.host.references(&object).ok());
    for reference in references.unwrap_or_default() {
        if text.bytes.contains_str(nixbase32::encode(reference.digest())) {
            text.context.push(interp.contexts.intern(ContextElement::Path(reference)));
        }
    }
    interp.finish_string(text).map(RawValue::from)
}

fn read_dir(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let given = realise::to_built_path(interp, args[0])?;
    let directory = files::resolve_readable(interp, &given, LastLink::Follow)?;
    if files::existing_type(interp, &directory)? != FileType::Directory {
        bail!("cannot list '{}': it is not a directory", directory.as_bstr());
    }
    let entries = interp.host.read_dir(from_bytes(&directory)).map_err(Error::from_host)?;
    let mut set = HeapBuffer::with_capacity(&interp.heap, entries.len());
    for (name, kind) in entries {
        set.push(Attr::new(
            interp.symbols.intern(name.as_bytes()),
            store::file_type_name(interp, kind),
        ));
    }
    Ok(set.into_attrs().into())
}

/// Implements `pathExists`. A string that ends in `/` or `/.` must name a directory.
fn path_exists(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let spelling = args[0].as_str().map_or(&[][..], |text| text.bytes());
    let must_be_directory = spelling.ends_with(b"/") || spelling.ends_with(b"/.");
    let last_link = if must_be_directory { LastLink::Follow } else { LastLink::Keep };
    let resolved =
        files::follow_links(interp, &realise::to_built_path(interp, args[0])?, last_link)?;
    let kind = if files::may_read(interp, &resolved) {
        files::file_type(interp, &resolved)?
    } else {
        None
    };
    Ok(kind.is_some_and(|kind| !must_be_directory || kind == FileType::Directory).into())
}

/// Implements `findFile searchPath name`, which is what `<name>` expands to.
fn find_file(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let name = interp.force_string_no_context(args[1])?.bytes();
    // `<store>` is the Nix library that is built into `store`. It is not an entry of the search
    // path, so that `builtins.nixPath` has the same value as in Nix.
    if let Some(library) = &interp.options.library
        && let Some(rest @ ([] | [b'/', ..])) = name.strip_prefix(b"store")
    {
        let candidate = path::normalize(&[path::to_bytes(library), rest].concat());
        if files::may_read(interp, &candidate) && files::file_type(interp, &candidate)?.is_some() {
            return Ok(RawValue::path(&interp.heap, &candidate));
        }
    }
    for &entry in interp.force_list_items(args[0])? {
        let entry = interp.force_attrs(entry)?;
        let prefix =
            entry.get(Symbol::PREFIX).map_or(Ok(""), |prefix| interp.force_utf8(prefix))?;
        let location = coerce::to_string(
            interp,
            interp.required_attr(entry, Symbol::PATH)?,
            Coercion::KEEP_PATHS,
        )?;
        let rest = name.strip_prefix(prefix.as_bytes());
        let Some(rest) = rest.filter(|rest| prefix.is_empty() || matches!(rest, [] | [b'/', ..]))
        else {
            continue;
        };
        let directory =
            fetch::search_path_directory(interp, &realise::build_context(interp, location)?)?;
        // As in Nix, `..` cannot leave the entry's directory, and symbolic links in the result are
        // resolved.
        let inside = path::normalize(&[b"/", rest].concat());
        let resolved = files::follow_links(
            interp,
            &path::normalize(&[directory, inside].concat()),
            LastLink::Follow,
        )?;
        if files::may_read(interp, &resolved) && files::file_type(interp, &resolved)?.is_some() {
            return Ok(RawValue::path(&interp.heap, &resolved));
        }
    }
    if name == b"nix/fetchurl.nix" {
        return Ok(RawValue::path(&interp.heap, FETCHURL_PATH));
    }
    let first = name.split(|&byte| byte == b'/').next().unwrap_or_default();
    let error = Error::new(format!("<{}> was not found in the search path", name.as_bstr()));
    Err(error.hint(format!("add it with '-I {}=DIRECTORY'", first.as_bstr())).catchable())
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
    let given = coerce::to_path(interp, args[0])?;
    let mut text = interp.string_builder();
    text.push(given)?;
    if StorePath::from_absolute_path(&text.bytes).is_err() {
        text.bytes = files::follow_links(interp, &text.bytes, LastLink::Follow)?;
    }
    let Some(object) = files::containing_store_path(&text.bytes) else {
        bail!("the path '{}' is not in the store", text.bytes.as_bstr())
    };
    interp.host.ensure_valid(&object).map_err(Error::from_host)?;
    text.context.push(interp.contexts.intern(ContextElement::Path(object)));
    interp.finish_string(text).map(RawValue::from)
}

/// Implements `toFile name contents`.
fn to_file(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let name = store::check_name(interp.force_string_no_context(args[0])?.bytes())?;
    let contents = interp.force_string(args[1])?;
    let mut references = BTreeSet::new();
    for dependency in interp.contexts.elements_of(contents) {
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
    Ok(store::path_string(interp, path).into())
}

/// Implements `filterSource filter path`.
fn filter_source(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let filter = interp.force_function(args[0])?;
    let source = realise::to_built_path(interp, args[1])?;
    let name = store::check_name(path::base_name(&source))?;
    let resolved = files::resolve_readable(interp, &source, LastLink::Follow)?;
    let recursive = true;
    let added = store::add_source(interp, &resolved, name, recursive, None, Some(filter))?;
    Ok(store::path_string(interp, added).into())
}

/// Implements `builtins.path`.
fn add_path(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let set = interp.force_attrs(args[0])?;
    let [_, name, filter, recursive, hash] =
        interp.named_arguments("path", set, ["path", "name", "filter", "recursive", "sha256"])?;
    let source = realise::to_built_path(interp, interp.required_attr(set, Symbol::PATH)?)?;
    let name =
        name.map(|name| interp.force_string_no_context(name)).transpose()?.map(|name| name.bytes());
    let name = store::check_name(
        name.filter(|name| !name.is_empty()).unwrap_or(path::base_name(&source)),
    )?;
    let filter = filter.map(|filter| interp.force_function(filter)).transpose()?;
    let recursive = recursive.map_or(Ok(true), |recursive| interp.force_bool(recursive))?;
    let hash = hashes::expected_sha256(interp, hash)?;
    let resolved = files::resolve_readable(interp, &source, LastLink::Follow)?;
    let added = store::add_source(interp, &resolved, name, recursive, hash.as_ref(), filter)?;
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
    Ok(store::path_string(interp, added).into())
}
