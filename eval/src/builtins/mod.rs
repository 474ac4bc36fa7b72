//! The set `builtins`, and the variables that are in scope everywhere.
//!
//! Each submodule lists its builtins in a table, with the name, the strictness of each argument and
//! the function. The function receives its arguments as a slice, in which the strict ones are
//! already evaluated. It must return an evaluated value.
//!
//! A builtin must keep the values that it creates visible to the garbage collector. Gather them in
//! a [`HeapBuffer`], never in a `Vec`; [`crate::heap`] has the rules.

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

pub(crate) use fetch::unsupported_reason;

use std::time::SystemTime;

use crate::Interpreter;
use crate::path::to_bytes;
use crate::symbol::Symbol;
use crate::value::{Attr, Attrs, HeapBuffer, NixBuiltin, RawValue, Thunk};

static TABLES: [&[NixBuiltin]; 13] = [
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

/// The builtins that are global variables under their own name. The others are global with the
/// prefix `__`.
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

/// The version of Nix that this evaluator imitates.
const NIX_VERSION: &str = "2.26.3";
const LANGUAGE_VERSION: usize = 6;

/// Returns the variables that are in scope everywhere. The first call builds the set, and pins it
/// so that it is never collected.
fn globals(interp: &Interpreter) -> Attrs {
    *interp.globals.get_or_init(|| {
        let globals = build_globals(interp);
        RawValue::from(globals).pin(&interp.heap);
        globals
    })
}

/// Looks up a global variable, whose value is already evaluated. `in_library` is set for the Nix
/// code that is built into `store`, which also sees the functions that were added with
/// `Evaluator::register`.
pub(crate) fn lookup_global(
    interp: &Interpreter,
    name: Symbol,
    in_library: bool,
) -> Option<RawValue> {
    let extension = || interp.library_globals.get(&name).copied().filter(|_| in_library);
    globals(interp).get(name).or_else(extension)
}

pub(crate) fn global_names(interp: &Interpreter) -> impl Iterator<Item = Symbol> {
    globals(interp).entries().iter().map(|attr| attr.name)
}

/// Returns the set `builtins`.
pub(crate) fn builtins_set(interp: &Interpreter) -> Attrs {
    globals(interp)
        .get(Symbol::BUILTINS)
        .and_then(RawValue::as_attrs)
        .expect("`builtins` is a global")
}

/// Builds the set of global variables, one of which is `builtins`.
fn build_globals(interp: &Interpreter) -> Attrs {
    let mut builtins = HeapBuffer::with_capacity(&interp.heap, 128);
    let mut globals = HeapBuffer::with_capacity(&interp.heap, 128);
    let mut define = |name: &str, value: RawValue| {
        let symbol = interp.intern(name);
        if unsupported_reason(name.as_bytes()).is_none() {
            builtins.push(Attr::new(symbol, value));
        }
        let global =
            if UNPREFIXED.contains(&name) { symbol } else { interp.intern(&["__", name].concat()) };
        globals.push(Attr::new(global, value));
    };
    for builtin in TABLES.into_iter().flatten() {
        define(builtin.name, builtin.into());
    }
    define("true", RawValue::TRUE);
    define("false", RawValue::FALSE);
    define("null", RawValue::NULL);
    define("langVersion", RawValue::from_usize(LANGUAGE_VERSION));
    define("nixVersion", interp.new_string(NIX_VERSION));
    define("storeDir", interp.new_string(store_core::STORE_DIR));
    define("nixPath", search_path(interp));
    if !interp.options.pure {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        define("currentTime", RawValue::from_usize(now.as_secs() as usize));
        define("currentSystem", interp.new_string([std::env::consts::ARCH, "-linux"].concat()));
    }
    // `builtins.builtins` is the set itself.
    let self_reference = Thunk::placeholder(&interp.heap);
    builtins.push(Attr::new(Symbol::BUILTINS, self_reference));
    let builtins = builtins.into_attrs();
    self_reference.finish(builtins.into());
    globals.push(Attr::new(Symbol::BUILTINS, builtins));
    globals.into_attrs()
}

/// Builds `builtins.nixPath`.
fn search_path(interp: &Interpreter) -> RawValue {
    let mut entries = HeapBuffer::with_capacity(&interp.heap, interp.options.search_path.len());
    for (prefix, path) in &interp.options.search_path {
        let prefix = Attr::new(Symbol::PREFIX, interp.new_string(prefix));
        entries.push(
            interp.new_set(&[Attr::new(Symbol::PATH, interp.new_string(to_bytes(path))), prefix]),
        );
    }
    entries.into_list().into()
}
