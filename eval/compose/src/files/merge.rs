//! Merges a later tree into an earlier tree, for override files, `include` and `extends`.
//!
//! Mappings are merged key by key, lists are concatenated, and a later scalar replaces an earlier one.
//! Some lists allow only one item for each target, such as `volumes`. The code that reads such a list
//! keeps the last item for each target.

use crate::node::{Node, Tag, Value};

pub(super) fn merge_document(earlier: &mut Node, later: Node) {
    merge(earlier, later, &[]);
}

pub(super) fn merge_service(earlier: &mut Node, later: Node) {
    merge(earlier, later, &["services", "any name"]);
}

/// `path` lists the keys from the top of the document down to the two nodes.
///
/// A tagged node keeps its tag, because the result of `extends` is merged again into earlier files.
fn merge(earlier: &mut Node, later: Node, path: &[&str]) {
    if later.tag.is_some() || is_always_replaced(path) {
        *earlier = later;
        return;
    }
    match (&mut earlier.value, later.value) {
        (_, Value::Null) => {}
        (Value::List(items), Value::List(more)) => items.extend(more),
        (Value::Map(entries), Value::Map(more)) => {
            for (key, value) in more {
                if let Some(existing) = entries.get_mut(&key) {
                    merge(existing, value, &[path, &[key.as_str()]].concat());
                } else {
                    entries.insert(key, value);
                }
            }
        }
        (_, value) => *earlier = Node::new(value, later.origin),
    }
}

/// Returns whether the later value at `path` replaces the earlier value even if it is a list or null.
fn is_always_replaced(path: &[&str]) -> bool {
    let ["services", _, keys @ ..] = path else { return false };
    matches!(
        keys,
        ["command" | "entrypoint"]
            | ["healthcheck", "test"]
            | ["environment", _]
            | ["build", "args", _]
    )
}

/// Removes the entries that are tagged `!reset` from a tree, and the tags from all other entries.
pub(super) fn remove_tags(node: &mut Node) {
    node.tag = None;
    if let Value::Map(entries) = &mut node.value {
        entries.retain(|_, value| value.tag != Some(Tag::Reset));
        for value in entries.values_mut() {
            remove_tags(value);
        }
    }
}
