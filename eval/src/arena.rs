//! Memory that lasts as long as the evaluator: compiled code, constants and names.
//!
//! References into it, like those into the heap, are typed `'static` within the crate. That is
//! sound because none of them leaves the crate without being tied to the evaluator's lifetime. The
//! collector does not look here, so whatever heap value is stored here must be pinned.

use std::alloc::Layout;

use bumpalo::Bump;

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Asks for the whole huge pages within a range, which saves most of its page faults.
pub(crate) fn prefer_huge_pages(start: usize, length: usize) {
    let first = start.next_multiple_of(HUGE_PAGE);
    let length = (start + length).saturating_sub(first) / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: this advice changes neither the content nor the validity of any memory.
    unsafe { libc::madvise(first as *mut libc::c_void, length, libc::MADV_HUGEPAGE) };
}

/// Gets ready for about this many bytes, if they are many.
pub(crate) fn prepare(bump: &Bump, bytes: usize) {
    if bytes >= 4 * HUGE_PAGE {
        // Dropping the latest allocation gives its room back.
        let mut room = bumpalo::collections::Vec::<u8>::new_in(bump);
        if room.try_reserve_exact(bytes).is_ok() {
            prefer_huge_pages(room.as_ptr() as usize, bytes);
        }
    }
}

#[derive(Default)]
pub(crate) struct Arena(Bump);

impl Arena {
    pub(crate) fn prepare(&self, bytes: usize) {
        prepare(&self.0, bytes);
    }

    pub(crate) fn keep<T>(&self, value: T) -> &'static T {
        const { assert!(!std::mem::needs_drop::<T>()) };
        // SAFETY: the arena never moves or frees an object while the evaluator exists.
        unsafe { &*std::ptr::from_ref(self.0.alloc(value)) }
    }

    pub(crate) fn keep_all<T>(&self, items: impl ExactSizeIterator<Item = T>) -> &'static [T] {
        const { assert!(!std::mem::needs_drop::<T>()) };
        // SAFETY: as in `keep`.
        unsafe { &*std::ptr::from_ref(self.0.alloc_slice_fill_iter(items)) }
    }

    /// Returns `count` uninitialised words.
    pub(crate) fn words(&self, count: usize) -> *mut u64 {
        let layout = Layout::array::<u64>(count).expect("the size is that of an existing object");
        self.0.alloc_layout(layout).as_ptr().cast()
    }
}
