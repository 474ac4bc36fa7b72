//! Reading and changing the context of a string.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use store_core::StorePath;

use crate::error::{Error, Result, bail};
use crate::runtime::{Coercion, Dependency, Machine};
use crate::symbol::Sym;
use crate::value::{Attr, Attrs, Buffer, Builtin, Context, Str, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("hasContext", "!", |m, args| Ok(m.string(args[0])?.context().is_some().into())),
    Builtin::new("getContext", "!", get_context),
    Builtin::new("appendContext", "!!", append_context),
    Builtin::new("unsafeDiscardStringContext", "!", |m, args| {
        Ok(m.coerce(args[0], Coercion::INTERPOLATE)?.plain().into())
    }),
    Builtin::new("unsafeDiscardOutputDependency", "!", discard_output_dependency),
    Builtin::new("addDrvOutputDependencies", "!", add_output_dependencies),
];

fn replace_context(
    m: &Machine,
    string: Str,
    dependencies: impl IntoIterator<Item = Dependency>,
) -> Val {
    let mut ids = dependencies.into_iter().map(|dependency| m.context_id(dependency)).collect();
    string.with_context(&m.heap, Context::new(&m.heap, &mut ids)).into()
}

fn get_context(m: &Machine, args: &[Val]) -> Result<Val> {
    let mut objects: BTreeMap<StorePath, (Vec<Attr>, Vec<String>)> = BTreeMap::new();
    for dependency in m.dependencies(m.string(args[0])?) {
        let (Dependency::Path(path) | Dependency::Derivation(path) | Dependency::Output(path, _)) =
            &*dependency;
        let (flags, outputs) = objects.entry(path.clone()).or_default();
        match &*dependency {
            Dependency::Path(_) => flags.push(Attr::new(Sym::PATH, true)),
            Dependency::Derivation(_) => flags.push(Attr::new(m.intern("allOutputs"), true)),
            Dependency::Output(_, output) => outputs.push(output.clone()),
        }
    }
    let mut context = Buffer::with_capacity(&m.heap, objects.len());
    for (path, (flags, mut outputs)) in objects {
        let mut uses = Buffer::with_capacity(&m.heap, flags.len() + 1);
        uses.extend(&flags);
        if !outputs.is_empty() {
            outputs.sort();
            let mut names = Buffer::with_capacity(&m.heap, outputs.len());
            outputs.iter().for_each(|output| names.push(m.new_string(output)));
            uses.push(Attr::new(Sym::OUTPUTS, names.into_list()));
        }
        context.push(Attr::new(m.intern(&path.to_absolute_path()), uses.into_attrs()));
    }
    Ok(context.into_attrs().into())
}

fn append_context(m: &Machine, args: &[Val]) -> Result<Val> {
    let string = m.string(args[0])?;
    let mut dependencies: Vec<_> = m.dependencies(string).map(|shared| (*shared).clone()).collect();
    for attr in m.attrs(args[1])?.entries() {
        let name = m.name(attr.name);
        let Ok(path) = StorePath::from_absolute_path(name) else {
            bail!("the context key '{name}' is not a store path")
        };
        m.host.ensure_valid(&path).map_err(Error::from_host)?;
        dependencies.extend(parse_uses(m, &path, m.attrs(attr.value)?)?);
    }
    Ok(replace_context(m, string, dependencies))
}

fn parse_uses(m: &Machine, path: &StorePath, uses: Attrs) -> Result<Vec<Dependency>> {
    let flag = |name| uses.get(name).map_or(Ok(false), |value| m.bool(value));
    let mut dependencies = Vec::new();
    if flag(m.intern("allOutputs"))? {
        dependencies.push(Dependency::Derivation(path.clone()));
    }
    for &output in uses.get(Sym::OUTPUTS).map_or(Ok(&[][..]), |outputs| m.items(outputs))? {
        dependencies.push(Dependency::Output(path.clone(), m.utf8(output)?.to_owned()));
    }
    if !dependencies.is_empty() && !path.is_derivation() {
        bail!("cannot depend on the outputs of '{path}', which is not a derivation");
    }
    dependencies.extend(flag(Sym::PATH)?.then(|| Dependency::Path(path.clone())));
    Ok(dependencies)
}

fn discard_output_dependency(m: &Machine, args: &[Val]) -> Result<Val> {
    let string = m.coerce(args[0], Coercion::INTERPOLATE)?;
    let weakened = m.dependencies(string).map(|dependency| match &*dependency {
        Dependency::Derivation(path) => Dependency::Path(path.clone()),
        other => other.clone(),
    });
    Ok(replace_context(m, string, weakened))
}

fn add_output_dependencies(m: &Machine, args: &[Val]) -> Result<Val> {
    let string = m.coerce(args[0], Coercion::INTERPOLATE)?;
    let &[only] = string.context_ids() else {
        bail!(
            "the string '{}' must depend on exactly one thing, not {}",
            string.bytes().as_bstr(),
            string.context_ids().len()
        );
    };
    match &*m.dependency(only) {
        Dependency::Output(path, output) => {
            bail!("expected a derivation, but found the output '{output}' of '{path}'")
        }
        Dependency::Path(path) if !path.is_derivation() => {
            bail!("the path '{path}' is not a derivation")
        }
        Dependency::Path(path) | Dependency::Derivation(path) => {
            Ok(replace_context(m, string, [Dependency::Derivation(path.clone())]))
        }
    }
}
