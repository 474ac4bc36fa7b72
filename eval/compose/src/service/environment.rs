//! Reads a service's `environment` and `env_file`.

use std::collections::BTreeMap;

use crate::context::Context;
use crate::error::Result;
use crate::node::{Map, Node, Origin, Variables};
use crate::paths;
use crate::syntax::{dotenv, scalars};

/// Maps names to values. The value is `None` for a variable that is named but not set.
type Environment = BTreeMap<String, Option<String>>;

/// `environment` takes precedence over the files, and a later file over an earlier file.
pub(super) fn read(context: &Context, service: &Node) -> Result<Environment> {
    let explicit = read_variables(context, service.entries_at("environment")?)?;
    let mut from_files = Variables::new();
    for item in env_files(service)? {
        read_env_file(context, item, &explicit, &mut from_files)?;
    }
    if !from_files.is_empty() {
        context.has_private_values.set(true);
    }
    let from_files = from_files.into_iter().map(|(name, value)| (name, Some(value)));
    Ok(from_files.chain(explicit).collect())
}

/// Reads `environment` or a build's `args`. A name without a value takes the variable of that name.
pub(super) fn read_variables(context: &Context, entries: &Map) -> Result<Environment> {
    let mut variables = Environment::new();
    for (name, node) in entries {
        if name.is_empty() || name.contains('=') {
            return Err(node.error("the name of a variable cannot be empty or contain `=`"));
        }
        let value = if node.is_null() {
            context.variable(&node.origin.scope, name)
        } else {
            Some(scalars::typed_text(node)?)
        };
        context.count_bytes(value.as_ref().map_or(0, String::len), &node.origin)?;
        variables.insert(name.clone(), value);
    }
    Ok(variables)
}

/// Returns the items of `env_file`. If a path is repeated, its last item takes the place of its first.
fn env_files(service: &Node) -> Result<Vec<&Node>> {
    let mut items = Vec::new();
    let mut positions = BTreeMap::new();
    for item in service.items_at("env_file")? {
        item.check_keys("path required format")?;
        let path = item.origin.scope.directory.join(item.require("path")?.text()?);
        let position = *positions.entry(path).or_insert(items.len());
        match items.get_mut(position) {
            Some(earlier) => *earlier = item,
            None => items.push(item),
        }
    }
    Ok(items)
}

fn read_env_file(
    context: &Context,
    item: &Node,
    explicit: &Environment,
    variables: &mut Variables,
) -> Result<()> {
    let reference = item.require("path")?;
    let path = paths::resolve(context, reference)?;
    if item.read("required", scalars::boolean)? == Some(false) && !path.exists() {
        return Ok(());
    }
    let text = context.read_file(&path, Some(reference))?;
    let scope = &*item.origin.scope;
    let start = Origin::start_of(path, scope.clone());
    let outer = |name: &str| context.variable(scope, name).or_else(|| explicit.get(name)?.clone());
    match item.get_nonempty("format") {
        None => dotenv::parse(context, &text, &start, &outer, variables),
        Some(format) if format.text()? == "raw" => {
            dotenv::parse_raw(context, &text, &start, &outer, variables)
        }
        Some(format) => Err(format.invalid("a known format; the only one is `raw`")),
    }
}
