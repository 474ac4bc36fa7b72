//! Compiles function definitions and calls.
//!
//! A function that calls itself in tail position runs as a loop, which uses no stack. The call
//! stores the new arguments' environment in the interpreter and returns the marker
//! [`RawValue::TAIL_CALL`], and a loop around the function's body then runs the body again.

use std::cell::Cell;

use super::NixCompiler;
use crate::Interpreter;
use crate::error::{Error, Result};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::syntax::ast::{self, Expr, ExprKind, LambdaDefinition};
use crate::value::{
    Closure, CompiledCode, CompiledExpr, Env, Formal, Lambda, NixBuiltin, Pattern, RawValue,
};

/// The most arguments that one compiled call passes, and the most parameters that one compiled
/// function takes. Longer calls and parameter lists are split into groups.
const MAX_CALL_ARGUMENTS: usize = 4;
/// How many times in a row a function may tail-call itself before the recursion counts as endless.
const MAX_TAIL_CALLS: usize = 20_000_000;

/// A tail call loop may allocate freely for this many iterations. The number is Nix's limit on call
/// depth, so no recursion that Nix accepts is refused.
const UNMETERED_TAIL_CALLS: usize = 10_000;
/// How many bytes a tail call loop may allocate after [`UNMETERED_TAIL_CALLS`] iterations. This stops
/// an endless loop whose iterations keep growing, long before [`MAX_TAIL_CALLS`] would.
const MAX_LOOP_BYTES: usize = 8 << 30;

/// Describes the enclosing function to an expression that is in its tail position.
pub(super) struct TailContext {
    name: Symbol,
    pos: Pos,
    arity: usize,
    /// Set once a call in the function's body has been compiled to return [`RawValue::TAIL_CALL`].
    has_tail_call: Cell<bool>,
}

