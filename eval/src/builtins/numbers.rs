//! Arithmetic.

use crate::error::Result;
use crate::runtime::{Arithmetic, Machine};
use crate::value::{Builtin, Val};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("add", "!!", |m, args| m.arithmetic(Arithmetic::Add, args[0], args[1])),
    Builtin::new("sub", "!!", |m, args| m.arithmetic(Arithmetic::Subtract, args[0], args[1])),
    Builtin::new("mul", "!!", |m, args| m.arithmetic(Arithmetic::Multiply, args[0], args[1])),
    Builtin::new("div", "!!", |m, args| m.arithmetic(Arithmetic::Divide, args[0], args[1])),
    Builtin::new("lessThan", "!!", |m, args| m.less(args[0], args[1]).map(Val::from)),
    Builtin::new("bitAnd", "!!", |m, args| {
        Ok(Val::int(&m.heap, m.int(args[0])? & m.int(args[1])?))
    }),
    Builtin::new("bitOr", "!!", |m, args| Ok(Val::int(&m.heap, m.int(args[0])? | m.int(args[1])?))),
    Builtin::new("bitXor", "!!", |m, args| {
        Ok(Val::int(&m.heap, m.int(args[0])? ^ m.int(args[1])?))
    }),
    Builtin::new("ceil", "!", |m, args| round(m, args[0], f64::ceil)),
    Builtin::new("floor", "!", |m, args| round(m, args[0], f64::floor)),
];

fn round(m: &Machine, value: Val, direction: fn(f64) -> f64) -> Result<Val> {
    let rounded = direction(m.number(value)?);
    // Out of range, Nix gives whatever the processor does; this is the answer on x86-64.
    let fits = (i64::MIN as f64..i64::MAX as f64).contains(&rounded);
    Ok(Val::int(&m.heap, if fits { rounded as i64 } else { i64::MIN }))
}
