//! Compiles operators, `if` and string interpolation. Arithmetic and comparisons on small integers
//! run inline, without a call into the module `runtime`. A small integer is one that fits in the 61
//! bits that a value's own word has for it.

use super::{NixCompiler, TailContext};
use crate::Interpreter;
use crate::error::Result;
use crate::runtime::{Arithmetic, Coercion, StringBuilder, coerce, compare, operators};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::syntax::ast::{BinaryOperator, Expr, ExprKind};
use crate::value::{CompiledExpr, Env, HeapBuffer, RawValue};

/// A compiled operand, and the position that its errors are reported at.
#[derive(Clone, Copy)]
struct CompiledOperand {
    compiled: CompiledExpr,
    pos: Pos,
}

#[inline(always)]
fn eval_bool(
    interp: &Interpreter,
    env: Env,
    CompiledOperand { compiled, pos }: &CompiledOperand,
) -> Result<bool> {
    interp.expect_bool(compiled.eval(interp, env)?, pos)
}

/// Applies an operator if both operands and the result are small integers.
#[inline(always)]
fn small_int_arithmetic(
    arithmetic: Arithmetic,
    left: RawValue,
    right: RawValue,
) -> Option<RawValue> {
    RawValue::small_int(arithmetic.on_integers(left.as_small_int()?, right.as_small_int()?)?)
}

#[inline(always)]
fn is_equal(interp: &Interpreter, left: RawValue, right: RawValue, pos: &Pos) -> Result<bool> {
    compare::equal(interp, left, right).map_err(|error| error.at(*pos))
}

#[inline(always)]
fn is_less(interp: &Interpreter, left: RawValue, right: RawValue, pos: &Pos) -> Result<bool> {
    compare::less_than(interp, left, right).map_err(|error| error.at(*pos))
}

#[inline(always)]
fn interpolate(
    interp: &Interpreter,
    env: Env,
    parts: &[CompiledOperand],
    coercion: Coercion,
) -> Result<StringBuilder> {
    let mut text = interp.string_builder();
    for CompiledOperand { compiled, pos } in parts {
        let part = compiled.eval(interp, env)?;
        coerce::append(interp, &mut text, part, coercion).map_err(|error| error.at(*pos))?;
    }
    Ok(text)
}

