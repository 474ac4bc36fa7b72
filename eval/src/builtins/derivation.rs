//! The builtin `derivation`, and the attribute sets that represent derivations in the language.
//!
//! These sets are lazy. The `instantiate` module creates the store derivation only when `drvPath`
//! or an `outPath` is first needed.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use store_core::{StorePath, own_placeholder};

use super::instantiate::{instantiate, path_attrs};
use super::sets::get_attr;
use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::symbol::Symbol;
use crate::value::Strictness::Strict;
use crate::value::{Attr, Attrs, HeapBuffer, List, NixBuiltin, RawValue, Thunk};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("derivation", &[Strict], derivation),
    NixBuiltin::new("derivationStrict", &[Strict], derivation_strict),
    NixBuiltin::new("placeholder", &[Strict], |interp, args| {
        Ok(interp.new_string(own_placeholder(interp.force_utf8(args[0])?)))
    }),
];

/// `derivationStrict` under the name `derivation`, so that traces name the builtin that the user
/// called.
static INSTANTIATE: NixBuiltin = NixBuiltin::new("derivation", &[Strict], derivation_strict);
/// `getAttr` under the name `derivation`, for the same reason as [`INSTANTIATE`].
static SELECT_PATH: NixBuiltin = NixBuiltin::new("derivation", &[Strict, Strict], get_attr);

fn derivation(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let given = interp.force_attrs(args[0])?;
    let outputs = match given.get(Symbol::OUTPUTS) {
        Some(outputs) => interp
            .force_list_items(outputs)?
            .iter()
            .map(|&name| interp.force_symbol(name))
            .collect::<Result<_>>()?,
        None => vec![Symbol::OUT],
    };
    let paths = RawValue::call_thunk(&interp.heap, (&INSTANTIATE).into(), args[0]);
    let path = |name| {
        RawValue::call_thunk_with_name_and_value(&interp.heap, (&SELECT_PATH).into(), name, paths)
    };
    let shared =
        [Attr::new(Symbol::DRV_PATH, path(Symbol::DRV_PATH)), Attr::new(Symbol::DRV_ATTRS, given)];
    output_sets(interp, given, &shared, &outputs, |name| Ok(path(name)))
}

/// Creates one set for each output, and returns the first. Each set contains:
///
/// - the attributes of `base` and of `shared`;
/// - an `outPath`, which `path` computes from the output's name;
/// - the set of every output, under that output's name and in the list `all`.
fn output_sets(
    interp: &Interpreter,
    base: Attrs,
    shared: &[Attr],
    outputs: &[Symbol],
    path: impl Fn(Symbol) -> Result<RawValue>,
) -> Result<RawValue> {
    if outputs.is_empty() {
        bail!("a derivation must have at least one output");
    }
    // The sets refer to each other, so each starts as a placeholder thunk.
    let mut placeholders = HeapBuffer::with_capacity(&interp.heap, outputs.len());
    for _ in outputs {
        placeholders.push(RawValue::from(Thunk::placeholder(&interp.heap)));
    }
    let all: List = placeholders.into_list();
    let thunks = all.items().iter().filter_map(|placeholder| placeholder.as_thunk());
    for (&output, placeholder) in outputs.iter().zip(thunks) {
        let mut added = HeapBuffer::with_capacity(&interp.heap, 4 + shared.len() + outputs.len());
        added.push(Attr::new(Symbol::TYPE, interp.symbols.string(Symbol::DERIVATION)));
        added.push(Attr::new(Symbol::OUT_PATH, path(output)?));
        added.push(Attr::new(Symbol::OUTPUT_NAME, interp.symbols.string(output)));
        added.push(Attr::new(Symbol::ALL, all));
        added.extend(shared);
        for (&name, &set) in outputs.iter().zip(all.items()) {
            added.push(Attr::new(name, set));
        }
        placeholder.finish(base.update(&interp.heap, added.into_attrs()).into());
    }
    interp.force(all.items()[0])
}

fn derivation_strict(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    instantiate(interp, interp.force_attrs(args[0])?).map(RawValue::from)
}

/// Returns the value of importing a `.drv` file.
pub(super) fn import(interp: &Interpreter, path: &StorePath) -> Result<RawValue> {
    let derivation = interp.host.read_derivation(path).map_err(Error::from_host)?;
    let paths = path_attrs(interp, path, &derivation)?;
    let name = interp.new_string(derivation.variable("name").unwrap_or_default());
    let shared = [
        Attr::new(Symbol::DRV_PATH, interp.required_attr(paths, Symbol::DRV_PATH)?),
        Attr::new(Symbol::NAME, name),
    ];
    let outputs: Vec<Symbol> = derivation.outputs.keys().map(|name| interp.intern(name)).collect();
    output_sets(interp, Attrs::new(&interp.heap, &[]), &shared, &outputs, |name| {
        interp.required_attr(paths, name)
    })
}
