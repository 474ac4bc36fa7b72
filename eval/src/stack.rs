//! The thread's stack: giving evaluation a large one, and knowing when it is nearly used up.
//!
//! An interrupt makes the stack look full, so that one comparison watches for both.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::source::Pos;

const LARGE_STACK: usize = 256 << 20;
/// The most that is kept back for the host and for libraries, which do not check the stack.
const RESERVE: usize = 4 << 20;

/// Runs `work` on a thread with a 256 MiB stack, of which only the used part costs memory.
///
/// Create the [`Evaluator`](crate::Evaluator) inside. It is safe on any thread, but the depth of
/// recursion that it allows follows the size of that thread's stack.
pub fn with_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    #[cfg(target_env = "gnu")]
    // SAFETY: they only tune the allocator.
    unsafe {
        // Without this, glibc grows a thread's `malloc` arena with one system call for each page.
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
        // Small blocks are merged as they are freed, while they are in the processor's cache.
        libc::mallopt(libc::M_MXFAST, 0);
    }
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("eval".into()).stack_size(LARGE_STACK);
        let thread =
            builder.spawn_scoped(scope, work).expect("cannot start the evaluator's thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Stops an [`Evaluator`](crate::Evaluator) from any thread.
#[derive(Clone)]
pub struct Interrupter {
    /// The lowest address that the stack may reach.
    limit: Arc<AtomicUsize>,
    usual_limit: usize,
}

impl Interrupter {
    /// Makes evaluation fail until [`Self::resume`]. What it had begun can be evaluated again.
    pub fn interrupt(&self) {
        self.limit.store(usize::MAX, Relaxed);
    }

    pub fn resume(&self) {
        self.limit.store(self.usual_limit, Relaxed);
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.limit.load(Relaxed) == usize::MAX
    }
}

pub(crate) struct Stack {
    top: usize,
    pub(crate) interrupter: Interrupter,
}

impl Stack {
    pub(crate) fn of_this_thread() -> Self {
        let mut attributes = MaybeUninit::uninit();
        let (mut bottom, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the attributes are read only after the first call has initialised them.
        unsafe {
            let status = libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr());
            assert_eq!(status, 0, "cannot find the bounds of the stack");
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
        let top = bottom as usize + size;
        // Without a resource limit, the main thread's stack is reported as all free addresses.
        let size = size.min(LARGE_STACK);
        let usual_limit = top - size + RESERVE.min(size / 4);
        Self { top, interrupter: Interrupter { limit: Arc::new(usual_limit.into()), usual_limit } }
    }

    pub(crate) fn top(&self) -> usize {
        self.top
    }

    /// Fails if the stack is nearly full. Every recursion without a bound passes through here.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        let marker = MaybeUninit::<u8>::uninit();
        let limit = self.interrupter.limit.load(Relaxed);
        if (marker.as_ptr() as usize) < limit { Err(overflow()) } else { Ok(()) }
    }

    /// Like [`Self::check`], for one more level of a source's syntax.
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
