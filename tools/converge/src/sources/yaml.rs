//! A YAML file as a tree of texts.

use saphyr_parser::{Event, Parser};

/// Deeper parts of a file are not read.
const DEPTH_LIMIT: usize = 100;

pub(super) enum Yaml {
    Text(String),
    List(Vec<Yaml>),
    Map(Vec<(String, Yaml)>),
}

/// A text, with the nearest key above it.
#[derive(Clone)]
pub(super) struct Value {
    pub key: String,
    pub text: String,
}

impl Yaml {
    /// Gives the list of the file's documents. It reads up to the first syntax error, which is left
    /// for Ansible or Puppet to report.
    pub(super) fn parse(text: &str) -> Self {
        let mut events =
            Parser::new_from_str(text).map_while(Result::ok).map(|(event, _)| event).fuse();
        Self::List(read_items(&mut events, 0))
    }

    /// All the texts in the tree. `key` is the key of the tree itself.
    pub(super) fn values(&self, key: &str) -> Vec<Value> {
        match self {
            Self::Text(text) => vec![Value { key: key.to_owned(), text: text.clone() }],
            Self::List(items) => items.iter().flat_map(|item| item.values(key)).collect(),
            Self::Map(pairs) => pairs.iter().flat_map(|(key, value)| value.values(key)).collect(),
        }
    }
}

/// Reads up to the end of the current list or mapping.
fn read_items<'a>(events: &mut dyn Iterator<Item = Event<'a>>, depth: usize) -> Vec<Yaml> {
    let mut items = Vec::new();
    while depth < DEPTH_LIMIT
        && let Some(event) = events.next()
    {
        match event {
            Event::Scalar(text, ..) => items.push(Yaml::Text(text.into_owned())),
            // The text of an alias is read where its anchor is.
            Event::Alias(_) => items.push(Yaml::List(Vec::new())),
            Event::SequenceStart(..) => items.push(Yaml::List(read_items(events, depth + 1))),
            Event::MappingStart(..) => {
                let (mut parts, mut pairs) =
                    (read_items(events, depth + 1).into_iter(), Vec::new());
                while let (Some(key), Some(value)) = (parts.next(), parts.next()) {
                    if let Yaml::Text(key) = key {
                        pairs.push((key, value));
                    }
                }
                items.push(Yaml::Map(pairs));
            }
            Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => break,
            _ => {}
        }
    }
    items
}
