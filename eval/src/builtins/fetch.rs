//! The arguments and results of the fetchers. The host does the fetching.

use bstr::ByteSlice;

use super::hashes;
use crate::error::{Error, Result, bail};
use crate::host::{GitRequest, GitTree, UrlRequest};
use crate::path::{self, to_bytes};
use crate::runtime::{Coercion, Machine};
use crate::symbol::Sym;
use crate::value::{Attr, Attrs, Buffer, Builtin, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("fetchurl", "!", |m, args| fetch_url(m, "fetchurl", args[0], false)),
    Builtin::new("fetchTarball", "!", |m, args| fetch_url(m, "fetchTarball", args[0], true)),
    Builtin::new("fetchGit", "!", fetch_git),
    Builtin::new("fetchMercurial", "~", |_, _| {
        bail!("Mercurial is left out; use 'fetchGit' or 'fetchTarball'")
    }),
    Builtin::new("fetchTree", "~", |_, _| Err(Error::new(NO_FLAKES))),
];

const NO_FLAKES: &str = "flakes are left out; use 'import' with 'fetchGit' or 'fetchTarball'";

/// These stay out of `builtins`, as in a Nix without their features, since programs test for them.
pub(crate) fn why_left_out(name: &[u8]) -> Option<&'static str> {
    match name {
        b"getFlake" | b"fetchTree" | b"parseFlakeRef" | b"flakeRefToString" => Some(NO_FLAKES),
        b"fetchClosure" | b"outputOf" => Some("it is an experimental feature that is left out"),
        _ => None,
    }
}

/// A fetcher's argument as a set. Anything else is the URL.
fn argument_set(m: &Machine, argument: Val) -> Attrs {
    argument
        .as_attrs()
        .unwrap_or_else(|| Attrs::new(&m.heap, &[Attr::new(m.intern("url"), argument)]))
}

fn fetch_url(m: &Machine, builtin: &str, argument: Val, unpack: bool) -> Result<Val> {
    let set = argument_set(m, argument);
    let [_, name, hash] = m.arguments(builtin, set, ["url", "name", "sha256"])?;
    let url = m.utf8(m.required(set, m.intern("url"))?)?;
    let name = name.map_or(Ok(if unpack { "source" } else { "" }), |name| m.utf8(name))?;
    let name = m.object_name(if name.is_empty() {
        path::base_name(url.as_bytes())
    } else {
        name.as_bytes()
    });
    let name = name.map_err(|error| {
        error.hint(format!("pass '{builtin}' a set with 'url' and a valid 'name'"))
    })?;
    let hash = hashes::expected_sha256(m, hash)?;
    if m.options.pure && hash.is_none() {
        bail!("'{builtin}' needs a 'sha256' in pure mode");
    }
    let fetched = m.host.fetch_url(&UrlRequest { url, name, unpack, expected: hash.as_ref() });
    Ok(m.object_string(fetched.map_err(Error::from_host)?).into())
}

/// The absolute folder that an entry of the search path stands for. A tarball is fetched.
pub(super) fn search_path_folder(m: &Machine, location: &[u8]) -> Result<Vec<u8>> {
    if location.starts_with(b"/") {
        return Ok(location.to_vec());
    }
    if location.starts_with(b"flake:") {
        bail!("{NO_FLAKES}");
    }
    if location.contains_str("://") {
        let tree = fetch_url(m, "fetchTarball", m.new_string(location), true)?;
        return Ok(m.string(tree)?.bytes().to_vec());
    }
    let current = std::env::current_dir()
        .map_err(|error| Error::new(format!("cannot find the current folder: {error}")))?;
    Ok(path::resolve(to_bytes(&current), location))
}

