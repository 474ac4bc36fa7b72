//! Compiled code: a tree of Rust closures in the arena, each reached through one thin pointer.

use crate::arena::Arena;
use crate::error::Result;
use crate::runtime::Machine;
use crate::source::Pos;
use crate::value::{Env, Val};

type Entry = unsafe fn(&Machine, Code, Env) -> Result<Val>;

#[repr(C)]
struct Node<F> {
    entry: Entry,
    body: F,
}

#[derive(Clone, Copy)]
pub(crate) struct Code(*const Entry);

impl Code {
    pub(super) fn new<F: Fn(&Machine, Env) -> Result<Val> + 'static>(
        arena: &Arena,
        body: F,
    ) -> Self {
        unsafe fn enter<F: Fn(&Machine, Env) -> Result<Val>>(
            m: &Machine,
            code: Code,
            env: Env,
        ) -> Result<Val> {
            // SAFETY: this instance of the function is stored only in a `Node<F>`.
            (unsafe { &(*code.0.cast::<Node<F>>()).body })(m, env)
        }
        Self(std::ptr::from_ref(arena.keep(Node { entry: enter::<F>, body })).cast())
    }

    /// # Safety
    /// The address came from [`Self::address`].
    #[inline(always)]
    pub(crate) unsafe fn at(address: u64) -> Self {
        Self(address as *const Entry)
    }

    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.0 as u64
    }

    #[inline(always)]
    pub(crate) fn run(self, m: &Machine, env: Env) -> Result<Val> {
        // SAFETY: a node starts with the entry that was made for it.
        unsafe { (*self.0)(m, self, env) }
    }
}

/// A variable, resolved to a slot of an enclosing environment.
#[derive(Clone, Copy)]
pub(crate) struct Variable {
    pub(super) up: u32,
    pub(super) slot: u32,
    pub(super) pos: Pos,
}

impl Variable {
    #[inline(always)]
    pub(super) fn get(&self, env: Env) -> Val {
        env.outer(self.up).get(self.slot)
    }

    /// The variable's value, if it is set and evaluated already.
    #[inline(always)]
    pub(super) fn ready(&self, env: Env) -> Option<Val> {
        env.outer(self.up).peek(self.slot)?.ready()
    }
}

/// A compiled expression. The simplest kinds need neither a call nor a thunk.
#[derive(Clone, Copy)]
pub(crate) enum Op {
    Constant(Val),
    Variable(Variable),
    /// Code that gives an evaluated value.
    Code(Code),
    /// Code that is cheap and cannot fail, so that it is never delayed. It may give a thunk.
    Cheap(Code),
}

impl Op {
    /// Evaluates the expression, as far as its outermost constructor.
    #[inline(always)]
    pub(crate) fn eval(&self, m: &Machine, env: Env) -> Result<Val> {
        match self {
            Op::Constant(value) => Ok(*value),
            Op::Variable(variable) => m.force_at(variable.get(env), &variable.pos),
            Op::Code(code) => code.run(m, env),
            Op::Cheap(code) => run_and_force(m, *code, env),
        }
    }

    /// Gives a value that stands for the expression, without evaluating anything.
    #[inline(always)]
    pub(crate) fn delay(&self, m: &Machine, env: Env) -> Val {
        match self {
            Op::Constant(value) => *value,
            Op::Variable(variable) => variable.get(env),
            Op::Code(code) => Val::delayed(&m.heap, *code, env),
            Op::Cheap(code) => code.run(m, env).unwrap_or_else(cannot_fail),
        }
    }
}

#[inline(never)]
fn run_and_force(m: &Machine, code: Code, env: Env) -> Result<Val> {
    m.force(code.run(m, env)?)
}

#[cold]
#[inline(never)]
fn cannot_fail(error: crate::Error) -> Val {
    unreachable!("cheap code failed: {error}")
}
