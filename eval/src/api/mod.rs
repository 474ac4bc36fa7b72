//! The evaluator's public interface: creating an evaluator, and evaluating, calling and printing
//! values.
//!
//! Callers never see the garbage-collected raw values. Each value that leaves the crate is
//! *pinned*, which means added to a list of values that are never collected. The caller gets the
//! index in that list as a handle.

mod entry;
mod values;

pub use values::{Formals, ValueKind};

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use store_core::StorePath;

use crate::error::{Error, Result};
use crate::host::EvalHost;
use crate::path::{normalize, to_bytes};
use crate::print::{self, json, shallow};
use crate::runtime::{Coercion, coerce, imports};
use crate::source::{Pos, SourceLocation};
use crate::stack::Interrupter;
use crate::value::Strictness::Strict;
use crate::value::{Attr, Attrs, HeapBuffer, MAX_ARITY, NixBuiltin, RawValue};
use crate::{Interpreter, builtins, report};

/// The settings of an [`Evaluator`].
#[derive(Clone, Debug, Default)]
pub struct EvalOptions {
    /// The entries in which `<name>` is looked up, in order. Each entry has a prefix, which may be
    /// empty, and an absolute directory or the URL of a tarball.
    pub search_path: Vec<(String, PathBuf)>,
    /// Turns on pure mode. Pure mode hides environment variables, the clock and the home directory,
    /// and requires a hash for each download. It reads only `allowed_paths`, the files under
    /// `library`, and the store objects that this evaluation produced.
    pub pure: bool,
    /// The directories that pure mode may read. The paths must not contain symbolic links.
    pub allowed_paths: Vec<PathBuf>,
    /// Makes errors show every frame of their trace, as `--show-trace` does.
    pub show_trace: bool,
    /// The directory of the built-in Nix library, which expressions import as `<store>`. Errors
    /// name its files `<store>/…`, and show the nearest position outside the library first. Only
    /// the library's files see the functions that [`Evaluator::register`] adds.
    pub library: Option<PathBuf>,
    /// Runs the garbage collector before every allocation. This is very slow. Tests use it to
    /// expose values that the collector cannot see.
    pub collect_at_every_allocation: bool,
}

/// A Nix evaluator, with its values and its cache of imported files. It cannot move to another
/// thread, because its garbage collector scans the stack of the thread that created it.
#[repr(transparent)]
pub struct Evaluator(Interpreter);

/// A handle to a Nix value, which may not be evaluated yet. The handle is valid only for the
/// evaluator that created it. The value stays alive until that evaluator is dropped.
#[derive(Clone, Copy, Debug)]
pub struct NixValue(usize);

/// A function that the embedding program added with [`Evaluator::register`].
pub(crate) type Extension = Box<dyn Fn(&Evaluator, &[NixValue]) -> Result<NixValue>>;

/// The builtin behind [`Evaluator::delay_text`]. Its arguments are the source text, the base
/// directory and a set of variables.
static EVALUATE_TEXT: NixBuiltin =
    NixBuiltin::new("import", &[Strict, Strict, Strict], |interp, args| {
        let text = interp.force_string(args[0])?.bytes().to_vec();
        let source =
            interp.sources.add(text, None, "«string»".into(), false).map_err(Error::new)?;
        crate::compile::evaluate_source(
            interp,
            &source,
            interp.force_string(args[1])?.bytes(),
            interp.force_attrs(args[2])?.entries(),
        )
    });

impl Evaluator {
    pub fn new(host: Rc<dyn EvalHost>, options: EvalOptions) -> Self {
        Self(Interpreter::new(host, options))
    }

    /// Adds a function of 1 to 4 lazy arguments, which the library's files see as the variable
    /// `name`. The function is not in `builtins`.
    pub fn register(
        &mut self,
        name: &'static str,
        arity: usize,
        function: impl Fn(&Evaluator, &[NixValue]) -> Result<NixValue> + 'static,
    ) {
        assert!((1..=MAX_ARITY).contains(&arity), "'{name}' cannot take {arity} arguments");
        let interp = &mut self.0;
        let builtin =
            interp.arena.alloc(NixBuiltin::extension(name, arity, interp.extensions.len()));
        interp.extensions.push(Box::new(function));
        interp.library_globals.insert(interp.intern(name), builtin.into());
    }

