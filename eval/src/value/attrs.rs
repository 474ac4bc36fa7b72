//! Attribute sets. A set is an immutable array of attributes on the garbage-collected heap.
//!
//! The array is sorted by symbol, which is the number that each name gets when it is interned. That
//! order is not alphabetical, but it lets a lookup compare integers instead of text.

use std::cell::Cell;

use super::list::Array;
use super::{ATTRS, HeapBuffer, RawValue};
use crate::arena::Arena;
use crate::heap::Heap;
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::symbol::table::SymbolTable;

/// From this many attributes on, most steps of a binary search miss the CPU cache, so
/// [`search_large`] is used instead.
const LARGE_SET: usize = 1024;
/// How many leading bytes of names are sorted as integers. Names that agree in all of those bytes
/// are compared as text.
const RADIX_BYTES: usize = 64;

/// One attribute of a set.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Attr {
    pub(crate) name: Symbol,
    /// Where the attribute is defined.
    pub(crate) pos: Pos,
    pub(crate) value: RawValue,
}

impl Attr {
    /// Creates an attribute without a source position.
    #[inline(always)]
    pub(crate) fn new(name: Symbol, value: impl Into<RawValue>) -> Self {
        Self { name, pos: Pos::NONE, value: value.into() }
    }
}

/// A pointer to an attribute set.
#[derive(Clone, Copy)]
pub(crate) struct Attrs(Array<Attr>);

impl Attrs {
    #[inline(always)]
    pub(super) fn from_address(address: *mut u64) -> Self {
        Self(Array::from_address(address))
    }

    /// Creates a set from attributes in any order. If two have the same name, the first one wins.
    pub(crate) fn new(heap: &Heap, entries: &[Attr]) -> Self {
        let mut buffer = HeapBuffer::with_capacity(heap, entries.len());
        buffer.extend(entries);
        buffer.into_attrs()
    }

    /// Creates a set from sorted attributes in the arena, where it is never freed. The garbage
    /// collector does not scan the arena, so every value must be a constant or be kept alive with
    /// `RawValue::pin`.
    pub(crate) fn constant(arena: &Arena, entries: &[Attr]) -> Self {
        Self(Array::constant(arena, entries))
    }

    /// Returns the attributes in the order of their symbols.
    #[inline(always)]
    pub(crate) fn entries(self) -> &'static [Attr] {
        self.0.items()
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.entries().len()
    }

    #[inline]
    pub(crate) fn index_of(self, name: Symbol) -> Option<usize> {
        match self.entries() {
            entries if entries.len() >= LARGE_SET => search_large(entries, name),
            entries => entries.binary_search_by_key(&name, |attr| attr.name).ok(),
        }
    }

    #[inline]
    pub(crate) fn find(self, name: Symbol) -> Option<&'static Attr> {
        self.index_of(name).map(|index| &self.entries()[index])
    }

    #[inline]
    pub(crate) fn get(self, name: Symbol) -> Option<RawValue> {
        self.find(name).map(|attr| attr.value)
    }

    /// Like [`Self::find`], with an inline cache. `last` holds the index at which the calling code
    /// found the name last time, and that index is tried first.
    #[inline(always)]
    pub(crate) fn find_cached(self, name: Symbol, last: &Cell<u32>) -> Option<&'static Attr> {
        match self.entries().get(last.get() as usize) {
            Some(attr) if attr.name == name => Some(attr),
            _ => {
                let index = self.index_of(name)?;
                last.set(index as u32);
                self.entries().get(index)
            }
        }
    }

    /// Returns the attributes sorted by the bytes of their names.
    pub(crate) fn alphabetical(self, symbols: &SymbolTable) -> impl ExactSizeIterator<Item = Attr> {
        let key = |(index, attr): (usize, &Attr)| (symbols.string(attr.name).prefix(), index);
        let mut order: Vec<(u64, usize)> = self.entries().iter().enumerate().map(key).collect();
        sort_by_text(&mut order, 0, &|index| symbols.text(self.entries()[index].name));
        order.into_iter().map(move |(_, index)| self.entries()[index])
    }

    /// Implements the operator `//`.
    pub(crate) fn update(self, heap: &Heap, other: Attrs) -> Attrs {
        match (self.entries(), other.entries()) {
            ([], _) => other,
            (_, []) => self,
            (left, right) => Attrs::merge(heap, left, right),
        }
    }

    /// Merges two sorted slices of attributes. If both have a name, the attribute from `right`
    /// wins.
    pub(crate) fn merge(heap: &Heap, mut left: &[Attr], mut right: &[Attr]) -> Attrs {
        let mut merged = HeapBuffer::with_capacity(heap, left.len() + right.len());
        // If one side is much shorter, copy the other side in bulk between its attributes.
        if left.len() > 8 * right.len() {
            for attr in std::mem::take(&mut right) {
                merged.copy_before(&mut left, attr.name);
                merged.push(*attr);
            }
        } else if right.len() > 8 * left.len() {
            for attr in std::mem::take(&mut left) {
                let winner = merged.copy_before(&mut right, attr.name);
                merged.push(winner.unwrap_or(*attr));
            }
        }
        while let ([a, left_rest @ ..], [b, right_rest @ ..]) = (left, right) {
            merged.push(if a.name < b.name { *a } else { *b });
            if a.name <= b.name {
                left = left_rest;
            }
            if b.name <= a.name {
                right = right_rest;
            }
        }
        merged.extend(if left.is_empty() { right } else { left });
        merged.into_sorted_attrs()
    }
}

