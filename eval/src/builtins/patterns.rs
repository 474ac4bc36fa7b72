//! `match` and `split`.

use std::rc::Rc;

use bstr::ByteSlice;

use crate::error::{Error, Result};
use crate::regex::{Matcher, Regex};
use crate::runtime::Machine;
use crate::value::{Buffer, Builtin, List, Val};

pub(super) static BUILTINS: &[Builtin] =
    &[Builtin::new("match", "!!", match_whole), Builtin::new("split", "!!", split)];

/// How many compiled expressions are remembered.
const CACHED: usize = 4096;
/// How many bytes of an expression a message quotes.
const SHOWN: usize = 200;

fn regex(m: &Machine, pattern: Val) -> Result<Rc<Regex>> {
    let pattern = m.plain_string(pattern)?.bytes();
    let mut cache = m.regexes.borrow_mut();
    if let Some(regex) = cache.get(pattern) {
        return Ok(regex.clone());
    }
    let invalid = |reason| {
        let (start, rest) = pattern.split_at(pattern.len().min(SHOWN));
        let more = if rest.is_empty() { "" } else { "…" };
        Error::new(format!("invalid regular expression '{}{more}': {reason}", start.as_bstr()))
    };
    let regex = Rc::new(Regex::new(pattern).map_err(invalid)?);
    if cache.len() == CACHED {
        cache.clear();
    }
    cache.insert(pattern.to_vec(), regex.clone());
    Ok(regex)
}

fn groups(m: &Machine, matcher: &Matcher) -> Val {
    let groups = matcher.groups();
    let mut list = Buffer::with_capacity(&m.heap, groups.len());
    groups.for_each(|group| list.push(group.map_or(Val::NULL, |text| m.new_string(text))));
    list.into_list().into()
}

fn match_whole(m: &Machine, args: &[Val]) -> Result<Val> {
    let regex = regex(m, args[0])?;
    let mut matcher = regex.matcher(m.string(args[1])?.bytes()).map_err(Error::new)?;
    Ok(if matcher.matches_all() { groups(m, &matcher) } else { Val::NULL })
}

fn split(m: &Machine, args: &[Val]) -> Result<Val> {
    let (regex, text) = (regex(m, args[0])?, m.string(args[1])?.bytes());
    let mut matcher = regex.matcher(text).map_err(Error::new)?;
    let (mut list, mut done) = (Buffer::with_capacity(&m.heap, 0), 0);
    while let Some(found) = matcher.next_match() {
        list.push(m.new_string(&text[done..found.start]));
        list.push(groups(m, &matcher));
        done = found.end;
    }
    if list.is_empty() {
        return Ok(List::new(&m.heap, &args[1..]).into());
    }
    list.push(m.new_string(&text[done..]));
    Ok(list.into_list().into())
}
