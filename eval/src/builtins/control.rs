//! Types, errors, strictness and tracing.

use bstr::ByteSlice;

use crate::error::{Error, Result};
use crate::runtime::{Coercion, Machine};
use crate::source::Pos;
use crate::symbol::Sym;
use crate::value::{Attr, Builtin, Val, View};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("typeOf", "!", |m, args| Ok(m.symbols.string(type_of(args[0])).into())),
    Builtin::new("isAttrs", "!", |_, args| Ok(args[0].as_attrs().is_some().into())),
    Builtin::new("isBool", "!", |_, args| Ok(matches!(args[0], Val::TRUE | Val::FALSE).into())),
    Builtin::new("isFloat", "!", |_, args| Ok((type_of(args[0]) == Sym::FLOAT).into())),
    Builtin::new("isFunction", "!", |_, args| Ok(args[0].is_function().into())),
    Builtin::new("isInt", "!", |_, args| Ok((type_of(args[0]) == Sym::INT).into())),
    Builtin::new("isList", "!", |_, args| Ok(args[0].as_list().is_some().into())),
    Builtin::new("isNull", "!", |_, args| Ok((args[0] == Val::NULL).into())),
    Builtin::new("isPath", "!", |_, args| Ok((type_of(args[0]) == Sym::PATH).into())),
    Builtin::new("isString", "!", |_, args| Ok(args[0].as_str().is_some().into())),
    Builtin::new("throw", "!", |m, args| {
        Err(Error::from_outside_text(&message(m, args[0])?).catchable())
    }),
    Builtin::new("abort", "!", |m, args| {
        Err(Error::new(format!("evaluation aborted: {}", message(m, args[0])?)))
    }),
    Builtin::new("addErrorContext", "~~", add_error_context),
    Builtin::new("tryEval", "~", try_eval),
    Builtin::new("seq", "!!", |_, args| Ok(args[1])),
    Builtin::new("deepSeq", "!~", |m, args| m.force_deeply(args[0]).and_then(|_| m.force(args[1]))),
    Builtin::new("break", "!", |_, args| Ok(args[0])),
    Builtin::new("trace", "!~", trace),
    Builtin::new("traceVerbose", "~!", |_, args| Ok(args[1])),
    Builtin::new("warn", "!~", warn),
];

#[inline(always)]
fn type_of(value: Val) -> Sym {
    match value.view() {
        View::Null => Sym::NULL,
        View::Bool(_) => Sym::BOOL,
        View::Int(_) => Sym::INT,
        View::Float(_) => Sym::FLOAT,
        View::Str(_) => Sym::STRING,
        View::Path(_) => Sym::PATH,
        View::List(_) => Sym::LIST,
        View::Attrs(_) => Sym::SET,
        View::Closure(_) | View::Builtin(_) | View::Partial(_) => Sym::LAMBDA,
        View::Thunk => unreachable!("the argument is strict"),
    }
}

fn message(m: &Machine, value: Val) -> Result<String> {
    Ok(m.coerce(value, Coercion::INTERPOLATE)?.bytes().to_str_lossy().into_owned())
}

fn add_error_context(m: &Machine, args: &[Val]) -> Result<Val> {
    m.force(args[1]).map_err(|error| match m.coerce(args[0], Coercion::KEEP_PATHS) {
        Ok(note) => error.note(Pos::NONE, note.bytes().to_str_lossy().into_owned()),
        // Near the end of the stack the note cannot be evaluated, and the first error matters more.
        Err(_) if !error.0.catchable => error,
        Err(other) => other,
    })
}

fn try_eval(m: &Machine, args: &[Val]) -> Result<Val> {
    let (success, value) = match m.force(args[0]) {
        Ok(_) => (true, args[0]),
        Err(error) if error.0.catchable => (false, Val::FALSE),
        Err(error) => return Err(error),
    };
    Ok(m.new_set(&[Attr::new(Sym::VALUE, value), Attr::new(Sym::SUCCESS, success)]))
}

fn trace(m: &Machine, args: &[Val]) -> Result<Val> {
    match args[0].as_str() {
        Some(text) => m.host.trace(text.bytes()),
        None => m.host.trace(&m.print_evaluated(args[0])),
    }
    m.force(args[1])
}

fn warn(m: &Machine, args: &[Val]) -> Result<Val> {
    m.host.warn(m.string(args[0])?.bytes());
    m.force(args[1])
}
