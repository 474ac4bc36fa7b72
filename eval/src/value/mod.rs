//! The representation of Nix values. Each value is one word: a three-bit tag, and either a small
//! integer or an address.
//!
//! The types in this module wrap all raw access to the heap. They rely on two invariants:
//!
//! - A tagged address was made by the constructor for that tag.
//! - The garbage collector has not freed the object. This holds if all code follows the rules in
//!   [`crate::heap`].
//!
//! Thunks and closures contain compiled code and environments, so those types are defined here too.

mod attrs;
mod code;
mod env;
mod function;
mod list;
mod string;
mod thunk;

pub(crate) use attrs::{Attr, Attrs};
pub(crate) use code::{CompiledCode, CompiledExpr, Variable};
pub(crate) use env::Env;
pub(crate) use function::{
    BuiltinBody, Closure, Formal, Lambda, MAX_ARITY, NixBuiltin, PartialCall, Pattern, Strictness,
};
pub(crate) use list::{HeapBuffer, List, MAX_LIST_LENGTH};
pub(crate) use string::{ContextId, MAX_STRING_LENGTH, NixString, StringContext};
pub(crate) use thunk::{Thunk, ThunkWork};

use crate::arena::Arena;
use crate::heap::Heap;

/// A Nix value or a thunk, as one tagged word.
///
/// A raw value does not keep its object alive from a `Vec` or any other memory that Rust allocates;
/// see [`crate::heap`]. `==` compares identity, and is not Nix's equality.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct RawValue(u64);

const TAG_MASK: u64 = 7;
// The tags.
const THUNK: u64 = 0;
const INT: u64 = 1;
const ATTRS: u64 = 2;
const LIST: u64 = 3;
const STRING: u64 = 4;
const CLOSURE: u64 = 5;
/// The tag of the rarer types. The first word of the object is a [`Boxed`], which tells them apart.
const BOXED: u64 = 6;
/// The tag of null, the Booleans and [`RawValue::TAIL_CALL`].
const IMMEDIATE: u64 = 7;

/// The type of an object whose tag is [`BOXED`].
#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
enum Boxed {
    /// An integer that does not fit in 61 bits.
    Int,
    Float,
    Path,
    Builtin,
    PartialCall,
}

/// A decoded value, for use in a `match`.
#[derive(Clone, Copy)]
pub(crate) enum ValueView {
    Thunk,
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    NixString(NixString),
    Path(NixString),
    List(List),
    Attrs(Attrs),
    Closure(Closure),
    Builtin(&'static NixBuiltin),
    PartialCall(PartialCall),
}

impl RawValue {
    pub(crate) const NULL: RawValue = RawValue(IMMEDIATE);
    pub(crate) const FALSE: RawValue = RawValue(8 | IMMEDIATE);
    pub(crate) const TRUE: RawValue = RawValue(16 | IMMEDIATE);
    /// A marker that is not a Nix value. A function's body returns it in place of calling itself in
    /// tail position, and the loop around the body then runs the body again.
    pub(crate) const TAIL_CALL: RawValue = RawValue(24 | IMMEDIATE);

    /// Encodes an integer in the word itself, or returns `None` if it needs more than 61 bits.
    #[inline(always)]
    pub(crate) fn small_int(number: i64) -> Option<RawValue> {
        number.checked_mul(8).map(|shifted| RawValue(shifted as u64 | INT))
    }

    /// Encodes a length or an index, which always fits in 61 bits.
    #[inline(always)]
    pub(crate) fn from_usize(number: usize) -> RawValue {
        RawValue((number as u64) << 3 | INT)
    }

    #[inline(always)]
    pub(crate) fn int(heap: &Heap, number: i64) -> RawValue {
        RawValue::small_int(number)
            .unwrap_or_else(|| RawValue::boxed(heap, Boxed::Int, number as u64))
    }

    pub(crate) fn float(heap: &Heap, number: f64) -> RawValue {
        RawValue::boxed(heap, Boxed::Float, number.to_bits())
    }

    pub(crate) fn path(heap: &Heap, text: &[u8]) -> RawValue {
        RawValue::boxed(heap, Boxed::Path, RawValue::from(NixString::new(heap, text)).0)
    }

    /// Creates an integer literal. Like the other constants, it lives in the arena, an allocator
    /// that frees nothing until the evaluator is dropped.
    pub(crate) fn constant_int(arena: &Arena, number: i64) -> RawValue {
        RawValue::small_int(number)
            .unwrap_or_else(|| RawValue::constant(arena, Boxed::Int, number as u64))
    }

    pub(crate) fn constant_float(arena: &Arena, number: f64) -> RawValue {
        RawValue::constant(arena, Boxed::Float, number.to_bits())
    }

    pub(crate) fn constant_path(arena: &Arena, text: &[u8]) -> RawValue {
        RawValue::constant(arena, Boxed::Path, RawValue::from(NixString::constant(arena, text)).0)
    }

    #[inline(never)]
    fn boxed(heap: &Heap, kind: Boxed, payload: u64) -> RawValue {
        RawValue(heap.alloc_record([kind as u64, payload]) | BOXED)
    }

