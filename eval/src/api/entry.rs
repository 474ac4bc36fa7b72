//! How a command line picks a value out of a file: `--arg` and `-A`.

use crate::error::{Error, Result, Step, bail};
use crate::runtime::Machine;
use crate::source::Pos;
use crate::symbol::Sym;
use crate::value::{Attrs, Buffer, Val};

impl Machine {
    pub(super) fn auto_call(&self, value: Val, arguments: Attrs) -> Result<Val> {
        let function = self.without_functors(value)?;
        let Some(pattern) = function.as_closure().and_then(|closure| closure.lambda().pattern)
        else {
            return Ok(function);
        };
        let mut accepted = Buffer::with_capacity(&self.heap, arguments.len());
        for formal in pattern.formals {
            match arguments.find(formal.name) {
                Some(argument) => accepted.push(*argument),
                None if formal.default.is_some() => {}
                None => {
                    let name = self.name(formal.name);
                    let hint = format!(
                        "give it a default, or pass it with '--arg {name} …' or '--argstr {name} …'"
                    );
                    let error =
                        Error::new(format!("the function's argument '{name}' has no value"));
                    return Err(error.hint(hint).at(formal.pos));
                }
            }
        }
        self.call(
            function,
            [if pattern.ellipsis { arguments } else { accepted.into_attrs() }.into()],
        )
    }

    /// The function that a set with `__functor` stands for, or else the evaluated value.
    pub(super) fn without_functors(&self, value: Val) -> Result<Val> {
        const MAX_FUNCTORS: usize = 10_000;
        let mut value = self.force(value)?;
        for _ in 0..MAX_FUNCTORS {
            match value.as_attrs().and_then(|set| set.get(Sym::FUNCTOR)) {
                Some(functor) => value = self.call(functor, [value])?,
                None => return Ok(value),
            }
        }
        let pos = value
            .as_attrs()
            .and_then(|set| set.find(Sym::FUNCTOR))
            .map_or(Pos::NONE, |attr| attr.pos);
        Err(Error::new("endless recursion: '__functor' never gives a function").at(pos))
    }

    pub(super) fn select(&self, mut value: Val, path: &str, arguments: Attrs) -> Result<Val> {
        let names: Vec<Sym> =
            split_attribute_path(path)?.iter().map(|name| self.intern(name)).collect();
        for (depth, &name) in names.iter().enumerate() {
            value = self.select_one(value, name, arguments).map_err(|mut error| {
                error
                    .0
                    .attribute_path
                    .extend(names[..=depth].iter().rev().map(|&name| Step::Name(name)));
                error
            })?;
        }
        self.force(value)
    }

    fn select_one(&self, value: Val, name: Sym, arguments: Attrs) -> Result<Val> {
        let value = self.auto_call(value, arguments)?;
        if let (Some(list), Ok(index)) =
            (value.as_list(), self.name(name).to_string().parse::<usize>())
        {
            return match list.items().get(index) {
                Some(&item) => self.force(item),
                None => bail!("index {index} is out of range for a list of {}", list.items().len()),
            };
        }
        let set = self.attrs(value)?;
        let attr = set.find(name).ok_or_else(|| self.missing_attribute(set, name))?;
        self.force(attr.value).map_err(|error| error.in_attribute(attr.pos, name))
    }
}

fn split_attribute_path(path: &str) -> Result<Vec<String>> {
    let (mut names, mut name, mut quoted) = (Vec::new(), String::new(), false);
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
        bail!("a name is empty in the attribute path '{path}'");
    }
    names.extend(Some(name).filter(|name| !name.is_empty()));
    Ok(names)
}
