//! Values. Each is one word: a three-bit tag, and either a small integer or an address.
//!
//! The types here wrap all raw access to the heap. Each relies on one invariant: a tagged address
//! was made by the matching constructor, and the collector has kept its object (see `heap`).

mod attrs;
mod function;
mod list;
mod string;
mod thunk;

pub(crate) use attrs::{Attr, Attrs};
pub(crate) use function::{Builtin, Closure, Env, Formal, Lambda, Native, Partial, Pattern};
pub(crate) use list::{Buffer, List, MAX_LENGTH};
pub(crate) use string::{Context, ContextId, MAX_STRING, Str};
pub(crate) use thunk::{Thunk, Work};

use crate::arena::Arena;
use crate::heap::Heap;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct Val(u64);

const TAG_MASK: u64 = 7;
const THUNK: u64 = 0;
const INT: u64 = 1;
const ATTRS: u64 = 2;
const LIST: u64 = 3;
const STRING: u64 = 4;
const CLOSURE: u64 = 5;
/// The rarer types, whose first word is a [`Boxed`].
const BOXED: u64 = 6;
const IMMEDIATE: u64 = 7;

#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
enum Boxed {
    Int,
    Float,
    Path,
    Builtin,
    Partial,
}

/// A value, taken apart for `match`.
#[derive(Clone, Copy)]
pub(crate) enum View {
    Thunk,
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(Str),
    Path(Str),
    List(List),
    Attrs(Attrs),
    Closure(Closure),
    Builtin(&'static Builtin),
    Partial(Partial),
}

impl Val {
    pub(crate) const NULL: Val = Val(IMMEDIATE);
    pub(crate) const FALSE: Val = Val(8 | IMMEDIATE);
    pub(crate) const TRUE: Val = Val(16 | IMMEDIATE);
    /// Not a value: it tells the loop around a function's body to run it again.
    pub(crate) const REPEAT: Val = Val(24 | IMMEDIATE);

    /// An integer of 61 bits, which needs no memory.
    #[inline(always)]
    pub(crate) fn small(number: i64) -> Option<Val> {
        number.checked_mul(8).map(|shifted| Val(shifted as u64 | INT))
    }

    /// A length or an index.
    #[inline(always)]
    pub(crate) fn count(number: usize) -> Val {
        Val((number as u64) << 3 | INT)
    }

    #[inline(always)]
    pub(crate) fn int(heap: &Heap, number: i64) -> Val {
        Val::small(number).unwrap_or_else(|| Val::boxed(heap, Boxed::Int, number as u64))
    }

    pub(crate) fn float(heap: &Heap, number: f64) -> Val {
        Val::boxed(heap, Boxed::Float, number.to_bits())
    }

    pub(crate) fn path(heap: &Heap, text: &[u8]) -> Val {
        Val::boxed(heap, Boxed::Path, Val::from(Str::new(heap, text)).0)
    }

    pub(crate) fn constant_int(arena: &Arena, number: i64) -> Val {
        Val::small(number).unwrap_or_else(|| Val::constant(arena, Boxed::Int, number as u64))
    }

    pub(crate) fn constant_float(arena: &Arena, number: f64) -> Val {
        Val::constant(arena, Boxed::Float, number.to_bits())
    }

    pub(crate) fn constant_path(arena: &Arena, text: &[u8]) -> Val {
        Val::constant(arena, Boxed::Path, Val::from(Str::constant(arena, text)).0)
    }

    #[inline(never)]
    fn boxed(heap: &Heap, kind: Boxed, payload: u64) -> Val {
        Val(heap.record([kind as u64, payload]) | BOXED)
    }

    fn constant(arena: &Arena, kind: Boxed, payload: u64) -> Val {
        Val(arena.keep([kind as u64, payload]).as_ptr() as u64 | BOXED)
    }

    /// Keeps the value for the life of the heap, and returns a number for [`Self::pinned`].
    pub(crate) fn pin(self, heap: &Heap) -> usize {
        heap.pin(self.0)
    }

