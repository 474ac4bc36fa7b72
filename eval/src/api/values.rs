//! The public methods that inspect Nix values and create new ones. They take and return handles, so
//! callers never hold a value that the garbage collector could free.

use std::path::{Path, PathBuf};

use super::{Evaluator, NixValue, entry};
use crate::Interpreter;
use crate::error::Result;
use crate::path::{from_bytes, normalize, to_bytes};
use crate::runtime::{Coercion, ContextElement, coerce};
use crate::source::SourceLocation;
use crate::value::{Attr, HeapBuffer, List, RawValue, ValueView};

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueKind {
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

/// The set pattern of a function, such as `{ a, b ? 1, ... }`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formals {
    /// Each name in alphabetical order, and whether that name has a default value.
    pub names: Vec<(String, bool)>,
    /// Whether the pattern ends in `...`.
    pub ellipsis: bool,
}

/// Inspecting values. Each method evaluates its value first, and fails if the value has the wrong
/// type.
impl Evaluator {
    pub fn kind(&self, value: NixValue) -> Result<ValueKind> {
        self.with_forced(value, |_, value| {
            Ok(match value.view() {
                ValueView::Null => ValueKind::Null,
                ValueView::Bool(_) => ValueKind::Bool,
                ValueView::Int(_) => ValueKind::Int,
                ValueView::Float(_) => ValueKind::Float,
                ValueView::NixString(_) => ValueKind::String,
                ValueView::Path(_) => ValueKind::Path,
                ValueView::List(_) => ValueKind::List,
                ValueView::Attrs(_) => ValueKind::Set,
                ValueView::Closure(_) | ValueView::Builtin(_) | ValueView::PartialCall(_) => {
                    ValueKind::Function
                }
                ValueView::Thunk => unreachable!("the value was forced"),
            })
        })
    }

    pub fn as_bool(&self, value: NixValue) -> Result<bool> {
        self.with_forced(value, Interpreter::force_bool)
    }

    pub fn as_int(&self, value: NixValue) -> Result<i64> {
        self.with_forced(value, Interpreter::force_int)
    }

    /// Returns the text of a string, which must be UTF-8. The string's context is ignored.
    pub fn as_str(&self, value: NixValue) -> Result<&str> {
        self.with_forced(value, |interp, value| {
            interp.force_utf8(interp.force_string(value)?.without_context().into())
        })
    }

    /// Returns a path, or any value that coerces to an absolute path. Nothing is copied or built.
    pub fn as_path(&self, value: NixValue) -> Result<PathBuf> {
        self.with_forced(value, |interp, value| {
            Ok(from_bytes(coerce::to_path(interp, value)?.bytes()).to_owned())
        })
    }

    pub fn as_list(&self, value: NixValue) -> Result<Vec<NixValue>> {
        self.with_forced(value, |interp, value| {
            Ok(interp.force_list_items(value)?.iter().map(|&item| self.handle(item)).collect())
        })
    }

    /// Returns the context of a string, sorted: the store paths and derivations that it refers to.
    pub fn context(&self, value: NixValue) -> Result<Vec<ContextElement>> {
        self.with_forced(value, |interp, value| {
            let mut context: Vec<_> = interp
                .contexts
                .elements_of(interp.force_string(value)?)
                .map(|shared| (*shared).clone())
                .collect();
            context.sort();
            Ok(context)
        })
    }

    /// Returns the string `"${value}"`, with its context.
    pub fn coerce_to_string(&self, value: NixValue) -> Result<NixValue> {
        self.with_forced(value, |interp, value| {
            Ok(self.handle(coerce::to_string(interp, value, Coercion::INTERPOLATE)?.into()))
        })
    }

    /// Returns an attribute of a set, without evaluating the attribute.
    pub fn attr(&self, set: NixValue, name: &str) -> Result<Option<NixValue>> {
        self.with_forced(set, |interp, set| {
            Ok(interp.force_attrs(set)?.get(interp.intern(name)).map(|value| self.handle(value)))
        })
    }

    /// Like [`Self::attr`], but a missing attribute is an error that suggests similar names.
    pub fn required_attr(&self, set: NixValue, name: &str) -> Result<NixValue> {
        self.with_forced(set, |interp, set| {
            Ok(self.handle(interp.required_attr(interp.force_attrs(set)?, interp.intern(name))?))
        })
    }

