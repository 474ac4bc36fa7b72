//! Abbreviated printing for people: in messages, in traces and at a prompt. It never fails.

use std::io::Write;

use bstr::ByteSlice;
use hashbrown::HashSet;

use super::{attribute_name, is_repeated, write_quoted, write_scalar};
use crate::runtime::Machine;
use crate::symbol::Sym;
use crate::value::{Attrs, Val, View};

struct Printer<'a> {
    m: &'a Machine,
    out: Vec<u8>,
    seen: HashSet<Val>,
    force: bool,
    width: usize,
    string_length: usize,
}

impl Machine {
    /// A value's type and, briefly, what it is.
    pub(crate) fn describe(&self, value: Val) -> String {
        format!("{}{}", value.type_phrase(), self.detail(value))
    }

    /// What follows a value's type in a message.
    pub(crate) fn detail(&self, value: Val) -> String {
        if value == Val::NULL {
            return String::new();
        }
        let printer = Printer { width: 5, string_length: 80, ..Printer::new(self) };
        format!(": {}", printer.print(value, 1).as_bstr())
    }

    /// All of a value that is evaluated already.
    pub(crate) fn print_evaluated(&self, value: Val) -> Vec<u8> {
        Printer::new(self).print(value, usize::MAX)
    }

    pub(crate) fn print_shallow(&self, value: Val, depth: usize, width: usize) -> Vec<u8> {
        Printer { force: true, width, ..Printer::new(self) }.print(value, depth)
    }
}

impl<'a> Printer<'a> {
    fn new(m: &'a Machine) -> Self {
        let (out, seen) = Default::default();
        Self { m, out, seen, force: false, width: usize::MAX, string_length: usize::MAX }
    }

    fn print(mut self, value: Val, depth: usize) -> Vec<u8> {
        self.value(value, depth);
        self.out
    }

    fn note(&mut self, text: impl std::fmt::Display) {
        let _ = write!(self.out, "«{text}»");
    }

    fn value(&mut self, member: Val, depth: usize) {
        let value = match self.force.then(|| self.m.force(member)) {
            Some(Ok(value)) => value,
            Some(Err(error)) => return self.note(format_args!("error: {}", error.message())),
            None => member.ready().unwrap_or(member),
        };
        let exhausted = depth == 0 || self.m.stack.check().is_err();
        match value.view() {
            View::Thunk => self.note("thunk"),
            View::Attrs(set) if self.force && self.m.is_derivation(set).unwrap_or(false) => {
                self.derivation(set)
            }
            View::Attrs(set) if exhausted && set.len() > 0 => self.out.extend(b"{ ... }"),
            View::List(list) if exhausted && !list.items().is_empty() => {
                self.out.extend(b"[ ... ]")
            }
            View::Attrs(_) | View::List(_) if is_repeated(member, value, &mut self.seen) => {
                self.note("repeated")
            }
            View::Attrs(set) => {
                self.out.extend(b"{ ");
                for attr in set.alphabetical(&self.m.symbols).take(self.width) {
                    self.out.extend(attribute_name(self.m.name(attr.name)));
                    self.out.extend(b" = ");
                    self.value(attr.value, depth - 1);
                    self.out.extend(b"; ");
                }
                self.close(set.len(), b'}');
            }
            View::List(list) => {
                self.out.extend(b"[ ");
                for &item in list.items().iter().take(self.width) {
                    self.value(item, depth - 1);
                    self.out.push(b' ');
                }
                self.close(list.items().len(), b']');
            }
            View::Str(string) if string.bytes().len() > self.string_length => {
                write_quoted(&mut self.out, &string.bytes()[..self.string_length]);
                self.out.extend("…".bytes());
            }
            View::Partial(partial) => self.value(partial.function(), depth),
            View::Builtin(builtin) => self.note(format_args!("primop {}", builtin.name)),
            View::Closure(closure) => {
                let lambda = closure.lambda();
                let location =
                    self.m.sources.locate(lambda.pos).map(|location| location.to_string());
                let space = if lambda.name == Sym::EMPTY { "" } else { " " };
                self.note(format_args!(
                    "lambda{space}{} @ {}",
                    self.m.name(lambda.name),
                    location.unwrap_or_default()
                ));
            }
            _ => write_scalar(&mut self.out, value),
        }
    }

    fn close(&mut self, length: usize, bracket: u8) {
        if length > self.width {
            self.note(format_args!("{} more", length - self.width));
            self.out.push(b' ');
        }
        self.out.push(bracket);
    }

    fn derivation(&mut self, set: Attrs) {
        match self.m.required(set, Sym::DRV_PATH).and_then(|path| self.m.string(path)) {
            Ok(path) => self.note(format_args!("derivation {}", path.bytes().as_bstr())),
            Err(error) => self.note(format_args!("error: {}", error.message())),
        }
    }
}