impl NixCompiler<'_> {
    /// Compiles a function definition to code that creates a closure. `name` is used in messages.
    pub(super) fn function(
        &mut self,
        pos: Pos,
        function: &LambdaDefinition,
        name: Symbol,
    ) -> Result<CompiledCode> {
        self.interp.stack.check_nesting(pos)?;
        self.function_depth += 1;
        let lambda = match function.formals {
            Some(formals) => self.pattern_lambda(pos, function, formals, name)?,
            None => self.plain_lambda(pos, function, name)?,
        };
        self.function_depth -= 1;
        let lambda = self.interp.arena.alloc(lambda);
        Ok(self.emit_code(move |interp, env| Ok(RawValue::closure(&interp.heap, lambda, env))))
    }

    /// Compiles a function without a set pattern. Directly nested functions, as in `a: b: body`,
    /// become one function with several parameters.
    fn plain_lambda(
        &mut self,
        pos: Pos,
        function: &LambdaDefinition,
        name: Symbol,
    ) -> Result<Lambda> {
        let mut parameters = Vec::from_iter(function.parameter);
        let mut body = &function.body;
        while let ExprKind::Function(inner) = body.kind
            && let Some(parameter) = inner.parameter
            && inner.formals.is_none()
            && parameters.len() < MAX_CALL_ARGUMENTS
        {
            parameters.push(parameter);
            body = &inner.body;
        }
        let saved_scope = self.scope.enter(parameters.iter().copied());
        let tail =
            TailContext { name, pos, arity: parameters.len(), has_tail_call: Cell::new(false) };
        let mut body = self.body(body, name, Some(&tail))?;
        self.scope.leave(saved_scope);
        if tail.has_tail_call.get() {
            body = self.emit_code(move |interp, env| match body.run(interp, env)? {
                RawValue::TAIL_CALL => run_tail_call_loop(interp, body, name, pos),
                result => Ok(result),
            });
        }
        Ok(Lambda {
            body,
            arity: tail.arity,
            parameters: self.alloc_slice(parameters),
            pattern: None,
            name,
            pos,
        })
    }

    /// Compiles a function with a set pattern. The default values may refer to the other names in
    /// the pattern.
    fn pattern_lambda(
        &mut self,
        pos: Pos,
        function: &LambdaDefinition,
        formals: &[ast::FormalDefinition],
        name: Symbol,
    ) -> Result<Lambda> {
        let saved_scope =
            self.scope.enter(formals.iter().map(|formal| formal.name).chain(function.parameter));
        let formals = formals.iter().map(|&ast::FormalDefinition { name, pos, default }| {
            let default = default.map(|default| self.compile_lazy(default, name)).transpose()?;
            Ok(Formal {
                name,
                pos,
                default: default.map(|compiled| self.guard_sibling_reference(compiled)),
            })
        });
        let formals = formals.collect::<Result<_>>()?;
        let body = self.body(&function.body, name, None)?;
        self.scope.leave(saved_scope);
        let pattern = Pattern {
            formals: self.alloc_slice(formals),
            ellipsis: function.ellipsis,
            whole: function.parameter,
        };
        Ok(Lambda {
            body,
            arity: 0,
            parameters: &[],
            pattern: Some(self.interp.arena.alloc(pattern)),
            name,
            pos,
        })
    }

    /// Compiles a function's body. If the body is another function, that function gets the same
    /// name.
    fn body(
        &mut self,
        body: &Expr,
        name: Symbol,
        tail: Option<&TailContext>,
    ) -> Result<CompiledCode> {
        match body.kind {
            ExprKind::Function(inner) => self.function(body.pos, inner, name),
            _ => self.compile_tail(body, tail).map(|compiled| self.as_code(compiled)),
        }
    }

    /// Compiles the application of a function to one or more arguments.
    pub(super) fn call(
        &mut self,
        pos: Pos,
        function: &Expr,
        arguments: &[Expr],
        tail: Option<&TailContext>,
    ) -> Result<CompiledExpr> {
        let mut compiled = self.compile_strict(function)?;
        // Nix code often writes a loop as `seq state (loop state)`, to keep thunks from piling up.
        // The second argument of `seq` must stay in tail position, or such a loop would use stack.
        if let CompiledExpr::Constant(callee) = compiled
            && let [first, second] = arguments
            && callee.as_builtin().is_some_and(|builtin| builtin.name == "seq")
        {
            let first = self.compile_strict(first)?;
            let second = self.compile_tail(second, tail)?;
            return Ok(self.emit(move |interp, env| {
                first.eval(interp, env)?;
                second.eval(interp, env)
            }));
        }
        // Only a call of the enclosing function's own name, with all its arguments, can be a tail
        // call.
        let tail = tail.filter(|tail| {
            tail.arity == arguments.len()
                && matches!(function.kind, ExprKind::Variable(name) if name == tail.name)
        });
        for (index, group) in arguments.chunks(MAX_CALL_ARGUMENTS).enumerate() {
            if index > 0 {
                let callee = compiled;
                compiled = self.emit(move |interp, env| {
                    interp.stack.check().map_err(|error| error.at(pos))?;
                    callee.eval(interp, env)
                });
            }
            compiled = match group.len() {
                1 => self.call_with_arity::<1>(pos, compiled, group, tail),
                2 => self.call_with_arity::<2>(pos, compiled, group, tail),
                3 => self.call_with_arity::<3>(pos, compiled, group, tail),
                _ => self.call_with_arity::<MAX_CALL_ARGUMENTS>(pos, compiled, group, tail),
            }?;
        }
        Ok(compiled)
    }

    /// Compiles a call with exactly `N` arguments. A known builtin and a possible tail call each
    /// get specialised code.
    fn call_with_arity<const N: usize>(
        &mut self,
        pos: Pos,
        function: CompiledExpr,
        group: &[Expr],
        tail: Option<&TailContext>,
    ) -> Result<CompiledExpr> {
        let builtin = match function {
            CompiledExpr::Constant(value) => {
                value.as_builtin().filter(|builtin| builtin.arity == N)
            }
            _ => None,
        };
        let mut arguments = [CompiledExpr::Constant(RawValue::NULL); N];
        for (index, argument) in group.iter().enumerate() {
            arguments[index] = match builtin {
                Some(builtin) if builtin.is_strict(index) => self.compile_strict(argument)?,
                _ => self.compile_lazy(argument, Symbol::EMPTY)?,
            };
        }
        if let Some(builtin) = builtin {
            return Ok(
                self.emit(move |interp, env| call_builtin(interp, builtin, &arguments, env, &pos))
            );
        }
        if let Some(tail) = tail {
            tail.has_tail_call.set(true);
            let own_pos = tail.pos;
            return Ok(self.emit(move |interp, env| {
                let function = function.eval(interp, env)?;
                // The name may be shadowed, so check that the callee really is this function.
                match function.as_closure().filter(|closure| closure.lambda().pos == own_pos) {
                    Some(closure) => {
                        interp.tail_call_env.set(bind_arguments(interp, closure, &arguments, env));
                    }
                    None => return call_slow_path(interp, function, &arguments, env, &pos),
                }
                Ok(RawValue::TAIL_CALL)
            }));
        }
        Ok(self.emit(move |interp, env| {
            let function = function.eval(interp, env)?;
            match function.as_closure().filter(|closure| closure.lambda().arity == N) {
                Some(closure) => {
                    let callee_env = bind_arguments(interp, closure, &arguments, env);
                    interp.run_body(closure.lambda(), callee_env, &pos)
                }
                None => call_slow_path(interp, function, &arguments, env, &pos),
            }
        }))
    }
}

