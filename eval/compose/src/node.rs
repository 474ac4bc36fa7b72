//! A tree of YAML values in which every node remembers where it was written, and the accessors that
//! check a node's type.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use crate::error::Result;
use crate::{Error, Location};

pub(crate) type Map = BTreeMap<String, Node>;
pub(crate) type Variables = BTreeMap<String, String>;

/// What the relative paths and the variables in a file refer to. `extends` and `include` bring files
/// with different scopes into one project.
#[derive(Clone)]
pub(crate) struct Scope {
    pub directory: PathBuf,
    /// The contents of the `.env` files that apply. Earlier files take precedence.
    pub dotenv: Vec<Rc<Variables>>,
}

impl Scope {
    pub(crate) fn dotenv_value(&self, name: &str) -> Option<String> {
        self.dotenv.iter().find_map(|variables| variables.get(name)).cloned()
    }
}

/// Where a value was written.
#[derive(Clone)]
pub(crate) struct Origin {
    pub file: Rc<PathBuf>,
    /// For a value in a mapping, this is the line of its key.
    pub line: usize,
    pub scope: Rc<Scope>,
    /// The text before interpolation, if the value contained a `$`.
    pub template: Option<Rc<str>>,
}

impl Origin {
    pub(crate) fn start_of(file: PathBuf, scope: Scope) -> Self {
        Self { file: Rc::new(file), line: 1, scope: Rc::new(scope), template: None }
    }

    pub(crate) fn at_line(&self, line: usize) -> Self {
        Self { line, ..self.clone() }
    }

    pub(crate) fn location(&self) -> Location {
        Location { file: self.file.to_path_buf(), line: self.line }
    }

    pub(crate) fn error(&self, message: impl Into<String>) -> Error {
        Error { location: Some(self.location()), message: message.into(), hint: None }
    }

    /// Quotes `text`, which is all or part of the value, for a message. If the value was interpolated,
    /// the template is quoted instead, so that the message cannot reveal a variable's value.
    pub(crate) fn quote(&self, text: &str) -> String {
        format!("`{}`", self.template.as_deref().unwrap_or(text))
    }
}

#[derive(Clone)]
pub(crate) struct Node {
    pub value: Value,
    pub tag: Option<Tag>,
    pub origin: Origin,
}

#[derive(Clone)]
pub(crate) enum Value {
    Null,
    /// A scalar without quotes or variables, which YAML may take for a number or a Boolean.
    Plain(String),
    /// A scalar that is certainly a string.
    Text(String),
    List(Vec<Node>),
    Map(Map),
}

/// A YAML tag that changes how a node is merged into an earlier node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tag {
    /// `!reset` removes the earlier node.
    Reset,
    /// `!override` replaces the earlier node.
    Override,
}

impl Node {
    pub(crate) fn new(value: Value, origin: Origin) -> Self {
        Self { value, tag: None, origin }
    }

    /// Returns a node with another value and the same origin.
    pub(crate) fn with_value(&self, value: Value) -> Self {
        Self::new(value, self.origin.clone())
    }

    pub(crate) fn error(&self, message: impl Into<String>) -> Error {
        self.origin.error(message)
    }

    /// Returns an error saying that this scalar is not `expected`, such as "a duration".
    pub(crate) fn invalid(&self, expected: &str) -> Error {
        self.error(format!("{} is not {expected}", self.quoted()))
    }

    /// Quotes this scalar for a message, as it was written.
    pub(crate) fn quoted(&self) -> String {
        self.origin.quote(self.scalar().unwrap_or_default())
    }

    pub(crate) fn scalar(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) | Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Returns whether the node is null, or an empty string, list or mapping.
    pub(crate) fn is_empty(&self) -> bool {
        match &self.value {
            Value::Null => true,
            Value::Plain(text) | Value::Text(text) => text.is_empty(),
            Value::List(items) => items.is_empty(),
            Value::Map(entries) => entries.is_empty(),
        }
    }

    pub(crate) fn text(&self) -> Result<&str> {
        self.scalar().ok_or_else(|| self.wrong_type("a string"))
    }

