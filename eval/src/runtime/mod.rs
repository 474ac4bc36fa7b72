//! The state of an evaluation, and the operations that compiled code and builtins share.

mod call;
mod coerce;
mod compare;
mod context;
mod expect;
mod files;
mod operators;
mod store;

pub(crate) use call::MAX_ARITY;
pub(crate) use coerce::{Coercion, Text};
pub use context::Dependency;
pub(crate) use operators::Arithmetic;
pub(crate) use store::{Instantiated, containing_object};

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use bstr::BStr;
use hashbrown::HashMap;
use store_core::StorePath;

use crate::api::{Extension, Options};
use crate::arena::Arena;
use crate::builtins;
use crate::heap::Heap;
use crate::host::Host;
use crate::regex::Regex;
use crate::source::{Pos, Sources};
use crate::stack::Stack;
use crate::symbol::{Sym, Symbols};
use crate::value::{Attr, Attrs, Env, Str, Val};

/// Every value stored in a field here is pinned, or lives in the arena.
pub(crate) struct Machine {
    pub(crate) heap: Heap,
    pub(crate) stack: Stack,
    pub(crate) arena: Arena,
    pub(crate) symbols: Symbols,
    pub(crate) sources: Sources,
    pub(crate) host: Rc<dyn Host>,
    pub(crate) options: Options,
    /// The environment that goes with [`Val::REPEAT`]. It is read before anything is allocated.
    pub(crate) repeat_with: Cell<Env>,
    pub(crate) extensions: Vec<Extension>,
    pub(crate) library_globals: HashMap<Sym, Val>,
    pub(crate) regexes: RefCell<HashMap<Vec<u8>, Rc<Regex>>>,
    pub(crate) derivations: RefCell<HashMap<StorePath, Instantiated>>,
    globals: OnceCell<Attrs>,
    contexts: context::Table,
    files: files::Caches,
    spare_texts: RefCell<Vec<Text>>,
}

impl Machine {
    pub(crate) fn new(host: Rc<dyn Host>, options: Options) -> Self {
        let stack = Stack::of_this_thread();
        Self {
            heap: Heap::new(stack.top(), options.collect_every),
            stack,
            arena: Arena::default(),
            symbols: Symbols::new(),
            sources: Sources::default(),
            host,
            options,
            repeat_with: Cell::new(Env::NONE),
            extensions: Vec::new(),
            library_globals: HashMap::new(),
            regexes: RefCell::default(),
            derivations: RefCell::default(),
            globals: OnceCell::new(),
            contexts: context::Table::default(),
            files: files::Caches::default(),
            spare_texts: RefCell::default(),
        }
    }

    fn globals(&self) -> Attrs {
        *self.globals.get_or_init(|| {
            let globals = builtins::globals(self);
            Val::from(globals).pin(&self.heap);
            globals
        })
    }

    /// The evaluated value of a name that is in scope everywhere.
    pub(crate) fn global(&self, name: Sym, in_library: bool) -> Option<Val> {
        let extension = || self.library_globals.get(&name).copied().filter(|_| in_library);
        self.globals().get(name).or_else(extension)
    }

    pub(crate) fn global_names(&self) -> impl Iterator<Item = Sym> {
        self.globals().entries().iter().map(|attr| attr.name)
    }

    pub(crate) fn builtins(&self) -> Attrs {
        self.globals().get(Sym::BUILTINS).and_then(Val::as_attrs).expect("it is a global")
    }

    pub(crate) fn name(&self, name: Sym) -> &BStr {
        self.symbols.text(name)
    }

    pub(crate) fn intern(&self, name: &str) -> Sym {
        self.symbols.intern(name.as_bytes())
    }

    #[inline]
    pub(crate) fn new_string(&self, text: impl AsRef<[u8]>) -> Val {
        Str::new(&self.heap, text.as_ref()).into()
    }

    pub(crate) fn new_set(&self, entries: &[Attr]) -> Val {
        Attrs::new(&self.heap, entries).into()
    }

    /// What `__curPos` gives.
    pub(crate) fn position_value(&self, pos: Pos) -> Val {
        let Some(location) = self.sources.locate(pos) else { return Val::NULL };
        let Some(file) = &location.path else { return Val::NULL };
        self.new_set(&[
            Attr::new(Sym::FILE, self.new_string(crate::path::to_bytes(file))),
            Attr::new(Sym::LINE, Val::count(location.line)),
            Attr::new(Sym::COLUMN, Val::count(location.column)),
        ])
    }
}
