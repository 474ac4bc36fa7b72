//! Coerces values to strings and paths, for interpolation, `toString` and derivation attributes. It
//! also has the builder in which strings are concatenated.

use std::io::Write;

use bstr::ByteSlice;

use crate::Interpreter;
use crate::error::{Error, Result, bail};
use crate::path;
use crate::symbol::Symbol;
use crate::value::{
    Attrs, ContextId, MAX_STRING_LENGTH, NixString, RawValue, StringContext, ValueView,
};

/// A builder's buffer is kept for reuse if it has no more than this many bytes.
const MAX_SPARE_CAPACITY: usize = 1 << 20;

/// The rules for one kind of coercion to a string. Strings, paths and sets with `__toString` or
/// `outPath` are always accepted.
#[derive(Clone, Copy)]
pub(crate) struct Coercion {
    /// Whether numbers, Booleans, null and lists are accepted too.
    accepts_more_types: bool,
    /// Whether a path is copied to the store and replaced by its store path.
    copy_paths: bool,
}

impl Coercion {
    /// The coercion of `"${value}"`.
    pub(crate) const INTERPOLATE: Self = Self { accepts_more_types: false, copy_paths: true };
    /// Like [`Self::INTERPOLATE`], but a path is not copied to the store.
    pub(crate) const KEEP_PATHS: Self = Self { accepts_more_types: false, copy_paths: false };
    /// The coercion of `toString`.
    pub(crate) const TO_STRING: Self = Self { accepts_more_types: true, copy_paths: false };
    /// The coercion of a derivation's attributes to environment variables.
    pub(crate) const ENVIRONMENT: Self = Self { accepts_more_types: true, copy_paths: true };
}

/// Accumulates the bytes and the context of a new string. It holds no heap values, so the garbage
/// collector need not see it.
#[derive(Default)]
pub(crate) struct StringBuilder {
    pub(crate) bytes: Vec<u8>,
    pub(crate) context: Vec<ContextId>,
}

impl StringBuilder {
    /// Appends a string's bytes and context.
    #[inline]
    pub(crate) fn push(&mut self, string: NixString) -> Result<()> {
        self.check_room(string.bytes().len())?;
        self.bytes.extend_from_slice(string.bytes());
        // Substrings of one string each carry its whole context, so skip an immediate repeat.
        if string.context().is_some() && !self.context.ends_with(string.context_ids()) {
            self.context.extend_from_slice(string.context_ids());
        }
        Ok(())
    }

    /// Fails if `more` further bytes would make the string too long.
    #[inline]
    pub(crate) fn check_room(&self, more: usize) -> Result<()> {
        if self.bytes.len() + more > MAX_STRING_LENGTH { Err(too_long()) } else { Ok(()) }
    }
}

#[cold]
fn too_long() -> Error {
    Error::new("cannot make a string of more than 1 GiB")
}

impl Interpreter {
    /// Returns an empty builder, reusing the buffers of an earlier one if possible.
    #[inline]
    pub(crate) fn string_builder(&self) -> StringBuilder {
        self.spare_builders.borrow_mut().pop().unwrap_or_default()
    }

    /// Creates the string that a builder holds, and keeps the builder for reuse.
    pub(crate) fn finish_string(&self, mut text: StringBuilder) -> Result<NixString> {
        text.check_room(0)?;
        let mut string = NixString::new(&self.heap, &text.bytes);
        if !text.context.is_empty() {
            string =
                string.with_context(&self.heap, StringContext::new(&self.heap, &mut text.context));
        }
        if text.bytes.capacity() <= MAX_SPARE_CAPACITY {
            text.bytes.clear();
            text.context.clear();
            self.spare_builders.borrow_mut().push(text);
        }
        Ok(string)
    }

    /// Creates a path value from the text that a builder holds.
    pub(crate) fn finish_path(&self, text: StringBuilder) -> Result<RawValue> {
        if !text.context.is_empty() {
            bail!("a string that refers to a store path cannot be appended to a path");
        }
        Ok(RawValue::path(&self.heap, &path::normalize(&text.bytes)))
    }

