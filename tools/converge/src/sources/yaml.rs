//! A forgiving YAML reader, for finding file names in playbooks and in Hiera's configuration.
//!
//! It keeps only the structure and the text of scalars. It ignores types and tags, and never fails.

use saphyr_parser::{Event, Parser};

/// Parts of a file that are nested more deeply are not read.
const MAX_DEPTH: usize = 100;

pub(super) enum YamlNode {
    Scalar(String),
    List(Vec<YamlNode>),
    Map(Vec<(String, YamlNode)>),
}

/// The text of a scalar, with the nearest key above it. The key is empty if there is none.
#[derive(Clone)]
pub(super) struct KeyedScalar {
    pub key: String,
    pub text: String,
}

impl YamlNode {
    /// Returns the list of the file's documents. Reading stops at the first syntax error, which is left
    /// for Ansible or Puppet to report.
    pub(super) fn parse(text: &str) -> Self {
        let mut events =
            Parser::new_from_str(text).map_while(Result::ok).map(|(event, _)| event).fuse();
        Self::List(read_nodes(&mut events, 0))
    }

    /// Returns all scalars in this node, at any depth.
    pub(super) fn scalars(&self) -> Vec<KeyedScalar> {
        self.scalars_under("")
    }

    fn scalars_under(&self, key: &str) -> Vec<KeyedScalar> {
        match self {
            Self::Scalar(text) => vec![KeyedScalar { key: key.to_owned(), text: text.clone() }],
            Self::List(items) => items.iter().flat_map(|item| item.scalars_under(key)).collect(),
            Self::Map(pairs) => {
                pairs.iter().flat_map(|(key, value)| value.scalars_under(key)).collect()
            }
        }
    }
}

/// Reads nodes up to the end of the current list or mapping.
fn read_nodes<'a>(events: &mut dyn Iterator<Item = Event<'a>>, depth: usize) -> Vec<YamlNode> {
    let mut nodes = Vec::new();
    while depth < MAX_DEPTH
        && let Some(event) = events.next()
    {
        match event {
            Event::Scalar(text, ..) => nodes.push(YamlNode::Scalar(text.into_owned())),
            // An alias needs no contents, because those are read where its anchor is.
            Event::Alias(_) => nodes.push(YamlNode::List(Vec::new())),
            Event::SequenceStart(..) => nodes.push(YamlNode::List(read_nodes(events, depth + 1))),
            Event::MappingStart(..) => nodes.push(pair_up(read_nodes(events, depth + 1))),
            Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => break,
            _ => {}
        }
    }
    nodes
}

/// Turns alternating keys and values into a map. An entry whose key is not a scalar is dropped.
fn pair_up(nodes: Vec<YamlNode>) -> YamlNode {
    let mut nodes = nodes.into_iter();
    let mut pairs = Vec::new();
    while let Some(key) = nodes.next()
        && let Some(value) = nodes.next()
    {
        if let YamlNode::Scalar(key) = key {
            pairs.push((key, value));
        }
    }
    YamlNode::Map(pairs)
}
