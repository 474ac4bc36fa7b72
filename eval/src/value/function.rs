//! Functions, and the environments that hold their variables.

use super::{BOXED, Boxed, CLOSURE, Val};
use crate::compile::{Code, Op};
use crate::error::Result;
use crate::heap::Heap;
use crate::runtime::Machine;
use crate::source::Pos;
use crate::symbol::Sym;

/// The enclosing environment, followed by one slot for each variable.
///
/// It does not know its size. The compiler gives each variable a depth and a slot within the
/// environments that its code creates, and every use of the methods below relies on that.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Env(*mut u64);

impl Env {
    /// The environment of code that has no variables.
    pub(crate) const NONE: Env = Env(std::ptr::null_mut());

    /// An environment within this one, whose slots are empty.
    #[inline(always)]
    pub(crate) fn child(self, heap: &Heap, slots: usize) -> Env {
        let address = heap.traced(1 + slots);
        // SAFETY: the cell is new, and at least one word long.
        unsafe { address.write(self.0 as u64) };
        Env(address)
    }

    /// # Safety
    /// The address came from [`Self::address`].
    #[inline(always)]
    pub(super) unsafe fn at(address: u64) -> Env {
        Env(address as *mut u64)
    }

    #[inline(always)]
    pub(super) fn address(self) -> u64 {
        self.0 as u64
    }

    #[inline(always)]
    pub(crate) fn outer(mut self, levels: u32) -> Env {
        for _ in 0..levels {
            // SAFETY: the compiler counts only environments that exist.
            self = Env(unsafe { *self.0 } as *mut u64);
            // Keeps the optimiser from unrolling a loop that mostly runs once or twice.
            // SAFETY: it is no instruction at all.
            unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
        }
        self
    }

    #[inline(always)]
    pub(crate) fn get(self, slot: u32) -> Val {
        // SAFETY: the compiler names only slots that exist, and reads none before it is set.
        Val(unsafe { *self.0.add(1 + slot as usize) })
    }

    /// Like [`Self::get`], for a slot that may still be empty.
    #[inline(always)]
    pub(crate) fn peek(self, slot: u32) -> Option<Val> {
        Some(self.get(slot)).filter(|value| value.0 != 0)
    }

    #[inline(always)]
    pub(crate) fn set(self, slot: usize, value: Val) {
        // SAFETY: callers set only slots that they asked `child` for.
        unsafe { *self.0.add(1 + slot) = value.0 };
    }
}

/// A compiled function. `a: b: body` is one function of two parameters, with one environment.
pub(crate) struct Lambda {
    pub(crate) body: Code,
    /// The number of plain parameters, or 0 if there is a pattern.
    pub(crate) arity: usize,
    pub(crate) parameters: &'static [Sym],
    pub(crate) pattern: Option<&'static Pattern>,
    pub(crate) name: Sym,
    pub(crate) pos: Pos,
}

/// A parameter such as `{ a, b ? 1, ... }@whole`. The whole takes the slot after the formals.
pub(crate) struct Pattern {
    /// Sorted as the attributes of a set are.
    pub(crate) formals: &'static [Formal],
    pub(crate) ellipsis: bool,
    pub(crate) whole: Option<Sym>,
}

impl Pattern {
    pub(crate) fn has(&self, name: Sym) -> bool {
        self.formals.binary_search_by_key(&name, |formal| formal.name).is_ok()
    }
}

pub(crate) struct Formal {
    pub(crate) name: Sym,
    pub(crate) pos: Pos,
    pub(crate) default: Option<Op>,
}

#[derive(Clone, Copy)]
pub(crate) struct Closure(*const u64);

impl Closure {
    #[inline(always)]
    pub(super) fn at(address: *mut u64) -> Self {
        Self(address)
    }

    #[inline(always)]
    pub(crate) fn lambda(self) -> &'static Lambda {
        // SAFETY: `Val::closure` wrote a reference here.
        unsafe { &*(*self.0 as *const Lambda) }
    }

    #[inline(always)]
    pub(crate) fn env(self) -> Env {
        // SAFETY: `Val::closure` wrote an environment here.
        unsafe { Env::at(*self.0.add(1)) }
    }
}

/// A function that has some of its arguments: the kind, a count, the function and the arguments.
#[derive(Clone, Copy)]
pub(crate) struct Partial(*const u64);

impl Partial {
    #[inline(always)]
    pub(super) fn at(address: *mut u64) -> Self {
        Self(address)
    }

    /// A closure or a builtin.
    #[inline(always)]
    pub(crate) fn function(self) -> Val {
        // SAFETY: `Val::partial` wrote the function here.
        Val(unsafe { *self.0.add(2) })
    }

    #[inline(always)]
    pub(crate) fn arguments(self) -> &'static [Val] {
        // SAFETY: `Val::partial` wrote the count and that many arguments, which never change.
        unsafe { std::slice::from_raw_parts(self.0.add(3).cast(), *self.0.add(1) as usize) }
    }
}

impl Val {
    #[inline(always)]
    pub(crate) fn closure(heap: &Heap, lambda: &'static Lambda, env: Env) -> Val {
        Val(heap.record([std::ptr::from_ref(lambda) as u64, env.address()]) + CLOSURE)
    }

    pub(crate) fn partial(heap: &Heap, function: Val, earlier: &[Val], later: &[Val]) -> Val {
        let count = earlier.len() + later.len();
        let address = heap.traced(3 + count);
        let head = [Boxed::Partial as u64, count as u64, function.0];
        for (index, word) in
            head.into_iter().chain(earlier.iter().chain(later).map(|v| v.0)).enumerate()
        {
            // SAFETY: the cell is new, and has a word for each of these.
            unsafe { address.add(index).write(word) };
        }
        Val(address as u64 + BOXED)
    }
}

/// A function written in Rust.
#[repr(C)]
pub(crate) struct Builtin {
    kind: Boxed,
    pub(crate) name: &'static str,
    pub(crate) arity: usize,
    /// A bit for each argument that is evaluated before the call, which saves making a thunk.
    pub(crate) strict: u32,
    pub(crate) native: Native,
}

#[derive(Clone, Copy)]
pub(crate) enum Native {
    Function(fn(&Machine, &[Val]) -> Result<Val>),
    /// An index into the functions that the embedding program registered.
    Extension(usize),
}

impl Builtin {
    /// The signature has a character for each argument: `!` if it is strict, `~` if it is lazy.
    pub(crate) const fn new(
        name: &'static str,
        signature: &str,
        function: fn(&Machine, &[Val]) -> Result<Val>,
    ) -> Self {
        let (mut strict, mut index) = (0, 0);
        while index < signature.len() {
            strict |= ((signature.as_bytes()[index] == b'!') as u32) << index;
            index += 1;
        }
        Self {
            kind: Boxed::Builtin,
            name,
            arity: index,
            strict,
            native: Native::Function(function),
        }
    }

    pub(crate) fn extension(name: &'static str, arity: usize, index: usize) -> Self {
        Self { kind: Boxed::Builtin, name, arity, strict: 0, native: Native::Extension(index) }
    }
}

impl From<&'static Builtin> for Val {
    fn from(builtin: &'static Builtin) -> Val {
        Val(std::ptr::from_ref(builtin) as u64 + BOXED)
    }
}
