//! The executable form of a Nix expression.
//!
//! There is no bytecode. The compiler produces a tree of Rust closures in the arena, and each
//! closure calls those of its subexpressions. A closure is reached through one thin pointer, so
//! that it fits in one word of a thunk.
//!
//! The *arena* holds data that lasts as long as the evaluator, and the garbage collector never
//! frees it. A *pinned* value is a permanent root of the garbage collector.

use super::{Env, RawValue};
use crate::Interpreter;
use crate::arena::Arena;
use crate::error::Result;
use crate::source::Pos;

/// The function that runs a [`CodeNode`]. It receives the node's own address.
type EntryPoint = unsafe fn(&Interpreter, CompiledCode, Env) -> Result<RawValue>;

/// A closure, preceded by the function that knows how to call it.
#[repr(C)]
struct CodeNode<F> {
    entry: EntryPoint,
    body: F,
}

/// A pointer to compiled code. The garbage collector does not scan what the code captures, so code
/// may capture only constants and pinned values.
#[derive(Clone, Copy)]
pub(crate) struct CompiledCode(*const EntryPoint);

impl CompiledCode {
    pub(crate) fn new<F: Fn(&Interpreter, Env) -> Result<RawValue> + 'static>(
        arena: &Arena,
        body: F,
    ) -> Self {
        unsafe fn call_body<F: Fn(&Interpreter, Env) -> Result<RawValue>>(
            interp: &Interpreter,
            code: CompiledCode,
            env: Env,
        ) -> Result<RawValue> {
            // SAFETY: this instance of the function is stored only in a `CodeNode<F>`.
            (unsafe { &(*code.0.cast::<CodeNode<F>>()).body })(interp, env)
        }
        Self(std::ptr::from_ref(arena.alloc(CodeNode { entry: call_body::<F>, body })).cast())
    }

    /// # Safety
    /// `address` must come from [`Self::address`].
    #[inline(always)]
    pub(crate) unsafe fn from_address(address: u64) -> Self {
        Self(address as *const EntryPoint)
    }

    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.0 as u64
    }

    #[inline(always)]
    pub(crate) fn run(self, interp: &Interpreter, env: Env) -> Result<RawValue> {
        // SAFETY: a node starts with the entry point that was instantiated for its closure's type.
        unsafe { (*self.0)(interp, self, env) }
    }
}

/// A variable, resolved to a slot of an enclosing environment.
#[derive(Clone, Copy)]
pub(crate) struct Variable {
    /// How many environments lie between the use and the declaration.
    pub(crate) levels_up: u32,
    pub(crate) slot: u32,
    pub(crate) pos: Pos,
}

impl Variable {
    /// Returns the variable's value, which may be a thunk.
    #[inline(always)]
    pub(crate) fn get(&self, env: Env) -> RawValue {
        env.outer(self.levels_up).get(self.slot)
    }

    /// Returns the variable's value if its slot is filled and the value is already evaluated.
    #[inline(always)]
    pub(crate) fn if_evaluated(&self, env: Env) -> Option<RawValue> {
        env.outer(self.levels_up).get_if_set(self.slot)?.if_evaluated()
    }
}

/// A compiled expression. Constants and variables need neither a call nor a thunk.
#[derive(Clone, Copy)]
pub(crate) enum CompiledExpr {
    Constant(RawValue),
    Variable(Variable),
    /// Code that returns an evaluated value.
    Code(CompiledCode),
    /// Code that is cheap and cannot fail, so it runs at once even where the expression is lazy. It
    /// may return a thunk.
    Cheap(CompiledCode),
}

impl CompiledExpr {
    /// Evaluates the expression to weak head normal form.
    #[inline(always)]
    pub(crate) fn eval(&self, interp: &Interpreter, env: Env) -> Result<RawValue> {
        match self {
            CompiledExpr::Constant(value) => Ok(*value),
            CompiledExpr::Variable(variable) => interp.force_at(variable.get(env), &variable.pos),
            CompiledExpr::Code(code) => code.run(interp, env),
            CompiledExpr::Cheap(code) => run_and_force(interp, *code, env),
        }
    }

    /// Returns a value or a thunk for the expression, without forcing anything.
    #[inline(always)]
    pub(crate) fn delay(&self, interp: &Interpreter, env: Env) -> RawValue {
        match self {
            CompiledExpr::Constant(value) => *value,
            CompiledExpr::Variable(variable) => variable.get(env),
            CompiledExpr::Code(code) => RawValue::code_thunk(&interp.heap, *code, env),
            CompiledExpr::Cheap(code) => code.run(interp, env).unwrap_or_else(cannot_fail),
        }
    }
}

#[inline(never)]
fn run_and_force(interp: &Interpreter, code: CompiledCode, env: Env) -> Result<RawValue> {
    interp.force(code.run(interp, env)?)
}

#[cold]
#[inline(never)]
fn cannot_fail(error: crate::Error) -> RawValue {
    unreachable!("cheap code failed: {error}")
}
