//! The regular expression builtins `match` and `split`.
//!
//! New values are gathered in a [`HeapBuffer`], because the garbage collector does not scan a
//! `Vec`.

use std::rc::Rc;

use bstr::ByteSlice;

use crate::Interpreter;
use crate::error::{Error, Result};
use crate::regex::{Matcher, Regex};
use crate::value::Strictness::Strict;
use crate::value::{HeapBuffer, List, NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("match", &[Strict, Strict], match_whole),
    NixBuiltin::new("split", &[Strict, Strict], split),
];

/// How many compiled regular expressions are cached. A full cache is emptied.
const MAX_CACHED_REGEXES: usize = 4096;
/// How many bytes of a pattern an error message quotes.
const MAX_QUOTED_BYTES: usize = 200;

/// Compiles a pattern, or returns it from the cache.
fn regex(interp: &Interpreter, pattern: RawValue) -> Result<Rc<Regex>> {
    let pattern = interp.force_string_no_context(pattern)?.bytes();
    let mut cache = interp.regexes.borrow_mut();
    if let Some(regex) = cache.get(pattern) {
        return Ok(regex.clone());
    }
    let invalid = |reason| {
        let (start, rest) = pattern.split_at(pattern.len().min(MAX_QUOTED_BYTES));
        let more = if rest.is_empty() { "" } else { "…" };
        Error::new(format!("invalid regular expression '{}{more}': {reason}", start.as_bstr()))
    };
    let regex = Rc::new(Regex::new(pattern).map_err(invalid)?);
    if cache.len() == MAX_CACHED_REGEXES {
        cache.clear();
    }
    cache.insert(pattern.to_vec(), regex.clone());
    Ok(regex)
}

/// Returns the list of the last match's groups. A group that did not take part is null.
fn groups(interp: &Interpreter, matcher: &Matcher) -> RawValue {
    let groups = matcher.groups();
    let mut list = HeapBuffer::with_capacity(&interp.heap, groups.len());
    for group in groups {
        list.push(group.map_or(RawValue::NULL, |text| interp.new_string(text)));
    }
    list.into_list().into()
}

/// Implements `match pattern string`.
fn match_whole(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let regex = regex(interp, args[0])?;
    let mut matcher = regex.matcher(interp.force_string(args[1])?.bytes()).map_err(Error::new)?;
    Ok(if matcher.matches_all() { groups(interp, &matcher) } else { RawValue::NULL })
}

/// Implements `split pattern string`.
fn split(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let regex = regex(interp, args[0])?;
    let text = interp.force_string(args[1])?.bytes();
    let mut matcher = regex.matcher(text).map_err(Error::new)?;
    let mut list = HeapBuffer::with_capacity(&interp.heap, 0);
    let mut consumed = 0;
    while let Some(found) = matcher.next_match() {
        list.push(interp.new_string(&text[consumed..found.start]));
        list.push(groups(interp, &matcher));
        consumed = found.end;
    }
    // Without a match, the result is the original string with its context.
    if list.is_empty() {
        return Ok(List::new(&interp.heap, &args[1..]).into());
    }
    list.push(interp.new_string(&text[consumed..]));
    Ok(list.into_list().into())
}
