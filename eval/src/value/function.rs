//! Function values: closures, builtins, and partial applications of either.
//!
//! An *extension* is a builtin that the program which embeds the evaluator has added with
//! `Evaluator::register`. A *formal* is one name in a set pattern. A *symbol* is the number that a
//! name gets when it is interned.

use super::{BOXED, Boxed, CLOSURE, CompiledCode, CompiledExpr, Env, RawValue};
use crate::Interpreter;
use crate::error::Result;
use crate::heap::Heap;
use crate::source::Pos;
use crate::symbol::Symbol;

/// The most arguments that a builtin or a registered extension takes.
pub(crate) const MAX_ARITY: usize = 4;

/// A compiled function. The curried form `a: b: body` is compiled as one function with two
/// parameters and one environment.
pub(crate) struct Lambda {
    pub(crate) body: CompiledCode,
    /// The number of plain parameters, or 0 if the function has a set pattern.
    pub(crate) arity: usize,
    pub(crate) parameters: &'static [Symbol],
    pub(crate) pattern: Option<&'static Pattern>,
    /// The attribute or variable that the function is bound to, for messages. It may be empty.
    pub(crate) name: Symbol,
    pub(crate) pos: Pos,
}

/// A set pattern such as `{ a, b ? 1, ... }@whole`. Each formal has a slot in the function's
/// environment, and `whole` has the slot after them.
pub(crate) struct Pattern {
    /// The formals, sorted by symbol like the attributes of a set.
    pub(crate) formals: &'static [Formal],
    pub(crate) ellipsis: bool,
    pub(crate) whole: Option<Symbol>,
}

impl Pattern {
    pub(crate) fn has(&self, name: Symbol) -> bool {
        self.formals.binary_search_by_key(&name, |formal| formal.name).is_ok()
    }
}

/// One name in a set pattern.
pub(crate) struct Formal {
    pub(crate) name: Symbol,
    pub(crate) pos: Pos,
    pub(crate) default: Option<CompiledExpr>,
}

/// A pointer to a heap cell of two words: a [`Lambda`] and the environment that it captured.
#[derive(Clone, Copy)]
pub(crate) struct Closure(*const u64);

impl Closure {
    #[inline(always)]
    pub(super) fn from_address(address: *mut u64) -> Self {
        Self(address)
    }

    #[inline(always)]
    pub(crate) fn lambda(self) -> &'static Lambda {
        // SAFETY: `RawValue::closure` wrote a reference here.
        unsafe { &*(*self.0 as *const Lambda) }
    }

    #[inline(always)]
    pub(crate) fn env(self) -> Env {
        // SAFETY: `RawValue::closure` wrote an environment here.
        unsafe { Env::from_address(*self.0.add(1)) }
    }
}

/// A pointer to a function that has received only some of its arguments. The heap cell holds the
/// [`Boxed`] kind, the number of arguments, the function, and then the arguments.
#[derive(Clone, Copy)]
pub(crate) struct PartialCall(*const u64);

impl PartialCall {
    #[inline(always)]
    pub(super) fn from_address(address: *mut u64) -> Self {
        Self(address)
    }

    /// Returns the closure or builtin that is being applied.
    #[inline(always)]
    pub(crate) fn function(self) -> RawValue {
        // SAFETY: `RawValue::partial` wrote the function here.
        RawValue(unsafe { *self.0.add(2) })
    }

    #[inline(always)]
    pub(crate) fn arguments(self) -> &'static [RawValue] {
        // SAFETY: `RawValue::partial` wrote the count and that many arguments, which never change.
        unsafe { std::slice::from_raw_parts(self.0.add(3).cast(), *self.0.add(1) as usize) }
    }
}

impl RawValue {
    #[inline(always)]
    pub(crate) fn closure(heap: &Heap, lambda: &'static Lambda, env: Env) -> RawValue {
        RawValue(heap.alloc_record([std::ptr::from_ref(lambda) as u64, env.address()]) + CLOSURE)
    }

    /// Creates a partial application of `function` to the arguments `earlier`, followed by `later`.
    pub(crate) fn partial(
        heap: &Heap,
        function: RawValue,
        earlier: &[RawValue],
        later: &[RawValue],
    ) -> RawValue {
        let count = earlier.len() + later.len();
        let address = heap.alloc_traced(3 + count);
        let head = [Boxed::PartialCall as u64, count as u64, function.0];
        let arguments = earlier.iter().chain(later).map(|argument| argument.0);
        for (index, word) in head.into_iter().chain(arguments).enumerate() {
            // SAFETY: the cell is new, and has room for the head and all arguments.
            unsafe { address.add(index).write(word) };
        }
        RawValue(address as u64 + BOXED)
    }
}

/// A function written in Rust.
#[repr(C)]
pub(crate) struct NixBuiltin {
    /// Always `Boxed::Builtin`. It comes first, because a value with the tag `BOXED` must point to
    /// a word that gives its type.
    kind: Boxed,
    pub(crate) name: &'static str,
    pub(crate) arity: usize,
    /// Has a bit set for each argument that is evaluated before the call, which avoids a thunk.
    strict_mask: u32,
    pub(crate) body: BuiltinBody,
}

/// The implementation of a builtin.
#[derive(Clone, Copy)]
pub(crate) enum BuiltinBody {
    Function(fn(&Interpreter, &[RawValue]) -> Result<RawValue>),
    /// An index into the functions that the embedding program registered.
    Extension(usize),
}

/// Says whether an argument of a builtin is evaluated before the builtin is called.
#[derive(Clone, Copy)]
pub(crate) enum Strictness {
    Strict,
    Lazy,
}

impl NixBuiltin {
    /// Creates a builtin that takes one argument for each element of `signature`.
    pub(crate) const fn new(
        name: &'static str,
        signature: &[Strictness],
        function: fn(&Interpreter, &[RawValue]) -> Result<RawValue>,
    ) -> Self {
        let mut strict_mask = 0;
        let mut index = 0;
        while index < signature.len() {
            if matches!(signature[index], Strictness::Strict) {
                strict_mask |= 1 << index;
            }
            index += 1;
        }
        Self {
            kind: Boxed::Builtin,
            name,
            arity: index,
            strict_mask,
            body: BuiltinBody::Function(function),
        }
    }

    /// Whether the argument at `index` must be evaluated before the call.
    #[inline(always)]
    pub(crate) fn is_strict(&self, index: usize) -> bool {
        self.strict_mask >> index & 1 == 1
    }

    /// Creates the builtin for a registered extension, all of whose arguments are lazy.
    pub(crate) fn extension(name: &'static str, arity: usize, index: usize) -> Self {
        Self {
            kind: Boxed::Builtin,
            name,
            arity,
            strict_mask: 0,
            body: BuiltinBody::Extension(index),
        }
    }
}

impl From<&'static NixBuiltin> for RawValue {
    fn from(builtin: &'static NixBuiltin) -> RawValue {
        RawValue(std::ptr::from_ref(builtin) as u64 + BOXED)
    }
}