    /// Returns the names of a set in alphabetical order. Bytes that are not UTF-8 are replaced.
    pub fn attr_names(&self, set: NixValue) -> Result<Vec<String>> {
        self.with_forced(set, |interp, set| {
            Ok(interp
                .force_attrs(set)?
                .alphabetical(&interp.symbols)
                .map(|attr| interp.symbol_text(attr.name).to_string())
                .collect())
        })
    }

    /// Returns the names of a set, as [`Self::attr_names`] does, with their unevaluated values.
    pub fn attrs(&self, set: NixValue) -> Result<Vec<(String, NixValue)>> {
        self.with_forced(set, |interp, set| {
            let entry =
                |attr: Attr| (interp.symbol_text(attr.name).to_string(), self.handle(attr.value));
            Ok(interp.force_attrs(set)?.alphabetical(&interp.symbols).map(entry).collect())
        })
    }

    /// Returns where an attribute is defined, if it exists and has a source position.
    pub fn attr_location(&self, set: NixValue, name: &str) -> Result<Option<SourceLocation>> {
        self.with_forced(set, |interp, set| {
            Ok(interp
                .force_attrs(set)?
                .find(interp.intern(name))
                .and_then(|attr| interp.sources.locate(attr.pos)))
        })
    }

    /// Whether the value is a set whose `type` is `"derivation"`. A value of another type is not an
    /// error.
    pub fn is_derivation(&self, value: NixValue) -> Result<bool> {
        self.with_forced(value, |interp, value| {
            value.as_attrs().map_or(Ok(false), |set| interp.is_derivation(set))
        })
    }

    /// Returns the set pattern that [`Self::auto_call`] would fill, or `None` if the value is not a
    /// function with a set pattern.
    pub fn formals(&self, value: NixValue) -> Result<Option<Formals>> {
        self.with_forced(value, |interp, value| {
            let pattern = entry::without_functors(interp, value)?
                .as_closure()
                .and_then(|closure| closure.lambda().pattern);
            Ok(pattern.map(|pattern| {
                let names = pattern.formals.iter().map(|formal| {
                    (interp.symbol_text(formal.name).to_string(), formal.default.is_some())
                });
                let mut formals = Formals { names: names.collect(), ellipsis: pattern.ellipsis };
                formals.names.sort();
                formals
            }))
        })
    }
}

/// Creating values. None of these methods evaluates anything.
impl Evaluator {
    pub fn null(&self) -> NixValue {
        self.handle(RawValue::NULL)
    }

    pub fn bool(&self, boolean: bool) -> NixValue {
        self.handle(boolean.into())
    }

    pub fn int(&self, number: i64) -> NixValue {
        self.handle(RawValue::int(&self.0.heap, number))
    }

    /// Creates a string without context.
    pub fn string(&self, text: impl AsRef<[u8]>) -> NixValue {
        self.handle(self.0.new_string(text))
    }

    /// Creates a path value. A relative `path` is taken to start from `/`.
    pub fn path(&self, path: &Path) -> NixValue {
        self.handle(RawValue::path(&self.0.heap, &normalize(to_bytes(path))))
    }

    pub fn list(&self, items: &[NixValue]) -> NixValue {
        let items: Vec<RawValue> = items.iter().map(|&item| self.raw_value(item)).collect();
        self.handle(List::new(&self.0.heap, &items).into())
    }

    /// Creates a set. If two entries have the same name, the last one wins.
    pub fn set(&self, entries: &[(&str, NixValue)]) -> NixValue {
        self.handle(self.attrs_from(entries).into())
    }

    /// Creates a thunk that calls `function` when its result is needed.
    pub fn apply(&self, function: NixValue, argument: NixValue) -> NixValue {
        self.handle(RawValue::call_thunk(
            &self.0.heap,
            self.raw_value(function),
            self.raw_value(argument),
        ))
    }

    /// Creates a set in which the value of each name is a thunk for `function "name"`. The method
    /// is meant for very large sets, and is fastest if the names are distinct and sorted by their
    /// bytes.
    pub fn lazy_set(
        &self,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
        function: NixValue,
    ) -> NixValue {
        let interp = &self.0;
        let function = self.raw_value(function);
        let names = interp.symbols.intern_all(names);
        let mut set = HeapBuffer::with_capacity(&interp.heap, names.len());
        for name in names {
            set.push(Attr::new(name, RawValue::call_thunk_with_name(&interp.heap, function, name)));
        }
        self.handle(set.into_sorted_attrs().into())
    }
}
