//! An evaluator for the Nix language. It follows Nix 2.26 with `ca-derivations` on and flakes off.
//!
//! # Using it
//!
//! Implement [`EvalHost`], through which the evaluator reaches files and the store. Create an
//! [`Evaluator`] inside [`with_large_stack`], because the stack's size limits recursion.
//!
//! ```no_run
//! # use std::{path::Path, rc::Rc};
//! # use store_eval::{Evaluator, EvalHost, EvalOptions, Result};
//! # fn host() -> Rc<dyn EvalHost> { unreachable!() }
//! let printed: Result<Vec<u8>> = store_eval::with_large_stack(|| {
//!     let nix = Evaluator::new(host(), EvalOptions::default());
//!     let file = nix.eval_file(Path::new("/project/default.nix"))?;
//!     let value = nix.select(file, "packages.greet", &[])?;
//!     nix.print(nix.auto_call(value, &[])?)
//! });
//! ```
//!
//! A [`NixValue`] is a `Copy` handle to a Nix value that may not be evaluated yet. The handle is valid
//! for as long as its evaluator. Every operation on values is a method of the evaluator:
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
//! An [`Error`] displays as text that is ready to print. If a method of [`EvalHost`] failed, the
//! `Error` also holds that method's error, for downcasting.
//!
//! # How it works
//!
//! `syntax` parses source text, and `compile` turns the syntax tree into Rust closures. Those
//! closures call `runtime` and `builtins`. All of them share the state in `Interpreter`.
//!
//! `value` represents each Nix value as one machine word, a `RawValue`, and `heap` is the garbage
//! collector for those values. Read the rules at the top of `heap` before you write a builtin.
//! Code that breaks those rules reads freed memory, so raw values never leave this crate.

// These lints reject any public signature that mentions a raw value.
#![deny(private_interfaces, private_bounds, unreachable_pub)]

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

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use hashbrown::HashMap;
use store_core::StorePath;

use api::Extension;
use arena::Arena;
use heap::Heap;
use regex::Regex;
use runtime::{ContextTable, FileCaches, KnownDerivation, StringBuilder};
use source::Sources;
use stack::Stack;
use symbol::Symbol;
use symbol::table::SymbolTable;
use value::{Attrs, Env, RawValue};

pub use api::{EvalOptions, Evaluator, Formals, NixValue, ValueKind};
pub use error::{Error, Result};
pub use host::{
    EvalHost, GitRequest, GitTree, HostError, HostResult, PathFilter, SourceRequest, UrlRequest,
};
pub use runtime::ContextElement;
pub use source::SourceLocation;
pub use stack::{Interrupter, with_large_stack};

/// The state of one evaluation. Its methods, which allocate, force and call values, are in the
/// module `runtime`. [`Evaluator`] is its public wrapper.
///
/// The garbage collector does not scan this struct, so every value in a field must be kept alive
/// with `Heap::pin`, or live in `arena`, which is never collected. `tail_call_env` is the one
/// exception.
struct Interpreter {
    heap: Heap,
    stack: Stack,
    arena: Arena,
    symbols: SymbolTable,
    sources: Sources,
    host: Rc<dyn EvalHost>,
    options: EvalOptions,
    /// The environment for the next iteration of a tail call; see [`RawValue::TAIL_CALL`]. It needs
    /// no pin, because it is read before anything else is allocated.
    tail_call_env: Cell<Env>,
    /// The functions that the embedding program added with [`Evaluator::register`].
    extensions: Vec<Extension>,
    /// The variables through which Nix files under [`EvalOptions::library`] reach `extensions`.
    library_globals: HashMap<Symbol, RawValue>,
    /// Compiled regular expressions, by their pattern.
    regexes: RefCell<HashMap<Vec<u8>, Rc<Regex>>>,
    /// Every derivation that this evaluation has created or read, by the path of its `.drv` file.
    derivations: RefCell<HashMap<StorePath, KnownDerivation>>,
    /// The variables that are in scope everywhere. The set is built on first use.
    globals: OnceCell<Attrs>,
    contexts: ContextTable,
    files: FileCaches,
    /// Empty string builders whose buffers are kept for reuse.
    spare_builders: RefCell<Vec<StringBuilder>>,
}

impl Interpreter {
    fn new(host: Rc<dyn EvalHost>, options: EvalOptions) -> Self {
        let stack = Stack::of_this_thread();
        Self {
            heap: Heap::new(stack.top(), options.collect_at_every_allocation),
            stack,
            arena: Arena::default(),
            symbols: SymbolTable::new(),
            sources: Sources::default(),
            host,
            options,
            tail_call_env: Cell::new(Env::NONE),
            extensions: Vec::new(),
            library_globals: HashMap::new(),
            regexes: RefCell::default(),
            derivations: RefCell::default(),
            globals: OnceCell::new(),
            contexts: ContextTable::default(),
            files: FileCaches::default(),
            spare_builders: RefCell::default(),
        }
    }
}
