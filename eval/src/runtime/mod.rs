//! The operations on values that compiled code and builtins share, as methods of the interpreter.
//!
//! This file has the global variables and a few small constructors. Each submodule adds one group
//! of operations, such as calls, string coercion or file access.

mod call;
mod coerce;
mod compare;
mod context;
mod expect;
mod files;
mod operators;
mod store;

pub(crate) use coerce::{Coercion, StringBuilder};
pub use context::ContextElement;
pub(crate) use context::ContextTable;
pub(crate) use files::{FileCaches, LastLink, containing_store_path};
pub(crate) use operators::Arithmetic;
pub(crate) use store::KnownDerivation;

use bstr::BStr;

use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::{Attr, Attrs, NixString, RawValue};
use crate::{Interpreter, builtins};

impl Interpreter {
    /// Returns the variables that are in scope everywhere. The first call builds the set and pins
    /// it.
    fn globals(&self) -> Attrs {
        *self.globals.get_or_init(|| {
            let globals = builtins::globals(self);
            RawValue::from(globals).pin(&self.heap);
            globals
        })
    }

    /// Looks up a global variable, whose value is already evaluated. Code in the library also sees
    /// the registered extensions.
    pub(crate) fn global(&self, name: Symbol, in_library: bool) -> Option<RawValue> {
        let extension = || self.library_globals.get(&name).copied().filter(|_| in_library);
        self.globals().get(name).or_else(extension)
    }

    pub(crate) fn global_names(&self) -> impl Iterator<Item = Symbol> {
        self.globals().entries().iter().map(|attr| attr.name)
    }

    /// Returns the set `builtins`.
    pub(crate) fn builtins(&self) -> Attrs {
        self.globals()
            .get(Symbol::BUILTINS)
            .and_then(RawValue::as_attrs)
            .expect("`builtins` is a global")
    }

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

    /// Returns `{ file, line, column }` for a position, as `__curPos` does, or null if the position
    /// is not in a file.
    pub(crate) fn position_value(&self, pos: Pos) -> RawValue {
        let Some(location) = self.sources.locate(pos) else { return RawValue::NULL };
        let Some(file) = &location.path else { return RawValue::NULL };
        self.new_set(&[
            Attr::new(Symbol::FILE, self.new_string(crate::path::to_bytes(file))),
            Attr::new(Symbol::LINE, RawValue::from_usize(location.line)),
            Attr::new(Symbol::COLUMN, RawValue::from_usize(location.column)),
        ])
    }
}
