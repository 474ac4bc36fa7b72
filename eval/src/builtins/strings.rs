//! Strings.

use crate::error::{Result, bail};
use crate::path;
use crate::runtime::{Coercion, Machine};
use crate::value::{Builtin, Str, Val, View};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("toString", "!", |m, args| m.coerce(args[0], Coercion::TO_STRING).map(Val::from)),
    Builtin::new("stringLength", "!", |m, args| {
        Ok(Val::count(m.coerce(args[0], Coercion::INTERPOLATE)?.bytes().len()))
    }),
    Builtin::new("substring", "!!!", substring),
    Builtin::new("concatStringsSep", "!!", concat_strings_sep),
    Builtin::new("replaceStrings", "!!!", replace_strings),
    Builtin::new("baseNameOf", "!", |m, args| {
        Ok(part(m, m.coerce(args[0], Coercion::KEEP_PATHS)?, path::base_name))
    }),
    Builtin::new("dirOf", "!", dir_of),
];

/// A part of a string, with all of its context.
#[inline(always)]
fn part(m: &Machine, string: Str, choose: impl FnOnce(&[u8]) -> &[u8]) -> Val {
    Str::new(&m.heap, choose(string.bytes())).with_context(&m.heap, string.context()).into()
}

fn substring(m: &Machine, args: &[Val]) -> Result<Val> {
    let Ok(start) = usize::try_from(m.int(args[0])?) else {
        bail!("'substring' cannot start at a negative position")
    };
    let length = usize::try_from(m.int(args[1])?).unwrap_or(usize::MAX);
    Ok(part(m, m.coerce(args[2], Coercion::INTERPOLATE)?, |text| {
        let rest = text.get(start..).unwrap_or_default();
        &rest[..length.min(rest.len())]
    }))
}

fn dir_of(m: &Machine, args: &[Val]) -> Result<Val> {
    match args[0].view() {
        View::Path(file) => Ok(Val::path(&m.heap, path::parent(file.bytes()))),
        _ => Ok(part(m, m.coerce(args[0], Coercion::KEEP_PATHS)?, path::parent)),
    }
}

fn concat_strings_sep(m: &Machine, args: &[Val]) -> Result<Val> {
    let (separator, mut text) = (m.string(args[0])?, m.text());
    text.context.extend_from_slice(separator.context_ids());
    for (index, &item) in m.items(args[1])?.iter().enumerate() {
        if index > 0 {
            text.bytes.extend_from_slice(separator.bytes());
        }
        m.coerce_into(&mut text, item, Coercion::INTERPOLATE)?;
    }
    m.finish(text).map(Val::from)
}

fn replace_strings(m: &Machine, args: &[Val]) -> Result<Val> {
    let (patterns, replacements) = (m.items(args[0])?, m.items(args[1])?);
    if patterns.len() != replacements.len() {
        bail!(
            "'replaceStrings' was given {} patterns but {} replacements",
            patterns.len(),
            replacements.len()
        );
    }
    let patterns = patterns
        .iter()
        .map(|&pattern| m.string(pattern).map(Str::bytes))
        .collect::<Result<Vec<_>>>()?;
    let mut may_start = [patterns.iter().any(|pattern| pattern.is_empty()); 256];
    for &first in patterns.iter().filter_map(|pattern| pattern.first()) {
        may_start[first as usize] = true;
    }
    let subject = m.string(args[2])?;
    let (mut rest, mut text) = (subject.bytes(), m.text());
    text.context.extend_from_slice(subject.context_ids());
    loop {
        let (plain, others) =
            rest.split_at(rest.iter().take_while(|&&byte| !may_start[byte as usize]).count());
        text.bytes.extend_from_slice(plain);
        rest = others;
        if let Some(index) = patterns.iter().position(|pattern| rest.starts_with(pattern)) {
            text.push(m.string(replacements[index])?)?;
            if !patterns[index].is_empty() {
                rest = &rest[patterns[index].len()..];
                continue;
            }
        }
        let Some(&byte) = rest.split_off_first() else { return m.finish(text).map(Val::from) };
        text.bytes.push(byte);
    }
}
