//! The builtins `fetchurl`, `fetchTarball` and `fetchGit`. This module checks their arguments and
//! builds their results. The host, which is the program that embeds the evaluator, does the
//! downloading.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use bstr::ByteSlice;

use super::hashes;
use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::host::{GitRequest, GitTree, UrlRequest};
use crate::path::{self, to_bytes};
use crate::runtime::{Coercion, coerce, store};
use crate::symbol::Symbol;
use crate::value::Strictness::{Lazy, Strict};
use crate::value::{Attr, Attrs, HeapBuffer, NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("fetchurl", &[Strict], |interp, args| {
        fetch_url(interp, args[0], UrlFetcher::File)
    }),
    NixBuiltin::new("fetchTarball", &[Strict], |interp, args| {
        fetch_url(interp, args[0], UrlFetcher::Tarball)
    }),
    NixBuiltin::new("fetchGit", &[Strict], fetch_git),
    NixBuiltin::new("fetchMercurial", &[Lazy], |_, _| {
        bail!("'fetchMercurial' is not supported; use 'fetchGit' or 'fetchTarball'")
    }),
    // This is only a global variable. `unsupported_reason` keeps it out of `builtins`.
    NixBuiltin::new("fetchTree", &[Lazy], |_, _| Err(Error::new(NO_FLAKES))),
];

const NO_FLAKES: &str = "flakes are not supported; use 'import' with 'fetchGit' or 'fetchTarball'";

/// For an experimental builtin that this evaluator lacks, returns the explanation for the user.
/// These names are absent from `builtins`, as in a Nix without the feature, because Nix code
/// detects a feature with a test such as `builtins ? getFlake`.
pub(crate) fn unsupported_reason(name: &[u8]) -> Option<&'static str> {
    match name {
        b"getFlake" | b"fetchTree" | b"parseFlakeRef" | b"flakeRefToString" => Some(NO_FLAKES),
        b"fetchClosure" | b"outputOf" => Some("this experimental feature of Nix is not supported"),
        _ => None,
    }
}

/// Returns a fetcher's argument as a set. An argument that is not a set is the `url`.
fn argument_set(interp: &Interpreter, argument: RawValue) -> Attrs {
    argument
        .as_attrs()
        .unwrap_or_else(|| Attrs::new(&interp.heap, &[Attr::new(interp.intern("url"), argument)]))
}

/// The two builtins that download a URL.
#[derive(Clone, Copy, PartialEq)]
enum UrlFetcher {
    /// `fetchurl`
    File,
    /// `fetchTarball`
    Tarball,
}

fn fetch_url(interp: &Interpreter, argument: RawValue, fetcher: UrlFetcher) -> Result<RawValue> {
    let unpack = fetcher == UrlFetcher::Tarball;
    let builtin = if unpack { "fetchTarball" } else { "fetchurl" };
    let set = argument_set(interp, argument);
    let [_, name, hash] = interp.named_arguments(builtin, set, ["url", "name", "sha256"])?;
    let url = interp.force_utf8(interp.required_attr(set, interp.intern("url"))?)?;
    let name =
        name.map_or(Ok(if unpack { "source" } else { "" }), |name| interp.force_utf8(name))?;
    let name = if name.is_empty() { path::base_name(url.as_bytes()) } else { name.as_bytes() };
    let name = store::check_name(name).map_err(|error| {
        error.hint(format!("pass '{builtin}' a set with 'url' and a valid 'name'"))
    })?;
    let hash = hashes::expected_sha256(interp, hash)?;
    if interp.options.pure && hash.is_none() {
        bail!("'{builtin}' needs a 'sha256' in pure mode");
    }
    let fetched = interp.host.fetch_url(&UrlRequest { url, name, unpack, expected: hash.as_ref() });
    Ok(store::path_string(interp, fetched.map_err(Error::from_host)?).into())
}

/// Returns the absolute directory that an entry of the search path stands for. If the entry is a
/// URL, the tarball is downloaded.
pub(super) fn search_path_directory(interp: &Interpreter, location: &[u8]) -> Result<Vec<u8>> {
    if location.starts_with(b"/") {
        return Ok(location.to_vec());
    }
    if location.starts_with(b"flake:") {
        bail!("{NO_FLAKES}");
    }
    if location.contains_str("://") {
        let tree = fetch_url(interp, interp.new_string(location), UrlFetcher::Tarball)?;
        return Ok(interp.force_string(tree)?.bytes().to_vec());
    }
    let current = std::env::current_dir()
        .map_err(|error| Error::new(format!("cannot find the current directory: {error}")))?;
    Ok(path::resolve(to_bytes(&current), location))
}

