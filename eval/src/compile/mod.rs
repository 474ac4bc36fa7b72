//! From a syntax tree to code: resolves each variable to a slot, and picks a specialised closure
//! for each expression.

mod calls;
mod code;
mod operators;
mod scope;
mod select;
mod sets;

pub(crate) use code::{Code, Op};

use bstr::ByteSlice;

use crate::error::{Error, Result};
use crate::runtime::Machine;
use crate::source::{Pos, Source};
use crate::symbol::Sym;
use crate::syntax::ast::{Bindings, Expr, Kind};
use crate::syntax::parse;
use crate::value::{Attr, Buffer, Env, List, Val};
use calls::Tail;
use scope::Scope;

/// Code checks the stack at least once in this many levels of nesting.
const UNCHECKED_LEVELS: u32 = 64;

/// Dense text takes about this many times its size as a tree, and again as code.
const EXPANSION: usize = 10;

/// Parses, compiles and evaluates a source, with `variables` in scope.
pub(crate) fn evaluate(
    m: &Machine,
    source: &Source,
    base: &[u8],
    variables: &[Attr],
) -> Result<Val> {
    let code = {
        let bump = bumpalo::Bump::new();
        crate::arena::prepare(&bump, EXPANSION * source.text.len());
        m.arena.prepare(EXPANSION * source.text.len());
        let tree = parse(m, &bump, source, base)?;
        let (scope, in_library) = (Scope::default(), source.in_library);
        let mut compiler =
            Compiler { m, sets: &tree.sets, scope, in_library, nesting: 0, functions: 0 };
        compiler.scope.enter(variables.iter().map(|variable| variable.name));
        compiler.strict(&tree.root)?
    };
    let env = Env::NONE.child(&m.heap, variables.len());
    for (slot, variable) in variables.iter().enumerate() {
        env.set(slot, variable.value);
    }
    code.eval(m, env)
}

struct Compiler<'a> {
    m: &'a Machine,
    sets: &'a [Bindings<'a>],
    scope: Scope,
    in_library: bool,
    nesting: u32,
    /// How many functions enclose the expression. With none, it runs at most once.
    functions: u32,
}

