//! Parses Nix source text into a syntax tree, which lives only until it is compiled.
//!
//! `parser` has the entry point and the grammar of expressions. `bindings`, `functions` and
//! `literals` add further methods to the same parser.

pub(crate) mod ast;
mod bindings;
mod functions;
mod lexer;
mod literals;
mod parser;

pub(crate) use lexer::is_identifier;
pub(crate) use parser::parse;