    pub(crate) fn pinned(heap: &Heap, index: usize) -> Val {
        Val(heap.pinned(index))
    }

    #[inline(always)]
    fn tag(self) -> u64 {
        self.0 & TAG_MASK
    }

    /// The address, if the value has this tag.
    #[inline(always)]
    fn address(self, tag: u64) -> Option<*mut u64> {
        (self.tag() == tag).then_some(self.0.wrapping_sub(tag) as *mut u64)
    }

    #[inline(always)]
    pub(crate) fn view(self) -> View {
        let address = (self.0 & !TAG_MASK) as *mut u64;
        match self.tag() {
            THUNK => View::Thunk,
            INT => View::Int(self.0 as i64 >> 3),
            ATTRS => View::Attrs(Attrs::at(address)),
            LIST => View::List(List::at(address)),
            STRING => View::Str(Str::at(address)),
            CLOSURE => View::Closure(Closure::at(address)),
            // SAFETY: a boxed object starts with its kind, which tells what follows.
            BOXED => unsafe {
                match *address.cast::<Boxed>() {
                    Boxed::Int => View::Int(*address.add(1) as i64),
                    Boxed::Float => View::Float(f64::from_bits(*address.add(1))),
                    Boxed::Path => View::Path(Str::at((*address.add(1) - STRING) as *mut u64)),
                    Boxed::Builtin => View::Builtin(&*address.cast()),
                    Boxed::Partial => View::Partial(Partial::at(address)),
                }
            },
            _ if self == Val::NULL => View::Null,
            _ => View::Bool(self == Val::TRUE),
        }
    }

    /// Whether the word is the whole value: a small integer, a Boolean or null.
    #[inline(always)]
    pub(crate) fn is_immediate(self) -> bool {
        matches!(self.tag(), INT | IMMEDIATE)
    }

    #[inline(always)]
    pub(crate) fn as_small(self) -> Option<i64> {
        (self.tag() == INT).then_some(self.0 as i64 >> 3)
    }

    #[inline(always)]
    pub(crate) fn as_attrs(self) -> Option<Attrs> {
        self.address(ATTRS).map(Attrs::at)
    }

    #[inline(always)]
    pub(crate) fn as_list(self) -> Option<List> {
        self.address(LIST).map(List::at)
    }

    #[inline(always)]
    pub(crate) fn as_str(self) -> Option<Str> {
        self.address(STRING).map(Str::at)
    }

    #[inline(always)]
    pub(crate) fn as_closure(self) -> Option<Closure> {
        self.address(CLOSURE).map(Closure::at)
    }

    #[inline(always)]
    pub(crate) fn as_builtin(self) -> Option<&'static Builtin> {
        self.address(BOXED)?;
        if let View::Builtin(builtin) = self.view() { Some(builtin) } else { None }
    }

    #[inline(always)]
    pub(crate) fn as_thunk(self) -> Option<Thunk> {
        self.address(THUNK).map(Thunk::at)
    }

    /// The evaluated value, if getting it takes no work.
    #[inline(always)]
    pub(crate) fn ready(self) -> Option<Val> {
        self.as_thunk().map_or(Some(self), Thunk::result)
    }

    pub(crate) fn is_function(self) -> bool {
        matches!(self.view(), View::Closure(_) | View::Builtin(_) | View::Partial(_))
    }

    /// The type, as a message names it.
    pub(crate) fn type_phrase(self) -> &'static str {
        match self.view() {
            View::Thunk => "a value that is not evaluated yet",
            View::Null => "null",
            View::Bool(_) => "a Boolean",
            View::Int(_) => "an integer",
            View::Float(_) => "a float",
            View::Str(_) => "a string",
            View::Path(_) => "a path",
            View::List(_) => "a list",
            View::Attrs(_) => "a set",
            View::Closure(_) | View::Builtin(_) | View::Partial(_) => "a function",
        }
    }
}

impl From<bool> for Val {
    #[inline(always)]
    fn from(truth: bool) -> Val {
        if truth { Val::TRUE } else { Val::FALSE }
    }
}