    /// Forces a value and coerces it to a string.
    #[inline]
    pub(crate) fn coerce(&self, value: RawValue, coercion: Coercion) -> Result<NixString> {
        let value = self.force(value)?;
        value.as_str().map_or_else(|| self.coerce_other(value, coercion), Ok)
    }

    /// Forces a value, coerces it to a string, and appends the result to `text`.
    #[inline]
    pub(crate) fn coerce_into(
        &self,
        text: &mut StringBuilder,
        value: RawValue,
        coercion: Coercion,
    ) -> Result<()> {
        let value = self.force(value)?;
        match value.as_list() {
            Some(list) if coercion.accepts_more_types => {
                self.join_with_spaces(text, list.items(), coercion)
            }
            _ => text.push(self.coerce(value, coercion)?),
        }
    }

    /// Coerces an evaluated value that is not a string.
    fn coerce_other(&self, value: RawValue, coercion: Coercion) -> Result<NixString> {
        let empty = || self.symbols.string(Symbol::EMPTY);
        match value.view() {
            ValueView::Path(path) if coercion.copy_paths => self.copy_to_store(path.bytes()),
            ValueView::Path(path) => Ok(path),
            ValueView::Attrs(set) => {
                self.stack.check()?;
                let inner = self.call_to_string(set)?.or(set.get(Symbol::OUT_PATH));
                let string = self.coerce(inner.ok_or_else(|| self.not_a_string(value))?, coercion);
                // Without `black_box`, the recursion becomes a loop that uses no stack, so a cyclic
                // `outPath` would never fail the stack check.
                std::hint::black_box(string)
            }
            _ if !coercion.accepts_more_types => Err(self.not_a_string(value)),
            ValueView::Null | ValueView::Bool(false) => Ok(empty()),
            ValueView::Bool(true) => Ok(NixString::new(&self.heap, b"1")),
            ValueView::Int(number) => {
                Ok(NixString::new(&self.heap, itoa::Buffer::new().format(number).as_bytes()))
            }
            ValueView::Float(number) => {
                let mut text = self.string_builder();
                let _ = if number.is_nan() {
                    write!(text.bytes, "{}", crate::print::format_float(number))
                } else {
                    write!(text.bytes, "{number:.6}")
                };
                self.finish_string(text)
            }
            ValueView::List(list) => {
                let mut text = self.string_builder();
                self.join_with_spaces(&mut text, list.items(), coercion)?;
                self.finish_string(text)
            }
            _ => Err(self.not_a_string(value)),
        }
    }

    fn join_with_spaces(
        &self,
        text: &mut StringBuilder,
        items: &[RawValue],
        coercion: Coercion,
    ) -> Result<()> {
        self.stack.check()?;
        for (index, &item) in items.iter().enumerate() {
            let item = self.force(item)?;
            self.coerce_into(text, item, coercion)?;
            // As in Nix, no space follows an empty list.
            if index + 1 < items.len() && item.as_list().is_none_or(|list| !list.items().is_empty())
            {
                text.bytes.push(b' ');
            }
        }
        Ok(())
    }

    /// Calls the set's `__toString`, if it has one.
    pub(crate) fn call_to_string(&self, set: Attrs) -> Result<Option<RawValue>> {
        set.get(Symbol::TO_STRING).map(|function| self.call(function, [set.into()])).transpose()
    }

    /// Coerces a value to a normalised absolute path. The result keeps the context of the string
    /// that it came from.
    pub(crate) fn coerce_to_path(&self, value: RawValue) -> Result<NixString> {
        let string = self.coerce(value, Coercion::KEEP_PATHS)?;
        if !string.bytes().starts_with(b"/") {
            bail!("the string '{}' is not an absolute path", string.bytes().as_bstr());
        }
        Ok(NixString::new(&self.heap, &path::normalize(string.bytes()))
            .with_context(&self.heap, string.context()))
    }

    #[cold]
    fn not_a_string(&self, value: RawValue) -> Error {
        let convertible = matches!(
            value.view(),
            ValueView::Int(_) | ValueView::Float(_) | ValueView::Bool(_) | ValueView::List(_)
        );
        let hint = if convertible { Some("'toString' converts it".to_owned()) } else { None };
        Error::new(format!(
            "cannot coerce {} to a string{}",
            value.type_description(),
            self.value_suffix(value)
        ))
        .hint(hint)
    }
}
