//! The builtins that read and change the context of a string. The context is the set of store paths
//! and derivation outputs that the string refers to.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use store_core::StorePath;

use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::runtime::{Coercion, ContextElement, coerce};
use crate::symbol::Symbol;
use crate::value::Strictness::Strict;
use crate::value::{Attr, Attrs, HeapBuffer, NixBuiltin, NixString, RawValue, StringContext};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("hasContext", &[Strict], |interp, args| {
        Ok(interp.force_string(args[0])?.context().is_some().into())
    }),
    NixBuiltin::new("getContext", &[Strict], get_context),
    NixBuiltin::new("appendContext", &[Strict, Strict], append_context),
    NixBuiltin::new("unsafeDiscardStringContext", &[Strict], |interp, args| {
        Ok(coerce::to_string(interp, args[0], Coercion::INTERPOLATE)?.without_context().into())
    }),
    NixBuiltin::new("unsafeDiscardOutputDependency", &[Strict], discard_output_dependency),
    NixBuiltin::new("addDrvOutputDependencies", &[Strict], add_output_dependencies),
];

/// Returns the string with exactly these elements as its context.
fn replace_context(
    interp: &Interpreter,
    string: NixString,
    dependencies: impl IntoIterator<Item = ContextElement>,
) -> RawValue {
    let mut ids =
        dependencies.into_iter().map(|dependency| interp.contexts.intern(dependency)).collect();
    string.with_context(&interp.heap, StringContext::new(&interp.heap, &mut ids)).into()
}

fn get_context(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    // For each store path, its Boolean attributes and its output names. Booleans are not on the
    // garbage-collected heap, so they are safe in a `Vec`.
    let mut objects: BTreeMap<StorePath, (Vec<Attr>, Vec<String>)> = BTreeMap::new();
    for dependency in interp.contexts.elements_of(interp.force_string(args[0])?) {
        let (ContextElement::Path(path)
        | ContextElement::Derivation(path)
        | ContextElement::Output(path, _)) = &*dependency;
        let (flags, outputs) = objects.entry(path.clone()).or_default();
        match &*dependency {
            ContextElement::Path(_) => flags.push(Attr::new(Symbol::PATH, true)),
            ContextElement::Derivation(_) => {
                flags.push(Attr::new(interp.intern("allOutputs"), true));
            }
            ContextElement::Output(_, output) => outputs.push(output.clone()),
        }
    }
    let mut context = HeapBuffer::with_capacity(&interp.heap, objects.len());
    for (path, (flags, mut outputs)) in objects {
        let mut entry = HeapBuffer::with_capacity(&interp.heap, flags.len() + 1);
        entry.extend(&flags);
        if !outputs.is_empty() {
            outputs.sort();
            let mut names = HeapBuffer::with_capacity(&interp.heap, outputs.len());
            for output in &outputs {
                names.push(interp.new_string(output));
            }
            entry.push(Attr::new(Symbol::OUTPUTS, names.into_list()));
        }
        context.push(Attr::new(interp.intern(&path.to_absolute_path()), entry.into_attrs()));
    }
    Ok(context.into_attrs().into())
}

/// Implements `appendContext string context`, where `context` has the format of `getContext`.
fn append_context(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let string = interp.force_string(args[0])?;
    let mut dependencies: Vec<_> =
        interp.contexts.elements_of(string).map(|shared| (*shared).clone()).collect();
    for attr in interp.force_attrs(args[1])?.entries() {
        let name = interp.symbol_text(attr.name);
        let Ok(path) = StorePath::from_absolute_path(name) else {
            bail!("the context key '{name}' is not a store path")
        };
        interp.host.ensure_valid(&path).map_err(Error::from_host)?;
        dependencies.extend(parse_context_entry(interp, &path, interp.force_attrs(attr.value)?)?);
    }
    Ok(replace_context(interp, string, dependencies))
}

/// Converts one entry in the format of `getContext`, `{ path, allOutputs, outputs }`, to context
/// elements.
fn parse_context_entry(
    interp: &Interpreter,
    path: &StorePath,
    entry: Attrs,
) -> Result<Vec<ContextElement>> {
    let flag = |name| entry.get(name).map_or(Ok(false), |value| interp.force_bool(value));
    let mut dependencies = Vec::new();
    if flag(interp.intern("allOutputs"))? {
        dependencies.push(ContextElement::Derivation(path.clone()));
    }
    if let Some(outputs) = entry.get(Symbol::OUTPUTS) {
        for &output in interp.force_list_items(outputs)? {
            dependencies
                .push(ContextElement::Output(path.clone(), interp.force_utf8(output)?.to_owned()));
        }
    }
    if !dependencies.is_empty() && !path.is_derivation() {
        bail!("cannot depend on the outputs of '{path}', which is not a derivation");
    }
    if flag(Symbol::PATH)? {
        dependencies.push(ContextElement::Path(path.clone()));
    }
    Ok(dependencies)
}

/// Implements `unsafeDiscardOutputDependency`. A dependency on a derivation with all its outputs
/// becomes a dependency on the `.drv` file alone.
fn discard_output_dependency(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let string = coerce::to_string(interp, args[0], Coercion::INTERPOLATE)?;
    let weakened = interp.contexts.elements_of(string).map(|dependency| match &*dependency {
        ContextElement::Derivation(path) => ContextElement::Path(path.clone()),
        other => other.clone(),
    });
    Ok(replace_context(interp, string, weakened))
}

/// Implements `addDrvOutputDependencies`, the inverse of [`discard_output_dependency`].
fn add_output_dependencies(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let string = coerce::to_string(interp, args[0], Coercion::INTERPOLATE)?;
    let &[only] = string.context_ids() else {
        bail!(
            "the context of the string '{}' must have exactly one element, but has {}",
            string.bytes().as_bstr(),
            string.context_ids().len()
        );
    };
    match &*interp.contexts.element(only) {
        ContextElement::Output(path, output) => {
            bail!("expected a derivation, but found the output '{output}' of '{path}'")
        }
        ContextElement::Path(path) if !path.is_derivation() => {
            bail!("the path '{path}' is not a derivation")
        }
        ContextElement::Path(path) | ContextElement::Derivation(path) => {
            Ok(replace_context(interp, string, [ContextElement::Derivation(path.clone())]))
        }
    }
}
