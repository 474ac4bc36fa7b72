//! Strings: bytes, and the store objects that they depend on.

use std::cell::Cell;

use super::{STRING, Val};
use crate::arena::Arena;
use crate::heap::Heap;
use crate::symbol::Sym;

/// The most bytes that a string may have.
pub(crate) const MAX_STRING: usize = 1 << 30;

/// In place of a symbol: the string has not been used as a name.
const UNNAMED: u32 = u32::MAX - 1;
/// In place of a symbol: the object is a [`WithContext`].
const HAS_CONTEXT: u32 = u32::MAX;

/// The bytes follow, padded with zeros to a whole word, and to at least one.
#[repr(C)]
struct Header {
    length: u32,
    symbol: Cell<u32>,
}

#[repr(C)]
struct WithContext {
    header: Header,
    plain: Str,
    context: Context,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Str(*const Header);

/// The number of a context element in the evaluator's table of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub(crate) struct ContextId(pub(crate) u32);

/// A count, followed by that many sorted and distinct ids. It is never empty.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Context(*const u32);

impl Context {
    /// Sorts the ids and makes a context of them, unless there are none.
    pub(crate) fn new(heap: &Heap, ids: &mut Vec<ContextId>) -> Option<Self> {
        ids.sort();
        ids.dedup();
        (!ids.is_empty()).then(|| Self::of_sorted(heap, ids))
    }

    pub(crate) fn of_sorted(heap: &Heap, ids: &[ContextId]) -> Self {
        let address = heap.untraced((1 + ids.len()).div_ceil(2)).cast::<u32>();
        // SAFETY: the cell is new, and has room for the count and the ids.
        unsafe {
            address.write(ids.len() as u32);
            address.add(1).copy_from_nonoverlapping(ids.as_ptr().cast(), ids.len());
        }
        Self(address)
    }

    fn ids(self) -> &'static [ContextId] {
        // SAFETY: `of_sorted` wrote the count and that many ids.
        unsafe { std::slice::from_raw_parts(self.0.add(1).cast(), *self.0 as usize) }
    }
}

impl Str {
    #[inline(always)]
    pub(super) fn at(address: *mut u64) -> Self {
        Self(address.cast())
    }

    #[inline]
    pub(crate) fn new(heap: &Heap, text: &[u8]) -> Self {
        Self::joined(heap, &[text])
    }

    #[inline(always)]
    pub(crate) fn joined(heap: &Heap, parts: &[&[u8]]) -> Self {
        Self::write(parts, |words| heap.untraced(words))
    }

    pub(crate) fn constant(arena: &Arena, text: &[u8]) -> Self {
        Self::write(&[text], |words| arena.words(words))
    }

    #[inline(always)]
    fn write(parts: &[&[u8]], allocate: impl FnOnce(usize) -> *mut u64) -> Self {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let words = length.div_ceil(8).max(1);
        let length = u32::try_from(length).expect("callers keep strings below MAX_STRING");
        let address = allocate(1 + words);
        // SAFETY: the words are new, and there are enough for the header and all parts.
        unsafe {
            address.cast::<Header>().write(Header { length, symbol: Cell::new(UNNAMED) });
            address.add(words).write(0);
            let mut next = address.add(1).cast::<u8>();
            for part in parts {
                next.copy_from_nonoverlapping(part.as_ptr(), part.len());
                next = next.add(part.len());
            }
        }
        Self::at(address)
    }

    /// The same bytes, shared, with another context.
    #[inline]
    pub(crate) fn with_context(self, heap: &Heap, context: Option<Context>) -> Self {
        let plain = self.plain();
        let Some(context) = context else { return plain };
        let header = Header { length: self.header().length, symbol: Cell::new(HAS_CONTEXT) };
        let address = heap.traced(size_of::<WithContext>() / 8);
        // SAFETY: the cell is new, and as large as the object.
        unsafe { address.cast::<WithContext>().write(WithContext { header, plain, context }) };
        Self::at(address)
    }

    #[inline(always)]
    fn header(self) -> &'static Header {
        // SAFETY: both kinds of string start with a header.
        unsafe { &*self.0 }
    }

    #[inline(always)]
    fn wrapper(self) -> Option<&'static WithContext> {
        // SAFETY: only `with_context` writes this mark.
        (self.header().symbol.get() == HAS_CONTEXT).then(|| unsafe { &*self.0.cast() })
    }

    /// The string without its context.
    #[inline(always)]
    pub(crate) fn plain(self) -> Self {
        self.wrapper().map_or(self, |wrapper| wrapper.plain)
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> &'static [u8] {
        let length = self.header().length as usize;
        // SAFETY: a plain string's header is followed by `length` bytes that never change.
        unsafe { std::slice::from_raw_parts(self.plain().0.add(1).cast(), length) }
    }

    /// The first eight bytes, as a number that sorts as they do.
    #[inline(always)]
    pub(crate) fn prefix(self) -> u64 {
        // SAFETY: at least one initialised word follows a plain string's header.
        u64::from_be(unsafe { *self.plain().0.add(1).cast() })
    }

    #[inline(always)]
    pub(crate) fn same_text(self, other: Str) -> bool {
        let (length, other_length) = (self.header().length, other.header().length);
        length == other_length
            && self.prefix() == other.prefix()
            && (length <= 8 || self.bytes() == other.bytes())
    }

    #[inline(always)]
    pub(crate) fn context(self) -> Option<Context> {
        self.wrapper().map(|wrapper| wrapper.context)
    }

    #[inline(always)]
    pub(crate) fn context_ids(self) -> &'static [ContextId] {
        self.context().map_or(&[], Context::ids)
    }

    #[inline(always)]
    pub(crate) fn symbol(self) -> Option<Sym> {
        let symbol = self.header().symbol.get();
        (symbol < UNNAMED).then_some(Sym(symbol))
    }

    pub(crate) fn remember_symbol(self, sym: Sym) {
        self.plain().header().symbol.set(sym.0);
    }
}

impl From<Str> for Val {
    #[inline(always)]
    fn from(string: Str) -> Val {
        Val(string.0 as u64 + STRING)
    }
}
