//! Memory that lasts as long as the evaluator: compiled code, constants and names.
//!
//! References into it, like those into the heap, are typed `'static` within the crate. That is
//! sound because none of them leaves the crate without being tied to the evaluator's lifetime. The
//! collector does not look here, so whatever heap value is stored here must be pinned.

use std::alloc::Layout;

#[derive(Default)]
pub(crate) struct Arena(bumpalo::Bump);

impl Arena {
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
