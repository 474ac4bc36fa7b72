//! Environments, which hold the values of variables at run time. Each function call, `let`,
//! recursive set and `with` allocates one on the garbage-collected heap.
//!
//! "The compiler" below is this crate's compiler of Nix code, and not rustc.

use super::RawValue;
use crate::heap::Heap;

/// A pointer to an environment: the address of the enclosing environment, followed by one slot for
/// each variable.
///
/// An environment does not know its size, and nothing here checks bounds. The compiler gives each
/// variable a depth and a slot within the environments that its code creates, and every method
/// below relies on those numbers being right.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Env(*mut u64);

impl Env {
    /// The environment of code that has no variables.
    pub(crate) const NONE: Env = Env(std::ptr::null_mut());

    /// Allocates an environment inside this one. Its slots start empty.
    #[inline(always)]
    pub(crate) fn child(self, heap: &Heap, slots: usize) -> Env {
        let address = heap.alloc_traced(1 + slots);
        // SAFETY: the allocation is new, and at least one word long.
        unsafe { address.write(self.0 as u64) };
        Env(address)
    }

    /// # Safety
    /// `address` must come from [`Self::address`].
    #[inline(always)]
    pub(super) unsafe fn from_address(address: u64) -> Env {
        Env(address as *mut u64)
    }

    #[inline(always)]
    pub(super) fn address(self) -> u64 {
        self.0 as u64
    }

    /// Returns the environment that lies `levels` levels further out.
    #[inline(always)]
    pub(crate) fn outer(mut self, levels: u32) -> Env {
        for _ in 0..levels {
            // SAFETY: the compiler never asks for more levels than there are environments.
            self = Env(unsafe { *self.0 } as *mut u64);
            // The empty `asm!` stops the optimiser from unrolling a loop that mostly runs once or
            // twice.
            // SAFETY: the block contains no instruction.
            unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
        }
        self
    }

    #[inline(always)]
    pub(crate) fn get(self, slot: u32) -> RawValue {
        // SAFETY: the compiler names only slots that exist, and reads none before it is set.
        RawValue(unsafe { *self.0.add(1 + slot as usize) })
    }

    /// Like [`Self::get`], for a slot that may still be empty.
    #[inline(always)]
    pub(crate) fn get_if_set(self, slot: u32) -> Option<RawValue> {
        Some(self.get(slot)).filter(|value| value.0 != 0)
    }

    #[inline(always)]
    pub(crate) fn set(self, slot: usize, value: RawValue) {
        // SAFETY: callers set only slots that they asked `child` for.
        unsafe { *self.0.add(1 + slot) = value.0 };
    }
}
