//! Attribute sets: arrays sorted by the number of each name.

use std::cell::Cell;

use super::list::Array;
use super::{ATTRS, Buffer, Val};
use crate::arena::Arena;
use crate::heap::Heap;
use crate::source::Pos;
use crate::symbol::{Sym, Symbols};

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
        self.entries().binary_search_by_key(&name, |attr| attr.name).ok()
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
        order.sort_unstable_by_key(|&(prefix, _)| prefix);
        for tied in order.chunk_by_mut(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
            tied.sort_unstable_by_key(|&(_, index)| symbols.text(self.entries()[index].name));
        }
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
        let (before, after) = rest.split_at(rest.partition_point(|attr| attr.name < name));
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
