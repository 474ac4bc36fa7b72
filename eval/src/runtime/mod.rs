//! The operations on values that compiled code and builtins share.
//!
//! The interpreter's own methods are in three files. This file interns names and allocates values,
//! `call` forces thunks and calls functions, and `expect` checks types. Every other job, such as
//! comparing values or importing files, is a module of functions that take the interpreter.

mod call;
pub(crate) mod coerce;
pub(crate) mod compare;
mod context;
mod expect;
pub(crate) mod files;
pub(crate) mod imports;
pub(crate) mod operators;
pub(crate) mod realise;
pub(crate) mod store;
mod string_builder;

pub(crate) use coerce::Coercion;
pub use context::ContextElement;
pub(crate) use context::ContextTable;
pub(crate) use files::{FileCaches, LastLink};
pub(crate) use operators::Arithmetic;
pub(crate) use store::KnownDerivation;
pub(crate) use string_builder::StringBuilder;

use bstr::BStr;

use crate::Interpreter;
use crate::error::{Result, bail};
use crate::path;
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::{Attr, Attrs, HeapBuffer, MAX_LIST_LENGTH, NixString, RawValue, StringContext};

/// A string builder's buffer is kept for reuse if it has no more than this many bytes.
const MAX_SPARE_CAPACITY: usize = 1 << 20;

impl Interpreter {
    pub(crate) fn symbol_text(&self, name: Symbol) -> &BStr {
        self.symbols.text(name)
    }

    pub(crate) fn intern(&self, name: &str) -> Symbol {
        self.symbols.intern(name.as_bytes())
    }

    #[inline]
    pub(crate) fn new_string(&self, text: impl AsRef<[u8]>) -> RawValue {
        NixString::new(&self.heap, text.as_ref()).into()
    }

    pub(crate) fn new_set(&self, entries: &[Attr]) -> RawValue {
        Attrs::new(&self.heap, entries).into()
    }

    /// Returns an empty string builder, reusing the buffers of a finished builder if possible.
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

    /// Creates a string whose context has one element.
    pub(crate) fn string_with_dependency(
        &self,
        text: &str,
        dependency: ContextElement,
    ) -> NixString {
        let context = StringContext::from_sorted(&self.heap, &[self.contexts.intern(dependency)]);
        NixString::new(&self.heap, text.as_bytes()).with_context(&self.heap, Some(context))
    }

    /// Allocates a buffer for a list whose length the Nix program chose, and fails if that length
    /// is too large.
    #[inline]
    pub(crate) fn list_buffer(&self, length: usize) -> Result<HeapBuffer<'_, RawValue>> {
        if length > MAX_LIST_LENGTH {
            bail!("cannot make a list of {length} elements: the limit is {MAX_LIST_LENGTH}");
        }
        Ok(HeapBuffer::with_capacity(&self.heap, length))
    }

    /// Returns `{ file, line, column }` for a position, as `__curPos` does, or null if the position
    /// is not in a file.
    pub(crate) fn position_value(&self, pos: Pos) -> RawValue {
        let Some(location) = self.sources.locate(pos) else { return RawValue::NULL };
        let Some(file) = &location.path else { return RawValue::NULL };
        self.new_set(&[
            Attr::new(Symbol::FILE, self.new_string(path::to_bytes(file))),
            Attr::new(Symbol::LINE, RawValue::from_usize(location.line)),
            Attr::new(Symbol::COLUMN, RawValue::from_usize(location.column)),
        ])
    }
}
