//! Forces a value and checks its type, with the errors for a wrong type or a missing attribute.

use bstr::ByteSlice;

use super::Machine;
use crate::builtins::why_left_out;
use crate::error::{Error, Result};
use crate::source::Pos;
use crate::suggest::did_you_mean;
use crate::symbol::Sym;
use crate::value::{Attrs, List, Str, Val, View};

/// A message lists the names of a set that has no more than this many.
const LISTED_NAMES: usize = 8;

impl Machine {
    /// The truth of an evaluated value.
    #[inline(always)]
    pub(crate) fn truth(&self, value: Val, pos: &Pos) -> Result<bool> {
        match value {
            Val::TRUE => Ok(true),
            Val::FALSE => Ok(false),
            _ => Err(self.mismatch("a Boolean", value).at(*pos)),
        }
    }

    #[inline(always)]
    pub(crate) fn bool(&self, value: Val) -> Result<bool> {
        self.truth(self.force(value)?, &Pos::NONE)
    }

    #[inline]
    pub(crate) fn int(&self, value: Val) -> Result<i64> {
        let value = self.force(value)?;
        match value.as_small().map_or_else(|| value.view(), View::Int) {
            View::Int(number) => Ok(number),
            _ => Err(self.mismatch("an integer", value)),
        }
    }

    pub(crate) fn number(&self, value: Val) -> Result<f64> {
        let value = self.force(value)?;
        match value.view() {
            View::Int(number) => Ok(number as f64),
            View::Float(number) => Ok(number),
            _ => Err(self.mismatch("a number", value)),
        }
    }

    #[inline(always)]
    pub(crate) fn attrs(&self, value: Val) -> Result<Attrs> {
        let value = self.force(value)?;
        value.as_attrs().ok_or_else(|| self.mismatch("a set", value))
    }

    #[inline(always)]
    pub(crate) fn list(&self, value: Val) -> Result<List> {
        let value = self.force(value)?;
        value.as_list().ok_or_else(|| self.mismatch("a list", value))
    }

    #[inline(always)]
    pub(crate) fn items(&self, value: Val) -> Result<&'static [Val]> {
        self.list(value).map(List::items)
    }

    #[inline(always)]
    pub(crate) fn string(&self, value: Val) -> Result<Str> {
        let value = self.force(value)?;
        value.as_str().ok_or_else(|| self.mismatch("a string", value))
    }

    /// A string that has no context.
    #[inline]
    pub(crate) fn plain_string(&self, value: Val) -> Result<Str> {
        let string = self.string(value)?;
        if string.context().is_some() { Err(unwanted_context(string)) } else { Ok(string) }
    }

    /// A string without context, for where only text makes sense.
    pub(crate) fn utf8(&self, value: Val) -> Result<&'static str> {
        let bytes = self.plain_string(value)?.bytes();
        bytes
            .to_str()
            .map_err(|_| Error::new(format!("the string '{}' is not valid UTF-8", bytes.as_bstr())))
    }

    #[inline]
    pub(crate) fn name_of(&self, value: Val) -> Result<Sym> {
        Ok(self.symbols.of(self.plain_string(value)?))
    }

    /// A function, or a set that can be called as one.
    #[inline]
    pub(crate) fn function(&self, value: Val) -> Result<Val> {
        let value = self.force(value)?;
        let callable = value.is_function()
            || value.as_attrs().is_some_and(|set| set.get(Sym::FUNCTOR).is_some());
        if callable { Ok(value) } else { Err(self.mismatch("a function", value)) }
    }

    /// An attribute that must exist. It is not forced.
    #[inline]
    pub(crate) fn required(&self, set: Attrs, name: Sym) -> Result<Val> {
        set.get(name).ok_or_else(|| self.missing_attribute(set, name))
    }

    /// The lazy values of a builtin's named arguments. Any other name in the set is an error.
    pub(crate) fn arguments<const N: usize>(
        &self,
        builtin: &str,
        set: Attrs,
        names: [&str; N],
    ) -> Result<[Option<Val>; N]> {
        let known = names.map(|name| self.intern(name));
        if let Some(extra) = set.entries().iter().find(|attr| !known.contains(&attr.name)) {
            let name = self.name(extra.name);
            let hint = did_you_mean(name, known.iter().map(|&name| self.name(name)));
            return Err(Error::new(format!("'{builtin}' has no argument '{name}'"))
                .hint(hint)
                .at(extra.pos));
        }
        Ok(known.map(|name| set.get(name)))
    }

    pub(crate) fn is_derivation(&self, set: Attrs) -> Result<bool> {
        let Some(kind) = set.get(Sym::TYPE) else { return Ok(false) };
        Ok(self.force(kind)?.as_str().is_some_and(|kind| kind.bytes() == b"derivation"))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn mismatch(&self, expected: &str, found: Val) -> Error {
        Error::new(format!("expected {expected} but found {}", self.describe(found)))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn missing_attribute(&self, set: Attrs, name: Sym) -> Error {
        let name = self.name(name);
        if let Some(reason) = why_left_out(name)
            && Val::from(set) == self.builtins().into()
        {
            return Error::new(format!("'builtins.{name}' is missing: {reason}"));
        }
        let listing = || {
            let few = (set.len() <= LISTED_NAMES).then(|| set.alphabetical(&self.symbols))?;
            let names: Vec<_> = few.map(|attr| format!("'{}'", self.name(attr.name))).collect();
            Some(if names.is_empty() {
                "the set is empty".into()
            } else {
                format!("the set has {}", names.join(", "))
            })
        };
        let hint = did_you_mean(name, set.entries().iter().map(|attr| self.name(attr.name)));
        Error::new(format!("attribute '{name}' is missing")).hint(hint.or_else(listing))
    }

    #[cold]
    pub(crate) fn already_defined(&self, name: &str, earlier: Pos) -> Error {
        let earlier = self
            .sources
            .locate(earlier)
            .map(|location| format!("it is first defined at {location}"));
        Error::new(format!("attribute '{name}' is already defined")).hint(earlier)
    }
}

#[cold]
fn unwanted_context(string: Str) -> Error {
    Error::new(format!(
        "the string '{}' refers to a store path, which is not allowed here",
        string.bytes().as_bstr()
    ))
}