    /// Returns the items of a list. Null counts as an empty list.
    pub(crate) fn items(&self) -> Result<&[Node]> {
        match &self.value {
            Value::Null => Ok(&[]),
            Value::List(items) => Ok(items),
            _ => Err(self.wrong_type("a list")),
        }
    }

    pub(crate) fn texts(&self) -> Result<Vec<String>> {
        self.items()?.iter().map(|item| Ok(item.text()?.to_owned())).collect()
    }

    /// Returns the entries of a mapping. Null counts as an empty mapping.
    pub(crate) fn entries(&self) -> Result<&Map> {
        const EMPTY: &Map = &Map::new();
        match &self.value {
            Value::Null => Ok(EMPTY),
            Value::Map(entries) => Ok(entries),
            _ => Err(self.wrong_type("a mapping")),
        }
    }

    /// Checks that this node is a mapping whose keys are among the words of `known`. Keys that start
    /// with `x-` are extensions, which are allowed everywhere.
    pub(crate) fn check_keys(&self, known: &str) -> Result<()> {
        for (key, value) in self.entries()? {
            if !key.starts_with("x-") && !known.split(' ').any(|word| word == key) {
                let error = value.error(format!("unknown key `{key}`"));
                return Err(error.with_suggestion(key, known.split(' ')));
            }
        }
        Ok(())
    }

    /// Returns the value of `key`, unless it is missing or null.
    pub(crate) fn get(&self, key: &str) -> Option<&Node> {
        let Value::Map(entries) = &self.value else { return None };
        entries.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Value::Map(entries) = &mut self.value else { return None };
        entries.get_mut(key)
    }

    /// Returns the value of `key`, unless it is missing or empty.
    pub(crate) fn get_nonempty(&self, key: &str) -> Option<&Node> {
        self.get(key).filter(|value| !value.is_empty())
    }

    /// Follows a path of keys through nested mappings.
    pub(crate) fn get_path(&self, keys: &[&str]) -> Option<&Node> {
        keys.iter().try_fold(self, |node, key| node.get(key))
    }

    pub(crate) fn require(&self, key: &str) -> Result<&Node> {
        self.get_nonempty(key).ok_or_else(|| self.error(format!("`{key}` is missing or empty")))
    }

    /// Converts the value of `key` with `convert`, unless the value is missing or empty.
    pub(crate) fn read<T>(&self, key: &str, convert: fn(&Node) -> Result<T>) -> Result<Option<T>> {
        self.get_nonempty(key).map(convert).transpose()
    }

    /// Returns the string at `key`, unless it is missing or empty.
    pub(crate) fn string_at(&self, key: &str) -> Result<Option<String>> {
        self.read(key, |value| Ok(value.text()?.to_owned()))
    }

    /// Returns the items of the list at `key`, which may be missing.
    pub(crate) fn items_at(&self, key: &str) -> Result<&[Node]> {
        self.get(key).map_or(Ok(&[]), Node::items)
    }

    /// Returns the entries of the mapping at `key`, which may be missing.
    pub(crate) fn entries_at(&self, key: &str) -> Result<&Map> {
        const EMPTY: &Map = &Map::new();
        self.get(key).map_or(Ok(EMPTY), Node::entries)
    }

    /// Estimates how many bytes of memory the tree takes.
    pub(crate) fn size(&self) -> usize {
        let contents = match &self.value {
            Value::Null => 0,
            Value::Plain(text) | Value::Text(text) => text.len(),
            Value::List(items) => items.iter().map(Node::size).sum(),
            Value::Map(entries) => entries.iter().map(|(key, node)| key.len() + node.size()).sum(),
        };
        size_of::<Node>() + contents
    }

    pub(crate) fn wrong_type(&self, expected: &str) -> Error {
        let found = match self.value {
            Value::Null => "nothing",
            Value::Plain(_) | Value::Text(_) => "a string",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        };
        self.error(format!("expected {expected}, but found {found}"))
    }
}
