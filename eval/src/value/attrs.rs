//! Attribute sets: arrays sorted by the number of each name.

use std::cell::Cell;

use super::list::Array;
use super::{ATTRS, Buffer, Val};
use crate::arena::Arena;
use crate::heap::Heap;
use crate::source::Pos;
use crate::symbol::{Sym, Symbols};

/// From this many attributes on, a binary search waits for memory at most of its steps.
const LARGE: usize = 1024;
/// How many leading bytes of names are sorted as numbers. Ties beyond that compare as text.
const RADIX_BYTES: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Attr {
    pub(crate) name: Sym,
    pub(crate) pos: Pos,
    pub(crate) value: Val,
}

impl Attr {
    /// An attribute that no source text defines.
    #[inline(always)]
    pub(crate) fn new(name: Sym, value: impl Into<Val>) -> Self {
        Self { name, pos: Pos::NONE, value: value.into() }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Attrs(Array<Attr>);

impl Attrs {
    #[inline(always)]
    pub(super) fn at(address: *mut u64) -> Self {
        Self(Array::at(address))
    }

    /// A set of attributes in any order. Of two with one name, the first wins.
    pub(crate) fn new(heap: &Heap, entries: &[Attr]) -> Self {
        let mut buffer = Buffer::with_capacity(heap, entries.len());
        buffer.extend(entries);
        buffer.into_attrs()
    }

    /// A set of sorted attributes whose values all outlive the heap's collections.
    pub(crate) fn constant(arena: &Arena, entries: &[Attr]) -> Self {
        Self(Array::constant(arena, entries))
    }

    #[inline(always)]
    pub(crate) fn entries(self) -> &'static [Attr] {
        self.0.items()
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.entries().len()
    }

    #[inline]
    pub(crate) fn index_of(self, name: Sym) -> Option<usize> {
        match self.entries() {
            entries if entries.len() >= LARGE => search_large(entries, name),
            entries => entries.binary_search_by_key(&name, |attr| attr.name).ok(),
        }
    }

    #[inline]
    pub(crate) fn find(self, name: Sym) -> Option<&'static Attr> {
        self.index_of(name).map(|index| &self.entries()[index])
    }

    #[inline]
    pub(crate) fn get(self, name: Sym) -> Option<Val> {
        self.find(name).map(|attr| attr.value)
    }

    /// Looks first where the same piece of code found the name last time.
    #[inline(always)]
    pub(crate) fn find_near(self, name: Sym, last: &Cell<u32>) -> Option<&'static Attr> {
        match self.entries().get(last.get() as usize) {
            Some(attr) if attr.name == name => Some(attr),
            _ => {
                let index = self.index_of(name)?;
                last.set(index as u32);
                self.entries().get(index)
            }
        }
    }

    /// The attributes in the order of their names' bytes.
    pub(crate) fn alphabetical(self, symbols: &Symbols) -> impl ExactSizeIterator<Item = Attr> {
        let key = |(index, attr): (usize, &Attr)| (symbols.string(attr.name).prefix(), index);
        let mut order: Vec<(u64, usize)> = self.entries().iter().enumerate().map(key).collect();
        sort_by_text(&mut order, 0, &|index| symbols.text(self.entries()[index].name));
        order.into_iter().map(move |(_, index)| self.entries()[index])
    }

    /// The operator `//`.
    pub(crate) fn update(self, heap: &Heap, other: Attrs) -> Attrs {
        match (self.entries(), other.entries()) {
            ([], _) => other,
            (_, []) => self,
            (left, right) => Attrs::merge(heap, left, right),
        }
    }

    /// Merges sorted attributes. Those of `right` win.
    pub(crate) fn merge(heap: &Heap, mut left: &[Attr], mut right: &[Attr]) -> Attrs {
        let mut merged = Buffer::with_capacity(heap, left.len() + right.len());
        if left.len() > 8 * right.len() {
            for attr in std::mem::take(&mut right) {
                merged.copy_until(&mut left, attr.name);
                merged.push(*attr);
            }
        } else if right.len() > 8 * left.len() {
            for attr in std::mem::take(&mut left) {
                let winner = merged.copy_until(&mut right, attr.name);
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

/// Starts where the name would be if the numbers were spread evenly, as those of generated names are.
#[inline(never)]
fn search_large(entries: &[Attr], name: Sym) -> Option<usize> {
    let last = entries.len() - 1;
    let (low, high) = (entries[0].name.0 as usize, entries[last].name.0 as usize);
    let guess = ((name.0 as usize).checked_sub(low)? * last / (high - low)).min(last);
    let index = if entries[guess].name <= name {
        guess + count_before(&entries[guess..], name)
    } else {
        let mut reach = 1;
        while reach < guess && entries[guess - reach].name > name {
            reach *= 4;
        }
        let start = guess.saturating_sub(reach);
        start + entries[start..guess].partition_point(|attr| attr.name < name)
    };
    (entries.get(index)?.name == name).then_some(index)
}

/// How many of the sorted attributes come before `name`. The fewer they are, the less it costs.
#[inline]
fn count_before(entries: &[Attr], name: Sym) -> usize {
    let mut reach = 8;
    while reach < entries.len() && entries[reach].name < name {
        reach *= 8;
    }
    entries[..reach.min(entries.len())].partition_point(|attr| attr.name < name)
}

/// Sorts the indices of names that agree before `offset`. Each comes with its eight bytes from
/// there, so that comparing reads no text.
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
            *bytes = rest.zip((0..8).rev()).map(|(&byte, at)| u64::from(byte) << (8 * at)).sum();
        }
        sort_by_text(tied, offset, text);
    }
}

impl From<Attrs> for Val {
    #[inline(always)]
    fn from(attrs: Attrs) -> Val {
        attrs.0.tagged(ATTRS)
    }
}

impl Buffer<'_, Attr> {
    /// Moves over the sorted attributes that come before `name`, then takes and returns that one.
    #[inline]
    pub(crate) fn copy_until(&mut self, rest: &mut &[Attr], name: Sym) -> Option<Attr> {
        let (before, after) = rest.split_at(count_before(rest, name));
        self.extend(before);
        let found = after.first().filter(|attr| attr.name == name).copied();
        *rest = &after[usize::from(found.is_some())..];
        found
    }

    /// Finishes a set whose attributes were pushed in the order of their numbers.
    #[inline(always)]
    pub(crate) fn into_sorted_attrs(self) -> Attrs {
        debug_assert!(self.is_sorted_by(|a, b| a.name < b.name));
        Attrs(self.finish())
    }

    /// Finishes a set. Of two attributes with one name, the first wins.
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
