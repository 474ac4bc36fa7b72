//! Files, the environment, and putting files in the store.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use store_core::{CAHash, FileType, StorePath, build_ca_path, nixbase32};

use super::{derivation, fetch, hashes};
use crate::error::{Error, Result, bail};
use crate::path::{self, from_bytes};
use crate::runtime::{Coercion, Dependency, Machine, containing_object};
use crate::symbol::Sym;
use crate::value::{Attr, Attrs, Buffer, Builtin, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("import", "!", |m, args| import(m, args[0], None)),
    Builtin::new("scopedImport", "!!", |m, args| import(m, args[1], Some(m.attrs(args[0])?))),
    Builtin::new("readFile", "!", read_file),
    Builtin::new("readDir", "!", read_dir),
    Builtin::new("readFileType", "!", |m, args| {
        Ok(m.file_type_name(m.existing_type(&m.locate(&m.realised_path(args[0])?, false)?)?))
    }),
    Builtin::new("pathExists", "!", path_exists),
    Builtin::new("findFile", "!!", find_file),
    Builtin::new("getEnv", "!", get_env),
    Builtin::new("toPath", "!", |m, args| m.coerce_to_path(args[0]).map(Val::from)),
    Builtin::new("storePath", "!", store_path),
    Builtin::new("toFile", "!!", to_file),
    Builtin::new("path", "!", add_path),
    Builtin::new("filterSource", "!!", filter_source),
];

/// The path of `<nix/fetchurl.nix>`. It is the one that Nix gives it, though no such file exists.
const FETCHURL: &[u8] = b"/fetchurl.nix";

fn import(m: &Machine, file: Val, scope: Option<Attrs>) -> Result<Val> {
    let file = m.realised_path(file)?;
    if let Some(path) = StorePath::from_absolute_path(&file).ok().filter(StorePath::is_derivation) {
        m.locate(&file, false)?;
        return derivation::import(m, &path);
    }
    if file == FETCHURL {
        return m.import_embedded(FETCHURL, "<nix/fetchurl.nix>", include_bytes!("fetchurl.nix"));
    }
    match scope {
        Some(scope) => m.load(&m.expression_file(&file)?, scope.entries()),
        None => m.import(&file),
    }
}

fn read_file(m: &Machine, args: &[Val]) -> Result<Val> {
    let file = m.follow_links(&m.realised_path(args[0])?, true)?;
    let mut text = m.text();
    text.bytes = m.read_file(&file)?;
    if text.bytes.contains(&0) {
        bail!("cannot read '{}' as a string: it contains a NUL byte", file.as_bstr());
    }
    // A file in the store passes on those of its object's references that it mentions.
    let references = containing_object(&file).and_then(|object| m.host.references(&object).ok());
    for reference in references.unwrap_or_default() {
        if text.bytes.contains_str(nixbase32::encode(reference.digest())) {
            text.context.push(m.context_id(Dependency::Path(reference)));
        }
    }
    m.finish(text).map(Val::from)
}

fn read_dir(m: &Machine, args: &[Val]) -> Result<Val> {
    let folder = m.locate(&m.realised_path(args[0])?, true)?;
    if m.existing_type(&folder)? != FileType::Directory {
        bail!("cannot list '{}': it is not a folder", folder.as_bstr());
    }
    let entries = m.host.read_dir(from_bytes(&folder)).map_err(Error::from_host)?;
    let mut set = Buffer::with_capacity(&m.heap, entries.len());
    for (name, kind) in entries {
        set.push(Attr::new(m.symbols.intern(name.as_bytes()), m.file_type_name(kind)));
    }
    Ok(set.into_attrs().into())
}

fn path_exists(m: &Machine, args: &[Val]) -> Result<Val> {
    let spelling = args[0].as_str().map_or(&[][..], |text| text.bytes());
    let wants_folder = spelling.ends_with(b"/") || spelling.ends_with(b"/.");
    let real = m.follow_links(&m.realised_path(args[0])?, wants_folder)?;
    let kind = if m.may_read(&real) { m.file_type(&real)? } else { None };
    Ok(kind.is_some_and(|kind| !wants_folder || kind == FileType::Directory).into())
}

