//! Combines a project's Compose files into one tree.
//!
//! Each YAML document goes through the same steps as in Docker Compose. Its variables are interpolated,
//! its short forms are rewritten, its `include` and `extends` are applied, and it is merged into the
//! earlier documents.

mod extends;
mod include;
mod long_form;
mod merge;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::context::Context;
use crate::error::Result;
use crate::node::{Map, Node, Origin, Scope, Value, Variables};
use crate::syntax::interpolation::interpolate_tree;
use crate::syntax::{dotenv, yaml};
use crate::{DEFAULT_FILE_NAMES, Error, paths};

/// The names of override files, in Docker Compose's order of preference.
const OVERRIDE_FILE_NAMES: [&str; 4] = [
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
];

const TOP_LEVEL_KEYS: &str =
    "services networks volumes secrets configs include name version models";

/// Returns the merged tree of the request's files. Its origin is the start of the first file.
pub(crate) fn load(context: &Context) -> Result<Node> {
    let mut files: Vec<_> = context.request.files.iter().map(|it| paths::normalize(it)).collect();
    let Some(first) = files.first().cloned() else {
        return Err(Error::without_location("the list of Compose files is empty"));
    };
    let directory = context.project_directory.get_or_init(|| paths::parent(&first));
    if context.request.find_override && DEFAULT_FILE_NAMES.iter().any(|it| first.ends_with(it)) {
        let mut candidates = OVERRIDE_FILE_NAMES.iter().map(|name| directory.join(name));
        files.extend(candidates.find(|path| path.is_file() && !files.contains(path)));
    }
    let scope =
        add_dotenv(context, Scope { directory: directory.clone(), dotenv: Vec::new() }, &[])?;

    let mut documents = Vec::new();
    for file in files {
        documents.extend(parse_file(context, file, &scope, None)?);
    }
    let name = project_name(context, &documents, directory)?;
    context.project_name.get_or_init(|| name);

    let root = combine(context, documents, Origin::start_of(first.clone(), scope), &[first])?;
    if context.request.find_override && root.origin.scope.dotenv_value("COMPOSE_FILE").is_some() {
        context.warn(&root.origin, "COMPOSE_FILE in `.env` is ignored; list the files in the spec");
    }
    Ok(root)
}

/// Merges documents in order. `including` lists the files whose `include` led to these documents,
/// followed by the file that they start in.
fn combine(
    context: &Context,
    documents: Vec<Node>,
    start: Origin,
    including: &[PathBuf],
) -> Result<Node> {
    let mut root = Node::new(Value::Map(Map::new()), start);
    for mut document in documents {
        prepare(context, &mut document)?;
        let mut document = include::apply(context, document, including)?;
        extends::apply(context, &mut document)?;
        merge::merge_document(&mut root, document);
    }
    merge::remove_tags(&mut root);
    Ok(root)
}

/// Returns the documents in a file. `reference` is the node that names the file, if there is one.
fn parse_file(
    context: &Context,
    path: PathBuf,
    scope: &Scope,
    reference: Option<&Node>,
) -> Result<Vec<Node>> {
    let text = context.read_file(&path, reference)?;
    yaml::parse(context, &text, &Origin::start_of(path, scope.clone()))
}

/// Does the steps that need no other document.
fn prepare(context: &Context, document: &mut Node) -> Result<()> {
    document.check_keys(TOP_LEVEL_KEYS).map_err(|error| match error.hint {
        Some(_) => error,
        None => error.with_hint("a Compose file lists its services under the key `services`"),
    })?;
    interpolate_tree(context, document)?;
    long_form::rewrite_services(document)
}

/// Returns the path of another Compose file that `node` names.
fn resolve_local_file(context: &Context, node: &Node) -> Result<PathBuf> {
    if paths::is_remote(node.text()?) {
        return Err(node
            .error(format!("cannot load the remote file {}", node.quoted()))
            .with_hint("copy the file into the project"));
    }
    paths::resolve(context, node)
}

/// Adds the variables of the files in `env_files` to a scope. If the list is empty, the variables come
/// from `.env` in the scope's directory.
fn add_dotenv(context: &Context, mut scope: Scope, env_files: &[Node]) -> Result<Scope> {
    let mut files = Vec::new();
    for node in env_files {
        files.push((paths::resolve(context, node)?, Some(node)));
    }
    // A directory of this name is usually a virtual environment of Python.
    let default = scope.directory.join(".env");
    if files.is_empty() && default.exists() && !default.is_dir() {
        files.push((default, None));
    }

    // A private value that `.env` refers to matters only once a Compose file uses the result.
    let had_private_values = context.has_private_values.get();
    let mut variables = Variables::new();
    for (path, reference) in files {
        let text = context.read_file(&path, reference)?;
        let start = Origin::start_of(path, scope.clone());
        context.count_bytes(text.len(), &start)?;
        let outer = |name: &str| context.variable(&scope, name);
        dotenv::parse(context, &text, &start, &outer, &mut variables)?;
    }
    context.has_private_values.set(had_private_values);
    scope.dotenv.push(Rc::new(variables));
    Ok(scope)
}

/// Returns the last `name` in the documents, or else the name of the project directory.
fn project_name(context: &Context, documents: &[Node], directory: &Path) -> Result<String> {
    let mut name = directory.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if let Some(node) = documents.iter().rev().find_map(|document| document.get_nonempty("name")) {
        let mut node = node.clone();
        interpolate_tree(context, &mut node)?;
        if !node.is_empty() {
            name = node.text()?.to_owned();
        }
    }
    name.retain(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    Ok(name.trim_start_matches(['_', '-']).to_ascii_lowercase())
}
