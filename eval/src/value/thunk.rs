//! Thunks: work that is done at most once, when its result is first needed.
//!
//! The first word of a thunk tells its state, so that the common kinds fit in two words.

use super::{Env, IMMEDIATE, INT, TAG_MASK, Val};
use crate::compile::Code;
use crate::heap::Heap;
use crate::symbol::Sym;

/// The second word is the result.
const DONE: u64 = 0;
const RUNNING: u64 = IMMEDIATE;
/// The upper half of the first word is a name; the function and its other argument follow.
const APPLY_NAMED: u64 = 8 | IMMEDIATE;
/// Likewise, but the name is the only argument.
const APPLY_TO_NAME: u64 = 16 | IMMEDIATE;
/// The tag of a first word that is code, whose environment follows. Any other first word is a
/// function, whose argument follows.
const CODE: u64 = INT;

#[derive(Clone, Copy)]
pub(crate) struct Thunk(*mut u64);

/// What a thunk has to do.
pub(crate) enum Work {
    Run(Code, Env),
    Apply(Val, Val),
    /// Applies a function to a name and a value.
    ApplyNamed(Val, Sym, Val),
    ApplyToName(Val, Sym),
    /// The thunk is needed for its own result.
    Cycle,
}

/// The state of a thunk before it was started.
#[derive(Clone, Copy)]
pub(crate) struct Started(u64);

impl Val {
    #[inline(always)]
    pub(crate) fn delayed(heap: &Heap, code: Code, env: Env) -> Val {
        Val(heap.record([code.address() + CODE, env.address()]))
    }

    #[inline(always)]
    pub(crate) fn applied(heap: &Heap, function: Val, argument: Val) -> Val {
        // These tags mean other states. Neither is a function, but the error must wait.
        let first = match function.tag() {
            INT | IMMEDIATE => heap.record([DONE, function.0]),
            _ => function.0,
        };
        Val(heap.record([first, argument.0]))
    }

    /// The call `function "name"`.
    #[inline(always)]
    pub(crate) fn applied_to_name(heap: &Heap, function: Val, name: Sym) -> Val {
        Val(heap.record([u64::from(name.0) << 32 | APPLY_TO_NAME, function.0]))
    }

    /// The call `function "name" argument`.
    #[inline(always)]
    pub(crate) fn applied_named(heap: &Heap, function: Val, name: Sym, argument: Val) -> Val {
        Val(heap.record([u64::from(name.0) << 32 | APPLY_NAMED, function.0, argument.0]))
    }
}

impl Thunk {
    #[inline(always)]
    pub(super) fn at(address: *mut u64) -> Self {
        Self(address)
    }

    /// A thunk to be given its result later, for building cyclic values.
    pub(crate) fn promise(heap: &Heap) -> Self {
        Self(heap.record([RUNNING, 0]) as *mut u64)
    }

    #[inline(always)]
    fn word(self, index: usize) -> u64 {
        // SAFETY: every thunk has two words, and the third is read only in the state that has one.
        unsafe { *self.0.add(index) }
    }

    #[inline(always)]
    fn set_word(self, index: usize, word: u64) {
        // SAFETY: as in `word`; no reference to a thunk's words is ever made.
        unsafe { *self.0.add(index) = word };
    }

    #[inline(always)]
    pub(crate) fn result(self) -> Option<Val> {
        (self.word(0) == DONE).then(|| Val(self.word(1)))
    }

    /// Marks a thunk without a result as running.
    #[inline(always)]
    pub(crate) fn start(self) -> (Started, Work) {
        let (first, second) = (self.word(0), self.word(1));
        self.set_word(0, RUNNING);
        let work = match first & TAG_MASK {
            // SAFETY: only `delayed` writes this tag, with code and its environment.
            CODE => unsafe { Work::Run(Code::at(first - CODE), Env::at(second)) },
            IMMEDIATE if first == RUNNING => Work::Cycle,
            IMMEDIATE if first as u32 == APPLY_TO_NAME as u32 => {
                Work::ApplyToName(Val(second), Sym((first >> 32) as u32))
            }
            IMMEDIATE => {
                Work::ApplyNamed(Val(second), Sym((first >> 32) as u32), Val(self.word(2)))
            }
            _ => Work::Apply(Val(first), Val(second)),
        };
        (Started(first), work)
    }

    #[inline(always)]
    pub(crate) fn finish(self, result: Val) {
        self.set_word(0, DONE);
        self.set_word(1, result.0);
    }

    /// Lets a thunk that failed be tried again.
    #[inline(always)]
    pub(crate) fn abandon(self, started: Started) {
        self.set_word(0, started.0);
    }
}

impl From<Thunk> for Val {
    fn from(thunk: Thunk) -> Val {
        Val(thunk.0 as u64)
    }
}
