//! From text to a syntax tree. The tree lives only until it is compiled.

pub(crate) mod ast;
mod bindings;
mod functions;
mod lexer;
mod literals;
mod parser;

pub(crate) use lexer::is_identifier;
pub(crate) use parser::parse;