impl Compiler<'_> {
    /// Compiles an expression that is evaluated as soon as it is reached.
    fn strict(&mut self, expr: &Expr) -> Result<Op> {
        self.tail(expr, None)
    }

    /// Compiles an expression that may be delayed. If it is a function, `name` is its name.
    fn lazy(&mut self, expr: &Expr, name: Sym) -> Result<Op> {
        match expr.kind {
            Kind::Function(function) => self.function(expr.pos, function, name).map(Op::Cheap),
            Kind::Binary(operator, operands) => {
                let op = self.strict(expr)?;
                Ok(self.speculate_arithmetic(op, operator, operands))
            }
            Kind::Select(select) => {
                let op = self.strict(expr)?;
                Ok(match op {
                    // Like any selected function, `builtins.map` must get a new identity.
                    Op::Constant(_) => Op::Code(self.as_code(op)),
                    _ => self.speculate_selection(op, select),
                })
            }
            _ => self.strict(expr),
        }
    }

    /// Compiles an expression whose value is the result of the function that `tail` describes.
    fn tail(&mut self, expr: &Expr, tail: Option<&Tail>) -> Result<Op> {
        self.m.stack.check_nesting(expr.pos)?;
        self.nesting += 1;
        let op = self.expression(expr, tail)?;
        self.nesting -= 1;
        if self.nesting % UNCHECKED_LEVELS != UNCHECKED_LEVELS - 1 || !matches!(op, Op::Code(_)) {
            return Ok(op);
        }
        let pos = expr.pos;
        Ok(self.op(move |m, env| {
            m.stack.check().map_err(|error| error.at(pos))?;
            op.eval(m, env)
        }))
    }

    fn expression(&mut self, expr: &Expr, tail: Option<&Tail>) -> Result<Op> {
        let pos = expr.pos;
        match expr.kind {
            Kind::Literal(value) => Ok(Op::Constant(value)),
            Kind::Variable(Sym::CUR_POS) => Ok(self.op(move |m, _| Ok(m.position_value(pos)))),
            Kind::Variable(name) => self.variable(name, pos),
            Kind::Select(select) => self.select(pos, select),
            Kind::Has(select) => self.has(select),
            Kind::Set(set) => self.set(&self.sets[set]),
            Kind::Let(set, body) => self.let_in(&self.sets[set], body, tail),
            Kind::List(items) => self.list(items),
            Kind::Function(function) => self.function(pos, function, Sym::EMPTY).map(Op::Code),
            Kind::Call(call) => self.call(pos, &call[0], &call[1..], tail),
            Kind::With([set, body]) => self.with(set, body, tail),
            Kind::If([condition, yes, no]) => self.conditional(condition, yes, no, tail),
            Kind::Assert(parts, start, end) => self.assert(pos, parts, start..end, tail),
            Kind::Not(operand) => self.not(operand),
            Kind::Binary(operator, [left, right]) => self.binary(pos, operator, left, right),
            Kind::InterpolatedString(parts) => self.interpolated_string(pos, parts),
            Kind::InterpolatedPath(parts) => self.interpolated_path(parts),
        }
    }

    fn code(&self, body: impl Fn(&Machine, Env) -> Result<Val> + 'static) -> Code {
        Code::new(&self.m.arena, body)
    }

    fn op(&self, body: impl Fn(&Machine, Env) -> Result<Val> + 'static) -> Op {
        Op::Code(self.code(body))
    }

    fn as_code(&self, op: Op) -> Code {
        match op {
            Op::Code(code) => code,
            Op::Constant(value) => self.code(move |_, _| Ok(value)),
            Op::Variable(variable) => {
                self.code(move |m, env| m.force_at(variable.get(env), &variable.pos))
            }
            Op::Cheap(_) => self.code(move |m, env| op.eval(m, env)),
        }
    }

    fn keep<T>(&self, items: Vec<T>) -> &'static [T] {
        self.m.arena.keep_all(items.into_iter())
    }

    /// The value of an expression that can be built now, once and for all.
    ///
    /// Inside a function that is wrong: printing tells the results of two calls apart.
    fn prebuilt(&self, op: &Op) -> Option<Val> {
        match op {
            Op::Constant(value) if self.functions == 0 => Some(*value),
            _ => None,
        }
    }

    fn list(&mut self, items: &[Expr]) -> Result<Op> {
        let items =
            items.iter().map(|item| self.lazy(item, Sym::EMPTY)).collect::<Result<Vec<_>>>()?;
        if let Some(values) = items.iter().map(|op| self.prebuilt(op)).collect::<Option<Vec<_>>>() {
            return Ok(Op::Constant(List::constant(&self.m.arena, &values).into()));
        }
        let items = self.keep(items);
        Ok(self.op(move |m, env| {
            let mut list = Buffer::with_capacity(&m.heap, items.len());
            for item in items {
                list.push(item.delay(m, env));
            }
            Ok(list.into_list().into())
        }))
    }

    fn with(&mut self, set: &Expr, body: &Expr, tail: Option<&Tail>) -> Result<Op> {
        let op = self.lazy(set, Sym::EMPTY)?;
        let mark = self.scope.enter_with(set.pos);
        let body = self.tail(body, tail)?;
        self.scope.leave(mark);
        Ok(self.op(move |m, env| {
            let inner = env.child(&m.heap, 1);
            inner.set(0, op.delay(m, env));
            body.eval(m, inner)
        }))
    }

    fn assert(
        &mut self,
        pos: Pos,
        [condition, body]: &[Expr; 2],
        text: std::ops::Range<Pos>,
        tail: Option<&Tail>,
    ) -> Result<Op> {
        let (condition, body) = (self.strict(condition)?, self.tail(body, tail)?);
        Ok(self.op(move |m, env| match m.truth(condition.eval(m, env)?, &text.start)? {
            true => body.eval(m, env),
            false => Err(failed_assertion(m, &text).at(pos)),
        }))
    }
}

#[cold]
#[inline(never)]
fn failed_assertion(m: &Machine, span: &std::ops::Range<Pos>) -> Error {
    const SHOWN: usize = 200;
    let source = m.sources.containing(span.start).expect("code has a source");
    let text =
        &source.text[(span.start.0 - source.start) as usize..(span.end.0 - source.start) as usize];
    let words: Vec<&[u8]> =
        text[..text.len().min(SHOWN)].fields_with(char::is_whitespace).collect();
    let more = if text.len() > SHOWN { "…" } else { "" };
    Error::new(format!("assertion '{}{more}' failed", words.join(&b' ').as_bstr())).catchable()
}
