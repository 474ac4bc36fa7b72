//! Prints values in an abbreviated form for error messages, traces and the REPL. Printing never
//! fails: a member that cannot be evaluated is shown as its error.

use std::io::Write;

use bstr::ByteSlice;
use hashbrown::HashSet;

use super::{attribute_name, is_repeated, write_quoted, write_scalar};
use crate::Interpreter;
use crate::symbol::Symbol;
use crate::value::{Attrs, RawValue, ValueView};

/// Returns a value's type and a short preview, such as `an integer: 1`.
pub(crate) fn describe(interp: &Interpreter, value: RawValue) -> String {
    format!("{}{}", value.type_description(), value_suffix(interp, value))
}

/// Returns the preview that follows a value's type in a message, such as `: 1`. Null has none.
pub(crate) fn value_suffix(interp: &Interpreter, value: RawValue) -> String {
    if value == RawValue::NULL {
        return String::new();
    }
    let printer = ShallowPrinter { width: 5, max_string_length: 80, ..ShallowPrinter::new(interp) };
    format!(": {}", printer.print(value, 1).as_bstr())
}

/// Prints as much of a value as is already evaluated, without forcing anything.
pub(crate) fn print_evaluated(interp: &Interpreter, value: RawValue) -> Vec<u8> {
    ShallowPrinter::new(interp).print(value, usize::MAX)
}

/// Evaluates and prints `depth` levels of a value, with at most `width` members of each set or
/// list.
pub(crate) fn force_and_print(
    interp: &Interpreter,
    value: RawValue,
    depth: usize,
    width: usize,
) -> Vec<u8> {
    ShallowPrinter { force: true, width, ..ShallowPrinter::new(interp) }.print(value, depth)
}

/// The limits and the output of printing one value.
struct ShallowPrinter<'a> {
    interp: &'a Interpreter,
    out: Vec<u8>,
    /// The sets and lists that were already printed.
    seen: HashSet<RawValue>,
    /// Whether to evaluate thunks. Otherwise they are shown as `«thunk»`.
    force: bool,
    /// The most members that are shown of each set or list.
    width: usize,
    max_string_length: usize,
}

impl<'a> ShallowPrinter<'a> {
    fn new(interp: &'a Interpreter) -> Self {
        Self {
            interp,
            out: Vec::new(),
            seen: HashSet::new(),
            force: false,
            width: usize::MAX,
            max_string_length: usize::MAX,
        }
    }

    fn print(mut self, value: RawValue, depth: usize) -> Vec<u8> {
        self.value(value, depth);
        self.out
    }

    /// Writes text between `«` and `»`, in place of a value.
    fn write_marker(&mut self, text: impl std::fmt::Display) {
        let _ = write!(self.out, "«{text}»");
    }

    fn value(&mut self, member: RawValue, depth: usize) {
        let value = if self.force {
            match self.interp.force(member) {
                Ok(value) => value,
                Err(error) => {
                    self.write_marker(format_args!("error: {}", error.message()));
                    return;
                }
            }
        } else {
            member.if_evaluated().unwrap_or(member)
        };
        let at_depth_limit = depth == 0 || self.interp.stack.check().is_err();
        match value.view() {
            ValueView::Thunk => self.write_marker("thunk"),
            ValueView::Attrs(set)
                if self.force && self.interp.is_derivation(set).unwrap_or(false) =>
            {
                self.derivation(set);
            }
            ValueView::Attrs(set) if at_depth_limit && set.len() > 0 => self.out.extend(b"{ ... }"),
            ValueView::List(list) if at_depth_limit && !list.items().is_empty() => {
                self.out.extend(b"[ ... ]");
            }
            ValueView::Attrs(_) | ValueView::List(_)
                if is_repeated(member, value, &mut self.seen) =>
            {
                self.write_marker("repeated");
            }
            ValueView::Attrs(set) => {
                self.out.extend(b"{ ");
                for attr in set.alphabetical(&self.interp.symbols).take(self.width) {
                    self.out.extend(attribute_name(self.interp.symbol_text(attr.name)));
                    self.out.extend(b" = ");
                    self.value(attr.value, depth - 1);
                    self.out.extend(b"; ");
                }
                self.close(set.len(), b'}');
            }
            ValueView::List(list) => {
                self.out.extend(b"[ ");
                for &item in list.items().iter().take(self.width) {
                    self.value(item, depth - 1);
                    self.out.push(b' ');
                }
                self.close(list.items().len(), b']');
            }
            ValueView::NixString(string) if string.bytes().len() > self.max_string_length => {
                write_quoted(&mut self.out, &string.bytes()[..self.max_string_length]);
                self.out.extend("…".bytes());
            }
            ValueView::PartialCall(partial) => self.value(partial.function(), depth),
            ValueView::Builtin(builtin) => {
                self.write_marker(format_args!("primop {}", builtin.name));
            }
            ValueView::Closure(closure) => {
                let lambda = closure.lambda();
                let location =
                    self.interp.sources.locate(lambda.pos).map(|location| location.to_string());
                let space = if lambda.name == Symbol::EMPTY { "" } else { " " };
                self.write_marker(format_args!(
                    "lambda{space}{} @ {}",
                    self.interp.symbol_text(lambda.name),
                    location.unwrap_or_default()
                ));
            }
            _ => write_scalar(&mut self.out, value),
        }
    }

    /// Closes a set or list of `length` members, and says how many were left out.
    fn close(&mut self, length: usize, bracket: u8) {
        if length > self.width {
            self.write_marker(format_args!("{} more", length - self.width));
            self.out.push(b' ');
        }
        self.out.push(bracket);
    }

    fn derivation(&mut self, set: Attrs) {
        match self
            .interp
            .required_attr(set, Symbol::DRV_PATH)
            .and_then(|path| self.interp.force_string(path))
        {
            Ok(path) => self.write_marker(format_args!("derivation {}", path.bytes().as_bstr())),
            Err(error) => self.write_marker(format_args!("error: {}", error.message())),
        }
    }
}