fn fetch_git(m: &Machine, args: &[Val]) -> Result<Val> {
    let set = argument_set(m, args[0]);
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
    ] = m.arguments("fetchGit", set, names)?;
    let text = |value: Option<Val>| value.map(|value| m.utf8(value).map(str::to_owned)).transpose();
    let flag = |value: Option<Val>, default| value.map_or(Ok(default), |value| m.bool(value));
    let url = m.coerce(m.required(set, m.intern("url"))?, Coercion::KEEP_PATHS)?;
    let submodules = flag(submodules, false)?;
    let request = GitRequest {
        url: m.utf8(url.plain().into())?.to_owned(),
        name: m.object_name(text(name)?.as_deref().unwrap_or("source").as_bytes())?.to_owned(),
        rev: text(rev)?.map(|rev| rev.to_ascii_lowercase()),
        reference: text(reference)?,
        submodules,
        shallow: flag(shallow, false)?,
        all_refs: flag(all_refs, false)?,
        export_ignore: flag(export_ignore, !submodules)?,
    };
    let hash = hashes::expected_sha256(m, hash)?;
    match &request.rev {
        Some(rev) if rev.len() != 40 || !rev.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
            bail!("'{rev}' is not the full hash of a Git commit; pass a branch or tag as 'ref'")
        }
        None if m.options.pure && hash.is_none() => {
            bail!("'fetchGit' needs a 'rev' or a 'narHash' in pure mode")
        }
        _ => {}
    }
    let tree = m.host.fetch_git(&request).map_err(Error::from_host)?;
    if let Some(hash) = hash.filter(|hash| *hash != tree.nar_hash) {
        let (expected, found) = (hash.to_sri_string(), tree.nar_hash.to_sri_string());
        bail!("hash mismatch in '{}': expected {expected}, found {found}", request.url);
    }
    for (name, expected, found) in [
        ("revCount", rev_count, tree.rev_count),
        ("lastModified", last_modified, tree.last_modified),
    ] {
        if expected
            .map(|expected| m.int(expected))
            .transpose()?
            .is_some_and(|expected| expected != found as i64)
        {
            bail!("the '{name}' of '{}' is {found}, which is not the one given", request.url);
        }
    }
    Ok(git_result(m, tree, submodules))
}

fn git_result(m: &Machine, tree: GitTree, submodules: bool) -> Val {
    let mut set = Buffer::with_capacity(&m.heap, 10);
    set.push(Attr::new(Sym::OUT_PATH, m.object_string(tree.path)));
    let mut add = |name, value| set.push(Attr::new(m.intern(name), value));
    let rev = tree.rev.clone().filter(|_| !tree.dirty).unwrap_or_else(|| "0".repeat(40));
    add("rev", m.new_string(&rev));
    add("shortRev", m.new_string(format!("{rev:.7}")));
    if let Some(head) = tree.rev.filter(|_| tree.dirty) {
        add("dirtyRev", m.new_string(format!("{head}-dirty")));
        add("dirtyShortRev", m.new_string(format!("{head:.7}-dirty")));
    }
    add("revCount", Val::count(if tree.dirty { 0 } else { tree.rev_count as usize }));
    add("narHash", m.new_string(tree.nar_hash.to_sri_string()));
    add("submodules", submodules.into());
    add("lastModified", Val::count(tree.last_modified as usize));
    add("lastModifiedDate", m.new_string(timestamp(tree.last_modified)));
    set.into_attrs().into()
}

/// A time in UTC, as `YYYYMMDDhhmmss`.
fn timestamp(seconds: u64) -> String {
    // SAFETY: zeros are a valid `tm`, and `gmtime_r` writes only to that.
    let time = unsafe {
        let mut time = std::mem::zeroed();
        libc::gmtime_r(&(seconds as i64), &mut time);
        time
    };
    let (year, month) = (time.tm_year.saturating_add(1900), time.tm_mon + 1);
    format!(
        "{year:04}{month:02}{:02}{:02}{:02}{:02}",
        time.tm_mday, time.tm_hour, time.tm_min, time.tm_sec
    )
}
