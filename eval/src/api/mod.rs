//! The public face of the evaluator: creating it, evaluating, calling and printing.

mod entry;
mod values;

pub use values::{Formals, Kind};

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use store_core::StorePath;

use crate::error::Result;
use crate::host::Host;
use crate::path::{normalize, to_bytes};
use crate::runtime::{Coercion, MAX_ARITY, Machine};
use crate::source::{Location, Pos};
use crate::stack::Interrupter;
use crate::value::{Attr, Attrs, Buffer, Builtin, Val};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where `<name>` is looked up, first match first: a prefix, which may be empty, and an
    /// absolute folder or the URL of a tarball.
    pub search_path: Vec<(String, PathBuf)>,
    /// Hides the environment, the clock and the home folder, wants a hash for each download, and
    /// reads only `allowed_paths`, the library, and the store objects that evaluation produced.
    pub pure: bool,
    /// The folders that pure mode may read, with their links resolved.
    pub allowed_paths: Vec<PathBuf>,
    /// Makes errors show every frame.
    pub show_trace: bool,
    /// The library's folder, which is `<store>`. Messages name its files `<store>/…`, and lead with
    /// the nearest position outside them. Only those files see what [`Evaluator::register`] adds.
    pub library: Option<PathBuf>,
    /// Collects garbage after this many bytes, and not as the heap grows. It is for tests.
    pub collect_every: Option<usize>,
}

/// One evaluation, with its values and its cache of imported files. It stays on its thread.
#[repr(transparent)]
pub struct Evaluator(Machine);

/// A value, evaluated or not. It means something only to the evaluator that made it, which keeps
/// it alive to the end.
#[derive(Clone, Copy, Debug)]
pub struct Value(usize);

pub(crate) type Extension = Box<dyn Fn(&Evaluator, &[Value]) -> Result<Value>>;

static EVALUATE_TEXT: Builtin = Builtin::new("import", "!!!", |m, args| {
    let text = m.string(args[0])?.bytes().to_vec();
    let source = m.sources.add(text, None, "«string»".into(), false)?;
    crate::compile::evaluate(m, &source, m.string(args[1])?.bytes(), m.attrs(args[2])?.entries())
});

impl Evaluator {
    pub fn new(host: Rc<dyn Host>, options: Options) -> Self {
        Self(Machine::new(host, options))
    }

    /// Adds a function of 1 to 4 lazy arguments, which the library's files see as the variable
    /// `name`. It is not in `builtins`.
    pub fn register(
        &mut self,
        name: &'static str,
        arity: usize,
        function: impl Fn(&Evaluator, &[Value]) -> Result<Value> + 'static,
    ) {
        assert!((1..=MAX_ARITY).contains(&arity), "'{name}' cannot take {arity} arguments");
        let m = &mut self.0;
        let builtin = m.arena.keep(Builtin::extension(name, arity, m.extensions.len()));
        m.extensions.push(Box::new(function));
        m.library_globals.insert(m.intern(name), builtin.into());
    }

    /// Evaluates the file at an absolute path, or the `default.nix` of a folder, as `import` does.
    pub fn eval_file(&self, path: &Path) -> Result<Value> {
        self.evaluate(|m| m.import(&normalize(to_bytes(path))))
    }

    /// Evaluates an expression whose relative paths start from the absolute folder `base`. The
    /// variables stay lazy; of two with one name, the last wins.
    pub fn eval_text(
        &self,
        text: &[u8],
        base: &Path,
        variables: &[(&str, Value)],
    ) -> Result<Value> {
        self.force(self.delay_text(text, base, variables))
    }

    /// Like [`Self::eval_text`], but does nothing, not even parsing, until the value is needed.
    pub fn delay_text(&self, text: &[u8], base: &Path, variables: &[(&str, Value)]) -> Value {
        let m = &self.0;
        let arguments = [m.new_string(text), m.new_string(normalize(to_bytes(base)))];
        let function = Val::partial(&m.heap, (&EVALUATE_TEXT).into(), &[], &arguments);
        self.handle(Val::applied(&m.heap, function, self.named(variables).into()))
    }

    /// Evaluates a value as far as its outermost constructor. Inspecting it does that too.
    pub fn force(&self, value: Value) -> Result<Value> {
        self.with(value, |_, _| Ok(value))
    }

    pub fn call(&self, function: Value, arguments: &[Value]) -> Result<Value> {
        let arguments: Vec<Val> = arguments.iter().map(|&argument| self.val(argument)).collect();
        self.evaluate(|m| m.call_at(self.val(function), &arguments, Pos::NONE))
    }

