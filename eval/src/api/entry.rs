//! Selects a value from a file in the way that Nix's command line does. `-A` follows an attribute
//! path, and functions along the path are called with the values of `--arg` and `--argstr`.

use crate::Interpreter;
use crate::error::{Error, Result, ValuePathStep, bail};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::{Attrs, HeapBuffer, RawValue};

/// If `value` is a function with a set pattern, calls it with those `arguments` that the
/// pattern accepts. Returns any other value evaluated.
pub(super) fn auto_call(
    interp: &Interpreter,
    value: RawValue,
    arguments: Attrs,
) -> Result<RawValue> {
    let function = without_functors(interp, value)?;
    let Some(pattern) = function.as_closure().and_then(|closure| closure.lambda().pattern) else {
        return Ok(function);
    };
    let mut accepted = HeapBuffer::with_capacity(&interp.heap, arguments.len());
    for formal in pattern.formals {
        match arguments.find(formal.name) {
            Some(argument) => accepted.push(*argument),
            None if formal.default.is_some() => {}
            None => {
                let name = interp.symbol_text(formal.name);
                let hint = format!(
                    "give the argument a default, or pass it with '--arg {name} …' or '--argstr {name} …'"
                );
                let error = Error::new(format!("the function's argument '{name}' has no value"));
                return Err(error.hint(hint).at(formal.pos));
            }
        }
    }
    let argument = if pattern.ellipsis { arguments } else { accepted.into_attrs() };
    interp.call(function, [argument.into()])
}

/// Evaluates a value. While the result is a set with `__functor`, calls that `__functor` with the
/// set, and continues with the result.
pub(super) fn without_functors(interp: &Interpreter, value: RawValue) -> Result<RawValue> {
    const MAX_FUNCTORS: usize = 10_000;
    let mut value = interp.force(value)?;
    for _ in 0..MAX_FUNCTORS {
        match value.as_attrs().and_then(|set| set.get(Symbol::FUNCTOR)) {
            Some(functor) => value = interp.call(functor, [value])?,
            None => return Ok(value),
        }
    }
    let pos = value
        .as_attrs()
        .and_then(|set| set.find(Symbol::FUNCTOR))
        .map_or(Pos::NONE, |attr| attr.pos);
    Err(Error::new("endless recursion: '__functor' never gives a function").at(pos))
}

/// Follows an attribute path from `value`, and evaluates the value at its end.
pub(super) fn select(
    interp: &Interpreter,
    mut value: RawValue,
    path: &str,
    arguments: Attrs,
) -> Result<RawValue> {
    let names: Vec<Symbol> =
        split_attribute_path(path)?.iter().map(|name| interp.intern(name)).collect();
    for (depth, &name) in names.iter().enumerate() {
        value = select_one(interp, value, name, arguments).map_err(|mut error| {
            let steps = names[..=depth].iter().rev().map(|&name| ValuePathStep::Name(name));
            error.details.attribute_path.extend(steps);
            error
        })?;
    }
    interp.force(value)
}

/// Passes `value` through [`auto_call`], and selects one attribute or list index from the result.
fn select_one(
    interp: &Interpreter,
    value: RawValue,
    name: Symbol,
    arguments: Attrs,
) -> Result<RawValue> {
    let value = auto_call(interp, value, arguments)?;
    if let Some(list) = value.as_list()
        && let Ok(index) = interp.symbol_text(name).to_string().parse::<usize>()
    {
        return match list.items().get(index) {
            Some(&item) => interp.force(item),
            None => bail!("index {index} is out of range for a list of {}", list.items().len()),
        };
    }
    let set = interp.force_attrs(value)?;
    let attr = set.find(name).ok_or_else(|| interp.missing_attribute(set, name))?;
    interp.force(attr.value).map_err(|error| error.in_attribute(attr.pos, name))
}

/// Splits a path such as `a."b.c".0` at the dots that are outside quotes.
fn split_attribute_path(path: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut name = String::new();
    let mut quoted = false;
    for character in path.chars() {
        match character {
            '"' => quoted = !quoted,
            '.' if !quoted => names.push(std::mem::take(&mut name)),
            _ => name.push(character),
        }
    }
    if quoted {
        bail!("a quote is never closed in the attribute path '{path}'");
    }
    if names.iter().any(String::is_empty) {
        bail!("the attribute path '{path}' contains an empty name");
    }
    if !name.is_empty() {
        names.push(name);
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::split_attribute_path;

    #[test]
    fn quotes_protect_dots() {
        assert_eq!(split_attribute_path(r#"a."b.c".0"#).unwrap(), ["a", "b.c", "0"]);
        assert!(split_attribute_path("").unwrap().is_empty());
    }

    #[test]
    fn empty_names_and_open_quotes_are_rejected() {
        assert!(split_attribute_path("a..b").is_err());
        assert!(split_attribute_path("\"a").is_err());
    }
}
