//! Gives the evaluator a large thread stack, and turns a stack overflow into an evaluation error.
//!
//! Interrupts use the same check. An interrupt raises the stack limit so that the stack looks full,
//! which lets one comparison detect both conditions.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::source::Pos;

const LARGE_STACK_SIZE: usize = 256 << 20;
/// [`Stack::check`] fails when only this many bytes, or a quarter of a smaller stack, remain. The
/// reserve is for the program that embeds the evaluator and for other crates, which never check the
/// stack.
const MAX_STACK_RESERVE: usize = 4 << 20;

/// Runs `work` on a thread with a 256 MiB stack, of which only the used part costs memory.
///
/// Create the [`Evaluator`](crate::Evaluator) inside `work`. An evaluator is safe on any thread,
/// but a smaller stack allows less recursion.
pub fn with_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only tune the allocator.
    unsafe {
        // Without this, glibc grows a thread's `malloc` arena with one system call for each page.
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
        // Each arena keeps that much freed memory. glibc would make eight for each core, and the buffers of a
        // long download would in time pass through all of them.
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        libc::mallopt(libc::M_ARENA_MAX, core_count.max(2) as i32);
        // Turn off fast bins, so that glibc merges small blocks as they are freed, while they are
        // still in the CPU cache.
        libc::mallopt(libc::M_MXFAST, 0);
    }
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("eval".into()).stack_size(LARGE_STACK_SIZE);
        let thread =
            builder.spawn_scoped(scope, work).expect("cannot start the evaluator's thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Stops an [`Evaluator`](crate::Evaluator) from any thread.
#[derive(Clone)]
pub struct Interrupter {
    /// The lowest address that the stack may reach. It is `usize::MAX` during an interrupt.
    limit: Arc<AtomicUsize>,
    /// The value of `limit` when there is no interrupt.
    usual_limit: usize,
}

impl Interrupter {
    /// Makes all evaluation fail until [`Self::resume`] is called. The values that were being
    /// evaluated can be evaluated again afterwards.
    pub fn interrupt(&self) {
        self.limit.store(usize::MAX, Relaxed);
    }

    pub fn resume(&self) {
        self.limit.store(self.usual_limit, Relaxed);
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.limit.load(Relaxed) == usize::MAX
    }
}

/// The bounds of the evaluator thread's stack, which grows downwards.
pub(crate) struct Stack {
    /// The highest address of the stack.
    top: usize,
    pub(crate) interrupter: Interrupter,
}

impl Stack {
    pub(crate) fn of_this_thread() -> Self {
        let mut attributes = MaybeUninit::uninit();
        let mut bottom = std::ptr::null_mut();
        let mut size = 0;
        // SAFETY: the attributes are read only after the first call has initialised them.
        unsafe {
            let status = libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr());
            assert_eq!(status, 0, "cannot find the bounds of the stack");
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
        let top = bottom as usize + size;
        // With `ulimit -s unlimited`, the main thread's stack is reported to span all the free
        // address space below it.
        let size = size.min(LARGE_STACK_SIZE);
        let usual_limit = top - size + MAX_STACK_RESERVE.min(size / 4);
        Self { top, interrupter: Interrupter { limit: Arc::new(usual_limit.into()), usual_limit } }
    }

    pub(crate) fn top(&self) -> usize {
        self.top
    }

    /// Fails if the stack is nearly full, or if the evaluation was interrupted. Every unbounded
    /// recursion must call this method.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        let marker = MaybeUninit::<u8>::uninit();
        let limit = self.interrupter.limit.load(Relaxed);
        if (marker.as_ptr() as usize) < limit { Err(overflow()) } else { Ok(()) }
    }

    /// Like [`Self::check`], with an error that blames deeply nested syntax.
    #[inline]
    pub(crate) fn check_nesting(&self, pos: Pos) -> Result<()> {
        self.check().map_err(|_| Error::new("the expression is nested too deeply").at(pos))
    }
}

#[cold]
#[inline(never)]
fn overflow() -> Error {
    Error::new("stack overflow: the recursion is endless, or too deep")
}
