//! Nix strings. A string is a sequence of bytes and an optional context, which is the set of store
//! paths and derivations that the string depends on.
//!
//! A plain string is a header followed by its bytes. A string with context is a small wrapper that
//! points to a plain string, so changing the context copies no bytes.

use std::cell::Cell;

use super::{RawValue, STRING};
use crate::arena::Arena;
use crate::heap::Heap;
use crate::symbol::Symbol;

/// The most bytes that a string may have.
pub(crate) const MAX_STRING_LENGTH: usize = 1 << 30;

/// A value of [`StringHeader::symbol`]: the string's symbol has not been looked up yet.
const NO_SYMBOL: u32 = u32::MAX - 1;
/// A value of [`StringHeader::symbol`]: the object is a [`WithContext`].
const HAS_CONTEXT: u32 = u32::MAX;

/// The first word of a string. In a plain string the bytes follow, padded with zeros to a whole
/// number of words, and to at least one word.
#[repr(C)]
struct StringHeader {
    length: u32,
    /// Caches the symbol for the string's text, which is the number under which sets store that
    /// name, so that repeated use as an attribute name is cheap.
    symbol: Cell<u32>,
}

/// The layout of a string that has a context.
#[repr(C)]
struct WithContext {
    header: StringHeader,
    plain: NixString,
    context: StringContext,
}

/// A pointer to a string, with or without context.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct NixString(*const StringHeader);

/// The index of a context element in the interpreter's table of context elements.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub(crate) struct ContextId(pub(crate) u32);

/// A pointer to a string's context: a count, followed by that many sorted and distinct ids. A
/// context is never empty.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct StringContext(*const u32);

impl StringContext {
    /// Sorts the ids and creates a context from them. Returns `None` if there are no ids.
    pub(crate) fn new(heap: &Heap, ids: &mut Vec<ContextId>) -> Option<Self> {
        ids.sort();
        ids.dedup();
        if ids.is_empty() { None } else { Some(Self::from_sorted(heap, ids)) }
    }

    pub(crate) fn from_sorted(heap: &Heap, ids: &[ContextId]) -> Self {
        let address = heap.alloc_untraced((1 + ids.len()).div_ceil(2)).cast::<u32>();
        // SAFETY: the cell is new, and has room for the count and the ids.
        unsafe {
            address.write(ids.len() as u32);
            address.add(1).copy_from_nonoverlapping(ids.as_ptr().cast(), ids.len());
        }
        Self(address)
    }

    fn ids(self) -> &'static [ContextId] {
        // SAFETY: `from_sorted` wrote the count and that many ids.
        unsafe { std::slice::from_raw_parts(self.0.add(1).cast(), *self.0 as usize) }
    }
}

impl NixString {
    #[inline(always)]
    pub(super) fn from_address(address: *mut u64) -> Self {
        Self(address.cast())
    }

    #[inline]
    pub(crate) fn new(heap: &Heap, text: &[u8]) -> Self {
        Self::joined(heap, &[text])
    }

    /// Creates a plain string by concatenating `parts`.
    #[inline(always)]
    pub(crate) fn joined(heap: &Heap, parts: &[&[u8]]) -> Self {
        Self::write(parts, |words| heap.alloc_untraced(words))
    }

    /// Creates a plain string in the arena, which is never collected.
    pub(crate) fn constant(arena: &Arena, text: &[u8]) -> Self {
        Self::write(&[text], |words| arena.alloc_words(words))
    }

    /// Writes a plain string into the words that `allocate` returns.
    #[inline(always)]
    fn write(parts: &[&[u8]], allocate: impl FnOnce(usize) -> *mut u64) -> Self {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let words = length.div_ceil(8).max(1);
        let length = u32::try_from(length).expect("callers keep strings below MAX_STRING_LENGTH");
        let address = allocate(1 + words);
        // SAFETY: the words are new, and there are enough for the header and all parts.
        unsafe {
            address
                .cast::<StringHeader>()
                .write(StringHeader { length, symbol: Cell::new(NO_SYMBOL) });
            address.add(words).write(0);
            let mut next = address.add(1).cast::<u8>();
            for part in parts {
                next.copy_from_nonoverlapping(part.as_ptr(), part.len());
                next = next.add(part.len());
            }
        }
        Self::from_address(address)
    }

    /// Returns a string that shares these bytes and has the given context.
    #[inline]
    pub(crate) fn with_context(self, heap: &Heap, context: Option<StringContext>) -> Self {
        let plain = self.without_context();
        let Some(context) = context else { return plain };
        let header = StringHeader { length: self.header().length, symbol: Cell::new(HAS_CONTEXT) };
        let address = heap.alloc_traced(size_of::<WithContext>() / 8);
        // SAFETY: the cell is new, and as large as the object.
        unsafe { address.cast::<WithContext>().write(WithContext { header, plain, context }) };
        Self::from_address(address)
    }

    #[inline(always)]
    fn header(self) -> &'static StringHeader {
        // SAFETY: both kinds of string start with a header.
        unsafe { &*self.0 }
    }

    #[inline(always)]
    fn wrapper(self) -> Option<&'static WithContext> {
        if self.header().symbol.get() != HAS_CONTEXT {
            return None;
        }
        // SAFETY: only `with_context` writes `HAS_CONTEXT`, and it does so in a `WithContext`.
        Some(unsafe { &*self.0.cast() })
    }

    /// Returns the plain string that holds the bytes.
    #[inline(always)]
    pub(crate) fn without_context(self) -> Self {
        self.wrapper().map_or(self, |wrapper| wrapper.plain)
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> &'static [u8] {
        let length = self.header().length as usize;
        // SAFETY: a plain string's header is followed by `length` bytes that never change.
        unsafe { std::slice::from_raw_parts(self.without_context().0.add(1).cast(), length) }
    }

    /// Returns the first eight bytes as an integer that sorts in the same order as the bytes.
    #[inline(always)]
    pub(crate) fn prefix(self) -> u64 {
        // SAFETY: at least one initialised word follows a plain string's header.
        u64::from_be(unsafe { *self.without_context().0.add(1).cast() })
    }

    /// Compares the bytes of two strings, ignoring their contexts.
    #[inline(always)]
    pub(crate) fn same_text(self, other: NixString) -> bool {
        let length = self.header().length;
        let other_length = other.header().length;
        length == other_length
            && self.prefix() == other.prefix()
            && (length <= 8 || self.bytes() == other.bytes())
    }

    #[inline(always)]
    pub(crate) fn context(self) -> Option<StringContext> {
        self.wrapper().map(|wrapper| wrapper.context)
    }

    #[inline(always)]
    pub(crate) fn context_ids(self) -> &'static [ContextId] {
        self.context().map_or(&[], StringContext::ids)
    }

    /// Returns the cached symbol for the string's text, if there is one.
    #[inline(always)]
    pub(crate) fn symbol(self) -> Option<Symbol> {
        let symbol = self.header().symbol.get();
        (symbol < NO_SYMBOL).then_some(Symbol(symbol))
    }

    pub(crate) fn cache_symbol(self, symbol: Symbol) {
        self.without_context().header().symbol.set(symbol.0);
    }
}

impl From<NixString> for RawValue {
    #[inline(always)]
    fn from(string: NixString) -> RawValue {
        RawValue(string.0 as u64 + STRING)
    }
}