/// Finds a name by interpolation search. The first guess assumes that the symbols are spread
/// evenly, as those of generated names are.
#[inline(never)]
fn search_large(entries: &[Attr], name: Symbol) -> Option<usize> {
    let last = entries.len() - 1;
    let low = entries[0].name.0 as usize;
    let high = entries[last].name.0 as usize;
    let guess = ((name.0 as usize).checked_sub(low)? * last / (high - low)).min(last);
    let index = if entries[guess].name <= name {
        guess + count_before(&entries[guess..], name)
    } else {
        let mut step = 1;
        while step < guess && entries[guess - step].name > name {
            step *= 4;
        }
        let start = guess.saturating_sub(step);
        start + entries[start..guess].partition_point(|attr| attr.name < name)
    };
    (entries.get(index)?.name == name).then_some(index)
}

/// Counts the sorted attributes that come before `name`. The search takes growing steps from the
/// start before it bisects, so a small count is cheap to find.
#[inline]
fn count_before(entries: &[Attr], name: Symbol) -> usize {
    let mut step = 8;
    while step < entries.len() && entries[step].name < name {
        step *= 8;
    }
    entries[..step.min(entries.len())].partition_point(|attr| attr.name < name)
}

/// Sorts names that agree in their first `offset` bytes. Each element of `order` has the next eight
/// bytes of a name as an integer, and the index for which `text` returns the whole name. Most
/// comparisons therefore read no text.
fn sort_by_text<'a>(order: &mut [(u64, usize)], offset: usize, text: &impl Fn(usize) -> &'a [u8]) {
    order.sort_unstable_by_key(|&(bytes, _)| bytes);
    let offset = offset + 8;
    for tied in order.chunk_by_mut(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
        if tied.len() == 2 || offset == RADIX_BYTES {
            tied.sort_unstable_by_key(|&(_, index)| text(index));
            continue;
        }
        for (bytes, index) in &mut *tied {
            let rest = text(*index).iter().skip(offset).take(8);
            *bytes =
                rest.zip((0..8).rev()).map(|(&byte, place)| u64::from(byte) << (8 * place)).sum();
        }
        sort_by_text(tied, offset, text);
    }
}

impl From<Attrs> for RawValue {
    #[inline(always)]
    fn from(attrs: Attrs) -> RawValue {
        attrs.0.tagged(ATTRS)
    }
}

impl HeapBuffer<'_, Attr> {
    /// Moves the attributes that come before `name` from the sorted slice `rest` into the buffer.
    /// If `name` itself is next, removes it from `rest` and returns it.
    #[inline]
    pub(crate) fn copy_before(&mut self, rest: &mut &[Attr], name: Symbol) -> Option<Attr> {
        let (before, after) = rest.split_at(count_before(rest, name));
        self.extend(before);
        let found = after.first().filter(|attr| attr.name == name).copied();
        *rest = &after[usize::from(found.is_some())..];
        found
    }

    /// Finishes a set whose attributes were pushed in the order of their symbols, without
    /// duplicates.
    #[inline(always)]
    pub(crate) fn into_sorted_attrs(self) -> Attrs {
        debug_assert!(self.is_sorted_by(|a, b| a.name < b.name));
        Attrs(self.finish())
    }

    /// Sorts the attributes and finishes the set. If two have the same name, the first one wins.
    pub(crate) fn into_attrs(mut self) -> Attrs {
        if !self.is_sorted_by(|a, b| a.name < b.name) {
            self.sort_by_key(|attr| attr.name);
            let mut kept = 1;
            for index in 1..self.len() {
                if self[index].name != self[kept - 1].name {
                    self[kept] = self[index];
                    kept += 1;
                }
            }
            self.truncate(kept);
        }
        self.into_sorted_attrs()
    }
}