    /// Calls a function that takes a set with those of the arguments that it accepts, as
    /// `nix-instantiate` does with `--arg`. Any other value is returned as it is.
    pub fn auto_call(&self, value: Value, arguments: &[(&str, Value)]) -> Result<Value> {
        self.evaluate(|m| m.auto_call(self.val(value), self.named(arguments)))
    }

    /// Follows an attribute path such as `a."b.c".0`, as `-A` does. Each value on the way is
    /// auto-called; the last one is not.
    pub fn select(&self, value: Value, path: &str, arguments: &[(&str, Value)]) -> Result<Value> {
        self.evaluate(|m| m.select(self.val(value), path, self.named(arguments)))
    }

    /// The text of `nix-instantiate --eval --strict`, without the final newline.
    pub fn print(&self, value: Value) -> Result<Vec<u8>> {
        self.with(value, |m, value| m.print_strict(value))
    }

    /// The text of `builtins.toJSON`. As there, paths are copied to the store.
    pub fn print_json(&self, value: Value) -> Result<Vec<u8>> {
        self.with(value, |m, value| {
            let mut text = m.text();
            m.write_json(&mut text, value).map(|()| text.bytes)
        })
    }

    /// The value as `"${value}"` gives it.
    pub fn print_raw(&self, value: Value) -> Result<Vec<u8>> {
        self.with(value, |m, value| Ok(m.coerce(value, Coercion::INTERPOLATE)?.bytes().to_vec()))
    }

    /// Text for a prompt: evaluates `depth` levels of sets and lists, shows at most `width` members
    /// of each, abbreviates derivations, and shows a member's error in its place.
    pub fn print_shallow(&self, value: Value, depth: usize, width: usize) -> Result<Vec<u8>> {
        self.with(value, |m, value| {
            let text = m.print_shallow(value, depth, width);
            // An interrupt is not the error of one member.
            m.stack.check().map(|()| text)
        })
    }

    /// Where each attribute that was passed to `derivation` is written, for a derivation that this
    /// evaluation made. Attributes that no source text defines are left out.
    pub fn derivation_locations(&self, derivation: &StorePath) -> BTreeMap<String, Location> {
        let (m, derivations) = (&self.0, self.0.derivations.borrow());
        let positions = derivations.get(derivation).into_iter().flat_map(|known| &known.positions);
        positions
            .filter_map(|&(name, pos)| Some((m.name(name).to_string(), m.sources.locate(pos)?)))
            .collect()
    }

    /// The names that are in scope everywhere, such as `map` and `builtins`.
    pub fn global_names(&self) -> Vec<String> {
        self.0.global_names().map(|name| self.0.name(name).to_string()).collect()
    }

    pub fn interrupter(&self) -> Interrupter {
        self.0.stack.interrupter.clone()
    }

    /// The most bytes that values have taken up at once, garbage included.
    pub fn heap_size(&self) -> usize {
        self.0.heap.size()
    }

    fn handle(&self, value: Val) -> Value {
        Value(value.pin(&self.0.heap))
    }

    fn val(&self, value: Value) -> Val {
        Val::pinned(&self.0.heap, value.0)
    }

    /// Of two entries with one name, the last wins.
    fn named(&self, entries: &[(impl AsRef<[u8]>, Value)]) -> Attrs {
        let mut set = Buffer::with_capacity(&self.0.heap, entries.len());
        for (name, value) in entries.iter().rev() {
            set.push(Attr::new(self.0.symbols.intern(name.as_ref()), self.val(*value)));
        }
        set.into_attrs()
    }

    fn evaluate(&self, work: impl FnOnce(&Machine) -> Result<Val>) -> Result<Value> {
        work(&self.0).map(|value| self.handle(value)).map_err(|error| self.0.render(error))
    }

    /// Runs `work` on the evaluated value.
    fn with<T>(&self, value: Value, work: impl FnOnce(&Machine, Val) -> Result<T>) -> Result<T> {
        let m = &self.0;
        m.force(self.val(value)).and_then(|value| work(m, value)).map_err(|error| m.render(error))
    }
}

#[inline(never)]
pub(crate) fn run_extension(m: &Machine, index: usize, arguments: &[Val]) -> Result<Val> {
    // SAFETY: an evaluator is a transparent wrapper of its machine.
    let evaluator = unsafe { &*std::ptr::from_ref(m).cast::<Evaluator>() };
    let arguments: Vec<Value> =
        arguments.iter().map(|&argument| evaluator.handle(argument)).collect();
    m.force(evaluator.val(m.extensions[index](evaluator, &arguments)?))
}