impl NixCompiler<'_> {
    /// Compiles a binary operator.
    pub(super) fn binary(
        &mut self,
        pos: Pos,
        operator: BinaryOperator,
        left: &Expr,
        right: &Expr,
    ) -> Result<CompiledExpr> {
        if let Some(name) = self.operator_override(operator) {
            let function = Expr { pos, kind: ExprKind::Variable(name) };
            return self.call(pos, &function, &[*left, *right], None);
        }
        if operator == BinaryOperator::Concatenate {
            return self.concatenation(pos, left, right);
        }
        let left_operand = self.operand(left)?;
        let right_operand = self.operand(right)?;
        let left = left_operand.compiled;
        let right = right_operand.compiled;
        macro_rules! arithmetic {
            ($kind:expr) => {
                self.emit(move |interp, env| {
                    let left = left.eval(interp, env)?;
                    let right = right.eval(interp, env)?;
                    match small_int_arithmetic($kind, left, right) {
                        Some(result) => Ok(result),
                        None => operators::infix_arithmetic(interp, $kind, left, right)
                            .map_err(|error| error.at(pos)),
                    }
                })
            };
        }
        Ok(match operator {
            BinaryOperator::And => self.emit(move |interp, env| {
                Ok((eval_bool(interp, env, &left_operand)?
                    && eval_bool(interp, env, &right_operand)?)
                .into())
            }),
            BinaryOperator::Or => self.emit(move |interp, env| {
                Ok((eval_bool(interp, env, &left_operand)?
                    || eval_bool(interp, env, &right_operand)?)
                .into())
            }),
            BinaryOperator::Implies => self.emit(move |interp, env| {
                Ok((!eval_bool(interp, env, &left_operand)?
                    || eval_bool(interp, env, &right_operand)?)
                .into())
            }),
            BinaryOperator::Equal => self.emit(move |interp, env| {
                Ok(is_equal(interp, left.eval(interp, env)?, right.eval(interp, env)?, &pos)?
                    .into())
            }),
            BinaryOperator::Less => self.emit(move |interp, env| {
                Ok(is_less(interp, left.eval(interp, env)?, right.eval(interp, env)?, &pos)?.into())
            }),
            BinaryOperator::Update => self.emit(move |interp, env| {
                let left = interp
                    .force_attrs(left.eval(interp, env)?)
                    .map_err(|error| error.at(left_operand.pos))?;
                let right = interp
                    .force_attrs(right.eval(interp, env)?)
                    .map_err(|error| error.at(right_operand.pos))?;
                Ok(left.update(&interp.heap, right).into())
            }),
            BinaryOperator::Add => arithmetic!(Arithmetic::Add),
            BinaryOperator::Subtract => arithmetic!(Arithmetic::Subtract),
            BinaryOperator::Multiply => arithmetic!(Arithmetic::Multiply),
            BinaryOperator::Divide => arithmetic!(Arithmetic::Divide),
            BinaryOperator::Concatenate => unreachable!("`++` was compiled above"),
        })
    }

    /// In Nix, `a - b` means `__sub a b`, and likewise for `*`, `/` and `<`. Returns the operator's
    /// variable if the program has defined that variable itself.
    fn operator_override(&self, operator: BinaryOperator) -> Option<Symbol> {
        let name = match operator {
            BinaryOperator::Subtract => Symbol::SUB,
            BinaryOperator::Multiply => Symbol::MUL,
            BinaryOperator::Divide => Symbol::DIV,
            BinaryOperator::Less => Symbol::LESS_THAN,
            _ => return None,
        };
        self.scope.lookup(name, Pos::NONE).map(|_| name)
    }

    /// Optimises a lazy expression such as `n + 1`, whose compiled form is passed in. If both
    /// operands are already small integers at run time, the result is computed at once instead of
    /// creating a thunk. This stops loop counters from building long chains of thunks.
    pub(super) fn speculate_arithmetic(
        &self,
        compiled: CompiledExpr,
        operator: BinaryOperator,
        [left, right]: &[Expr; 2],
    ) -> CompiledExpr {
        let as_simple_operand = |expr: &Expr| match expr.kind {
            ExprKind::Literal(value) => value.as_small_int().map(|_| CompiledExpr::Constant(value)),
            ExprKind::Variable(name) => {
                self.scope.lookup(name, expr.pos).map(CompiledExpr::Variable)
            }
            _ => None,
        };
        let arithmetic = match operator {
            BinaryOperator::Add => Arithmetic::Add,
            BinaryOperator::Subtract => Arithmetic::Subtract,
            BinaryOperator::Multiply => Arithmetic::Multiply,
            _ => return compiled,
        };
        let (Some(left), Some(right)) = (as_simple_operand(left), as_simple_operand(right)) else {
            return compiled;
        };
        if self.operator_override(operator).is_some() {
            return compiled;
        }
        if let (CompiledExpr::Constant(left), CompiledExpr::Constant(right)) = (left, right) {
            return small_int_arithmetic(arithmetic, left, right)
                .map_or(compiled, CompiledExpr::Constant);
        }
        let CompiledExpr::Code(code) = compiled else { return compiled };
        CompiledExpr::Cheap(self.emit_code(move |interp, env| {
            let evaluated = |operand: &CompiledExpr| match operand {
                CompiledExpr::Constant(value) => Some(*value),
                CompiledExpr::Variable(variable) => variable.if_evaluated(env),
                CompiledExpr::Code(_) | CompiledExpr::Cheap(_) => None,
            };
            let result = evaluated(&left)
                .and_then(|left| small_int_arithmetic(arithmetic, left, evaluated(&right)?));
            Ok(result.unwrap_or_else(|| RawValue::code_thunk(&interp.heap, code, env)))
        }))
    }

    /// Compiles a whole chain `a ++ b ++ c`, so that only one list is created.
    fn concatenation<'e>(
        &mut self,
        pos: Pos,
        left: &Expr,
        mut rest: &'e Expr<'e>,
    ) -> Result<CompiledExpr> {
        let mut operands = vec![self.operand(left)?];
        while let ExprKind::Binary(BinaryOperator::Concatenate, [left, right]) = rest.kind {
            operands.push(self.operand(left)?);
            rest = right;
        }
        operands.push(self.operand(rest)?);
        let operands = self.alloc_slice(operands);
        Ok(self.emit(move |interp, env| {
            let mut lists = HeapBuffer::with_capacity(&interp.heap, operands.len());
            for CompiledOperand { compiled, pos } in operands {
                lists.push(
                    interp
                        .force_list(compiled.eval(interp, env)?)
                        .map_err(|error| error.at(*pos))?,
                );
            }
            operators::concatenate(interp, &lists).map_err(|error| error.at(pos))
        }))
    }

    pub(super) fn not(&mut self, operand: &Expr) -> Result<CompiledExpr> {
        let operand = self.operand(operand)?;
        Ok(self.emit(move |interp, env| Ok((!eval_bool(interp, env, &operand)?).into())))
    }

    /// Compiles `if`. A negated condition swaps the branches, and a condition `a == b` or `a < b`
    /// runs in the same closure as the `if`.
    pub(super) fn conditional<'e>(
        &mut self,
        mut condition: &'e Expr<'e>,
        mut then_branch: &'e Expr<'e>,
        mut else_branch: &'e Expr<'e>,
        tail: Option<&TailContext>,
    ) -> Result<CompiledExpr> {
        while let ExprKind::Not(operand) = condition.kind {
            condition = operand;
            std::mem::swap(&mut then_branch, &mut else_branch);
        }
        let then_branch = self.compile_tail(then_branch, tail)?;
        let else_branch = self.compile_tail(else_branch, tail)?;
        let pos = condition.pos;
        let branches = [else_branch, then_branch];
        macro_rules! comparison {
            ($test:ident, $operands:expr) => {{
                let left = self.compile_strict(&$operands[0])?;
                let right = self.compile_strict(&$operands[1])?;
                self.emit(move |interp, env| {
                    let holds =
                        $test(interp, left.eval(interp, env)?, right.eval(interp, env)?, &pos)?;
                    branches[usize::from(holds)].eval(interp, env)
                })
            }};
        }
        Ok(match condition.kind {
            ExprKind::Binary(BinaryOperator::Equal, operands) => comparison!(is_equal, operands),
            ExprKind::Binary(BinaryOperator::Less, operands)
                if self.operator_override(BinaryOperator::Less).is_none() =>
            {
                comparison!(is_less, operands)
            }
            _ => {
                let condition = self.operand(condition)?;
                self.emit(move |interp, env| {
                    branches[usize::from(eval_bool(interp, env, &condition)?)].eval(interp, env)
                })
            }
        })
    }

    pub(super) fn interpolated_string(&mut self, pos: Pos, parts: &[Expr]) -> Result<CompiledExpr> {
        let parts = self.operands(parts)?;
        Ok(self.emit(move |interp, env| {
            let text = interpolate(interp, env, parts, Coercion::INTERPOLATE)?;
            interp.finish_string(text).map(RawValue::from).map_err(|error| error.at(pos))
        }))
    }

    pub(super) fn interpolated_path(&mut self, parts: &[Expr]) -> Result<CompiledExpr> {
        let parts = self.operands(parts)?;
        Ok(self.emit(move |interp, env| {
            let text = interpolate(interp, env, parts, Coercion::KEEP_PATHS)?;
            interp.finish_path(text).map_err(|error| error.at(parts[0].pos))
        }))
    }

    fn operand(&mut self, expr: &Expr) -> Result<CompiledOperand> {
        Ok(CompiledOperand { compiled: self.compile_strict(expr)?, pos: expr.pos })
    }

    fn operands(&mut self, parts: &[Expr]) -> Result<&'static [CompiledOperand]> {
        let parts = parts.iter().map(|part| self.operand(part)).collect::<Result<_>>()?;
        Ok(self.alloc_slice(parts))
    }
}