/// Creates the environment for a call of `closure`, with the arguments unevaluated.
#[inline(always)]
fn bind_arguments<const N: usize>(
    interp: &Interpreter,
    closure: Closure,
    arguments: &[CompiledExpr; N],
    env: Env,
) -> Env {
    let inner = closure.env().child(&interp.heap, N);
    for (slot, argument) in arguments.iter().enumerate() {
        inner.set(slot, argument.delay(interp, env));
    }
    inner
}

/// Calls a builtin. Its strict arguments are evaluated directly, without creating thunks.
#[inline(always)]
fn call_builtin<const N: usize>(
    interp: &Interpreter,
    builtin: &'static NixBuiltin,
    arguments: &[CompiledExpr; N],
    env: Env,
    pos: &Pos,
) -> Result<RawValue> {
    let mut values = [RawValue::NULL; N];
    for (index, argument) in arguments.iter().enumerate() {
        values[index] = if builtin.is_strict(index) {
            argument.eval(interp, env)?
        } else {
            argument.delay(interp, env)
        };
    }
    interp.run_builtin(builtin, &values, pos)
}

/// Calls anything other than a closure with exactly `N` plain parameters.
#[inline(never)]
fn call_slow_path<const N: usize>(
    interp: &Interpreter,
    function: RawValue,
    arguments: &[CompiledExpr; N],
    env: Env,
    pos: &Pos,
) -> Result<RawValue> {
    if let Some(builtin) = function.as_builtin().filter(|builtin| builtin.arity == N) {
        return call_builtin(interp, builtin, arguments, env, pos);
    }
    if let Some(closure) = function.as_closure()
        && let [argument] = &arguments[..]
        && let Some(pattern) = closure.lambda().pattern
    {
        let name = closure.lambda().name;
        let argument = argument.eval(interp, env).map_err(|error| error.in_call(*pos, name))?;
        return interp.call_with_pattern(closure, pattern, argument, *pos);
    }
    let mut values = [RawValue::NULL; N];
    for (value, argument) in values.iter_mut().zip(arguments) {
        *value = argument.delay(interp, env);
    }
    interp.call_at(function, &values, *pos)
}

/// Runs a function's body again for as long as it returns [`RawValue::TAIL_CALL`].
#[inline(never)]
fn run_tail_call_loop(
    interp: &Interpreter,
    body: CompiledCode,
    name: Symbol,
    pos: Pos,
) -> Result<RawValue> {
    let mut repeats = 0;
    let mut limit = usize::MAX;
    loop {
        let result = body.run(interp, interp.tail_call_env.get())?;
        if result != RawValue::TAIL_CALL {
            return Ok(result);
        }
        // The loop uses no stack, but this check also detects an interrupt.
        interp.stack.check().map_err(|error| error.at(pos))?;
        repeats += 1;
        if repeats % UNMETERED_TAIL_CALLS == 0 {
            limit = limit.min(interp.heap.allocated() + MAX_LOOP_BYTES);
            if repeats >= MAX_TAIL_CALLS || interp.heap.allocated() > limit {
                let message = format!(
                    "endless recursion: '{}' called itself {repeats} times",
                    interp.symbol_text(name)
                );
                return Err(Error::new(message).at(pos));
            }
        }
    }
}
