//! Code for operators, conditions and interpolation. Small integers take a path without calls.

use super::{Compiler, Op, Tail};
use crate::error::Result;
use crate::runtime::{Arithmetic, Coercion, Machine, Text};
use crate::source::Pos;
use crate::symbol::Sym;
use crate::syntax::ast::{Expr, Kind, Operator};
use crate::value::{Buffer, Env, Val};

/// An operand, and where it is written.
type Operand = (Op, Pos);

#[inline(always)]
fn truth(m: &Machine, env: Env, (op, pos): &Operand) -> Result<bool> {
    m.truth(op.eval(m, env)?, pos)
}

#[inline(always)]
fn small(arithmetic: Arithmetic, left: Val, right: Val) -> Option<Val> {
    Val::small(arithmetic.on_integers(left.as_small()?, right.as_small()?)?)
}

#[inline(always)]
fn is_equal(m: &Machine, left: Val, right: Val, pos: &Pos) -> Result<bool> {
    m.equal(left, right).map_err(|error| error.at(*pos))
}

#[inline(always)]
fn is_less(m: &Machine, left: Val, right: Val, pos: &Pos) -> Result<bool> {
    m.less(left, right).map_err(|error| error.at(*pos))
}

#[inline(always)]
fn interpolate(m: &Machine, env: Env, parts: &[Operand], coercion: Coercion) -> Result<Text> {
    let mut text = m.text();
    for (op, pos) in parts {
        let part = op.eval(m, env)?;
        m.coerce_into(&mut text, part, coercion).map_err(|error| error.at(*pos))?;
    }
    Ok(text)
}

