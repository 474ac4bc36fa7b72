//! Forces values and checks their types, like the `force…` methods of Nix's own evaluator. It also
//! builds the errors for a wrong type and a missing attribute.

use bstr::ByteSlice;

use crate::Interpreter;
use crate::builtins::{self, unsupported_reason};
use crate::error::{Error, Result};
use crate::print::shallow;
use crate::source::Pos;
use crate::suggest::did_you_mean;
use crate::symbol::Symbol;
use crate::value::{Attrs, List, NixString, RawValue, ValueView};

/// The error for a missing attribute lists the set's names if there are no more than this many.
const MAX_LISTED_NAMES: usize = 8;

impl Interpreter {
    /// Checks that an already evaluated value is a Boolean.
    #[inline(always)]
    pub(crate) fn expect_bool(&self, value: RawValue, pos: &Pos) -> Result<bool> {
        match value {
            RawValue::TRUE => Ok(true),
            RawValue::FALSE => Ok(false),
            _ => Err(self.type_error("a Boolean", value).at(*pos)),
        }
    }

    #[inline(always)]
    pub(crate) fn force_bool(&self, value: RawValue) -> Result<bool> {
        self.expect_bool(self.force(value)?, &Pos::NONE)
    }

    #[inline]
    pub(crate) fn force_int(&self, value: RawValue) -> Result<i64> {
        let value = self.force(value)?;
        match value.as_small_int().map_or_else(|| value.view(), ValueView::Int) {
            ValueView::Int(number) => Ok(number),
            _ => Err(self.type_error("an integer", value)),
        }
    }

    /// Forces an integer or a float, and returns it as a float.
    pub(crate) fn force_number(&self, value: RawValue) -> Result<f64> {
        let value = self.force(value)?;
        match value.view() {
            ValueView::Int(number) => Ok(number as f64),
            ValueView::Float(number) => Ok(number),
            _ => Err(self.type_error("a number", value)),
        }
    }

    #[inline(always)]
    pub(crate) fn force_attrs(&self, value: RawValue) -> Result<Attrs> {
        let value = self.force(value)?;
        value.as_attrs().ok_or_else(|| self.type_error("a set", value))
    }

    #[inline(always)]
    pub(crate) fn force_list(&self, value: RawValue) -> Result<List> {
        let value = self.force(value)?;
        value.as_list().ok_or_else(|| self.type_error("a list", value))
    }

    /// Forces a list, and returns its unevaluated items.
    #[inline(always)]
    pub(crate) fn force_list_items(&self, value: RawValue) -> Result<&'static [RawValue]> {
        self.force_list(value).map(List::items)
    }

    #[inline(always)]
    pub(crate) fn force_string(&self, value: RawValue) -> Result<NixString> {
        let value = self.force(value)?;
        value.as_str().ok_or_else(|| self.type_error("a string", value))
    }

    /// Forces a string, and fails if it has a context.
    #[inline]
    pub(crate) fn force_string_no_context(&self, value: RawValue) -> Result<NixString> {
        let string = self.force_string(value)?;
        if string.context().is_some() { Err(unwanted_context(string)) } else { Ok(string) }
    }

    /// Forces a string that has no context and is valid UTF-8.
    pub(crate) fn force_utf8(&self, value: RawValue) -> Result<&'static str> {
        let bytes = self.force_string_no_context(value)?.bytes();
        bytes
            .to_str()
            .map_err(|_| Error::new(format!("the string '{}' is not valid UTF-8", bytes.as_bstr())))
    }

    /// Forces a string that has no context, and interns it as an attribute name.
    #[inline]
    pub(crate) fn force_symbol(&self, value: RawValue) -> Result<Symbol> {
        Ok(self.symbols.intern_string(self.force_string_no_context(value)?))
    }

    /// Forces a function, or a set that can be called through its `__functor`.
    #[inline]
    pub(crate) fn force_function(&self, value: RawValue) -> Result<RawValue> {
        let value = self.force(value)?;
        let callable = value.is_function()
            || value.as_attrs().is_some_and(|set| set.get(Symbol::FUNCTOR).is_some());
        if callable { Ok(value) } else { Err(self.type_error("a function", value)) }
    }

    /// Returns an attribute without forcing it, and fails if it is missing.
    #[inline]
    pub(crate) fn required_attr(&self, set: Attrs, name: Symbol) -> Result<RawValue> {
        set.get(name).ok_or_else(|| self.missing_attribute(set, name))
    }

    /// Returns the unevaluated value of each of `names` in the argument set of a builtin. Fails if
    /// the set has any other attribute.
    pub(crate) fn named_arguments<const N: usize>(
        &self,
        builtin: &str,
        set: Attrs,
        names: [&str; N],
    ) -> Result<[Option<RawValue>; N]> {
        let known = names.map(|name| self.intern(name));
        if let Some(extra) = set.entries().iter().find(|attr| !known.contains(&attr.name)) {
            let name = self.symbol_text(extra.name);
            let hint = did_you_mean(name, known.iter().map(|&name| self.symbol_text(name)));
            return Err(Error::new(format!("'{builtin}' has no argument '{name}'"))
                .hint(hint)
                .at(extra.pos));
        }
        Ok(known.map(|name| set.get(name)))
    }

    pub(crate) fn is_derivation(&self, set: Attrs) -> Result<bool> {
        let Some(kind) = set.get(Symbol::TYPE) else { return Ok(false) };
        Ok(self.force(kind)?.as_str().is_some_and(|kind| kind.bytes() == b"derivation"))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn type_error(&self, expected: &str, found: RawValue) -> Error {
        Error::new(format!("expected {expected} but found {}", shallow::describe(self, found)))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn missing_attribute(&self, set: Attrs, name: Symbol) -> Error {
        let name = self.symbol_text(name);
        if let Some(reason) = unsupported_reason(name)
            && RawValue::from(set) == builtins::builtins_set(self).into()
        {
            return Error::new(format!("'builtins.{name}' is missing: {reason}"));
        }
        let listing = || {
            if set.len() > MAX_LISTED_NAMES {
                return None;
            }
            let attrs = set.alphabetical(&self.symbols);
            let names: Vec<_> =
                attrs.map(|attr| format!("'{}'", self.symbol_text(attr.name))).collect();
            if names.is_empty() {
                Some("the set is empty".into())
            } else {
                Some(format!("the set has {}", names.join(", ")))
            }
        };
        let hint = did_you_mean(name, set.entries().iter().map(|attr| self.symbol_text(attr.name)));
        Error::new(format!("attribute '{name}' is missing")).hint(hint.or_else(listing))
    }

    /// Creates the error for an attribute that is defined twice. `earlier` is the first definition.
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
fn unwanted_context(string: NixString) -> Error {
    Error::new(format!(
        "the string '{}' refers to a store path, which is not allowed here",
        string.bytes().as_bstr()
    ))
}
