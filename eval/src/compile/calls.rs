//! Code for functions and calls. A function that ends by calling itself becomes a loop.

use std::cell::Cell;

use super::{Code, Compiler, Op};
use crate::error::{Error, Result};
use crate::runtime::Machine;
use crate::source::Pos;
use crate::symbol::Sym;
use crate::syntax::ast::{self, Expr, Function, Kind};
use crate::value::{Builtin, Closure, Env, Formal, Lambda, Pattern, Val};

/// The most arguments that one call passes, and the most parameters that one function takes.
const GROUP: usize = 4;
/// How often in a row a function may call itself as its last act.
const MAX_REPEATS: usize = 20_000_000;

/// Past this many repeats, where Nix gives up, a loop may allocate [`MAX_LOOP_BYTES`] more. That
/// stops an endless one whose steps keep growing.
const FREE_REPEATS: usize = 10_000;
const MAX_LOOP_BYTES: usize = 8 << 30;

/// The function whose result an expression is.
pub(super) struct Tail {
    name: Sym,
    pos: Pos,
    arity: usize,
    /// Whether a call in its body may return [`Val::REPEAT`].
    repeats: Cell<bool>,
}

#[inline(always)]
fn fill<const N: usize>(m: &Machine, closure: Closure, arguments: &[Op; N], env: Env) -> Env {
    let inner = closure.env().child(&m.heap, N);
    for (slot, argument) in arguments.iter().enumerate() {
        inner.set(slot, argument.delay(m, env));
    }
    inner
}

#[inline(always)]
fn call_builtin<const N: usize>(
    m: &Machine,
    builtin: &'static Builtin,
    arguments: &[Op; N],
    env: Env,
    pos: &Pos,
) -> Result<Val> {
    let mut values = [Val::NULL; N];
    for (index, argument) in arguments.iter().enumerate() {
        values[index] = match builtin.strict >> index & 1 {
            0 => argument.delay(m, env),
            _ => argument.eval(m, env)?,
        };
    }
    m.run_builtin(builtin, &values, pos)
}

#[inline(never)]
fn call_other<const N: usize>(
    m: &Machine,
    function: Val,
    arguments: &[Op; N],
    env: Env,
    pos: &Pos,
) -> Result<Val> {
    if let Some(builtin) = function.as_builtin().filter(|builtin| builtin.arity == N) {
        return call_builtin(m, builtin, arguments, env, pos);
    }
    if let (Some(closure), [argument]) = (function.as_closure(), &arguments[..])
        && let Some(pattern) = closure.lambda().pattern
    {
        let name = closure.lambda().name;
        let argument = argument.eval(m, env).map_err(|error| error.in_call(*pos, name))?;
        return m.call_with_pattern(closure, pattern, argument, *pos);
    }
    let mut values = [Val::NULL; N];
    for (value, argument) in values.iter_mut().zip(arguments) {
        *value = argument.delay(m, env);
    }
    m.call_at(function, &values, *pos)
}

/// Runs the body of a function for as long as it asks to be run again.
#[inline(never)]
fn repeat(m: &Machine, body: Code, name: Sym, pos: Pos) -> Result<Val> {
    let (mut repeats, mut limit) = (0, usize::MAX);
    loop {
        let result = body.run(m, m.repeat_with.get())?;
        if result != Val::REPEAT {
            return Ok(result);
        }
        // The loop takes no stack, but has to notice an interrupt.
        m.stack.check().map_err(|error| error.at(pos))?;
        repeats += 1;
        if repeats % FREE_REPEATS == 0 {
            limit = limit.min(m.heap.allocated() + MAX_LOOP_BYTES);
            if repeats >= MAX_REPEATS || m.heap.allocated() > limit {
                let message =
                    format!("endless recursion: '{}' called itself {repeats} times", m.name(name));
                return Err(Error::new(message).at(pos));
            }
        }
    }
}