    /// Evaluates the file at an absolute path, or the `default.nix` of a directory, as `import`
    /// does.
    pub fn eval_file(&self, path: &Path) -> Result<NixValue> {
        self.run_to_handle(|interp| imports::import(interp, &normalize(to_bytes(path))))
    }

    /// Evaluates an expression whose relative paths start from the absolute directory `base`. The
    /// `variables` are in scope, and are evaluated only if they are used. If two have the same
    /// name, the last one wins.
    pub fn eval_text(
        &self,
        text: &[u8],
        base: &Path,
        variables: &[(&str, NixValue)],
    ) -> Result<NixValue> {
        self.force(self.delay_text(text, base, variables))
    }

    /// Like [`Self::eval_text`], but does nothing, not even parsing, until the value is needed.
    pub fn delay_text(&self, text: &[u8], base: &Path, variables: &[(&str, NixValue)]) -> NixValue {
        let interp = &self.0;
        let arguments = [interp.new_string(text), interp.new_string(normalize(to_bytes(base)))];
        let function = RawValue::partial(&interp.heap, (&EVALUATE_TEXT).into(), &[], &arguments);
        self.handle(RawValue::call_thunk(&interp.heap, function, self.attrs_from(variables).into()))
    }

    /// Evaluates a value to weak head normal form, so the members of a set or list stay lazy. The
    /// methods that inspect a value do this themselves.
    pub fn force(&self, value: NixValue) -> Result<NixValue> {
        self.with_forced(value, |_, _| Ok(value))
    }

    pub fn call(&self, function: NixValue, arguments: &[NixValue]) -> Result<NixValue> {
        let arguments: Vec<RawValue> =
            arguments.iter().map(|&argument| self.raw_value(argument)).collect();
        self.run_to_handle(|interp| interp.call_at(self.raw_value(function), &arguments, Pos::NONE))
    }

    /// If `value` is a function with a set pattern, calls it with those `arguments` that the
    /// pattern accepts, as `nix-instantiate` does with `--arg`. Any other value is only evaluated.
    pub fn auto_call(&self, value: NixValue, arguments: &[(&str, NixValue)]) -> Result<NixValue> {
        self.run_to_handle(|interp| {
            entry::auto_call(interp, self.raw_value(value), self.attrs_from(arguments))
        })
    }

    /// Follows an attribute path such as `a."b.c".0`, as `-A` does. Each value along the path goes
    /// through [`Self::auto_call`], except the last one.
    pub fn select(
        &self,
        value: NixValue,
        path: &str,
        arguments: &[(&str, NixValue)],
    ) -> Result<NixValue> {
        self.run_to_handle(|interp| {
            entry::select(interp, self.raw_value(value), path, self.attrs_from(arguments))
        })
    }

    /// Returns the text that `nix-instantiate --eval --strict` prints, without the final newline.
    pub fn print(&self, value: NixValue) -> Result<Vec<u8>> {
        self.with_forced(value, print::to_nix_syntax)
    }

    /// Returns the text of `builtins.toJSON`. Like that builtin, it copies paths to the store.
    pub fn print_json(&self, value: NixValue) -> Result<Vec<u8>> {
        self.with_forced(value, |interp, value| {
            let mut text = interp.string_builder();
            json::write_value(interp, &mut text, value)?;
            Ok(text.bytes)
        })
    }

    /// Returns the text of `"${value}"`.
    pub fn print_raw(&self, value: NixValue) -> Result<Vec<u8>> {
        self.with_forced(value, |interp, value| {
            Ok(coerce::to_string(interp, value, Coercion::INTERPOLATE)?.bytes().to_vec())
        })
    }

