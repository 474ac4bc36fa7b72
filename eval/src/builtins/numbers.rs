//! The builtins for arithmetic, bitwise operations and rounding.

use crate::Interpreter;
use crate::error::Result;
use crate::runtime::{Arithmetic, compare, operators};
use crate::value::Strictness::Strict;
use crate::value::{NixBuiltin, RawValue};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("add", &[Strict, Strict], |interp, args| {
        operators::arithmetic(interp, Arithmetic::Add, args[0], args[1])
    }),
    NixBuiltin::new("sub", &[Strict, Strict], |interp, args| {
        operators::arithmetic(interp, Arithmetic::Subtract, args[0], args[1])
    }),
    NixBuiltin::new("mul", &[Strict, Strict], |interp, args| {
        operators::arithmetic(interp, Arithmetic::Multiply, args[0], args[1])
    }),
    NixBuiltin::new("div", &[Strict, Strict], |interp, args| {
        operators::arithmetic(interp, Arithmetic::Divide, args[0], args[1])
    }),
    NixBuiltin::new("lessThan", &[Strict, Strict], |interp, args| {
        compare::less_than(interp, args[0], args[1]).map(RawValue::from)
    }),
    NixBuiltin::new("bitAnd", &[Strict, Strict], |interp, args| {
        Ok(RawValue::int(&interp.heap, interp.force_int(args[0])? & interp.force_int(args[1])?))
    }),
    NixBuiltin::new("bitOr", &[Strict, Strict], |interp, args| {
        Ok(RawValue::int(&interp.heap, interp.force_int(args[0])? | interp.force_int(args[1])?))
    }),
    NixBuiltin::new("bitXor", &[Strict, Strict], |interp, args| {
        Ok(RawValue::int(&interp.heap, interp.force_int(args[0])? ^ interp.force_int(args[1])?))
    }),
    NixBuiltin::new("ceil", &[Strict], |interp, args| round(interp, args[0], f64::ceil)),
    NixBuiltin::new("floor", &[Strict], |interp, args| round(interp, args[0], f64::floor)),
];

/// Rounds a number to an integer with `direction`, which is `f64::ceil` or `f64::floor`.
fn round(interp: &Interpreter, value: RawValue, direction: fn(f64) -> f64) -> Result<RawValue> {
    let rounded = direction(interp.force_number(value)?);
    // For a result that is out of range, Nix returns whatever the CPU gives. On x86-64 that is
    // `i64::MIN`.
    let fits = (i64::MIN as f64..i64::MAX as f64).contains(&rounded);
    Ok(RawValue::int(&interp.heap, if fits { rounded as i64 } else { i64::MIN }))
}