impl Compiler<'_> {
    /// Compiles code that makes a closure.
    pub(super) fn function(&mut self, pos: Pos, function: &Function, name: Sym) -> Result<Code> {
        self.m.stack.check_nesting(pos)?;
        self.functions += 1;
        let lambda = match function.formals {
            Some(formals) => self.pattern_lambda(pos, function, formals, name)?,
            None => self.plain_lambda(pos, function, name)?,
        };
        self.functions -= 1;
        let lambda = self.m.arena.keep(lambda);
        Ok(self.code(move |m, env| Ok(Val::closure(&m.heap, lambda, env))))
    }

    fn plain_lambda(&mut self, pos: Pos, function: &Function, name: Sym) -> Result<Lambda> {
        let mut parameters = Vec::from_iter(function.parameter);
        let mut body = &function.body;
        while let Kind::Function(inner) = body.kind
            && let (Some(parameter), None) = (inner.parameter, inner.formals)
            && parameters.len() < GROUP
        {
            parameters.push(parameter);
            body = &inner.body;
        }
        let mark = self.scope.enter(parameters.iter().copied());
        let tail = Tail { name, pos, arity: parameters.len(), repeats: Cell::new(false) };
        let mut body = self.body(body, name, Some(&tail))?;
        self.scope.leave(mark);
        if tail.repeats.get() {
            body = self.code(move |m, env| match body.run(m, env)? {
                Val::REPEAT => repeat(m, body, name, pos),
                result => Ok(result),
            });
        }
        Ok(Lambda {
            body,
            arity: tail.arity,
            parameters: self.keep(parameters),
            pattern: None,
            name,
            pos,
        })
    }

    fn pattern_lambda(
        &mut self,
        pos: Pos,
        function: &Function,
        formals: &[ast::Formal],
        name: Sym,
    ) -> Result<Lambda> {
        let mark =
            self.scope.enter(formals.iter().map(|formal| formal.name).chain(function.parameter));
        let formals = formals.iter().map(|&ast::Formal { name, pos, default }| {
            let default = default.map(|default| self.lazy(default, name)).transpose()?;
            Ok(Formal { name, pos, default: default.map(|op| self.among_siblings(op)) })
        });
        let formals = formals.collect::<Result<_>>()?;
        let body = self.body(&function.body, name, None)?;
        self.scope.leave(mark);
        let pattern = Pattern {
            formals: self.keep(formals),
            ellipsis: function.ellipsis,
            whole: function.parameter,
        };
        Ok(Lambda {
            body,
            arity: 0,
            parameters: &[],
            pattern: Some(self.m.arena.keep(pattern)),
            name,
            pos,
        })
    }

    fn body(&mut self, body: &Expr, name: Sym, tail: Option<&Tail>) -> Result<Code> {
        match body.kind {
            Kind::Function(inner) => self.function(body.pos, inner, name),
            _ => self.tail(body, tail).map(|op| self.as_code(op)),
        }
    }

    pub(super) fn call(
        &mut self,
        pos: Pos,
        function: &Expr,
        arguments: &[Expr],
        tail: Option<&Tail>,
    ) -> Result<Op> {
        let mut op = self.strict(function)?;
        // This is how a loop keeps its state evaluated, so it must not end the loop.
        if let (Op::Constant(callee), [first, second]) = (op, arguments)
            && callee.as_builtin().is_some_and(|builtin| builtin.name == "seq")
        {
            let (first, second) = (self.strict(first)?, self.tail(second, tail)?);
            return Ok(self.op(move |m, env| first.eval(m, env).and_then(|_| second.eval(m, env))));
        }
        let tail = tail.filter(|tail| {
            tail.arity == arguments.len()
                && matches!(function.kind, Kind::Variable(name) if name == tail.name)
        });
        for (index, group) in arguments.chunks(GROUP).enumerate() {
            if index > 0 {
                let callee = op;
                op = self.op(move |m, env| {
                    m.stack.check().map_err(|error| error.at(pos))?;
                    callee.eval(m, env)
                });
            }
            op = match group.len() {
                1 => self.call_with::<1>(pos, op, group, tail),
                2 => self.call_with::<2>(pos, op, group, tail),
                3 => self.call_with::<3>(pos, op, group, tail),
                _ => self.call_with::<GROUP>(pos, op, group, tail),
            }?;
        }
        Ok(op)
    }

    fn call_with<const N: usize>(
        &mut self,
        pos: Pos,
        function: Op,
        group: &[Expr],
        tail: Option<&Tail>,
    ) -> Result<Op> {
        let builtin = match function {
            Op::Constant(value) => value.as_builtin().filter(|builtin| builtin.arity == N),
            _ => None,
        };
        let mut arguments = [Op::Constant(Val::NULL); N];
        for (index, argument) in group.iter().enumerate() {
            arguments[index] = match builtin {
                Some(builtin) if builtin.strict >> index & 1 == 1 => self.strict(argument)?,
                _ => self.lazy(argument, Sym::EMPTY)?,
            };
        }
        if let Some(builtin) = builtin {
            return Ok(self.op(move |m, env| call_builtin(m, builtin, &arguments, env, &pos)));
        }
        if let Some(tail) = tail {
            tail.repeats.set(true);
            let own = tail.pos;
            return Ok(self.op(move |m, env| {
                let function = function.eval(m, env)?;
                match function.as_closure().filter(|closure| closure.lambda().pos == own) {
                    Some(closure) => m.repeat_with.set(fill(m, closure, &arguments, env)),
                    None => return call_other(m, function, &arguments, env, &pos),
                }
                Ok(Val::REPEAT)
            }));
        }
        Ok(self.op(move |m, env| {
            let function = function.eval(m, env)?;
            match function.as_closure().filter(|closure| closure.lambda().arity == N) {
                Some(closure) => m.enter(closure.lambda(), fill(m, closure, &arguments, env), &pos),
                None => call_other(m, function, &arguments, env, &pos),
            }
        }))
    }
}
