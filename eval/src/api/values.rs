//! Inspecting and making values through their handles.

use std::path::{Path, PathBuf};

use super::{Evaluator, Value};
use crate::error::Result;
use crate::path::{from_bytes, normalize, to_bytes};
use crate::runtime::{Coercion, Dependency, Machine};
use crate::source::Location;
use crate::value::{Attr, Buffer, List, Val, View};

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Int,
    Float,
    String,
    Path,
    List,
    Set,
    Function,
}

/// The pattern of a function that takes a set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formals {
    /// Each name, in alphabetical order, and whether it has a default.
    pub names: Vec<(String, bool)>,
    /// Whether it ends in `...`.
    pub ellipsis: bool,
}

/// Each of these evaluates its value first, and fails if that has another type.
impl Evaluator {
    pub fn kind(&self, value: Value) -> Result<Kind> {
        self.with(value, |_, value| {
            Ok(match value.view() {
                View::Null => Kind::Null,
                View::Bool(_) => Kind::Bool,
                View::Int(_) => Kind::Int,
                View::Float(_) => Kind::Float,
                View::Str(_) => Kind::String,
                View::Path(_) => Kind::Path,
                View::List(_) => Kind::List,
                View::Attrs(_) => Kind::Set,
                View::Closure(_) | View::Builtin(_) | View::Partial(_) => Kind::Function,
                View::Thunk => unreachable!("the value was forced"),
            })
        })
    }

    pub fn as_bool(&self, value: Value) -> Result<bool> {
        self.with(value, Machine::bool)
    }

    pub fn as_int(&self, value: Value) -> Result<i64> {
        self.with(value, Machine::int)
    }

    /// A string that must be UTF-8, whatever its context.
    pub fn as_str(&self, value: Value) -> Result<&str> {
        self.with(value, |m, value| m.utf8(m.string(value)?.plain().into()))
    }

    /// A path, or anything that spells an absolute one. Nothing is copied or built.
    pub fn as_path(&self, value: Value) -> Result<PathBuf> {
        self.with(value, |m, value| Ok(from_bytes(m.coerce_to_path(value)?.bytes()).to_owned()))
    }

    pub fn as_list(&self, value: Value) -> Result<Vec<Value>> {
        self.with(value, |m, value| {
            Ok(m.items(value)?.iter().map(|&item| self.handle(item)).collect())
        })
    }

    /// What a string depends on, sorted.
    pub fn context(&self, value: Value) -> Result<Vec<Dependency>> {
        self.with(value, |m, value| {
            let mut context: Vec<_> =
                m.dependencies(m.string(value)?).map(|shared| (*shared).clone()).collect();
            context.sort();
            Ok(context)
        })
    }

    /// The string `"${value}"`, with its context.
    pub fn coerce_to_string(&self, value: Value) -> Result<Value> {
        self.with(value, |m, value| Ok(self.handle(m.coerce(value, Coercion::INTERPOLATE)?.into())))
    }

    /// An attribute of a set, not yet evaluated.
    pub fn attr(&self, set: Value, name: &str) -> Result<Option<Value>> {
        self.with(set, |m, set| {
            Ok(m.attrs(set)?.get(m.intern(name)).map(|value| self.handle(value)))
        })
    }

    /// Like [`Self::attr`], but a missing one is an error that suggests near names.
    pub fn required_attr(&self, set: Value, name: &str) -> Result<Value> {
        self.with(set, |m, set| Ok(self.handle(m.required(m.attrs(set)?, m.intern(name))?)))
    }

    /// The names of a set, in order. Bytes that are not UTF-8 are replaced.
    pub fn attr_names(&self, set: Value) -> Result<Vec<String>> {
        self.with(set, |m, set| {
            Ok(m.attrs(set)?
                .alphabetical(&m.symbols)
                .map(|attr| m.name(attr.name).to_string())
                .collect())
        })
    }

    /// The names of a set, as [`Self::attr_names`] gives them, with their lazy values.
    pub fn attrs(&self, set: Value) -> Result<Vec<(String, Value)>> {
        self.with(set, |m, set| {
            let entry = |attr: Attr| (m.name(attr.name).to_string(), self.handle(attr.value));
            Ok(m.attrs(set)?.alphabetical(&m.symbols).map(entry).collect())
        })
    }

    /// Where an attribute is defined, if it exists and a source text defines it.
    pub fn attr_location(&self, set: Value, name: &str) -> Result<Option<Location>> {
        self.with(set, |m, set| {
            Ok(m.attrs(set)?.find(m.intern(name)).and_then(|attr| m.sources.locate(attr.pos)))
        })
    }

    /// Whether a value of any type is a set whose `type` is `"derivation"`.
    pub fn is_derivation(&self, value: Value) -> Result<bool> {
        self.with(value, |m, value| value.as_attrs().map_or(Ok(false), |set| m.is_derivation(set)))
    }

    /// The pattern that [`Self::auto_call`] would fill, or `None` for any other value.
    pub fn formals(&self, value: Value) -> Result<Option<Formals>> {
        self.with(value, |m, value| {
            let pattern = m
                .without_functors(value)?
                .as_closure()
                .and_then(|closure| closure.lambda().pattern);
            Ok(pattern.map(|pattern| {
                let names = pattern
                    .formals
                    .iter()
                    .map(|formal| (m.name(formal.name).to_string(), formal.default.is_some()));
                let mut formals = Formals { names: names.collect(), ellipsis: pattern.ellipsis };
                formals.names.sort();
                formals
            }))
        })
    }
}

/// None of these evaluates anything.
impl Evaluator {
    pub fn null(&self) -> Value {
        self.handle(Val::NULL)
    }

    pub fn bool(&self, truth: bool) -> Value {
        self.handle(truth.into())
    }

    pub fn int(&self, number: i64) -> Value {
        self.handle(Val::int(&self.0.heap, number))
    }

    /// A string without context.
    pub fn string(&self, text: impl AsRef<[u8]>) -> Value {
        self.handle(self.0.new_string(text))
    }

    /// A path, which should be absolute.
    pub fn path(&self, path: &Path) -> Value {
        self.handle(Val::path(&self.0.heap, &normalize(to_bytes(path))))
    }

    pub fn list(&self, items: &[Value]) -> Value {
        let items: Vec<Val> = items.iter().map(|&item| self.val(item)).collect();
        self.handle(List::new(&self.0.heap, &items).into())
    }

    /// A set. Of two entries with one name, the last wins.
    pub fn set(&self, entries: &[(&str, Value)]) -> Value {
        self.handle(self.named(entries).into())
    }

    /// The call of a function, delayed until its result is needed.
    pub fn apply(&self, function: Value, argument: Value) -> Value {
        self.handle(Val::applied(&self.0.heap, self.val(function), self.val(argument)))
    }

    /// The set in which each name is lazily `function "name"`. It is made for very many names,
    /// and is quickest when they come in the order of their bytes, each once.
    pub fn lazy_set(
        &self,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
        function: Value,
    ) -> Value {
        let (m, function) = (&self.0, self.val(function));
        let names = m.symbols.intern_all(names);
        let mut set = Buffer::with_capacity(&m.heap, names.len());
        for name in names {
            set.push(Attr::new(name, Val::applied_to_name(&m.heap, function, name)));
        }
        self.handle(set.into_sorted_attrs().into())
    }
}
