//! The Nix language, as Nix 2.26 has it with `ca-derivations` on and flakes off.
//!
//! # Using it
//!
//! Implement [`Host`], through which the evaluator reaches files and the store. Create an
//! [`Evaluator`] inside [`with_large_stack`], since the depth of recursion follows the stack.
//!
//! ```no_run
//! # use std::{path::Path, rc::Rc};
//! # use store_eval::{Evaluator, Host, Options, Result};
//! # fn host() -> Rc<dyn Host> { unreachable!() }
//! let printed: Result<Vec<u8>> = store_eval::with_large_stack(|| {
//!     let nix = Evaluator::new(host(), Options::default());
//!     let file = nix.eval_file(Path::new("/project/default.nix"))?;
//!     let value = nix.select(file, "packages.greet", &[])?;
//!     nix.print(nix.auto_call(value, &[])?)
//! });
//! ```
//!
//! A [`Value`] is a lazy handle that is `Copy` and lasts as long as its evaluator. Everything is a
//! method of the evaluator:
//!
//! | Purpose | Methods |
//! |---|---|
//! | Evaluate | `eval_file`, `eval_text`, `delay_text`, `force`, `call`, `auto_call`, `select` |
//! | Inspect | `kind`, `as_*`, `attr`, `required_attr`, `attr_names`, `attrs`, `context`, `coerce_to_string`, `formals`, `is_derivation` |
//! | Make | `null`, `bool`, `int`, `string`, `path`, `list`, `set`, `apply`, `lazy_set` |
//! | Print | `print`, `print_json`, `print_raw`, `print_shallow` |
//! | Locate | `attr_location`, `derivation_locations` |
//! | Stop | `interrupter` |
//! | Extend | `register` |
//!
//! An [`Error`] displays as finished text, and gives back a host's error for downcasting.
//!
//! # Inside
//!
//! `syntax` parses, `compile` turns the tree into closures, and `runtime` and `builtins` are what
//! those call. `value` is the one-word representation of values, and `heap` collects them. Read
//! the rule at the top of `heap` before writing a builtin.

mod api;
mod arena;
mod builtins;
mod compile;
mod error;
mod heap;
mod host;
mod path;
mod print;
mod regex;
mod report;
mod runtime;
mod source;
mod stack;
mod suggest;
mod symbol;
mod syntax;
mod value;

pub use api::{Evaluator, Formals, Kind, Options, Value};
pub use error::{Error, Result};
pub use host::{
    GitRequest, GitTree, Host, HostError, HostResult, PathFilter, SourceRequest, UrlRequest,
};
pub use runtime::Dependency;
pub use source::Location;
pub use stack::{Interrupter, with_large_stack};
