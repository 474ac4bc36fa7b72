//! The set `builtins`, and the names that are in scope everywhere.
//!
//! Each module lists its functions in a table. A function gets its arguments as a slice, in which
//! those marked strict are evaluated, and it must return an evaluated value.

mod context;
mod control;
mod derivation;
mod fetch;
mod files;
mod formats;
mod hashes;
mod instantiate;
mod lists;
mod numbers;
mod patterns;
mod sets;
mod strings;
mod versions;

pub(crate) use fetch::why_left_out;

use std::time::SystemTime;

use crate::path::to_bytes;
use crate::runtime::Machine;
use crate::symbol::Sym;
use crate::value::{Attr, Attrs, Buffer, Builtin, Thunk, Val};

static TABLES: [&[Builtin]; 13] = [
    context::BUILTINS,
    control::BUILTINS,
    derivation::BUILTINS,
    fetch::BUILTINS,
    files::BUILTINS,
    formats::BUILTINS,
    hashes::BUILTINS,
    lists::BUILTINS,
    numbers::BUILTINS,
    patterns::BUILTINS,
    sets::BUILTINS,
    strings::BUILTINS,
    versions::BUILTINS,
];

/// The builtins that are in scope under their own name. The others have `__` in front.
const UNPREFIXED: [&str; 23] = [
    "abort",
    "baseNameOf",
    "break",
    "builtins",
    "derivation",
    "derivationStrict",
    "dirOf",
    "false",
    "fetchGit",
    "fetchMercurial",
    "fetchTarball",
    "fetchTree",
    "fromTOML",
    "import",
    "isNull",
    "map",
    "null",
    "placeholder",
    "removeAttrs",
    "scopedImport",
    "throw",
    "toString",
    "true",
];

const NIX_VERSION: &str = "2.26.3";
const LANGUAGE_VERSION: usize = 6;

pub(crate) fn globals(m: &Machine) -> Attrs {
    let (mut builtins, mut globals) =
        (Buffer::with_capacity(&m.heap, 128), Buffer::with_capacity(&m.heap, 128));
    let mut define = |name: &str, value: Val| {
        let sym = m.intern(name);
        if why_left_out(name.as_bytes()).is_none() {
            builtins.push(Attr::new(sym, value));
        }
        let global =
            if UNPREFIXED.contains(&name) { sym } else { m.intern(&["__", name].concat()) };
        globals.push(Attr::new(global, value));
    };
    for builtin in TABLES.into_iter().flatten() {
        define(builtin.name, builtin.into());
    }
    define("true", Val::TRUE);
    define("false", Val::FALSE);
    define("null", Val::NULL);
    define("langVersion", Val::count(LANGUAGE_VERSION));
    define("nixVersion", m.new_string(NIX_VERSION));
    define("storeDir", m.new_string(store_core::STORE_DIR));
    define("nixPath", search_path(m));
    if !m.options.pure {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        define("currentTime", Val::count(now.as_secs() as usize));
        define("currentSystem", m.new_string([std::env::consts::ARCH, "-linux"].concat()));
    }
    let itself = Thunk::promise(&m.heap);
    builtins.push(Attr::new(Sym::BUILTINS, itself));
    let builtins = builtins.into_attrs();
    itself.finish(builtins.into());
    globals.push(Attr::new(Sym::BUILTINS, builtins));
    globals.into_attrs()
}

fn search_path(m: &Machine) -> Val {
    let mut entries = Buffer::with_capacity(&m.heap, m.options.search_path.len());
    for (prefix, path) in &m.options.search_path {
        let prefix = Attr::new(Sym::PREFIX, m.new_string(prefix));
        entries.push(m.new_set(&[Attr::new(Sym::PATH, m.new_string(to_bytes(path))), prefix]));
    }
    entries.into_list().into()
}