    fn constant(arena: &Arena, kind: Boxed, payload: u64) -> RawValue {
        RawValue(arena.alloc([kind as u64, payload]).as_ptr() as u64 | BOXED)
    }

    /// Keeps the value alive for the life of the heap, and returns an index for [`Self::pinned`].
    pub(crate) fn pin(self, heap: &Heap) -> usize {
        heap.pin(self.0)
    }

    pub(crate) fn pinned(heap: &Heap, index: usize) -> RawValue {
        RawValue(heap.pinned(index))
    }

    #[inline(always)]
    fn tag(self) -> u64 {
        self.0 & TAG_MASK
    }

    /// Returns the object's address if the value has the given tag.
    #[inline(always)]
    fn address(self, tag: u64) -> Option<*mut u64> {
        (self.tag() == tag).then_some(self.0.wrapping_sub(tag) as *mut u64)
    }

    #[inline(always)]
    pub(crate) fn view(self) -> ValueView {
        let address = (self.0 & !TAG_MASK) as *mut u64;
        match self.tag() {
            THUNK => ValueView::Thunk,
            INT => ValueView::Int(self.0 as i64 >> 3),
            ATTRS => ValueView::Attrs(Attrs::from_address(address)),
            LIST => ValueView::List(List::from_address(address)),
            STRING => ValueView::NixString(NixString::from_address(address)),
            CLOSURE => ValueView::Closure(Closure::from_address(address)),
            // SAFETY: a boxed object starts with its kind, which tells what follows.
            BOXED => unsafe {
                match *address.cast::<Boxed>() {
                    Boxed::Int => ValueView::Int(*address.add(1) as i64),
                    Boxed::Float => ValueView::Float(f64::from_bits(*address.add(1))),
                    Boxed::Path => ValueView::Path(NixString::from_address(
                        (*address.add(1) - STRING) as *mut u64,
                    )),
                    Boxed::Builtin => ValueView::Builtin(&*address.cast()),
                    Boxed::PartialCall => {
                        ValueView::PartialCall(PartialCall::from_address(address))
                    }
                }
            },
            _ if self == RawValue::NULL => ValueView::Null,
            _ => ValueView::Bool(self == RawValue::TRUE),
        }
    }

    /// Whether the word is the whole value: a small integer, a Boolean or null.
    #[inline(always)]
    pub(crate) fn is_immediate(self) -> bool {
        matches!(self.tag(), INT | IMMEDIATE)
    }

    #[inline(always)]
    pub(crate) fn as_small_int(self) -> Option<i64> {
        (self.tag() == INT).then_some(self.0 as i64 >> 3)
    }

    #[inline(always)]
    pub(crate) fn as_attrs(self) -> Option<Attrs> {
        self.address(ATTRS).map(Attrs::from_address)
    }

    #[inline(always)]
    pub(crate) fn as_list(self) -> Option<List> {
        self.address(LIST).map(List::from_address)
    }

    #[inline(always)]
    pub(crate) fn as_str(self) -> Option<NixString> {
        self.address(STRING).map(NixString::from_address)
    }

    #[inline(always)]
    pub(crate) fn as_closure(self) -> Option<Closure> {
        self.address(CLOSURE).map(Closure::from_address)
    }

    #[inline(always)]
    pub(crate) fn as_builtin(self) -> Option<&'static NixBuiltin> {
        self.address(BOXED)?;
        if let ValueView::Builtin(builtin) = self.view() { Some(builtin) } else { None }
    }

    #[inline(always)]
    pub(crate) fn as_thunk(self) -> Option<Thunk> {
        self.address(THUNK).map(Thunk::from_address)
    }

    /// Returns the evaluated value, or `None` for a thunk that has no result yet.
    #[inline(always)]
    pub(crate) fn if_evaluated(self) -> Option<RawValue> {
        self.as_thunk().map_or(Some(self), Thunk::result)
    }

    pub(crate) fn is_function(self) -> bool {
        matches!(
            self.view(),
            ValueView::Closure(_) | ValueView::Builtin(_) | ValueView::PartialCall(_)
        )
    }

    /// Returns the name of the value's type as error messages write it, such as "a string".
    pub(crate) fn type_description(self) -> &'static str {
        match self.view() {
            ValueView::Thunk => "a value that is not evaluated yet",
            ValueView::Null => "null",
            ValueView::Bool(_) => "a Boolean",
            ValueView::Int(_) => "an integer",
            ValueView::Float(_) => "a float",
            ValueView::NixString(_) => "a string",
            ValueView::Path(_) => "a path",
            ValueView::List(_) => "a list",
            ValueView::Attrs(_) => "a set",
            ValueView::Closure(_) | ValueView::Builtin(_) | ValueView::PartialCall(_) => {
                "a function"
            }
        }
    }
}

impl From<bool> for RawValue {
    #[inline(always)]
    fn from(boolean: bool) -> RawValue {
        if boolean { RawValue::TRUE } else { RawValue::FALSE }
    }
}
