//! Thunks: delayed computations that run when their result is first needed, and then keep that
//! result.
//!
//! A Nix value is one word with a three-bit *tag*, such as `INT` for a small integer or `IMMEDIATE`
//! for null and the Booleans. A thunk is an object on the heap. Its first word reuses those tags to
//! encode its state, so that the common kinds of thunk fit in two words:
//!
//! | First word | Second word | Third word |
//! |---|---|---|
//! | `DONE` | The result | |
//! | `RUNNING` | Unchanged from the previous state | Unchanged |
//! | Compiled code, tagged `CODE` | Its environment | |
//! | A symbol and `APPLY_TO_NAME` | A function | |
//! | A symbol and `APPLY_TO_NAME_AND_VALUE` | A function | Its second argument |
//! | Any other value, which is called as a function | Its argument | |
//!
//! A *symbol* is the number that a name gets when it is interned. `mapAttrs` and similar builtins
//! use the two states with a symbol to pass an attribute's name to a function.

use super::{CompiledCode, Env, IMMEDIATE, INT, RawValue, TAG_MASK};
use crate::heap::Heap;
use crate::symbol::Symbol;

/// The thunk has its result.
const DONE: u64 = 0;
/// The thunk is being evaluated.
const RUNNING: u64 = IMMEDIATE;
/// The thunk calls a function with a name and a value. The name's symbol is in the upper half of
/// the first word.
const APPLY_TO_NAME_AND_VALUE: u64 = 8 | IMMEDIATE;
/// The thunk calls a function with only a name. The name's symbol is in the upper half of the first
/// word.
const APPLY_TO_NAME: u64 = 16 | IMMEDIATE;
/// The tag of a first word that points to compiled code.
const CODE: u64 = INT;

/// A pointer to a thunk.
#[derive(Clone, Copy)]
pub(crate) struct Thunk(*mut u64);

/// The computation that a thunk stands for.
pub(crate) enum ThunkWork {
    Run(CompiledCode, Env),
    /// Calls a function with an argument.
    Apply(RawValue, RawValue),
    /// Calls a function with a name and a value.
    ApplyToNameAndValue(RawValue, Symbol, RawValue),
    ApplyToName(RawValue, Symbol),
    /// The thunk is already running, so its result depends on itself.
    Cycle,
}

/// The first word of a thunk before it started running. [`Thunk::abandon`] restores it.
#[derive(Clone, Copy)]
pub(crate) struct SavedThunkState(u64);

impl RawValue {
    /// Creates a thunk that runs `code` in `env`.
    #[inline(always)]
    pub(crate) fn code_thunk(heap: &Heap, code: CompiledCode, env: Env) -> RawValue {
        RawValue(heap.alloc_record([code.address() + CODE, env.address()]))
    }

    /// Creates a thunk for `function argument`.
    #[inline(always)]
    pub(crate) fn call_thunk(heap: &Heap, function: RawValue, argument: RawValue) -> RawValue {
        // In a thunk's first word, the tags `INT` and `IMMEDIATE` mean other states, so an integer,
        // Boolean or null is wrapped in a finished thunk. Calling such a value is an error, but the
        // error must wait until the new thunk is forced.
        let first = match function.tag() {
            INT | IMMEDIATE => heap.alloc_record([DONE, function.0]),
            _ => function.0,
        };
        RawValue(heap.alloc_record([first, argument.0]))
    }

    /// Creates a thunk for `function "name"`.
    #[inline(always)]
    pub(crate) fn call_thunk_with_name(heap: &Heap, function: RawValue, name: Symbol) -> RawValue {
        RawValue(heap.alloc_record([u64::from(name.0) << 32 | APPLY_TO_NAME, function.0]))
    }

    /// Creates a thunk for `function "name" argument`.
    #[inline(always)]
    pub(crate) fn call_thunk_with_name_and_value(
        heap: &Heap,
        function: RawValue,
        name: Symbol,
        argument: RawValue,
    ) -> RawValue {
        RawValue(heap.alloc_record([
            u64::from(name.0) << 32 | APPLY_TO_NAME_AND_VALUE,
            function.0,
            argument.0,
        ]))
    }
}

impl Thunk {
    #[inline(always)]
    pub(super) fn from_address(address: *mut u64) -> Self {
        Self(address)
    }

    /// Creates a thunk that gets its result later, from [`Self::finish`]. It is used to build
    /// cyclic values.
    pub(crate) fn placeholder(heap: &Heap) -> Self {
        Self(heap.alloc_record([RUNNING, 0]) as *mut u64)
    }

    #[inline(always)]
    fn word(self, index: usize) -> u64 {
        // SAFETY: every thunk has two words, and the third is read only in the state that has one.
        unsafe { *self.0.add(index) }
    }

    #[inline(always)]
    fn set_word(self, index: usize, word: u64) {
        // SAFETY: callers write only the two words that every thunk has, and no Rust reference to
        // those words ever exists.
        unsafe { *self.0.add(index) = word };
    }

    #[inline(always)]
    pub(crate) fn result(self) -> Option<RawValue> {
        if self.word(0) == DONE { Some(RawValue(self.word(1))) } else { None }
    }

    /// Marks a thunk that has no result as running. Returns its previous state and its computation.
    #[inline(always)]
    pub(crate) fn start(self) -> (SavedThunkState, ThunkWork) {
        let first = self.word(0);
        let second = self.word(1);
        self.set_word(0, RUNNING);
        let work = match first & TAG_MASK {
            // SAFETY: only `code_thunk` writes this tag, with code and its environment.
            CODE => unsafe {
                ThunkWork::Run(CompiledCode::from_address(first - CODE), Env::from_address(second))
            },
            IMMEDIATE if first == RUNNING => ThunkWork::Cycle,
            IMMEDIATE if first as u32 == APPLY_TO_NAME as u32 => {
                ThunkWork::ApplyToName(RawValue(second), Symbol((first >> 32) as u32))
            }
            IMMEDIATE => ThunkWork::ApplyToNameAndValue(
                RawValue(second),
                Symbol((first >> 32) as u32),
                RawValue(self.word(2)),
            ),
            _ => ThunkWork::Apply(RawValue(first), RawValue(second)),
        };
        (SavedThunkState(first), work)
    }

    #[inline(always)]
    pub(crate) fn finish(self, result: RawValue) {
        self.set_word(0, DONE);
        self.set_word(1, result.0);
    }

    /// Restores a thunk whose evaluation failed, so that it can be forced again.
    #[inline(always)]
    pub(crate) fn abandon(self, saved_state: SavedThunkState) {
        self.set_word(0, saved_state.0);
    }
}

impl From<Thunk> for RawValue {
    fn from(thunk: Thunk) -> RawValue {
        RawValue(thunk.0 as u64)
    }
}
