//! Turning values into strings and paths.

use std::io::Write;

use bstr::ByteSlice;

use super::Machine;
use crate::error::{Error, Result, bail};
use crate::path;
use crate::symbol::Sym;
use crate::value::{Attrs, Context, ContextId, MAX_STRING, Str, Val, View};

/// Buffers up to this size are kept for the next string.
const SPARE_CAPACITY: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Coercion {
    /// Also accepts numbers, Booleans, null and lists.
    anything: bool,
    /// Copies a path to the store, and gives the store path.
    copy_paths: bool,
}

impl Coercion {
    pub(crate) const INTERPOLATE: Self = Self { anything: false, copy_paths: true };
    pub(crate) const KEEP_PATHS: Self = Self { anything: false, copy_paths: false };
    pub(crate) const TO_STRING: Self = Self { anything: true, copy_paths: false };
    pub(crate) const ENVIRONMENT: Self = Self { anything: true, copy_paths: true };
}

/// A string that is being put together.
#[derive(Default)]
pub(crate) struct Text {
    pub(crate) bytes: Vec<u8>,
    pub(crate) context: Vec<ContextId>,
}

impl Text {
    #[inline]
    pub(crate) fn push(&mut self, string: Str) -> Result<()> {
        self.check_room(string.bytes().len())?;
        self.bytes.extend_from_slice(string.bytes());
        // The pieces of one string each carry all of its context.
        if string.context().is_some() && !self.context.ends_with(string.context_ids()) {
            self.context.extend_from_slice(string.context_ids());
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_room(&self, more: usize) -> Result<()> {
        if self.bytes.len() + more > MAX_STRING { Err(too_long()) } else { Ok(()) }
    }
}

#[cold]
fn too_long() -> Error {
    Error::new("cannot make a string of more than 1 GiB")
}

impl Machine {
    #[inline]
    pub(crate) fn text(&self) -> Text {
        self.spare_texts.borrow_mut().pop().unwrap_or_default()
    }

    pub(crate) fn finish(&self, mut text: Text) -> Result<Str> {
        text.check_room(0)?;
        let mut string = Str::new(&self.heap, &text.bytes);
        if !text.context.is_empty() {
            string = string.with_context(&self.heap, Context::new(&self.heap, &mut text.context));
        }
        if text.bytes.capacity() <= SPARE_CAPACITY {
            text.bytes.clear();
            text.context.clear();
            self.spare_texts.borrow_mut().push(text);
        }
        Ok(string)
    }

    pub(crate) fn finish_path(&self, text: Text) -> Result<Val> {
        if !text.context.is_empty() {
            bail!("a string that refers to a store path cannot be appended to a path");
        }
        Ok(Val::path(&self.heap, &path::normalize(&text.bytes)))
    }

    #[inline]
    pub(crate) fn coerce(&self, value: Val, coercion: Coercion) -> Result<Str> {
        let value = self.force(value)?;
        value.as_str().map_or_else(|| self.coerce_other(value, coercion), Ok)
    }

    #[inline]
    pub(crate) fn coerce_into(
        &self,
        text: &mut Text,
        value: Val,
        coercion: Coercion,
    ) -> Result<()> {
        let value = self.force(value)?;
        match value.as_list() {
            Some(list) if coercion.anything => self.join_words(text, list.items(), coercion),
            _ => text.push(self.coerce(value, coercion)?),
        }
    }

    fn coerce_other(&self, value: Val, coercion: Coercion) -> Result<Str> {
        let empty = || self.symbols.string(Sym::EMPTY);
        match value.view() {
            View::Path(path) if coercion.copy_paths => self.copy_to_store(path.bytes()),
            View::Path(path) => Ok(path),
            View::Attrs(set) => {
                self.stack.check()?;
                let inner = self.call_to_string(set)?.or(set.get(Sym::OUT_PATH));
                let string = self.coerce(inner.ok_or_else(|| self.not_a_string(value))?, coercion);
                // Without this the call becomes a jump, and a cyclic `outPath` never ends.
                std::hint::black_box(string)
            }
            _ if !coercion.anything => Err(self.not_a_string(value)),
            View::Null | View::Bool(false) => Ok(empty()),
            View::Bool(true) => Ok(Str::new(&self.heap, b"1")),
            View::Int(number) => {
                Ok(Str::new(&self.heap, itoa::Buffer::new().format(number).as_bytes()))
            }
            View::Float(number) => {
                let mut text = self.text();
                let _ = match number.is_nan() {
                    true => write!(text.bytes, "{}", crate::print::float(number)),
                    false => write!(text.bytes, "{number:.6}"),
                };
                self.finish(text)
            }
            View::List(list) => {
                let mut text = self.text();
                self.join_words(&mut text, list.items(), coercion)?;
                self.finish(text)
            }
            _ => Err(self.not_a_string(value)),
        }
    }

    fn join_words(&self, text: &mut Text, items: &[Val], coercion: Coercion) -> Result<()> {
        self.stack.check()?;
        for (index, &item) in items.iter().enumerate() {
            let item = self.force(item)?;
            self.coerce_into(text, item, coercion)?;
            if index + 1 < items.len() && item.as_list().is_none_or(|list| !list.items().is_empty())
            {
                text.bytes.push(b' ');
            }
        }
        Ok(())
    }

    /// What the set's `__toString` gives, if it has one.
    pub(crate) fn call_to_string(&self, set: Attrs) -> Result<Option<Val>> {
        set.get(Sym::TO_STRING).map(|function| self.call(function, [set.into()])).transpose()
    }

    /// A normal absolute path, with the context of the string that spelled it.
    pub(crate) fn coerce_to_path(&self, value: Val) -> Result<Str> {
        let string = self.coerce(value, Coercion::KEEP_PATHS)?;
        if !string.bytes().starts_with(b"/") {
            bail!("the string '{}' is not an absolute path", string.bytes().as_bstr());
        }
        Ok(Str::new(&self.heap, &path::normalize(string.bytes()))
            .with_context(&self.heap, string.context()))
    }

    #[cold]
    fn not_a_string(&self, value: Val) -> Error {
        let convertible =
            matches!(value.view(), View::Int(_) | View::Float(_) | View::Bool(_) | View::List(_));
        let hint = convertible.then(|| "'toString' converts it".to_owned());
        Error::new(format!(
            "cannot coerce {} to a string{}",
            value.type_phrase(),
            self.detail(value)
        ))
        .hint(hint)
    }
}
