//! Applies the top-level key `include`, which adds the services of other projects to a document.

use std::path::PathBuf;
use std::slice;

use super::{add_dotenv, combine, merge, parse_file, resolve_local_file};
use crate::context::{Context, MAX_DEPTH};
use crate::error::Result;
use crate::node::{Map, Node, Origin, Scope, Value};
use crate::paths;

/// Returns the included projects with `document` merged into them. `including` lists the files whose
/// `include` led to the document, followed by the document's file.
pub(super) fn apply(context: &Context, mut document: Node, including: &[PathBuf]) -> Result<Node> {
    let Value::Map(entries) = &mut document.value else { return Ok(document) };
    let Some(include) = entries.remove("include") else { return Ok(document) };
    let mut combined = document.with_value(Value::Map(Map::new()));
    for item in include.items()? {
        merge::merge_document(&mut combined, load_project(context, item, including)?);
    }
    merge::merge_document(&mut combined, document);
    Ok(combined)
}

/// Loads the project that one item of `include` names. The project has its own directory and `.env`.
fn load_project(context: &Context, item: &Node, including: &[PathBuf]) -> Result<Node> {
    let mut files = slice::from_ref(item);
    if item.scalar().is_none() {
        item.check_keys("path env_file project_directory")?;
        files = one_or_many(item.get("path"))?;
    }
    let Some(first) = files.first() else { return Err(item.error("`path` is missing or empty")) };
    let first_path = resolve_local_file(context, first)?;
    if including.contains(&first_path) {
        return Err(first.error(format!("{} includes itself", first.quoted())));
    }
    if including.len() > MAX_DEPTH {
        return Err(first.error(format!("`include` is nested more than {MAX_DEPTH} levels deep")));
    }

    let directory = match item.get_nonempty("project_directory") {
        Some(node) => paths::resolve(context, node)?,
        None => paths::parent(&first_path),
    };
    let scope = Scope { directory, dotenv: item.origin.scope.dotenv.clone() };
    let scope = add_dotenv(context, scope, one_or_many(item.get("env_file"))?)?;
    let mut documents = Vec::new();
    for file in files {
        let path = resolve_local_file(context, file)?;
        documents.extend(parse_file(context, path, &scope, Some(file))?);
    }
    let including = [including, slice::from_ref(&first_path)].concat();
    combine(context, documents, Origin::start_of(first_path, scope), &including)
}

/// Returns the items of a list that may be missing, or that may be written as a single string.
fn one_or_many(node: Option<&Node>) -> Result<&[Node]> {
    match node {
        None => Ok(&[]),
        Some(node) if node.scalar().is_some() => Ok(slice::from_ref(node)),
        Some(node) => node.items(),
    }
}