impl Compiler<'_> {
    pub(super) fn binary(
        &mut self,
        pos: Pos,
        operator: Operator,
        left: &Expr,
        right: &Expr,
    ) -> Result<Op> {
        if let Some(name) = self.redefinition(operator) {
            return self.call(
                pos,
                &Expr { pos, kind: Kind::Variable(name) },
                &[*left, *right],
                None,
            );
        }
        if operator == Operator::Concatenate {
            return self.concatenation(pos, left, right);
        }
        let (a, b) = (self.operand(left)?, self.operand(right)?);
        let (left, right) = (a.0, b.0);
        macro_rules! arithmetic {
            ($kind:expr) => {
                self.op(move |m, env| {
                    let (left, right) = (left.eval(m, env)?, right.eval(m, env)?);
                    match small($kind, left, right) {
                        Some(result) => Ok(result),
                        None => m.operate($kind, left, right).map_err(|error| error.at(pos)),
                    }
                })
            };
        }
        Ok(match operator {
            Operator::And => {
                self.op(move |m, env| Ok((truth(m, env, &a)? && truth(m, env, &b)?).into()))
            }
            Operator::Or => {
                self.op(move |m, env| Ok((truth(m, env, &a)? || truth(m, env, &b)?).into()))
            }
            Operator::Implies => {
                self.op(move |m, env| Ok((!truth(m, env, &a)? || truth(m, env, &b)?).into()))
            }
            Operator::Equal => self.op(move |m, env| {
                Ok(is_equal(m, left.eval(m, env)?, right.eval(m, env)?, &pos)?.into())
            }),
            Operator::Less => self.op(move |m, env| {
                Ok(is_less(m, left.eval(m, env)?, right.eval(m, env)?, &pos)?.into())
            }),
            Operator::Update => self.op(move |m, env| {
                let left = m.attrs(a.0.eval(m, env)?).map_err(|error| error.at(a.1))?;
                let right = m.attrs(b.0.eval(m, env)?).map_err(|error| error.at(b.1))?;
                Ok(left.update(&m.heap, right).into())
            }),
            Operator::Add => arithmetic!(Arithmetic::Add),
            Operator::Subtract => arithmetic!(Arithmetic::Subtract),
            Operator::Multiply => arithmetic!(Arithmetic::Multiply),
            Operator::Divide => arithmetic!(Arithmetic::Divide),
            Operator::Concatenate => unreachable!("it is compiled above"),
        })
    }

    /// In Nix, `a - b` means `__sub a b`, even where a program defines that name itself.
    fn redefinition(&self, operator: Operator) -> Option<Sym> {
        let name = match operator {
            Operator::Subtract => Sym::SUB,
            Operator::Multiply => Sym::MUL,
            Operator::Divide => Sym::DIV,
            Operator::Less => Sym::LESS_THAN,
            _ => return None,
        };
        self.scope.lookup(name, Pos::NONE).map(|_| name)
    }

    /// Lets a delayed `n + 1` skip its thunk when `n` is known, which keeps counters from piling up.
    pub(super) fn speculate_arithmetic(
        &self,
        op: Op,
        operator: Operator,
        [left, right]: &[Expr; 2],
    ) -> Op {
        let simple = |expr: &Expr| match expr.kind {
            Kind::Literal(value) => value.as_small().map(|_| Op::Constant(value)),
            Kind::Variable(name) => self.scope.lookup(name, expr.pos).map(Op::Variable),
            _ => None,
        };
        let arithmetic = match operator {
            Operator::Add => Arithmetic::Add,
            Operator::Subtract => Arithmetic::Subtract,
            Operator::Multiply => Arithmetic::Multiply,
            _ => return op,
        };
        match (op, simple(left), simple(right), self.redefinition(operator)) {
            (_, Some(Op::Constant(left)), Some(Op::Constant(right)), None) => {
                small(arithmetic, left, right).map_or(op, Op::Constant)
            }
            (Op::Code(code), Some(left), Some(right), None) => {
                Op::Cheap(self.code(move |m, env| {
                    let ready = |op: &Op| match op {
                        Op::Constant(value) => Some(*value),
                        Op::Variable(variable) => variable.ready(env),
                        Op::Code(_) | Op::Cheap(_) => None,
                    };
                    let result =
                        ready(&left).and_then(|left| small(arithmetic, left, ready(&right)?));
                    Ok(result.unwrap_or_else(|| Val::delayed(&m.heap, code, env)))
                }))
            }
            _ => op,
        }
    }

    /// `a ++ b ++ c` makes one list.
    fn concatenation<'e>(&mut self, pos: Pos, left: &Expr, mut rest: &'e Expr<'e>) -> Result<Op> {
        let mut operands = vec![self.operand(left)?];
        while let Kind::Binary(Operator::Concatenate, [left, right]) = rest.kind {
            operands.push(self.operand(left)?);
            rest = right;
        }
        operands.push(self.operand(rest)?);
        let operands = self.keep(operands);
        Ok(self.op(move |m, env| {
            let mut lists = Buffer::with_capacity(&m.heap, operands.len());
            for (op, pos) in operands {
                lists.push(m.list(op.eval(m, env)?).map_err(|error| error.at(*pos))?);
            }
            m.concatenate(&lists).map_err(|error| error.at(pos))
        }))
    }

    pub(super) fn not(&mut self, operand: &Expr) -> Result<Op> {
        let operand = self.operand(operand)?;
        Ok(self.op(move |m, env| Ok((!truth(m, env, &operand)?).into())))
    }

    pub(super) fn conditional<'e>(
        &mut self,
        mut condition: &'e Expr<'e>,
        mut yes: &'e Expr<'e>,
        mut no: &'e Expr<'e>,
        tail: Option<&Tail>,
    ) -> Result<Op> {
        while let Kind::Not(operand) = condition.kind {
            (condition, yes, no) = (operand, no, yes);
        }
        let (yes, no) = (self.tail(yes, tail)?, self.tail(no, tail)?);
        let (pos, branches) = (condition.pos, [no, yes]);
        macro_rules! comparison {
            ($test:ident, $operands:expr) => {{
                let (left, right) = (self.strict(&$operands[0])?, self.strict(&$operands[1])?);
                self.op(move |m, env| {
                    let holds = $test(m, left.eval(m, env)?, right.eval(m, env)?, &pos)?;
                    branches[usize::from(holds)].eval(m, env)
                })
            }};
        }
        Ok(match condition.kind {
            Kind::Binary(Operator::Equal, operands) => comparison!(is_equal, operands),
            Kind::Binary(Operator::Less, operands)
                if self.redefinition(Operator::Less).is_none() =>
            {
                comparison!(is_less, operands)
            }
            _ => {
                let condition = self.operand(condition)?;
                self.op(move |m, env| {
                    branches[usize::from(truth(m, env, &condition)?)].eval(m, env)
                })
            }
        })
    }

    pub(super) fn interpolated_string(&mut self, pos: Pos, parts: &[Expr]) -> Result<Op> {
        let parts = self.operands(parts)?;
        Ok(self.op(move |m, env| {
            let text = interpolate(m, env, parts, Coercion::INTERPOLATE)?;
            m.finish(text).map(Val::from).map_err(|error| error.at(pos))
        }))
    }

    pub(super) fn interpolated_path(&mut self, parts: &[Expr]) -> Result<Op> {
        let parts = self.operands(parts)?;
        Ok(self.op(move |m, env| {
            let text = interpolate(m, env, parts, Coercion::KEEP_PATHS)?;
            m.finish_path(text).map_err(|error| error.at(parts[0].1))
        }))
    }

    fn operand(&mut self, expr: &Expr) -> Result<Operand> {
        Ok((self.strict(expr)?, expr.pos))
    }

    fn operands(&mut self, parts: &[Expr]) -> Result<&'static [Operand]> {
        let parts = parts.iter().map(|part| self.operand(part)).collect::<Result<_>>()?;
        Ok(self.keep(parts))
    }
}
