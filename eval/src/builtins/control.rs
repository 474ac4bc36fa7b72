//! The builtins that test types, raise and catch errors, force evaluation, and print traces.

use bstr::ByteSlice;

use crate::Interpreter;
use crate::error::{Error, Result};
use crate::print::shallow;
use crate::runtime::{Coercion, coerce};
use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::Strictness::{Lazy, Strict};
use crate::value::{Attr, NixBuiltin, RawValue, ValueView};

/// The name, the strictness of each argument, and the implementation of each builtin. Strict
/// arguments arrive evaluated, and the implementation must return an evaluated value.
pub(super) static BUILTINS: &[NixBuiltin] = &[
    NixBuiltin::new("typeOf", &[Strict], |interp, args| {
        Ok(interp.symbols.string(type_of(args[0])).into())
    }),
    NixBuiltin::new("isAttrs", &[Strict], |_, args| Ok(args[0].as_attrs().is_some().into())),
    NixBuiltin::new("isBool", &[Strict], |_, args| {
        Ok(matches!(args[0], RawValue::TRUE | RawValue::FALSE).into())
    }),
    NixBuiltin::new("isFloat", &[Strict], |_, args| Ok((type_of(args[0]) == Symbol::FLOAT).into())),
    NixBuiltin::new("isFunction", &[Strict], |_, args| Ok(args[0].is_function().into())),
    NixBuiltin::new("isInt", &[Strict], |_, args| Ok((type_of(args[0]) == Symbol::INT).into())),
    NixBuiltin::new("isList", &[Strict], |_, args| Ok(args[0].as_list().is_some().into())),
    NixBuiltin::new("isNull", &[Strict], |_, args| Ok((args[0] == RawValue::NULL).into())),
    NixBuiltin::new("isPath", &[Strict], |_, args| Ok((type_of(args[0]) == Symbol::PATH).into())),
    NixBuiltin::new("isString", &[Strict], |_, args| Ok(args[0].as_str().is_some().into())),
    NixBuiltin::new("throw", &[Strict], |interp, args| {
        Err(Error::from_outside_text(&coerce_message(interp, args[0])?).catchable())
    }),
    NixBuiltin::new("abort", &[Strict], |interp, args| {
        Err(Error::new(format!("evaluation aborted: {}", coerce_message(interp, args[0])?)))
    }),
    NixBuiltin::new("addErrorContext", &[Lazy, Lazy], add_error_context),
    NixBuiltin::new("tryEval", &[Lazy], try_eval),
    NixBuiltin::new("seq", &[Strict, Strict], |_, args| Ok(args[1])),
    NixBuiltin::new("deepSeq", &[Strict, Lazy], |interp, args| {
        interp.force_deeply(args[0])?;
        interp.force(args[1])
    }),
    NixBuiltin::new("break", &[Strict], |_, args| Ok(args[0])),
    NixBuiltin::new("trace", &[Strict, Lazy], trace),
    NixBuiltin::new("traceVerbose", &[Lazy, Strict], |_, args| Ok(args[1])),
    NixBuiltin::new("warn", &[Strict, Lazy], warn),
];

/// Returns the name that `typeOf` gives to the type of an evaluated value.
#[inline(always)]
fn type_of(value: RawValue) -> Symbol {
    match value.view() {
        ValueView::Null => Symbol::NULL,
        ValueView::Bool(_) => Symbol::BOOL,
        ValueView::Int(_) => Symbol::INT,
        ValueView::Float(_) => Symbol::FLOAT,
        ValueView::NixString(_) => Symbol::STRING,
        ValueView::Path(_) => Symbol::PATH,
        ValueView::List(_) => Symbol::LIST,
        ValueView::Attrs(_) => Symbol::SET,
        ValueView::Closure(_) | ValueView::Builtin(_) | ValueView::PartialCall(_) => Symbol::LAMBDA,
        ValueView::Thunk => unreachable!("the argument is strict"),
    }
}

fn coerce_message(interp: &Interpreter, value: RawValue) -> Result<String> {
    Ok(coerce::to_string(interp, value, Coercion::INTERPOLATE)?.bytes().to_str_lossy().into_owned())
}

/// Implements `addErrorContext note value`, which adds the text `note` to the trace of any error in
/// `value`. The note is evaluated only if the value fails.
fn add_error_context(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    interp.force(args[1]).map_err(|error| {
        match coerce::to_string(interp, args[0], Coercion::KEEP_PATHS) {
            Ok(note) => error.with_note(Pos::NONE, note.bytes().to_str_lossy().into_owned()),
            // After a stack overflow, evaluating the note fails too, and the first error matters more.
            Err(_) if !error.details.catchable => error,
            Err(other) => other,
        }
    })
}

fn try_eval(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    let (success, value) = match interp.force(args[0]) {
        Ok(_) => (true, args[0]),
        Err(error) if error.details.catchable => (false, RawValue::FALSE),
        Err(error) => return Err(error),
    };
    Ok(interp.new_set(&[Attr::new(Symbol::VALUE, value), Attr::new(Symbol::SUCCESS, success)]))
}

fn trace(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    match args[0].as_str() {
        Some(text) => interp.host.trace(text.bytes()),
        None => interp.host.trace(&shallow::print_evaluated(interp, args[0])),
    }
    interp.force(args[1])
}

fn warn(interp: &Interpreter, args: &[RawValue]) -> Result<RawValue> {
    interp.host.warn(interp.force_string(args[0])?.bytes());
    interp.force(args[1])
}
