//! A bump allocator for data that lasts as long as the evaluator: compiled code, constants and
//! names.
//!
//! Within this crate, references into the arena and into the garbage-collected heap have the
//! lifetime `'static`. That is sound because no such reference leaves the crate without being tied
//! to the evaluator's lifetime.
//!
//! The garbage collector does not scan the arena. A heap value that is stored in the arena must
//! therefore be pinned with `Heap::pin`, which makes the value a permanent root.

use std::alloc::Layout;

use bumpalo::Bump;

/// Owns the allocations, and frees them all when the evaluator is dropped.
#[derive(Default)]
pub(crate) struct Arena(Bump);

impl Arena {
    /// Reserves space for about `bytes` bytes. Does nothing if `bytes` is less than four huge
    /// pages.
    pub(crate) fn prepare(&self, bytes: usize) {
        prepare(&self.0, bytes);
    }

    /// Moves a value into the arena. The value is never dropped, so it must not need dropping.
    pub(crate) fn alloc<T>(&self, value: T) -> &'static T {
        const { assert!(!std::mem::needs_drop::<T>()) };
        // SAFETY: the arena never moves or frees an object while the evaluator exists.
        unsafe { &*std::ptr::from_ref(self.0.alloc(value)) }
    }

    pub(crate) fn alloc_slice<T>(&self, items: impl ExactSizeIterator<Item = T>) -> &'static [T] {
        const { assert!(!std::mem::needs_drop::<T>()) };
        // SAFETY: the arena never moves or frees an object while the evaluator exists.
        unsafe { &*std::ptr::from_ref(self.0.alloc_slice_fill_iter(items)) }
    }

    /// Returns `count` uninitialised words.
    pub(crate) fn alloc_words(&self, count: usize) -> *mut u64 {
        let layout = Layout::array::<u64>(count).expect("the size is that of an existing object");
        self.0.alloc_layout(layout).as_ptr().cast()
    }
}

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Asks the kernel to back a range with transparent huge pages, which avoids most page faults. Only
/// the huge pages that lie entirely within the range are affected.
pub(crate) fn prefer_huge_pages(start: usize, length: usize) {
    let first = start.next_multiple_of(HUGE_PAGE);
    let length = (start + length).saturating_sub(first) / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: this advice changes neither the content nor the validity of any memory.
    unsafe { libc::madvise(first as *mut libc::c_void, length, libc::MADV_HUGEPAGE) };
}

/// If `bytes` is at least four huge pages, reserves that much space in `bump` and backs it with
/// huge pages.
pub(crate) fn prepare(bump: &Bump, bytes: usize) {
    if bytes >= 4 * HUGE_PAGE {
        // Bumpalo reclaims its latest allocation when that is dropped, so the space stays
        // available.
        let mut room = bumpalo::collections::Vec::<u8>::new_in(bump);
        if room.try_reserve_exact(bytes).is_ok() {
            prefer_huge_pages(room.as_ptr() as usize, bytes);
        }
    }
}
