//! Lists, and the growable buffer in which lists and attribute sets are built.
//!
//! The buffer exists because the garbage collector does not scan a `Vec`. A new value whose only
//! copy is in a `Vec` may be freed by the next allocation.
//!
//! The *arena* holds data that lasts as long as the evaluator, and the garbage collector never
//! frees it. A *pinned* value is a permanent root of the garbage collector.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::{LIST, RawValue};
use crate::arena::Arena;
use crate::heap::Heap;

/// The most elements that a list may have.
pub(crate) const MAX_LIST_LENGTH: usize = 1 << 28;

/// A pointer to an immutable array: one word for the length, followed by the items.
pub(super) struct Array<T>(*mut u64, PhantomData<T>);

impl<T> Clone for Array<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Array<T> {}

/// The length word that all empty arrays share.
static EMPTY: u64 = 0;

impl<T: Copy> Array<T> {
    const ITEM_WORDS: usize = size_of::<T>() / 8;

    #[inline(always)]
    pub(super) fn from_address(address: *mut u64) -> Self {
        Self(address, PhantomData)
    }

    pub(super) fn empty() -> Self {
        Self::from_address((&raw const EMPTY).cast_mut())
    }

    /// Copies the items to an array in the arena, which is never collected.
    pub(super) fn constant(arena: &Arena, items: &[T]) -> Self {
        let address = arena.alloc_words(1 + items.len() * Self::ITEM_WORDS);
        // SAFETY: the words are new, and there are enough for the length and the items.
        unsafe {
            address.write(items.len() as u64);
            address.add(1).cast::<T>().copy_from_nonoverlapping(items.as_ptr(), items.len());
        }
        Self::from_address(address)
    }

    #[inline(always)]
    pub(super) fn items(self) -> &'static [T] {
        // SAFETY: an array starts with the number of its initialised items, which never change.
        unsafe { std::slice::from_raw_parts(self.0.add(1).cast(), *self.0 as usize) }
    }

    /// Returns the array as a value with the given type tag.
    #[inline(always)]
    pub(super) fn tagged(self, tag: u64) -> RawValue {
        RawValue(self.0 as u64 + tag)
    }
}

/// A pointer to a Nix list.
#[derive(Clone, Copy)]
pub(crate) struct List(Array<RawValue>);

impl List {
    #[inline(always)]
    pub(super) fn from_address(address: *mut u64) -> Self {
        Self(Array::from_address(address))
    }

    pub(crate) fn new(heap: &Heap, items: &[RawValue]) -> Self {
        let mut buffer = HeapBuffer::with_capacity(heap, items.len());
        buffer.extend(items);
        buffer.into_list()
    }

    /// Creates a list in the arena. The garbage collector does not scan the arena, so every item
    /// must be pinned, or must not point into the garbage-collected heap.
    pub(crate) fn constant(arena: &Arena, items: &[RawValue]) -> Self {
        Self(Array::constant(arena, items))
    }

    #[inline(always)]
    pub(crate) fn items(self) -> &'static [RawValue] {
        self.0.items()
    }
}

impl From<List> for RawValue {
    #[inline(always)]
    fn from(list: List) -> RawValue {
        list.0.tagged(LIST)
    }
}

/// A growable vector on the garbage-collected heap. The collector sees its items as long as the
/// buffer itself is on the stack.
pub(crate) struct HeapBuffer<'heap, T> {
    heap: &'heap Heap,
    array: Array<T>,
    length: usize,
    capacity: usize,
}

impl<'heap, T: Copy> HeapBuffer<'heap, T> {
    #[inline(always)]
    pub(crate) fn with_capacity(heap: &'heap Heap, capacity: usize) -> Self {
        const { assert!(size_of::<T>().is_multiple_of(8) && align_of::<T>() <= 8) };
        let array = match capacity {
            0 => Array::empty(),
            _ => Array::from_address(heap.alloc_traced(1 + capacity * Array::<T>::ITEM_WORDS)),
        };
        Self { heap, array, length: 0, capacity }
    }

    /// Returns the address of the first item.
    #[inline(always)]
    fn start(&self) -> *mut T {
        self.array.0.wrapping_add(1).cast()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, item: T) {
        if self.length == self.capacity {
            self.resize(4.max(2 * self.capacity));
        }
        // SAFETY: the length is below the capacity.
        unsafe { self.start().add(self.length).write(item) };
        self.length += 1;
    }

    #[inline]
    pub(crate) fn extend(&mut self, items: &[T]) {
        if self.length + items.len() > self.capacity {
            self.resize((self.length + items.len()).max(2 * self.capacity));
        }
        // SAFETY: there is room, and the items cannot lie in the unused part of this buffer.
        unsafe {
            self.start().add(self.length).copy_from_nonoverlapping(items.as_ptr(), items.len());
        };
        self.length += items.len();
    }

    pub(crate) fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    #[inline(always)]
    fn resize(&mut self, capacity: usize) {
        self.array = Self::copy_with_capacity(self.heap, self, capacity);
        self.capacity = capacity;
    }

    #[inline(never)]
    fn copy_with_capacity(heap: &'heap Heap, items: &[T], capacity: usize) -> Array<T> {
        let copy = Self::with_capacity(heap, capacity.max(items.len()));
        // SAFETY: the copy is new, and has room for the items.
        unsafe { copy.start().copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        copy.array
    }

    /// Turns the buffer into an array. The items are copied only if more than half of the capacity
    /// is unused.
    #[inline(always)]
    pub(super) fn finish(mut self) -> Array<T> {
        if self.length == 0 {
            return Array::empty();
        }
        if self.length * 2 < self.capacity {
            self.resize(self.length);
        }
        // SAFETY: a buffer with items owns its allocation, whose first word is kept for the length.
        unsafe { self.array.0.write(self.length as u64) };
        self.array
    }
}

impl HeapBuffer<'_, RawValue> {
    #[inline(always)]
    pub(crate) fn into_list(self) -> List {
        List(self.finish())
    }
}

impl<T: Copy> Deref for HeapBuffer<'_, T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `length` items are initialised.
        unsafe { std::slice::from_raw_parts(self.start(), self.length) }
    }
}

impl<T: Copy> DerefMut for HeapBuffer<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `length` items are initialised, and nothing else refers to the
        // allocation before `finish`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.length) }
    }
}
