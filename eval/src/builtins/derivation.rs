//! The sets that stand for derivations. `instantiate` makes the derivation itself, when a path of
//! one of these sets is first needed.

use store_core::{Derivation, StorePath, own_placeholder, upstream_placeholder};

use super::instantiate::instantiate;
use super::sets::get_attr;
use crate::error::{Error, Result, bail};
use crate::runtime::{Dependency, Machine};
use crate::symbol::Sym;
use crate::value::{Attr, Attrs, Buffer, Builtin, List, Thunk, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("derivation", "!", derivation),
    Builtin::new("derivationStrict", "!", derivation_strict),
    Builtin::new("placeholder", "!", |m, args| Ok(m.new_string(own_placeholder(m.utf8(args[0])?)))),
];

static INSTANTIATE: Builtin = Builtin::new("derivation", "!", derivation_strict);
static GET_PATH: Builtin = Builtin::new("derivation", "!!", get_attr);

fn derivation(m: &Machine, args: &[Val]) -> Result<Val> {
    let given = m.attrs(args[0])?;
    let outputs = match given.get(Sym::OUTPUTS) {
        Some(outputs) => {
            m.items(outputs)?.iter().map(|&name| m.name_of(name)).collect::<Result<_>>()?
        }
        None => vec![Sym::OUT],
    };
    let paths = Val::applied(&m.heap, (&INSTANTIATE).into(), args[0]);
    let path = |name| Val::applied_named(&m.heap, (&GET_PATH).into(), name, paths);
    let shared = [Attr::new(Sym::DRV_PATH, path(Sym::DRV_PATH)), Attr::new(Sym::DRV_ATTRS, given)];
    output_sets(m, given, &shared, &outputs, |name| Ok(path(name)))
}

/// Makes a set for each output, each of which holds all the others, and returns the first.
fn output_sets(
    m: &Machine,
    base: Attrs,
    shared: &[Attr],
    outputs: &[Sym],
    path: impl Fn(Sym) -> Result<Val>,
) -> Result<Val> {
    if outputs.is_empty() {
        bail!("a derivation must have at least one output");
    }
    let mut promises = Buffer::with_capacity(&m.heap, outputs.len());
    outputs.iter().for_each(|_| promises.push(Val::from(Thunk::promise(&m.heap))));
    let all: List = promises.into_list();
    for (&output, promise) in
        outputs.iter().zip(all.items().iter().filter_map(|promise| promise.as_thunk()))
    {
        let mut added = Buffer::with_capacity(&m.heap, 4 + shared.len() + outputs.len());
        added.push(Attr::new(Sym::TYPE, m.symbols.string(Sym::DERIVATION)));
        added.push(Attr::new(Sym::OUT_PATH, path(output)?));
        added.push(Attr::new(Sym::OUTPUT_NAME, m.symbols.string(output)));
        added.push(Attr::new(Sym::ALL, all));
        added.extend(shared);
        outputs.iter().zip(all.items()).for_each(|(&name, &set)| added.push(Attr::new(name, set)));
        promise.finish(base.update(&m.heap, added.into_attrs()).into());
    }
    m.force(all.items()[0])
}

fn derivation_strict(m: &Machine, args: &[Val]) -> Result<Val> {
    instantiate(m, m.attrs(args[0])?).map(Val::from)
}

/// The set of `drvPath` and the path of each output.
pub(super) fn paths(m: &Machine, path: &StorePath, derivation: &Derivation) -> Result<Attrs> {
    let mut set = Buffer::with_capacity(&m.heap, 1 + derivation.outputs.len());
    set.push(Attr::new(
        Sym::DRV_PATH,
        m.dependent_string(&path.to_absolute_path(), Dependency::Derivation(path.clone())),
    ));
    for name in derivation.outputs.keys() {
        let known = derivation.output_path(name).map_err(Error::from_store)?;
        let text = known
            .map_or_else(|| upstream_placeholder(path, name), |known| known.to_absolute_path());
        set.push(Attr::new(
            m.intern(name),
            m.dependent_string(&text, Dependency::Output(path.clone(), name.clone())),
        ));
    }
    Ok(set.into_attrs())
}

/// What importing a `.drv` file gives.
pub(super) fn import(m: &Machine, path: &StorePath) -> Result<Val> {
    let derivation = m.host.read_derivation(path).map_err(Error::from_host)?;
    let paths = paths(m, path, &derivation)?;
    let name = m.new_string(derivation.variable("name").unwrap_or_default());
    let shared =
        [Attr::new(Sym::DRV_PATH, m.required(paths, Sym::DRV_PATH)?), Attr::new(Sym::NAME, name)];
    let outputs: Vec<Sym> = derivation.outputs.keys().map(|name| m.intern(name)).collect();
    output_sets(m, Attrs::new(&m.heap, &[]), &shared, &outputs, |name| m.required(paths, name))
}
