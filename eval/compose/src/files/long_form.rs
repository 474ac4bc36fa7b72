//! Rewrites the keys of a service that can be written in several forms, so that each has one form.
//!
//! This happens before merging, because one file may write `environment` as a list and the next file
//! as a mapping. Keys that have no effect are left as they are.

use crate::error::Result;
use crate::node::{Map, Node, Value};

pub(super) fn rewrite_services(document: &mut Node) -> Result<()> {
    let Some(Node { value: Value::Map(services), .. }) = document.get_mut("services") else {
        return Ok(());
    };
    for service in services.values_mut() {
        let Value::Map(entries) = &mut service.value else { continue };
        for (key, node) in entries {
            rewrite(key, node)?;
        }
    }
    Ok(())
}

fn rewrite(key: &str, node: &mut Node) -> Result<()> {
    match key {
        "environment" | "sysctls" => assignments_to_map(node)?,
        "extends" => scalar_to_map(node, "service"),
        "build" => {
            scalar_to_map(node, "context");
            for key in ["args", "additional_contexts"] {
                if let Some(value) = node.get_mut(key) {
                    assignments_to_map(value)?;
                }
            }
        }
        "depends_on" => {
            let defaults = [("condition", "service_started"), ("required", "true")];
            names_to_map(node, &defaults)?;
        }
        "networks" => names_to_map(node, &[])?,
        "extra_hosts" => hosts_to_list(node)?,
        "tmpfs" => scalar_to_list(node),
        "env_file" => {
            scalar_to_list(node);
            for item in items_mut(node) {
                scalar_to_map(item, "path");
            }
        }
        "secrets" | "configs" => {
            for item in items_mut(node) {
                scalar_to_map(item, "source");
            }
        }
        _ => {}
    }
    Ok(())
}

fn items_mut(node: &mut Node) -> &mut [Node] {
    match &mut node.value {
        Value::List(items) => items,
        _ => &mut [],
    }
}

/// Rewrites `text` as `[text]`.
fn scalar_to_list(node: &mut Node) {
    if node.scalar().is_some() {
        node.value = Value::List(vec![node.with_value(node.value.clone())]);
    }
}

/// Rewrites `text` as `{key: text}`.
fn scalar_to_map(node: &mut Node, key: &str) {
    if node.scalar().is_some() {
        let value = node.with_value(node.value.clone());
        node.value = Value::Map(Map::from([(key.to_owned(), value)]));
    }
}

/// Rewrites `[A=1, B]` as `{A: "1", B: null}`.
fn assignments_to_map(node: &mut Node) -> Result<()> {
    let Value::List(items) = &node.value else { return Ok(()) };
    let mut entries = Map::new();
    for item in items {
        let text = item.scalar().ok_or_else(|| item.wrong_type("NAME=VALUE"))?;
        let (name, value) = match text.split_once('=') {
            Some((name, value)) => (name, Value::Text(value.to_owned())),
            None => (text, Value::Null),
        };
        // An item such as `${OPTION:+NAME=VALUE}` can be empty on purpose.
        if !text.is_empty() {
            entries.insert(name.to_owned(), item.with_value(value));
        }
    }
    node.value = Value::Map(entries);
    Ok(())
}

/// Rewrites `[a, b]` as `{a: DEFAULTS, b: DEFAULTS}`.
fn names_to_map(node: &mut Node, defaults: &[(&str, &str)]) -> Result<()> {
    let Value::List(items) = &node.value else { return Ok(()) };
    let mut entries = Map::new();
    for item in items {
        let mut options = Map::new();
        for &(key, value) in defaults {
            options.insert(key.to_owned(), item.with_value(Value::Text(value.to_owned())));
        }
        entries.insert(item.text()?.to_owned(), item.with_value(Value::Map(options)));
    }
    node.value = Value::Map(entries);
    Ok(())
}

/// Rewrites `{a: ADDRESS, b: [ADDRESS, ADDRESS]}` as `[a=ADDRESS, "b=ADDRESS,ADDRESS"]`.
fn hosts_to_list(node: &mut Node) -> Result<()> {
    let Value::Map(entries) = &node.value else { return Ok(()) };
    let mut items = Vec::new();
    for (name, value) in entries {
        let addresses = match value.scalar() {
            Some(address) => address.to_owned(),
            None => value.texts()?.join(","),
        };
        items.push(value.with_value(Value::Text(format!("{name}={addresses}"))));
    }
    node.value = Value::List(items);
    Ok(())
}