fn find_file(m: &Machine, args: &[Val]) -> Result<Val> {
    let name = m.plain_string(args[1])?.bytes();
    // The library is not an entry, so that `builtins.nixPath` is what it is in Nix.
    if let (Some(library), Some(rest @ ([] | [b'/', ..]))) =
        (&m.options.library, name.strip_prefix(b"store"))
    {
        let candidate = path::normalize(&[path::to_bytes(library), rest].concat());
        if m.may_read(&candidate) && m.file_type(&candidate)?.is_some() {
            return Ok(Val::path(&m.heap, &candidate));
        }
    }
    for &entry in m.items(args[0])? {
        let entry = m.attrs(entry)?;
        let prefix = entry.get(Sym::PREFIX).map_or(Ok(""), |prefix| m.utf8(prefix))?;
        let location = m.coerce(m.required(entry, Sym::PATH)?, Coercion::KEEP_PATHS)?;
        let rest = name.strip_prefix(prefix.as_bytes());
        let Some(rest) = rest.filter(|rest| prefix.is_empty() || matches!(rest, [] | [b'/', ..]))
        else {
            continue;
        };
        let folder = fetch::search_path_folder(m, &m.realise(location)?)?;
        // As in Nix, `..` does not leave the entry, and the result has no links in it.
        let inside = path::normalize(&[b"/", rest].concat());
        let real = m.follow_links(&path::normalize(&[folder, inside].concat()), true)?;
        if m.may_read(&real) && m.file_type(&real)?.is_some() {
            return Ok(Val::path(&m.heap, &real));
        }
    }
    if name == b"nix/fetchurl.nix" {
        return Ok(Val::path(&m.heap, FETCHURL));
    }
    let first = name.split(|&byte| byte == b'/').next().unwrap_or_default();
    let error = Error::new(format!("<{}> was not found in the search path", name.as_bstr()));
    Err(error.hint(format!("add it with '-I {}=FOLDER'", first.as_bstr())).catchable())
}

fn get_env(m: &Machine, args: &[Val]) -> Result<Val> {
    let name = from_bytes(m.plain_string(args[0])?.bytes());
    let value = std::env::var_os(name).filter(|_| !m.options.pure);
    Ok(m.new_string(value.unwrap_or_default().as_bytes()))
}

fn store_path(m: &Machine, args: &[Val]) -> Result<Val> {
    if m.options.pure {
        bail!("'storePath' cannot be used in pure mode");
    }
    let (given, mut text) = (m.coerce_to_path(args[0])?, m.text());
    text.push(given)?;
    if StorePath::from_absolute_path(&text.bytes).is_err() {
        text.bytes = m.follow_links(&text.bytes, true)?;
    }
    let Some(object) = containing_object(&text.bytes) else {
        bail!("the path '{}' is not in the store", text.bytes.as_bstr())
    };
    m.host.ensure_valid(&object).map_err(Error::from_host)?;
    text.context.push(m.context_id(Dependency::Path(object)));
    m.finish(text).map(Val::from)
}

fn to_file(m: &Machine, args: &[Val]) -> Result<Val> {
    let (name, contents) = (m.object_name(m.plain_string(args[0])?.bytes())?, m.string(args[1])?);
    let mut references = BTreeSet::new();
    for dependency in m.dependencies(contents) {
        match &*dependency {
            Dependency::Path(path) => references.insert(path.clone()),
            Dependency::Derivation(path) | Dependency::Output(path, _) => {
                let error = Error::new(format!(
                    "the file '{name}' of 'toFile' cannot refer to the derivation '{path}'"
                ));
                return Err(error.hint(
                    "write the file with a derivation, such as 'pkgs.writeText'".to_owned(),
                ));
            }
        };
    }
    let path = m.host.add_text(name, contents.bytes(), &references).map_err(Error::from_host)?;
    Ok(m.object_string(path).into())
}

fn filter_source(m: &Machine, args: &[Val]) -> Result<Val> {
    let (filter, source) = (m.function(args[0])?, m.realised_path(args[1])?);
    let name = m.object_name(path::base_name(&source))?;
    Ok(m.object_string(m.add_source(&m.locate(&source, true)?, name, true, None, Some(filter))?)
        .into())
}

fn add_path(m: &Machine, args: &[Val]) -> Result<Val> {
    let set = m.attrs(args[0])?;
    let [_, name, filter, recursive, hash] =
        m.arguments("path", set, ["path", "name", "filter", "recursive", "sha256"])?;
    let source = m.realised_path(m.required(set, Sym::PATH)?)?;
    let name = name.map(|name| m.plain_string(name)).transpose()?.map(|name| name.bytes());
    let name =
        m.object_name(name.filter(|name| !name.is_empty()).unwrap_or(path::base_name(&source)))?;
    let filter = filter.map(|filter| m.function(filter)).transpose()?;
    let recursive = recursive.map_or(Ok(true), |recursive| m.bool(recursive))?;
    let hash = hashes::expected_sha256(m, hash)?;
    let added = m.add_source(&m.locate(&source, true)?, name, recursive, hash.as_ref(), filter)?;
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
    Ok(m.object_string(added).into())
}
