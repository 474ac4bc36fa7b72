//! Parses YAML into nodes, and expands aliases and `<<` merge keys.

use std::collections::BTreeMap;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::yaml_repair;
use crate::context::{Context, MAX_DEPTH};
use crate::error::Result;
use crate::node::{Map, Node, Origin, Tag, Value};

/// Returns the documents in `text` that are not empty. `start` is the origin of the first line.
pub(crate) fn parse(context: &Context, text: &str, start: &Origin) -> Result<Vec<Node>> {
    let repaired = yaml_repair::repair(text);
    let parser = Parser::new_from_str(&repaired);
    let mut reader = Reader { context, parser, start, anchors: BTreeMap::new() };
    let mut documents = Vec::new();
    loop {
        match reader.next_event()? {
            (Event::StreamEnd, _) => return Ok(documents),
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, origin) => {
                let document = reader.read_node(event, origin, 0)?;
                if !document.is_null() {
                    documents.push(document);
                }
            }
        }
    }
}

struct Reader<'a> {
    context: &'a Context<'a>,
    parser: Parser<'a, StrInput<'a>>,
    start: &'a Origin,
    /// The nodes that have an anchor, by the number that the parser gives the anchor.
    anchors: BTreeMap<usize, Node>,
}

impl<'a> Reader<'a> {
    fn next_event(&mut self) -> Result<(Event<'a>, Origin)> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, self.start.at_line(span.start.line()))),
            Some(Err(error)) => {
                let origin = self.start.at_line(error.marker().line());
                Err(origin.error(format!("invalid YAML: {}", error.info())))
            }
            None => Ok((Event::StreamEnd, self.start.clone())),
        }
    }

    /// Reads the node that starts with `event`, and that lies inside `depth` other nodes.
    fn read_node(&mut self, event: Event<'a>, origin: Origin, depth: usize) -> Result<Node> {
        check_depth(depth, &origin)?;
        self.context.count_bytes(size_of::<Node>(), &origin)?;
        let (value, anchor, yaml_tag) = match event {
            Event::Alias(anchor) => return self.expand_alias(anchor, origin, depth),
            Event::Scalar(text, style, anchor, tag) => {
                if text.contains('\0') {
                    return Err(origin.error("a string cannot contain a NUL character"));
                }
                let is_string = tag.as_ref().is_some_and(|tag| tag.suffix == "str");
                let value = if style != ScalarStyle::Plain || is_string {
                    Value::Text(text.into_owned())
                } else if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") {
                    Value::Null
                } else {
                    Value::Plain(text.into_owned())
                };
                (value, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (Value::List(self.read_list(depth)?), anchor, tag),
            Event::MappingStart(anchor, tag) => (Value::Map(self.read_map(depth)?), anchor, tag),
            _ => return Err(origin.error("invalid YAML: expected a value")),
        };

        let mut node = Node::new(value, origin);
        if let Some(tag) = yaml_tag.filter(|tag| !tag.is_yaml_core_schema()) {
            match tag.suffix.as_str() {
                "reset" => (node.tag, node.value) = (Some(Tag::Reset), Value::Null),
                "override" => node.tag = Some(Tag::Override),
                _ => {
                    let hint = "the tags are `!reset` and `!override`; put other text in quotes";
                    return Err(node.error("unknown YAML tag").with_hint(hint));
                }
            }
        }
        // The parser gives the number 0 to a node without an anchor.
        if anchor != 0 {
            self.anchors.insert(anchor, self.context.copy(&node, &node.origin)?);
        }
        Ok(node)
    }

    fn expand_alias(&self, anchor: usize, origin: Origin, depth: usize) -> Result<Node> {
        let Some(anchored) = self.anchors.get(&anchor) else {
            return Err(origin.error("an alias cannot be inside the value that it refers to"));
        };
        check_depth(depth + height(anchored), &origin)?;
        let copy = self.context.copy(anchored, &origin)?;
        Ok(Node { origin, ..copy })
    }

    fn read_list(&mut self, depth: usize) -> Result<Vec<Node>> {
        let mut items = Vec::new();
        loop {
            let (event, origin) = self.next_event()?;
            if matches!(event, Event::SequenceEnd) {
                return Ok(items);
            }
            let item = self.read_node(event, origin, depth + 1)?;
            if item.tag != Some(Tag::Reset) {
                items.push(item);
            }
        }
    }

    fn read_map(&mut self, depth: usize) -> Result<Map> {
        let mut entries = Map::new();
        loop {
            let (event, origin) = self.next_event()?;
            if matches!(event, Event::MappingEnd) {
                return apply_merge_key(entries);
            }
            let key = self.read_node(event, origin, depth + 1)?;
            let Some(name) = key.scalar() else { return Err(key.wrong_type("a string as a key")) };
            let (event, origin) = self.next_event()?;
            let mut value = self.read_node(event, origin, depth + 1)?;
            value.origin.line = key.origin.line;
            if let Some(earlier) = entries.insert(name.to_owned(), value) {
                let line = earlier.origin.line;
                return Err(key.error(format!("the key `{name}` is already set on line {line}")));
            }
        }
    }
}

/// Replaces the key `<<` with the entries of the mappings that it lists. The mapping's own keys take
/// precedence, and then those of the earlier mappings in the list.
fn apply_merge_key(mut entries: Map) -> Result<Map> {
    let Some(merged) = entries.remove("<<") else { return Ok(entries) };
    let sources = match merged.value {
        Value::List(sources) => sources,
        _ => vec![merged],
    };
    for source in sources {
        let Value::Map(inherited) = source.value else {
            return Err(source.wrong_type("a mapping after `<<`"));
        };
        for (key, value) in inherited {
            match entries.get_mut(&key) {
                // In Docker Compose, `!reset` removes only what earlier files and `extends` provide.
                Some(own) if own.tag == Some(Tag::Reset) => {
                    *own = Node { tag: value.tag.or(Some(Tag::Override)), ..value };
                }
                Some(_) => {}
                None => {
                    entries.insert(key, value);
                }
            }
        }
    }
    Ok(entries)
}

fn check_depth(depth: usize, origin: &Origin) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(origin.error(format!("the YAML is nested more than {MAX_DEPTH} levels deep")));
    }
    Ok(())
}

/// Returns the number of levels below `node`.
fn height(node: &Node) -> usize {
    let deepest_child = match &node.value {
        Value::List(items) => items.iter().map(height).max(),
        Value::Map(entries) => entries.values().map(height).max(),
        _ => None,
    };
    deepest_child.map_or(0, |levels| levels + 1)
}