fn fetch_git(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let set = argument_set(interp, args[0]);
    let names = [
        "url",
        "name",
        "rev",
        "ref",
        "submodules",
        "shallow",
        "allRefs",
        "exportIgnore",
        "narHash",
        "revCount",
        "lastModified",
    ];
    let [
        _,
        name,
        rev,
        reference,
        submodules,
        shallow,
        all_refs,
        export_ignore,
        hash,
        rev_count,
        last_modified,
    ] = interp.named_arguments("fetchGit", set, names)?;
    let text = |value: Option<RawValue>| {
        value.map(|value| interp.force_utf8(value).map(str::to_owned)).transpose()
    };
    let flag = |value: Option<RawValue>, default| {
        value.map_or(Ok(default), |value| interp.force_bool(value))
    };
    let url = coerce::to_string(
        interp,
        interp.required_attr(set, interp.intern("url"))?,
        Coercion::KEEP_PATHS,
    )?;
    let submodules = flag(submodules, false)?;
    let request = GitRequest {
        url: interp.force_utf8(url.without_context().into())?.to_owned(),
        name: store::check_name(text(name)?.as_deref().unwrap_or("source").as_bytes())?.to_owned(),
        rev: text(rev)?.map(|rev| rev.to_ascii_lowercase()),
        reference: text(reference)?,
        submodules,
        shallow: flag(shallow, false)?,
        all_refs: flag(all_refs, false)?,
        export_ignore: flag(export_ignore, !submodules)?,
    };
    let hash = hashes::expected_sha256(interp, hash)?;
    match &request.rev {
        Some(rev) if rev.len() != 40 || !rev.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
            bail!("'{rev}' is not the full hash of a Git commit; pass a branch or tag as 'ref'")
        }
        None if interp.options.pure && hash.is_none() => {
            bail!("'fetchGit' needs a 'rev' or a 'narHash' in pure mode")
        }
        _ => {}
    }
    let tree = interp.host.fetch_git(&request).map_err(Error::from_host)?;
    if let Some(hash) = hash.filter(|hash| *hash != tree.nar_hash) {
        let expected = hash.to_sri_string();
        let found = tree.nar_hash.to_sri_string();
        bail!("hash mismatch in '{}': expected {expected}, found {found}", request.url);
    }
    for (name, expected, found) in [
        ("revCount", rev_count, tree.rev_count),
        ("lastModified", last_modified, tree.last_modified),
    ] {
        if let Some(expected) = expected
            && interp.force_int(expected)? != found as i64
        {
            bail!("the '{name}' of '{}' is {found}, which differs from the argument", request.url);
        }
    }
    Ok(git_result(interp, tree, submodules))
}

/// Builds the set that `fetchGit` returns.
fn git_result(interp: &Interpreter, tree: GitTree, submodules: bool) -> RawValue {
    let mut set = HeapBuffer::with_capacity(&interp.heap, 10);
    set.push(Attr::new(Symbol::OUT_PATH, store::path_string(interp, tree.path)));
    let mut add = |name, value| set.push(Attr::new(interp.intern(name), value));
    // As in Nix, a tree with uncommitted changes, or without any commit, has a `rev` of zeros.
    let rev = tree.rev.clone().filter(|_| !tree.dirty).unwrap_or_else(|| "0".repeat(40));
    add("rev", interp.new_string(&rev));
    add("shortRev", interp.new_string(format!("{rev:.7}")));
    if tree.dirty
        && let Some(head) = tree.rev
    {
        add("dirtyRev", interp.new_string(format!("{head}-dirty")));
        add("dirtyShortRev", interp.new_string(format!("{head:.7}-dirty")));
    }
    add("revCount", RawValue::from_usize(if tree.dirty { 0 } else { tree.rev_count as usize }));
    add("narHash", interp.new_string(tree.nar_hash.to_sri_string()));
    add("submodules", submodules.into());
    add("lastModified", RawValue::from_usize(tree.last_modified as usize));
    add("lastModifiedDate", interp.new_string(timestamp(tree.last_modified)));
    set.into_attrs().into()
}

/// Formats a Unix time in UTC as `YYYYMMDDhhmmss`.
fn timestamp(seconds: u64) -> String {
    // SAFETY: all zeros is a valid `tm`, and `gmtime_r` writes only to `time`.
    let time = unsafe {
        let mut time = std::mem::zeroed();
        libc::gmtime_r(&(seconds as i64), &mut time);
        time
    };
    let year = time.tm_year.saturating_add(1900);
    let month = time.tm_mon + 1;
    format!(
        "{year:04}{month:02}{:02}{:02}{:02}{:02}",
        time.tm_mday, time.tm_hour, time.tm_min, time.tm_sec
    )
}