    /// Prints a value for a REPL. It evaluates `depth` levels of sets and lists, and shows at most
    /// `width` members of each. Derivations are abbreviated, and a member that fails is shown as
    /// its error.
    pub fn print_shallow(&self, value: NixValue, depth: usize, width: usize) -> Result<Vec<u8>> {
        self.with_forced(value, |interp, value| {
            let text = shallow::force_and_print(interp, value, depth, width);
            // The printer shows errors inline, but an interrupt must fail the whole call.
            interp.stack.check()?;
            Ok(text)
        })
    }

    /// Returns where each attribute that was passed to `derivation` is defined. The result is empty
    /// unless this evaluation created the derivation. Attributes without a source position are left
    /// out.
    pub fn derivation_locations(&self, derivation: &StorePath) -> BTreeMap<String, SourceLocation> {
        let interp = &self.0;
        let derivations = self.0.derivations.borrow();
        let positions = derivations.get(derivation).into_iter().flat_map(|known| &known.positions);
        positions
            .filter_map(|&(name, pos)| {
                Some((interp.symbol_text(name).to_string(), interp.sources.locate(pos)?))
            })
            .collect()
    }

    /// Returns the names that are in scope everywhere, such as `map` and `builtins`.
    pub fn global_names(&self) -> Vec<String> {
        builtins::global_names(&self.0).map(|name| self.0.symbol_text(name).to_string()).collect()
    }

    /// Returns a handle with which another thread can stop the evaluation.
    pub fn interrupter(&self) -> Interrupter {
        self.0.stack.interrupter.clone()
    }

    /// Returns the peak size of the value heap in bytes, garbage included.
    pub fn heap_size(&self) -> usize {
        self.0.heap.size()
    }

    /// Pins a value, so that it is never collected, and returns a handle to it.
    fn handle(&self, value: RawValue) -> NixValue {
        NixValue(value.pin(&self.0.heap))
    }

    /// Returns the raw value behind a handle.
    fn raw_value(&self, value: NixValue) -> RawValue {
        RawValue::pinned(&self.0.heap, value.0)
    }

    /// Builds a set from named handles. If two entries have the same name, the last one wins.
    fn attrs_from(&self, entries: &[(impl AsRef<[u8]>, NixValue)]) -> Attrs {
        let mut set = HeapBuffer::with_capacity(&self.0.heap, entries.len());
        for (name, value) in entries.iter().rev() {
            set.push(Attr::new(self.0.symbols.intern(name.as_ref()), self.raw_value(*value)));
        }
        set.into_attrs()
    }

    /// Runs `work`, and returns a handle to its result or its rendered error.
    fn run_to_handle(
        &self,
        work: impl FnOnce(&Interpreter) -> Result<RawValue>,
    ) -> Result<NixValue> {
        work(&self.0)
            .map(|value| self.handle(value))
            .map_err(|error| report::render(&self.0, error))
    }

    /// Forces `value`, runs `work` on the result, and renders any error.
    fn with_forced<T>(
        &self,
        value: NixValue,
        work: impl FnOnce(&Interpreter, RawValue) -> Result<T>,
    ) -> Result<T> {
        let interp = &self.0;
        interp
            .force(self.raw_value(value))
            .and_then(|value| work(interp, value))
            .map_err(|error| report::render(interp, error))
    }
}

/// Calls the registered extension with this index, and forces its result.
#[inline(never)]
pub(crate) fn run_extension(
    interp: &Interpreter,
    index: usize,
    arguments: &[RawValue],
) -> Result<RawValue> {
    // SAFETY: `Evaluator` is a `repr(transparent)` wrapper of `Interpreter`.
    let evaluator = unsafe { &*std::ptr::from_ref(interp).cast::<Evaluator>() };
    let arguments: Vec<NixValue> =
        arguments.iter().map(|&argument| evaluator.handle(argument)).collect();
    interp.force(evaluator.raw_value(interp.extensions[index](evaluator, &arguments)?))
}
